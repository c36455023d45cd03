"""A contrastive encoder that finds a function of Python's standard library from a description of it.

accelerate launch examples/contrastive.py    # the negatives are the whole global batch, on any number of processes
"""

import inspect
import random
from dataclasses import dataclass, field
from importlib import import_module

import torch
import transformers
from torch.nn import functional as F

from accel_trainer import Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import EvalConfig, OptimizerConfig, TrainConfig

MODULES = ["os", "os.path", "math", "operator", "shutil", "inspect", "statistics", "random", "time", "socket"]


@dataclass
class Config(TrainerConfig):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_epochs=2))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 5e-5}))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(at_start=True))


def embed(model, tokens):
    return F.normalize((model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))


class Contrastive(Trainer):
    def compute_loss(self, batch):
        queries = embed(self.model, batch["descriptions"])
        keys, start = self.gather_rows(embed(self.model, batch["names"]))  # of all processes, with gradients
        scores, targets = 20 * queries @ keys.T, start + torch.arange(len(queries), device=keys.device)
        return {"loss": F.cross_entropy(scores, targets), "accuracy": (scores.argmax(1) == targets).float().mean()}


def functions(module):
    public = [(name, value) for name, value in sorted(vars(import_module(module)).items()) if name[0] != "_"]
    return [(f"{module}.{name}", value.__doc__) for name, value in public if inspect.isroutine(value) and value.__doc__]


if __name__ == "__main__":
    config = load_config(Config)
    set_seed(config.seed)
    transformers.logging.set_verbosity_error()  # or it reports that the pooling layer is left out
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    model = transformers.AutoModel.from_pretrained(config.model, add_pooling_layer=False)
    pairs = [pair for module in MODULES for pair in functions(module)]
    random.shuffle(pairs)

    def tokenize(texts):
        return tokenizer(list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt")

    def collate(pairs):
        return dict(zip(["names", "descriptions"], map(tokenize, zip(*pairs, strict=True)), strict=True))

    trainer = Contrastive(model, pairs[75:], pairs[:75], config=config, collate_fn=collate, tokenizer=tokenizer)
    trainer.fit()

    encoder = transformers.AutoModel.from_pretrained(
        trainer.export(trainer.run_dir / "export"), add_pooling_layer=False
    )
    names, query = [name for name, _ in pairs], "Compute the square root of a number."
    with torch.no_grad():
        scores = embed(encoder, tokenize(names)) @ embed(encoder, tokenize([query]))[0]
    trainer.accelerator.print(f"{query} -> {names[scores.argmax()]}")
