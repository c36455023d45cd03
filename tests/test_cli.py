import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub.hf_api  # noqa: F401  (the hub fixture reads its endpoint)
import pytest
import torch
from safetensors.torch import load_file

from accel_trainer import load_config, load_weights
from accel_trainer.cli import main
from tests.hub.conftest import hub as hub
from tests.runs.making import Custom, filled, make_run
from tests.support.hub_server import WRITE_TOKEN


@pytest.fixture
def cli(capsys):
    for name, rate, losses in [("[a]", 0.1, (3.0, 1.0, 2.0)), ("b", 0.2, (4.0,))]:
        run = make_run(f"run.name={name}", f"optimizer.params.lr={rate}", metrics=losses)
        records = [{"step": step, "split": "eval", "loss": loss} for step, loss in enumerate(losses, 1)]
        (run.dir / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        best = {"best_metric": min(losses), "best_step": losses.index(min(losses)) + 1}
        run.report({"state": "max_steps", "step": len(losses), **best})

    def call(*arguments, status=0):
        assert main(arguments) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return call


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_terminal_escapes_in_names_are_shown_and_not_obeyed(cli):
    (run,) = Path("logs").glob("0*b")
    (run / "metrics.jsonl").write_text(json.dumps({"step": 1, "split": "\x1b]0;x\x07", "\x1b[2J": 1}) + "\n")
    text = cli("show", "b")
    assert "\x1b" not in text and r"\x1b[2J" in text


def test_runs(cli):
    assert rows(cli("runs"))[1:] == [["1", "[a]", "max_steps", "3", "1", "2"], ["2", "b", "max_steps", "1", "4", "1"]]
    make_run("run.dir=logs/by_name", metrics=())
    Path("logs/0002_b/status.json").write_text('{"state": "running", "step": 0}')
    with open("logs/0002_b/metrics.jsonl", "a") as file:
        file.write('{"step": 9')
    states = [(run["name"], run["state"], run["step"]) for run in cli("runs", "--json")]
    assert states == [("[a]", "max_steps", 3), ("b", "died", 1), ("by_name", "new", 0)]
    assert cli("runs", "--root", "logs/by_name", "--json") == []


def test_show(cli):
    table = rows(cli("show", "1"))
    assert ["optimizer.params.lr", "0.1"] in table
    assert ["loss/eval", "3", "█▁▅", "2"] in table
    assert [row[0] for row in table if row[-2:] == ["kB", "best"]] == ["checkpoint-2"]
    run = cli("show", "latest", "--json")
    assert (run["name"], run["curves"]) == ("b", {"loss/eval": {"steps": [1], "values": [4.0]}})


def test_compare(cli):
    comparison = cli("compare", "1", "logs/0002_b", "--json")
    assert comparison["settings"] == {"optimizer.params.lr": [0.1, 0.2]}
    assert comparison["results"]["loss/eval"] == [2.0, 4.0]
    assert ["best_metric", "1", "4"] in rows(cli("compare", "1", "2"))


def test_a_run_is_found_by_its_name_unless_another_has_it(cli):
    assert cli("show", "b", "--json")["number"] == 2
    make_run("run.name=b", metrics=())
    assert "0002_b or 0003_b" in cli("show", "b", status=1)


def test_verify_notices_one_flipped_byte(cli):
    assert cli("verify", "1").count(" ok") == 3
    file = Path("logs/0001_[a]/checkpoints/checkpoint-2/model.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert [each["ok"] for each in cli("verify", "1", "--json", status=1)] == [True, False, True]
    assert "model.safetensors" in cli("verify", str(file.parent), status=1)


def test_export(cli):
    cli("export", "1", "best")
    cli("export", "1", "third", "--checkpoint", "3", "--dtype", "bf16")
    best, third = (load_file(f"{folder}/model.safetensors")["weight"] for folder in ("best", "third"))
    assert (best.tolist(), third.tolist(), third.dtype) == ([[2, 2]], [[3, 3]], torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show 7", "0001_[a], 0002_b"),
        ("verify logs", "not a run"),
        ("push absent user/model", "does not exist"),
        ("export 1 out --checkpoint 9", "9"),
        ("export 1 out --checkpoint newest", "newest"),
        ("runs --root absent", "not a folder"),
    ],
)
def test_errors_are_one_line_and_exit_with_1(cli, arguments, message):
    (line,) = cli(*arguments.split(), status=1).splitlines()
    assert line.startswith("error: ") and message in line


def test_login_then_push(cli, hub):
    del os.environ["HF_TOKEN"]
    assert "token" in cli("push", "1", "ada/model", status=1)
    assert "ada" in cli("login", "--token", WRITE_TOKEN)
    assert "ada/model" in cli("push", "1", "ada/model", "--push", "checkpoints")
    assert hub.repos["ada/model"].private

    assert load_config(Custom, ["run.resume=hf://ada/model"]).optimizer.params == {"lr": 0.1}
    for checkpoint, step in [("best", 2), ("latest", 3), (3, 3)]:
        model = filled(0)
        load_weights(model, "hf://ada/model", checkpoint)
        assert model.weight.tolist() == [[step, step]]


def test_wrong_usage_exits_with_2():
    with pytest.raises(SystemExit) as stop:
        main([])
    assert stop.value.code == 2


@pytest.mark.parametrize("arguments", ["--help", "runs", "show 1", "verify 1"])
def test_looking_at_runs_imports_no_torch(cli, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "accel_trainer.cli", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and "torch" not in imported
