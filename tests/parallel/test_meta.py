"""Models that are built on the `meta` device and filled by the Trainer."""

import copy
import json
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm, weight_norm

from accel_trainer import EMA, AccelTrainerError, set_seed
from accel_trainer.errors import ConfigError
from tests.parallel.test_launch import timeout_of
from tests.parallel.toys import Block, Decoder, decoder, on_meta, trainer_of
from tests.support.fsdp import turn_off_fsdp2, turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.standin import on_standin
from tests.support.toys import At, relative_error, trained, weights

ADAM = {"optimizer": {"target": "torch.optim.AdamW", "params": {"lr": 0.01}}}


def initial(model, **sections):
    trainer_of(model, **sections).evaluate()
    return weights(model)


def write_in_two_files(model, folder):
    state = {name: tensor for name, tensor in model.state_dict().items() if name != "head.weight"}
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(state)}
    Path(folder).mkdir()
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_a_model_on_meta_gets_its_own_initialization_from_the_runs_seed():
    model = on_meta()
    embedding = model.embed.weight
    values = initial(model)
    first, second = model.blocks
    assert model.head.weight is model.embed.weight is embedding and embedding.requires_grad
    assert first.down.weight.std() < 0.14 and first.down.bias.abs().sum() > 0 and first.gain == 1
    assert not torch.equal(first.up.weight, second.up.weight) and torch.equal(first.norm.weight, torch.ones(5))
    assert torch.equal(first.frequencies, Block(0).frequencies) and torch.equal(second.order, Block(0).order)
    set_seed(123)
    assert torch.equal(initial(on_meta()), values) and not torch.equal(initial(on_meta(), seed=7), values)
    with init_empty_weights():
        untied = Decoder()
    initial(untied)
    assert untied.head.weight is untied.embed.weight


@pytest.mark.parametrize("scales_afterwards", [False, True])
def test_the_apply_convention_is_followed_and_other_changes_in_the_constructor_are_reported(scales_afterwards):
    class Custom(Decoder):
        def __init__(self):
            super().__init__()
            self.apply(self._init_weights)
            if scales_afterwards:
                nn.init.normal_(self.blocks[1].up.weight, std=0.001)

        def _init_weights(self, module):
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    model = on_meta(Custom)
    initial(model, dir="run")
    assert not model.blocks[0].up.bias.any()
    log = Path("run/train.log").read_text()
    assert ("warning:" in log) == ("changed blocks.1.up.weight in a way" in log) == scales_afterwards


def scale_down(module):
    if isinstance(module, nn.Linear):
        module.weight.data.mul_(0.1)


class ChangesWeightsInItsConstructor(Decoder):
    def __init__(self):
        super().__init__()
        self.head.bias.data.zero_()
        self.head.bias.data = torch.ones(11)
        self.embed.weight.data[0] = 0
        nn.init.trunc_normal_(self.blocks[0].up.weight)
        self.blocks[0].up.bias = nn.Parameter(torch.zeros(9))
        self.positions = nn.Embedding.from_pretrained(torch.eye(5))
        self.apply(scale_down)
        self.start_orthogonal()
        with torch.no_grad():
            self.blocks[1].down.weight.fill_(1)  # Block.reset_parameters writes to it too, unseen on meta
        self.copied = copy.deepcopy(nn.Linear(5, 5))
        nn.init.zeros_(self.copied.bias)

    def start_orthogonal(self):
        for block in self.blocks:
            weight = block.up.weight.data
            nn.init.orthogonal_(block.down.weight)
            weight /= 2


class RepeatsItsConstructor(Decoder):
    def __init__(self, zero_bias=False):
        super().__init__()
        self.data = "not a tensor's"
        self.register_buffer("mask", torch.ones(3, 3, device="cpu").triu_())
        self.mask.data.fill_diagonal_(0)
        self.embed.weight.requires_grad_(True)
        self.register_forward_hook(self.decay)
        if zero_bias:
            nn.init.zeros_(self.head.bias)
        self.reset_parameters()

    def reset_parameters(self):
        self.apply(scale_down)
        nn.init.trunc_normal_(self.head.bias)

    def decay(self, *_):
        self.head.bias.data.mul_(1)


def test_changes_that_leave_no_trace_on_meta_are_found_in_the_constructors_source(caplog):
    initial(on_meta(RepeatsItsConstructor), dir="sound")
    log = Path("sound/train.log").read_text()
    assert "warning:" not in log and "Linear.reset_parameters on " in log
    assert "Block.reset_parameters on blocks.0 and 1 more" in log
    assert "RepeatsItsConstructor.reset_parameters on the model" in log
    initial(on_meta(ChangesWeightsInItsConstructor))
    assert re.search(
        r"changed blocks.1.down.weight, and weights with `self.+` at test_meta.py:\d+ and 9 more", caplog.text
    )


def test_a_tied_weight_starts_as_in_the_layer_that_it_came_from():
    class FromTheHead(Decoder):
        def tie_weights(self):
            self.embed.weight = self.head.weight

    from_embedding, from_head = on_meta(), on_meta(FromTheHead)
    initial(from_embedding), initial(from_head)
    assert from_head.embed.weight.abs().max() <= 5**-0.5 < 1 < from_embedding.embed.weight.abs().max()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm", [parametrizations.weight_norm, parametrizations.spectral_norm, weight_norm, spectral_norm]
)
def test_a_normalized_weight_on_meta_is_refused_with_cures_that_work(norm):
    def build(device):
        model = Decoder()
        with torch.device(device):
            model.blocks[1].up = norm(nn.Linear(5, 9))
        return model

    with pytest.raises(ConfigError, match=r"blocks\.1\.up has weight_norm, spectral_norm or"):
        initial(on_meta(lambda: build("meta")))
    model = on_meta(lambda: build("cpu"))
    expected = trainer_of(model).evaluate()
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, "all.safetensors")
    assert trainer_of(on_meta(lambda: build("meta")), run={"init_from": "all.safetensors"}).evaluate() == expected


