"""This process's rank and device, and collectives on Python values. Everything here also works with no process group.

These collectives use gloo even on GPUs: reading the result of an NCCL collective would stall the device.
"""

import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from accel_trainer.errors import AccelTrainerError

T = TypeVar("T")

# Training processes save and stop on these, and their loader workers ignore them.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

# How long a collective waits for the other processes. The Trainer sets it before the groups are made.
timeout = timedelta(minutes=30)

_hooks = threading.local()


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
    """A logger that is silent on all but the main process, for messages that are the same on each."""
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


def spans_machines() -> bool:
    return "MASTER_ADDR" in os.environ and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < world_size()


def choose_gloo_interface(store: Any, own_rank: int, processes: int) -> None:
    """Make gloo use the network interface that leads to the other machines. Every process calls this.

    By itself gloo announces the address of the host name, which Debian maps to 127.0.1.1. The route to MASTER_ADDR
    shows a better one, except on the master machine, where that name may be the loopback too. There the route to
    another machine's address is used.
    """
    store = dist.PrefixStore("accel_trainer/address", store)
    address = _source_address(os.environ["MASTER_ADDR"])
    store.set(str(own_rank), address)
    if not address:
        others = (store.get(str(other)).decode() for other in reversed(range(processes)))
        address = next((_source_address(other) for other in others if other), "")
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _source_address(host: str) -> str:
    """This machine's address on the route to `host`, or "" if that is the loopback or there is no route."""
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return ""
    for family, kind, _, _, destination in candidates:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(destination)  # for UDP this only looks up the route, and sends nothing
            address = probe.getsockname()[0].partition("%")[0]
            if not ipaddress.ip_address(address).is_loopback:
                return address
    return ""


def _new_gloo_group(group_timeout: timedelta) -> Any:
    if spans_machines():
        choose_gloo_interface(dist.distributed_c10d._get_default_store(), rank(), world_size())
    return dist.new_group(backend="gloo", timeout=group_timeout)


@lru_cache(maxsize=1)
def _host_group_for(world: Any) -> Any:
    return world if dist.get_backend() == "gloo" else _new_gloo_group(timeout)


def host_group() -> Any:
    """All processes on gloo."""
    return _host_group_for(dist.group.WORLD)


@lru_cache(maxsize=1)
def _long_timeout_group_for(world: Any) -> Any:
    """The main process may upload or export for longer than gloo's half hour. Its death still ends the wait at once."""
    return _new_gloo_group(timedelta(days=7))


def extend_timeout(group: Any) -> None:
    """Give a group that other code made at least our `timeout`. A longer one, which the user chose, stays."""
    options = getattr(group._get_backend(device()), "options", None)
    if options is not None and options._timeout < timeout and group.name() in ("gloo", "nccl"):
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def end_group() -> None:
    """The side groups go first: their threads would abort the process if they lived until Python shuts down."""
    _host_group_for.cache_clear()
    _long_timeout_group_for.cache_clear()
    dist.destroy_process_group()


@contextmanager
def before_each_collective(action: Callable[[], None]) -> Iterator[None]:
    """In this block and thread, `barrier` and the gathers first call `action`, to finish what others may wait for."""
    _hooks.before_collective = action
    try:
        yield
    finally:
        del _hooks.before_collective


def _run_collective_hook() -> None:
    getattr(_hooks, "before_collective", lambda: None)()


def barrier() -> None:
    """Wait until every process has called this."""
    if has_group():
        _run_collective_hook()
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
    _run_collective_hook()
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
    results: list[Any] = _on_all(work if is_main() else lambda: None, _long_timeout_group_for(dist.group.WORLD))
    return results[0]


def _failed_elsewhere(error: Exception) -> AccelTrainerError:
    return AccelTrainerError(f"process {rank()} failed with {type(error).__name__}: {error}")
