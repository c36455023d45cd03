"""Data, and a loop over it without a model, for the tests of this folder."""

import json
import random
from contextlib import closing

import torch
from torch.utils.data import IterableDataset, get_worker_info

from accel_trainer.checkpoint.codec import Encoder, decode
from accel_trainer.config.schema import DataConfig
from accel_trainer.data.loading import Loader
from accel_trainer.data.opening import open_source, open_training_source
from accel_trainer.data.training import TrainingData
from accel_trainer.parallel.layout import Layout

CPU = torch.device("cpu")


def rows(count, first=0, length=lambda i: 1 + 7 * i % 12):
    return [{"input_ids": [i] * length(i)} for i in range(first, first + count)]


def ids(samples):
    return [sample["input_ids"][-1] for sample in samples]


def training_data(data, collate_fn=ids, seed=0, **config):
    source = open_training_source(data, [], collate_fn, DataConfig(**config), seed, Layout.current())
    return TrainingData(source, Loader(CPU, None))


def take(feed, steps=None, epochs=None):
    """Each step's micro-batches, joined, up to a number of steps or the end of an epoch. It leaves `feed` closed."""
    taken = []
    with closing(feed):
        while len(taken) != steps and feed.epoch != epochs:
            step = feed.next()
            taken.append([row for batch, size in zip(step.batches, step.sizes, strict=True) if size for row in batch])
            feed.advance()
    return taken


def stored(feed):
    """The state as a checkpoint gives it back."""
    encoder = Encoder("data")
    tree = json.loads(json.dumps(encoder.encode(feed.state_dict())))
    return decode(tree, lambda key, *_: encoder.tensors[key])


def resumed_every(steps, make, epochs):
    """The steps of a run that is stopped, and resumed with new objects, after every `steps` steps."""
    feed, taken = make(), []
    while feed.epoch < epochs:
        taken += take(feed, steps, epochs)
        state, feed = stored(feed), make()
        feed.load_state_dict(state)
    return taken


def evaluated(data, max_samples=None, collate_fn=ids, seed=0, **config):
    """This process's micro-batches in each of two evaluations."""
    source = open_source(
        data, "eval", collate_fn, DataConfig(shuffle=False, **config), seed, Layout.current(), max_samples
    )
    passes = [[step for _, step in Loader(CPU, None).load(source, source.step_plans(0))] for _ in range(2)]
    return [[b for step in steps for b, size in zip(step.batches, step.sizes, strict=True) if size] for steps in passes]


def flat(batches):
    return [row for batch in batches for row in batch]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


class Plain:
    """A stream without state."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class CountsEpochs(IterableDataset):
    """A stream whose state holds its own epoch, which decides the order. It shards itself among workers."""

    def __init__(self, samples):
        self.samples, self.epoch, self.at = samples, 0, 0

    def __iter__(self):
        order, worker = random.Random(self.epoch).sample(self.samples, len(self.samples)), get_worker_info()
        order = order if worker is None else order[worker.id :: worker.num_workers]
        while self.at < len(order):
            self.at += 1
            yield order[self.at - 1]
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.epoch, self.at = state["epoch"], state["at"]
