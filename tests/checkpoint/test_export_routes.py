"""With the live model and without it, an export has the same files, is the trained model, and loads back."""

import copy
import json
import logging
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from accel_trainer import Checkpoints, distributed, load_weights
from accel_trainer.checkpoint import weight_files
from accel_trainer.checkpoint.export import export_checkpoint, save_tokenizer
from accel_trainer.checkpoint.partial import load_checkpoint_weights
from accel_trainer.errors import CheckpointError, ConfigError
from tests.checkpoint.parts import Holder, assert_same, contents, network, rewrite, save_one
from tests.checkpoint.test_export import TOKENS, disturb, language_model
from tests.support.processes import join_group, run_processes
from tests.support.standin import DEVICE, on_standin

SMALL = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def build(name, seed=0, **settings):
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    return kind(kind.config_class(**SMALL | settings)).eval()


def experts(seed=0):
    settings = {"moe_intermediate_size": 4, "num_experts": 11, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    return build("Qwen3MoeForCausalLM", seed, **settings)


def pretrained(name="LlamaForCausalLM", **settings):
    """A function that loads the same model from a folder."""
    model = build(name, **settings)
    model.save_pretrained("base")
    return lambda: type(model).from_pretrained("base")


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings)).eval()


def export_both_ways(path, model, **options):
    with_model = export_checkpoint(path, "with-model", model=model, **options)
    assert contents(export_checkpoint(path, "files-alone", **options)) == contents(with_model)
    return with_model


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


@pytest.mark.parametrize("make", [experts, lambda seed=0: build("GPTNeoXForCausalLM", seed)], ids=["fused", "renamed"])
def test_weights_that_transformers_converts_are_stored_as_it_stores_them(make, caplog):
    model = make()
    folder = export_both_ways(save_one({"model": model}), model)
    model.save_pretrained("theirs")
    ours, theirs = load_file(folder / "model.safetensors"), load_file("theirs/model.safetensors")
    assert ours.keys() == theirs.keys() != model.state_dict().keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)
    for source in (folder, folder / "model.safetensors", "run/checkpoints/checkpoint-1/model.safetensors"):
        fresh = make(seed=1)
        load_weights(fresh, source)
        assert_same(fresh.state_dict(), model.state_dict())
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_large_export_is_split_into_shards(monkeypatch):
    monkeypatch.setattr(weight_files, "MAX_SHARD_BYTES", 2000)
    model = experts()
    folder = export_checkpoint(save_one({"model": model}), "export")
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    assert_same(logits(type(model).from_pretrained(folder)), logits(model))
    fresh = experts(seed=1)
    load_weights(fresh, folder)
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_stored_conversion_can_only_rearrange_tensors_and_write_inside_the_folder():
    path = save_one({"model": experts()})
    notes = (path / "export.json").read_text()
    rewrite(path, "export.json", notes.replace("split.Tensor", "from_file.default").encode())
    with pytest.raises(CheckpointError, match="unknown operation from_file"):
        export_checkpoint(path, "export")
    rewrite(path, "export.json", notes.replace('"config.json":', '"../config.json":').encode())
    with pytest.raises(CheckpointError, match="not a path inside the export"):
        export_checkpoint(path, "export")
    assert not os.listdir("export")


def test_an_adapter_added_by_transformers_is_exported_as_an_adapter():
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM

    def adapted():
        model = load()
        model.add_adapter(LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"]))
        return model

    load = pretrained()
    model = adapted()
    model.model.norm.requires_grad_(True)
    path = save_one({"model": disturb(model)})
    folder, fresh = export_both_ways(path, model), adapted()
    assert_same(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(model))
    load_weights(fresh, folder)
    assert_same(logits(fresh), logits(model))
    merged = export_checkpoint(path, folder, model=model, merge=True)
    assert not list(merged.glob("adapter*"))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(merged)), logits(model))


