"""A small GAN on generated pictures of discs: two models, two optimizers, an EMA and a grid of samples.

accelerate launch examples/gan.py        the grids go to TensorBoard and to samples/ in the run's folder
"""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

from accel_trainer import EMA, Callback, Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import OptimizerConfig, TrainConfig

SIDE, NOISE = 16, 16


@dataclass
class Config(TrainerConfig):
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_steps=3000))
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OptimizerConfig(target="torch.optim.Adam", params={"lr": 1e-3, "betas": [0.5, 0.99]})
    )


def discs(count):
    x, y = torch.rand(2, count, 1, 1) * (SIDE - 8) + 4
    axis = torch.arange(SIDE)
    return (4 - torch.hypot(axis - x, axis[:, None] - y)).sigmoid().flatten(1)


def network(inputs, outputs, *last):
    hidden = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs), *last)


class GAN(Trainer):
    def train_step(self, batches):
        self.optimize(self.critic_loss, batches, model="critic")
        self.optimize(self.generator_loss, batches, model="generator")

    def critic_loss(self, real):
        critic = self.model["critic"]
        return F.softplus(-critic(real)).mean() + F.softplus(critic(self.generate(len(real)).detach())).mean()

    def generator_loss(self, real):
        return F.softplus(-self.model["critic"](self.generate(len(real)))).mean()

    def generate(self, count):
        return self.model["generator"](torch.randn(count, NOISE, device=self.accelerator.device))

    def eval_step(self, noise):
        return {"pictures": self.model["generator"](noise).view(-1, 1, SIDE, SIDE)}


class ShowSamples(Callback):
    def __init__(self):
        self.noise = torch.randn(32, NOISE)

    def on_step_end(self, trainer):
        step = trainer.state.step
        if step % 500 == 0 or step == trainer.config.train.max_steps:
            pictures = trainer.predict(self.noise)["pictures"]  # from the averaged weights
            trainer.tracker.log_images("samples", pictures, columns=8, path=trainer.run_dir / f"samples/{step}.png")


if __name__ == "__main__":
    config = load_config(Config)
    set_seed(config.seed)
    models = {"generator": network(NOISE, SIDE * SIDE, nn.Sigmoid()), "critic": network(SIDE * SIDE, 1)}
    GAN(models, discs(4096), config=config, callbacks=[EMA(0.99), ShowSamples()]).fit()
