"""FSDP2 and DDP on real gloo processes."""

import os
import resource
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from accel_trainer import Checkpoints, distributed
from accel_trainer.checkpoint.export import export_checkpoint
from accel_trainer.checkpoint.manifest import read_manifest, render_manifest
from accel_trainer.checkpoint.partial import load_into
from accel_trainer.errors import CheckpointError
from tests.checkpoint.parts import Holder, assert_same, flip_byte, train
from tests.support.processes import join_group, run_processes


def build(layout, seed, frozen=False):
    """Tied weights, rows that do not divide evenly, fewer rows than processes, and a buffer."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1))
    model[2].weight = model[1].weight
    model.register_buffer("count", torch.tensor(seed))
    model[0].requires_grad_(not frozen)
    count = distributed.world_size()
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (count,)))
    elif layout == "columns":
        fully_shard(model, mesh=init_device_mesh("cpu", (count,)), shard_placement_fn=_by_column_if_even)
    elif layout == "hybrid":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, count // 2), mesh_dim_names=("replicate", "shard")))
    bare = model.module if layout == "ddp" else model
    average = Holder({key: value * 0.5 for key, value in bare.state_dict().items() if value.is_floating_point()})
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1), "ema": average}


def _by_column_if_even(parameter):
    return Shard(parameter.ndim - 1) if parameter.shape[-1] % distributed.world_size() == 0 else None


def whole(objects):
    state = {key.removeprefix("module."): value for key, value in objects["model"].state_dict().items()}
    state |= {f"ema {key}": value for key, value in objects["ema"].state.items()}
    for index, moments in sorted(objects["optimizer"].state_dict()["state"].items()):
        state |= {f"{index} {key}": value for key, value in moments.items()}
    return {key: (value.full_tensor() if isinstance(value, DTensor) else value).clone() for key, value in state.items()}


def continue_run(layout):
    """Load the last leg's checkpoint, train and save. Returns the state after loading, and at the end."""
    if layout != "plain":
        join_group()
    checkpoints = Checkpoints("c", keep_last=-1)
    objects = build(layout, seed=len(checkpoints.steps))
    step = checkpoints.load(objects) if checkpoints.steps else 0
    loaded = whole(objects)
    train(objects["model"], objects["optimizer"], steps=2)
    with torch.no_grad():
        objects["model"](torch.ones(1, 3))  # as after an evaluation, which leaves FSDP2's root unsharded
    checkpoints.save(step + 1, objects)
    checkpoints.wait()
    return loaded, whole(objects)


def test_a_checkpoint_moves_between_layouts_and_process_counts():
    legs = [("plain", 1), ("fsdp", 2), ("columns", 3), ("ddp", 2), ("hybrid", 4), ("plain", 1)]
    ends = []
    for layout, count in legs:
        results = run_processes(continue_run, layout, count=count) if count > 1 else [continue_run(layout)]
        for loaded, _ in results if ends else []:
            assert_same(loaded, ends[-1])
        ends.append(results[0][1])

    sharded = Path("c/checkpoint-2")
    shards = [load_file(file) for file in sorted(sharded.glob("optimizer*"))]
    assert [len(shard["0.weight.exp_avg"]) for shard in shards] == [3, 2]
    assert len(list(Path("c/checkpoint-5").glob("model*"))) == 2  # replicas write nothing
    exported = load_file(export_checkpoint(sharded, "export") / "model.safetensors")
    assert_same(exported["2.weight"], ends[1]["ema 2.weight"])
    model = build("plain", seed=9)["model"]
    load_into(model, sharded)
    assert_same(dict(model.state_dict()), {key: ends[1][key] for key in model.state_dict()})

    with pytest.raises(CheckpointError, match="do not make up the tensor"):
        load_into(model, sharded / "model.shard-00001.safetensors")
    files = read_manifest(sharded)
    del files["model.shard-00000.safetensors"]
    (sharded / "manifest.json").write_bytes(render_manifest(files))
    with pytest.raises(CheckpointError, match="do not make up the tensor"):
        load_into(model, sharded)


def _train_while_the_writer_is_held_up():
    """Only the weights are copied. The other shards are in the draft when `save` returns, and nothing is flushed."""
    objects = build("fsdp", seed=0)
    train(objects["model"], objects["optimizer"])
    expected, checkpoints = whole(objects), Checkpoints("held", random_state=False)
    release, fsync = threading.Event(), os.fsync
    os.fsync = lambda descriptor: release.wait(60) and fsync(descriptor)
    path = checkpoints.save(1, objects)
    written = {file.name.split(".")[0] for file in Path("held").glob(f".*/*-{distributed.rank():05d}.safetensors")}
    train(objects["model"], objects["optimizer"])
    for average in objects["ema"].state.values():
        average.zero_()
    assert written == {"optimizer", "ema"} and not path.exists()
    assert {owner for owner, _ in checkpoints._buffers._buffers} == {"model"}
    distributed.barrier()
    release.set()
    checkpoints.load(objects)
    os.fsync = fsync
    assert_same(whole(objects), expected)


