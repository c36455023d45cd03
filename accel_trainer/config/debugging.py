"""The slow switches behind `debug=true`."""

import logging
import os

import torch

logger = logging.getLogger(__name__)


def enable_debugging() -> None:
    """Call it before the process group exists. Variables that the user has set are kept."""
    if torch.cuda.is_initialized() and "CUDA_LAUNCH_BLOCKING" not in os.environ:
        logger.warning("CUDA has already started, so launches do not block; set CUDA_LAUNCH_BLOCKING=1 in the shell")
    os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")
    os.environ.setdefault("NCCL_DEBUG", "INFO")
    os.environ.setdefault("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    if torch.distributed.is_available():
        torch.distributed.set_debug_level_from_env()  # torch read the variable when it was imported
    torch.autograd.set_detect_anomaly(True)
