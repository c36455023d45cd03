import gc
import os
import pickle
import zlib
from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import pytest

from accel_trainer import AccelTrainerError
from accel_trainer.protein import DatasetConfig, HomologDataset, SequenceDataset
from accel_trainer.protein.cache import CacheWriter
from accel_trainer.protein.homologs import count_neighbours
from tests.protein.samples import family, proteins, sequences_of, ungapped, write_fasta
from tests.support.processes import run_processes


def rows_of(dataset, epoch=0, seed=0):
    dataset.set_epoch(epoch, seed)
    assert list(dataset.lengths) == [len(dataset[index]["input_ids"]) for index in range(len(dataset))]
    return [sequences_of(sample) for sample in dataset]


def members_of(dataset):
    return {sequence for row in rows_of(dataset) for sequence in row}


def test_cache_is_reused_until_the_source_changes(tmp_path):
    path = write_fasta("data/a.fasta", ["MKV", "EF"])
    path.parent.chmod(0o555)
    first = SequenceDataset(path)
    (tokens,) = (tmp_path / "cache").rglob("tokens")
    built, source = tokens.stat().st_mtime_ns, path.stat()
    assert rows_of(SequenceDataset(path)) == [["MKV"], ["EF"]] and tokens.stat().st_mtime_ns == built
    assert list(path.parent.iterdir()) == [path]

    write_fasta(path, ["MKW", "EF"])
    os.utime(path, ns=(source.st_atime_ns, source.st_mtime_ns))
    changed = SequenceDataset(path)
    assert rows_of(changed) == [["MKW"], ["EF"]] and rows_of(first) == [["MKV"], ["EF"]]
    assert changed.fingerprint != first.fingerprint == SequenceDataset(write_fasta("b", ["MKV", "EF"])).fingerprint


def test_a_cache_is_deleted_only_when_no_job_can_be_using_it(tmp_path):
    def versions():
        return set((tmp_path / "cache").rglob("tokens"))

    path = write_fasta("a.fasta", ["MKV"])
    in_use = SequenceDataset(path)
    (first,) = versions()
    inode = first.stat().st_ino
    path.chmod(0o600)
    path.touch()
    SequenceDataset(path)
    assert versions() == {first} and first.stat().st_ino == inode

    SequenceDataset(write_fasta(path, ["MKW"]))
    (second,) = versions() - {first}
    assert first.exists() and rows_of(pickle.loads(pickle.dumps(in_use))) == [["MKV"]]

    del in_use
    gc.collect()
    (mark := second.with_name("opened-on-another-machine")).touch()
    SequenceDataset(write_fasta(path, ["MKY"]))
    assert not first.exists() and second.exists()

    os.utime(mark, (0, 0))
    SequenceDataset(write_fasta(path, ["MKA"]))
    assert not second.exists()


def test_a_damaged_cache_is_rebuilt_and_a_failed_build_leaves_nothing(tmp_path):
    path = write_fasta("a.fasta", ["MKV", "EF"])
    SequenceDataset(path)
    next((tmp_path / "cache").rglob("tokens")).write_bytes(b"\x08")
    assert rows_of(SequenceDataset(path)) == [["MKV"], ["EF"]]
    with pytest.raises(AccelTrainerError, match="line 4"):
        SequenceDataset(write_fasta(path, ["MKV", "E$"]))
    assert not list(tmp_path.glob("cache/*/*/"))


def count_own_builds(path):
    builds, finish = [], CacheWriter.finish
    CacheWriter.finish = lambda writer: builds.append(finish(writer))
    return len(SequenceDataset(path)), len(builds)


def test_one_of_two_processes_builds():
    path = write_fasta("a.fasta", proteins(100) * 300)
    assert sorted(run_processes(count_own_builds, path)) == [(30_000, 0), (30_000, 1)]


