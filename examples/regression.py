"""Predict a table's `target` from its `sequence`, and stop when the validation Spearman no longer improves.

accelerate launch examples/regression.py csv=variants.csv    # follows the table's own split, if it has one

`accel-trainer train` is the complete job; this is a start for one of your own.
"""

import random
from dataclasses import dataclass, field

import torch

from accel_trainer import Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import EvalConfig, TrainConfig
from accel_trainer.protein import E1BatchPreparer, ModelConfig, read_table, split_table


@dataclass
class Config(TrainerConfig):
    csv: str = "variants.csv"
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_epochs=1000, freeze=["e1.mlm_head"]))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(metric="spearman", mode="max", patience=30))


class PooledE1(torch.nn.Module):
    def __init__(self, e1):
        super().__init__()
        self.e1, self.head = e1, torch.nn.Linear(e1.config.hidden_size, 1)

    def forward(self, inputs):
        embeddings = self.e1(**inputs).embeddings.masked_fill(inputs["sequence_ids"][..., None] < 0, -torch.inf)
        return self.head(embeddings.amax(dim=1)).squeeze(-1)  # a mean would drown the few residues that vary


class Regressor(Trainer):
    def compute_loss(self, batch):
        prediction, target = self.model(batch["inputs"]), batch["target"]
        return {"loss": (prediction - target).square().mean(), "prediction": prediction.detach(), "target": target}

    def compute_metrics(self, outputs):
        pair = torch.stack([outputs["prediction"], outputs["target"]])
        ranks = sum(torch.searchsorted(pair.sort().values, pair, right=right) for right in (False, True))  # ties share
        return {"spearman": ranks.double().corrcoef()[0, 1]}


def split(rows):
    sets = split_table(rows) or {"train": rows, "validation": [], "test": []}
    if not sets["validation"]:
        weights, undecided, sets["train"] = [8, 1, 0 if sets["test"] else 1], sets["train"], []
        for row in undecided:  # seeded by the sequence, so that duplicates fall on one side
            sets[random.Random(row["sequence"]).choices(list(sets), weights)[0]].append(row)
    return sets


if __name__ == "__main__":
    config, prepare = load_config(Config), E1BatchPreparer().get_batch_kwargs
    set_seed(config.seed)
    sets = split(read_table(config.csv, numbers=["target"]))
    spread, mean = torch.std_mean(torch.tensor([row["target"] for row in sets["train"]]))

    def collate(rows):
        targets = torch.tensor([row["target"] for row in rows])
        return {"inputs": prepare([row["sequence"] for row in rows]), "target": (targets - mean) / spread}

    model = PooledE1(config.model.build())
    trainer = Regressor(model, sets["train"], sets["validation"], config=config, collate_fn=collate)
    trainer.fit()
    if sets["test"]:
        spearman = trainer.evaluate(sets["test"], name="test", checkpoint="best")["spearman"]
        trainer.accelerator.print(f"test Spearman: {spearman:.3f}")
