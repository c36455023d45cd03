"""The figures behind the logged `mfu`."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from accel_trainer.integrations.flops import flops_per_token
from accel_trainer.protein import E1Collator, E1ForMaskedLM
from accel_trainer.tracking.peaks import peak_flops, peak_flops_by_name
from tests.packing.models import pad, samples, tiny
from tests.protein.samples import TINY
from tests.support.toys import mlp


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "esm", "e1"])
def test_the_estimate_agrees_with_torchs_count(kind):
    model = E1ForMaskedLM.from_pretrained(TINY) if kind == "e1" else tiny(kind)
    batch = E1Collator()(["A" * 26]) if kind == "e1" else pad(samples([30]))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it does not see the fused kernel
        model(**batch).loss.backward()
    assert 30 * flops_per_token(model, 30) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_windows_and_frozen_weights_count_less_and_other_models_get_no_figure():
    assert flops_per_token(tiny("mistral"), 100) == flops_per_token(tiny("llama"), 16)
    model = tiny("llama")
    assert flops_per_token(tiny("llama").requires_grad_(False), 0) == flops_per_token(model, 0) * 4 / 6
    assert [flops_per_token(each, 9) for each in (mlp(), tiny("mixtral"), tiny("convolutions"))] == [None] * 3


def test_a_device_is_found_by_its_whole_name():
    assert peak_flops_by_name("NVIDIA H100 80GB HBM3", "bf16") == 989e12
    assert peak_flops_by_name("NVIDIA A100-SXM4-40GB", "tf32") == 156e12
    for name in "NVIDIA RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA H100 80GB HBM3 MIG 3g.40gb":
        assert peak_flops_by_name(name, "bf16") is None
    assert peak_flops(torch.device("cpu"), "bf16") is None


def test_the_peak_in_fp32_follows_the_tf32_setting(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100 80GB PCIe")
    assert peak_flops(torch.device("cuda"), "no") == 19.5e12
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert peak_flops(torch.device("cuda"), "no") == 156e12
    finally:
        matmul.fp32_precision = before
