"""Names of precisions, and which of them a device can do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from accel_trainer.config.values import canonical_precision
from accel_trainer.errors import ConfigError

_DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def resolve_dtype(precision: str | torch.dtype) -> torch.dtype:
    """The dtype for fp16, bf16, fp32 or no, in any of their usual spellings."""
    return _DTYPES[canonical_precision(str(precision).removeprefix("torch."))]


def mixed_precision_for(precision: str | None, device: torch.device) -> str:
    """Accelerate's setting for a precision (None: the launcher's), which `device` must really be able to do."""
    origin = "precision" if precision is not None else "the launcher's mixed_precision"
    if precision is None:
        precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    setting = canonical_precision(precision)
    if setting == "fp16" and device.type == "cpu":
        raise ConfigError(f"{origin} is fp16, which a CPU would silently run as fp32; set precision=bf16 or fp32")
    if setting == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise ConfigError(f"{origin} is bf16, which {torch.cuda.get_device_name(device)} lacks; set precision=fp16")
    return setting


@contextmanager
def tf32_set_to(allowed: bool | None) -> Iterator[None]:
    """Allow or forbid TF32 in fp32 matmuls and convolutions inside this block. None leaves torch's switches alone."""
    if allowed is None:
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # torch has two interfaces for this. Only the new one can always be read, and only the old one sets both.
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
