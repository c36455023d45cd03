"""One small model and data set with many different losses, and the gradient that the Trainer gives for each."""

import logging
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn import functional as F

from accel_trainer import Callback, Trainer, set_seed
from tests.support.toys import settings

WIDTH, CLASSES = 6, 5
CLASS_WEIGHTS = [0.1, 3.0, 1.0, 0.5, 2.0]
FROZEN = {"optimizer": {"target": "torch.optim.SGD", "params": {"lr": 0.0}}, "train": {"grad_clip": None}}


def rows(lengths=(1, 6, 2, 5, 6, 3)):
    generator, samples = torch.Generator().manual_seed(0), []
    for length in lengths:
        mask, classes = torch.arange(WIDTH) < length, torch.randint(1, CLASSES, (WIDTH,), generator=generator)
        samples.append(
            {
                "x": torch.randn(WIDTH, 4, generator=generator),
                "mask": mask.long(),
                "labels": classes.where(mask, -100),
                "void": classes.where(mask, 255),
                "padded": classes.where(mask, 0),
                "class": classes[0],
            }
        )
    return samples


def stacked(samples):
    return torch.utils.data.default_collate(samples)


def cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def token_losses(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


def in_place(logits, batch):
    targets = batch["padded"].clone()
    targets.masked_fill_(targets == 0, -100)
    return cross_entropy(logits, targets)


def looped(logits, batch):
    return sum(F.cross_entropy(row, labels) for row, labels in zip(logits, batch["labels"], strict=True)) / len(logits)


def summed_row_by_row(logits, batch):
    pairs = zip(logits, batch["labels"], strict=True)
    total = sum(F.cross_entropy(row, labels, reduction="sum") for row, labels in pairs)
    return total / sum(int(mask.sum()) for mask in batch["mask"])


def contrastive(logits, batch):
    return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits), device=logits.device))


# Each takes the logits and the batch, and is a mean over one count.
MEANS = {
    "targets": lambda z, b: cross_entropy(z, b["labels"]),
    "shifted": lambda z, b: cross_entropy(z[:, :-1], b["labels"][:, 1:].contiguous()),
    "ignore index": lambda z, b: F.cross_entropy(z.transpose(1, 2), b["void"], ignore_index=255),
    "class weights": lambda z, b: cross_entropy(z, b["labels"], weight=z.new_tensor(CLASS_WEIGHTS)),
    "label smoothing": lambda z, b: cross_entropy(z, b["padded"], ignore_index=0, label_smoothing=0.1),
    "one class a sample": lambda z, b: F.cross_entropy(z[:, 0], b["class"]),
    "mean of sample means": lambda z, b: (token_losses(z, b).sum(1) / b["mask"].sum(1)).mean(),
    "loop over samples": looped,
    "loop over samples of their own lengths": lambda z, b: (
        sum(F.cross_entropy(z[i, :n], b["labels"][i, :n]) for i, n in enumerate(b["mask"].sum(1).tolist())) / len(z)
    ),
    "after vmap": lambda z, b: F.cross_entropy(torch.vmap(torch.tanh)(z).mT, b["void"], ignore_index=255),
    "masked sum": lambda z, b: (token_losses(z, b) * b["mask"]).sum() / b["mask"].sum().clamp(min=1),
    "count as a number": lambda z, b: token_losses(z, b).sum() / b["mask"].sum().item(),
    "sum over batch size": lambda z, b: 0.5 * z.square().sum() / len(z),
    "selected": lambda z, b: z[b["mask"].bool()].square().mean(),
    "masked in place": in_place,
    "popped": lambda z, b: cross_entropy(z, b.pop("labels")),
    "two heads": lambda z, b: cross_entropy(z, b["labels"]) + 0.3 * cross_entropy(-z, b["labels"]),
    "mean then sum": lambda z, b: z.square().mean(0).sum(),
    "divided then summed": lambda z, b: (b["padded"] / b["padded"].sum() * z.square().sum(2)).sum(),
    "stack of sample means": lambda z, b: torch.stack(list(map(F.cross_entropy, z, b["labels"]))).mean(),
    "times the reciprocal": lambda z, b: token_losses(z, b).sum() * (1 / b["mask"].sum()),
    "times a number's reciprocal": lambda z, b: token_losses(z, b).sum() * (1 / b["mask"].sum().item()),
    "inner product": lambda z, b: z.square().sum((1, 2)) @ b["mask"].sum(1).float() / b["mask"].sum(),
    "einsum": lambda z, b: torch.einsum("bt,bt->", z.square().sum(2), b["mask"].float()) / b["mask"].sum(),
    "weighted mse": lambda z, b: F.mse_loss(z[..., 0], b["padded"].float(), weight=b["mask"].float()),
    "lengths as a list": lambda z, b: token_losses(z, b).sum() / sum(b["mask"].sum(1).tolist()),
    "summed row by row": summed_row_by_row,
    "a negligible second count": lambda z, b: cross_entropy(z, b["labels"]) + 1e-6 * z.square().mean(),
}
# No weight makes these exact. The words are from the warning.
OTHERS = {
    "it is a sum": lambda z, b: cross_entropy(z, b["labels"], reduction="sum"),
    "is a sum and": lambda z, b: z.square().sum() / 1001,
    "different counts": lambda z, b: cross_entropy(z, b["labels"]) + F.cross_entropy(z[:, 0], b["class"]),
    "nonlinear": lambda z, b: z.square().mean().sqrt(),
    "compares samples": contrastive,
}


class Net(nn.Module):
    """With `loss`, it returns its own loss."""

    _no_split_modules = ("Sequential",)

    def __init__(self, loss=None, dropout=0.0):
        super().__init__()
        set_seed(0)
        self.loss = loss
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, CLASSES))

    def forward(self, x, **batch):
        logits = self.body(3 * x)
        return logits if self.loss is None else {"loss": self.loss(logits, batch)}


def trainer_for(loss, data, *layers, in_model=False, callbacks=(), dropout=0.0, **sections):
    class Subclass(Trainer):
        calls = 0

        def compute_loss(self, batch):
            self.calls += 1
            return loss(self.model(batch["x"]), batch)

    config = settings(
        {"run": {"snapshot_exclude": ["*"]}, "data": {"batch_size": 6, "shuffle": False}}, *layers, sections
    )
    model = Net(loss if in_model else None, dropout)
    return (Trainer if in_model else Subclass)(model, data, config=config, callbacks=callbacks)


def gradient_of(model):
    parts = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]
    return torch.cat([part.flatten().cpu() for part in parts])


class Gradients(Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, trainer):
        self.steps.append(gradient_of(trainer.unwrapped_model))


def plain(loss, samples):
    """The loss of the whole batch, and its gradient."""
    model = Net(loss)
    value = model(**stacked(samples))["loss"]
    value.backward()
    return value.item(), gradient_of(model)


@contextmanager
def warnings_logged():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("accel_trainer").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("accel_trainer").removeHandler(handler)
