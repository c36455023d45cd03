from pathlib import Path

import pytest
import torch

from accel_trainer import AccelTrainerError
from accel_trainer.cli import main
from accel_trainer.protein import E1BatchPreparer, E1ForMaskedLM, score_variants
from accel_trainer.protein.correlation import spearman
from tests.protein.samples import (
    TINY,
    family,
    mutated,
    proteins,
    read_csv,
    sequences_of,
    tiny_esm,
    ungapped,
    write_fasta,
)

WILD = "MKTAYIAKQRQISFVKSHFSRQDELG"


@pytest.fixture
def e1():
    return E1ForMaskedLM.from_pretrained(TINY)


def e1_difference(model, query, index, old, new, homologs=()):
    preparer = E1BatchPreparer()
    batch = preparer.get_batch_kwargs([",".join([*homologs, query])])
    log_p = model(**batch).logits[0, batch["context_len"][0] + 2 + index].log_softmax(-1)
    return (log_p[preparer.vocab[new]] - log_p[preparer.vocab[old]]).item()


def esm_difference(model, tokenizer, query, index, old, new):
    log_p = model(**tokenizer(query.replace("?", "<mask>"), return_tensors="pt")).logits[0, 1 + index].log_softmax(-1)
    return (log_p[tokenizer.convert_tokens_to_ids(new)] - log_p[tokenizer.convert_tokens_to_ids(old)]).item()


def rows_seen(model):
    rows = []

    def note(module, arguments, inputs):
        masks_as_j = inputs["input_ids"].masked_fill(inputs["input_ids"] == 5, 17)
        rows.extend(sequences_of({"input_ids": ids}) for ids in masks_as_j)

    model.register_forward_pre_hook(note, with_kwargs=True)
    return rows


def test_e1_scores_follow_the_definition_and_share_forward_passes(e1):
    both = "M?T?" + WILD[4:]
    expected = [e1_difference(e1, "M?" + WILD[2:], 1, "K", new) for new in "AW"]
    expected += [e1_difference(e1, both, 1, "K", "A") + e1_difference(e1, both, 3, "A", "G"), 0]
    unmasked = e1_difference(e1, WILD, 1, "K", "A") + e1_difference(e1, WILD, 25, "G", "W")
    rows = rows_seen(e1.train())
    assert score_variants(e1, WILD, ["K2A", "K2W", "K2A:A4G", "WT"]) == pytest.approx(expected, abs=1e-5)
    assert len(rows) == 2 and e1.training
    assert score_variants(e1, WILD, ["K2A:G26W", "T3A"], "wild_type")[0] == pytest.approx(unmasked, abs=1e-5)
    assert len(rows) == 3
    assert score_variants(TINY, WILD.lower(), ["K25A"], offset=24) == pytest.approx(expected[:1], abs=1e-5)
    assert score_variants(e1, WILD, []) == []


def test_esm_as_an_object_or_a_folder_with_or_without_its_tokenizer():
    model, tokenizer = tiny_esm()
    expected = [esm_difference(model, tokenizer, "M?" + WILD[2:], 1, "K", "A")]
    model.save_pretrained("bare")
    for source in model.train(), "esm", Path("bare"):
        assert score_variants(source, WILD, ["K2A"]) == pytest.approx(expected, abs=1e-5)
    model.esm.save_pretrained("headless")
    for source, options, message in [
        (model, {"homologs": [WILD]}, "only E1 reads homologs"),
        (model.esm, {}, "no masked-language head"),
        ("headless", {}, "would be random"),
        ("./nowhere", {}, "not a folder"),
        (model, {"method": "pseudo"}, "masked or wild_type"),
    ]:
        with pytest.raises(AccelTrainerError, match=message):
            score_variants(source, WILD, ["K2A"], **options)


