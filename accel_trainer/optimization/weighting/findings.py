"""From the terms of watched losses to a rule for their weight, or to the reason why there is none."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch

from accel_trainer.means import Scalar
from accel_trainer.optimization.weighting.rules import IGNORED_LABEL, SAMPLES, Rule
from accel_trainer.optimization.weighting.terms import BatchView, Kind, Origin, Term
from accel_trainer.optimization.weighting.tracing import FIRST_POSITION, LossTracer

TOLERANCE = 1e-3  # a smaller relative error of the gradient is no finding

SUM, SEVERAL, NONLINEAR, PAIRS, COMPILED, MEASURED = "sum", "several", "nonlinear", "pairs", "compiled", "measured"
UNCOUNTED, SMOOTHED = "uncounted", "smoothed"
_AVOID_THE_CUT = "or run the batch uncut, on one process without micro-batches"
PROBLEMS = {
    SUM: "it is a sum and not a mean, so its gradient shrinks with the number of parts. Return the mean instead, for "
    "instance with reduction='mean', and do not multiply it by the batch size",
    SEVERAL: "it adds up means over different counts, so no one weight suits all of its terms. Divide each term by "
    f"its count over the whole batch, which Trainer.global_sum gives (see docs/losses.md), {_AVOID_THE_CUT}",
    NONLINEAR: "it is a nonlinear function of sums over the batch, such as a square root or a ratio. Compute it for "
    f"each sample and take the mean of those, {_AVOID_THE_CUT}",
    PAIRS: "it compares samples with each other or uses a statistic of the batch, and sees only the samples of one "
    "micro-batch. Remove the micro-batch limit, and on several processes collect the other samples with "
    "Trainer.gather_rows",
    UNCOUNTED: "it is divided by a count that is 0 in some micro-batches where its sum is not, so those are left out. "
    f"Divide by the count over the whole batch, which Trainer.global_sum gives (see docs/losses.md), {_AVOID_THE_CUT}",
    SMOOTHED: "it is divided by a count plus a constant, which each part of the batch adds again. Divide by "
    f"count.clamp(min=1) instead, {_AVOID_THE_CUT}",
    COMPILED: "it is a mean over a count that is made inside compiled code. Return that count from the model as "
    "'weight', or set compile=false",
    MEASURED: "no weight makes its parts add up to the whole; the samples may affect each other. If it is a mean over "
    f"one count, return Mean(loss, count) from compute_loss, {_AVOID_THE_CUT}",
}


@dataclass(frozen=True)
class SeenTerm:
    """A term of one micro-batch's loss, on the host."""

    name: str  # tells it from the loss's other terms
    kind: Kind
    count: float
    size: float  # its absolute value in the loss
    is_by_row: bool  # a mean over all elements of a tensor with one row for each sample
    mixes_samples: bool
    may_compare_samples: bool  # a shape suggests it, which in one micro-batch may be chance
    rule: Rule | None  # a rule that gave `count` on this batch
    is_certain: bool  # the rule follows from the operations, and not only from equal numbers
    is_divided_by_number: bool  # a sum divided by a Python number, which may or may not be a count
    is_times_samples: bool  # see `Term`
    is_times_dimension: bool  # that factor is also the size of another dimension
    count_offset: float  # a constant that is included in `count`


@dataclass(frozen=True)
class Observation:
    """One watched micro-batch. Processes exchange these, so that all come to the same verdict."""

    samples: int
    guess: float  # its weight by the first guess
    terms: tuple[SeenTerm, ...] = ()
    has_own_weight: bool = False
    is_compiled: bool = False
    is_empty: bool = False  # the loss stands for no loss, as `logits.sum() * 0` does
    floor: float = 0  # the least that all of its means are divided by; 0 if there is no such number
    has_offset: bool = False  # beside means with such a floor, the loss has a constant or a penalty on the weights
    divides_by_read: bool = False  # by a count that Python has read
    # A plain 0 may be a true result, such as an error rate from Python. It is empty only beside a known leading term.
    is_constant: bool = False
    has_rows: bool = True  # each tensor of the batch has as many rows as there are samples
    has_branch: bool = False  # see `LossTracer`

    def term(self, name: str) -> SeenTerm | None:
        return next((term for term in self.terms if term.name == name and term.kind is Kind.MEAN), None)


