"""Predict a table's `target` from its `sequence`, and stop when the validation Spearman no longer improves.

accelerate launch examples/regression.py csv=variants.csv    # split by FLIP's `set` and `validation` columns, if any
"""

import random
from dataclasses import dataclass, field

import torch

from accel_trainer import Trainer, TrainerConfig, load_config, load_weights, set_seed
from accel_trainer.config.schema import EvalConfig, TrainConfig
from accel_trainer.protein import E1BatchPreparer, ModelConfig, read_table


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


if __name__ == "__main__":
    config, prepare = load_config(Config), E1BatchPreparer().get_batch_kwargs
    set_seed(config.seed)
    sets = {"train": [], "validation": [], "test": []}
    for row in read_table(config.csv, numbers=["target"]):
        name = row.get("set", "").lower() or random.Random(row["sequence"]).choices(list(sets), [8, 1, 1])[0]
        sets["validation" if row.get("validation", "").lower() == "true" or name[:3] == "val" else name].append(row)
    spread, mean = torch.std_mean(torch.tensor([row["target"] for row in sets["train"]]))

    def collate(rows):
        targets = torch.tensor([row["target"] for row in rows])
        return {"inputs": prepare([row["sequence"] for row in rows]), "target": (targets - mean) / spread}

    model = PooledE1(config.model.build())
    trainer = Regressor(model, sets["train"], sets["validation"], config=config, collate_fn=collate)
    trainer.fit()
    load_weights(model, trainer.run_dir, checkpoint="best")
    trainer.accelerator.print(f"test Spearman: {trainer.evaluate(sets['test'], name='test')['spearman']:.3f}")
