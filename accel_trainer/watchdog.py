"""Detecting a process that has stopped making progress."""

_beats = 0
_activity = "starting"


def heartbeat() -> None:
    """Tell the watchdog that slow work is still moving. Cheap, safe from any thread, and harmless with no watchdog."""
    global _beats
    _beats += 1


def activity(what: str) -> None:
    """Record what this process is now doing, such as "loading a batch". Counts as progress."""
    global _activity, _beats
    _activity = what
    _beats += 1
