"""What is pushed loads with each library's own `from_pretrained`."""

import re
from pathlib import Path

import pytest
import torch

import accel_trainer
from accel_trainer import Checkpoints, Trainer
from accel_trainer.checkpoint import store
from accel_trainer.hub.download import download_run
from accel_trainer.hub.publisher import push_run
from accel_trainer.protein import E1Config, E1ForMaskedLM
from tests.hub.runs import REPO, Run


def push(model, config=None):
    run = Run(config=config)
    Checkpoints(run.dir / "checkpoints", background=False).save(1, {"model": model})
    push_run(run.dir, REPO, push="checkpoints")
    return run


def load_as_the_card_says(hub, **names):
    card = hub.repos[REPO].files["README.md"].decode()
    exec(card.partition("```python")[2].partition("```")[0], names)
    return names["model"]


def assert_same_weights(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_plain_module(hub):
    push(model := torch.nn.Linear(3, 3))
    assert_same_weights(load_as_the_card_says(hub, model=torch.nn.Linear(3, 3)), model)


def test_e1_with_a_note_on_the_licence_of_its_base(hub):
    push(model := E1ForMaskedLM(E1Config(num_hidden_layers=1)), {"model": {"pretrained": "/weights/base"}})
    assert_same_weights(load_as_the_card_says(hub), model)
    card = hub.repos[REPO].files["README.md"].decode()
    assert "fine-tuned from `base`" in card
    assert "attribution terms" in card


def test_a_peft_adapter_without_the_local_path_of_its_base(hub, tmp_path):
    peft = pytest.importorskip("peft", exc_type=ImportError)

    def base():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3))
        model.name_or_path = str(tmp_path / "base")
        return model

    model = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    run = push(model)
    assert_same_weights(load_as_the_card_says(hub, base_model=base()), model)
    assert not [name for name, content in hub.repos[REPO].files.items() if bytes(tmp_path) in content]
    assert store.verify(download_run(f"hf://{REPO}") / "checkpoints/checkpoint-1") == []
    assert store.verify(run.dir / "checkpoints/checkpoint-1") == []
    assert str(tmp_path) in (run.dir / "checkpoints/checkpoint-1/adapter_config.json").read_text()


def test_the_core_does_not_name_the_protein_model():
    package = Path(accel_trainer.__file__).parent
    files = [file for folder in ("hub", "runs", "config", "integrations") for file in (package / folder).glob("*.py")]
    assert [file.name for file in files if re.search(r"\bE1|Profluent", file.read_text())] == []


@pytest.mark.parametrize("route", ["add_adapter", "a changed base"])
def test_a_pushed_adapter_model_computes_what_was_trained(hub, route):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    transformers = pytest.importorskip("transformers", exc_type=ImportError)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)).save_pretrained("base")
    model = transformers.LlamaForCausalLM.from_pretrained("base")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    if route == "add_adapter":
        model.add_adapter(lora)
    else:
        model = peft.get_peft_model(model, lora)
        model.get_base_model().model.norm.weight.requires_grad_(True)
    ids = torch.randint(9, (4, 5))
    config = {"train": {"max_steps": 2}, "optimizer": {"params": {"lr": 0.1}}, "log": {"trackers": []}}
    data = [{"input_ids": row, "labels": row} for row in ids]
    Trainer(model, data, config=config | {"hub": {"repo_id": REPO}}).fit()
    loaded = load_as_the_card_says(hub, base_model=transformers.LlamaForCausalLM.from_pretrained("base"))
    torch.testing.assert_close(loaded.eval()(ids).logits, model.eval()(ids).logits)
