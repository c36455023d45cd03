"""One step is the step of one big batch, however it is cut."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from accel_trainer import AccelTrainerError, Trainer, distributed, resolve_dtype
from tests.support.processes import run_processes
from tests.support.toys import (
    SGD,
    At,
    Regressor,
    Tagger,
    curve,
    mlp,
    pad,
    points,
    relative_error,
    settings,
    texts,
    trained,
    use_cpu_scaler,
    weights,
)

LENGTHS = [1, 100, 3, 57, 2, 80, 9, 31]
CUTS = [{}, {"micro_batch_size": 1}, {"micro_batch_size": 2}, {"micro_batch_size": 4}, {"micro_batch_tokens": 110}]


def plain_update(batches, clip=None):
    model = Tagger()
    start, optimizer = weights(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(**pad(batch))["loss"].backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return weights(model) - start


def samples_with_an_empty_one():
    samples = texts(LENGTHS)
    samples[1]["labels"][:] = -100
    return samples


def updates_for_every_cut():
    def update(samples, cut, clip=None, prepare=lambda trainer: trainer):
        config = settings(SGD, data={"batch_size": 8, "shuffle": False, **cut}, train={"grad_clip": clip})
        return trained(prepare(Trainer(Tagger(), samples, config=config, collate_fn=pad))) - weights(Tagger())

    return {
        "full": [update(texts(LENGTHS), cut) for cut in CUTS],
        "short last batch": [update(texts([*LENGTHS, 5, 40, 2]), cut) for cut in CUTS[:2]],
        "fewer samples than processes": [update(texts([*LENGTHS, 5]), cut) for cut in CUTS[:2]],
        "no targets in one": [update(samples_with_an_empty_one(), CUTS[1])],
        "clipped": [update(texts(LENGTHS), CUTS[2], 0.01), update(texts(LENGTHS), CUTS[2], 0.01, use_cpu_scaler)],
    }


def test_every_cut_gives_the_gradient_of_one_big_batch():
    short, single = texts([*LENGTHS, 5, 40, 2]), texts([*LENGTHS, 5])
    expected = {
        "full": plain_update([texts(LENGTHS)]),
        "short last batch": plain_update([short[:8], short[8:]]),
        "fewer samples than processes": plain_update([single[:8], single[8:]]),
        "no targets in one": plain_update([samples_with_an_empty_one()]),
    }
    for updates in [updates_for_every_cut(), *run_processes(updates_for_every_cut)]:
        for case, update in expected.items():
            assert max(relative_error(actual, update) for actual in updates[case]) < 1e-5, case
        for actual in updates["clipped"]:  # so small an update is mostly the rounding of the weights
            assert actual.norm() == pytest.approx(0.1 * 0.01, rel=1e-3)
            torch.testing.assert_close(actual, plain_update([texts(LENGTHS)], 0.01), rtol=0, atol=3e-7)


def curves():
    results = []
    for cut in CUTS[:3]:
        data, schedule = {"batch_tokens": 120, **cut}, {"warmup_steps": 2}
        config = settings(data=data, schedule=schedule, train={"max_epochs": 2}, log={"every_steps": 1})
        trainer = Trainer(Tagger(), texts(LENGTHS * 2), config=config, collate_fn=pad)
        trainer.fit()
        results.append({key: curve(trainer.run_dir, key) for key in ("lr", "loss", "grad_norm")})
    return results


def test_the_curves_are_the_same_on_one_process_and_two():
    expected, *others = [*curves(), *run_processes(curves)[0]]
    assert len(set(expected["lr"].values())) > 5
    for other in others:
        assert other["lr"] == expected["lr"]
        assert other["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert other["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-5)


class Poisoned(Regressor):
    """The last process goes wrong at the steps in `when`."""

    kind, when = "loss", (0, 2)

    def compute_loss(self, batch):
        poisoned = self.state.step in self.when and distributed.rank() == distributed.world_size() - 1
        output = self.model(batch["x"] * (torch.nan if poisoned and self.kind == "input" else 1))
        if poisoned and self.kind == "gradient":
            output.register_hook(lambda gradient: gradient * torch.inf)
        return (output - batch["y"]).square().mean() + (torch.nan if poisoned and self.kind == "loss" else 0)


def poisoned_runs():
    results = []
    for kind in ("loss", "gradient", "input"):
        for optimizer in ({}, {"target": "torch.optim.SGD", "params": {"lr": 0.1, "momentum": 0.9}}):
            model, history = nn.Sequential(mlp(), nn.BatchNorm1d(1)), []
            history.append(weights(model))
            watch = At(1, 2, 3, 4, action=lambda t, history=history: history.append(weights(t.unwrapped_model)))
            config = settings(optimizer=optimizer, train={"max_steps": 4})
            trainer = Poisoned(model, points(32), config=config, callbacks=[watch])
            trainer.kind = kind
            state = trainer.fit()
            assert (state.step, state.skipped_steps) == (4, 2)
            assert [torch.equal(a, b) for a, b in pairwise(history)] == [True, False, True, False]
            assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
            assert "Skipped step 3" in (trainer.run_dir / "train.log").read_text() or not distributed.is_main()
            assert curve(trainer.run_dir)[4] is not None
            results.append(history[-1])
    return torch.stack(results)


def test_a_step_that_is_not_finite_on_one_process_is_skipped_by_all():
    poisoned_runs()
    assert torch.equal(*run_processes(poisoned_runs))


@pytest.mark.parametrize(
    ("train", "message"),
    [({"on_nonfinite": "raise"}, "loss was not finite at step 1"), ({"max_skipped": 2}, "3 skipped steps in a row")],
)
def test_skipping_has_its_limits(train, message):
    trainer = Poisoned(mlp(), points(8), config=settings(train={"max_steps": 9, **train}))
    trainer.when = range(9)
    with pytest.raises(AccelTrainerError, match=message):
        trainer.fit()
    assert torch.equal(weights(trainer.unwrapped_model), weights(mlp()))


def test_the_scaler_backs_off_and_its_state_is_resumed():
    def trainer(folder, *callbacks):
        config = settings(dir=folder, train={"max_steps": 12, "on_nonfinite": "raise"})
        far = [{**point, "y": point["y"] + 20} for point in points(32)]
        return use_cpu_scaler(Regressor(mlp(), far, config=config, callbacks=callbacks), scale=2.0**127)

    whole = trainer("whole")
    expected = trained(whole)
    assert 0 < whole.state.skipped_steps < 12
    trainer("broken", At(5)).fit()
    resumed = trainer("broken")
    assert torch.equal(trained(resumed), expected)
    assert resumed.state == whole.state
    assert resumed.accelerator.scaler.get_scale() == whole.accelerator.scaler.get_scale()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = mlp(), nn.Linear(4, 1)


class CallsAPart(Trainer):
    def compute_loss(self, batch):
        return (self.model.used(batch["x"]) - batch["y"]).square().mean()


def train_with_an_unused_head():
    def run(**train):
        return trained(CallsAPart(TwoHeads(), points(16), config=settings(SGD, train={"max_steps": 3, **train})))

    results = run(find_unused_parameters=True), run(freeze=["spare"])
    if distributed.has_group():
        with pytest.raises(AccelTrainerError, match=r"spare\.weight.*train\.find_unused_parameters=true"):
            run()
    return results


def test_a_loss_may_call_parts_of_the_model_and_leave_others_unused():
    expected = train_with_an_unused_head()[0]
    for results in run_processes(train_with_an_unused_head):
        assert all(relative_error(result, expected) < 1e-6 for result in results)


def test_freezing_takes_patterns_and_refuses_one_that_matches_nothing():
    model = mlp()
    Regressor(model, points(8), config=settings(train={"freeze": ["0", "*.bias"]})).fit()
    assert [torch.equal(a, b) for a, b in zip(model.parameters(), mlp().parameters(), strict=True)] == [1, 1, 0, 1]
    with pytest.raises(AccelTrainerError, match=r"'encoder' matches no parameter.*0\.weight"):
        Regressor(mlp(), points(8), config=settings(train={"freeze": ["encoder"]}))


def test_a_parameter_that_is_a_slice_of_a_bigger_tensor_trains_like_any_other():
    def run(layout):
        model = mlp()
        model[0].weight = nn.Parameter(layout(torch.cat([model[0].weight.detach()] * 2, dim=1)[:, :4]))
        return trained(Regressor(model, points(8), config=settings(train={"max_steps": 4})))

    torch.testing.assert_close(run(lambda weight: weight), run(torch.Tensor.contiguous))


def test_sparse_gradients_are_clipped_too():
    class Lookup(Trainer):
        def compute_loss(self, batch):
            return self.model(batch["id"] % 3).square().mean()

    def run(sparse):
        model = nn.Embedding.from_pretrained(torch.arange(12.0).view(4, 3), freeze=False, sparse=sparse)
        return trained(Lookup(model, points(8), config=settings(SGD, data={"micro_batch_size": 3})))

    torch.testing.assert_close(run(True), run(False))


@pytest.mark.parametrize(
    ("spellings", "dtype"),
    [
        (["fp16", "float16", "half", "FP16", torch.float16], torch.float16),
        (["bf16", "bfloat16", "torch.bfloat16"], torch.bfloat16),
        (["fp32", "float32", "no"], torch.float32),
    ],
)
def test_precisions_have_their_usual_spellings(spellings, dtype):
    assert {resolve_dtype(spelling) for spelling in spellings} == {dtype}


def test_fp16_on_a_cpu_is_refused_whoever_asks(monkeypatch):
    with pytest.raises(AccelTrainerError, match=r"fp16.*bf16"):
        Regressor(mlp(), config=settings(precision="fp16"))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    with pytest.raises(AccelTrainerError, match=r"launcher.*bf16"):
        Regressor(mlp(), config=settings())


def test_the_launchers_bf16_is_real_and_leaves_fp32_weights(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    model, seen = mlp(), set()
    model[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    trainer = Regressor(model, points(8), points(4), config=settings())
    assert trained(trainer).dtype == torch.float32 and seen == {torch.bfloat16}
    assert trainer.model(torch.ones(4)).dtype == torch.float32


def test_a_pass_without_gradients_does_not_rob_the_next_of_them_under_autocast():
    class SelfTeaching(Regressor):
        def compute_loss(self, batch):
            with torch.no_grad():
                self.model(batch["x"])
            return super().compute_loss(batch)

    config = settings(precision="bf16")
    assert torch.equal(*(trained(kind(mlp(), points(8), config=config)) for kind in (SelfTeaching, Regressor)))


def test_compiling_changes_nothing_and_varying_shapes_compile_a_bounded_number_of_times(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    def run(compile):
        config = settings(SGD, compile=compile, data={"batch_tokens": 90})
        return trained(Trainer(Tagger(), texts(range(2, 60)), texts(range(2, 30)), config=config, collate_fn=pad))

    counter, real_compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: real_compile(model, backend=counter))
    torch.compiler.reset()
    assert relative_error(run(True), run(False)) < 1e-6
    assert 1 <= counter.frame_count <= 6
