import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from accel_trainer import Checkpoints
from accel_trainer.checkpoint.export import export_checkpoint
from accel_trainer.checkpoint.partial import LoadReport, load_into
from accel_trainer.errors import CheckpointError
from tests.checkpoint.parts import assert_same, network, save_one, save_steps, stamp_of, train

BODY, HEAD = ["0.weight", "0.bias"], ["2.weight", "2.bias"]


@pytest.mark.parametrize(
    ("source", "choice", "step"),
    [
        ("run", "best", 2),
        ("run", "latest", 3),
        ("run/checkpoints", 1, 1),
        ("run", "1", 1),
        ("run/checkpoints/checkpoint-1", "best", 1),
        ("run/checkpoints/checkpoint-1/model.safetensors", "best", 1),
        ("export", "best", 3),
    ],
)
def test_every_kind_of_source(source, choice, step):
    export_checkpoint(save_steps({1: 0.5, 2: 0.1, 3: 0.9}).path_of(), "export")
    model = network(seed=1)
    assert sorted(load_into(model, source, choice).loaded) == sorted(BODY + HEAD)
    assert stamp_of({"model": model}) == step


def test_a_new_head_is_refused_skipped_or_excluded(caplog):
    source, model = network(), network(seed=1, outputs=7).append(nn.LayerNorm(7, bias=False))
    source.register_buffer("old", torch.ones(1))
    path, before = save_one({"model": source}), copy.deepcopy(model.state_dict())
    with pytest.raises(
        CheckpointError, match=r"1 missing \(3.weight\).*unexpected \(old\).*2 mismatched.*strict=False"
    ):
        load_into(model, path)
    assert_same(model.state_dict(), before)

    assert load_into(model, path, strict=False) == LoadReport(BODY, ["3.weight"], ["old"], [], HEAD)
    assert "2 mismatched (2.weight, 2.bias)" in caplog.text
    assert_same(model[0].weight, source[0].weight)
    assert_same(model[2].weight, before["2.weight"])
    report = load_into(model, path, exclude=["2", "3.*", "ol?", "typo"])
    assert report == LoadReport(BODY, excluded=[*HEAD, "3.weight", "old"])
    assert "'typo' matches no tensor" in caplog.text


@pytest.mark.parametrize(
    "rename", [{"encoder": "body"}, {"encoder.": "body."}, {"encoder.*": "body.*"}, {"encoder.*.*": "body.*.*"}]
)
def test_renaming(rename):
    source = nn.ModuleDict({"encoder": network(), "encoder2": network(seed=1)})
    model = nn.ModuleDict({"body": network(seed=2), "encoder2": network(seed=3)})
    load_into(model, save_one({"model": source}), rename=rename)
    assert_same(list(model.parameters()), list(source.parameters()))


def test_a_prefix_is_added_or_dropped():
    source, nested, bare = network(), nn.ModuleDict({"body": network(seed=1)}), network(seed=2)
    load_into(nested, save_one({"net": source}), rename={"*": "body.*"})
    load_into(bare, save_one({"model": nested}), rename={"body.": ""})
    assert_same(bare.state_dict(), source.state_dict())


def test_a_load_that_cannot_be_meant_is_an_error():
    path = save_one({"model": network()})
    Path("text.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    Path("old").mkdir()
    Path("old/pytorch_model.bin").touch()
    for source, settings, message in [
        (path, {"rename": {"0": "2"}}, "gives both"),
        (path, {"rename": {"*": "x.*"}, "strict": False}, "0 loaded"),
        (path, {"checkpoint": 5}, "not the checkpoint of step 5"),
        ("nowhere", {}, "there is no nowhere"),
        ("text.safetensors", {}, "not a readable safetensors file"),
        ("old", {}, "only pickled weights"),
        (save_one({"a": network(), "b": network()}, "two"), {}, 'no module named "model"'),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load_into(network(), source, **settings)


def test_an_index_is_followed_inside_its_folder_only():
    source, model, index = network(), network(seed=1), Path("export/model.safetensors.index.json")
    index.parent.mkdir()
    for key, tensor in source.state_dict().items():
        save_file({key: tensor}, f"export/{key}.safetensors")
    index.write_text(json.dumps({"weight_map": {key: f"{key}.safetensors" for key in BODY + HEAD}}))
    load_into(model, "export")
    assert_same(model.state_dict(), source.state_dict())

    save_file(source.state_dict(), "outside.safetensors")
    for name in ("../outside.safetensors", str(Path("outside.safetensors").absolute())):
        index.write_text(json.dumps({"weight_map": dict.fromkeys(BODY + HEAD, name)}))
        with pytest.raises(CheckpointError, match="not a file inside its folder"):
            load_into(model, "export")


def on_frozen_base():
    model = network()
    model[0].requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


@pytest.mark.parametrize(
    "change", [lambda w: w[4, 2].copy_(w[4, 2].nextafter(w[0, 0])), lambda w: w.copy_(w.flip(0)), torch.Tensor.neg_]
)
def test_a_frozen_base_is_left_out_and_must_be_the_same(change):
    objects, fresh, other = on_frozen_base(), on_frozen_base(), on_frozen_base()
    train(**objects)
    path = save_one(objects, save_frozen=False)
    assert sorted(load_file(path / "model.safetensors")) == sorted(HEAD)
    Checkpoints(path.parent).load(fresh)
    assert_same(fresh["model"].state_dict(), objects["model"].state_dict())
    assert load_into(network(), path) == LoadReport(HEAD)

    change(other["model"][0].weight.data)
    with pytest.raises(CheckpointError, match=r"not the same: 0\.weight\. "):
        Checkpoints(path.parent).load(other)
    with pytest.raises(CheckpointError, match="without its frozen weights"):
        load_into(other["model"], path)


def test_frozen_weights_that_have_changed_are_saved_also_after_a_resume():
    objects = on_frozen_base()
    checkpoints = Checkpoints("c", save_frozen=False)
    checkpoints.check(objects)
    objects["model"][0].bias.data += 1  # as a teacher is updated
    train(**objects)
    objects["model"][2].requires_grad_(False)  # as a GAN's critic is, half of the time
    checkpoints.save(1, objects)
    checkpoints.wait()
    checkpoints, objects = Checkpoints("c", save_frozen=False), on_frozen_base()
    checkpoints.save(checkpoints.load(objects) + 1, objects)
    for step in (1, 2):
        assert sorted(load_file(checkpoints.path_of(step) / "model.safetensors")) == ["0.bias", *sorted(HEAD)]


def test_a_step_cannot_be_chosen_from_one_set_of_weights():
    folder = export_checkpoint(save_steps({1: None}).path_of(), "one")
    with pytest.raises(CheckpointError, match="no checkpoint 5"):
        load_into(network(), folder, 5)


def test_a_dict_of_models_loads_as_the_trainer_stores_it():
    saved, models = nn.ModuleDict({"a": network(1), "b": network(2)}), {"a": network(), "b": network()}
    load_into(models, save_one({"model": saved}))
    assert_same(models["b"].state_dict(), saved["b"].state_dict())
