"""Predict a measured property from the sequence, and stop when the validation Spearman no longer improves.

accelerate launch examples/regression.py csv=variants.csv

The table has `sequence` and `target` columns. FLIP's `set` and `validation` columns decide the split if they are there.
"""

import random
from dataclasses import dataclass, field

import torch

from accel_trainer import Trainer, TrainerConfig, load_config, load_weights, set_seed
from accel_trainer.config.schema import EvalConfig, OptimizerConfig, TrainConfig, setting
from accel_trainer.protein import E1BatchPreparer, ModelConfig, read_table


@dataclass
class Config(TrainerConfig):
    csv: str = setting("variants.csv", "the table")
    max_residues: int = setting(1020, "only so many residues of each sequence are read")
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_epochs=100))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 1e-3}))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(metric="spearman", mode="max", patience=30))


class PooledE1(torch.nn.Module):
    def __init__(self, masked_lm):
        super().__init__()
        self.encoder, self.head = masked_lm.model, torch.nn.Linear(masked_lm.config.hidden_size, 1)

    def forward(self, batch):
        keys = "input_ids", "within_seq_position_ids", "global_position_ids", "sequence_ids", "sequence_lengths"
        real = (batch["sequence_ids"] >= 0).unsqueeze(-1)
        return self.head((self.encoder(*(batch[key] for key in keys)) * real).sum(1) / real.sum(1)).squeeze(-1)


def ranks(values):
    """Ties share the mean of their ranks."""
    _, group, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts - 1) / 2)[group]


class Regressor(Trainer):
    def compute_loss(self, batch):
        prediction, target = self.model(batch), batch["target"]
        return {"loss": (prediction - target).square().mean(), "prediction": prediction.detach(), "target": target}

    def compute_metrics(self, outputs):
        return {
            "spearman": torch.stack([ranks(outputs["prediction"]), ranks(outputs["target"])]).corrcoef()[0, 1].item()
        }


def main() -> None:
    config, preparer = load_config(Config), E1BatchPreparer()
    set_seed(config.seed)
    sets = {"train": [], "validation": [], "test": []}
    for row in read_table(config.csv, numbers=["target"]):
        name = row.get("set", "").lower() or random.choices(list(sets), weights=[8, 1, 1])[0]
        sets["validation" if row.get("validation", "").lower() == "true" else name].append(row)

    def collate(rows):
        sequences = [row["sequence"][: config.max_residues] for row in rows]
        lengths, targets = [[len(text) + 4] for text in sequences], torch.tensor([row["target"] for row in rows])
        return preparer.get_batch_kwargs(sequences) | {"sequence_lengths": lengths, "target": targets}

    model = PooledE1(config.model.build())
    trainer = Regressor(model, sets["train"], sets["validation"], config=config, collate_fn=collate)
    trainer.fit()
    load_weights(model, trainer.run_dir, checkpoint="best")
    trainer.accelerator.print(f"test Spearman: {trainer.evaluate(sets['test'], name='test')['spearman']:.3f}")


if __name__ == "__main__":
    main()