@pytest.mark.parametrize("save_frozen", [True, False])
def test_base_tensors_that_are_not_the_pretrained_ones_go_with_the_adapter(save_frozen, caplog):
    from peft import PeftModel
    from transformers import LlamaForSequenceClassification

    def base(seed):
        torch.manual_seed(seed)
        model = LlamaForSequenceClassification.from_pretrained("base")  # its head is new, and stays frozen
        model.resize_token_embeddings(14, mean_resizing=False)
        return model

    pretrained()
    model = with_lora(base(seed=1))
    model.base_model.model.model.norm.requires_grad_(True)
    first = Checkpoints("run/checkpoints", save_frozen=save_frozen)
    first.save(1, {"model": disturb(model)})
    first.wait()
    # After a resume, a frozen tensor changes, as BatchNorm's statistics do.
    model, second = with_lora(base(seed=2)), Checkpoints("run/checkpoints", save_frozen=save_frozen)
    second.load({"model": model})
    model.base_model.model.model.layers[0].mlp.up_proj.weight.data += 1
    second.save(2, {"model": model})
    folder = export_both_ways(second.path_of(), model)
    others = {key.split(".")[-2] for key in load_file(folder / "adapter_model.safetensors") if "lora_" not in key}
    assert others == {"score", "embed_tokens", "norm", "up_proj"}
    assert_same(logits(PeftModel.from_pretrained(base(seed=3), folder)), logits(model))
    fresh = with_lora(base(seed=4))
    load_weights(fresh, folder)
    assert_same(logits(fresh), logits(model))
    assert not [r for r in caplog.records if r.name.startswith("accel_trainer") and r.levelno >= logging.WARNING]


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "encoder_hidden_size": 4}
LAYERS = {"target_modules": ["q_proj", "v_proj"]}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:The following rank_pattern keys")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("PromptEncoderConfig", PROMPT),
        ("PrefixTuningConfig", PROMPT | {"prefix_projection": True}),
        ("ShiraConfig", LAYERS | {"r": 2}),
        ("VBLoRAConfig", LAYERS | {"r": 2, "vector_length": 4, "num_vectors": 6, "save_only_topk_weights": True}),
        ("AdaLoraConfig", LAYERS | {"init_r": 4, "target_r": 2, "total_step": 9}),
    ],
)
def test_an_adapter_file_that_peft_computes_loads_into_a_new_model(kind, settings, caplog):
    import peft

    def adapted(seed):
        torch.manual_seed(seed)
        mask = {"random_seed": seed} if kind == "ShiraConfig" else {}
        return peft.get_peft_model(load(), getattr(peft, kind)(**settings, **mask))

    load = pretrained()
    model, fresh = adapted(0), adapted(1)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter)
    if kind == "AdaLoraConfig":  # as its pruning leaves it
        scales = {name: parameter for name, parameter in model.base_model.model.named_parameters() if "lora_E" in name}
        model.peft_config["default"].rank_pattern = {name: [True, False, True, False] for name in scales}
        for scale in scales.values():
            scale.data[1::2] = 0
    folder = export_checkpoint(save_one({"model": model}), "export")
    load_weights(fresh, folder)
    torch.testing.assert_close(logits(fresh), logits(model))
    assert all(parameter.isfinite().all() for parameter in fresh.parameters())
    assert ("other masks" in caplog.text) == (kind == "ShiraConfig")
    for_inference = peft.PeftModel.from_pretrained(load(), folder)
    torch.testing.assert_close(logits(for_inference), logits(model))
    load_weights(for_inference, folder)


def test_a_prompt_encoders_output_is_exported_from_the_average_without_the_model():
    from peft import PeftModel, PromptEncoderConfig, get_peft_model

    config = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    model = get_peft_model(language_model(), config).train()
    average = disturb(copy.deepcopy(model))
    ema = Holder({name: p.detach() for name, p in average.named_parameters() if p.requires_grad})
    folder = export_both_ways(save_one({"model": model, "ema": ema}), model)
    assert model.prompt_encoder.training
    assert_same(logits(PeftModel.from_pretrained(language_model(), folder)), logits(average))
    average.save_pretrained("by-peft")
    with pytest.raises(CheckpointError, match="Load the run's folder"):
        load_weights(model, "by-peft")
    with pytest.raises(CheckpointError, match="cannot be merged"):
        export_checkpoint("run/checkpoints/checkpoint-1", "merged", model=model, merge=True)


