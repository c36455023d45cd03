import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from accel_trainer.cli import main
from accel_trainer.protein import embed
from accel_trainer.protein.assays import Table, read_proteins
from accel_trainer.protein.supervised.targets import read_targets
from tests.protein.samples import TINY, mutated, proteins, read_csv, tiny_esm, write_fasta
from tests.support.processes import run_processes
from tests.support.standin import on_standin

SMALL = "model.hidden_size=16", "model.num_hidden_layers=1"


def write_table(header, rows, path="table.csv"):
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in [header.split(","), *rows]))


def train(*settings, folder="run", status=0):
    AcceleratorState._reset_state(reset_partial_state=True)
    fixed = "table.path=table.csv", f"run.dir={folder}", "log.trackers=[]", "model.head_size=8", "train.max_epochs=1"
    last_of_each_key = {setting.partition("=")[0]: setting for setting in (*fixed, *settings)}
    assert main(["train", *last_of_each_key.values()]) == status
    return None if status else json.loads(Path(folder, "results.json").read_text())


def predict(path, *options, model="run/export"):
    assert main(["predict", model, str(path), "--out", "out.csv", *options]) == 0
    return read_csv("out.csv")


def charge(sequence):
    return sum(map(sequence.count, "DEKR")) / len(sequence)


def write_regression(count=120):
    parts = ["train", "test", "train", "valid", "train", "train"] * (count // 6)
    rows = [(text, 500 + 100 * charge(text), part) for text, part in zip(proteins(count, 8, 12), parts, strict=True)]
    write_table("sequence,Tm,split", rows)
    return rows


def test_regression_follows_the_split_beats_the_baseline_and_predicts_in_the_targets_units(caplog):
    rows = write_regression()
    outcome = train(*SMALL, "table.target=tm", "train.max_epochs=12", "optimizer.params.lr=0.01")
    assert [row["used_for"][:4] for row in read_csv("run/split.csv")] == [part[:4] for _, _, part in rows]
    actual = np.array([value for _, value, part in rows if part == "test"])
    mean = np.mean([value for _, value, part in rows if part == "train"])
    assert outcome["test"]["baseline"]["rmse"] == pytest.approx(np.sqrt(np.mean((actual - mean) ** 2)))
    assert outcome["test"]["model"]["rmse"] < outcome["test"]["baseline"]["rmse"] / 2
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    assert main(["export", "run", "moved"]) == 0
    shutil.rmtree("run")
    predicted = predict(write_fasta("new.fasta", [text for text, _, part in rows if part == "test"]), model="moved")
    errors = np.array([float(row["predicted_Tm"]) for row in predicted]) - actual
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(outcome["test"]["model"]["rmse"], abs=1e-3)


def test_a_frozen_esm_classifies_and_its_export_needs_nothing_else():
    tiny_esm(max_residues=10)
    sequences = [text + ("WWWW" if n % 3 else "DDDD") for n, text in enumerate(proteins(90, 3, 9))]
    write_table("sequence,label", [(text, "Soluble" if "DDDD" in text else "insoluble") for text in sequences])
    settings = "model.pretrained=esm", "table.test_share=0.2"
    train(*settings, folder="loose")  # at 50% identity, the shared motif makes one cluster of most of a class
    assert "few or no training rows of the class(es) Soluble" in Path("loose/train.log").read_text()
    outcome = train(*settings, "train.max_epochs=10", "optimizer.params.lr=0.03", "table.split_identity=0.9")
    assert outcome["test"]["model"]["accuracy"] > 0.9 and outcome["test"]["baseline"]["balanced_accuracy"] == 0.5
    assert "identity" in outcome["split"]["test"]["method"]
    before, after = load_file("esm/model.safetensors"), load_file("run/export/model.safetensors")
    assert all(torch.equal(tensor, after[f"encoder.{name}"]) for name, tensor in before.items() if "dense" in name)

    shutil.rmtree("esm")
    tested = read_csv("run/test_predictions.csv")
    for old, new in zip(tested, predict(write_fasta("new.fasta", [row["sequence"] for row in tested])), strict=True):
        assert new["predicted_label"] == old["predicted_label"]
        assert float(new["probability_Soluble"]) == pytest.approx(float(old["probability_Soluble"]), abs=1e-4)


def write_residue_labels():
    sequences = [f"{text[:3]}-{text[3:]}" for text in proteins(60, 6, 16)]
    labels = ["".join("-" if letter == "-" else "10"[letter < "L"] for letter in text) for text in sequences]
    write_table("sequence,target", zip(sequences, labels, strict=True))
    return labels


def test_labels_of_residues_stay_in_step_with_gapped_sequences():
    labels = write_residue_labels()
    outcome = train(*SMALL, "train.max_epochs=12", "optimizer.params.lr=0.02")
    assert outcome["test"]["model"]["accuracy"] == 1 > outcome["test"]["baseline"]["accuracy"]
    rows = predict("table.csv")
    assert [row["predicted_target"] for row in rows] == labels
    assert [len(row["probability_1"].split()) for row in rows] == list(map(len, labels))


def test_numbers_for_each_residue():
    write_table(
        "sequence,y", [(text, " ".join(["NA", *(f"{ord(c) / 10}" for c in text[1:])])) for text in proteins(30)]
    )
    assert train(f"model.pretrained={TINY}")["test"]["model"]["rmse"] < 1.5
    assert all(len(row["predicted_y"].split()) == len(row["sequence"]) for row in predict("table.csv"))


def fine_tune_both(prefix):
    for name, settings in ("tuned", ["model.frozen=false"]), ("frozen", ["table.target=n"]):
        fixed = "table.path=table.csv", "model.pretrained=esm", "train.max_epochs=1", "data.batch_size=20"
        sgd = "optimizer.target=torch.optim.SGD", "optimizer.params.lr=0.1", "log.trackers=[]"
        assert main(["train", *fixed, *sgd, "table.skip_invalid=true", f"run.dir={prefix}-{name}", *settings]) == 0


def test_two_processes_train_the_model_that_one_does():
    from transformers import EsmForMaskedLM

    tiny_esm()
    EsmForMaskedLM.from_pretrained("esm", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).save_pretrained(
        "esm"
    )
    write_residue_labels()
    rows = [(*row.values(), n) for n, row in enumerate(read_csv("table.csv"))]
    write_table("sequence,target,n", [*rows, ("M*K", "010", 0)])
    run_processes(fine_tune_both, "two")
    assert Path("two-tuned/train.log").read_text().count("skipped 1 invalid record") == 1
    fine_tune_both("one")
    weights = {name: load_file(f"{name}/export/model.safetensors") for name in map(str, Path().glob("???-*"))}
    for name in "tuned", "frozen":
        torch.testing.assert_close(weights[f"two-{name}"], weights[f"one-{name}"], atol=1e-4, rtol=0)
    key = "encoder.esm.encoder.layer.0.output.dense.weight"
    assert not torch.equal(weights["one-tuned"][key], weights["one-frozen"][key])


def test_a_table_of_mutations_with_a_split_that_lacks_validation_rows():
    wild = "MKTAYIAKQRQISFVKSHFS"
    mutants = [f"{old}{index + 5}{new}" for index, old in enumerate(wild) for new in "WC"]
    write_table("mutant,DMS_score,set", [(text, n, "train" if n < 30 else "test") for n, text in enumerate(mutants)])
    outcome = train(*SMALL, f"table.wild_type={wild}", "table.offset=5")
    assert [part["rows"] for part in outcome["split"].values()] == [27, 10, 3]
    assert "warning" not in Path("run/train.log").read_text().lower()
    write_table("mutant", [["K6A"], ["WT"]], "mutants.csv")
    by_name = [float(row["predicted_DMS_score"]) for row in predict("mutants.csv")]
    write_table("mutant,sequence", [["K6A", wild], ["WT", wild]], "repeated.csv")
    for path in write_fasta("new.fasta", ["MA" + wild[2:], wild]), "repeated.csv":
        assert [float(row["predicted_DMS_score"]) for row in predict(path)] == by_name
    for header, rows in ("mutant", ["K6A", "K6*", "WT"]), ("sequence", ["MA" + wild[2:], "M*K", wild]):
        write_table(f"id,{header}", enumerate(rows), "some.csv")
        first, skipped, last = (row["predicted_DMS_score"] for row in predict("some.csv", "--skip-invalid"))
        assert [float(first), float(last)] == by_name and skipped == ""


def test_a_run_is_not_resumed_under_another_meaning(capsys):
    sequences, names = proteins(30), ["Sec", "Tat", "None"]
    write_table("peptide,label,class", [(text, names[n % 3], n % 3) for n, text in enumerate(sequences)])
    first = train(*SMALL)
    assert train(*SMALL) == first and "probability_None" in predict("table.csv")[0]
    files = [Path("run", name) for name in ("config.yaml", "split.csv", "results.json", "export/config.json")]
    before = [file.read_bytes() for file in files]
    of_model = "model.pooling=max", "model.head_size=4", "model.frozen=true", "model.hidden_size=32"
    for change in "table.target=class", "table.test_share=0.4", *of_model:
        train(*SMALL, change, status=1)
        errors = capsys.readouterr().err
        assert "give a new run.dir" in errors and "going on" not in errors
    Path("table.csv").write_text(Path("table.csv").read_text().replace("Sec", "Type 1"))
    train(*SMALL, status=1)
    assert "other classes" in capsys.readouterr().err and [file.read_bytes() for file in files] == before

    assert "accuracy" in train(*SMALL, "table.target=class", folder="coded")["test"]["model"]
    assert embed("run/export", ["MKV"]).equal(embed("run", ["MKV"])) and not embed("coded", ["MKV"]).equal(
        embed("run", ["MKV"])
    )


@pytest.mark.parametrize(
    ("cells", "classes", "values"),
    [
        (["0.0", "1.0", "1", "0.000E+00"], ["0", "1"], [0, 1, 1, 0]),
        (["0,0", "1,0"], ["0", "1"], [0, 1]),
        (["0.0", "1.0", "2.0"], [], [0, 1, 2]),
        (["0.0", "0.5", "1.0"], [], [0, 0.5, 1]),
        (["cell wall", "cell\xa0wall", "cell  wall", "é", "e\u0301"], ["cell wall", "é"], [0, 0, 0, 1, 1]),
    ],
)
def test_a_label_means_the_same_however_it_was_saved(cells, classes, values):
    rows = "".join(f"MKV;{cell}\n" for cell in cells)
    Path("table.csv").write_text(f"sequence;y\n{rows}", encoding="utf-8")
    target, found, problems = read_targets(*Table.of_sequences(Path("table.csv")), "y", None, None, None)
    assert (target.classes, np.concatenate(found).tolist(), problems) == (classes, values, {})


def test_a_run_is_not_resumed_with_new_weights_in_its_encoders_folder(capsys):
    encoder, _ = tiny_esm()
    write_regression(18)
    first = train("model.pretrained=esm", "table.target=Tm")
    assert train("model.pretrained=esm", "table.target=Tm") == first
    assert "The code has changed" not in Path("run/train.log").read_text()  # the cache is in the working folder
    encoder.esm.encoder.layer[0].output.dense.bias.data += 1
    encoder.save_pretrained("esm")
    train("model.pretrained=esm", "table.target=Tm", status=1)
    assert "has other encoder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "expected", "warning"),
    [
        ([("MKTAY", "K2A")], ["MATAY"], ""),
        ([("MKTAY", "K2A"), ("GGSWYH", "W4F"), ("MKTAY", "WT")], ["MATAY", "GGSFYH", "MKTAY"], ""),
        ([("MATAY", "K2A"), ("MKGAY", "T3G"), ("MKTAY", "Y5F")], ["MATAY", "MKGAY", "MKTAF"], ""),
        ([("MATAY", "K12A"), ("MKGAY", "T13G")], ["MATAY", "MKGAY"], ""),
        ([("MKTAY", "K12A"), ("GGSWYH", "W14F")], ["MKTAY", "GGSWYH"], "used as they are"),
    ],
)
def test_mutations_are_applied_where_the_sequence_beside_them_is_the_wild_type(rows, expected, warning, caplog):
    write_table("sequence,mutation", rows)
    assert read_proteins("table.csv", None, None, 1, False)[1] == expected
    assert len(caplog.records) == bool(warning) and warning in caplog.text


