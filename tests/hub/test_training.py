"""The Hub as the Trainer and the command line use it."""

import os
import shutil
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import yaml

from accel_trainer import Callback, Trainer, TrainerConfig, cli, load_config
from accel_trainer.errors import ConfigError, HubError
from accel_trainer.hub.network import LIMITS
from tests.hub.runs import REPO, Gate, answer, checkpoints_in
from tests.support.hub_server import READ_TOKEN, WRITE_TOKEN
from tests.support.processes import run_processes
from tests.support.toys import At

SOURCE = f"hf://{REPO}"
PUSHING = {"repo_id": REPO, "push": "checkpoints"}


class Regressor(Trainer):
    def compute_loss(self, batch):
        return (self.model(batch["x"]) - batch["y"]).square().mean()


def settings(**more):
    base = {"train": {"max_steps": 8}, "data": {"batch_size": 4}, "optimizer": {"params": {"lr": 0.02}}}
    return base | {"checkpoint": {"every_steps": 2, "keep_last": 1}, "log": {"trackers": []}} | more


def make(config, *callbacks, seed=0):
    generator = torch.Generator().manual_seed(0)
    data = [{"x": x, "y": x.sum(0, keepdim=True)} for x in torch.randn(14, 3, generator=generator)]
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    return Regressor(model, data, data[:5], config=config, callbacks=callbacks)


def weights(trainer):
    return [parameter.tolist() for parameter in trainer.unwrapped_model.parameters()]


def unbroken_then_stopped_and_pushed():
    unbroken = make(settings())
    unbroken.fit()
    make(settings(hub=PUSHING), At(5)).fit()
    return weights(unbroken)


def resumed_from_the_hub():
    trainer = make({"run": {"resume": SOURCE}}, seed=1)
    return trainer.fit().step, weights(trainer)


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_resumes_from_the_hub_on_an_empty_machine_to_the_same_bits(hub, count):
    def call(function):
        return [function()] if count == 1 else run_processes(function)

    expected = call(unbroken_then_stopped_and_pushed)
    assert checkpoints_in(hub.repos[REPO].files) == ["checkpoint-5"]
    assert hub.requests.count("create") == 1
    commits = len(hub.repos[REPO].commits)
    shutil.rmtree("logs")
    assert call(resumed_from_the_hub) == [(8, each) for each in expected]
    assert len(hub.repos[REPO].commits) == commits  # hub.* is not inherited


def outcome_of_fit():
    steps = []
    try:
        make(settings(hub=PUSHING), At(1, action=steps.append)).fit()
    except HubError as error:
        return len(steps), str(error)


def test_every_process_learns_before_step_1_that_it_cannot_push(hub):
    first, second = run_processes(outcome_of_fit, env={"HF_TOKEN": READ_TOKEN})
    assert first == second
    assert first[0] == 0
    assert "no write access" in first[1]


def test_training_goes_on_while_the_hub_hangs(hub):
    hub.before["commit"] += [stall := Gate(), answer(500)]
    commits_at_the_end = []

    def at_the_end(trainer):
        stall.wait_until_reached()
        commits_at_the_end.append(len(hub.repos[REPO].commits))
        stall.open()

    make(settings(hub=PUSHING), At(8, action=at_the_end)).fit()
    assert commits_at_the_end == [1]
    assert checkpoints_in(hub.repos[REPO].files) == ["checkpoint-8"]


@pytest.mark.parametrize("cure", ["the command", "a relaunch"])
def test_a_failed_last_push_is_made_up_for(hub, monkeypatch, cure):
    monkeypatch.setattr(LIMITS, "push_attempts", 1)
    hub.before["commit"] += [answer(503)] * 20
    config = settings(hub=PUSHING, run={"dir": "run"})
    with pytest.raises(HubError, match="local files are safe") as caught:
        make(config).fit()
    hub.before["commit"].clear()
    if cure == "the command":
        assert not cli.main(str(caught.value).partition("run: accel-trainer ")[2].split())
    else:
        make(config).fit()
    assert checkpoints_in(hub.repos[REPO].files) == ["checkpoint-8"]


