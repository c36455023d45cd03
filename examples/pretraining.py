"""Pretraining a small language model on a stream, to a token limit. The text is the source of Python's own library.

accelerate launch examples/pretraining.py    # the tokens are bytes, so nothing is downloaded
"""

import math
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from accel_trainer import Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import DataConfig, EvalConfig, OptimizerConfig, ScheduleConfig, TrainConfig

CONTEXT = 128


@dataclass
class Config(TrainerConfig):
    width: int = 128
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_tokens=500_000, skip_spikes=True))
    data: DataConfig = field(default_factory=lambda: DataConfig(batch_size=16))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 3e-3}, no_decay=True))
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(name="wsd", warmup_share=0.05))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(every_steps=100, max_samples=64))


class Blocks:
    """Takes one block from each file in turn. With a state dict, a resume need not read the stream again."""

    def __init__(self, files):
        self.files, self.position = files, 0

    def __iter__(self):
        while True:
            turn, file = divmod(self.position, len(self.files))
            self.position += 1
            text = self.files[file].read_bytes()
            start = turn * CONTEXT % (len(text) - CONTEXT)
            yield as_sample(text[start : start + CONTEXT])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def as_sample(text):
    return {"input_ids": list(text), "labels": list(text)}


class Pretrainer(Trainer):
    def derive_metrics(self, means):
        return {"bits_per_byte": means["loss"] / math.log(2)}


if __name__ == "__main__":
    config = load_config(Config)
    set_seed(config.seed)
    files = [file for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")) if file.stat().st_size > 4096]
    text = b"".join(file.read_bytes() for file in files[:4])
    held_out = [as_sample(text[start : start + CONTEXT]) for start in range(0, len(text) - CONTEXT, CONTEXT)]
    sizes = {"hidden_size": config.width, "intermediate_size": 3 * config.width, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))

    trainer = Pretrainer(model, Blocks(files[4:]), held_out, config=config)
    trainer.fit()

    exported = transformers.AutoModelForCausalLM.from_pretrained(trainer.export(trainer.run_dir / "export"))
    prompt = torch.tensor([list(b"    def __init__(")])
    sample = exported.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=40, pad_token_id=0)
    trainer.accelerator.print(f"sample -> {bytes(sample[0].tolist())}")
