"""Numbers and names, formatted for the screen and the log file."""

import math
import re
from collections.abc import Mapping

# Control characters, line separators, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str, multiline: bool = False) -> str:
    """`text` with its control characters spelt out, as in `\\x1b`. `multiline` keeps newlines and tabs.

    Names of metrics and sets can come from a dataset or a download, and must not send commands to a terminal.
    """
    kept = "\n\t" if multiline else ""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in kept else ascii(match[0])[1:-1], text)


def format_count(count: float) -> str:
    """950, 12.5K, 1.2M, 3.4B."""
    if abs(round(count)) < 1000:
        return str(round(count))
    for unit in "KMB":
        count /= 1000
        if abs(round(count, 1)) < 1000:
            return f"{count:.1f}{unit}"
    return f"{count / 1000:.1f}T"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def format_metric(key: str, value: float) -> str:
    if not math.isfinite(value):
        return str(value)
    if key.endswith("_share"):
        return f"{value:.1%}"
    if key.endswith(("_per_s", "_gb")):
        return format_count(value) if value >= 100 else f"{value:.3g}"
    if key == "lr":
        return f"{value:.3g}"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join([f"{printable(key)} {format_metric(key, value)}" for key, value in metrics.items()])