def test_push_to_hub_and_init_from(hub):
    trained = make(settings(hub={"push": "last"}))
    trained.fit()
    assert hub.requests == []
    assert trained.push_to_hub(REPO).endswith(hub.repos[REPO].head)
    started = make(settings(run={"init_from": SOURCE}, optimizer={"params": {"lr": 0.0}}), seed=1)
    started.fit()
    assert weights(started) == weights(trained)


@dataclass
class OwnSettings(TrainerConfig):
    api_key: str = ""
    login: str = ""
    corpus: str = ""


def test_nothing_private_is_pushed(hub, tmp_path):
    os.environ["SERVICE_LOGIN"] = "from-the-environment"
    Path("own.yaml").write_text(yaml.safe_dump(settings(hub=PUSHING, run={"root": str(tmp_path / "runs")})))
    own = ["api_key=typed-by-hand", "login=${oc.env:SERVICE_LOGIN}", f"corpus={tmp_path}/corpus.txt"]
    make(load_config(OwnSettings, ["config=own.yaml", *own])).fit()
    private = ["typed-by-hand", "from-the-environment", WRITE_TOKEN, str(tmp_path), os.environ["HF_HOME"]]
    for files in hub.repos[REPO].commits.values():
        assert not [(name, text) for name in files for text in private if text.encode() in files[name]]
    outside_the_checkpoint = {name for name in files if not name.startswith("checkpoints/checkpoint-8/")}
    expected = {".gitattributes", "README.md", "accel_trainer.json", "model.safetensors", "checkpoints/config.yaml"}
    assert outside_the_checkpoint == expected


def test_a_downloaded_config_imports_nothing(hub, monkeypatch, tmp_path):
    make(settings(hub=PUSHING)).fit()
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    repo = hub.repos[REPO]
    config = repo.files["checkpoints/config.yaml"]
    repo.commit({"checkpoints/config.yaml": config.replace(b"torch.optim.AdamW", b"planted.Optimizer")})
    with pytest.raises(ConfigError, match="trust_remote"):
        resumed_from_the_hub()
    assert not Path("imported").exists()


def test_transformers_loads_a_pushed_model(hub):
    transformers = pytest.importorskip("transformers", exc_type=ImportError)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)  # its head is tied to its embeddings
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 6))]
    Trainer(model, data, config=settings(hub={"repo_id": REPO, "push": "last"})).fit()
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(REPO, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert f'GPT2LMHeadModel.from_pretrained("{REPO}")' in hub.repos[REPO].files["README.md"].decode()


def fit_with_a_short_time_out():
    class Impatient(Callback):
        def on_fit_end(self, trainer):
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))

    return make(settings(hub={"repo_id": REPO}, eval={"every_steps": 8}), Impatient()).fit().step


def test_the_others_wait_for_a_push_that_outlasts_the_process_groups_time_out(hub):
    hub.before["commit"] += [lambda: time.sleep(3.5)]
    assert run_processes(fit_with_a_short_time_out) == [8, 8]
    assert "model.safetensors" in hub.repos[REPO].files


def test_a_pipeline_runs_a_pushed_model_with_its_tokenizer(hub):
    transformers = pytest.importorskip("transformers", exc_type=ImportError)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=7, **sizes))
    data = [{"input_ids": torch.tensor([2, 5 + label, 3]), "labels": label} for label in (0, 1) * 2]
    trainer = Trainer(model, data, config=settings(), tokenizer=tokenizer)
    trainer.fit()
    assert not cli.main(["push", str(trainer.run_dir), REPO])
    (result,) = transformers.pipeline("text-classification", model=REPO, device="cpu")("good")
    expected = model.eval()(data[0]["input_ids"][None]).logits.softmax(-1).max().item()
    assert result["score"] == pytest.approx(expected, abs=1e-6)