def test_warnings_are_repeated_from_the_cache(caplog):
    path = write_fasta("a.fasta", ["MKV", "E$"])
    assert [len(SequenceDataset(path, skip_invalid=True)) for _ in range(2)] == [1, 1]
    assert caplog.text.count("skipped 1 invalid") == 2


def test_a_pickle_holds_no_tokens():
    dataset = SequenceDataset(write_fasta("a.fasta", proteins(10, 1000, 1000)))
    assert len(pickle.dumps(dataset)) < 3000
    assert rows_of(pickle.loads(pickle.dumps(dataset))) == rows_of(dataset)


def test_crops_are_seeded_windows_and_are_counted(caplog):
    dataset = SequenceDataset(write_fasta("a.fasta", ["MKVLEFQ", "MKVL"]), max_tokens=8)
    assert dataset.cropped == 1 and "1 of 2 sequences are cropped" in caplog.text
    epochs = [rows_of(dataset, epoch) for epoch in range(40)]
    assert {rows[0][0] for rows in epochs} == {"MKVL", "KVLE", "VLEF", "LEFQ"}
    assert epochs == [rows_of(dataset, epoch) for epoch in range(40)] != [rows_of(dataset, e, 1) for e in range(40)]


def test_duplicates_never_straddle_the_split():
    sequences = proteins(500)
    train, held = DatasetConfig(str(write_fasta("a.fasta", sequences * 2)), eval_share=0.2).build()
    assert not members_of(train) & members_of(held)
    assert len(train) + len(held) == 1000 and 150 < len(held) < 250


def test_small_files_and_an_evaluation_file(caplog):
    one, two = str(write_fasta("one", ["MKV", "MKV"])), str(write_fasta("two", ["MKV", "EF"]))
    assert list(map(len, DatasetConfig(two).build())) == [1, 1]
    assert list(map(len, DatasetConfig(two, eval=one).build())) == [2, 2]
    assert DatasetConfig(two, eval_share=0).build()[1] is None
    assert DatasetConfig(one).build()[1] is None and "nothing is held out" in caplog.text


def identity(query, other):
    pairs = list(zip(*([letter for letter in each if not letter.islower()] for each in (query, other)), strict=True))
    return sum(own == theirs != "-" for own, theirs in pairs) / sum(own != "-" for own, _ in pairs)


def test_homologs_lie_in_the_identity_range_and_within_the_limits():
    members = {ungapped(member): member for member in family(60)}
    limits = {"max_row_tokens": 160, "max_sequences": 5, "min_identity": 0.4, "max_identity": 0.7}
    dataset = HomologDataset(write_fasta("a.a3m", members.values()), **limits)
    rows = rows_of(dataset)
    assert sorted(row[-1] for row in rows) == sorted(members)
    for *homologs, query in rows:
        assert len({*homologs, query}) == len(homologs) + 1 <= 5
        assert all(0.4 <= identity(members[query], members[homolog]) <= 0.7 for homolog in homologs)
    assert max(dataset.lengths) <= 160 and {4, 5} <= set(map(len, rows))
    assert rows_of(dataset, 1) != rows == rows_of(dataset, 0) != rows_of(dataset, 0, seed=1)


@pytest.mark.parametrize("width", [30, 300])
def test_neighbour_counts(width):
    members = family(25, width)
    columns = np.array([[ord(letter) for letter in member if not letter.islower()] for member in members], np.uint8).T
    expected = [sum(identity(member, other) >= 0.8 for other in members) for member in members]
    assert count_neighbours(columns).tolist() == expected and max(expected) > 1


def test_a_crowd_of_copies_is_drawn_as_often_as_one_loner():
    query, loner, crowd = proteins(3, 30, 30)
    dataset = HomologDataset(write_fasta("a.a3m", [query, loner, *[crowd] * 9]), max_sequences=2)
    drawn = Counter(row[0] for epoch in range(300) for row in rows_of(dataset, epoch) if row[-1] == query)
    assert 120 < drawn[loner] < 180 and drawn[loner] + drawn[crowd] == 300


