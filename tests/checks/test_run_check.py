"""`run.check=true` passes sound jobs, and names the fault of the others."""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from accel_trainer import EMA, Callback, Trainer, distributed
from accel_trainer.checks.dropout import dropout_in
from accel_trainer.checks.snapshot import Snapshot
from tests.checks.jobs import MEANS, OTHERS, Net, cross_entropy, rows, stacked
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.standin import on_standin
from tests.support.toys import settings, weights

DATA = rows((1, 6, 2, 5, 6, 3, 4, 4, 2, 6, 1, 5))


def config(**sections):
    return settings({"run": {"check": True}, "data": {"batch_size": 4}, "train": {"max_steps": 100}}, sections)


def check(trainer):
    """The exit status, the results by the first word of each check that is not "the", "a" or "two", and the text."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as exit:
        trainer.fit()
    found = re.findall(r"^(?:the |a |two |every trainable |6 )?(\w+).*  (pass|FAIL|skipped)$", printed.getvalue(), re.M)
    return exit.value.code, dict(found), " ".join(printed.getvalue().split())


def failures(trainer):
    status, results, text = check(trainer)
    failed = {name for name, result in results.items() if result == "FAIL"}
    assert status == bool(failed), text
    return failed, text


def masking(samples):
    batch = stacked(samples)
    hidden = torch.rand(batch["labels"].shape) < 0.4
    hidden[:, 0] = False
    return {**batch, "labels": batch["labels"].masked_fill(hidden, -100)}


def sound_job(*callbacks, **sections):
    """With all that is known to depend on the cut: dropout, BatchNorm and random masking."""
    model = Net(MEANS["targets"], dropout=0.3)
    model.body.insert(1, nn.BatchNorm1d(6))
    return Trainer(model, DATA, DATA[:7], config=config(**sections), collate_fn=masking, callbacks=callbacks)


class Counting(Callback):
    """Has state that matters, and stores it."""

    def __init__(self):
        self.steps = 0

    def on_step_end(self, trainer):
        self.steps += 1
        next(trainer.model.parameters()).data.mul_(1 - 0.01 * self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Publishing(Callback):
    def on_fit_end(self, trainer):
        self.exported = trainer.export("my_model")
        trainer.push_to_hub("someone/model")


def test_a_sound_job_passes_every_check_and_touches_nothing(tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    outside = {"run": {"dir": "real"}, "hub": {"repo_id": "someone/model"}, "checkpoint": {"mirror": "file://mirror"}}
    trainer = sound_job(publishing := Publishing(), Counting(), EMA(0.5), **outside)
    before = weights(trainer.unwrapped_model)
    status, results, text = check(trainer)
    names = ["parameter", "evaluations", "export", "resume", "workers", "gradient", "evaluation"]
    assert (status, results) == (0, dict.fromkeys(names, "pass")), text
    assert "warning" not in text and scratch in publishing.exported.parents
    assert not [path for path in tmp_path.rglob("*") if path.is_file()] and not Path("real").exists()
    assert torch.equal(weights(trainer.unwrapped_model), before)


class Annealing(Trainer):
    temperature = 1.0

    def train_step(self, batches):
        self.temperature *= 0.9
        super().train_step(batches)

    def compute_loss(self, batch):
        return cross_entropy(self.model(batch["x"]) / self.temperature, batch["labels"])


def test_an_attribute_of_the_subclass_fails_the_resume_by_name():
    failed, text = failures(Annealing(Net(), DATA, config=config()))
    assert failed == {"resume"} and "self.temperature" in text


def test_a_collator_that_counts_fails_the_resume_the_evaluations_and_the_workers():
    calls = 0

    def drifting(samples):
        nonlocal calls
        calls, batch = calls + 1, stacked(samples)
        return {**batch, "x": batch["x"] + 0.1 * calls}

    failed, text = failures(Trainer(Net(MEANS["targets"]), DATA, DATA, config=config(), collate_fn=drifting))
    assert {"resume", "evaluations", "workers"} <= failed and "changed during the run: calls" in text


def test_randomness_that_no_seed_reaches_is_told_from_lost_state():
    def unseeded(samples):
        return {**(batch := stacked(samples)), "x": batch["x"] + np.random.default_rng().random()}

    failed, text = failures(Trainer(Net(MEANS["targets"]), DATA, config=config(), collate_fn=unseeded))
    assert "resume" in failed and "Even two unbroken runs differ" in text


def test_a_buffer_that_is_not_stored_fails_the_resume_and_the_export():
    class Warming(Net):
        def __init__(self):
            super().__init__(MEANS["targets"])
            self.register_buffer("gain", torch.ones(()), persistent=False)

        def forward(self, x, **batch):
            self.gain += self.training
            return super().forward(x * self.gain.item(), **batch)

    failed, text = failures(Trainer(Warming(), DATA, config=config()))
    assert {"resume", "export"} <= failed and "model.gain" in text


def test_a_loss_that_compares_samples_fails_although_the_launch_does_not_cut():
    failed, text = failures(Trainer(Net(OTHERS["compares samples"]), DATA, DATA, config=config()))
    assert failed == {"gradient", "evaluation"} and "gather_rows" in text


def test_random_masking_hides_neither_a_wrong_weight_nor_a_wrongly_weighted_metric():
    class Wrong(Trainer):
        def compute_loss(self, batch):
            return {"loss": cross_entropy(self.model(batch["x"]), batch["labels"]), "weight": len(batch["x"])}

    failed, text = failures(Wrong(Net(), DATA, DATA, config=config(data={"micro_batch_size": 1}), collate_fn=masking))
    assert failed == {"gradient", "evaluation"} and "weight that is returned with the loss" in text


def test_a_loss_with_noise_of_its_own_is_not_failed():
    noisy = Net(lambda z, b: (z - torch.randn_like(z)).square().mean())
    status, results, text = check(Trainer(noisy, (sample for sample in DATA * 3), config=config()))
    assert status == 0 and results["gradient"] == "skipped" and "draws random numbers" in text
    assert "warning" not in text


def test_dropout_in_evaluation_and_a_sum_behind_noise_both_fail():
    loss = lambda z, b: (nn.functional.dropout(z) - torch.randn_like(z)).square().sum()  # noqa: E731
    failed, text = failures(Trainer(Net(loss), DATA, DATA[:4], config=config()))
    assert {"evaluations", "gradient"} <= failed and "training=self.training" in text and "it is a sum" in text


def test_monte_carlo_dropout_in_evaluation_is_no_fault():
    class Sampling(Trainer):
        def eval_step(self, batch):
            self.model.body[2].train()
            logits = torch.stack([self.model.body(batch["x"]) for _ in range(3)])
            return {"loss": cross_entropy(logits.mean(0), batch["labels"]), "spread": logits.std(0).mean()}

    failed, text = failures(Sampling(Net(MEANS["targets"], dropout=0.3), DATA, DATA[:4], config=config()))
    assert not failed and "Monte Carlo" in text


def test_dropout_is_meant_if_the_code_asks_for_it_or_repeats_it():
    x, dropout = torch.ones(4), nn.functional.dropout
    assert dropout_in(lambda: dropout(x, 0.5)) == "forgotten"
    assert dropout_in(lambda: dropout(x, 0.5, training=True)) == dropout_in(lambda: dropout(x, 0.5, True)) == "meant"
    assert dropout_in(lambda: [dropout(x, 0.5) for _ in range(2)]) == "meant"
    assert dropout_in(lambda: nn.Dropout().eval()(x)) == "off"


def test_a_mean_over_padding_is_not_advised_to_become_a_mean():
    def padding(samples):
        width = max(int(sample["mask"].sum()) for sample in samples)
        return {"x": stacked(samples)["x"][:, :width]}

    model = Net(lambda z, b: z.square().mean((1, 2)).mean())
    failed, text = failures(Trainer(model, DATA, config=config(), collate_fn=padding))
    assert failed == {"gradient"} and "padding" in text and "Mean(" not in text


def test_parameters_without_an_optimizer_or_a_gradient_are_named():
    class Partial(Trainer):
        def configure_optimizers(self):
            return torch.optim.SGD([*self.model.body[0].parameters(), *self.model.spare.parameters()], lr=0.1)

    model = Net(MEANS["targets"])
    model.spare = nn.Linear(1, 1)
    failed, text = failures(Partial(model, DATA, config=config()))
    assert failed == {"parameter"}
    assert "In no optimizer: body.3.weight" in text and re.search(r"Without a gradient.*spare\.weight", text)


def test_a_job_that_cannot_take_a_step_fails_with_its_error():
    failed, text = failures(Trainer(Net(), DATA, config=config()))
    assert failed == {"steps"} and "has no loss" in text


@on_standin
def test_the_check_runs_on_a_device():
    assert failures(Annealing(Net(dropout=0.2), DATA, DATA[:4], config=config()))[0] == {"resume"}


def on_several_processes(sharded):
    if sharded:
        turn_on_fsdp2()
    results = [check(sound_job(EMA(0.5)))]
    if not sharded:

        class OnlyOnTheLast(Annealing):
            def train_step(self, batches):
                (super() if distributed.rank() else super(Annealing, self)).train_step(batches)

        results.append(check(OnlyOnTheLast(Net(), DATA, config=config())))
    return results


@pytest.mark.parametrize("sharded", [False, True])
def test_all_processes_exit_alike_and_one_prints(sharded):
    first, second = run_processes(on_several_processes, sharded)
    assert [status for status, _, _ in first] == [status for status, _, _ in second] == [0, 1][: len(first)], first
    assert set(first[0][1].values()) == {"pass"} and second[0][2] == ""
    assert sharded or first[1][1]["resume"] == "FAIL"


SEEN = []


def test_a_snapshot_restores_what_objects_closures_classes_and_globals_hold():
    class Slotted:
        __slots__ = ("draws",)
        shared = 0

        def change(self):
            SEEN.append(1)
            Slotted.shared += 1
            table["counts"] += 1
            table["new"] = True
            return [self.draws[0].random(), torch.rand((), generator=self.draws[1]).item(), table["counts"].item()]

    owner, table = Slotted(), {"counts": torch.zeros(())}
    owner.draws = np.random.default_rng(0), torch.Generator()
    snapshot = Snapshot({"owner": owner})
    first = owner.change()
    assert {"SEEN", "Slotted.shared", "owner.draws[0]", "owner.draws[1]", "table['new']"} < set(snapshot.changed())
    snapshot.restore()
    assert snapshot.changed() == [] and (SEEN, Slotted.shared, list(table)) == ([], 0, ["counts"])
    assert owner.change() == first
