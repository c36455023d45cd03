from collections import UserDict, namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler

from accel_trainer import AccelTrainerError, Trainer
from accel_trainer.data.samples import collate
from accel_trainer.data.transfer import Transfer
from tests.data.helpers import training_data
from tests.support.toys import At, Recording, Regressor, Tagger, mlp, pad, points, records, settings, texts, trained


def test_nested_batches_reach_the_device_and_keep_their_types():
    Pair = namedtuple("Pair", "tensor text")

    @dataclass(frozen=True)
    class Box:
        inside: list

    original = {"pair": Pair(torch.ones(1), "a"), "box": Box([torch.ones(1), 3]), "names": ("b", None)}
    [batch] = Transfer(torch.device("meta"))([original])
    assert batch["pair"].tensor.is_meta and batch["box"].inside[0].is_meta
    assert (batch["pair"].text, batch["box"].inside[1], batch["names"]) == ("a", 3, ("b", None))
    assert original["pair"].tensor.is_cpu and original["box"].inside[0].is_cpu


def test_a_device_with_streams_copies_only_dense_tensors_on_its_side_stream(monkeypatch):
    streams, recorded = Mock(spec=["Stream", "stream", "current_stream"]), []
    streams.stream.return_value = nullcontext()
    monkeypatch.setattr(torch, "meta", streams, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: recorded.append(tensor.layout))
    dense, sparse = Transfer(torch.device("meta"))([torch.eye(2), torch.eye(2).to_sparse()])
    assert dense.is_meta and sparse.is_meta and recorded == [torch.strided]
    streams.current_stream().wait_stream.assert_called_once_with(streams.Stream())


def test_lists_of_numbers_become_rows_and_ragged_ones_ask_for_a_collator():
    rows = [{"input_ids": [1, 2, 3], "labels": [2, 3, 4]}, {"input_ids": [4, 5, 6], "labels": [5, -100, 7]}]
    expected = Tagger()(torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[2, 3, 4], [5, -100, 7]]))["loss"]
    assert Trainer(Tagger(), config=settings()).evaluate(rows)["loss"] == pytest.approx(expected.item())
    with pytest.raises(AccelTrainerError, match=r"'input_ids'.*collate_fn"):
        Trainer(Tagger(), texts([2, 3]), config=settings()).fit()


def test_python_floats_are_collated_as_fp32_also_in_tuples():
    x, y = collate([([0.5, 1.0], 2.0), ([1.5, 3.0], 4.0)])
    assert (x.tolist(), y.tolist(), x.dtype, y.dtype) == ([[0.5, 1], [1.5, 3]], [2, 4], torch.float32, torch.float32)


class Epochs:
    """Each sample shows the epoch and the seed that its dataset knew when it was loaded."""

    def __len__(self):
        return 8

    def set_epoch(self, epoch, seed):
        self.id, self.lengths = 100 * seed + epoch, [4 * (epoch + 1)] * 8

    def __getitem__(self, index):
        return {**points(1)[0], "id": self.id}


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_reaches_workers_survives_evaluation_and_changes_the_lengths(workers):
    data = Subset(Epochs(), range(8))
    sizes = {"batch_tokens": 16, "num_workers": workers}
    config = settings(seed=7, train={"max_epochs": 2}, data=sizes, eval={"every_steps": 3})
    trainer = Recording(mlp(), data, data, config=config)
    trainer.fit()
    assert trainer.seen == [[700] * 4] * 2 + [[701] * 2] * 4


@pytest.mark.parametrize("kind", [list, iter])
def test_drop_last_leaves_out_the_short_batch_in_training_only(kind):
    config = settings(data={"batch_size": 4, "drop_last": True}, schedule={"name": "constant"})
    trainer = Regressor(mlp(), kind(points(9)), config=config)
    assert trainer.fit().samples_seen == 8
    assert trainer.evaluate(points(5)) == pytest.approx(Regressor(trainer.unwrapped_model).evaluate(points(5)))


def test_real_tokens_and_padding_are_logged():
    trainer = Trainer(Tagger(), texts([2, 8]), config=settings(), collate_fn=pad)
    trainer.fit()
    [record] = records(trainer.run_dir)
    assert record["padding_share"] == pytest.approx(6 / 16)
    assert record["tokens_per_s"] == pytest.approx(5 * record["samples_per_s"])


def test_the_budget_counts_lengths_as_rounded_up():
    config = settings(data={"batch_tokens": 16, "length_multiple": 8})
    assert Trainer(Tagger(), texts([3] * 6), config=config, collate_fn=pad).fit().step == 3


def test_a_dataloader_keeps_its_sampler_and_collator_and_resumes_exactly():
    def trainer(folder, *callbacks):
        sampler = WeightedRandomSampler([1] * 5 + [0] * 5, 12, generator=torch.Generator())
        with_ones = lambda samples: {**torch.utils.data.default_collate(samples), "y": torch.ones(len(samples), 1)}  # noqa: E731
        loader = DataLoader(points(10), batch_size=5, sampler=sampler, collate_fn=with_ones, drop_last=True)
        return Recording(mlp(), loader, config=settings(dir=folder, train={"max_epochs": 3}), callbacks=callbacks)

    whole = trainer("whole")
    expected = trained(whole)
    assert [len(ids) for ids in whole.seen] == [5] * 6 and max(map(max, whole.seen)) < 5
    assert whole.seen[:2] != whole.seen[2:4]
    trainer("broken", At(3)).fit()
    assert torch.equal(trained(trainer("broken")), expected)


def test_a_dataloader_that_would_be_silently_changed_is_refused():
    data = points(8)
    with pytest.raises(AccelTrainerError, match="DistributedSampler"):
        Regressor(mlp(), DataLoader(data, sampler=DistributedSampler(data, 2, 0)), config=settings())
    with pytest.raises(AccelTrainerError, match=r"data\.batch_size"):
        Regressor(mlp(), DataLoader(data, batch_size=2), config=settings(data={"batch_size": 4}))


class AugmentedOnRead(UserDict):
    def __getitem__(self, key):
        return super().__getitem__(key) + torch.rand(())


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_list_whose_samples_draw_random_numbers_is_seeded_for_each_batch(is_nested):
    def loaded(global_seed):
        sample = AugmentedOnRead(x=torch.zeros(2))
        feed = training_data([{"inner": sample} if is_nested else sample] * 4, None, batch_size=2)
        feed.next()
        feed.advance()
        torch.manual_seed(global_seed)
        (batch,) = feed.next().batches
        return (batch["inner"] if is_nested else batch)["x"]

    assert loaded(1).any() and torch.equal(loaded(1), loaded(2))
