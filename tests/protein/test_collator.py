import pytest
import torch

from accel_trainer import AccelTrainerError
from accel_trainer.protein import DataPrepConfig, E1BatchPreparer, E1Collator, SequenceDataset, read_sequences
from tests.protein.samples import AMINO_ACIDS, proteins, write_fasta


def collate(samples, epoch=0, seed=0, **settings):
    collator = E1Collator(**settings)
    collator.set_epoch(epoch, seed)
    return collator(samples)


def test_rates_and_labels():
    rows = proteins(300, 200, 400)
    batch, original = collate(rows), E1BatchPreparer().get_batch_kwargs(rows)["input_ids"]
    targets = batch["labels"] != 0
    assert torch.equal(torch.where(targets, batch["labels"], batch["input_ids"]), original)
    shown, truth = batch["input_ids"][targets], original[targets]
    assert len(truth) / sum(map(len, rows)) == pytest.approx(0.15, abs=0.002)
    assert (shown == 5).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == truth).float().mean() == pytest.approx(0.1 + 0.1 / 20, abs=0.01)
    assert {chr(token - 8 + ord("A")) for token in shown[shown != 5].tolist()} == set(AMINO_ACIDS)


def test_only_residues_of_the_query_are_targets_and_each_row_has_one():
    rows = ["AC,M?K", "W", "??"]
    everything = collate(rows, mask_rate=1.0)
    assert everything["labels"].nonzero().tolist() == [[0, 8], [0, 10], [1, 2]]
    assert everything["sequence_lengths"] == [[6, 7], [5], [6]]
    assert collate(rows, mask_rate=1.0, mask_homologs=True)["labels"].count_nonzero(1).tolist() == [4, 1, 0]
    assert collate(rows, mask_rate=0.001)["labels"].count_nonzero(1).tolist() == [1, 1, 0]


def test_mask_depends_on_seed_epoch_and_sample_alone():
    row, *mates = proteins(4, 100, 100)
    alone = collate([row], 3, 7)
    beside = collate([*mates, "A" * 200, row], 3, 7)
    assert all(torch.equal(alone[key][0], beside[key][-1, :104]) for key in ("input_ids", "labels"))
    assert not torch.equal(alone["labels"], collate([row], 4, 7)["labels"])
    assert not torch.equal(alone["labels"], collate([row], 3, 8)["labels"])


def test_without_an_epoch_each_call_draws_from_the_global_generator():
    collator, rows = E1Collator(), proteins(1, 100, 100)
    torch.manual_seed(0)
    first, second = collator(rows)["labels"], collator(rows)["labels"]
    torch.manual_seed(0)
    assert torch.equal(first, collator(rows)["labels"]) and not torch.equal(first, second)


def test_every_kind_of_sample_gives_the_same_batch():
    rows = proteins(3)
    path = write_fasta("a.fasta", rows)
    for samples in list(SequenceDataset(path)), list(read_sequences(path)), [{"sequence": row} for row in rows]:
        torch.testing.assert_close(collate(samples), collate(rows))


@pytest.mark.parametrize("remove_X", [False, True])
def test_padding_to_a_multiple(remove_X):
    config = DataPrepConfig(remove_X_tokens=remove_X)
    batch = collate(["MKX,AXC", "W"], pad_to_multiple_of=16, data_prep_config=config)
    assert batch.pop("sequence_lengths") == [[7 - remove_X] * 2, [5]]
    assert {tuple(tensor.shape) for tensor in batch.values()} == {(2, 16)}
    assert batch["sequence_ids"][:, -2:].eq(-1).all() and batch["input_ids"][:, -2:].eq(0).all()


@pytest.mark.parametrize("settings", [{"mask_rate": 0}, {"mask_share": 0.95}, {"pad_to_multiple_of": 0}])
def test_impossible_settings(settings):
    with pytest.raises(AccelTrainerError, match=next(iter(settings))):
        E1Collator(**settings)


def test_another_tokenizers_ids_are_refused():
    with pytest.raises(AccelTrainerError, match="row 0: input_ids"):
        collate([{"input_ids": [0, 20, 15, 2]}])


def test_the_count_of_tokens_leaves_out_padding_and_removed_residues():
    collator = E1Collator(pad_to_multiple_of=16, data_prep_config=DataPrepConfig(remove_X_tokens=True))
    assert collator.count_tokens(collator(["MKXV,ACD", "G"])) == 7 + 7 + 5
