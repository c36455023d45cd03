"""Counting tokens, budgets of real tokens, and evaluation subsets."""

from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from accel_trainer import AccelTrainerError, distributed
from accel_trainer.data.mixture import Mixture
from tests.data.helpers import CountsEpochs, Plain, evaluated, flat, ids, resumed_every, rows, take, training_data
from tests.support.processes import join_group, run_processes

FILLED = {"batch_tokens": 30, "pack": True, "group_lengths": False}
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
PADDED = {"input_ids": MASK * 9, "attention_mask": MASK}
TOKENIZED = [{"input_ids": [9] * 5}, {"input_ids": [9] * 2}]


def packed_row(*positions):
    return {"input_ids": torch.ones(1, len(positions)), "position_ids": torch.tensor([positions])}


@pytest.mark.parametrize(
    ("samples", "batch", "expected"),
    [
        (["text", "more"], PADDED, (7, 10)),
        (["text", "more"], SimpleNamespace(**PADDED), (7, 10)),
        (["text", "more"], (PADDED, torch.ones(2)), (7, 10)),
        (["text", "more"], {"query": PADDED, "document": PADDED}, (14, 20)),
        (
            ["text", "more"],
            {f"{side}_{key}": PADDED[key] for side in ("chosen", "rejected") for key in PADDED},
            (14, 20),
        ),
        (["text", "more"], {key: value.tolist() for key, value in PADDED.items()}, (7, 10)),
        (["text", "more"], {"input_ids": [[9] * 5, [9] * 2]}, (7, 7)),
        (["text", "more"], {"input_ids": torch.ones(7)}, (7, 7)),
        (TOKENIZED, {"input_ids": MASK}, (7, 10)),
        (TOKENIZED, {"input_ids": MASK[:, :4]}, (6, 8)),
        (TOKENIZED, {"input_ids": MASK, "attention_mask": torch.ones(2, 1, 5, 5)}, (7, 10)),
        (TOKENIZED, (MASK, MASK), (7, 10)),
        (TOKENIZED, TOKENIZED, (7, 7)),
        (TOKENIZED, packed_row(0, 1, 2, 3, 4, 0, 1), (7, 7)),
        (TOKENIZED, packed_row(0, 1, 2, 3, 4, 0, 1, 0, 0), (7, 9)),
        (TOKENIZED, packed_row(0, 1, 2, 3, 4, 5, 0, 1, 2), (9, 9)),
        ([torch.ones(5, dtype=torch.long), torch.ones(2, dtype=torch.long)], {"input_ids": MASK}, (7, 10)),
        ([{"x": 1.0}] * 2, {"x": torch.ones(2, 3), "names": ["a", "b"]}, (0, 0)),
    ],
)
def test_real_and_padded_tokens_are_counted(samples, batch, expected):
    step = training_data(samples, lambda _: batch, shuffle=False).next()
    assert (step.real_tokens, step.padded_tokens) == expected


def test_tokens_can_come_from_the_collator_or_from_lengths_that_are_not_rounded():
    class Counting:
        def __call__(self, samples):
            return {"input_ids": MASK}

        def count_tokens(self, batch):
            return int(batch["input_ids"].sum())

    class Texts(list):
        lengths = (5, 2)

    assert training_data(["a", "b"], Counting()).next().real_tokens == 7
    feed = training_data(Texts("ab"), lambda _: {"input_ids": MASK}, batch_tokens=64, length_multiple=8)
    assert feed.next().real_tokens == 7


def lengths(samples):
    return [len(sample["input_ids"]) for sample in samples]


@pytest.mark.parametrize("kind", [list, Plain])
def test_without_grouping_every_step_is_full_of_real_tokens(kind):
    samples = rows(400, length=lambda i: 45 if i == 17 else 1 + 7 * i % 12)
    feed = training_data(kind(samples), length_multiple=8, **FILLED)
    planned, steps = feed.source.steps_in(1), take(feed, epochs=1)
    assert sorted(flat(steps)) == list(range(400)) and planned in (None, len(steps))
    sizes = [lengths(samples[i] for i in step) for step in steps]
    assert all(sum(step) <= 30 or step == [45] for step in sizes)
    assert all(sum(step) + max(following) > 30 for step, following in pairwise(sizes))
    assert (flat(map(sorted, steps)) == list(range(400))) == (kind is Plain)