def test_a_lopsided_split_and_cells_with_several_labels_are_announced(caplog):
    sequences = [mutated(root, 0.1, seed) for root in proteins(3, 50, 50) for seed in range(6)]
    write_table("sequence,label", zip(sequences, ["Nucleus", "Cytoplasm", "Nucleus|Cytoplasm"] * 6, strict=True))
    train(*SMALL)
    assert "6 of 18 rows are test rows" in caplog.text and "such as 'Nucleus|Cytoplasm'" in caplog.text


def test_an_encoder_without_its_language_head_embeds_and_trains_but_does_not_score(capsys):
    tiny_esm()[0].esm.save_pretrained("encoder")
    assert embed("encoder", ["MKV"]).equal(embed("esm", ["MKV"]))
    write_regression(18)
    assert train("model.pretrained=encoder", "table.target=Tm")["test"]["model"]["rmse"] < 100
    write_table("mutant", [["K2A"]])
    assert main(["score", "encoder", "table.csv", "--wild-type", "MKV"]) == 1
    assert "masked-language head" in capsys.readouterr().err


def test_numbers_for_each_residue_keep_a_decimal_comma():
    Path("table.csv").write_text(
        "sequence;y\n" + "".join(f"{text};0,5 1,5 {n},25\n" for n, text in enumerate(proteins(20, 3, 3)))
    )
    train(*SMALL, "table.split=hash")
    predict("table.csv")
    assert all(row["predicted_y"].count(",") == 3 for row in read_csv("out.csv", ";"))


