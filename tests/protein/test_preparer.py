import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from accel_trainer.protein import DataPrepConfig, E1BatchPreparer, get_context, get_tokenizer
from tests.protein.samples import VECTORS

CASES = json.loads((VECTORS / "e1_batches.json").read_text())


def plain(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


@pytest.mark.parametrize("case", CASES)
def test_batches_equal_the_originals(case):
    config = DataPrepConfig(remove_X_tokens=case["remove_X_tokens"])
    preparer = pickle.loads(pickle.dumps(E1BatchPreparer(config, None, case["preserve_context_labels"])))
    batch = preparer.get_batch_kwargs(case["sequences"])
    assert {value.dtype for value in batch.values() if torch.is_tensor(value)} == {torch.int64}
    assert plain(preparer.pad_encodings([preparer.prepare_multiseq(row) for row in case["sequences"]])) == plain(batch)
    batch["boundary_token_mask"] = preparer.get_boundary_token_mask(batch["input_ids"])
    batch["mask_positions_mask"] = preparer.get_mask_positions_mask(batch["input_ids"])
    assert plain(batch) == case["expected"]


@given(st.lists(st.lists(st.text("ACXZ?", min_size=1, max_size=6), min_size=1, max_size=3), min_size=1, max_size=3))
def test_ids_equal_the_tokenizers(rows):
    texts = ["".join(f"<bos>1{sequence}2<eos>" for sequence in row) for row in rows]
    batch = E1BatchPreparer().get_batch_kwargs([",".join(row) for row in rows])
    assert batch["input_ids"].tolist() == [encoding.ids for encoding in get_tokenizer().encode_batch(texts)]


def test_tokenizer():
    tokenizer = get_tokenizer()
    assert tokenizer.get_vocab_size() == 34
    assert tokenizer.encode("<bos_glm>A?é<eos_span>Z").ids == [3, 8, 5, 31, 4, 33]
    assert tokenizer.decode([1, 6, 20, 5, 7, 2], skip_special_tokens=False) == "<bos>1M?2<eos>"
    assert tokenizer.decode([1, 6, 20, 5, 7, 2]) == "1M2"


def test_single_sequence_and_context():
    single = E1BatchPreparer(DataPrepConfig(remove_X_tokens=True)).prepare_singleseq("MXK")
    ids = [1, 6, 20, 18, 7, 2]
    assert plain(single) == {"input_ids": ids, "labels": ids, "position_ids": [0, 1, 2, 4, 5, 6]}
    assert (get_context("A,B,C"), get_context("A")) == ("A,B", None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("MK,ACdE", "row 1, sequence 1 has 'd' at position 3"),
        ("MKÅ", "row 1, sequence 0 has 'Å' at position 3"),
        ("MK\n", r"has '\\n' at position 3"),
        ("M1K", "has '1' at position 2"),
        ("", "row 1, sequence 0 is empty"),
        ("MK,,A", "row 1, sequence 1 is empty"),
        ("A,A,A,A", "row 1 has 4 sequences"),
        ("A" * 501, "row 1, sequence 0 has 501 residues"),
        (None, "row 1 must be a string"),
    ],
    ids=range(9),
)
def test_bad_rows_are_named_briefly(row, message):
    with pytest.raises(ValueError, match=message) as caught:
        E1BatchPreparer(DataPrepConfig(3, 500)).get_batch_kwargs(["A" * 500, row])
    assert len(str(caught.value)) < 200


def test_own_tokenizer_gives_its_ids_if_it_pads_with_zero():
    def tokenizer(*tokens):
        return Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="X"))

    others = "M", "X", "?", "1", "2", "<bos>", "<eos>"
    batch = E1BatchPreparer(tokenizer=tokenizer("<pad>", *others)).get_batch_kwargs(["MK?", "M"])
    assert batch["input_ids"].tolist() == [[6, 4, 1, 2, 3, 5, 7], [6, 4, 1, 5, 7, 0, 0]]
    with pytest.raises(ValueError, match="id 0"):
        E1BatchPreparer(tokenizer=tokenizer(*others, "<pad>"))


def test_constructor_leaves_its_device_alone():
    assert E1BatchPreparer(device="cuda:7").get_batch_kwargs(["M"])["input_ids"].device.type == "cpu"