@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings")
@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True, "modules_to_save": ["norm"]}, {"target_modules": ["embed_tokens", "v_proj"]}],
    ids=["DoRA", "on a tied layer"],
)
def test_a_merged_export_is_a_plain_model_and_the_live_one_is_unchanged(settings):
    load = pretrained(tie_word_embeddings=True)
    model = disturb(with_lora(load(), **settings))
    expected, path = logits(model), save_one({"model": model}, save_frozen=False)
    live = logits(disturb(model))
    folder = export_checkpoint(path, "merged", model=model, merge=True)
    merged = type(load()).from_pretrained(folder)
    torch.testing.assert_close(logits(merged), expected)
    assert merged.config.tie_word_embeddings == ("use_dora" in settings)
    assert_same(logits(model), live)
    assert model.config.tie_word_embeddings
    load_weights(load(), folder)
    with pytest.raises(CheckpointError, match="needs the model's code"):
        export_checkpoint(path, "other", merge=True)


def test_a_merge_into_a_bf16_base_is_rounded_only_to_the_exports_dtype():
    load = pretrained()
    model = disturb(with_lora(load().bfloat16()))
    folder = export_checkpoint(save_one({"model": model}), "merged", model=model, merge=True, dtype=torch.float32)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert_same(load_file(folder / "model.safetensors")[name], model.float().merge_and_unload().state_dict()[name])


def test_pretrained_weights_load_into_the_base_of_a_model_with_adapters():
    load = pretrained()
    model = with_lora(build("LlamaForCausalLM", seed=1), modules_to_save=["lm_head"])
    assert not load_weights(model, "base").missing
    assert_same(logits(model), logits(load()))


def test_one_model_of_a_dict_is_exported_in_its_own_format():
    from peft import PeftModel

    load = pretrained()
    models = nn.ModuleDict({"policy": disturb(with_lora(load())), "ref": experts(), "critic": network()})
    path = save_one({"model": models, "ema": Holder({"critic.0.bias": torch.ones(5)})})
    policy = PeftModel.from_pretrained(load(), export_both_ways(path, models, member="policy"))
    assert_same(logits(policy), logits(models["policy"]))
    for options, expected in [({"member": "ref"}, "ref"), ({"member": "policy", "merge": True}, "policy")]:
        folder = export_checkpoint(path, expected, model=models if "merge" in options else None, **options)
        kind = type(load() if "merge" in options else models["ref"])
        torch.testing.assert_close(logits(kind.from_pretrained(folder)), logits(models[expected]))
    critic = network(seed=1)
    load_weights(critic, export_checkpoint(path, "critic", member="critic"))
    assert_same(critic[0].bias, torch.ones(5))
    with pytest.raises(CheckpointError, match=r"no model named 'actor'\. It has: policy, ref, critic"):
        export_checkpoint(path, "other", member="actor")
    with pytest.raises(CheckpointError, match="no PEFT adapter to merge"):
        export_checkpoint(path, "other", model=models, member="critic", merge=True)


def test_the_runs_tokenizer_goes_into_every_export():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, pipeline

    for vocabulary in ({"old": 0}, {"a": 0, "b": 1}):
        words = Tokenizer(models.WordLevel(vocabulary, "a"))
        save_tokenizer("run", PreTrainedTokenizerFast(tokenizer_object=words))
    with pytest.raises(ConfigError, match="has no save_pretrained"):
        save_tokenizer("run", words)
    assert os.listdir("run") == ["tokenizer"]
    model = build("BertForSequenceClassification")
    folder = export_both_ways(save_one({"model": model}), model)
    scores = model(torch.tensor([[1]])).logits.softmax(-1)
    assert pipeline("text-classification", model=str(folder))("b")[0]["score"] == pytest.approx(scores.max().item())
    assert json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"] == {"a": 0, "b": 1}


