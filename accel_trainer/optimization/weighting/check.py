"""The start-up check of one loss function: watch its first calls, and settle on a way to weight it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from accel_trainer.optimization.weighting.findings import (
    COMPILED,
    MEASURED,
    SEVERAL,
    SMOOTHED,
    TOLERANCE,
    UNCOUNTED,
    LeadingTerm,
    Observation,
    choose_leading_term,
    distance,
    estimate_error,
    may_have_several_counts,
)
from accel_trainer.optimization.weighting.probe import Measurement
from accel_trainer.optimization.weighting.rules import Rule

_USUAL_STEPS, _MOST_STEPS = 2, 16
# An estimate from the terms' values is rough. Below this, a measured gradient that agrees overrules it.
_ROUGH_ERROR = 0.02


@dataclass
class Verdict:
    """All that is known about one loss function. It is the same on every process, and a checkpoint keeps it.

    A micro-batch's weight is, in this order: the one returned with the loss; the count by `rule`; the count of the
    `leading` term, for which each call is traced; the first guess.
    """

    leading: LeadingTerm | None = None
    rule: Rule | None = None
    is_settled: bool = False
    was_cut: bool = False  # a batch that is not cut cannot show whether its parts add up
    problem: str | None = None  # a key of `PROBLEMS`
    error: float | None = None  # of the gradient, if it was measured
    steps_watched: int = 0
    is_measured: bool = False
    is_stated: bool = False  # the weight is returned with the loss
    floor: float = 0  # see `Observation`, for this and the next two
    has_offset: bool = False
    divides_by_read: bool = False
    began_empty: bool = False  # no process's first micro-batch had a loss, so each finds the leading term by itself
    proposals: list[Rule | None] = field(default_factory=list)  # the different rules that the watched batches gave

    def weight_at_count_0(self, floor: float) -> float:
        """What a loss such as `total / count.clamp(min=1)` is multiplied by, to get `total` back if `count` is 0."""
        return 0 if self.leading is None else float(self.leading.scale(floor))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Verdict":
        return replace(
            cls(**stored),
            leading=stored["leading"] and LeadingTerm(**stored["leading"]),
            rule=stored["rule"] and Rule.from_stored(stored["rule"]),
            proposals=[rule and Rule.from_stored(rule) for rule in stored["proposals"]],
        )


class WatchedStep:
    """One step, or one micro-batch of an evaluation, in which the loss is watched. It changes `verdict`.

    `gather` is a collective. Every process calls `add` at least once, and then finishes.
    """

    def __init__(self, verdict: Verdict, gather: Callable[[Any], list[Any]], measurement: Measurement | None) -> None:
        self.verdict, self._gather, self._measurement = verdict, gather, measurement
        self._seen: list[tuple[Observation, float]] = []
        self._has_begun = False
        if measurement is not None:
            verdict.is_measured = True
            if measurement.better_rule is not None:
                verdict.leading, verdict.rule = None, measurement.better_rule

    def add(self, seen: Observation) -> float:
        """The weight of a micro-batch. At the first, the processes agree on the term that gives it."""
        verdict = self.verdict
        if not (self._has_begun or verdict.began_empty) and verdict.leading is None and verdict.rule is None:
            everyone = [each for each in self._gather(seen) if each.samples]
            verdict.leading = choose_leading_term(everyone)
            verdict.began_empty = bool(everyone) and all(each.is_empty and not each.is_constant for each in everyone)
        elif verdict.began_empty and verdict.leading is None and (own := choose_leading_term([seen])):
            verdict.leading = LeadingTerm(own.name, own.is_by_row)  # not scaled, so that all processes count alike
        self._has_begun = True
        if verdict.leading is not None:
            weight = verdict.leading.weight_of(seen)
        else:
            weight = 0 if verdict.began_empty and seen.is_empty else seen.guess
        if seen.samples:
            self._seen.append((seen, weight))
        return weight

    def finish(self, is_cut: bool) -> None:
        verdict = self.verdict
        everyone = [pair for own in self._gather(self._seen) for pair in own]
        watched = [(seen, weight) for seen, weight in everyone if not seen.has_own_weight]
        observations, weights = [seen for seen, _ in watched], [weight for _, weight in watched]
        verdict.steps_watched += 1
        verdict.is_stated = len(watched) < len(everyone)
        verdict.was_cut = is_cut
        if verdict.began_empty:
            verdict.leading = next(filter(None, self._gather(verdict.leading)), None)
            verdict.began_empty = False
        self._note_guards(observations)
        if is_cut and (verdict.leading is not None or verdict.rule is None):
            self._look_for_problem(observations, weights)

        is_certain = self._collect_proposals(observations) or (bool(everyone) and not watched)
        # Equal counts so far may be chance, and a batch without targets shows nothing.
        is_open = is_cut and verdict.problem is None and (may_have_several_counts(observations) or not any(weights))
        steps = _MOST_STEPS if is_open and watched else 1 if is_certain else _USUAL_STEPS
        if verdict.steps_watched >= steps:
            self._settle(observations, weights, is_cut)

    def finish_at_once(self) -> None:
        """For an evaluation. One micro-batch cannot confirm a rule that is not certain, so then each call is traced."""
        observations = [seen for own in self._gather(self._seen) for seen, _ in own if not seen.has_own_weight]
        self._note_guards(observations)
        if self.verdict.began_empty and self.verdict.leading is None and all(seen.is_empty for seen in observations):
            return
        if not self._collect_proposals(observations) and not any(seen.is_compiled for seen in observations):
            self.verdict.proposals = []
        self._settle(observations, [], is_cut=False)

    def _note_guards(self, observations: Sequence[Observation]) -> None:
        self.verdict.floor = max([self.verdict.floor, *(seen.floor for seen in observations)])
        self.verdict.has_offset |= any(seen.has_offset for seen in observations)
        self.verdict.divides_by_read |= any(seen.divides_by_read for seen in observations)

    def _collect_proposals(self, observations: Sequence[Observation]) -> bool:
        """Says whether the operations themselves have shown the rule."""
        leading, proposals = self.verdict.leading, self.verdict.proposals
        if leading is None:
            return self.verdict.rule is not None
        proposals += [rule for rule in dict.fromkeys(map(leading.rule_for, observations)) if rule not in proposals]
        terms = [seen.term(leading.name) for seen in observations]
        is_certain = all(term and (term.is_certain or (term.is_by_row and leading.is_by_row)) for term in terms)
        return is_certain and len(proposals) == 1

    def _look_for_problem(self, observations: Sequence[Observation], weights: Sequence[float]) -> None:
        verdict, measured = self.verdict, self._measurement
        cause, estimate = estimate_error(observations, weights)
        if measured is not None and measured.error > measured.tolerance:
            verdict.problem, verdict.error = cause or MEASURED, measured.error
        elif verdict.is_measured:  # its few rows may have had equal counts, but any other cause would have shown
            if cause in (SEVERAL, UNCOUNTED, SMOOTHED) and estimate > _ROUGH_ERROR:
                verdict.problem = verdict.problem or cause
        elif estimate > TOLERANCE:
            verdict.problem = verdict.problem or cause

    def _settle(self, observations: Sequence[Observation], weights: Sequence[float], is_cut: bool) -> None:
        verdict = self.verdict
        if verdict.leading is not None:
            verdict.rule = verdict.proposals[0] if len(verdict.proposals) == 1 else None
            if verdict.has_offset:  # only tracing tells the guarded terms from the rest
                verdict.rule = None
            if verdict.rule is None and any(seen.is_compiled for seen in observations):
                verdict.leading = None  # tracing each call would mean running it twice
                if is_cut and distance([seen.guess for seen in observations], weights) > TOLERANCE:
                    verdict.problem = verdict.problem or COMPILED
        verdict.is_settled, verdict.proposals = True, []
