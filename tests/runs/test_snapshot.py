import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from accel_trainer.runs import snapshot
from accel_trainer.runs.scrubbing import scrub_file
from tests.runs.making import make_run


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def archived(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


@pytest.fixture(autouse=True)
def project(isolated, monkeypatch):
    write({"pyproject.toml": "", "scripts/train.py": "print(1)"})
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(Path("scripts/train.py").absolute()), raising=False)


def test_it_holds_the_source_and_nothing_else():
    kept = ["pkg/model.py", "configs/a.yaml", "pkg/made/kept.py", "pkg/keep_gen.py"]
    left = ["env/pyvenv.cfg", "env/x.py", ".env", "secrets.yaml", "data.bin", "build/x.py", "a_gen.py", "pkg/local.py"]
    write(dict.fromkeys([*kept, *left, "drafts/x.py"], ""))
    write({".gitignore": "build/\r\n*_gen.py\n/made\nscripts/\n", "pkg/.gitignore": "/local.py\n!keep_gen.py"})
    Path("loop").symlink_to(".")
    make_run("run.dir=earlier")
    run = make_run("run.snapshot_exclude=[drafts]")
    assert set(archived(run.dir / "code.tar.gz")) == {*kept, "pyproject.toml", "scripts/train.py"}


def test_changed_code_keeps_both_snapshots(caplog):
    make_run("run.dir=job"), make_run("run.dir=job")
    assert not Path("job/code-2.tar.gz").exists()
    write({"scripts/train.py": "print(2)"})
    make_run("run.dir=job")
    assert archived("job/code.tar.gz")["scripts/train.py"] == "print(1)"
    assert archived("job/code-2.tar.gz")["scripts/train.py"] == "print(2)"
    assert json.loads(Path("job/environment.json").read_text())["code"] == "code-2.tar.gz"
    assert "The code has changed (scripts/train.py)" in caplog.text


def test_files_over_the_limits_are_left_out_and_named(monkeypatch, caplog):
    monkeypatch.setattr(snapshot, "MAX_TOTAL_BYTES", 1_500_000)
    write({"a.json": " " * 1_000_001, "b.json": " " * 900_000, "c.json": " " * 900_000})
    assert set(archived(make_run().dir / "code.tar.gz")) == {"b.json", "pyproject.toml", "scripts/train.py"}
    assert "a.json, c.json" in caplog.text


def test_the_commit_and_the_dirty_state_are_recorded():
    def git(*arguments):
        settings = ["-c", "user.name=T", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.run(["git", *settings, *arguments], check=True, capture_output=True, text=True).stdout.strip()

    def recorded():
        return json.loads((make_run(metrics=()).dir / "environment.json").read_text())["git"]

    git("init", "-b", "trunk"), git("add", "."), git("commit", "-m", "Start")
    assert recorded() == {"commit": git("rev-parse", "HEAD"), "branch": "trunk", "dirty": False}
    write({"scripts/train.py": "print(2)"})
    assert recorded()["dirty"]


def test_a_file_whose_secret_cannot_be_removed_is_left_out_and_named(caplog):
    write({"service.toml": "[credentials]\nmine = 'q7z'"})
    assert "service.toml" not in archived(make_run().dir / "code.tar.gz")
    assert "leaves out service.toml" in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        'os.environ["WANDB_API_KEY"] = "{}"',
        'api_key: str | None = "{}"',
        'os.environ.setdefault("COMET_API_KEY", "{}")',
        'parser.add_argument("--api_key", type=str, default="{}")',
        'wandb.login(key="{}")',
        'os.system("wandb login --relogin {}")',
        'url = "https://hooks.slack.com/services/T0/B0/{}"',
        'load_config(argv=["model.api_key={}"])',
    ],
)
def test_a_key_in_code_is_removed_however_it_is_assigned(line):
    key = "a1b2c3d4" * 5
    assert key not in scrub_file("train.py", line.format(key), (), is_config=False)
    harmless = 'tokens = get("token", default_2024)\nos.environ["CUDA_VISIBLE_DEVICES"] = "gpu0gpu1gpu2"\n'
    assert scrub_file("train.py", harmless, (), is_config=False) == harmless
