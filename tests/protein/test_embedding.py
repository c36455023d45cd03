from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from accel_trainer import AccelTrainerError
from accel_trainer.cli import main
from accel_trainer.protein import E1BatchPreparer, E1ForMaskedLM, embed, embedding, read_sequences, score_variants
from accel_trainer.protein.encoders import Encoding, overlapping_windows
from tests.protein.samples import TINY, proteins, tiny_esm, write_fasta
from tests.support.standin import run_on_standin

SEQUENCES = proteins(9, 1, 50)


@torch.no_grad()
def test_a_protein_has_the_same_vectors_alone_as_in_any_batch():
    e1, (esm, tokenizer) = E1ForMaskedLM.from_pretrained(TINY), tiny_esm()
    alone = {
        e1: [e1(**E1BatchPreparer().get_batch_kwargs([text])).embeddings[0, 2:-2] for text in SEQUENCES],
        esm: [esm.esm(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 1:-1] for text in SEQUENCES],
    }
    for model, expected in [*alone.items(), (esm.esm, alone[esm])]:
        for batch_tokens in 1, 100, None:
            torch.testing.assert_close(embed(model.train(), SEQUENCES, True, batch_tokens=batch_tokens), expected)
        torch.testing.assert_close(embed(model, iter(SEQUENCES)), torch.stack([own.mean(dim=0) for own in expected]))
    assert embed(esm, []).shape == (0, 16)
    for wrong, message in ("MKV", "a list"), (["MKV", "MK,V"], r"sequences\[1\]"), ([""], "no residues"):
        with pytest.raises(AccelTrainerError, match=message):
            embed(e1, wrong)


@given(st.integers(1, 200), st.integers(1, 50))
def test_windows_give_each_residue_once(length, limit):
    windows = overlapping_windows(length, limit)
    assert [index for each in windows for index in range(each.first, each.last)] == list(range(length))
    assert all(start <= first and last <= stop == start + min(limit, length) for start, stop, first, last in windows)


def test_a_long_protein_is_read_in_windows():
    model, long = tiny_esm(max_residues=20)[0], proteins(1, 40, 40)[0]
    _, whole, left, middle, right = embed(model, ["MK", long, long[:20], long[10:30], long[20:]], per_residue=True)
    torch.testing.assert_close(whole, torch.cat([left[:15], middle[5:15], right[5:]]))


def test_the_command_streams_the_files_order_to_safetensors(monkeypatch, capsys):
    monkeypatch.setattr("accel_trainer.protein.embedding._CHUNK_RESIDUES", 60)
    path = write_fasta("my.fasta", SEQUENCES)
    path.write_text(path.read_text().replace("p3", "p0").replace("p4", "é"))
    assert (
        main(["embed", str(TINY), "my.fasta"])
        == main(["embed", str(TINY), "my.fasta", "--per-residue", "--out", "r"])
        == 0
    )
    pooled, residues = load_file("my_embeddings.safetensors"), load_file("r")
    assert bytes(pooled["ids"]).decode().splitlines() == [record.id for record in read_sequences(path)]
    torch.testing.assert_close(pooled["embeddings"], embed(TINY, read_sequences(path)))
    pieces = residues["embeddings"].split(residues["offsets"].diff().tolist())
    torch.testing.assert_close(list(pieces), embed(TINY, SEQUENCES, per_residue=True))

    before = Path("r").read_bytes(), set(Path().iterdir())
    write_fasta(path, [*SEQUENCES, "M$"])
    assert main(["embed", str(TINY), "my.fasta", "--out", "r"]) == 1 and "line 20" in capsys.readouterr().err
    assert (Path("r").read_bytes(), set(Path().iterdir())) == before
    assert main(["embed", str(TINY), "my.fasta", "--out", "my.fasta"]) == 1


def test_the_command_shows_progress_and_holds_one_chunk_and_one_batch_at_a_time(monkeypatch, capsys):
    chunks, batches, embed_chunk, make_batch = [], [], embedding._embed, Encoding.batch
    monkeypatch.setattr(embedding, "_CHUNK_RESIDUES", 200)
    monkeypatch.setattr(embedding, "_embed", lambda *given: chunks.append(len(given[2])) or embed_chunk(*given))
    monkeypatch.setattr(Encoding, "batch", lambda self, rows: batches.append(len(rows)) or make_batch(self, rows))
    write_fasta("my.fasta", proteins(50, 20, 20))
    assert main(["embed", str(TINY), "my.fasta", "--batch-tokens", "96"]) == 0
    assert chunks == [10] * 5 and batches == [4, 4, 2] * 5
    assert "Embedding 50 proteins" in capsys.readouterr().err


def vectors_and_scores():
    return embed(TINY, SEQUENCES[:3]), score_variants(TINY, "MKTAY", ["K2A", "K2A:Y5F"], homologs=["MRTAY"])


def test_a_gpu_gives_what_the_cpu_gives():
    torch.testing.assert_close(run_on_standin(vectors_and_scores), vectors_and_scores(), atol=1e-4, rtol=0)
