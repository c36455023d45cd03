"""Reading a run's files the way other programs do."""

import json
import time
from pathlib import Path

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator


def events(folder):
    return event_accumulator.EventAccumulator(str(folder), event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars(folder, tag):
    """(step, value) pairs, on which the reader for scripts and the reader of TensorBoard's server must agree."""
    pairs = [(event.step, event.value) for event in events(folder).Scalars(tag)]
    server = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    assert [event.step for event in server.Tensors(tag)] == [step for step, _ in pairs]
    return pairs


def strict_records(run_dir):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
