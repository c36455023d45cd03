"""What users may rely on is recorded in public_api.txt. Lines may be added to it, and never changed or removed.

`python -m tests.test_public_api` adds the new ones.
"""

import dataclasses
import importlib
import inspect
import runpy
from pathlib import Path

import accel_trainer
from accel_trainer import cli, protein, tracking

RECORD = Path(__file__).with_name("public_api.txt")
SECTIONS = ["Run", "Train", "Data", "Optimizer", "Schedule", "Eval", "Checkpoint", "Log", "Hub"]
PUBLIC = {
    "accel_trainer": accel_trainer.__all__,
    "accel_trainer.config.schema": ["setting", *(f"{section}Config" for section in SECTIONS)],
    "accel_trainer.distributed": ["rank", "local_rank", "world_size", "is_main", "device", "barrier"],
    "accel_trainer.protein": protein.__all__,
    "accel_trainer.tracking": tracking.__all__,
    "accel_trainer.watchdog": ["heartbeat"],
}


def members_of(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("accel_trainer")]
    members = {name: inspect.getattr_static(kind, name) for base in ours for name in vars(base) if name[0] != "_"}
    kinds = (property, classmethod, staticmethod)
    return {name: member for name, member in members.items() if inspect.isfunction(member) or isinstance(member, kinds)}


def signature_lines(name, function):
    """A line for each parameter, so that a new optional one only adds a line."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}({', '.join(required)})"
    for place, parameter in enumerate(parameters):
        if parameter.name not in required:
            where = place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name}: [{where}] {parameter.name}{default}"


def name_lines(name, value):
    is_ours = inspect.isclass(value) and inspect.isfunction(value.__init__)
    yield from signature_lines(name, value) if is_ours or inspect.isfunction(value) else [name]
    for member, definition in (members_of(value) if inspect.isclass(value) else {}).items():
        path = f"{name}.{member}"
        yield from [path] if isinstance(definition, property) else signature_lines(path, getattr(value, member))


def key_lines(section, prefix=""):
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from key_lines(value, f"{prefix}{field.name}.")
        else:
            yield f"key {prefix}{field.name} = {value!r}"


def flag_lines():
    [commands] = [action.choices for action in cli._parser()._actions if action.choices]
    for command, parser in commands.items():
        yield f"accel-trainer {command}"
        for action in parser._actions[1:]:
            yield f"accel-trainer {command} {(action.option_strings or [action.metavar])[0]} = {action.default!r}"


def public_surface():
    lines = [*key_lines(accel_trainer.TrainerConfig()), *flag_lines()]
    main_job = runpy.run_path(str(RECORD.parents[1] / "train.py"))["Config"]()
    for section in ("model", "dataset", "masking"):
        lines += key_lines(getattr(main_job, section), f"{section}.")
    for module, names in PUBLIC.items():
        for name in names:
            lines += name_lines(f"{module}.{name}", getattr(importlib.import_module(module), name))
    return lines


def test_nothing_public_is_removed_or_changed():
    assert sorted(set(RECORD.read_text().splitlines()) - set(public_surface())) == []


def test_everything_public_is_recorded():
    assert sorted(set(public_surface()) - set(RECORD.read_text().splitlines())) == []


def test_a_trainer_has_its_attributes_and_no_other_public_ones():
    from tests.support.toys import mlp, settings

    attributes = {name for name in vars(accel_trainer.Trainer(mlp(), config=settings())) if name[0] != "_"}
    assert attributes == {"model", "unwrapped_model", "accelerator", "config", "state", "run_dir", "tracker"}


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted({*RECORD.read_text().splitlines(), *public_surface()})) + "\n")
