"""The parts of a run around the step: starting, evaluating, reporting, saving and stopping."""
