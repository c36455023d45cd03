import json
from pathlib import Path

import pytest

from accel_trainer import AccelTrainerError
from accel_trainer.protein import (
    DatasetConfig,
    E1Collator,
    E1ForMaskedLM,
    E1Trainer,
    SequenceDataset,
    SplitReport,
    count_near_copies,
    read_sequences,
    similarity,
    split_sequences,
    splits,
)
from tests.protein.samples import TINY, family, mutated, proteins, write_fasta
from tests.protein.test_datasets import members_of, rows_of


def clusters(count, size, share, length=80):
    roots = proteins(count, length, length)
    return [[mutated(root, share, seed=100 * n + member) for member in range(size)] for n, root in enumerate(roots)]


def test_near_copies_include_indels_and_fragments_and_nothing_more_distant():
    train = [*proteins(50, 100, 100), "MKV"]
    first, second, third, fourth = train[:4]
    near = [first, mutated(second, 0.1), third[:40] + "WW" + third[40:70] + third[73:], fourth[30:70], "MKV"]
    far = [mutated(first, 0.15), fourth[30:45], *proteins(10, 100, 100, seed=1), "MKW"]
    assert count_near_copies(train, near).count == len(near)
    assert count_near_copies(train, far).count == 0
    assert count_near_copies(train, far, identity=0.8).count == 1
    assert [count_near_copies(train, [fourth[30:end]]).count for end in (54, 55)] == [0, 1]
    assert count_near_copies(train, [first[1:] + "Z"], identity=1).count == 0
    assert str(count_near_copies(train, [first, *far[:3]])).startswith("1 of 4 held-out sequences (25%)")


def test_peptides_that_share_no_seed_are_still_compared():
    peptides = proteins(40, 8, 9)
    changed = [text[:4] + "WA"[text[4] == "W"] + text[5:] for text in peptides]
    assert count_near_copies(peptides, changed).count == 40
    held = split_sequences(peptides + changed, 0.3)[1]
    assert held and all((first in held) == (second in held) for first, second in zip(peptides, changed, strict=True))


@pytest.mark.parametrize("longest", [8, 16, 30])
def test_the_peptide_search_finds_what_comparing_all_pairs_does_with_few_distances(longest, monkeypatch):
    from rapidfuzz.distance import Levenshtein

    roots = proteins(60, 1, longest)
    texts = [*roots, *(mutated(text, 0.3) for text in roots), *(text[1:] + "Z" for text in roots), "Z" * longest]
    index = similarity.KmerIndex([text.encode() for text in texts])
    for identity in 0.5, 0.7, 0.9, 1.0:
        for query in [*index.sequences[::5], b"Z" * 30]:
            pairs = enumerate(index.sequences)
            expected = [number for number, other in pairs if similarity.is_similar(query, other, identity)]
            assert sorted(index.search(query, identity)) == expected

    compared, distance = [], Levenshtein.distance
    monkeypatch.setattr(Levenshtein, "distance", lambda *pair, **keys: compared.append(pair) or distance(*pair, **keys))
    index = similarity.KmerIndex([text.encode() for text in proteins(5000, longest, longest)])
    assert 0 in list(index.search(index.sequences[0], 0.7)) and 0 < len(compared) < 50


def test_the_report_is_cached_and_samples_large_sets(monkeypatch):
    monkeypatch.setattr(splits, "_MAX_CHECKED", 20)
    monkeypatch.setattr(splits, "_RESIDUES_PER_INDEX", 500)
    sequences = proteins(100)
    report = count_near_copies(sequences, sequences)
    assert (report.count, report.checked, report.held_out) == (20, 20, 100) and "sampled from 100" in str(report)
    monkeypatch.delattr(similarity.KmerIndex, "search")
    assert count_near_copies(sequences, sequences) == report


def test_the_default_split_warns_of_a_leak_and_the_setting_that_it_names_has_none(caplog):
    groups = clusters(40, 5, 0.03)
    path = str(write_fasta("a.fasta", [member for group in groups for member in group]))
    DatasetConfig(path, eval_share=0.2).build()
    assert len(caplog.records) == 1 and "set dataset.split=similarity" in caplog.text
    caplog.clear()
    train, held = DatasetConfig(path, eval_share=0.2, split="similarity").build()
    assert len(held) == 40 and not caplog.records and count_near_copies(train, held).count == 0
    assert all(set(group) <= members_of(train) or set(group) <= members_of(held) for group in groups)
    assert members_of(SequenceDataset(path, cache_dir="other").split(0.2, "similarity")[1]) == members_of(held)
    assert set(split_sequences(read_sequences(path), 0.2)[1]) == members_of(held)
    DatasetConfig(path, eval=path).build()
    assert "200 of 200 held-out sequences (100%)" in caplog.text


def test_the_default_job_has_nothing_to_warn_of(caplog):
    assert list(map(len, DatasetConfig().build())) == [1906, 94] and not caplog.records


