"""`eager` marks code that torch.compile must leave alone, because each new set of lengths would compile it again."""

import os
from importlib import import_module

import torch

# Loading the compiler sets this variable to its default, and importing our package must change none.
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
if _CACHE_VARIABLE not in os.environ:
    import_module("torch._dynamo")
    os.environ.pop(_CACHE_VARIABLE, None)

eager = torch.compiler.disable
