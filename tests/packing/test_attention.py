"""Attention on a packed row, and the call of the variable-length kernel against a reference on the CPU."""

import logging
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from accel_trainer.packing import attention, without_cudnn_attention
from accel_trainer.packing.rows import PackedRow, find_restarts
from accel_trainer.protein import E1Collator, E1ForMaskedLM
from tests.packing.models import call_of, gradient, pad, samples, tiny
from tests.protein.samples import TINY
from tests.support.processes import run_processes
from tests.support.toys import relative_error

LENGTHS = [23, 2, 9, 9, 30]


def dense_attention(query, key, value, offsets, window, scale):
    """With one square mask. Tensors are (tokens, heads, head size)."""
    places = torch.arange(len(query))
    sequence, ahead = torch.bucketize(places, torch.as_tensor(offsets), right=True), places - places[:, None]
    left, right = (len(query) if side < 0 else side for side in window)
    mask = (sequence == sequence[:, None]) & (ahead >= -left) & (ahead <= right)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), value)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(-1, 4), st.integers(-1, 4))
def test_attention_by_sequence_equals_a_square_mask(lengths, left, right):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 3, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    found = attention.SequenceAttention(lengths, torch.device("cpu"))(*inputs, (left, right), 0.7)
    expected = dense_attention(*inputs, np.cumsum(lengths), (left, right), 0.7)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(1, 4), max_size=3)), min_size=1, max_size=4))
def test_rows_are_split_where_their_positions_restart_and_are_put_back(rows):
    real, positions = np.zeros((len(rows), 14), bool), np.ones((len(rows), 14), int)
    for number, (padding, lengths) in enumerate(rows):
        own = [place for length in lengths for place in range(length)]
        real[number, padding : padding + len(own)], positions[number, padding : padding + len(own)] = True, own
    lengths = [length for _, own in rows for length in own]
    if max(lengths, default=0) > 1:
        row = PackedRow(real, find_restarts(positions, real), torch.device("cpu"))
        assert row.lengths == lengths
        assert row.unpack(row.pack(torch.from_numpy(positions))).tolist() == (positions * real).tolist()


class ReferenceKernel:
    """Gives torch's operators for `varlen_attn` a CPU implementation, which checks what the CUDA kernel requires."""

    def __init__(self):
        self.calls, self.fault = 0, None
        varlen._varlen_attn.register_kernel("cpu")(self.forward)
        varlen._varlen_attn_backward.register_kernel("cpu")(self.backward)
        attention.VARLEN_DEVICES.add("cpu")

    def forward(self, query, key, value, starts, key_starts, longest, longest_key, causal, scale, window, *more):
        assert query.dtype == key.dtype == value.dtype == torch.bfloat16 and query.ndim == 3
        assert all(each.stride(-1) == 1 for each in (query, key, value))
        assert starts.dtype == torch.int32 and torch.equal(starts, key_starts) and starts[-1] == len(query)
        assert longest == longest_key == max(end - start for start, end in pairwise(starts.tolist()))
        assert causal == (list(window) == [-1, 0]) and (key.shape[1] == query.shape[1] or more[0])
        if self.fault == "raises":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        self.calls += 1
        window = (-1, -1) if self.fault == "window" else window
        with torch.autocast("cpu", enabled=False):
            output = dense_attention(query.float(), key.float(), value.float(), starts, window, scale)
        output = torch.empty_like(query).copy_(output)
        return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)

    def backward(self, upstream, query, key, value, output, _, starts, *more):
        scale, window = more[-2:]
        inputs, gradients = (query, key, value), []
        with torch.autocast("cpu", enabled=False):
            query, key, value, upstream = (each.float() for each in (*inputs, upstream))
            heads, scale = query.shape[1], scale or query.shape[-1] ** -0.5
            identity = torch.eye(len(query))[:, None].expand(-1, key.shape[1], -1)
            weights = dense_attention(query, key, identity, starts, window, scale)
            key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
            of_weights = torch.einsum("qhd,khd->qhk", upstream, value)
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
            gradients.append(torch.einsum("qhk,khd->qhd", of_scores, key))
            gradients += [torch.einsum("qhk,qhd->khd", *pair) for pair in ((of_scores, query), (weights, upstream))]
        factor = 2 if self.fault == "gradient" else 1
        return tuple(
            torch.empty_like(own).copy_(factor * each.unflatten(1, (own.shape[1], -1)).sum(2))
            for own, each in zip(inputs, gradients, strict=True)
        )


def runs_with_the_reference_kernel():
    kernel, results, messages = ReferenceKernel(), {}, []
    attention.logger.setLevel(logging.INFO)
    attention.logger.addFilter(lambda record: messages.append(record.getMessage()))

    def run(name, model, batch, fault=None, cast=True, forward=None):
        kernel.fault, call = fault, call_of(model, forward=forward)
        with torch.autocast("cpu", torch.bfloat16, enabled=cast):
            call(**batch)
            kernel.calls = 0
            found, expected = call(**batch).loss, model(**batch).loss
        results[name] = kernel.calls, relative_error(gradient(model, found), gradient(model, expected))

    batch, small = pad(samples(LENGTHS)), {"initializer_range": 0.1}
    for kind in "mistral", "esm", "modernbert":
        run(kind, tiny(kind, **small), batch)
    run("e1", E1ForMaskedLM.from_pretrained(TINY), E1Collator()(["MKVLAAGICLLSTQ", "ACD"]))
    model = tiny("mistral", **small)
    run("compiled", model, batch, forward=torch.compile(model, backend="eager"))
    run("fp32", tiny("mistral", **small), batch, cast=False)
    run("dropout", tiny("mistral", attention_dropout=1e-9, **small), batch)
    for fault in "raises", "window", "gradient":
        run(fault, tiny("mistral", **small), batch, fault)
    return results, messages


def test_the_variable_length_kernel_runs_where_it_applies_and_has_matched():
    results, messages = run_processes(runs_with_the_reference_kernel, count=1)[0]
    used = {name for name, (calls, _) in results.items() if calls}
    assert used == {"mistral", "esm", "modernbert", "e1", "compiled"}
    assert all(error < (0.2 if name == "e1" else 0.05) for name, (_, error) in results.items()), results
    assert len(messages) == 3 and "Ampere" in messages[0] and "differs from SDPA" in messages[1]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mistral", "esm"])
def test_the_variable_length_kernel_on_cuda(kind, caplog):
    caplog.set_level(logging.INFO)
    model = tiny(kind, initializer_range=0.1).cuda()
    batch = {key: value.cuda() for key, value in pad(samples(LENGTHS)).items()}
    with torch.autocast("cuda", torch.bfloat16):
        found, expected = call_of(model).loss_only(**batch)["loss"], model(**batch).loss
    assert relative_error(gradient(model, found), gradient(model, expected)) < 0.05
    assert "with variable-length attention" in caplog.text


def test_cudnn_is_left_out_unless_the_user_chose_it():
    def enabled():
        with without_cudnn_attention():
            return cuda.cudnn_sdp_enabled()

    assert not enabled() and cuda.cudnn_sdp_enabled()
    for chosen in [SDPBackend.CUDNN_ATTENTION], [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]:
        with sdpa_kernel(chosen):
            assert enabled()
    with sdpa_kernel(SDPBackend.MATH):
        assert not enabled() and not cuda.cudnn_sdp_enabled()
