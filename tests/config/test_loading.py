import codecs
import re
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import MISSING, OmegaConf

from accel_trainer import TrainerConfig, load_config
from accel_trainer.config.schema import DataConfig, OptimizerConfig, setting
from accel_trainer.config.usage import describe_settings
from accel_trainer.errors import ConfigError
from accel_trainer.runs.configuration import flatten_config, resolve_config, stored_yaml


class Norm(Enum):
    LAYER = "layer"
    RMS = "rms"


@dataclass
class Block:
    width: int = 4


@dataclass
class Model:
    width: int = setting(64, "the hidden size")
    norm: Norm = Norm.LAYER
    bias: Literal["no", "all"] = "all"
    betas: tuple[float, float] = (0.9, 0.99)
    vocabulary: Path | None = None
    blocks: list[Block] = field(default_factory=list)
    head: Block | None = None
    names: dict[int, str] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass
class Custom(TrainerConfig):
    model: Model = field(default_factory=Model)
    data: DataConfig = field(default_factory=lambda: DataConfig(batch_tokens=4096))


def load(*arguments, file=None, schema=TrainerConfig):
    if file is not None:
        Path("c.yaml").write_bytes(file.encode() if isinstance(file, str) else file)
        arguments = (*arguments, "config=c.yaml")
    return load_config(schema, arguments)


def test_no_settings_give_the_defaults():
    assert load() == load(file="# nothing\n") == load(file="train:\n") == resolve_config(None) == TrainerConfig()


def test_the_command_line_beats_files_and_later_files_beat_earlier_ones():
    Path("first.yaml").write_text("seed: 1\ntrain: {max_steps: 1, max_epochs: 1}")
    config = load("seed=3", "config=first.yaml", file="seed: 2\ntrain: {max_steps: 2}")
    assert (config.seed, config.train.max_steps, config.train.max_epochs) == (3, 2, 1)


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("precision", "no", "no"),
        ("optimizer.params.lr", "1e-4", 1e-4),
        ("optimizer.params.betas", "[0.9, 95e-2]", [0.9, 0.95]),
        ("optimizer.params.reduction", "none", "none"),
        ("optimizer.params.label", "'1'", "1"),
        ("train.max_steps", "1e4", 10_000),
        ("train.max_steps", "1_000", 1000),
        ("train.max_steps", "010", 10),
        ("train.max_time", "1:30:00", "1:30:00"),
        ("train.grad_clip", "None", None),
        ("train.grad_clip", "2", 2.0),
        ("run.name", "007", "007"),
        ("run.name", "1.10", "1.10"),
        ("run.name", "off", "off"),
        ("data.shuffle", "False", False),
        ("data.micro_batch_size", "auto", "auto"),
        ("data.micro_batch_size", "8", 8),
        ("log.trackers", "tensorboard,wandb", ["tensorboard", "wandb"]),
        ("log.trackers", "[]", []),
    ],
)
def test_values_mean_what_the_user_meant(key, text, meant):
    nested = "".join(f"\n{'  ' * depth}{name}:" for depth, name in enumerate(key.split(".")))
    for config in (load(f"{key}={text}"), load(f"--{key}={text}"), load(file=f"{nested} {text}")):
        assert repr(flatten_config(config)[key]) == repr(meant)


