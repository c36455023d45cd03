"""Running a padded batch without its padding, and keeping the samples of an already packed batch apart."""

from accel_trainer.packing.call import ModelCall, can_pack, model_call
from accel_trainer.packing.host import remember_host_copy
from accel_trainer.packing.kernels import without_cudnn_attention
from accel_trainer.packing.parts import without_redirects

__all__ = ["ModelCall", "can_pack", "model_call", "remember_host_copy", "without_cudnn_attention", "without_redirects"]
