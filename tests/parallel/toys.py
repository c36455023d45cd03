"""A small decoder in plain PyTorch, with what makes sharding and initialization hard."""

import torch
from torch import nn
from torch.nn import functional as F

from accel_trainer import Trainer, set_seed
from tests.support.toys import SGD, pad, settings, texts

LENGTHS = [1, 12, 3, 9, 2, 10, 9, 11, 4, 8, 5]


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 9), nn.Linear(9, 5)
        self.dropout = nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.empty(1))  # fewer rows than processes
        self.register_buffer("frequencies", torch.empty(5), persistent=False)
        self.register_buffer("order", torch.empty(5, dtype=torch.long))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.gain)
        nn.init.trunc_normal_(self.down.weight, std=0.1)  # over the child's own values
        self.frequencies = 1 / torch.arange(1.0, 6.0)
        self.order.copy_(torch.tensor([4, 3, 2, 1, 0]))

    def forward(self, hidden):
        update = self.down(self.dropout(self.up(self.norm(hidden)).tanh()))
        return hidden + self.gain * update[..., self.order] * self.frequencies


class Decoder(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(11, 5)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(5, 11)
        self.tie_weights()

    def tie_weights(self):
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels=None):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden)
        return logits if labels is None else {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def decoder(dropout=0.0):
    set_seed(0)
    return Decoder(dropout)


def on_meta(build=Decoder):
    with torch.device("meta"):
        return build()


def trainer_of(model, *layers, callbacks=(), trainer_class=Trainer, **sections):
    config = settings(SGD, {"train": {"max_steps": 4}, "data": {"batch_size": 5}}, *layers, **sections)
    return trainer_class(model, texts(LENGTHS), texts(LENGTHS[:7]), config=config, collate_fn=pad, callbacks=callbacks)
