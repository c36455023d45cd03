import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from accel_trainer import Checkpoints
from accel_trainer.checkpoint.export import export_checkpoint
from accel_trainer.checkpoint.manifest import read_manifest, render_manifest
from accel_trainer.checkpoint.partial import load_into
from accel_trainer.checkpoint.store import select, verify
from accel_trainer.errors import CheckpointError
from tests.checkpoint.parts import contents, flip_byte, network, rewrite, save_steps, stamp_of, stamped

FILES = ["manifest.json", "model.safetensors", "optimizer.safetensors", "random_state.safetensors", "state.json"]
DAMAGE = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "missing": Path.unlink,
    "flipped": lambda file: flip_byte(file, -5),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_damage_is_reported_set_aside_and_passed_over(name, damage, caplog):
    folder = save_steps({1: None, 2: None}).folder
    assert sorted(contents(folder / "checkpoint-2")) == FILES
    DAMAGE[damage](folder / "checkpoint-2" / name)
    checkpoints, objects = Checkpoints(folder), stamped(0)
    assert checkpoints.load(objects) == stamp_of(objects) == 1
    assert "checkpoint-2 is damaged" in caplog.text and name in caplog.text
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint-1", "checkpoint-2.damaged"]
    checkpoints.save(2, stamped(2))
    assert checkpoints.load(objects) == stamp_of(objects) == 2


def test_no_flipped_bit_of_the_manifest_goes_unnoticed():
    path = save_steps({1: None}).path_of()
    original = (path / "manifest.json").read_bytes()
    for position in range(len(original)):
        changed = bytearray(original)
        changed[position] ^= 1
        (path / "manifest.json").write_bytes(changed)
        assert verify(path), position


@pytest.mark.parametrize("purged", [False, True])
def test_when_all_are_damaged_every_launch_fails(purged):
    folder = save_steps({1: None, 2: None}).folder
    for file in folder.glob("*/*" if purged else "*/model.safetensors"):
        file.unlink()
    for _ in range(2):
        checkpoints = Checkpoints(folder)
        assert checkpoints.steps == [1, 2]
        with pytest.raises(CheckpointError, match=r"(?s)every checkpoint .* damaged.*checkpoint-2.*checkpoint-1"):
            checkpoints.load(stamped(0))


def test_a_checkpoint_asked_for_by_name_has_no_stand_in():
    checkpoints = save_steps({1: 0.5, 2: 0.1})
    path = checkpoints.path_of()
    flip_byte(path / "model.safetensors")
    for attempt in (
        lambda: checkpoints.load(stamped(0), 2),
        lambda: checkpoints.load(stamped(0), "best"),
        lambda: checkpoints.load(stamped(0), path),
        lambda: load_into(network(), "run"),
        lambda: load_into(network(), path / "model.safetensors"),
        lambda: export_checkpoint(path, "export"),
    ):
        with pytest.raises(CheckpointError, match="does not match its checksum"):
            attempt()


def test_damage_in_another_run_is_passed_over_and_left_there():
    flip_byte(save_steps({1: None, 2: None}).path_of() / "model.safetensors")
    before = contents(Path("run"))
    assert Checkpoints("new").load(stamped(0), Path("run")) == 1
    assert select("run").name == "checkpoint-1"
    assert contents(Path("run")) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage():
    checkpoints = save_steps({1: None, 2: None})
    manifest = checkpoints.path_of() / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade"):
        checkpoints.load(stamped(0))
    assert checkpoints.steps == [1, 2]


@pytest.mark.parametrize(
    ("choice", "message"),
    [(7, "steps it has: 1"), ("nowhere", "no folder"), (Path("empty"), "no checkpoint in"), (1.5, "or a step")],
)
def test_what_does_not_exist_is_an_error(choice, message):
    Path("empty").mkdir()
    with pytest.raises(CheckpointError, match=message):
        save_steps({1: None}).load(stamped(0), choice)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{folder}/outside.safetensors", "..\\outside", "..", ""])
def test_a_manifest_cannot_name_a_file_outside_its_folder(name):
    path = save_steps({1: None}).path_of()
    shutil.copy(path / "model.safetensors", path.parent / "outside.safetensors")
    files = read_manifest(path)
    files[name.format(folder=path.parent)] = files["model.safetensors"]
    (path / "manifest.json").write_bytes(render_manifest(files))
    assert "not a file name inside" in verify(path)[0]
    with pytest.raises(CheckpointError, match="not a file name inside"):
        Checkpoints("new").load(stamped(0), path)


def test_a_stored_type_outside_the_format_is_refused():
    checkpoints = save_steps({1: None})
    path = checkpoints.path_of()
    rewrite(path, "state.json", (path / "state.json").read_bytes().replace(b'"$tuple"', b'"$pathlib.Path"'))
    with pytest.raises(CheckpointError, match="malformed"):
        checkpoints.load(stamped(0))


def test_verifying_needs_no_torch():
    path = save_steps({1: None}).path_of()
    code = "import sys, accel_trainer.checkpoint.store as s; print(s.verify(sys.argv[1]), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "[] False"