@dataclass(frozen=True)
class LeadingTerm:
    """The term whose count is the loss's weight.

    The count is scaled by `numerator / denominator`, its ratio to the first guess on the first batch. Only the ratios
    of weights matter, and wherever that guess is right, this gives its very numbers, and with them the same bits.
    """

    name: str
    is_by_row: bool
    numerator: float = 1
    denominator: float = 1

    def scale(self, count: Scalar) -> Scalar:
        if self.numerator != 1:
            count = count * self.numerator
        return count if self.denominator == 1 else count / self.denominator

    def count_in(self, seen: Observation) -> float | None:
        if (term := seen.term(self.name)) is None:
            return 0 if seen.is_empty or (seen.terms and not any(term.size for term in seen.terms)) else None
        # The first dimension may have had the samples' size by chance, and another hold them.
        is_by_sample = term.is_by_row or (seen.samples and term.count and term.count % seen.samples == 0)
        return seen.samples if self.is_by_row and is_by_sample else term.count

    def weight_of(self, seen: Observation) -> float:
        count = self.count_in(seen)
        return seen.guess if count is None else float(self.scale(count))

    def weight_in(self, terms: Sequence[Term]) -> Scalar | None:
        """Like `weight_of`, but without reading from the device."""
        if terms and _are_times_0(terms):
            return 0
        for name, term in _named(terms):
            if name == self.name and term.kind is Kind.MEAN:
                return self.scale(term.count())
        return None

    def rule_for(self, seen: Observation) -> Rule | None:
        if (term := seen.term(self.name)) is None:
            return None
        return SAMPLES if self.is_by_row and term.is_by_row else term.rule


def observe(
    tracer: LossTracer, loss: Any, terms: Sequence[Term], samples: int, guess: Rule, guessed: Scalar, is_packed: bool
) -> Observation:
    """Bring what the tracer saw to the host. `guessed` is the weight by the rule `guess`."""
    if _are_times_0(terms) and isinstance(loss, torch.Tensor) and loss.numel() == 1 and not loss.item():
        is_constant = not terms and not loss.requires_grad
        return Observation(
            samples, float(guessed), is_compiled=tracer.saw_compiled_loss, is_empty=True, is_constant=is_constant
        )
    seen = []
    for name, term in _named(terms):
        if Origin.BATCH | Origin.PARAMETERS not in term.origin:
            continue  # such as a penalty on the weights, which is the same in every part of the batch
        if term.kind is Kind.SUM and term.origin & Origin.SAMPLE_MEAN:
            term = replace(term, kind=Kind.MEAN, number=samples, shape=(samples,))
        kind, count = term.kind, float(term.count())
        is_scaled_to_mean = samples > 1 and math.isclose(
            abs(float(term.scale)), 1 / samples
        )  # `total * (1 / len(batch))`
        if kind is Kind.SUM and (term.origin & Origin.AVERAGED or is_scaled_to_mean):
            kind = Kind.UNKNOWN
        if kind is Kind.MEAN and _has_unrelated_divisor(term, count, tracer.samples):
            kind = Kind.UNKNOWN
        rule, is_certain = _rule_for(term, count, tracer) if kind is Kind.MEAN else (None, False)
        if rule is None and (is_packed or tracer.saw_compiled_loss) and count == float(guessed):
            rule, is_certain = guess, is_packed  # packing rearranges the labels, but keeps their number
        size = abs(float(term.reduced) * float(term.scale))
        is_by_row = term.shape is not None and (term.shape or (1,))[0] == samples and not term.origin & Origin.SELECTED
        mixes, compares = Origin.MIXED in term.origin, Origin.PAIRS in term.origin
        by_number = term.shape is None and not term.divisors and not tracer.numbers_read
        size = size if math.isfinite(size) else 0
        mixes, compares = mixes and samples > 1, compares or (mixes and samples == 1)
        factor = term.is_times_samples, samples in (term.shape or ())[1:]
        offset = term.number * sum(divisor.offset for divisor in term.divisors)
        seen.append(
            SeenTerm(name, kind, count, size, is_by_row, mixes, compares, rule, is_certain, by_number, *factor, offset)
        )
    of_batch = [term for term in terms if Origin.BATCH | Origin.PARAMETERS in term.origin]
    floors = {term.floor for term in of_batch}
    has_offset = len(of_batch) < len(terms) or any(term.has_offset for term in terms)
    floor = floors.pop() if len(floors) == 1 and not (has_offset and tracer.saw_compiled_loss) else 0
    return Observation(
        samples,
        float(guessed),
        tuple(seen),
        is_compiled=tracer.saw_compiled_loss,
        has_rows=tracer.has_rows,
        has_branch=tracer.has_branch,
        floor=floor,
        has_offset=has_offset and floor > 0,
        divides_by_read=tracer.arithmetic.divides_by_read,
    )


