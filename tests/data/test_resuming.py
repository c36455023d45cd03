"""Noticing changed data, and finding the place in a stream again."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from accel_trainer import AccelTrainerError
from accel_trainer.data.checksums import content_checksum, legacy_checksum
from tests.data.helpers import CountsEpochs, Plain, flat, resumed_every, rows, stored, take, training_data, warnings_in
from tests.support.toys import SGD, At, Recording, mlp, points, settings

BY_SIZE, GROUPED = {"batch_size": 4}, {"batch_tokens": 12}
FILLED = {"batch_tokens": 30, "pack": True, "group_lengths": False}


class Lazy:
    def __init__(self, size, scale=lambda index: 1):
        self.size, self.scale, self.reads = size, scale, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return {"input_ids": [7] * 100 + [index * self.scale(index)]}


@dataclass
class Record:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda last: [7] * 5000 + [last],
        lambda last: torch.tensor([7] * 5000 + [last]),
        lambda last: np.append(np.zeros(10**6), last),
        lambda last: torch.tensor([7.0, last], dtype=torch.bfloat16),
        lambda last: torch.tensor([0.0, last]).to_sparse(),
        lambda last: {"a": (np.array([7] * 5000 + [last]), None)},
        lambda last: Record("x" * 5000 + str(last)),
    ],
)
def test_a_checksum_sees_the_end_of_a_sample(wrap):
    assert content_checksum(wrap(1)) == content_checksum(wrap(1)) != content_checksum(wrap(2))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_changed_dataset_is_noticed_without_reading_it_whole(caplog, workers):
    data = Lazy(100_000)
    state = stored(training_data(data))
    assert data.reads < 50
    training_data(Lazy(100_000), num_workers=workers).load_state_dict(state)
    assert not warnings_in(caplog)
    training_data(Lazy(100_000, lambda index: 1 + (index % 5 == 1)), num_workers=workers).load_state_dict(state)
    assert "dataset has changed" in warnings_in(caplog)[0]


def test_one_changed_sample_of_a_small_list_is_noticed_and_an_old_fingerprint_is_accepted(caplog):
    state, changed = stored(training_data(rows(500))), rows(500)
    training_data(rows(500)).load_state_dict(
        {key: state[key] for key in ("epoch", "position", "settings", "fingerprint")}
    )
    assert not warnings_in(caplog)
    changed[123] = changed[124]
    training_data(changed).load_state_dict(state)
    assert len(warnings_in(caplog)) == 1


class Buffered(CountsEpochs):
    """Its shuffle buffer is in no state."""

    def __iter__(self):
        buffer, generator = [], random.Random(self.epoch)
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 5:
                yield buffer.pop(generator.randrange(6))
        yield from buffer


class ByShard(Plain):
    """Its state names only the shard being read, so the state at an epoch's end leads to the last shard."""

    start = shard = 0

    def __iter__(self):
        first, self.start = self.start, 0
        for self.shard in range(first, 3):
            yield from self.samples[self.shard :: 3]

    def state_dict(self):
        return {"shard": self.shard}

    def load_state_dict(self, state):
        self.start = self.shard = state["shard"]


class CountsAtStart(CountsEpochs):
    """Moves to the next epoch when an iteration starts at the end."""

    def __iter__(self):
        if self.at == len(self.samples):
            self.epoch, self.at = self.epoch + 1, 0
        for sample in random.Random(self.epoch).sample(self.samples, len(self.samples))[self.at :]:
            self.at += 1
            yield sample


@pytest.mark.parametrize("config", [BY_SIZE, GROUPED, FILLED])
@pytest.mark.parametrize("kind", [Plain, CountsEpochs, CountsAtStart, Buffered, ByShard])
def test_a_stream_with_a_shared_prompt_resumes_exactly_after_any_step(kind, config, caplog):
    def make():
        return training_data(kind([{"input_ids": [7] * 70 + [i]} for i in range(22)]), **scaled)

    scaled = {key: value * 10 if key == "batch_tokens" else value for key, value in config.items()}
    expected = take(make(), epochs=3)
    assert sorted(flat(expected)) == sorted(list(range(22)) * 3)
    assert resumed_every(1, make, 3) == expected
    assert all(text.startswith("Replaying") for text in warnings_in(caplog))
    assert not (kind in (CountsEpochs, CountsAtStart) and warnings_in(caplog))


class Private(Plain):
    def __init__(self, samples):
        self.samples, self.epoch, self.rng = samples, 0, random.Random(0)


class PrivateCounter(Private):
    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(self.samples, len(self.samples)))


