"""The training loop and what surrounds it. Start with `fit.py`, then `step.py`."""