@pytest.mark.parametrize("url", ["gs://bucket/model", Path("s3://bucket/model"), "s3://key:secret@bucket/model"])
def test_a_url_is_not_taken_for_a_folder(url):
    path = save_one({"model": network()})
    with pytest.raises(CheckpointError, match="is a URL") as caught:
        export_checkpoint(path, url)
    assert "secret" not in str(caught.value)
    assert os.listdir() == ["run"]


def test_evaluation_weights_are_the_averages_with_their_buffers_and_the_frozen_base_stays():
    def make(seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2), nn.Linear(2, 1))
        torch.manual_seed(seed)
        return disturb(model)

    model, averages = make(1), {"1.weight": torch.tensor([2.0, 3.0]), "1.running_mean": torch.tensor([4.0, 5.0])}
    path = save_one({"model": model, "ema": Holder(averages)}, save_frozen=False)
    live = make(2)
    load_checkpoint_weights(live, path)
    assert_same(dict(live.state_dict()), dict(model.state_dict()) | averages)
    exported = load_file(export_checkpoint(path, "export", model=model) / "model.safetensors")
    assert all(torch.equal(exported[name], value) for name, value in live.state_dict().items())
    live[0].bias.data += 1
    with pytest.raises(CheckpointError, match="without its frozen weights"):
        load_checkpoint_weights(live, path)


def _export_while_sharded():
    from peft import PeftModel, PromptEncoderConfig, get_peft_model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaForCausalLM

    def load():
        return LlamaForCausalLM.from_pretrained("base")

    def sharded(model):
        for module in [*(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")), model]:
            fully_shard(module, mesh=mesh)
        return model

    join_group()
    mesh, options = init_device_mesh("cpu", (2,)), {"save_frozen": False, "random_state": False}
    torch.manual_seed(0)
    lora = disturb(with_lora(load()))
    prompt = get_peft_model(
        load(), PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    )
    for name, model in {"lora": lora, "prompt": prompt}.items():
        expected, path = logits(model), save_one({"model": sharded(model)}, name, **options)
        load_checkpoint_weights(model, path)
        if distributed.is_main():
            adapter = export_both_ways(path, model)
            assert len(load_file(adapter / "adapter_model.safetensors")) == (2 if name == "lora" else 8)
            assert_same(logits(PeftModel.from_pretrained(load(), adapter)), expected)
        if distributed.is_main() and name == "lora":  # the frozen base comes from the pretrained files
            merged = export_checkpoint(path, "merged", model=model, merge=True)
            torch.testing.assert_close(logits(LlamaForCausalLM.from_pretrained(merged)), expected)
        assert_same(logits(model), expected)

    model = sharded(experts(seed=1))
    load_weights(model, "experts")
    assert_same(logits(model), logits(experts()))


def test_sharded_models_export_from_one_process_and_load_converted_weights():
    pretrained()
    experts().save_pretrained("experts")
    run_processes(_export_while_sharded)


@on_standin
def test_a_model_on_a_device_saves_exports_and_loads():
    load = pretrained()
    model = disturb(with_lora(load()))
    expected, convolution = logits(model), nn.Conv2d(2, 2, 2).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(convolution.parameters(), fused=True)
    convolution(torch.ones(1, 2, 2, 2, device=DEVICE)).sum().backward()
    optimizer.step()
    objects = {"model": model.to(DEVICE), "convolution": convolution, "optimizer": optimizer}
    path = save_one(objects, save_frozen=False)
    Checkpoints(path.parent).load(objects)
    moment = optimizer.state[convolution.weight]["exp_avg"]
    assert (moment.device, moment.stride()) == (convolution.weight.device, convolution.weight.stride())
    merged = export_checkpoint(path, "merged", model=disturb(model), merge=True)
    torch.testing.assert_close(logits(type(load()).from_pretrained(merged)), expected)
    for restore in (load_checkpoint_weights, lambda model, path: load_weights(model, export_both_ways(path, model))):
        restore(disturb(model), path)
        torch.testing.assert_close(model(TOKENS.to(DEVICE)).logits.cpu(), expected)
