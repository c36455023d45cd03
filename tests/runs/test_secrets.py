import argparse
import dataclasses
import gzip
import logging
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from accel_trainer import load_config
from accel_trainer.errors import ConfigError
from accel_trainer.runs.configuration import flatten_config, resolve_config, stored_yaml
from accel_trainer.runs.environment import save_arguments
from tests.runs.making import Custom, launch, make_run

SECRET = "s3cret-made-up"


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    contents = [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files]
    return b"".join(contents).decode(errors="replace")


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        (["model.note=${oc.env:MY_VALUE}"], SECRET),
        (["model.extra.first=${oc.env:MY_VALUE}", "model.note=a-${.extra.first}"], SECRET),
        (["model.extra.urls=['${oc.env:MY_VALUE}']"], SECRET),
        ([f"model.api_key={SECRET}", "model.note=${model.api_key}"], SECRET),
        (["--model.extra.password=q7z"], "q7z"),
        (["model.extra={accessToken: q7z}"], "q7z"),
        ([f"model.note=https://me:{SECRET}@example.com"], SECRET),
        (["model.note=hf_" + "x" * 34], "x" * 34),
        (["model.api_key=${oc.env:NOT_SET_ANYWHERE,q7z}"], "q7z"),
        (["model.api_key=${oc.env:MY_VALUE,null}"], SECRET),
        (["config=c.yaml"], "q7z"),
        (["model.note=redis://:q7z$@host", "checkpoint.mirror=memory://key:a/q7z@bucket"], "q7z"),
    ],
)
def test_a_secret_is_used_but_never_written(arguments, secret, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    arguments = ["run.dir=job", *arguments]
    monkeypatch.setenv("MY_VALUE", SECRET)
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    Path(".env").write_text(f"MY_VALUE={SECRET}")
    Path("c.yaml").write_text("model:\n  api_key: q7z\n")
    config = load_config(Custom)
    run = launch(resolve_config(dataclasses.replace(config)))
    resumed = load_config(Custom)
    launch(resumed)
    assert secret in repr(config.model)
    assert resumed == config
    assert secret not in everything_in(run.dir) + caplog.text + str(flatten_config(config))
    assert "is now" not in caplog.text


def test_a_resume_reads_the_environment_again(monkeypatch):
    monkeypatch.setenv("MY_RATE", "1.25e-3")
    make_run("optimizer.params.lr=${oc.env:MY_RATE}")
    assert load_config(Custom, ["run.resume=1"]).optimizer.params["lr"] == 0.00125
    monkeypatch.delenv("MY_RATE")
    with pytest.raises(ConfigError, match=r"optimizer\.params\.lr.*MY_RATE"):
        load_config(Custom, ["run.resume=1"])
    assert load_config(Custom, ["run.resume=1", "optimizer.params.lr=1"]).optimizer.params["lr"] == 1


def test_a_run_resumes_without_its_secret_and_says_so(caplog):
    make_run(f"model.api_key={SECRET}")
    config = load_config(Custom, ["run.resume=1"])
    launch(config)
    assert config.model.api_key is None
    assert "model.api_key was not stored" in caplog.text


def test_a_dictconfig_and_errors_keep_the_secret(monkeypatch):
    monkeypatch.setenv("MY_VALUE", SECRET)
    config = resolve_config(OmegaConf.create({"eval": {"metric": "${oc.env:MY_VALUE}"}}))
    assert config.eval.metric == SECRET
    assert SECRET not in stored_yaml(config) + stored_yaml(resolve_config(dataclasses.asdict(config)))
    for key in ("seed", "eval.mode"):
        with pytest.raises(ConfigError, match="MY_VALUE") as error:
            load_config(argv=[key + "=${oc.env:MY_VALUE}"])
        assert SECRET not in str(error.value)


def test_a_later_config_with_the_same_value_written_out_stores_it(monkeypatch):
    for seed, arguments in [(41, ["seed=41"]), (0, [])]:
        monkeypatch.setenv("MY_SEED", str(seed))
        config = load_config(argv=["seed=${oc.env:MY_SEED}"])
        assert flatten_config(config)["seed"] == "${oc.env:MY_SEED}"
        assert flatten_config(load_config(argv=arguments))["seed"] == seed


def test_tokens_of_a_vocabulary_are_no_secrets():
    extra = {
        "mask_token": "<mask>",
        "think_token": "<think>",
        "max_tokens": 5,
        "start_token": 1,
        "tokenizer": "bpe",
        "key": "input",
    }
    config = Custom()
    config.model.extra = extra
    assert {name: flatten_config(config)[f"model.extra.{name}"] for name in extra} == extra


def test_a_namespace_is_stored_without_its_secrets():
    save_arguments(argparse.Namespace(lr=0.1, out=Path("a/b"), hf_token=SECRET), ".")
    assert Path("arguments.yaml").read_text() == "lr: 0.1\nout: a/b\nhf_token: <not stored>\n"