def test_a_long_protein_is_scored_in_a_window_around_each_site():
    model, tokenizer = tiny_esm(max_residues=20)
    wild = proteins(1, 100, 100)[0].replace("W", "A")

    def expected(index, start):
        window = wild[start:index] + "?" + wild[index + 1 : start + 20]
        return esm_difference(model, tokenizer, window, index - start, wild[index], "W")

    first, middle, last = (f"{wild[index]}{index + 1}W" for index in (1, 50, 99))
    singles = [expected(1, 0), expected(50, 40), expected(99, 80)]
    scores = score_variants(model, wild, [first, middle, last, f"{first}:{middle}:{last}"])
    assert scores == pytest.approx([*singles, sum(singles)], abs=1e-5)
    unmasked = esm_difference(model, tokenizer, wild[80:], 19, wild[99], "W")
    assert score_variants(model, wild, [last], "wild_type") == pytest.approx([unmasked], abs=1e-5)


def test_every_way_to_write_a_mutant_gives_one_score(e1):
    forms = [f"K2A{separator}A4G" for separator in (":", ",", ";", "/", "+", " ", "_", "-", "|", ", ", " and ", "")]
    forms += ["a4g:k2a", "Lys2Ala:Ala4Gly", "p.[Lys2Ala;Ala4Gly]", "NP_1.2:p.(LYS2ALA;ALA4GLY)", "p.K2A p.A4G"]
    forms += ["K2A:A4G:Y5Y", "K2A:A4G:Tyr5=", " K2A:A4G\n", "['K2A', 'A4G']", "MATG" + WILD[4:], f"matg{WILD[4:]}*"]
    assert len(set(score_variants(e1, WILD, forms))) == 1
    assert score_variants(e1, WILD, ["wt", "wild type", "p.=", "K2K", WILD]) == [0] * 5
    assert score_variants(e1, WILD, ["K-1A"], offset=-2) == score_variants(e1, WILD, ["K2A"])


@pytest.mark.parametrize(
    ("mutants", "message"),
    [
        (
            ["K25A", "T26A", "Y28F"],
            r"row 1 .*'K25A' expects K at position 25, but the wild type has L; offset=24 would",
        ),
        (["K102A", "F114A"], "is outside the wild type.*offset=101 would fit all"),
        (["K2A", "T3A", "W5F"], "row 3 .*the offset fits 2 of the 3"),
        *(([text], "a deletion") for text in ("K2del", "Lys2del", "K2-", "ΔK2", "K2_T3del", WILD[1:], "M-" + WILD[2:])),
        *(([text], "an insertion") for text in ("K2_T3insA", "K2dup", "K2KA", WILD + "A")),
        *(([text], "a stop") for text in ("K2*", "Lys2Ter", "K2X", "T3A:K2*")),
        (["K2fs"], "a frameshift"),
        (["K2A:K2G"], "two new residues"),
        (["K2"], "is not a mutant"),
        ([""], "is empty"),
        ([float("nan")], "must be a string"),
        ("K2A", "must be a list"),
    ],
)
def test_bad_mutants_are_refused_by_name_before_the_model_is_loaded(mutants, message):
    with pytest.raises(AccelTrainerError, match=message):
        score_variants("./nowhere", WILD, mutants)


def test_homologs_are_averaged_over_seeded_contexts(e1):
    members = family(40)
    wild, path = members[0], write_fasta("a.a3m", members)
    mutant, query = f"{wild[4]}5B", f"{wild[:4]}?{wild[5:]}"
    listed = [ungapped(member) for member in members[1:3]]
    expected = e1_difference(e1, query, 4, wild[4], "B", listed)
    assert score_variants(e1, wild, [mutant], homologs=listed) == pytest.approx([expected], abs=1e-5)

    rows = rows_seen(e1)
    (score,) = score_variants(e1, wild, [mutant], homologs=path, max_row_tokens=150)
    contexts = [row[:-1] for row in rows]
    assert len(contexts) == 3 and all(len(own) > 2 and wild not in own for own in contexts)
    assert score == pytest.approx(sum(e1_difference(e1, query, 4, wild[4], "B", own) for own in contexts) / 3, abs=1e-5)
    again = score_variants(e1, wild, [f"{wild[0]}1B", mutant], homologs=path, max_row_tokens=150)
    assert again[1] == pytest.approx(score, abs=1e-5)
    assert score_variants(e1, wild, [mutant], homologs=path, max_row_tokens=150, seed=1) != [score]
    with pytest.raises(AccelTrainerError, match="not like the wild type"):
        score_variants(e1, WILD, ["K2A"], homologs=path)


