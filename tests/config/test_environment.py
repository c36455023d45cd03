import os
import subprocess
import sys

import torch

from accel_trainer import Trainer

IMPORT_EVERYTHING = """
import os, sys
before = dict(os.environ)
from accel_trainer import *
assert "torch._dynamo" not in sys.modules, "importing the Trainer loads the compiler, which is slow"
from accel_trainer.protein import *
from accel_trainer.tracking import *
assert dict(os.environ) == before, os.environ.items() - before.items()
"""


def test_importing_changes_no_variable_and_needs_none():
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TORCHINDUCTOR_"))}
    result = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], env=bare, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_tokenizer_threads_are_off_in_loader_workers_alone(monkeypatch):
    class Echo(Trainer):
        def eval_step(self, batch):
            return {"setting": batch}

    def collate(samples):
        return [os.environ.get("TOKENIZERS_PARALLELISM") for _ in samples]

    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    trainer = Echo(torch.nn.Linear(1, 1), config={"data": {"num_workers": 1}}, collate_fn=collate)
    assert trainer.predict([0, 1])["setting"] == ["false", "false"]
    assert "TOKENIZERS_PARALLELISM" not in os.environ