def test_a_chain_of_similar_sequences_stays_together():
    chain = proteins(1, 100, 100, seed=5)
    for seed in range(9):
        chain.append(mutated(chain[-1], 0.15, seed))
    path = write_fasta("a.fasta", chain + proteins(30, 100, 100))
    for share in 0.1, 0.3, 0.5, 0.8:
        assert len(members_of(SequenceDataset(path).split(share, "similarity", 0.8)[1]) & set(chain)) in (0, 10)


def test_a_cluster_with_more_hits_than_one_search_reads_stays_together(monkeypatch):
    monkeypatch.setattr(similarity, "_MAX_HITS", 600)
    crowd = clusters(1, 100, 0.03)[0]
    held = SequenceDataset(write_fasta("a.fasta", crowd + proteins(100, 80, 80, seed=1))).split(0.6, "similarity")[1]
    assert len(members_of(held) & set(crowd)) in (0, len(set(crowd)))


def test_the_identity_rises_until_a_split_exists():
    root = proteins(1, 100, 100)[0]
    path = write_fasta("a.fasta", [mutated(root, 0.1, seed) for seed in range(40)])
    train, held = SequenceDataset(path).split(0.1, "similarity")
    assert len(held) == 4 and count_near_copies(train, held).count == 0
    with pytest.raises(AccelTrainerError, match=r"nothing can be held out.*dataset.split_identity"):
        SequenceDataset(path).split(0.1, "similarity", 0.7)


def test_families_that_share_hits_stay_together(caplog):
    families = [family(8, 60, seed) for seed in range(6)]
    for number, members in enumerate(families):
        write_fasta(f"msa/{number}a.a3m", members)
        write_fasta(f"msa/{number}b.a3m", members[::-1])
    DatasetConfig("msa", eval_share=0.2).build()
    assert "set dataset.split=similarity" in caplog.text
    train, held = DatasetConfig("msa", eval_share=0.15, split="similarity").build()
    assert len(held) == 16 and not members_of(train) & members_of(held)

    # With only two families that overlap, members are held out.
    train, held = DatasetConfig("msa/0?.a3m", eval_share=0.2, split="similarity", split_identity=0.9).build()
    assert len(held) and not members_of(train) & {row[-1] for row in rows_of(held)}


def test_one_large_family_raises_no_alarm_about_its_sizes(caplog):
    path = str(write_fasta("a.a3m", family(200)))
    assert list(map(len, DatasetConfig(path, queries_per_family=4).build())) == [4, 4]
    assert "are held out" not in caplog.text


def test_a_tables_own_split_is_followed_or_its_neglect_announced(caplog):
    rows = dict(zip(proteins(30), ["train", "valid", "test"] * 10, strict=True))
    Path("a.csv").write_text("sequence,split\n" + "".join(f"{text},{part}\n" for text, part in rows.items()))
    train, held = DatasetConfig("a.csv", split="column").build()
    assert [rows[text] for text in [*members_of(train), *members_of(held)]] == ["train"] * 10 + ["valid"] * 10
    assert not caplog.records
    DatasetConfig("a.csv").build()
    assert "set dataset.split=column" in caplog.text


def test_wrong_split_settings():
    path = str(write_fasta("a.fasta", proteins(9)))
    for message, settings in {
        "use one of hash": {"split": "cluster"},
        "does not state": {"split": "column"},
        "from 0.3 to 1": {"split": "similarity", "split_identity": 50},
        "no effect": {"split_identity": 0.5},
        "leave one of them out": {"split": "similarity", "eval": path},
    }.items():
        with pytest.raises(AccelTrainerError, match=message):
            DatasetConfig(path, **settings).build()


def test_the_split_is_stored_with_the_run_and_a_long_evaluation_is_announced(monkeypatch):
    monkeypatch.setattr("accel_trainer.protein.split_report._ENOUGH_EVAL_ROWS", 10)
    sequences = proteins(60)
    train, held = DatasetConfig(str(write_fasta("a.fasta", sequences)), eval_share=0.5, split="similarity").build()
    for folder, limit in ("all", None), ("some", 10):
        config = {"run": {"dir": folder}, "train": {"max_steps": 1}, "data": {"batch_size": 8}, "log": {"trackers": []}}
        config["eval"] = {"every_steps": 1, "max_samples": limit}
        model, report = E1ForMaskedLM.from_pretrained(TINY), SplitReport(train, held)
        E1Trainer(model, train, held, config=config, collate_fn=E1Collator(), callbacks=[report]).fit()
        log = Path(folder, "train.log").read_text()
        assert "0 of 30 held-out sequences" in log and ("set eval.max_samples" in log) == (limit is None)
    stored = json.loads(Path("all/split.json").read_text())
    assert {sequences[number] for number in stored["held_out_records"]} == members_of(held)
    assert stored["method"] == {"by": "similarity", "share": 0.5, "identity": 0.5}