def test_tensors_that_have_values_keep_them():
    model = decoder()
    model.blocks[0].up = on_meta(lambda: nn.Linear(5, 9))
    kept = model.blocks[0].down.weight.clone()
    initial(model)
    assert torch.equal(model.blocks[0].down.weight, kept) and model.blocks[0].up.weight.abs().sum() > 0


@pytest.mark.parametrize(
    "add",
    [
        lambda block: block.register_parameter("extra", nn.Parameter(torch.ones(3))),
        lambda block: block.register_buffer("extra", torch.ones(3), persistent=False),
        lambda block: block.register_buffer("extra", torch.ones(3, dtype=torch.bool)),
        lambda block: setattr(block, "extra", torch.arange(3)),
    ],
    ids=["parameter", "buffer", "mask", "attribute"],
)
def test_a_tensor_that_nothing_fills_is_named(add):
    with torch.device("meta"):
        model = Decoder()
        add(model.blocks[1])
    trainer = trainer_of(model)
    for _ in range(2):  # a second try must not train on the zeros that the first allocated
        with pytest.raises(ConfigError, match=r"blocks\.1\.extra is on the meta device.*Block\.reset_parameters"):
            trainer.fit()


def test_weights_that_the_files_lack_are_an_error_and_never_random():
    save_file({"embed.weight": torch.ones(11, 5)}, "part.safetensors")
    with pytest.raises(AccelTrainerError, match=r"blocks\.0\.gain"):
        trainer_of(on_meta(), run={"init_from": "part.safetensors"}).fit()


def test_weights_that_the_model_has_no_place_for_are_an_error():
    state = {name: tensor.clone() for name, tensor in decoder().state_dict().items()}
    save_file(state | {"blocks.2.gain": torch.ones(1)}, "more.safetensors")
    with pytest.raises(AccelTrainerError, match=r"no place for blocks\.2\.gain"):
        trainer_of(on_meta(), run={"init_from": "more.safetensors"}).fit()


def test_an_initializer_that_reads_another_layer_is_refused():
    class Copying(Decoder):
        def init_weights(self):
            self.blocks[1].up.weight.copy_(self.blocks[0].up.weight)

    with pytest.raises(ConfigError, match="Copying reads another layer's tensor"):
        trainer_of(on_meta(Copying)).fit()


def test_a_frozen_base_that_checkpoints_leave_out_is_initialized_again_on_a_resume():
    def run(folder, *stops):
        options = {"train": {"freeze": ["blocks.0"]}, "checkpoint": {"save_frozen": False}}
        return trained(trainer_of(on_meta(), dir=folder, callbacks=[At(*stops)], **options))

    run("broken", 2)
    assert torch.equal(run("broken"), run("whole"))


@on_standin
def test_a_model_on_meta_is_filled_on_the_device():
    model = on_meta()
    trainer_of(model, train={"activation_checkpointing": True}).fit()
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"sim"}


def relay(stop):
    return trainer_of(on_meta(), ADAM, dir="relay", train={"max_steps": 7}, callbacks=[EMA(0.5), At(stop)])


def in_every_layout():
    turn_on_fsdp2(replicas=2)  # makes its groups before the Trainer, with torch's timeout
    model = on_meta()
    initial(model, train={"timeout": "2h"})
    groups = [torch.distributed.group.WORLD, *model.embed.weight.device_mesh.get_all_groups()]
    assert {timeout_of(group) for group in groups} == {timedelta(hours=4)}
    results = []
    layouts = [turn_on_fsdp2, lambda: turn_on_fsdp2(replicas=2), turn_off_fsdp2]
    for choose in layouts:
        choose()
        results.append((initial(on_meta()), trained(trainer_of(on_meta(), run={"init_from": "files"}))))
    for stop, layout in enumerate([1, 0, 1, 2, 1], start=2):  # HSDP before and after each of the others
        layouts[layout]()
        relay(stop).fit()
    return results


def test_every_layout_starts_from_the_same_weights_and_continues_the_others_checkpoints():
    write_in_two_files(decoder(), "files")
    relay(1).fit()
    start, end = initial(on_meta()), trained(trainer_of(decoder()))
    assert torch.equal(trained(trainer_of(on_meta(), run={"init_from": "files"})), end)
    for results in run_processes(in_every_layout, count=4, timeout=300):
        for own_start, own_end in results:
            assert torch.equal(own_start, start) and relative_error(own_end, end) < 1e-6
    stored_by_hsdp = stored_elements("relay/checkpoints/checkpoint-6")
    whole = trainer_of(on_meta(), ADAM, train={"max_steps": 7}, callbacks=[EMA(0.5)])
    resumed = relay(0)
    assert relative_error(trained(resumed), trained(whole)) < 1e-5
    assert resumed.evaluate() == pytest.approx(whole.evaluate(), rel=1e-5)
    assert stored_elements(whole.run_dir / "checkpoints/checkpoint-7") == stored_by_hsdp
    assert "HSDP (2 replicas x 2 shards)" in Path("relay/train.log").read_text()


def stored_elements(checkpoint):
    files = [*Path(checkpoint).glob("model*.safetensors"), *Path(checkpoint).glob("optimizer*.safetensors")]
    return sum(tensor.numel() for file in files for tensor in load_file(file).values())