def _resume_on_the_same_processes(background):
    join_group()
    checkpoints, objects = Checkpoints("c", background=background), build("fsdp", seed=0)
    if background:
        _train_while_the_writer_is_held_up()
    torch.manual_seed(distributed.rank())
    for step in (1, 2):
        train(objects["model"], objects["optimizer"])
        checkpoints.save(step, objects, metric=step + 10 * distributed.rank())
    checkpoints.wait()
    expected, draw = whole(objects), torch.rand(1)
    assert checkpoints.steps == [1, 2]
    assert checkpoints.best_metric == 1

    fresh = build("fsdp", seed=1)
    assert checkpoints.load(fresh) == 2
    assert_same(torch.rand(1), draw)
    distributed.on_main(lambda: flip_byte(Path("c/checkpoint-2/optimizer.shard-00001.safetensors")))
    assert checkpoints.load(fresh) == 1
    train(fresh["model"], fresh["optimizer"])
    assert_same(whole(fresh), expected)
    weights_only = build("fsdp", seed=2)
    load_into(weights_only["model"], "c")
    assert whole(weights_only)["count"] == 0
    return draw.item()


@pytest.mark.parametrize("background", [True, False])
def test_a_sharded_run_resumes_to_the_bit_and_falls_back_together(background):
    assert len(set(run_processes(_resume_on_the_same_processes, background))) == 2


def _fail_on_one_process(layout, culprit):
    join_group()
    checkpoints, objects = Checkpoints("c", keep_last=1), build(layout, seed=0)
    checkpoints.save(1, objects)
    checkpoints.wait()
    mine, fsync, messages = distributed.rank() == culprit, os.fsync, []

    def attempt():
        with pytest.raises(CheckpointError) as caught:
            checkpoints.save(2, objects)
            checkpoints.wait()
        messages.append(str(caught.value))

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    os.fsync = full_disk if mine else fsync
    attempt()
    os.fsync = fsync
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    objects["large"] = Holder(torch.zeros(2, 50_000))
    if layout == "fsdp":  # written before `save` returns
        objects["large"].state = DTensor.from_local(torch.zeros(1, 50_000), init_device_mesh("cpu", (2,)), [Shard(0)])
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]) if mine else limits)
    attempt()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if mine:
        weight = next(objects["model"].parameters()).detach()
        (weight.to_local() if layout == "fsdp" else weight).fill_(torch.nan)
    attempt()
    objects["callback"] = Holder(object() if mine else None)
    attempt()
    return messages, checkpoints.steps, checkpoints.path_of().name


@pytest.mark.parametrize(("layout", "culprit"), [("fsdp", 0), ("fsdp", 1), ("ddp", 0)])
def test_one_process_failing_to_write_is_an_error_on_all(layout, culprit):
    for messages, steps, latest in run_processes(_fail_on_one_process, layout, culprit):
        causes = ["No space left", "File too large", "NaN or infinite", "cannot be stored"]
        for message, cause in zip(messages, causes, strict=True):
            assert cause in message
        assert (steps, latest) == ([1], "checkpoint-1")


def _save_without_the_base():
    join_group()
    checkpoints = Checkpoints("c", save_frozen=False)
    checkpoints.save(1, build("fsdp", seed=0, frozen=True))
    return checkpoints.load(build("fsdp", seed=0, frozen=True))


def test_a_sharded_base_is_recognised_in_one_process():
    assert run_processes(_save_without_the_base) == [1, 1]
    assert "0.weight" not in load_file("c/checkpoint-1/model.shard-00000.safetensors")
    assert Checkpoints("c").load(build("plain", seed=0, frozen=True)) == 1
    with pytest.raises(CheckpointError, match="without its frozen weights"):
        Checkpoints("c").load(build("plain", seed=1, frozen=True))


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def _count_reads():
    join_group()
    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(nn.Linear(1024, 1024), mesh=mesh)
    checkpoints = Checkpoints("c", random_state=False)
    checkpoints.save(1, {"model": model})
    path = checkpoints.path_of()
    distributed.on_main(lambda: export_checkpoint(path, "export"))
    shares = []
    for load in [lambda: load_into(model, "export"), lambda: checkpoints.load({"model": model})] * 2:
        before = _bytes_read()
        load()
        shares.append((_bytes_read() - before) / (4 << 20))
    return shares[2:]  # the first round also reads the modules that it imports


@pytest.mark.skipif(not os.access("/proc/self/io", os.R_OK), reason="counts the bytes that a process reads")
def test_each_process_reads_and_verifies_only_its_share():
    for from_export, from_checkpoint in run_processes(_count_reads):
        assert from_export == pytest.approx(0.5, abs=0.05)
        assert from_checkpoint == pytest.approx(1.0, abs=0.05)  # its half twice: for the checksum, and to load it