def test_long_homologs_are_cropped_to_the_window(e1):
    wild = proteins(1, 300, 300)[0]
    homolog, rows = mutated(wild, 0.2), rows_seen(e1)
    for homologs in write_fasta("a.a3m", [wild, "w" * 90 + homolog]), ["W" * 90 + homolog]:
        score_variants(e1, wild, [f"{wild[200]}201B"], homologs=homologs, max_row_tokens=88)
        assert rows.pop() == [homolog[180:220], f"{wild[180:200]}J{wild[201:220]}"]


def test_spearman_shares_ranks_and_ignores_missing_values():
    assert spearman([1, 2, 2, 9, 5], [1, 3, 2, 4, torch.nan]) == pytest.approx(0.9**0.5)
    assert spearman([1, 2], [3, 3]) != spearman([1, 2], [3, 3])


def test_the_command_writes_the_table_back_with_text_kept_as_text(e1, capsys):
    mutants = ["K2A", "T3G", "A4C:Y5F", "I6*", "A7D"]
    scores = score_variants(e1, WILD, [mutant for mutant in mutants if "*" not in mutant])
    values = [f"{2 * score - 9:.5f}".replace(".", ",") for score in scores[:3]] + ["1", "n.d."]
    notes = ["=1+1", "größer", "-ve", "@x", "a, b"]
    lines = ["Scan 7;;", "Mutation;Kd;Note", ";nM;", *map(";".join, zip(mutants, values, notes, strict=True))]
    Path("scan.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    arguments = ["score", str(TINY), "scan.csv", "--wild-type", str(write_fasta("wt.fasta", [WILD]))]
    assert main(arguments) == 1 and "line 7 (row 4): 'I6*' is a stop" in capsys.readouterr().err
    assert not Path("scan_scores.csv").exists()

    assert main([*arguments, "--skip-invalid"]) == 0
    assert "Spearman with Kd: 1.000 (3 mutants)" in capsys.readouterr().out
    rows = read_csv("scan_scores.csv", ";")
    assert [row["Note"] for row in rows] == ["'=1+1", "größer", "'-ve", "'@x", "a, b"]
    assert [row["Kd"] for row in rows] == values and rows.pop(3)["model_score"] == ""
    assert [float(row["model_score"].replace(",", ".")) for row in rows] == pytest.approx(scores, abs=1e-5)

    assert main([*arguments[:2], "scan_scores.csv", *arguments[3:], "--skip-invalid", "--out", "again.tsv"]) == 0
    first = read_csv("again.tsv", "\t")[0]
    assert first["Note"] == "'=1+1" and first["model_score_2"] == first["model_score"]


def test_the_command_finds_the_wild_type_in_the_table(e1, capsys):
    first, second = "MA" + WILD[2:], "MKG" + WILD[3:]
    expected = score_variants(e1, WILD, ["K2A", "T3G"])
    for content, options in [
        (f"mutant,mutated_sequence\nK2A,{first}\nT3G,{second}\n", []),
        (f"mutant,mutated_sequence\nK12A,{first}\nT13G,{second}\n", ["--offset", "11"]),
        (f"mutant,sequence\nK2A,{WILD}\nT3G,{WILD}\n", []),
        (f"sequence,mutant_sequence\n{WILD},{first}\n{WILD},{second}\n", []),
        (f"wt_sequence,sequence\n{WILD},{first}\n{WILD},{second}\n", []),
        ("mutant\nK2A\nT3G,Y5Y\n", ["--wild-type", WILD]),
        ("K2A\nT3G\n", ["--wild-type", WILD]),
        (f">a\n{first}\n>b\n{second}\n", ["--wild-type", WILD]),
    ]:
        Path("in").write_text(content)
        assert main(["score", str(TINY), "in", *options]) == 0
        assert [float(row["model_score"]) for row in read_csv("in_scores.csv")] == pytest.approx(expected, abs=1e-5)
    for content, message in [
        ("mutant\nK2A\n", "pass --wild-type"),
        (f"mutant,mutated_sequence\nK12A,{first}\nT13G,{second}\nG36A,{WILD[:-1]}A\n", "--offset=11 would fit"),
        (f"mutant,mutated_sequence\nK2A:T3G,{first}\n", "does not match the row's sequence"),
        (f"variant,sequence\nclone1,{first}\n", "another column with --column"),
    ]:
        Path("in").write_text(content)
        assert main(["score", str(TINY), "in"]) == 1 and message in capsys.readouterr().err


def test_a_sequence_with_a_change_that_its_mutant_does_not_list_is_announced(caplog):
    Path("in").write_text(f"mutant,mutated_sequence\nK2A,MA{WILD[2:]}\nT3G,AKG{WILD[3:]}\n")
    assert main(["score", str(TINY), "in"]) == 0
    assert "line 3 (row 2), have changes that their mutants do not list" in caplog.text


def test_the_wild_type_may_be_a_file(e1):
    path, expected = write_fasta("wt.fasta", [WILD]), score_variants(e1, WILD, ["K2A"])
    assert score_variants(e1, path, ["K2A"]) == score_variants(e1, "wt.fasta", ["K2A"]) == expected
    with pytest.raises(AccelTrainerError, match="outside the wild type WILDTYPE,"):
        score_variants(e1, "wildtype", ["V39A"])


def test_measurements_that_cannot_be_read_are_counted_even_if_they_are_the_majority(capsys):
    Path("in").write_text("mutant,DMS_score\nK2A,1.5\nK2C,0.5\nK2D,(0.2)\nK2E,(0.4)\nK2F,(0.6)\n")
    assert main(["score", str(TINY), "in", "--wild-type", WILD]) == 0
    assert "(2 mutants)\nIt leaves out 3 row(s), the first at line 4" in capsys.readouterr().out
    Path("in").write_text("mutant,DMS_score\nK2D,(0.2)\nK2E,(0.4)\n")
    assert main(["score", str(TINY), "in", "--wild-type", WILD]) == 0
    assert "It leaves out 2 row(s)" in capsys.readouterr().out


def test_the_command_refuses_conflicts_and_never_overwrites_an_input(capsys):
    wild = str(write_fasta("wt.fasta", ["MKTAY"]))
    for content, options, message in [
        ("mutant,wt_sequence\nK2A,MKTAY\nK2A,MKWWW\n", ["--wild-type", wild], "line 3 (row 2): the row's wild type"),
        ("mutant\nK2A\n", ["--wild-type", wild, "--out", wild], "one of the input files"),
        ("mutant,mutated_sequence\nQ25A,MATAY\nT26A,MQAAY\n", [], "offset=24 would fit"),
        ("mutant\nK2*\n", ["--wild-type", wild], "--skip-invalid"),
        ("change,y\nK2A,1\n", [], "'change,y'; name yours with --column"),
    ]:
        Path("in").write_text(content)
        assert main(["score", str(TINY), "in", *options]) == 1 and message in capsys.readouterr().err
    Path("in").write_text("mutant,wt_sequence\nK2A,MKTAY\n")
    assert main(["score", str(TINY), "in"]) == 0
    assert main(["embed", str(TINY), wild, "--out", "vectors.npy"]) == 1


def test_an_alignment_without_the_wild_type_keeps_its_first_sequence(e1):
    homologs, rows = [mutated(WILD, 0.2, seed) for seed in range(2)], rows_seen(e1)
    score_variants(e1, WILD, ["K2A"], homologs=write_fasta("a.a3m", homologs))
    assert sorted(rows[0][:-1]) == sorted(homologs)
