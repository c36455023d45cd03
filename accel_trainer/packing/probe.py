"""The start-up comparison for transformers models: which way of packing gives the padded batch's result, if any.

It runs on three short rows made for the purpose. The job's first batch may have one row or no padding, and differs
between processes.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from accel_trainer.integrations.packing import BOUNDARY_ARGUMENTS, IGNORED_LABEL, Transformer
from accel_trainer.integrations.packing_attention import PACKED_MASK_NAME, UnsupportedAttention
from accel_trainer.integrations.packing_layers import forward_of, replaced_forward
from accel_trainer.packing.attention import choose_varlen_dtype
from accel_trainer.packing.batch import TokenBatch
from accel_trainer.packing.comparison import (
    DIFFERS,
    NOT_BY_TOKEN,
    Verdicts,
    at_tokens,
    comparison_mode,
    describe_difference,
    loss_in,
    relative_difference,
    tensors_in,
    tolerance,
)
from accel_trainer.packing.loss import LogitTransform, at_least_fp32
from accel_trainer.packing.passes import Loss, PackedPass, Separation

_WIDTH = 12
_OWN_ATTENTION = "its layers do not use transformers' attention interface"
_MIXES_TOKENS = f"{DIFFERS} depend on the other samples in it, as with convolutions or recurrent layers"


def choose_pass(transformer: Transformer, call: TokenBatch, pack: bool, verdicts: Verdicts) -> PackedPass | str:
    """A way to run calls with the arguments of `call`, or the reason why there is none, to follow "because".

    With `pack` it must be our attention. Without, the rows come packed, and the model's own way is tried as well.
    """
    if pack and (reason := transformer.reason_not_to_pack()):
        return reason
    if pack:
        ways = [PackedPass(transformer, Separation.OUR_ATTENTION, rule) for rule in transformer.position_rules()]
    else:
        # A job that is right as it is keeps its bits. With a mask it seldom is, and three rows would not prove it.
        order = [Separation.OUR_ATTENTION, Separation.MODEL_WITHOUT_CACHE]
        if call.has("position_ids"):
            order.insert(len(order) if call.has("attention_mask") else 0, Separation.MODEL_AS_CALLED)
        ways = [PackedPass(transformer, separation, transformer.position_rules()[0]) for separation in order]
    with comparison_mode(transformer.module, call.device, keep_autocast=transformer.needs_16_bits):
        chosen = _Probe(transformer, call, pack, verdicts).first_that_matches(ways)
    if isinstance(chosen, PackedPass):
        chosen.varlen_dtype = choose_varlen_dtype(set(chosen.shapes), call.device)
    return chosen


class _Probe:
    def __init__(self, transformer: Transformer, call: TokenBatch, pack: bool, verdicts: Verdicts) -> None:
        self._transformer, self._call, self._verdicts = transformer, call, verdicts
        self._module = transformer.module
        self._real = _real_tokens(transformer, call, pack)
        self._batch = self._read(_probe_arguments(transformer, call, self._real, pack))
        # The same batch with another first row. No other row's outputs may notice.
        name = "input_ids" if call.has("input_ids") else "inputs_embeds"
        tokens = self._batch.arguments[name]
        self._changed = self._read({**self._batch.arguments, name: torch.cat([tokens[:1].flip(1), tokens[1:]])})
        self._other_rows = torch.from_numpy(self._real & (np.arange(len(self._real)) > 0)[:, None])
        self._expected: list[Any] = []

    def first_that_matches(self, ways: list[PackedPass]) -> PackedPass | str:
        if problem := self._attempt(self._run_padded):
            return f"a small padded batch could not be made for it: {problem}"
        if self._attempt(lambda: self._spreads_nan(ways[0])) == _MIXES_TOKENS:
            return _MIXES_TOKENS
        problems: dict[Separation, str] = {}
        for way in ways:
            problem = self._attempt(partial(self._compare, way))
            if problem is None:
                return self._with_cheapest_loss(way)
            problems.setdefault(way.separation, problem)
        problem = problems.get(Separation.MODEL_AS_CALLED) or problems[Separation.OUR_ATTENTION]
        return problem if problem.startswith(DIFFERS) else self._outputs_by_row() or problem

    def _outputs_by_row(self) -> str | None:
        """The likely cause of whatever went wrong, if the model has an output for a whole row."""
        output = self._expected[0]
        if not isinstance(output, Mapping):
            return None
        if output.get("pooler_output") is not None:
            return f"{NOT_BY_TOKEN} (add_pooling_layer=False removes an unused one)"
        if output.get("start_logits") is not None:
            return "its loss is a softmax over a row's tokens, as in question answering"
        return NOT_BY_TOKEN if getattr(output.get("logits"), "ndim", 3) == 2 else None

    def _attempt(self, comparison: Callable[[], str | None]) -> str | None:
        try:
            problem = comparison()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a model that we have never seen makes of a packed row
            text = str(error).strip().partition("\n")[0]
            problem = text if isinstance(error, UnsupportedAttention) else f"it raises {type(error).__name__}: {text}"
            if PACKED_MASK_NAME in text:
                problem = _OWN_ATTENTION
            elif isinstance(error, TypeError) and "position_ids" in text and self._transformer.is_wrapped:
                problem = "its forward does not take position_ids (add that argument, and pass it on to the model)"
            if callable(reset := getattr(self._module, "reset_iter_state", None)):  # FSDP was left in mid-pass
                reset()
        return self._verdicts.first_problem(problem)

    def _read(self, arguments: Mapping[str, Any]) -> TokenBatch:
        batch = TokenBatch.read(self._transformer, arguments)
        assert batch is not None
        return batch

    def _forward(self, /, **arguments: Any) -> Any:
        """A user's module may return only a loss, which hardly shows a leak. So its model's outputs are added."""
        if not self._transformer.is_wrapped:
            return self._module(**arguments)
        inner: list[Tensor] = []
        with self._transformer.model.register_forward_hook(lambda _, __, output: inner.extend(tensors_in(output))):
            return self._module(**arguments), [each for each in inner if each.ndim > 2]

    def _padded(self, batch: TokenBatch) -> Any:
        arguments = {name: value for name, value in batch.arguments.items() if name not in BOUNDARY_ARGUMENTS}
        return self._forward(**{**arguments, **batch.reachable_labels()})

    def _run_padded(self) -> None:
        self._expected = [self._padded(self._batch), self._padded(self._changed)]

    def _packed(self, way: PackedPass, batch: TokenBatch) -> Any:
        def with_mask(**arguments: Any) -> Any:
            return self._forward(**arguments, attention_mask=torch.ones_like(arguments["position_ids"]))

        keeps_mask = way.separation is Separation.MODEL_AS_CALLED and self._call.has("attention_mask")
        return way.outputs(with_mask if keeps_mask else self._forward, batch)

    def _compare(self, way: PackedPass) -> str | None:
        found = [tensors_in(self._packed(way, batch)) for batch in (self._batch, self._changed)]
        expected = [tensors_in(output) for output in self._expected]
        real = torch.from_numpy(self._real)
        if way.separation is Separation.OUR_ATTENTION and not way.shapes:
            return _OWN_ATTENTION
        if not any(each.shape[:2] == real.shape for each in expected[0]) and not self._transformer.is_wrapped:
            return NOT_BY_TOKEN
        limit = tolerance(self._module, self._call.device, expected[0])
        if problem := describe_difference(found[0], expected[0], real, limit):
            return problem
        # A small leak hides in the rounding of 16 bits or of a new model, but not in two passes of the same shape.
        # Experts get other numbers of tokens in the two, so their rounding differs too.
        packed_change, padded_change = (_change(a, b, self._other_rows) for a, b in (found, expected))
        if not self._transformer.has_experts and packed_change > max(10 * padded_change, 1e-6):
            return f"{DIFFERS} depend on the other samples in it"
        return None

    def _spreads_nan(self, way: PackedPass) -> str | None:
        """A NaN in the first sample shows any path to the others, even one whose weights are still tiny or zero."""
        embeddings = self._transformer.model.get_input_embeddings()
        forward, width = forward_of(embeddings), self._real.shape[1]

        def poisoned(*args: Any, **kwargs: Any) -> Tensor:
            embedded = forward(*args, **kwargs).clone()
            embedded[0, :width] = torch.nan  # the first sample, in the padded batch and in the packed row
            return embedded

        def stays_finite(output: Any) -> bool:
            per_token = [each for each in tensors_in(output) if each.shape[:2] == self._real.shape]
            return all(at_tokens(each, self._other_rows).isfinite().all() for each in per_token)

        # A masked score of the model's own attention would pass the NaN on too.
        ours = replace(way, separation=Separation.OUR_ATTENTION)
        with replaced_forward(embeddings, poisoned):
            padded, packed = self._padded(self._batch), ours.outputs(self._forward, self._batch)
        return _MIXES_TOKENS if ours.shapes and stays_finite(padded) and not stays_finite(packed) else None

    # The loss

    def _with_cheapest_loss(self, way: PackedPass) -> PackedPass:
        transformer, batch = self._transformer, self._batch
        if way.separation is Separation.MODEL_AS_CALLED or transformer.output_layer is None:
            return way
        if not batch.has_token_labels() or transformer.changes_loss(batch.arguments):
            return way
        if self._attempt(self._loss_is_cross_entropy):
            return way
        classes = self._logits(self._expected[0]).shape[-1]
        can_chunk = not self._attempt(self._logits_are_the_layers)
        for loss in (Loss.CHUNKED, Loss.AT_TARGETS) if can_chunk else (Loss.AT_TARGETS,):
            candidate = replace(way, loss=loss, classes=classes)
            if not self._attempt(partial(self._compare_loss, candidate)):
                candidate.last_block_at_targets = not self._attempt(partial(self._compare_last_block, candidate))
                return candidate
        return way

    def _compare_last_block(self, way: PackedPass) -> str | None:
        """By what reaches the output layer, since a new model's loss hardly depends on that."""
        transformer, layer = self._transformer, self._transformer.output_layer
        if way.separation is not Separation.OUR_ATTENTION or transformer.has_experts or layer is None:
            return "it does not apply"
        hidden: list[Tensor] = []
        with layer.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
            for is_on in (False, True):
                replace(way, last_block_at_targets=is_on).mean_loss(self._module, self._batch)
        is_target = torch.from_numpy(self._batch.targets[self._real] != IGNORED_LABEL)[None]
        limit = tolerance(self._module, self._call.device, hidden)
        return describe_difference(hidden[1:], hidden[:1], is_target, limit)

    def _logits(self, output: Any) -> Tensor:
        return output["logits"] if isinstance(output, Mapping) else output[1]

    def _loss_is_cross_entropy(self) -> str | None:
        """On the model's own logits, so that even a small added term shows."""
        output = self._expected[0]
        loss = loss_in(output)
        if loss is None or getattr(output, "aux_loss", None) is not None:
            return "its loss has other terms"
        targets = torch.from_numpy(self._batch.targets).flatten()
        plain = functional.cross_entropy(at_least_fp32(self._logits(output).cpu()).flatten(0, 1), targets)
        limit = max(1e-5, 2 * torch.finfo(loss.dtype).eps)
        return None if relative_difference(plain, loss) <= limit else "its loss is not the mean cross-entropy"

    def _logits_are_the_layers(self) -> str | None:
        """With large made-up logits, since a new model's are too small for a cap to show."""
        transformer, layer = self._transformer, self._transformer.output_layer
        assert layer is not None
        if transformer.has_parameters_after_output_layer():
            return "it has parameters after its output layer"
        forward, made_up = layer.forward, []

        def large_logits(hidden: Tensor) -> Tensor:
            logits = forward(hidden)
            ramp = torch.linspace(-60, 60, logits.shape[-1], device="cpu").to(logits.device, logits.dtype)
            made_up.append(ramp.expand_as(logits))
            return made_up[-1].clone()

        with replaced_forward(layer, large_logits):
            found = self._logits(self._padded(self._batch))
        expected = LogitTransform(*transformer.logit_scale_and_cap())(made_up[0])
        limit = max(1e-5, 4 * max(torch.finfo(each.dtype).eps for each in (found, expected)))
        same = len(made_up) == 1 and found.shape == expected.shape and relative_difference(found, expected) <= limit
        return None if same else "it changes its output layer's result"

    def _compare_loss(self, way: PackedPass) -> str | None:
        expected = loss_in(self._expected[0])
        assert expected is not None
        difference = relative_difference(way.mean_loss(self._module, self._batch)["loss"], expected)
        return (
            None
            if difference <= tolerance(self._module, self._call.device, tensors_in(self._expected[0]))
            else "its loss differs"
        )


