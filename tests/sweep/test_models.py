"""A part of `benchmarks/model_sweep.py`: one case for each way in which a model's loss can be made."""

import importlib
import sys

import pytest

from accel_trainer import Trainer, set_seed
from tests.checks.jobs import warnings_logged
from tests.checks.test_run_check import failures
from tests.support.processes import ROOT
from tests.support.toys import pad, settings, texts

EXPECTED = {
    "BartForCausalLM": "exact",  # its labels are already shifted
    "MixtralForCausalLM": "exact",  # its balancing loss is too small to be a finding
    "BertForQuestionAnswering": "exact",
    "BertForPreTraining": "reported",
    "T5ForConditionalGeneration": "exact",
    "SegformerForSemanticSegmentation": "exact",
    "ViTForMaskedImageModeling": "exact",
    "Wav2Vec2ForCTC": "exact",
    "CLIPModel": "reported",
    "LlamaForCausalLM with prompt tuning": "exact",
}


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    return importlib.import_module("model_sweep")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stock_model_is_exact_or_reported_and_resumes_and_exports(sweep, name):
    (case,) = [case for case in sweep.CASES if case.name == name]
    result = sweep.run_case(case)
    assert result["ok"] and result["loss"] == EXPECTED[name], result


def test_the_docs_give_the_size_of_the_sweep(sweep):
    classes = {case.model_class for case in sweep.CASES}
    assert len(classes) >= 60
    assert f"{len(sweep.CASES)} cases of {len(classes)} classes" in (ROOT / "docs" / "checks.md").read_text()


def test_dynamic_rope_is_reported_once_it_has_rescaled_and_fails_the_resume_check():
    import transformers

    def trainer(lengths, **run):
        set_seed(0)
        sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        config = transformers.LlamaConfig(
            **sizes, num_attention_heads=2, max_position_embeddings=8, rope_parameters=rope
        )
        options = settings(run=run, data={"batch_size": 1, "shuffle": False})
        return Trainer(transformers.LlamaForCausalLM(config), texts(lengths), config=options, collate_fn=pad)

    with warnings_logged() as warnings:
        trainer([8, 5]).fit()
        assert warnings == []
        trainer([30, 12]).fit()
    assert len(warnings) == 1 and "dynamic RoPE" in warnings[0]
    failed, text = failures(trainer([30, 12, 14, 10, 11, 13], check=True))
    assert "resume" in failed and "model.rotary_emb" in text