def choose_leading_term(observations: Sequence[Observation]) -> LeadingTerm | None:
    """A term that the first guess counts rightly, or else the largest. None if most of the loss is no mean."""
    for seen in sorted(observations, key=lambda seen: not (seen.guess and any(term.size for term in seen.terms))):
        means = [term for term in seen.terms if term.kind is Kind.MEAN]
        total = sum(term.size for term in seen.terms)
        if not means or sum(term.size for term in means) < total / 2:
            continue
        large = [term for term in means if term.size >= total / 10] or means
        term = max(large, key=lambda term: ((seen.samples if term.is_by_row else term.count) == seen.guess, term.size))
        # A loop over the rows or over chunks gives equal terms, of which only the first is in every micro-batch.
        term = next(each for each in means if _are_alike(each, term))
        is_by_row = all(same.is_by_row for other in observations if (same := other.term(term.name)) is not None)
        count = seen.samples if is_by_row else term.count
        if not (count and seen.guess and float(count).is_integer()):
            return LeadingTerm(term.name, is_by_row)
        ratio = Fraction(int(seen.guess), int(count))
        return LeadingTerm(term.name, is_by_row, ratio.numerator, ratio.denominator)
    return None


def estimate_error(observations: Sequence[Observation], weights: Sequence[float]) -> tuple[str | None, float]:
    """The main reason why these parts of a batch do not add up, and a rough relative error of their gradient.

    The estimate takes each term's share of the loss for its share of the gradient.
    """
    total = sum(term.size for seen in observations for term in seen.terms)
    errors: dict[str, float] = defaultdict(float)
    # If only some parts have a row for each sample, that is chance, and the rows may be time steps.
    knows_rows = len({seen.has_rows for seen in observations if seen.samples > 1}) < 2
    for name in dict.fromkeys(term.name for seen in observations for term in seen.terms):
        parts = [(seen, term) for seen in observations for term in seen.terms if term.name == name]
        kinds, share = {term.kind for _, term in parts}, sum(term.size for _, term in parts) / (total or 1)
        several = [(seen, term) for seen, term in parts if seen.samples > 1] or parts
        if kinds == {Kind.NONLINEAR}:
            errors[NONLINEAR] += share / 2
        elif knows_rows and any(term.mixes_samples for _, term in parts):
            errors[PAIRS] += (share if total else 1) / 2
        elif all(term.may_compare_samples for _, term in several) and (len(parts) > 1 or several[0][0].samples > 1):
            errors[PAIRS] += (share or 1) / 2  # with one sample in a part, such a loss is 0
        elif kinds == {Kind.SUM} or (kinds == {Kind.MEAN} and (_is_scaled_sum(parts) or _is_times_samples(parts))):
            errors[SUM] += share / 2
        elif kinds == {Kind.MEAN} and len(parts) == len(observations):
            by_row = all(term.is_by_row for _, term in parts)
            counts = [seen.samples if by_row else term.count for seen, term in parts]
            errors[SEVERAL] += share * distance(counts, weights)
            errors[UNCOUNTED] += sum(term.size for seen, term in parts if not (term.count or seen.floor)) / (total or 1)
            errors[SMOOTHED] += share * sum(abs(term.count_offset) for _, term in parts[1:]) / (sum(counts) or 1)
        elif kinds == {Kind.MEAN} and all(_is_optional(term, seen) for seen, term in parts):
            errors[SEVERAL] += share * distance(
                [getattr(seen.term(name), "count", 0) for seen in observations], weights
            )
    return (max(errors, key=errors.__getitem__), sum(errors.values())) if any(errors.values()) else (None, 0.0)


def may_have_several_counts(observations: Iterable[Observation]) -> bool:
    """Whether a later batch may show several counts: terms count different things, or a branch may add a term."""
    for seen in observations:
        means = [term for term in seen.terms if term.kind is Kind.MEAN]
        counted = {SAMPLES if term.is_by_row else term.rule and replace(term.rule, factor=1) for term in means}
        if (len(means) > 1 and len(counted) > 1) or seen.has_branch:
            return True
    return False


def distance(counts: Sequence[float], weights: Sequence[float]) -> float:
    """How differently two lists share out a whole: 0 if they are proportional, and at most 2."""
    if not sum(counts) or not sum(weights):
        return 0.0
    return sum(abs(count / sum(counts) - weight / sum(weights)) for count, weight in zip(counts, weights, strict=True))


def _named(terms: Iterable[Term]) -> Iterable[tuple[str, Term]]:
    seen = Counter[str]()
    for term in terms:
        seen[term.operation] += 1
        yield f"{term.operation} {seen[term.operation]}", term