@pytest.mark.parametrize("name", ["a #b", "[/data/x]", "a=b", "x: y"])
def test_text_on_the_command_line_is_not_yaml(name):
    assert load(f"run.name={name}").run.name == name


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_editors_save_them(encoding, newline):
    config = load(file="seed: 3\nrun:\n  name: café\n".replace("\n", newline).encode(encoding))
    assert (config.seed, config.run.name) == (3, "café")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.max_step=5", "train.max_step is not a setting; did you mean train.max_steps"),
        ("max_steps=5", "did you mean train.max_steps"),
        ("epochs=5", "did you mean train.max_epochs"),
        ("train.batch_size=5", "did you mean data.batch_size"),
        ("learning_rate=0.1", "did you mean optimizer.params.lr"),
        ("optimizer.weight_decay=0.1", "did you mean optimizer.params.weight_decay"),
        ("seed=1 --seed=2", "seed is given twice"),
        ("compile", "compile has no value"),
        ("c.yaml", "write config=c.yaml"),
        ("config=absent.yaml", "absent.yaml"),
        ("data.batch_size=-4", "data.batch_size must be at least 1, not -4"),
        ("data.batch_size=1.5", "data.batch_size must be a whole number"),
        ("data.batch_size=8 data.batch_tokens=9", "both set"),
        ("data.micro_batch_size=big", "data.micro_batch_size"),
        ("compile=2", "compile must be true or false"),
        ("seed=true", "seed must be a whole number"),
        ("train=5", "train must be a section"),
        ("train.grad_clip=.nan", "train.grad_clip"),
        ("train.max_time=soon", "train.max_time"),
        ("precision=fp8", "precision must be bf16"),
        ("eval.mode=minimum", "eval.mode must be min or max"),
        ("optimizer.params.lr=0,1", "optimizer.params.lr must be a number"),
        ("log.trackers.0=wandb", "log.trackers must be a whole list"),
        ("log.trackers=[a,", "log.trackers"),
        ("seed=${oc.env:NOT_SET_ANYWHERE}", "seed cannot be resolved.*NOT_SET_ANYWHERE"),
        ("seed=${seed}", "seed cannot be resolved"),
        ("run.name=${oops", "run.name has a malformed interpolation"),
    ],
)
def test_a_bad_argument_gets_one_line_with_its_key(arguments, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(*arguments.split())
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("seed: 1\nseed: 2", 2, "seed is given twice"),
        ("train:\n  max_stepz: 2", 2, "train.max_stepz"),
        ("\nseed: many", 2, "seed must be"),
        ("train:\n\tmax_steps: 2", 2, "not tabs"),
        ("seed:\xa01\ndebug: true", 2, "no-break space"),
        ("seed: 1\n  debug: true", 2, "bad YAML"),
        ("seed:1", 1, "space after the colon"),
        ("seed: !!python/name:math.pi", 1, "tag"),
        (codecs.encode("\nrun: {name: café}", "cp1252"), 2, "save it as UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_place(content, line, message):
    with pytest.raises(ConfigError, match=f"c.yaml, line {line}: .*{message}") as error:
        load(file=content)
    assert "\n" not in str(error.value)


def test_a_script_prints_the_error_without_a_traceback():
    command = [sys.executable, "-c", "import accel_trainer; accel_trainer.load_config()", "sede=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: sede is not a setting; did you mean seed?\n")


def test_anchors_and_interpolations():
    config = load("train.max_steps=7", file="log: &often {every_steps: '${train.max_steps}'}\neval: {<<: *often}")
    assert config.log.every_steps == config.eval.every_steps == 7


def test_a_new_target_does_not_inherit_params():
    assert load("optimizer.params.eps=0.1").optimizer.params == {"lr": 3e-4, "eps": 0.1}
    assert load("optimizer.target=torch.optim.AdamW").optimizer.params == {"lr": 3e-4}
    file = "optimizer: {target: torch.optim.SGD, params: {momentum: 0.9}}"
    assert load("optimizer.params.lr=1", file=file).optimizer.params == {"momentum": 0.9, "lr": 1}
    assert load("optimizer.target=torch.optim.Adam", file=file).optimizer.params == {}


def test_a_higher_batch_budget_replaces_the_other_kind():
    assert load(schema=Custom).data == DataConfig(batch_tokens=4096)
    assert load("data.batch_size=8", schema=Custom).data == DataConfig(batch_size=8)
    assert load("data.batch_tokens=9", file="data: {batch_size: 8}", schema=Custom).data == DataConfig(batch_tokens=9)


def test_the_users_own_types_are_built_and_read_back():
    arguments = "norm=rms bias=no betas=[0,1] vocabulary=a/b blocks=[{width:\t2},{}] head.width=3 names.1=007"
    config = load(*(f"model.{argument}" for argument in arguments.split(" ")), schema=Custom)
    assert config.model == Model(64, Norm.RMS, "no", (0.0, 1.0), Path("a/b"), [Block(2), Block()], Block(3), {1: "007"})
    assert load(file=stored_yaml(config), schema=Custom) == config == resolve_config(config)


def test_a_required_setting_must_be_given():
    @dataclass
    class Needy(TrainerConfig):
        path: str = MISSING

    assert load("path=x", schema=Needy).path == "x"
    with pytest.raises(ConfigError, match="path has no default"):
        load(schema=Needy)


def test_a_schema_that_is_no_dataclass_is_refused():
    class Forgetful(TrainerConfig):
        width: int = 3

    with pytest.raises(ConfigError, match="@dataclass"):
        load(schema=Forgetful)


texts = st.text(max_size=8) | st.sampled_from(["1", "1e4", "no", "null", "None", "007", "[a]", "${x}", "\\${x}", "<<"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def test_whatever_is_stored_reads_back_the_same():
    @given(values)
    def check(value):
        config = TrainerConfig(optimizer=OptimizerConfig(params={"lr": 0.1, "value": value}))
        assert repr(load(file=stored_yaml(config))) == repr(config)

    check()


def test_every_form_of_config_is_accepted_and_checked():
    expected = load("train.max_steps=10", "precision=no", "run.dir=out")
    nested = {"train": {"max_steps": 1e1}, "precision": "no", "run": {"dir": Path("out")}}
    outer = OmegaConf.create("n: 10\ntrainer: {train: {max_steps: '${n}'}, precision: no, run: {dir: out}}")
    for form in (nested, {"train.max_steps": 10, "precision": "no", "run.dir": "out"}, outer.trainer, expected):
        assert resolve_config(form) == expected
    with pytest.raises(ConfigError, match=r"data\.batch_size"):
        resolve_config(TrainerConfig(data=DataConfig(batch_size=0)))
    with pytest.raises(ConfigError, match="subclass of TrainerConfig"):
        resolve_config({"network": {"width": 3}})
    with pytest.raises(ConfigError, match="load_config"):
        resolve_config("c.yaml")


def test_a_structured_dictconfig_keeps_its_schema():
    assert resolve_config(OmegaConf.structured(Custom)) == Custom()


def test_help_lists_every_key_with_its_default_and_meaning(capsys):
    with pytest.raises(SystemExit) as stop:
        load("--help", schema=Custom)
    text = capsys.readouterr().out
    assert stop.value.code == 0
    assert re.search(r"model.width=64 +the hidden size", text)
    assert re.search(r"data.batch_tokens=4096 +or rows", text)
    assert all(f"  {key}=" in text and meaning for key, _, meaning in describe_settings(TrainerConfig))


def test_the_manual_lists_every_key_with_its_default():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    rows = [f"| `{key}` | `{default}` |" for key, default, _ in describe_settings(TrainerConfig)]
    assert [row for row in rows if row not in manual] == []


@dataclass
class Loss:
    target: str = "torch.nn.MSELoss"
    params: dict[str, Any] = field(default_factory=lambda: {"reduction": "sum"})


@dataclass
class Losses(TrainerConfig):
    many: list[Loss] = field(default_factory=list)
    named: dict[str, Loss] = field(default_factory=dict)
    maybe: Loss | None = None


@pytest.mark.parametrize(("target", "params"), [("torch.nn.L1Loss", {}), ("torch.nn.MSELoss", {"reduction": "sum"})])
def test_a_new_target_drops_the_default_params_in_every_kind_of_section(target, params):
    config = load(f"many=[{{target: {target}}}]", f"named.a.target={target}", f"maybe.target={target}", schema=Losses)
    assert config.many[0] == config.named["a"] == config.maybe == Loss(target, params)
    assert load(file=stored_yaml(config), schema=Losses) == config


def test_quoted_numbers_of_an_optimizer_are_numbers():
    given = {"lr": "0.001", "eps": "1e-8", "betas": ["0.9", 0.99], "label": "1"}
    meant = {"lr": 0.001, "eps": 1e-8, "betas": [0.9, 0.99], "label": "1"}
    assert load(file=f"optimizer: {{params: {given}}}").optimizer.params == meant
    assert resolve_config({"optimizer": {"params": given}}).optimizer.params == meant
    assert resolve_config(TrainerConfig(optimizer=OptimizerConfig(params=given))).optimizer.params == meant


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("groups", "[{params: head, lr: 1e-2}]", [{"params": "head", "lr": 0.01}]),
        ("groups", "[{params: [0, 1.10, '*.on'], lr: '1e-2'}]", [{"params": ["0", "1.10", "*.on"], "lr": 0.01}]),
        (
            "groups",
            "[{params: 2, betas: [0, 0.5]}, {params: no}]",
            [{"params": "2", "betas": [0, 0.5]}, {"params": "no"}],
        ),
        ("no_decay", "true", True),
        ("no_decay", "off", False),
        ("no_decay", "bias,*norm*", ["bias", "*norm*"]),
        ("no_decay", "['*.bias', 1]", ["*.bias", "1"]),
    ],
)
def test_parameter_groups_from_every_source_and_back(key, text, meant):
    nested = {"optimizer": {key: meant}}
    partly_omegaconf = {"optimizer": {key: OmegaConf.create(nested).optimizer[key]}}
    configs = [load(f"optimizer.{key}={text}"), load(file=f"optimizer:\n  {key}: {text}")]
    for config in [*configs, *map(resolve_config, (nested, OmegaConf.create(nested), partly_omegaconf))]:
        assert repr(getattr(config.optimizer, key)) == repr(meant)
        assert repr(load(file=stored_yaml(config))) == repr(config)


def test_a_pattern_that_starts_with_a_star_needs_quotes_only_in_a_file():
    config = load("optimizer.no_decay=[*.bias, *norm*]", "optimizer.groups=[{params: *.head, lr: 1}]").optimizer
    assert (config.no_decay, config.groups) == (["*.bias", "*norm*"], [{"params": "*.head", "lr": 1}])
    with pytest.raises(ConfigError, match=r"line 1.*put quotes"):
        load(file="optimizer: {no_decay: [*.bias]}")


def test_a_later_source_replaces_the_alternative_setting():
    file = "eval: {every_steps: 5}\nschedule: {warmup_steps: 9}"
    config = load("eval.every_epochs=2", "schedule.warmup_share=0.1", file=file)
    assert (config.eval.every_steps, config.schedule.warmup_steps) == (None, 0)


@pytest.mark.parametrize("form", ["text", "list", "reversed"])
def test_interpolations_that_multiply_are_refused(form):
    def level(number):
        references = [f"${{optimizer.params.a{number - 1}}}"] * 10
        return references if form == "list" else "".join(references)

    params = {f"a{number}": level(number) for number in (range(8, 0, -1) if form == "reversed" else range(1, 9))}
    with pytest.raises(ConfigError, match="expand to more than"):
        resolve_config({"optimizer": {"params": {"a0": "x" * 10, **params}}})


def test_interpolations_keep_their_meaning():
    params = {
        "size": {"width": "${seed}"},
        "copy": "${.size}",
        "through": "${.copy.width}",
        "items": ["${..through}", "w${.0}"],
        "fallback": "${oc.select:absent,4}",
        "escaped": "\\${seed}",
        "again": "${.escaped}",
    }
    tree = {"seed": 3, "optimizer": {"params": {"lr": 1, **params}}}
    expected = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)["optimizer"]["params"]
    assert resolve_config(tree).optimizer.params == expected
    with pytest.raises(ConfigError, match="cannot be resolved"):
        resolve_config({"optimizer": {"params": {"a": "${.b}", "b": "${.a}"}}})
