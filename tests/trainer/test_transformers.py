"""Hugging Face and PEFT models, with no subclass."""

import pytest
import torch
from safetensors.torch import load_file

from accel_trainer import Trainer, set_seed
from tests.support.scripts import run_script
from tests.support.toys import SGD, At, pad, relative_error, settings, texts, trained, weights


def tiny(kind):
    import transformers as hf

    set_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "t5":
        config = hf.T5Config(**sizes, d_kv=4, d_ff=8, num_decoder_layers=1, dropout_rate=0, decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config)
    if kind == "bert":
        dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=8, **dropouts))
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=8))


def with_lora():
    import peft

    return peft.get_peft_model(tiny("llama"), peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"]))


def collate(samples):
    batch = pad(samples)
    return {**batch, "attention_mask": (batch["input_ids"] > 0).long()}


@pytest.mark.parametrize("build", [lambda: tiny("llama"), lambda: tiny("bert"), lambda: tiny("t5"), with_lora])
def test_targets_are_counted_as_the_model_counts_them(build):
    def update(size):
        config = settings(SGD, data={"micro_batch_size": size}, optimizer={"params": {"lr": 10.0}})
        return trained(Trainer(build(), texts([2, 30, 3, 9]), config=config, collate_fn=collate)) - weights(build())

    assert relative_error(update(1), update(None)) < 1e-4


def test_twenty_steps_match_the_transformers_trainer(capsys):
    run_script("benchmarks/match_transformers.py", "--quick")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4


def test_a_lora_run_leaves_the_base_out_resumes_and_exports_the_adapter(tmp_path):
    import peft

    def trainer(folder, *stops):
        config = settings(SGD, dir=folder, train={"max_steps": 4}, checkpoint={"save_frozen": False})
        return Trainer(with_lora(), texts([5, 7]), config=config, collate_fn=collate, callbacks=[At(*stops)])

    trainer("broken", 2).fit()
    resumed = trainer("broken")
    assert torch.equal(trained(resumed), trained(trainer("whole")))
    assert all("lora_" in name for name in load_file("broken/checkpoints/checkpoint-4/model.safetensors"))
    loaded = peft.PeftModel.from_pretrained(tiny("llama"), resumed.export("adapter", "latest"))
    assert torch.equal(weights(loaded), weights(resumed.unwrapped_model))