class PrivateGenerator(Private):
    def __iter__(self):
        yield from self.rng.sample(self.samples, len(self.samples))


class ShuffledInPlace(Private):
    def __iter__(self):
        random.shuffle(self.samples)
        yield from self.samples


class CounterThatIsSet(PrivateCounter):
    def set_epoch(self, epoch):
        self.epoch = epoch


class CounterThatIsNeverRead(Private):
    def __iter__(self):
        self.epoch += 1
        self.rng.seed(1)
        yield from self.rng.sample(self.samples, len(self.samples))


@pytest.mark.parametrize(
    ("kind", "lost", "workers"),
    [
        (PrivateCounter, "stream.epoch", 0),
        (PrivateCounter, "stream.epoch", 1),
        (PrivateGenerator, "stream.rng", 0),
        (ShuffledInPlace, "stream.samples", 0),
        (CounterThatIsSet, None, 0),
        (CounterThatIsNeverRead, None, 0),
    ],
)
def test_private_state_that_a_resume_at_an_epochs_end_loses_is_named(kind, lost, workers, caplog):
    def make():
        return training_data(kind(rows(8)), stream_workers=workers, **BY_SIZE)

    expected = take(make(), epochs=3)
    assert not warnings_in(caplog)
    assert (resumed_every(2, make, 3) == expected) == (lost is None)
    assert {text.split()[0] for text in warnings_in(caplog)} == ({lost} if lost else set())


@pytest.mark.parametrize(("kind", "prompt"), [(CountsEpochs, 3), (Buffered, 3), (Buffered, 70)])
def test_a_stream_position_of_the_first_release_resumes_on_the_same_samples(kind, prompt):
    samples = [{"input_ids": [7] * prompt + [i]} for i in range(40)]
    expected, first = take(training_data(kind(samples), **BY_SIZE), epochs=1), training_data(kind(samples), **BY_SIZE)
    take(first, 3)
    state = stored(first)
    position = {"chunk": 2, "batch": 1, "state": state["position"]["state"]}
    position["checksum"] = legacy_checksum(samples[expected[2][0]])
    old_settings = {
        k: v for k, v in state["settings"].items() if k not in ("data.group_lengths", "data.stream_workers")
    }
    second = training_data(kind(samples), **BY_SIZE)
    second.load_state_dict({"epoch": 0, "position": position, "settings": old_settings, "fingerprint": None})
    assert take(second, epochs=1) == expected[3:]


@pytest.mark.parametrize("spoiled_from", [0, 14])
def test_a_stream_state_that_cannot_be_stored_is_reported_and_the_run_still_resumes(spoiled_from):
    class Unstorable(CountsEpochs):
        def state_dict(self):
            return {**super().state_dict(), "rng": np.random.default_rng(0) if self.at >= spoiled_from else None}

    def trainer(*callbacks):
        config = settings(SGD, dir="run", data=BY_SIZE)
        return Recording(mlp(), Unstorable(points(32)), config=config, callbacks=callbacks)

    first = trainer(At(6))
    first.fit()
    assert (first.run_dir / "train.log").read_text().count("state_dict().rng is a numpy") == 1
    (second := trainer()).fit()
    assert sorted(flat(first.seen + second.seen)) == list(range(32))


@pytest.mark.parametrize("config", [BY_SIZE, GROUPED, FILLED])
def test_a_generator_goes_on_when_the_config_is_edited_between_two_fits(config, caplog):
    feed, taken = training_data(stream := iter(rows(200)), **config), []
    for edit in ({"micro_batch_tokens": 12}, {"num_workers": 1}, {}, {}):
        taken += take(feed, 3 if edit else 0)
        earlier, feed = feed, training_data(stream, **config, **edit)
        feed.load_state_dict(earlier.state_dict())
    taken += take(feed, epochs=1)
    assert list(map(set, taken)) == list(map(set, take(training_data(iter(rows(200)), **config), epochs=1)))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("kind", [list, CountsEpochs])
def test_group_lengths_cannot_change_in_mid_epoch_but_packing_can(kind):
    first = training_data(kind(rows(50)), batch_tokens=30, length_multiple=4)
    take(first, 2)
    with pytest.raises(AccelTrainerError, match=r"data\.group_lengths cannot change"):
        training_data(kind(rows(50)), **FILLED).load_state_dict(stored(first))
    packed = training_data(kind(rows(50)), batch_tokens=30, length_multiple=4, pack=True)
    packed.load_state_dict(stored(first))
    assert list(map(set, take(packed, epochs=1))) == list(map(set, take(first, epochs=1)))