def _are_times_0(terms: Iterable[Term]) -> bool:
    return all(type(term.scale) is float and not term.scale and term.operation in ("sum", "mean") for term in terms)


def _are_alike(first: SeenTerm, second: SeenTerm) -> bool:
    def key(term: SeenTerm) -> tuple[Any, ...]:
        return term.name.partition(" ")[0], term.count, term.is_by_row, term.rule

    return first is second or key(first) == key(second)


def _is_optional(term: SeenTerm, seen: Observation) -> bool:
    """A term that only some parts have, and that is not one of a loop's."""
    others = [each for each in seen.terms if each is not term]
    return seen.has_branch and bool(others) and not any(_are_alike(each, term) for each in others)


def _is_times_samples(parts: list[tuple[Observation, SeenTerm]]) -> bool:
    """As in `losses.mean() * len(batch)`. Among parts of one size, the factor must be unlikely to be a constant."""
    sizes = {seen.samples for seen, _ in parts}
    is_unusual = min(sizes) >= 8 and min(sizes) % 5 != 0 and not any(term.is_times_dimension for _, term in parts)
    return all(term.is_times_samples for _, term in parts) and (len(sizes) > 1 or is_unusual)


def _is_scaled_sum(parts: list[tuple[Observation, SeenTerm]]) -> bool:
    """As in `errors.sum() / 1000`: the divisor is the same in all parts, and does not follow their sizes."""
    if len(parts) < 2 or not all(term.is_divided_by_number and term.count == parts[0][1].count for _, term in parts):
        return False
    return any(seen.samples != parts[0][0].samples or term.count % seen.samples for seen, term in parts)


def _has_unrelated_divisor(term: Term, count: float, samples: int) -> bool:
    """A tensor that was not computed from this micro-batch may be a constant, or a count over all processes."""
    if any(divisor.origin & Origin.BATCH or divisor.targets is not None for divisor in term.divisors):
        return False
    return bool(term.divisors) and count % samples != 0


def _rule_for(term: Term, count: float, tracer: LossTracer) -> tuple[Rule | None, bool]:
    samples, tensors = tracer.samples, {path: tensor for path, tensor in tracer.batch_tensors if path is not None}
    if not term.divisors:
        if term.origin & Origin.SELECTED or (term.shape is None and tracer.numbers_read):
            return None, False
        if term.shape is None and count != samples and not tracer.saw_compiled_loss:
            return None, False  # `labels.numel()` and a sum of lengths look alike until a batch has padding
        if term.shape is None and count % samples == 0:  # `total / len(batch)`
            return replace(SAMPLES, factor=count // samples), False
        for size in (count, *(term.shape or ())[:1]):
            for path, tensor in reversed(tensors.items()):
                for dims in range(1, tensor.ndim + 1):
                    if size and math.prod(tensor.shape[:dims]) == size != samples:
                        return Rule("size", path, dims=dims, factor=count / size), False
        return (replace(SAMPLES, factor=count // samples) if count % samples == 0 else None), False
    if len(term.divisors) > 1:
        return None, False

    divisor = term.divisors[0]
    if divisor.view is not None and (shifted := _shift_of(divisor.view, tensors[divisor.view.path])) is not None:
        rule = Rule("sum", divisor.view.path, shifted, factor=term.number)
        if divisor.ignored is not None:
            weights = None if divisor.class_weights is None else tuple(divisor.class_weights.tolist())
            rule = replace(rule, kind="targets", ignored=divisor.ignored, class_weights=weights)
        found = rule.count(tensors[rule.path], samples)
        if found is not None and math.isclose(float(found), count, rel_tol=1e-5):
            return rule, True
    # One computed class for each sample, as in `targets.argmax(1)`, with no sign that any is ever ignored.
    is_plain = divisor.ignored == IGNORED_LABEL and divisor.class_weights is None and ("labels",) not in tensors
    if is_plain and divisor.targets == (samples,) and not divisor.origin & (Origin.MASKED | Origin.SELECTED):
        return (SAMPLES if count == samples else None), False
    return None, False


def _shift_of(view: BatchView, source: torch.Tensor) -> bool | None:
    """Whether the view lacks the first position of each row. None if it is neither that nor the whole tensor."""
    positions = view.positions().flatten()
    positions = (positions[positions >= FIRST_POSITION] - FIRST_POSITION).sort().values
    whole = torch.arange(source.numel(), device="cpu").view(source.shape)
    if torch.equal(positions, whole.flatten()):
        return False
    return True if source.ndim > 1 and torch.equal(positions, whole[..., 1:].flatten()) else None