def test_whole_families_are_held_out(caplog):
    families = [family(6, seed=seed) for seed in range(5)] + [["MKVLE"]]
    for number, members in enumerate(families):
        write_fasta(f"msa/{number % 2}/{number}.a3m", members)
    Path("msa/notes.txt").write_text("made last week\n")
    train, held = map(members_of, DatasetConfig("msa", eval_share=0.3).build())
    assert train and held and not train & held and "notes.txt" in caplog.text
    assert all(each <= train or each <= held for each in (set(map(ungapped, members)) for members in families))


def test_a_search_tools_folder_gives_its_alignments_and_names_the_rest(caplog):
    write_fasta("msa/a.a3m", family(3))
    write_fasta("elsewhere/b.txt", family(4, seed=1))
    Path("msa/linked").symlink_to("../elsewhere")
    Path("msa/loop").symlink_to(".")
    Path("msa/a.hhr").write_text("No 1\n>1abc_A\nProbab=99.9\n")
    Path("msa/a.png").write_bytes(b"\x89PNG\n>\n\x01")
    assert sorted(map(len, DatasetConfig("msa").build())) == [3, 4]
    assert "left out 2 file(s)" in caplog.text and "rows are held out" in caplog.text
    write_fasta("msa/broken.fasta", ["MK$"])
    with pytest.raises(AccelTrainerError, match=r"broken\.fasta, line 2"):
        HomologDataset("msa")


def test_a_folder_of_unaligned_files():
    write_fasta("data/a.fasta", ["MKV", "MKVLE"])
    Path("data/b.csv").write_text("sequence\nEF\n")
    for source in "data", "data/*", "**/[ab].*a*", "d?ta":
        rows = rows_of(DatasetConfig(source, eval_share=0).build()[0])
        assert rows == [["MKV"], ["MKVLE"], ["EF"]][: 2 if "[" in source else 3]
    with pytest.raises(AccelTrainerError, match=r"ragged.*dataset\.homologs=false$"):
        DatasetConfig("data", homologs=True).build()
    with pytest.raises(AccelTrainerError, match="no file matches"):
        DatasetConfig("data/*.fa").build()


def test_equal_lengths_make_an_alignment_only_if_the_sequences_are_related(caplog):
    for seed in range(3):
        write_fasta(f"peptides/{seed}.fasta", proteins(30, 15, 15, seed))
        write_fasta(f"families/{seed}.fasta", [member.replace("-", "A") for member in family(30, seed=seed)])
    assert set(map(len, rows_of(DatasetConfig("peptides").build()[0]))) == {1}
    assert max(map(len, rows_of(DatasetConfig("families/*.fasta", eval_share=0).build()[0]))) == 16
    assert not caplog.records
    HomologDataset("peptides")
    assert "look unrelated to the first" in caplog.text


def test_complexes_and_joined_alignments_are_refused():
    for content, message in [
        ("#3,2\t1,1\n>101\t102\nMKVEF\n>101\nMKV--\n", "alignment of a complex"),
        (">101\t102\nMKVEF\n>101\nMKV--\n", "alignment of a complex"),
        (">101\nMKVEF\n>h\nMKV--\n\0>102\nGGSWY\n", "line 5: a second alignment"),
        (">101\nMKVEF\n>h\nMKV--\n\0>102\nGGS\n", "line 5: a second alignment"),
    ]:
        Path("a.a3m").write_text(content)
        with pytest.raises(AccelTrainerError, match=message):
            HomologDataset("a.a3m", skip_invalid=True)
    Path("a.a3m").write_text("#5\t2\n>101\nMKVEF\n>h\nMKV--\n\0>101\nMKVEF\n>g\nMKVAA\n\0")  # two databases' hits
    assert len(HomologDataset("a.a3m")) == 4


