"""A strict stand-in for a GPU, so that the code for devices runs on a machine that has none.

The device is "sim:0". Like a GPU it refuses to mix its tensors with the host's, has its own random generator and
autocast, and cannot be used in a forked process. It also counts each read back to the host, which on a GPU would wait
for all queued work. It has no streams, pinned memory, collectives, sparse tensors, `torch.Generator` or fused RNN
cells, and says nothing about speed or memory.

A process cannot unregister a device, so tests use it in a process of their own: decorate a test with `@on_standin`,
or call `run_on_standin(function)`. To run a script on it, from the repository's root:

    accelerate launch -m tests.support.standin train.py train.max_steps=20
"""

import ast
import functools
import os
import runpy
import sys
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec
from pathlib import Path

from accel_trainer import Callback
from tests.support import standin_device
from tests.support.processes import run_processes

DEVICE = f"{standin_device.NAME}:0"


def install():
    """Register the device in this process, and make Accelerate and the Trainer choose it."""
    standin_device.register()
    os.environ.pop("ACCELERATE_USE_CPU", None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = DEVICE


def run_on_standin(function, *args, env=None, timeout=240):
    """The result of `function(*args)` in a new process that has the device. Return no device tensors."""
    return run_processes(_install_and_call, function, args, count=1, env=env, timeout=timeout)[0]


def on_standin(test):
    """Run a module-level test function with the device. Its arguments must be picklable, as `tmp_path` is."""

    @functools.wraps(test)
    def in_own_process(**arguments):
        run_on_standin(_call_test, test.__module__, test.__name__, arguments)

    return in_own_process


@contextmanager
def host_reads():
    """Gives a Counter of the block's reads back to the host, keyed by "file:line"."""
    reads = Counter()
    standin_device.read_counters.append(reads)
    try:
        yield reads
    finally:
        standin_device.read_counters[:] = [other for other in standin_device.read_counters if other is not reads]


class StepReads(Callback):
    """`reads[n]` counts the reads from the end of step n - 1 to the end of step n.

    That includes the logging, evaluation and checkpoint that followed step n - 1.
    """

    def __init__(self):
        self.reads = {}
        self._since_last_step = Counter()
        standin_device.read_counters.append(self._since_last_step)

    def on_step_end(self, trainer):
        self.reads[trainer.state.step] = dict(self._since_last_step)
        self._since_last_step.clear()

    def during(self, steps):
        """The reads of these steps together, as {"file:line": count}."""
        return dict(sum((Counter(self.reads[step]) for step in steps), Counter()))


def _install_and_call(function, args):
    install()
    return function(*args)


def _call_test(module_name, name, arguments):
    module = sys.modules.get(module_name) or _import_with_detailed_asserts(module_name)
    getattr(module, name).__wrapped__(**arguments)


def _import_with_detailed_asserts(name):
    """As pytest imports a test module, so that a failed assert shows its values."""
    from _pytest.assertion.rewrite import rewrite_asserts

    spec = find_spec(name)
    source = Path(spec.origin).read_bytes()
    tree = ast.parse(source)
    rewrite_asserts(tree, source, spec.origin)
    module = sys.modules[name] = module_from_spec(spec)
    exec(compile(tree, spec.origin, "exec"), vars(module))
    return module


def _run_script():
    if len(sys.argv) < 2:
        raise SystemExit("usage: accelerate launch -m tests.support.standin SCRIPT [ARGUMENT ...]")
    install()
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_script()
