"""Worker processes that survive a stop signal, and that always end when the training process wants them to.

Launchers and SLURM signal every process of a job, and a worker's death would interrupt the last save. So workers
ignore the stop signals from their first instruction on, and are ended with SIGKILL.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from multiprocessing import context, resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from accel_trainer.distributed import STOP_SIGNALS
from accel_trainer.errors import DataError

# A worker that is told to end gets this long to finish its sample.
_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class WorkerOptions:
    """What a ready-made DataLoader says about its workers."""

    init_fn: Callable[[int], None] | None = None
    timeout: float = 0  # seconds to wait for a batch; 0 is no limit
    prefetch_factor: int | None = None
    start_method: str | None = None

    def context(self) -> Any:
        """Under forkserver the workers are spawned: the server dies of SIGTERM, and its workers then count as dead."""
        default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        return _ForkContext() if (self.start_method or default) == "fork" else _SpawnContext()


class _Worker(multiprocessing.process.BaseProcess):
    def start(self) -> None:
        # The child inherits the blocked signals, which covers the seconds that it may spend importing.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._start_blocked()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    def _start_blocked(self) -> None:
        super().start()

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout and min(timeout, _GRACE_SECONDS))

    def terminate(self) -> None:
        self.kill()


class _ForkedWorker(_Worker, context.ForkProcess):
    pass


class _SpawnedWorker(_Worker, context.SpawnProcess):
    def _start_blocked(self) -> None:
        resource_tracker.ensure_running()  # starting it unblocks SIGINT and SIGTERM
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            super()._start_blocked()
        except Exception as error:
            if "pickle" not in str(error) and "local object" not in str(error):
                raise
            raise DataError(
                f"the data or the collator cannot be sent to a spawned worker ({error}). Define it at the top level of "
                "a module, call multiprocessing.set_start_method('fork'), or use no workers"
            ) from error


class _ForkContext(context.ForkContext):
    Process = _ForkedWorker


class _SpawnContext(context.SpawnContext):
    Process = _SpawnedWorker


def prepare_worker() -> None:
    """The first call in a worker."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker that is stuck in a sample would otherwise outlive a training process that was killed."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(0)


def map_in_workers(
    function: Callable[[Any], Any],
    tasks: Iterable[Any],
    workers: int,
    options: WorkerOptions,
    dataset: Any,
    pin_memory: bool = False,
) -> Generator[Any, None, None]:
    """`function(task)` for each task, in order and ahead of need. `dataset` is what `get_worker_info()` shows.

    Close the generator when leaving early, which ends the workers.
    """
    loader = DataLoader(
        _Tasks(function, dataset),
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=partial(_start_loader_worker, options.init_fn),
        pin_memory=pin_memory,
        timeout=options.timeout,
        prefetch_factor=options.prefetch_factor,
        multiprocessing_context=options.context(),
        generator=torch.Generator(),  # otherwise starting the workers would advance the global one
    )
    results: Any = iter(loader)
    try:
        yield from results
    except RuntimeError as error:
        if not str(error).startswith("DataLoader timed out"):
            raise
        raise timed_out(options) from None
    finally:
        results._shutdown_workers()  # a traceback can keep the iterator alive


def timed_out(options: WorkerOptions) -> DataError:
    return DataError(
        f"the DataLoader timed out: a worker gave no batch for {options.timeout:g} s. Look for a sample that hangs, "
        "or raise its timeout"
    )


def stopped_iteration(culprit: str) -> DataError:
    """Passed on as it is, a StopIteration would be taken for the end of the data."""
    return DataError(f"{culprit} raised StopIteration, as next() does on an empty iterator; mend or remove that sample")


class _Tasks(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any], dataset: Any) -> None:
        self.function, self.dataset = function, dataset

    def __getitem__(self, task: Any) -> Any:
        return self.function(task)


def _unchanged(result: Any) -> Any:
    return result


def _start_loader_worker(init_fn: Callable[[int], None] | None, worker: int) -> None:
    prepare_worker()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own dataset there
    if init_fn is not None:
        try:
            init_fn(worker)
        except StopIteration as error:
            raise stopped_iteration("worker_init_fn") from error