def test_aligned_crops_show_the_querys_region(caplog):
    query = proteins(1, 400, 400)[0]
    changed = "".join("A" if index % 10 == 0 else letter for index, letter in enumerate(query))
    members = [query, "w" * 150 + changed, "-" * 200 + changed[200:], changed[:100] + "-" * 300]
    path = write_fasta("a.a3m", members)

    def overlaps(dataset):
        rows = [row for epoch in range(25) for row in rows_of(dataset, epoch) if row[-1] in query]
        return [SequenceMatcher(None, homolog, row[-1]).ratio() > 0.28 for row in rows for homolog in row[:-1]]

    random = HomologDataset(path, 54)
    assert "dataset.crop=aligned" in caplog.text and np.mean(overlaps(random)) < 0.5
    caplog.clear()
    aligned = HomologDataset(path, 54, crop="aligned")
    assert "dataset.crop=aligned" not in caplog.text and len(overlaps(aligned)) > 25 and all(overlaps(aligned))
    assert aligned.fingerprint != random.fingerprint == HomologDataset(path, 54, crop="random").fingerprint


def test_a_useless_context_is_announced_with_its_setting(caplog):
    members = family(20, 40)
    HomologDataset(write_fasta("a.a3m", members))
    assert not caplog.records
    HomologDataset("a.a3m", max_row_tokens=60)
    assert "100% of the sampled rows have no homolog; raise dataset.max_row_tokens" in caplog.text
    HomologDataset("a.a3m", min_identity=0.94)
    assert "no homolog; widen the range" in caplog.text

    fragments = [(piece + members[0][2:8]).ljust(40, "-") for piece in proteins(200, 2, 2)]
    fragments += [(members[0][:4] + piece).ljust(40, "-") for piece in proteins(60, 6, 6)]
    HomologDataset(write_fasta("b.a3m", members + fragments))
    assert "set dataset.min_coverage=0.3" in caplog.text
    caplog.clear()
    assert members_of(HomologDataset("b.a3m", min_coverage=0.3)) == set(map(ungapped, members)) and not caplog.records


def test_default_rows_and_fingerprints_are_those_that_stored_runs_were_trained_on():
    write_fasta("one.a3m", family(30))
    for seed in range(4):
        write_fasta(f"msa/{seed}.a3m", family(9, seed=seed))
    write_fasta("a.fasta", proteins(50))
    seen = []
    for source in "one.a3m", "msa", "a.fasta":
        for part in DatasetConfig(source, eval_share=0.2, max_tokens=24, max_row_tokens=90).build():
            seen += [part.fingerprint, rows_of(part, 3, 7)]
    assert zlib.crc32(repr(seen).encode()) == 2754493759  # as computed by release 0.1.0


def test_one_alignment_is_enough_and_training_never_sees_its_held_out_members():
    train, held = DatasetConfig(str(write_fasta("a.a3m", family(80))), eval_share=0.2, queries_per_family=30).build()
    assert len(train) == 30 and max(map(len, rows_of(held))) == 16
    assert not members_of(train) & {row[-1] for row in rows_of(held)}


def test_mistakes_name_their_cause():
    Path("empty").mkdir()
    good, ragged = str(write_fasta("a.a3m", family(3))), str(write_fasta("b.fasta", ["MKV", "MK"]))
    mistakes = {
        "nowhere.fasta cannot be read": DatasetConfig("nowhere.fasta"),
        "holds no alignment": DatasetConfig("empty"),
        "line 3.*ragged": DatasetConfig(ragged, homologs=True),
        "dataset.cache_dir": DatasetConfig(good, cache_dir=good),
        "min_identity": DatasetConfig(good, min_identity=30),
        "eval_share": DatasetConfig(good, eval_share=1),
        "no room": DatasetConfig(good, max_tokens=4),
    }
    for message, config in mistakes.items():
        with pytest.raises(AccelTrainerError, match=message):
            config.build()
