"""Image classification with a pretrained ResNet: augmentation in training only, frozen BatchNorm, and an EMA.

accelerate launch examples/image_classification.py    # tells three shapes apart in noisy pictures
"""

from dataclasses import dataclass, field

import torch
import transformers
from torch.utils.data import default_collate

from accel_trainer import EMA, Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import EvalConfig, OptimizerConfig, TrainConfig

SHAPES = {"diamond": 1, "disc": 2, "square": torch.inf}  # each is the unit ball of that norm
FASTER_HEAD = OptimizerConfig(params={"lr": 1e-4}, groups=[{"params": "classifier", "lr": 3e-3}])


@dataclass
class Config(TrainerConfig):
    model: str = "microsoft/resnet-50"
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_epochs=3))
    optimizer: OptimizerConfig = field(default_factory=lambda: FASTER_HEAD)
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(metric="accuracy", mode="max"))


class Classifier(Trainer):
    def compute_metrics(self, outputs):
        return {"accuracy": (outputs["logits"].argmax(-1) == outputs["labels"]).float().mean()}


def picture(label):
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, 48)] * 2) + 0.4 * (torch.rand(2) - 0.5)
    inside = points.norm(p=list(SHAPES.values())[label], dim=1).view(48, 48) < 0.4 + 0.3 * torch.rand(())
    return {"pixel_values": inside * (1 + torch.rand(3, 1, 1)) + 0.2 * torch.randn(3, 48, 48), "labels": label}


def augment(samples):
    """It draws from torch's global generator, which the Trainer seeds, so a resumed run sees the same pictures."""
    turn = lambda image: image.rot90(int(torch.randint(4, ())), (1, 2)) * (0.8 + 0.4 * torch.rand(()))  # noqa: E731
    return default_collate([{**sample, "pixel_values": turn(sample["pixel_values"])} for sample in samples])


if __name__ == "__main__":
    config = load_config(Config)
    set_seed(config.seed)
    transformers.logging.set_verbosity_error()  # or it reports that the classification head is new
    load = transformers.AutoModelForImageClassification.from_pretrained
    model = load(config.model, id2label=dict(enumerate(SHAPES)), ignore_mismatched_sizes=True)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval().requires_grad_(False)  # a frozen normalization layer keeps its mode and its statistics
    train, held_out = ([picture(number % 3) for number in range(count)] for count in (256, 96))

    collators = {"collate_fn": augment, "eval_collate_fn": default_collate}
    trainer = Classifier(model, train, held_out, config=config, callbacks=[EMA(0.8)], **collators)
    trainer.fit()

    exported = load(trainer.export(trainer.run_dir / "export"))  # the best checkpoint's average
    guesses = exported(default_collate([picture(label) for label in range(3)])["pixel_values"]).logits.argmax(-1)
    trainer.accelerator.print(f"{list(SHAPES)} -> {[exported.config.id2label[int(guess)] for guess in guesses]}")