@pytest.mark.parametrize("kind", [list, Plain])
def test_packed_micro_batches_count_real_tokens_and_leave_the_step_as_it_is(kind):
    samples = rows(8, length=lambda i: 12 if i == 0 else 2)
    padded, packed = (
        training_data(kind(samples), lengths, micro_batch_tokens=16, pack=p).next() for p in (False, True)
    )
    assert padded.batches == [[12], [2] * 7] and packed.batches == [[12, 2, 2], [2] * 5]
    assert packed.real_tokens == packed.padded_tokens == 26


@pytest.mark.parametrize("kind", [list, Plain])
@pytest.mark.parametrize("huge", [10**12, 10**30])
def test_huge_budgets_give_one_batch(kind, huge):
    for config in (
        {"batch_size": huge},
        {"batch_tokens": huge, "micro_batch_tokens": huge},
        FILLED | {"batch_tokens": huge},
    ):
        assert list(map(len, take(training_data(kind(rows(20)), **config), epochs=1))) == [20]
    assert len(take(training_data(kind(rows(20)), batch_tokens=100, length_multiple=huge), epochs=1)) == 20


def subsets():
    data = rows(300)
    custom = DataLoader(data, batch_sampler=[range(start, start + 10) for start in range(0, 300, 10)], collate_fn=ids)
    endless = ({"input_ids": [i]} for i in count())
    sets = data, DataLoader(data, batch_size=8), custom, Plain(data), endless
    return [evaluated(one, 25, batch_size=8) for one in sets]


def test_max_samples_is_a_fixed_random_subset_in_the_order_of_the_data():
    for first, second in subsets():
        assert first == second and flat(first) == sorted(set(flat(first)))
        assert len(flat(first)) == 25 and max(flat(first)) > 200
    assert sorted(flat(evaluated(rows(300), 25, seed=5, batch_tokens=40)[0])) == flat(subsets()[0][0])
    assert flat(evaluated(rows(9), 25)[0]) == flat(evaluated(Plain(rows(9)), 25)[0]) == list(range(9))


def global_batches():
    def mixture():
        return Mixture({"a": rows(30), "b": CountsEpochs(rows(9, 1000))}, {"a": 2, "b": 1}, by="tokens")

    feeds = [training_data(mixture(), batch_size=5), training_data(mixture(), **FILLED)]
    feeds += [training_data(rows(40), **FILLED), training_data(CountsEpochs(rows(40)), stream_workers=2, **FILLED)]
    steps = [take(feed, epochs=2) for feed in feeds] + [[flat(first)] for first, _ in subsets()]
    everyone = distributed.gather(steps)
    joined = [[sorted(flat(parts)) for parts in zip(*case, strict=True)] for case in zip(*everyone, strict=True)]
    return joined, feeds[0].metrics()


def on_two_processes():
    join_group()
    rank = distributed.rank()

    def split():
        return training_data(CountsEpochs(rows(9 + 4 * rank, 100 * rank)), batch_size=4, split_by_process=True)

    assert resumed_every(1, split, 3) == take(split(), epochs=3)
    own = evaluated(Plain(rows(5 + 100 * rank, 1000 * rank)), 25, split_by_process=True)[0]
    assert sum(distributed.gather(len(flat(own)))) == 25
    for alike in (0, 20):  # streams with a long shared prompt, which differ at once or only later
        stream = Plain([{"input_ids": [7] * 100 + [i + 1000 * rank * (i >= alike)]} for i in range(80)])
        with pytest.raises(AccelTrainerError, match="split_by_process"):
            take(training_data(stream, batch_size=4), epochs=1)
    return global_batches()


def test_batches_and_subsets_are_the_same_on_two_processes():
    assert run_processes(on_two_processes) == [global_batches()] * 2
