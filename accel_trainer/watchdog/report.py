"""Which rank stalled and which are only waiting for it, and the text that says so."""

import re
from collections.abc import Iterable, Mapping
from textwrap import indent

from accel_trainer.watchdog.peers import Status

MAX_RANKS_IN_DETAIL = 8
# The innermost Python frame of a thread that is inside a collective. DDP waits for its all-reduce in `backward`.
_COLLECTIVE_FRAME = re.compile(
    r"torch/distributed/(?!checkpoint)|torch/nn/parallel/|accel_trainer/(distributed|parallel/layout)\.py"
    r"| in _engine_run_backward$"
)
_THREAD_HEADING = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*:\n", re.MULTILINE)


def stacks_by_thread(dump: str) -> dict[int, str]:
    """Split what `faulthandler` wrote. Each stack has its innermost call first."""
    parts = _THREAD_HEADING.split(dump)[1:]
    return {int(thread, 16): stack.rstrip() for thread, stack in zip(parts[::2], parts[1::2], strict=True)}


def is_in_collective(status: Status) -> bool:
    frames = [line for line in status.stack.splitlines() if "File " in line]
    return bool(frames) and _COLLECTIVE_FRAME.search(frames[0]) is not None


def stalled_ranks(statuses: Mapping[int, Status], world_size: int) -> list[int]:
    """The ranks that hold up the others. Empty if all wait in a collective at the same point of the loop.

    `statuses` lacks the ranks whose monitors are silent.
    """
    unresponsive = [rank for rank in range(world_size) if rank not in statuses or statuses[rank].is_frozen]
    if unresponsive:
        return unresponsive
    outside = [status for status in statuses.values() if not is_in_collective(status)]
    # A rank that waits for a GPU collective can block in any call, but it has got further than the one it waits for.
    suspects = outside or list(statuses.values())
    least = min(status.loop_position for status in suspects)
    behind = sorted(status.rank for status in suspects if status.loop_position == least)
    return behind if outside or len(behind) < world_size or world_size == 1 else []


def headline(statuses: Mapping[int, Status], world_size: int) -> str:
    stalled = stalled_ranks(statuses, world_size)
    if not stalled:
        return "all ranks are waiting in a collective; check the network, and that every rank makes the same calls"
    groups: dict[str, list[int]] = {}
    for rank in stalled:
        groups.setdefault(_problem(statuses.get(rank)), []).append(rank)
    return "; ".join(f"{_ranks(ranks)} {problem}" for problem, ranks in groups.items())


def details(statuses: Mapping[int, Status], world_size: int) -> str:
    """The stalled ranks with all their stacks, then the others, of which those with the same stack are shown once."""
    stalled = [rank for rank in stalled_ranks(statuses, world_size) if rank in statuses][:MAX_RANKS_IN_DETAIL]
    sections = []
    for status in (statuses[rank] for rank in stalled):
        title = f"Rank {status.rank} (pid {status.pid} on {status.host}), in: {status.activity}"
        others = [indent(f"{name}:\n{stack}", "  ") for name, stack in status.other_stacks.items()]
        sections.append("\n".join([title, status.stack or "  (no stack: the process did not answer)", *others]))
    groups: dict[tuple[str, str], list[int]] = {}
    for rank in sorted(statuses.keys() - stalled):
        groups.setdefault((statuses[rank].activity, statuses[rank].stack), []).append(rank)
    for (activity, stack), ranks in groups.items():
        sections.append(f"{_ranks(ranks).capitalize()}, in: {activity}\n{stack}".rstrip())
    return "\n".join(["Stacks, most recent call first:", *sections])


def _problem(status: Status | None) -> str:
    if status is None:
        return "stopped answering (frozen, on a machine that is down, or busy outside the Trainer's calls)"
    if status.is_frozen:
        return f"stalled (frozen, as by SIGSTOP) in: {status.activity}"
    return f"stalled in: {status.activity}"


def _ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" or "ranks 0, 2-7"."""
    spans: list[list[int]] = []
    for rank in ranks:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
    return f"rank {listed}" if listed.isdecimal() else f"ranks {listed}"
