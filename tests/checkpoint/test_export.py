import copy
import logging
import os
import stat
from pathlib import Path

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file
from torch import nn

from accel_trainer.checkpoint.export import export_checkpoint
from accel_trainer.checkpoint.partial import load_into
from accel_trainer.errors import CheckpointError
from tests.checkpoint.parts import Holder, assert_same, network, save_one

TOKENS = torch.tensor([[1, 2, 3]])
with_and_without_model = pytest.mark.parametrize("at_hand", [True, False], ids=["model at hand", "files alone"])


def language_model(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    config = GPT2Config(vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).eval()


def disturb(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter)
    return model


def test_plain_weights_are_cast_and_the_average_wins():
    model = network()
    model.register_buffer("count", torch.tensor(3))
    path = save_one({"model": model, "ema": Holder({"0.bias": torch.full([5], 0.5)})})
    assert os.listdir(export_checkpoint(path, "export", model=model, dtype=torch.bfloat16)) == ["model.safetensors"]
    weights = load_file("export/model.safetensors")
    assert_same(weights["0.bias"], torch.full([5], 0.5).bfloat16())
    assert_same(weights["2.weight"], model[2].weight.bfloat16())
    assert_same(weights["count"], torch.tensor(3))


@with_and_without_model
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_transformers_model_loads_with_from_pretrained_and_the_live_one_is_unchanged(at_hand, dtype):
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    model = language_model()
    model.generation_config.max_new_tokens = 5
    expected = copy.deepcopy(model).to(dtype)
    path = save_one({"model": model})
    disturb(model)
    before, parameters, config = copy.deepcopy(model.state_dict()), list(model.parameters()), model.config.to_dict()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    folder = export_checkpoint(path, "export", model=model if at_hand else None, dtype=dtype, tokenizer=tokenizer)

    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert_same(loaded.state_dict(), expected.state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert (loaded.config.architectures, loaded.generation_config.max_new_tokens) == (["GPT2LMHeadModel"], 5)
    assert PreTrainedTokenizerFast.from_pretrained(folder).get_vocab() == {"a": 0}
    assert len({stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}) == 1
    assert not load_into(language_model(seed=1), folder).missing
    assert_same(model.state_dict(), before)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert model.config.to_dict() == config


@with_and_without_model
@pytest.mark.parametrize("save_frozen", [True, False])
def test_lora_exports_its_adapter(at_hand, save_frozen, caplog):
    from peft import LoraConfig, PeftModel, get_peft_model

    def lora():
        config = LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["ln_f"], fan_in_fan_out=True)
        return get_peft_model(language_model(), config).eval()

    model = disturb(lora())
    expected = model(TOKENS).logits
    path = save_one({"model": model}, save_frozen=save_frozen)
    assert any("wte" in key for key in load_file(path / "model.safetensors")) == save_frozen
    folder = export_checkpoint(path, "export", model=disturb(model) if at_hand else None)
    assert not (folder / "model.safetensors").exists()
    assert_same(PeftModel.from_pretrained(language_model(), folder)(TOKENS).logits, expected)
    fresh = lora()
    load_into(fresh, folder)
    assert_same(fresh(TOKENS).logits, expected)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert all("lora_" in key or "ln_f" in key for key in load_file(folder / "adapter_model.safetensors"))


def test_a_prompt_is_exported_from_the_checkpoint_and_not_the_live_model():
    from peft import PeftModel, PromptTuningConfig, get_peft_model

    model = get_peft_model(language_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).eval()
    expected, path = model(TOKENS).logits, save_one({"model": model}, save_frozen=False)
    folder = export_checkpoint(path, "export", model=disturb(model))
    assert_same(PeftModel.from_pretrained(language_model(), folder)(TOKENS).logits, expected)


class Mixed(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width: int):
        super().__init__()
        self.layer = nn.Linear(width, 1)

    def forward(self, inputs):
        return self.layer(inputs)


@with_and_without_model
def test_a_model_with_the_hub_mixin(at_hand):
    model = Mixed(width=3)
    expected, path = copy.deepcopy(model.state_dict()), save_one({"model": model})
    folder = export_checkpoint(path, "export", model=disturb(model) if at_hand else None)
    assert_same(Mixed.from_pretrained(folder).state_dict(), expected)


def test_a_frozen_base_comes_from_the_live_model(caplog):
    model = network()
    model[0].requires_grad_(False)
    path = save_one({"model": model}, save_frozen=False)
    assert len(load_file(export_checkpoint(path, "whole", model=model) / "model.safetensors")) == 4
    assert len(load_file(export_checkpoint(path, "part") / "model.safetensors")) == 2
    assert "only the trained ones" in caplog.text
    with pytest.raises(CheckpointError, match="not the same"):
        export_checkpoint(path, "wrong", model=network(seed=1))


def test_an_export_replaces_earlier_weights_and_nothing_else(caplog):
    model = network()
    model[0].bias.data[0] = 1e6
    path, folder = save_one({"model": model}), Path("export")
    folder.mkdir()
    for name in ("notes.txt", "model-00001-of-00002.safetensors", "model.safetensors.index.json"):
        (folder / name).touch()
    export_checkpoint(path, folder, dtype=torch.float16)
    assert sorted(os.listdir(folder)) == ["model.safetensors", "notes.txt"]
    assert "1 values of 0.bias are too large" in caplog.text
    for target, message in [(path, "is a checkpoint"), (folder / "notes.txt", "cannot export")]:
        with pytest.raises(CheckpointError, match=message):
            export_checkpoint(path, target)
