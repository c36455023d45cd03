"""Common models: sharded, built on `meta`, checkpointed, generating. There is one launch, as the imports are slow."""

import json
import warnings

import pytest
import torch

from accel_trainer import AccelTrainerError, Trainer
from accel_trainer.errors import ConfigError
from accel_trainer.parallel.activations import checkpoint_activations
from accel_trainer.parallel.layers import find_layers
from accel_trainer.protein import E1Config, E1ForMaskedLM
from accel_trainer.trainer import session_of
from tests.parallel.models import NAMES, build, samples
from tests.parallel.toys import on_meta
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.toys import SGD, relative_error, settings, trained, weights

GENERATORS = ["llama+lora", "t5"]


class Generating(Trainer):
    def eval_step(self, batch):
        """Processes differ in the number of calls, and in the length of each text."""
        rows = [row[None] for row in batch["input_ids"]]
        texts = [self.model.generate(input_ids=row, max_new_tokens=1 + int(row[0, 0]) % 3) for row in rows]
        return {"loss": sum(text.sum() for text in texts) / len(texts), "weight": len(texts)}


def trainer_for(name, model, trainer_class=Trainer, **sections):
    base = {"data": {"batch_size": 3}, "train": {"grad_clip": None}}
    return trainer_class(model, samples(name), config=settings(SGD, base, **sections))


def update(name, dropout=0.0, **sections):
    model = build(name, dropout)
    before, trainer = weights(model), trainer_for(name, model, **sections)
    return trained(trainer) - before, trainer


def filled(model, **sections):
    session_of(Trainer(model, config=settings(**sections))).prepare()
    return model


def generated(name):
    return trainer_for(name, build(name), Generating).evaluate(samples(name, 4))["loss"]


def sharded_results():
    turn_on_fsdp2()
    updates = {}
    for name in NAMES:
        with warnings.catch_warnings(record=True) as caught:
            updates[name], trainer = update(name)
        assert not [warning for warning in caught if "FSDP" in str(warning.message)]
        assert "warning:" not in (trainer.run_dir / "train.log").read_text(), name
        model = trainer.unwrapped_model
        assert all(hasattr(parameter, "to_local") for parameter in model.parameters())
        assert sum(hasattr(module, "reshard") for module in model.modules()) >= 3, name
    losses, start = [generated(name) for name in GENERATORS], weights(filled(on_meta(lambda: build("llama+lora"))))
    with_dropout = update("bert", 0.3)[0]
    turn_on_fsdp2(activation_checkpointing=True)
    assert torch.equal(update("bert", 0.3)[0], with_dropout)
    return updates, losses, start


def test_common_models_shard_with_the_default_policy_and_behave_as_on_one_process():
    updates, losses, start = run_processes(sharded_results, timeout=600)[0]
    for name in NAMES:
        assert relative_error(updates[name], update(name)[0]) < 1e-4, name
    assert losses == pytest.approx([generated(name) for name in GENERATORS])
    assert torch.equal(start, weights(filled(on_meta(lambda: build("llama+lora")))))


@pytest.mark.parametrize("name", ["gpt2", "llama+lora", "t5"])
def test_activation_checkpointing_is_exact_with_dropout_and_with_a_cache(name):
    expected, plain = update(name, 0.3)
    result, checkpointed = update(name, 0.3, train={"activation_checkpointing": True})
    assert torch.equal(result, expected) and "warning:" not in (checkpointed.run_dir / "train.log").read_text()
    gradients = []
    for model in (plain.unwrapped_model, checkpointed.unwrapped_model):
        row = samples(name)[0]["input_ids"][None]
        model.eval().zero_grad()
        cache = model(input_ids=row, labels=row, use_cache=True).past_key_values
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # newer releases call the argument `cache`
            model(input_ids=row, labels=row, past_key_values=cache).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    torch.testing.assert_close(*gradients)


def test_a_checkpointed_layer_is_recomputed_with_the_adapter_that_its_forward_pass_had():
    import peft

    row, gradients = samples("llama")[0]["input_ids"][None], []
    for is_checkpointed in (False, True):
        model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, init_lora_weights=False))
        model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False))
        if is_checkpointed:
            checkpoint_activations(model, find_layers(model))
        loss = 0
        for adapter in ("default", "other"):
            model.set_adapter(adapter)
            loss += model.requires_grad_()(input_ids=row, labels=row, use_cache=False).loss
        loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
        assert model.base_model.model.model.layers[0].self_attn.q_proj.active_adapters == ["other"]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def e1():
    return E1ForMaskedLM(E1Config(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2))


def clip():
    from transformers import CLIPConfig, CLIPModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text, vision = {"vocab_size": 33, "bos_token_id": 0, "eos_token_id": 1}, {"image_size": 8, "patch_size": 4}
    return CLIPModel(CLIPConfig(text_config=sizes | text, vision_config=sizes | vision, projection_dim=8))


