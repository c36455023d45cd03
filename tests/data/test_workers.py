"""Loader workers and stream workers."""

import multiprocessing
import os
import random
import signal
import threading
import time
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from accel_trainer import AccelTrainerError
from accel_trainer.data.workers import WorkerOptions, prepare_worker
from tests.data.helpers import (
    CountsEpochs,
    Plain,
    evaluated,
    flat,
    ids,
    resumed_every,
    rows,
    stored,
    take,
    training_data,
    warnings_in,
)
from tests.support.toys import SGD, At, Recording, mlp, points, settings, trained


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


class Dataset:
    def __init__(self, read, size=40):
        self.read, self.size = read, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"input_ids": [self.read(index)]}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_iteration_in_a_sample_or_the_collator_is_not_the_end_of_the_data(workers):
    with pytest.raises(AccelTrainerError, match="__getitem__ raised StopIteration"):
        evaluated(Dataset(lambda i: next(iter([] if i == 9 else [i]))), batch_size=4, num_workers=workers)
    with pytest.raises(AccelTrainerError, match="collate_fn raised StopIteration"):
        evaluated(rows(8), collate_fn=lambda _: next(iter([])), num_workers=workers)


def test_a_stuck_worker_meets_the_timeout_and_is_killed():
    stuck = Dataset(lambda i: time.sleep(3600) if get_worker_info() and i == 501 else i, size=1000)
    loader = DataLoader(stuck, batch_sampler=[[501]], num_workers=1, timeout=0.2, collate_fn=ids)
    with pytest.raises(AccelTrainerError, match="timed out"):
        evaluated(loader)


def report_survival(connection):
    prepare_worker()
    connection.send("alive")
    time.sleep(3600)


def test_a_worker_survives_stop_signals_while_it_is_being_spawned():
    context = WorkerOptions(start_method="forkserver").context()
    ours, theirs = context.Pipe()
    worker = context.Process(target=report_survival, args=(theirs,), daemon=True)
    worker.start()
    theirs.close()
    try:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            os.kill(worker.pid, number)
        assert ours.recv() == "alive"
    finally:
        worker.terminate()
        worker.join()
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_what_cannot_be_sent_to_a_spawned_worker_is_named():
    loader = DataLoader(rows(8), num_workers=1, collate_fn=lambda samples: samples, multiprocessing_context="spawn")
    with pytest.raises(AccelTrainerError, match="top level"):
        take(training_data(loader), 1)


def test_worker_init_fn_reaches_the_dataset_even_if_that_works_only_in_a_worker():
    def open_files(worker):
        get_worker_info().dataset.read = lambda index: 100 + index

    loader = DataLoader(Dataset(None, 4), batch_size=2, num_workers=1, worker_init_fn=open_files, collate_fn=ids)
    assert take(training_data(loader), epochs=1) == [[100, 101], [102, 103]]


def test_a_dataloader_with_its_own_iter_is_refused_if_that_changes_batches_and_else_reported(caplog):
    class Scaling(DataLoader):
        def __iter__(self):
            return (batch / 255 for batch in super().__iter__())

    class Passing(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    for data in ([torch.ones(2)] * 4, CountsEpochs([torch.ones(2)] * 4)):
        with pytest.raises(AccelTrainerError, match="Scaling with an __iter__"):
            training_data(Scaling(data, batch_size=2), None)
    loader = Passing(rows(4), batch_size=2, collate_fn=ids)
    assert evaluated(loader) == evaluated(loader) == [[[0, 1], [2, 3]]] * 2
    assert len(warnings_in(caplog)) == 1


class Masking:
    """Has a generator of each kind, one of them made at first use."""

    def __init__(self, seed):
        self.seed, self.late = seed, None
        self.parts = [{"a": np.random.default_rng(), "b": np.random.RandomState()}, random.Random()]

    def __call__(self, samples):
        self.late = self.late or torch.Generator().manual_seed(self.seed)
        values = self.parts[0]["a"].random(), self.parts[0]["b"].rand(), self.parts[1].random()
        return [(*values, torch.rand((), generator=self.late).item(), *ids(samples))]


def test_generators_of_the_collator_and_the_dataset_depend_on_neither_workers_nor_resumes(caplog):
    def make(seed=7, workers=0):
        generator = np.random.default_rng()
        return training_data(Dataset(lambda _: generator.random(), 4), Masking(seed), batch_size=1, num_workers=workers)

    expected = take(make(), epochs=2)
    assert len(set(flat(flat(expected)))) == 8 * 5
    assert resumed_every(3, make, 2) == take(make(workers=2), epochs=2) == expected != take(make(seed=8), epochs=2)
    first, second = evaluated(rows(4), collate_fn=Masking(7))
    assert first == second and not warnings_in(caplog)


def test_the_seeded_collator_of_transformers_resumes_exactly():
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(32)}, "t1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", mask_token="t2")

    def make(workers=0):
        collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=7)
        labels = lambda samples: collator(samples)["labels"].tolist()  # noqa: E731
        return training_data([{"input_ids": [9] * 30}] * 4, labels, batch_size=1, num_workers=workers)

    expected = take(make(), epochs=2)
    assert len(set(map(str, expected))) == 8
    assert resumed_every(3, make, 2) == take(make(2), epochs=2) == expected


def test_a_curriculum_on_the_collator_or_the_dataset_reaches_the_workers():
    class Collator:
        length = 1

        def __call__(self, samples):
            return [(self.length, *ids(samples))]

    def run(workers):
        collator, stage, seen = Collator(), {"level": 0}, []
        feed = training_data(Dataset(lambda _: stage["level"]), collator, batch_size=1, num_workers=workers)
        for step in range(8):
            seen += feed.next().batches[0]
            feed.advance()
            collator.unused, collator.length, stage["level"] = step, 1 + (step >= 2), int(step >= 5)
        feed.close()
        return seen, feed._restarts

    seen, restarts = run(1)
    assert seen == run(0)[0] == [(1, 0)] * 3 + [(2, 0)] * 3 + [(2, 1)] * 2 and restarts == 2


