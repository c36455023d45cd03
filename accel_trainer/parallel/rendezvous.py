"""Starting the process group of a job that spans machines, or that `--max_restarts` may start again.

The launcher's store outlives its workers, so a new worker may read the address of a dead one and fail. Each attempt
therefore gets keys of its own. The restart count cannot name them: every machine counts for itself.
"""

import os
import time
import uuid

import torch.distributed as dist

from accel_trainer import distributed
from accel_trainer.errors import RunError


def start_process_group() -> None:
    """Start the process group, which Accelerate then adopts. Other launches are left to Accelerate."""
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not (may_restart or distributed.spans_machines()) or distributed.world_size() == 1 or dist.is_initialized():
        return
    store, rank, processes = next(dist.rendezvous("env://"))
    attempt = _attempt_name(dist.PrefixStore("accel_trainer", store), rank, processes)
    backend = dist.get_default_backend_for_device(distributed.device())
    store = dist.PrefixStore(attempt, store)
    if distributed.spans_machines():
        distributed.choose_gloo_interface(store, rank, processes)
    dist.init_process_group(backend, store=store, rank=rank, world_size=processes, timeout=distributed.timeout)


def _attempt_name(store: dist.Store, rank: int, processes: int) -> str:
    """A new name for all processes. Each asks under a random key, and rank 0 answers until all have confirmed."""
    fresh = uuid.uuid4().hex
    if rank:
        store.set(f"question/{rank}", fresh)
        name = store.get(f"answer/{fresh}").decode()
        store.add(f"confirmed/{name}", 1)
        return name
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    while store.add(f"confirmed/{fresh}", 0) < processes - 1:
        if time.monotonic() > deadline:
            raise RunError("some processes never joined; check that the launcher runs on every machine")
        for other in range(1, processes):
            store.set(f"answer/{store.get(f'question/{other}').decode()}", fresh)
        time.sleep(0.05)
    return fresh
