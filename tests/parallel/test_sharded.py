"""What is special under FSDP2 and DDP: launcher options, buffers, generation, optimizers, checkpointed layers."""

import copy
import os
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_trainer import EMA, Callback, Trainer, distributed, set_seed
from accel_trainer.errors import ConfigError
from accel_trainer.parallel.activations import checkpoint_activations
from accel_trainer.parallel.layers import find_layers
from tests.parallel.toys import Block, Decoder, decoder, on_meta, trainer_of
from tests.support.fsdp import turn_off_fsdp2, turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.toys import (
    SGD,
    At,
    Regressor,
    mlp,
    points,
    relative_error,
    settings,
    trained,
    use_cpu_scaler,
    weights,
)

ADAFACTOR = {"optimizer": {"target": "torch.optim.Adafactor", "params": {"lr": 0.05}}}
ADAM = {"optimizer": {"target": "torch.optim.AdamW", "params": {"lr": 0.01}}}


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    """The results of one launch for all the tests, and its folder."""
    folder = tmp_path_factory.mktemp("two")
    return {"folder": folder, **run_processes(every_scenario, folder, timeout=600)[0]}


def every_scenario(folder):
    os.chdir(folder)
    scenarios = [reentrant_then_adafactor, with_each_launcher_option, generated_in_every_way, with_buffers]
    scenarios.extend([with_auxiliary_losses, with_muon])
    return {scenario.__name__: scenario() for scenario in scenarios}


def units_of(model):
    return [name for name, module in model.named_modules() if hasattr(module, "reshard")]


def with_temperature(model):
    """A scalar parameter, which FSDP2 cannot shard."""
    model.temperature = nn.Parameter(torch.tensor(2.0))
    model.head.register_forward_hook(lambda module, inputs, logits: logits / model.temperature)
    return model


def with_each_launcher_option():
    results = []
    for options, units in [
        ({"reshard_after_forward": False}, ["", "blocks.0", "blocks.1"]),
        ({"transformer_cls_names_to_wrap": ["LayerNorm", "Embedding"]}, ["", "blocks.0.norm", "blocks.1.norm"]),
        (
            {"auto_wrap_policy": "size_based_wrap", "min_num_params": 52},
            ["", "blocks.0", "blocks.0.up", "blocks.1", "blocks.1.up"],
        ),
        ({"auto_wrap_policy": "no_wrap"}, [""]),
        ({"activation_checkpointing": True, "activation_checkpointing_offload": True}, ["", "blocks.0", "blocks.1"]),
        ({"ignored_modules": r".*\.norm"}, ["", "blocks.0", "blocks.1"]),
        ({"cpu_ram_efficient_loading": True}, ["", "blocks.0", "blocks.1"]),
    ]:
        turn_on_fsdp2(**options)
        set_seed(distributed.rank())  # the first process's weights count
        model = on_meta() if "cpu_ram_efficient_loading" in options and distributed.rank() else Decoder()
        results.append(trained(trainer_of(with_temperature(model), ADAM)))
        assert units_of(model) == units, options
        assert hasattr(model.blocks[0].norm.weight, "to_local") != ("ignored_modules" in options)
    turn_on_fsdp2()
    with pytest.raises(ConfigError, match="FSDP2 leaves temperature whole"):
        use_cpu_scaler(trainer_of(with_temperature(decoder()))).fit()
    turn_on_fsdp2(transformer_cls_names_to_wrap=["Blok"])
    with pytest.raises(ConfigError, match="names Blok, but the model has no module of that class"):
        trainer_of(decoder()).fit()
    return results


def test_every_launcher_option_gives_the_weights_of_one_process(two_processes):
    expected = trained(trainer_of(with_temperature(decoder()), ADAM))
    assert max(relative_error(result, expected) for result in two_processes["with_each_launcher_option"]) < 1e-5


class KeepsALoss(Block):
    def forward(self, hidden):
        output = super().forward(hidden)
        self.loss = output.square().mean()
        return output


class WithAuxiliaryLosses(Trainer):
    def compute_loss(self, batch):
        return self.model(batch).mean() + sum(block.loss for block in self.unwrapped_model.blocks)


def trained_with_auxiliary_losses(checkpointing):
    model, rows = decoder(), list(torch.arange(48).view(16, 3) % 11)
    model.blocks = nn.ModuleList(KeepsALoss(0.0) for _ in range(2))
    config = settings(SGD, data={"batch_size": 8}, train={"activation_checkpointing": checkpointing})
    return trained(WithAuxiliaryLosses(model, rows, config=config))


def with_auxiliary_losses():
    turn_on_fsdp2()
    return trained_with_auxiliary_losses(True)


def test_a_sharded_and_checkpointed_layer_can_keep_an_auxiliary_loss(two_processes):
    assert relative_error(two_processes["with_auxiliary_losses"], trained_with_auxiliary_losses(False)) < 1e-5


class WithMuon(Trainer):
    def configure_optimizers(self):
        parameters = list(self.model.parameters())
        matrices, others = ([p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False))
        return [torch.optim.Muon(matrices, lr=0.02), torch.optim.SGD(others, lr=0.1)]


def trained_with_muon():
    return trained(trainer_of(decoder(), trainer_class=WithMuon))


def with_muon():
    turn_on_fsdp2()
    return trained_with_muon()


def test_muon_under_fsdp2_matches_one_process(two_processes):
    start = weights(decoder())
    assert relative_error(two_processes["with_muon"] - start, trained_with_muon() - start) < 1e-2  # it works in bf16


