"""Whether the gradient and the evaluation stay the same when the batch is cut differently.

Dropout, BatchNorm and random masking are known to depend on the cut. The first two are switched off. For the third, the
batch is collated once and its rows are then cut.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import nn

from accel_trainer import distributed
from accel_trainer.callbacks import Callback
from accel_trainer.checks.measures import metric_difference, on_any_process, relative_difference
from accel_trainer.checks.report import Row
from accel_trainer.checks.trials import Trial, Trials, copied
from accel_trainer.data.loading import StepBatches
from accel_trainer.optimization.extra_passes import turn_off_dropout
from accel_trainer.optimization.optimizers import parameters_of
from accel_trainer.optimization.weighting.findings import PROBLEMS, TOLERANCE
from accel_trainer.optimization.weighting.probe import has_rows, rounding_tolerance, sampled, take_rows
from accel_trainer.seeding import derive_seed, seed_host_and_device

GRADIENT, EVALUATION = "gradient, for another cut of the batch", "evaluation, for another cut of the batch"
_STEPS = 3
_AUTOCAST_TOLERANCE = 0.05
_RANDOM = "The model or the loss draws random numbers even in evaluation mode, so two cuts cannot be compared."
_RANDOM_BATCHES = "The batches are random, and cannot be cut by rows once collated."
_PADDING = (
    "The loss depends on which samples are collated together, since cutting a collated batch changes nothing. "
    "The usual cause is padding: mask it in the model, and leave it out of the loss and its count."
)
_BY_BASIS = {  # see `LossWeighting.basis`
    "stated": "The weight that is returned with the loss does not make the parts add up. It must be the count that "
    "the loss is divided by. If it is, the loss has several denominators or its samples affect each other; see "
    "docs/losses.md.",
    "found": "The loss is weighted by the count that it is divided by, so the samples probably affect each other, in "
    "the model or in the loss. Look for an operation across the batch dimension. If it is meant, use no micro-batches, "
    "and Trainer.gather_rows on several processes.",
    "guessed": "The start-up check could not see what the loss is a mean over, and its guess does not fit. If it is a "
    "mean over one count, return Mean(loss, count); otherwise see docs/losses.md.",
}
_WRONG_WEIGHT = (
    "{key!r} is not a mean over what it is weighted by, or depends on the padding. Return it as Mean(value, count); "
    "compute what is no mean, such as F1, in compute_metrics."
)


@dataclass(frozen=True)
class _Setting:
    micro_batch_size: int | None = None  # None for the launch's own
    halved: bool = False  # each collated micro-batch is cut in two
    other_data_seeds: bool = False
    other_step_seeds: bool = False
    root_trains: bool = True  # some models return a loss only in training mode


@dataclass
class _Outcome:
    gradients: list[torch.Tensor] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    could_not_halve: bool = False
    problem: str | None = None  # what the start-up check found
    basis: str = "guessed"
    batches: list[int] = field(default_factory=list)  # a checksum for each step


def check_cuts(trials: Trials, launch: Trial) -> Iterator[Row]:
    names = [GRADIENT, *([EVALUATION] if trials.has_evaluation else [])]
    rows = max(distributed.gather(max(max(sizes) for sizes in launch.sizes[:_STEPS])))
    if max(distributed.gather(max(sum(sizes) for sizes in launch.sizes[:_STEPS]))) < 2:
        yield from (Row(name, "skipped", note="With one sample a process there is no other cut.") for name in names)
    else:
        comparison = _Comparison(trials, rows)
        yield from map(comparison.row, names)
    if not trials.has_evaluation:
        yield Row(EVALUATION, "skipped", note="There is no eval_data.")


class _Comparison:
    def __init__(self, trials: Trials, rows: int) -> None:
        self._trials, self._outcome = trials, cache(self._run)
        # Uneven parts, since equal ones can hide a wrong weight.
        self._other = _Setting(2 if rows == 1 else 1 if rows == 2 else rows // 2 + 1)
        self._is_other_larger = rows == 1
        root, autocasts = trials.models.root, trials.session.accelerator.mixed_precision != "no"
        self._tolerance = max(rounding_tolerance(root, trials.models.are_sharded), _AUTOCAST_TOLERANCE * autocasts)
        if trials.session.config.train.tf32 and trials.session.device.type == "cuda":
            self._tolerance = max(self._tolerance, 0.02)

    def row(self, name: str) -> Row:
        try:
            row = self._compare(name, root_trains=True)
            row = self._compare(name, root_trains=False) if row.note == _RANDOM else row
            # Noise hides the difference, but not what the start-up check saw of the loss's form.
            if (
                row.note in (_RANDOM, _RANDOM_BATCHES)
                and name == GRADIENT
                and (problem := self._problem(root_trains=True))
            ):
                return Row(name, "FAIL", note=f"The cause is the loss: {PROBLEMS[problem]}.")
            return row
        except Exception as error:
            if not self._is_other_larger or distributed.has_group():
                raise
            cause = str(error).strip().partition("\n")[0]
            return Row(name, "skipped", note=f"The only other cut has two samples in a micro-batch, and gave: {cause}")

    def _compare(self, name: str, root_trains: bool) -> Row:
        own, other = _Setting(root_trains=root_trains), replace(self._other, root_trains=root_trains)
        error, key = self._difference(name, other, own)
        note = f"Compared with micro-batches of {other.micro_batch_size}."
        if math.isnan(error):
            return Row(name, "skipped", note="No step had a finite gradient.")
        whole, was_halved = other if self._is_other_larger else own, False
        if error > self._tolerance and self._is_noisy(name, own, other_data_seeds=True, other_step_seeds=True):
            reseeded = self._outcome(replace(own, other_data_seeds=True, other_step_seeds=True))
            if name == GRADIENT and not on_any_process(reseeded.batches != self._outcome(own).batches):
                return Row(name, "skipped", note=_RANDOM)
            was_halved = True
            if self._outcome(replace(whole, halved=True)).could_not_halve:
                return Row(name, "skipped", note=_RANDOM_BATCHES)
            error, key = self._difference(name, replace(whole, halved=True), whole)
            note = "Random numbers are drawn, so each batch was collated once and then cut."
            if error > self._tolerance and self._is_noisy(name, whole, other_step_seeds=True):
                return Row(name, "skipped", note=_RANDOM)
        if error <= self._tolerance:
            return Row(name, "pass", f"{error:.1e}", note)
        if any(map(_always_uses_batch_statistics, self._trials.models.root.modules())):
            note = "BatchNorm without running statistics depends on the cut, and cannot be switched off."
            return Row(name, "skipped", f"{error:.1e}", note)
        problem = self._problem(root_trains)
        if problem is not None and (name == GRADIENT or key.endswith("loss")):
            return Row(name, "FAIL", f"{error:.1e}", f"The cause is the loss: {PROBLEMS[problem]}.")
        halved = replace(whole, halved=True)
        if name == EVALUATION and key != "loss":
            note = _WRONG_WEIGHT.format(key=key)
        elif not (was_halved or self._outcome(halved).could_not_halve) and (
            self._difference(name, halved, whole)[0] <= self._tolerance
        ):
            note = _PADDING
        elif name == GRADIENT or self._difference(GRADIENT, other, own)[0] > self._tolerance:
            note = (
                _BY_BASIS[self._outcome(own).basis] if name == GRADIENT else "The cause is that of the gradient's row."
            )
        else:
            note = _WRONG_WEIGHT.format(key=key)
        return Row(name, "FAIL", f"{error:.1e}", note)

    def _problem(self, root_trains: bool) -> str | None:
        own, other = _Setting(root_trains=root_trains), replace(self._other, root_trains=root_trains)
        return self._outcome(own).problem or self._outcome(other).problem

    def _is_noisy(self, name: str, setting: _Setting, **seeds: Any) -> bool:
        return self._difference(name, replace(setting, **seeds), setting)[0] > self._tolerance / 3

    def _difference(self, name: str, first: _Setting, second: _Setting) -> tuple[float, str]:
        found, expected = self._outcome(first), self._outcome(second)
        if name == EVALUATION:  # in 16 bits, rounding can turn one prediction, which is much for a small accuracy
            return metric_difference(found.metrics, expected.metrics, 1e-2 if self._tolerance == TOLERANCE else 1.0)
        errors = [relative_difference(*pair) for pair in zip(found.gradients, expected.gradients, strict=False)]
        return max((error for error in errors if not math.isnan(error)), default=math.nan), ""

    def _run(self, setting: _Setting) -> _Outcome:
        trials, outcome = self._trials, _Outcome()
        config = trials.new_config()
        config.train.grad_clip, config.data.num_workers = None, 0
        if trials.has_evaluation:  # only once, afterwards
            config.eval.every_steps, config.eval.at_start = 10**9, False
        if setting.micro_batch_size is not None:
            config.data.micro_batch_size = setting.micro_batch_size
            config.data.micro_batch_tokens = None if self._is_other_larger else config.data.micro_batch_tokens
        outcome.batches = trials.run(config, _STEPS, [_WithoutUpdates(trials, setting, outcome)]).batches
        if trials.has_evaluation:
            outcome.metrics = trials.trainer.evaluate()
        outcome.could_not_halve = on_any_process(outcome.could_not_halve)
        outcome.problem = next(filter(None, (each.problem for each in trials.models.weightings.values())), None)
        bases = {each.basis for each in trials.models.weightings.values()}
        outcome.basis = next((basis for basis in ("stated", "found") if basis in bases), "guessed")
        return outcome


class _WithoutUpdates(Callback):
    """Records each step's gradient, all at the initial weights, with the model and the data as `setting` asks."""

    def __init__(self, trials: Trials, setting: _Setting, outcome: _Outcome) -> None:
        self._trials, self._setting, self._outcome = trials, setting, outcome

    def on_fit_start(self, trainer: Any) -> None:
        session, models = self._trials.session, self._trials.models
        assert session.training is not None
        for scheduled in session.training.engine.optimizers:
            vars(scheduled)["step_unless"] = lambda skipped: None
        for loader in (session.training.micro_batches.loader, session.evaluator.loader):
            vars(loader)["load"] = self._loading(loader.load)
        optimized = [p for scheduled in session.training.engine.optimizers for p in parameters_of(scheduled.optimizer)]
        train_step = trainer.train_step
        turn_off_dropout(models.root, list(models.modules.values()) if self._setting.root_trains else [])

        def recorded(batches: Any) -> Any:
            if self._setting.other_step_seeds:
                seed_host_and_device(derive_seed("check", trainer.state.step), session.device)
            result = train_step(batches)
            parts = [sampled(p) * 0 if p.grad is None else sampled(p.grad) for p in optimized]
            self._outcome.gradients.append(torch.cat(parts))
            return result

        vars(trainer)["train_step"] = recorded

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        setting = self._setting

        def reseeded(plan: Any, is_asked: bool) -> Any:
            return replace(plan, seed=derive_seed("check", plan.seed) // 2) if is_asked else plan

        def changed(source: Any, plans: Iterator[Any]) -> Iterator[tuple[Any, StepBatches]]:
            with closing(load(source, (reseeded(plan, setting.other_data_seeds) for plan in plans))) as steps:
                for plan, step in steps:
                    yield reseeded(plan, setting.other_step_seeds), self._halved(step) if setting.halved else step

        return changed

    def _halved(self, step: StepBatches) -> StepBatches:
        """Always twice as many micro-batches, so that the processes run equally many."""
        batches, sizes = [], []
        for batch, size in zip(step.batches, step.sizes, strict=True):
            if size > 1 and has_rows(batch, size):
                first = max(size // 3, 1)
                batches += [take_rows(batch, list(rows), size) for rows in (range(first), range(first, size))]
                sizes += [first, size - first]
            else:
                self._outcome.could_not_halve |= size > 1
                batches += [batch, copied(batch)]
                sizes += [size, 0]
        return replace(step, batches=batches, sizes=sizes)


def _always_uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.track_running_stats
