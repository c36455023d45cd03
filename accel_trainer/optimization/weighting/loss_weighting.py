"""What a micro-batch's mean loss was taken over, which is its weight in the step's gradient and in evaluation."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from accel_trainer.distributed import main_logger
from accel_trainer.integrations.losses import predicts_next_token
from accel_trainer.means import Scalar
from accel_trainer.optimization.losses import Weighted as Weighted
from accel_trainer.optimization.losses import added_to_total, as_mapping, checked_weight, weighted_scalars
from accel_trainer.optimization.model import Model, ModelView
from accel_trainer.optimization.weighting.check import Verdict, WatchedStep
from accel_trainer.optimization.weighting.findings import PROBLEMS, Observation, observe
from accel_trainer.optimization.weighting.probe import measure
from accel_trainer.optimization.weighting.rules import Rule, first_guess, integer_labels
from accel_trainer.optimization.weighting.terms import Term, guarded_part
from accel_trainer.optimization.weighting.tracing import LossTracer, modules_to_step_aside_for
from accel_trainer.parallel.layout import Layout

logger = main_logger(__name__)

LossFunction = Callable[[Any], Any]
_Terms = tuple[Term, ...]
_Guard = tuple[float, Any]  # the least that the loss is divided by, and its `guarded_part`

_TRACED = (
    "the count that its %s is divided by. Finding that count traces each call; to save that time, return "
    "Mean(loss, count)"
)
_UNDECIDED = (
    "%s. That is a guess, since the start-up check could not decide what the loss is a mean over; if it is something "
    "else, return Mean(loss, count)"
)


class LossWeighting:
    """Calls a model's loss functions, and gives each micro-batch its weight.

    `models` are all those that a loss function may call.
    """

    def __init__(self, module: nn.Module, models: Sequence[Model] = ()) -> None:
        self._module, self._models = module, models
        self._shifts = predicts_next_token(module)
        self._verdicts: dict[str, Verdict] = {}  # by the name of the loss function
        self._evaluation = Verdict()
        self._untraced: list[Any] | None = None
        self._latest: tuple[bool, Rule] | None = None  # for the log: whether a weight was returned, and the guess
        self._said: set[str] = set()
        self._is_cut = True  # of the current step; an evaluation always is

    @property
    def problem(self) -> str | None:
        """Why a loss cannot be cut, if the check has found one that cannot: a key of `PROBLEMS`."""
        return next((verdict.problem for verdict in self._verdicts.values() if verdict.problem), None)

    @property
    def basis(self) -> str:
        """Where the training weights come from: "stated" with the loss, "found" by the check, or "guessed"."""
        if any(verdict.rule or verdict.leading for verdict in self._verdicts.values()):
            return "found"
        return "stated" if any(verdict.is_stated for verdict in self._verdicts.values()) else "guessed"

    def begin_step(
        self, loss_fn: LossFunction, model: Model, batches: Sequence[Any], sizes: Sequence[int], device: torch.device
    ) -> tuple[Verdict, WatchedStep | None]:
        """The verdict on `loss_fn`, and a `WatchedStep` as long as that is not final. Every process calls this."""
        layout, name = model.strategy.layout, _name_of(loss_fn)
        verdict = self._verdicts.get(name) or self._verdicts.setdefault(name, Verdict())
        is_cut = self._is_cut = len(batches) > 1 or layout.data_size > 1
        if verdict.is_settled and (verdict.was_cut or not is_cut):
            return verdict, None
        if verdict.is_settled:  # this is the first batch that is cut
            verdict.is_settled, verdict.steps_watched = False, 0
        self._untraced, measurement = None, None
        if is_cut and verdict.steps_watched < 2 and not verdict.is_measured and _is_default_loss(loss_fn):
            measurement = measure(model, batches, sizes, device, lambda *call: self._watch(*call)[:2])
        return verdict, WatchedStep(verdict, layout.all_gather, measurement)

    def end_step(self, verdict: Verdict, step: WatchedStep | None, is_cut: bool) -> None:
        if step is not None:
            step.finish(is_cut)
        if self._latest is not None:
            self._announce("Each micro-batch's loss", verdict)
        if verdict.problem is not None and is_cut and verdict.problem not in self._said:
            self._said.add(verdict.problem)
            size = "" if verdict.error is None else f" (by {100 * verdict.error:.2g}% on a few rows)"
            logger.warning(
                "The gradient depends on how the batch is cut into processes and micro-batches%s. The cause is the "
                "loss: %s.",
                size,
                PROBLEMS[verdict.problem],
            )

    def call(
        self, loss_fn: LossFunction, batch: Any, samples: int, verdict: Verdict, step: WatchedStep | None
    ) -> tuple[dict[str, Any], Scalar, Scalar | None]:
        """The result of `loss_fn(batch)` as a mapping, its weight, and an extra weight or None.

        `total / count.clamp(min=1)` is divided by more than its count if that is below 1, as in a focal loss without
        positives. The extra weight makes up the difference. It is no part of the batch's denominator.
        """
        output, weight, (floor, guarded) = self._call(loss_fn, batch, samples, verdict, step)
        least, loss = verdict.weight_at_count_0(floor), output.get("loss")
        if not (least and samples) or output.get("weight") is not None or not _is_one_number(loss):
            return output, weight, None
        if not isinstance(weight, torch.Tensor) and weight >= least:
            return output, weight, None
        is_apart = self._is_cut and guarded is not None
        value = (guarded if is_apart else output["loss"]).detach().reshape(())
        is_short = weight < least if self._is_cut else weight == 0
        extra = torch.where(value.isfinite() & (value != 0) & is_short, least - weight, 0.0)
        if extra.is_cpu and not extra.item():
            return output, weight, None
        if is_apart:  # the rest of the loss, such as a penalty on the weights, must not get the extra weight
            share = torch.where(extra > 0, extra / (weight + extra), 0)
            output["loss"] = output["loss"] + share * (guarded - output["loss"])
        return output, weight, extra.item() if extra.is_cpu else extra

    def _call(
        self, loss_fn: LossFunction, batch: Any, samples: int, verdict: Verdict, step: WatchedStep | None
    ) -> tuple[dict[str, Any], Scalar, _Guard]:
        rule, leading, given = verdict.rule, verdict.leading, batch
        # Taken now, since the call may remove them, as in `batch.pop("labels")`.
        labels = integer_labels(batch)
        counted = None if rule is None or rule.kind == "samples" else rule.tensor_in(batch)
        weight: Scalar | None = None
        guard: _Guard = verdict.floor, None
        if step is not None:
            output, seen, terms = self._watch(loss_fn, batch, samples)
            weight, guard = step.add(seen), (seen.floor, guarded_part(terms) if seen.has_offset else None)
        elif leading is not None and rule is None:
            tracer = LossTracer(None, samples, False, verdict.divides_by_read or self._divides_by_read())
            with tracer.watching(self._untraced_modules()):
                output = as_mapping(loss_fn(batch))
            terms = tracer.arithmetic.terms_of(loss := output.get("loss"))
            floors = {term.floor for term in terms}
            floor = verdict.floor or (floors.pop() if len(floors) == 1 and not terms[0].has_offset else 0)
            guard = floor, guarded_part(terms) if verdict.has_offset else None
            weight = leading.weight_in(terms)
            if not terms and _is_one_number(loss):  # a constant 0 stands for no loss
                weight = (output["loss"].detach().reshape(()) != 0) * self._guess(batch, labels, samples)[1]
        else:
            output = as_mapping(loss_fn(batch))

        if step is None:
            batch = self._as_counted(batch)
        has_own_weight = output.get("weight") is not None
        if (step is not None or not self._said) and "loss" in output:
            self._latest = has_own_weight, first_guess(_labels_after(batch, labels), self._shifts)
        if has_own_weight:
            return output, checked_weight(output["weight"]), guard
        if rule is not None and (step is None or leading is None):
            if batch is not given and rule.path == ("labels",):
                counted = rule.tensor_in(batch)
            weight = rule.count(counted, samples)
            weight = weight if weight is None or leading is None else leading.scale(weight)
        return output, self._guess(batch, labels, samples)[1] if weight is None else weight, guard

    def begin_evaluation(self) -> None:
        """Each pass is checked on its own first micro-batch, so what ran before it does not change its result."""
        self._is_cut = True
        # A rule without a leading term was found by comparing gradients, which an evaluation cannot do.
        measured = [verdict for verdict in self._verdicts.values() if verdict.rule and not verdict.leading]
        self._evaluation, self._untraced = replace(measured[0], is_settled=True) if measured else Verdict(), None

    def evaluate(self, eval_step: Any, batch: Any, samples: int) -> tuple[list[Weighted], dict[str, Any]]:
        """Call `eval_step`, which returns a mapping. Gives its weighted scalars and its per-sample values."""
        verdict, step = self._evaluation, None
        if not verdict.is_settled:
            layout = self._models[0].strategy.layout if self._models else Layout.current()
            step = WatchedStep(verdict, (lambda own: [own]) if verdict.began_empty else layout.all_gather, None)
        output, weight, extra = self.call(eval_step, batch, samples, verdict, step)
        if step is not None:
            step.finish_at_once()
        if self._latest is not None:
            self._announce("In evaluation, each micro-batch's loss", verdict)
        if not samples:
            return [], {}
        weighted, per_sample = weighted_scalars(output, weight, samples)
        return weighted + ([] if extra is None else added_to_total(weighted[0][0]["loss"], extra)), per_sample

    def state_dict(self) -> dict[str, Any]:
        return {name: verdict.state_dict() for name, verdict in self._verdicts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._verdicts = {name: Verdict.from_stored(stored) for name, stored in state.items()}

    def _watch(self, loss_fn: LossFunction, batch: Any, samples: int) -> tuple[dict[str, Any], Observation, _Terms]:
        labels, tracer = integer_labels(batch), LossTracer(batch, samples, True, self._divides_by_read())
        with tracer.watching(self._untraced_modules()):
            output = as_mapping(loss_fn(batch))
        counted = self._as_counted(batch)
        if output.get("weight") is not None:
            tracer.arithmetic.release()
            return output, Observation(samples, float(checked_weight(output["weight"])), has_own_weight=True), ()
        is_packed = counted is not batch or any(model.is_packed for model in self._models)
        guess, guessed = self._guess(counted, labels, samples)
        try:
            terms = tracer.arithmetic.terms_of(output.get("loss"))
            return output, observe(tracer, output.get("loss"), terms, samples, guess, guessed, is_packed), terms
        except Exception:  # such as tensors from inside vmap, which cannot be read
            return output, Observation(samples, float(guessed)), ()
        finally:
            tracer.arithmetic.release()

    def _divides_by_read(self) -> bool:
        return any(verdict.divides_by_read for verdict in self._verdicts.values())

    def _as_counted(self, batch: Any) -> Any:
        """Packing drops the targets that would be predicted from padding or from another sample."""
        for model in self._models:
            batch = model.as_counted(batch)
        return batch

    def _guess(self, batch: Any, labels: torch.Tensor | None, samples: int) -> tuple[Rule, Scalar]:
        labels = _labels_after(batch, labels)
        rule = first_guess(labels, self._shifts)
        return rule, cast(Scalar, rule.count(labels, samples))

    def _untraced_modules(self) -> list[Any]:
        if self._untraced is None:
            roots = [model.forward_module for model in self._models] or [self._module]
            self._untraced = list(dict.fromkeys(part for root in roots for part in modules_to_step_aside_for(root)))
        return self._untraced

    def _announce(self, subject: str, verdict: Verdict) -> None:
        assert self._latest is not None
        (has_own_weight, guess), self._latest = self._latest, None
        rule = verdict.rule or (verdict.proposals[0] if len(verdict.proposals) == 1 else None)
        if has_own_weight:
            text = "the 'weight' returned with it"
        elif rule is not None:
            text = rule.describe()
        elif verdict.leading is not None:
            text = _TRACED % verdict.leading.name.partition(" ")[0]
        else:
            text = guess.describe() if verdict.is_measured or verdict.problem else _UNDECIDED % guess.describe()
        if text not in self._said:
            self._said.add(text)
            logger.info(
                "%s is weighted by %s. Other scalars get the same weight, unless they are a Mean.", subject, text
            )


def _is_one_number(loss: Any) -> bool:
    return isinstance(loss, torch.Tensor) and loss.numel() == 1


def _labels_after(batch: Any, before: torch.Tensor | None) -> torch.Tensor | None:
    """A loss function may have put labels into the batch, or taken them out."""
    after = integer_labels(batch)
    return before if after is None else after


def _name_of(loss_fn: Any) -> str:
    """The same on every process, and after a resume."""
    name = getattr(loss_fn, "__name__", None)
    if name is None:
        return _name_of(loss_fn.func) if isinstance(loss_fn, partial) else type(loss_fn).__name__
    return name if name != "<lambda>" else f"lambda in line {inspect.unwrap(loss_fn).__code__.co_firstlineno}"


def _is_default_loss(loss_fn: Any) -> bool:
    """Only then is a call of the model known to be all that the loss does, so that it may be repeated."""
    method = inspect.unwrap(loss_fn)
    is_ours = getattr(method, "__module__", None) == "accel_trainer.trainer" and method.__name__ == "compute_loss"
    return is_ours and type(getattr(getattr(method, "__self__", None), "model", None)) is ModelView