class Noisy:
    """Counts its epochs without any state, and uses the global generators."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return ({"input_ids": [self.epoch + random.random() + torch.rand(()).item()]} for _ in range(9))


@pytest.mark.parametrize("config", [{"batch_size": 4}, {"batch_tokens": 3}])
def test_one_stream_worker_keeps_the_order_and_the_random_numbers(config):
    assert take(training_data(Noisy(), stream_workers=1, **config), epochs=3) == take(
        training_data(Noisy(), **config), epochs=3
    )


def test_several_stream_workers_give_the_batches_of_a_dataloader():
    loader = DataLoader(CountsEpochs(rows(29)), batch_size=4, num_workers=2, collate_fn=ids, persistent_workers=True)
    assert take(training_data(loader, stream_workers=2), epochs=2) == [*loader, *loader]
    del loader


class Uneven(IterableDataset):
    def __iter__(self):
        return iter([rows(14), [], rows(3, 14)][get_worker_info().id])


@pytest.mark.parametrize(
    ("make_stream", "config"),
    [
        (lambda: CountsEpochs(rows(17)), {"batch_size": 4, "stream_workers": 1}),
        (lambda: CountsEpochs(rows(17)), {"batch_size": 4, "stream_workers": 2, "num_workers": 1}),
        (
            lambda: CountsEpochs(rows(17)),
            {"batch_tokens": 30, "stream_workers": 2, "pack": True, "group_lengths": False},
        ),
        (Uneven, {"batch_size": 4, "stream_workers": 3}),
    ],
)
def test_stream_workers_resume_exactly(make_stream, config):
    def make():
        return training_data(make_stream(), **config)

    expected = take(make(), epochs=2)
    assert sorted(flat(expected)) == sorted(list(range(17)) * 2)
    assert resumed_every(3, make, 2) == expected


def test_a_hugging_face_stream_is_split_among_workers_and_a_fit_resumes_to_the_same_bits(caplog):
    import datasets

    def trainer(folder, *callbacks):
        samples = [{"x": s["x"].tolist(), "y": s["y"].tolist(), "id": s["id"]} for s in points(24)]
        stream = datasets.Dataset.from_list(samples).to_iterable_dataset(num_shards=4)
        config = settings(SGD, dir=folder, data={"batch_size": 4, "stream_workers": 2}, train={"max_epochs": 2})
        return Recording(mlp(0.2), stream, Plain(points(5)), config=config, callbacks=callbacks)

    expected = trained(whole := trainer("whole"))
    assert sorted(flat(whole.seen)) == sorted(list(range(24)) * 2)
    for stop in (3, 6, 9):
        trainer("broken", At(stop)).fit()
    assert torch.equal(trained(trainer("broken")), expected)
    assert not warnings_in(caplog)


def test_a_stream_that_does_not_shard_itself_is_refused():
    class Shuffling:
        def __iter__(self):
            return iter(random.sample(rows(20), 20))

    class OnlyLooks:
        def __iter__(self):
            return iter(rows(20) if get_worker_info().id >= 0 else [])

    class AllAlike:
        def __iter__(self):
            return iter((rows(1) * 8)[get_worker_info().id :: 2])

    for stream in (Shuffling(), OnlyLooks()):
        with pytest.raises(AccelTrainerError, match="does not shard itself"):
            take(training_data(stream, batch_size=4, stream_workers=2), 1)
    assert take(training_data(AllAlike(), batch_size=4, stream_workers=2), epochs=1) == [[0] * 4] * 2


def test_the_number_of_stream_workers_cannot_change_in_mid_epoch_except_between_0_and_1():
    first = training_data(CountsEpochs(rows(20)), batch_size=4)
    take(first, 2)
    with pytest.raises(AccelTrainerError, match="stream_workers cannot change from 0 or 1 to 2"):
        training_data(CountsEpochs(rows(20)), batch_size=4, stream_workers=2).load_state_dict(stored(first))
    second = training_data(CountsEpochs(rows(20)), batch_size=4, stream_workers=1)
    second.load_state_dict(stored(first))
    assert take(second, epochs=2) == take(first, epochs=2)


def test_a_stream_worker_that_fails_dies_or_hangs_does_not_end_the_epoch_silently():
    class Failing(IterableDataset):
        def __init__(self, fail):
            self.fail = fail

        def __iter__(self):
            yield from rows(8)
            yield self.fail()

    for fail, kind, message in [
        (lambda: {}["missing"], KeyError, "missing"),
        (threading.Lock, TypeError, "lock"),
        (lambda: os._exit(3), AccelTrainerError, "exit code 3"),
    ]:
        with pytest.raises(kind, match=message):
            take(training_data(Failing(fail), batch_size=4, stream_workers=1), epochs=1)
    loader = DataLoader(Failing(lambda: time.sleep(3600)), batch_size=4, timeout=0.2, collate_fn=ids)
    with pytest.raises(AccelTrainerError, match="timed out"):
        take(training_data(loader, stream_workers=1), epochs=1)


def test_a_change_that_stream_workers_cannot_see_is_reported(caplog):
    class Growing:
        length = 1

        def __iter__(self):
            return ({"input_ids": [i] * self.length} for i in count())

    feed = training_data(stream := Growing(), batch_size=2, stream_workers=1)
    feed.next(), feed.advance()
    stream.length = 2
    take(feed, 10)
    [warning] = warnings_in(caplog)
    assert "stream.length has changed" in warning