def test_a_change_after_the_librarys_initialization_is_reported(caplog):
    from transformers import BertConfig, BertPreTrainedModel

    class Custom(BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.head = torch.nn.Linear(4, 2)
            self.head.weight.data.zero_()  # post_init overwrites this one anyway
            self.post_init()
            torch.nn.init.ones_(self.head.bias)

    filled(on_meta(lambda: Custom(BertConfig())))
    assert "ones_(self.head.bias)" in caplog.text and "more lines" not in caplog.text


@pytest.mark.parametrize("name", [*NAMES, "e1", "clip"])
def test_on_meta_a_model_is_initialized_like_its_constructor_does(name, caplog):
    make = {"e1": e1, "clip": clip}.get(name, lambda: build(name))
    expected, model = make(), filled(on_meta(make))
    assert "constructor" not in caplog.text and ("gets random weights" in caplog.text) == name.endswith("+lora")
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    for (key, parameter), other in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert torch.equal(parameter == 0, other == 0), key  # such as a tied embedding's padding row
        if other.min() == other.max():
            assert torch.equal(parameter, other), key
        else:
            assert 0.4 < parameter.std() / other.std() < 2.5, key


def test_a_pretrained_model_and_lora_on_top_of_it_are_filled_from_the_published_files():
    pretrained, row = build("llama"), samples("llama")[0]["input_ids"][None]
    pretrained.save_pretrained("published", max_shard_size="20KB")
    for name in ("llama", "llama+lora"):
        model = filled(on_meta(lambda name=name: build(name)), run={"init_from": "published"})
        assert torch.equal(model(input_ids=row).logits, pretrained(input_ids=row).logits)


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_new_head_that_has_values_goes_on_a_base_from_the_published_files(with_lora):
    import peft
    from transformers import LlamaForSequenceClassification

    def classifier(device, **changes):
        model = on_meta(lambda: LlamaForSequenceClassification(type(base.config)(**base.config.to_dict() | changes)))
        model.score = torch.nn.Linear(16, 2, bias=False, device=device)
        head.append(model.score.weight.detach().clone())
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS")) if with_lora else model

    base, head, row = build("llama"), [], samples("llama")[0]["input_ids"][None]
    base.save_pretrained("published")
    model = filled(classifier("cpu"), run={"init_from": "published"})
    torch.testing.assert_close(model(input_ids=row).logits, base.model(row).last_hidden_state[:, -1] @ head[0].T)
    with pytest.raises(AccelTrainerError, match=r"score.*outside the meta device"):
        filled(classifier("meta"), run={"init_from": "published"})
    with pytest.raises(AccelTrainerError, match=r"right shape for .*embed_tokens"):
        filled(classifier("cpu", vocab_size=302), run={"init_from": "published"})


def test_the_published_generation_config_reaches_the_export_of_a_resumed_run():
    def trainer(steps):
        model = on_meta(lambda: build("llama"))
        model.generation_config.pad_token_id = 5
        return trainer_for("llama", model, dir="run", run={"init_from": "published"}, train={"max_steps": steps})

    pretrained = build("llama")
    pretrained.generation_config.eos_token_id = [2, 9]
    pretrained.save_pretrained("published")
    for steps in (1, 2):
        (latest := trainer(steps)).fit()
        exported = json.loads((latest.export(f"export-{steps}", "latest") / "generation_config.json").read_text())
        assert (exported["eos_token_id"], exported["pad_token_id"]) == ([2, 9], 5)


def test_weights_that_are_computed_and_never_published_need_no_file():
    from transformers import MarianConfig, MarianMTModel

    parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in parts.items()}
    config = MarianConfig(vocab_size=9, d_model=8, pad_token_id=0, decoder_start_token_id=0, **sizes)
    pretrained = MarianMTModel(config)
    pretrained.save_pretrained("published")
    model = filled(on_meta(lambda: MarianMTModel(config)), run={"init_from": "published"})
    assert torch.equal(weights(model), weights(pretrained))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"trainable_token_indices": [1]}])
def test_an_adapter_that_starts_from_the_bases_values_asks_for_a_real_base(options):
    import peft

    model = on_meta(lambda: peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, **options)))
    with pytest.raises(ConfigError, match="this PEFT method cannot be initialized"):
        filled(model)


def test_an_adapter_alone_does_not_fill_its_base():
    build("llama+lora").save_pretrained("adapter")
    with pytest.raises(ConfigError, match=r"embed_tokens\.weight .* run\.init_from has no values"):
        filled(on_meta(lambda: build("llama+lora")), run={"init_from": "adapter"})