def test_mistakes_name_their_cause(capsys):
    first, second, third = proteins(3, 30, 30)
    for header, rows, message in [
        ("sequence,tm", [(first, 1.5)], "set table.target"),
        ("sequence,y", [(first, 1.5), (second, 2), (third, ">90")], "line 4 (row 3): in the column 'y', '>90'"),
        ("sequence,y", [(first, "HC" * 15), (second, "E" * 29)], "29 labels for 30 residues"),
        ("sequence,y", [(first, 1.5), (second, "(0.2)"), (third, "1.3-")], "'(0.2)' is not a finite number"),
        ("sequence,y", [(first, "1.5 ± 0.1"), (second, "2.5 +/- 0.2")], "is not a finite number"),
        ("sequence,y", [(first, "a"), (second, "a")], "1 distinct value"),
        ("sequence,y", [(first, 1.5), (first, 2)], "the same sequence"),
        ("sequence,y", [(text, text.replace(text[9], " ")) for text in proteins(30)], "in place of each space"),
        ("sequence,mutant,y", [("MKTAY", "K12A", 1), ("MKTAY", "T13A", 2)], "table.offset=11"),
        ("mutant,y", [("K2A", 1.5), ("K2C", 2)], "table.wild_type"),
        ("sequence,y,split", [(first, 1.5, "train"), (second, 2, "")], "line 3 (row 2): '' in the column 'split'"),
        ("sequence,y,split", [(first, 1.5, "test"), (second, 2, "test")], "no training rows"),
    ]:
        write_table(header, rows)
        train(status=1)
        assert message in capsys.readouterr().err
    assert main(["predict", str(TINY), "table.csv"]) == 1 and "not an export of" in capsys.readouterr().err
    assert main(["train", "--list-settings"]) == 0 and "table.split_column" in capsys.readouterr().out


@on_standin
def test_the_job_runs_on_a_gpu():
    write_regression(18)
    for frozen in "true", "false":
        outcome = train(f"model.pretrained={TINY}", f"model.frozen={frozen}", "table.target=Tm", folder=frozen)
        assert outcome["test"]["model"]["rmse"] < 100
    assert len(predict("table.csv", model="false")) == 18
