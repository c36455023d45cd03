"""Common models: sharded, built on `meta`, checkpointed, generating. There is one launch, as the imports are slow."""

import warnings

import pytest
import torch

from accel_trainer import Trainer
from accel_trainer.errors import ConfigError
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
    assert "constructor" not in caplog.text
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
    with pytest.raises(ConfigError, match="this PEFT method starts from the base's values"):
        filled(model)


def test_an_adapter_alone_does_not_fill_its_base():
    build("llama+lora").save_pretrained("adapter")
    with pytest.raises(ConfigError, match=r"embed_tokens\.weight .* run\.init_from has no values"):
        filled(on_meta(lambda: build("llama+lora")), run={"init_from": "adapter"})
