import os

import pytest
import torch

from accel_trainer.config.debugging import enable_debugging
from accel_trainer.config.values import canonical_precision, parse_duration
from accel_trainer.errors import ConfigError
from tests.support.processes import run_processes


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("3h50m", 13800), ("90s", 90), ("90", 90), ("1.5 hours", 5400), ("1d 2min", 86520), ("1-03:50:00", 100200)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-3h", "1:30", "3h50", "5ms"])
def test_unclear_durations_are_refused(text):
    with pytest.raises(ConfigError, match="3h50m"):
        parse_duration(text)


def test_precisions():
    spellings = ["BF16", torch.bfloat16, "half", "16-mixed", "fp32", False, "no"]
    assert list(map(canonical_precision, spellings)) == ["bf16", "bf16", "fp16", "fp16", "no", "no", "no"]
    with pytest.raises(ConfigError, match="fp8"):
        canonical_precision("fp8")


def debug_switches():
    enable_debugging()
    level = torch.distributed.get_debug_level().name
    return torch.is_anomaly_enabled(), level, os.environ["CUDA_LAUNCH_BLOCKING"], os.environ["NCCL_DEBUG"]


def test_debugging_turns_the_switches_on_and_keeps_the_users_own():
    assert run_processes(debug_switches, count=1, env={"NCCL_DEBUG": "WARN"}) == [(True, "DETAIL", "1", "WARN")]
