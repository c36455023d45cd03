import errno
import itertools
import math
import os
import resource
import shutil
import signal
import stat
import threading
from pathlib import Path

import pytest
import torch

from accel_trainer import Checkpoints
from accel_trainer.checkpoint.store import list_checkpoints, verify
from accel_trainer.checkpoint.supervised import SupervisedCheckpoints
from accel_trainer.errors import CheckpointError
from tests.checkpoint.parts import Holder, assert_same, contents, save_one, save_steps, stamp_of, stamped, train
from tests.support.processes import Job, run_processes


def writer_finishes():
    for thread in threading.enumerate():
        if thread.name == "checkpoint-writer":
            thread.join()


@pytest.fixture
def slow_disk(monkeypatch):
    """The writer stops as it makes its draft, until the event is set."""
    release, mkdir = threading.Event(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda *args: release.wait(60) and mkdir(*args))
    yield release
    release.set()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_goes_on_while_the_copy_is_written(device, slow_disk):
    model = stamped(1)["model"].to(device)
    objects = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "seen": Holder([1])}
    checkpoints = SupervisedCheckpoints("c")
    path = checkpoints.save(1, objects)
    train(model, objects["optimizer"])
    objects["seen"].state.append(2)
    assert not checkpoints.has_outcome and not path.exists()
    slow_disk.set()
    writer_finishes()
    assert checkpoints.has_outcome and path.exists()
    checkpoints.load(objects)
    assert (stamp_of(objects), objects["seen"].state, len(objects["optimizer"].state)) == (1, [1], 0)
    assert not checkpoints.has_outcome


def test_a_synchronous_save_is_on_disk_at_once_with_the_same_bytes():
    path = Checkpoints("now", background=False, random_state=False).save(1, stamped(1))
    assert contents(path) == contents(save_one(stamped(1), random_state=False))


def test_the_copy_follows_state_that_changes_shape_or_mode():
    checkpoints, loaded = Checkpoints("c"), Holder()
    with torch.inference_mode():
        checkpoints.save(0, {"x": Holder(torch.zeros(2))})
    for step, value in enumerate([torch.ones(2), torch.ones(3), torch.ones(3, dtype=torch.int64)], 1):
        checkpoints.save(step, {"x": Holder(value)})
        checkpoints.load({"x": loaded})
        assert_same(loaded.state, value)


def test_the_listener_hears_before_rotation():
    checkpoints, heard = SupervisedCheckpoints(save_steps({1: None}).folder, keep_last=1), []
    checkpoints.on_written = lambda path: heard.append((verify(path), checkpoints.steps))
    checkpoints.save(2, stamped(2))
    checkpoints.wait()
    assert heard == [([], [1, 2])] and checkpoints.steps == [2]


def _die_at_disk_operation(number, folder):
    """Save step 2 again with other weights, then step 3, and be killed before the given change to the disk."""
    counter = itertools.count()

    def fatal(operation):
        def wrapper(*args, **kwargs):
            if next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return operation(*args, **kwargs)

        return wrapper

    for name in ("fsync", "rename", "unlink", "rmdir"):
        setattr(os, name, fatal(getattr(os, name)))
    checkpoints = Checkpoints(folder, keep_last=1, random_state=False)
    for step, stamp in ((2, 20), (3, 3)):
        checkpoints.save(step, {"model": stamped(stamp)["model"]})
    checkpoints.wait()


def test_a_kill_between_any_two_disk_operations_leaves_a_whole_checkpoint():
    save_steps({2: None}, "start")
    seen = []
    for number in itertools.count():
        folder = Path(shutil.copytree("start", f"killed-{number}"))
        (code,) = Job(_die_at_disk_operation, number, folder, count=1).wait()
        assert code in (0, -signal.SIGKILL)
        assert not any(map(verify, list_checkpoints(folder)))
        checkpoints, objects = Checkpoints(folder, keep_last=1), {"model": stamped(0)["model"]}
        seen.append((checkpoints.load(objects), stamp_of(objects)))
        checkpoints.save(4, objects)
        checkpoints.wait()
        assert os.listdir(folder) == ["checkpoint-4"]
        if code == 0:
            break
    assert [outcome for outcome, _ in itertools.groupby(seen)] == [(2, 2), (2, 20), (3, 3)]


def _save_beyond_the_file_size_limit(background):
    checkpoints = save_steps({1: None}, keep_last=1, background=background)
    before, objects = contents(checkpoints.folder), {"big": Holder(torch.zeros(100_000))}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    with pytest.raises(CheckpointError, match=r"checkpoint-2 was not saved.*File too large.*free space"):
        checkpoints.save(2, objects)
        checkpoints.save(3, objects)
    assert contents(checkpoints.folder) == before
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    checkpoints.save(3, objects)
    return checkpoints.path_of().name


@pytest.mark.parametrize("background", [True, False])
def test_a_write_cut_short_is_an_error_and_harms_nothing(background):
    assert run_processes(_save_beyond_the_file_size_limit, background, count=1) == ["checkpoint-3"]


@pytest.mark.parametrize(("operation", "code"), [("fsync", errno.ENOSPC), ("mkdir", errno.EACCES)])
def test_a_full_disk_or_an_unwritable_folder_reaches_the_training_thread(operation, code, monkeypatch):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    checkpoints = save_steps({1: None}, keep_last=1)
    before = contents(checkpoints.folder)
    monkeypatch.setattr(os, operation, refuse)
    checkpoints.save(2, stamped(2))
    with pytest.raises(CheckpointError, match=os.strerror(code)):
        checkpoints.wait()
    assert contents(checkpoints.folder) == before


def test_closing_finishes_the_save_and_logs_an_error_that_nobody_saw(caplog):
    checkpoints = SupervisedCheckpoints("c")
    path = checkpoints.save(1, stamped(1))
    checkpoints.close()
    assert verify(path) == []
    checkpoints.save(2, stamped(math.inf))
    checkpoints.close()
    assert "checkpoint-2 was not saved" in caplog.text
    assert checkpoints.path_of() == path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_weights_that_are_not_finite_are_never_saved(value, dtype):
    checkpoints, model = save_steps({1: None}, keep_last=1), torch.nn.Linear(40, 40, dtype=dtype)
    model.weight.data[17, 23] = value
    checkpoints.save(2, {"model": model})
    with pytest.raises(CheckpointError, match="NaN or infinite weights in weight"):
        checkpoints.wait()
    assert os.listdir(checkpoints.folder) == ["checkpoint-1"]


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_follow_the_umask(umask):
    previous = os.umask(umask)
    try:
        path = save_one(stamped(1))
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o777 & ~umask
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()} == {0o666 & ~umask}