class Centering(nn.Module):
    """The forward pass updates a buffer, and reads it."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.1)
        return self.inner(x - self.mean)


def centered(folder, *stops, every=None):
    config = settings(SGD, dir=folder, data={"batch_size": 8}, eval={"every_steps": every})
    trainer = Regressor(Centering(), points(40), points(4), config=config, callbacks=[EMA(0.5), At(*stops)])
    return trained(trainer), trainer.evaluate()["loss"]


def with_buffers():
    results = []
    for name, choose in [("fsdp", turn_on_fsdp2), ("ddp", turn_off_fsdp2)]:
        choose()
        centered(f"{name}-broken", 3)
        (whole, loss), *others = centered(name), centered(f"{name}-broken"), centered(f"{name}-often", every=2)
        assert all(torch.equal(other, whole) and other_loss == loss for other, other_loss in others), name
        results.append(whole)
    return results


def test_buffers_that_training_updates_resume_exactly_and_do_not_depend_on_evaluations(two_processes):
    assert relative_error(*two_processes["with_buffers"]) < 1e-6


def continue_text(model, row):
    """The number of forward passes depends on the sample."""
    for _ in range(int(row[0]) % 4):
        row = torch.cat([row, model(row[None])[0, -1:].argmax(-1)])
    return row


class Generating(Trainer):
    def eval_step(self, batch):
        rows = [continue_text(self.model, row[row > 0]) for row in batch["input_ids"]]
        distributed.barrier()
        return {"loss": sum(row.sum() for row in rows) / len(rows), "weight": len(rows)}


class SampleOnMain(Callback):
    def on_evaluate(self, trainer, metrics):
        if distributed.is_main():
            with torch.no_grad():
                self.text = continue_text(trainer.model, torch.tensor([3])).tolist()


def generated():
    sample = SampleOnMain()
    trainer = trainer_of(decoder(), trainer_class=Generating, callbacks=[sample], eval={"every_steps": 2})
    return trained(trainer), trainer.evaluate()["loss"], getattr(sample, "text", None)


def generated_in_every_way():
    results = []
    for options in [
        {},
        {"reshard_after_forward": False},
        {"auto_wrap_policy": "size_based_wrap", "min_num_params": 52},
    ]:
        turn_on_fsdp2(**options)
        results.append(generated())
    return results


def test_processes_may_generate_texts_of_different_lengths(two_processes):
    expected, loss, text = generated()
    for result, own_loss, own_text in two_processes["generated_in_every_way"]:
        assert relative_error(result, expected) < 1e-6 and own_loss == pytest.approx(loss) and own_text == text


class Reentrant(Decoder):
    def __init__(self):
        set_seed(0)
        super().__init__()
        self.unused = nn.Linear(2, 2)

    def forward(self, input_ids, labels):
        logits = checkpoint(self.head, self.blocks[0](self.embed(input_ids)), use_reentrant=True)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def reentrant():
    options = {"train": {"find_unused_parameters": True}, "data": {"micro_batch_size": 2}}
    return trained(trainer_of(Reentrant(), ADAM, **options))


def adafactor(folder, *stops):
    return trained(trainer_of(decoder(), ADAFACTOR, dir=folder, callbacks=[At(*stops)]))


def reentrant_then_adafactor():
    result = reentrant()
    turn_on_fsdp2()
    adafactor("broken", 2), adafactor("moved", 2)
    whole = adafactor("whole")
    assert torch.equal(adafactor("broken"), whole)
    return result, whole


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_under_ddp_and_adafactor_under_fsdp2_match_one_process(two_processes):
    result, factored = two_processes["reentrant_then_adafactor"]
    assert relative_error(result, reentrant()) < 1e-5
    expected = adafactor("plain")
    assert (
        relative_error(factored, expected) < 1e-5
        and relative_error(adafactor(two_processes["folder"] / "moved"), expected) < 1e-5
    )


class Jitter(nn.Module):
    def forward(self, x):
        return x * (1 + random.random())


def stack():
    """No layers are declared, and each has state that running it twice could change."""
    set_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), Jitter(), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Sequential(*blocks), nn.Linear(4, 1))


def test_activation_checkpointing_keeps_less_and_changes_no_value_or_name():
    models, saved = [stack(), stack()], []
    for model, is_on in zip(models, [False, True], strict=True):
        config = settings(data={"batch_size": 8}, train={"activation_checkpointing": is_on})
        Regressor(model, points(24), config=config).fit()
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.numel()) or t, lambda t: t):
            copy.deepcopy(model).train()(torch.randn(64, 4))
        saved.append(sum(kept))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert saved[1] < saved[0] / 2 and torch.equal(*map(weights, models))


def test_checkpointed_layers_compile():
    gradients = []
    for is_on in (False, True):
        model = decoder(0.3)
        if is_on:
            checkpoint_activations(model, find_layers(model))
        row = torch.arange(8)[None]
        torch.compile(model, backend="aot_eager", fullgraph=True)(row, row)["loss"].backward()
        gradients.append(model.embed.weight.grad)
    torch.testing.assert_close(*gradients)


def test_activation_checkpointing_without_layers_is_reported():
    trainer = Regressor(mlp(), points(4), config=settings(train={"activation_checkpointing": True}))
    trainer.fit()
    assert "found no layers in Sequential" in (trainer.run_dir / "train.log").read_text()


def train_batch_norm_in_bf16():
    turn_on_fsdp2("bf16")
    model = stack()
    Regressor(model, points(24), config=settings(SGD, precision="bf16", data={"batch_size": 8})).fit()
    return model[0][0][1].weight.tolist()


def test_batch_norm_trains_under_fsdp2_with_mixed_precision():
    first, second = run_processes(train_batch_norm_in_bf16)
    assert first == second != [1.0] * 4
