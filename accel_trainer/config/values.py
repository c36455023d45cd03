"""Parsing precisions and durations, each of which has several spellings."""

import re

from accel_trainer.errors import ConfigError

_PRECISIONS = {
    "no": ("no", "none", "off", "false", "fp32", "f32", "float32", "float", "full", "32", "32-true"),
    "fp16": ("fp16", "f16", "float16", "half", "16", "16-mixed", "fp16-mixed"),
    "bf16": ("bf16", "bfloat16", "bf16-mixed"),
}
_NUMBER = r"(\d+(?:\.\d+)?)"
_WITH_UNITS = re.compile(
    "".join(
        rf"(?:{_NUMBER}\s*(?:{unit})\s*)?"
        for unit in ("d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?")
    )
)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def canonical_precision(text: object) -> str:
    """Accelerate's name for a precision: "no", "fp16" or "bf16"."""
    spelling = str(text).strip().lower().removeprefix("torch.")
    for name, spellings in _PRECISIONS.items():
        if spelling in spellings:
            return name
    raise ConfigError(f"precision {text!r} is not supported; use bf16, fp16, fp32 or no")


def parse_duration(text: str | float) -> float:
    """The seconds in "3h50m", in SLURM's "1-03:50:00", or in a bare number of seconds."""
    spelling = str(text).strip().lower()
    if re.fullmatch(_NUMBER + r"(e[-+]?\d+)?", spelling):
        return float(spelling)
    match = _CLOCK.fullmatch(spelling) or _WITH_UNITS.fullmatch(spelling)
    if not spelling or not match:
        raise ConfigError(f"{text!r} is not a duration; write it as in 3h50m, 90s or 03:50:00")
    return sum(float(count or 0) * unit for count, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