def _change(before: list[Tensor], after: list[Tensor], chosen: Tensor) -> float:
    """How much the per-token outputs differ at the chosen tokens."""
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if a.shape[:2] == chosen.shape]
    return max((relative_difference(at_tokens(b, chosen), at_tokens(a, chosen)) for a, b in pairs), default=0.0)


def _real_tokens(transformer: Transformer, call: TokenBatch, pack: bool) -> np.ndarray:
    """A full row, one padded on the left and one on the right, as far as the model and the call allow."""
    width = min(_WIDTH, transformer.max_length or _WIDTH)
    real = np.ones((3, width), bool)
    if transformer.takes("attention_mask") and (pack or call.has("attention_mask")):
        real[1, : width // 4] = False
        real[2, width - width // 3 :] = False
    return real


def _probe_arguments(transformer: Transformer, call: TokenBatch, real: np.ndarray, pack: bool) -> dict[str, Any]:
    """The arguments of `call`, for a batch whose real tokens are `real`."""
    generator = np.random.default_rng(0)
    rows, width = real.shape
    # Arguments that we do not know take their values from the call's own tokens and rows.
    sources = np.resize(np.flatnonzero(call.real) if call.real.any() else [0], real.size)
    arguments: dict[str, Any] = {}
    for name, value in call.arguments.items():
        if isinstance(value, Tensor) and value.shape[:2] == call.shape:
            value = value.detach().flatten(0, 1)[torch.from_numpy(sources).to(value.device)].unflatten(0, real.shape)
        elif isinstance(value, Tensor) and value.shape[:1] == call.shape[:1] and name not in BOUNDARY_ARGUMENTS:
            value = value.detach()[torch.arange(rows, device=value.device) % len(value)]
        arguments[name] = value
    for name in ("attention_mask", *transformer.needs_padded_layout(call.arguments)):
        arguments.pop(name, None)
    if "use_cache" in call.arguments and not pack:
        arguments["use_cache"] = call.arguments["use_cache"]

    made: dict[str, np.ndarray] = {}
    words = np.setdiff1d(
        np.arange(min(transformer.vocabulary_size, 4096)), [transformer.pad_token or 0, transformer.mask_token or 0]
    )
    if call.has("input_ids"):
        ids = generator.choice(words, real.shape)
        if transformer.mask_token is not None:  # some models count these in each row
            ids[1, width // 2 :: 2] = transformer.mask_token
        made["input_ids"] = np.where(real, ids, max(transformer.pad_token or 0, 0) % transformer.vocabulary_size)
    if not real.all():
        made["attention_mask"] = real.astype(np.int64)
    if call.has("position_ids"):
        made["position_ids"] = np.maximum(real.cumsum(axis=1) - 1, 0) + transformer.first_position
    if call.has("seq_idx"):
        made["seq_idx"] = np.zeros(real.shape, np.int32)
    for name in ("labels", "shift_labels"):
        if call.has_token_labels(name):
            own = np.setdiff1d(call.host(name), [IGNORED_LABEL])
            classes = words if transformer.is_language_model else own if len(own) else [0]
            made[name] = np.where(
                real & (generator.random(real.shape) < 0.6), generator.choice(classes, real.shape), IGNORED_LABEL
            )
    return arguments | {name: torch.from_numpy(array).to(call.device) for name, array in made.items()}
