"""Who this process is, and how the processes agree. Everything here also works with no process group.

Agreement goes through gloo even on GPUs: reading the result of an NCCL collective would stall the device.
"""

import logging
import os
import signal
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from accel_trainer.errors import AccelTrainerError

T = TypeVar("T")

# Training processes save and stop on these, and their loader workers ignore them.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

# How long a collective waits for the other processes. The Trainer sets it before the groups are made.
timeout = timedelta(minutes=30)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    """Before the process group exists, this is what the launcher announced."""
    return dist.get_rank() if has_group() else int(os.environ.get("RANK", 0))


def local_rank() -> int:
    return max(int(os.environ.get("LOCAL_RANK", 0)), 0)


def world_size() -> int:
    return dist.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    return rank() == 0


def main_logger(name: str) -> logging.Logger:
    """For messages that every process would give alike."""
    logger = logging.getLogger(name)
    logger.addFilter(lambda _: is_main())
    return logger


def launcher_flag(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def wants_cpu() -> bool:
    return launcher_flag("ACCELERATE_USE_CPU") or torch.accelerator.current_accelerator(check_available=True) is None


def device() -> torch.device:
    """The device that this process trains on."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or wants_cpu():
        return torch.device("cpu")
    return torch.device(kind.type, local_rank() % torch.accelerator.device_count())


@lru_cache(maxsize=1)
def _host_group_beside(world: Any) -> Any:
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=timeout)


def host_group() -> Any:
    return _host_group_beside(dist.group.WORLD)


@lru_cache(maxsize=1)
def _patient_group_beside(world: Any) -> Any:
    """The main process may upload or export for longer than gloo's half hour. Its death still ends the wait at once."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def extend_timeout(group: Any) -> None:
    """Give a group that other code made at least our `timeout`. A longer one, which the user chose, stays."""
    options = getattr(group._get_backend(device()), "options", None)
    if options is not None and options._timeout < timeout and group.name() in ("gloo", "nccl"):
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def end_group() -> None:
    """The side groups go first: their threads would abort the process if they lived until Python shuts down."""
    _host_group_beside.cache_clear()
    _patient_group_beside.cache_clear()
    dist.destroy_process_group()


def barrier() -> None:
    if has_group():
        dist.barrier(host_group())


def all_reduce_max(values: list[int]) -> list[int]:
    """The largest of each value over the processes. Cheap enough for every step."""
    if not has_group():
        return values
    tensor = torch.tensor(values, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, host_group())
    return tensor.tolist()


def gather(value: T) -> list[T]:
    """Every process's host-side value, in rank order, on every process."""
    return gather_over(value, host_group() if has_group() else None)


def gather_over(value: T, group: Any) -> list[T]:
    if group is None:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def on_all(work: Callable[[], T]) -> list[T]:
    """Run `work` on every process and gather the results. If it fails on one, it raises on all."""
    return _on_all(work, host_group() if has_group() else None)


def _on_all(work: Callable[[], T], group: Any) -> list[T]:
    try:
        result = work()
    except Exception as error:
        gather_over((None, error if isinstance(error, AccelTrainerError) else _failed_elsewhere(error)), group)
        raise
    outcomes: list[tuple[T, Exception | None]] = gather_over((result, None), group)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_main(work: Callable[[], T]) -> T:
    """Run `work` on the main process alone. Every process gets its result, or its error."""
    if not has_group():
        return work()
    results: list[Any] = _on_all(work if is_main() else lambda: None, _patient_group_beside(dist.group.WORLD))
    return results[0]


def _failed_elsewhere(error: Exception) -> AccelTrainerError:
    return AccelTrainerError(f"process {rank()} failed with {type(error).__name__}: {error}")
