"""What to suggest for a key that is not a setting: a misspelt one, a misplaced one, or another trainer's flag."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from accel_trainer.config.fields import defaults, field_types, section_type
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.secrets import is_secret_name
from accel_trainer.config.text import guess
from accel_trainer.config.trees import Key, dotted

# Our setting, and its names in transformers' TrainingArguments, Lightning's Trainer and common scripts.
_FLAGS_BY_SETTING = {
    "seed": "data_seed seed_everything random_seed",
    "precision": "mixed_precision",
    "precision=bf16": "bf16",
    "precision=fp16": "fp16",
    "compile": "torch_compile",
    "debug": "detect_anomaly",
    "run.dir": "output_dir",
    "run.root": "default_root_dir logging_dir",
    "run.name": "run_name",
    "run.resume": "resume_from_checkpoint ckpt_path",
    "train.max_steps": "steps num_steps max_train_steps",
    "train.max_epochs": "epochs num_epochs num_train_epochs",
    "train.grad_clip": "max_grad_norm gradient_clip_val clip_grad_norm",
    "train.find_unused_parameters": "ddp_find_unused_parameters",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.timeout": "ddp_timeout",
    "data.batch_size": "batch_size train_batch_size per_device_train_batch_size",
    "data.batch_tokens": "group_by_length",
    "data.micro_batch_size": "gradient_accumulation_steps accumulate_grad_batches",
    "data.micro_batch_size=auto": "auto_find_batch_size",
    "data.num_workers": "dataloader_num_workers workers",
    "data.drop_last": "dataloader_drop_last",
    "data.pack": "packing padding_free",
    "optimizer.target": "optim",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.momentum": "momentum",
    "optimizer.params.betas": "betas adam_beta1 adam_beta2",
    "optimizer.params.eps": "eps adam_epsilon",
    "schedule.name": "lr_scheduler_type lr_scheduler scheduler",
    "schedule.warmup_steps": "num_warmup_steps",
    "schedule.warmup_share": "warmup_ratio",
    "eval.every_steps": "eval_steps val_check_interval eval_strategy evaluation_strategy",
    "eval.every_epochs": "check_val_every_n_epoch",
    "eval.batch_size": "eval_batch_size per_device_eval_batch_size",
    "eval.max_samples": "max_eval_samples limit_val_batches",
    "eval.at_start": "eval_on_start num_sanity_val_steps",
    "eval.metric": "metric_for_best_model monitor",
    "eval.mode": "greater_is_better",
    "eval.patience": "early_stopping_patience",
    "eval.min_delta": "early_stopping_threshold",
    "checkpoint.every_steps": "save_steps save_strategy every_n_train_steps checkpointing_steps",
    "checkpoint.keep_last": "save_total_limit",
    "checkpoint.keep_best": "save_top_k load_best_model_at_end",
    "log.every_steps": "logging_steps log_every_n_steps logging_strategy",
    "log.trackers": "report_to logger",
    "hub.repo_id": "hub_model_id push_to_hub",
    "hub.private": "hub_private_repo",
    "hub.push": "hub_strategy",
}
SETTING_FOR_FLAG = {flag: setting for setting, flags in _FLAGS_BY_SETTING.items() for flag in flags.split()}

# Where the other trainer's number would mean something else here.
_DIFFERENCES = {
    "data.batch_size": "It counts the samples of one step over all processes",
    "eval.batch_size": "It counts the samples of one batch over all processes",
    "data.micro_batch_size": "Gradients are accumulated over micro-batches of that size, up to data.batch_size",
}
_LAUNCHER_FLAGS = ("devices", "gpus", "num_nodes", "accelerator", "strategy", "fsdp", "num_processes", "use_cpu")


def suggest(name: Any, schema: Any, key: Key, value: Any = None) -> str:
    """The second half of the error for `name`, which the section `schema` at `key` does not have."""
    wanted = str(name).lstrip("-").replace("-", "_")
    if not key and wanted == "trainer" and isinstance(value, Mapping) and value:  # Lightning's --trainer.max_epochs
        return suggest(next(iter(value)), schema, key)

    # Where several keys end in the same name, the shallowest wins, and then the first.
    by_last_name = {str(known[-1]): known for known in sorted(_known_keys(schema, key), key=len)[::-1]}
    in_other_sections = [known for known in _known_keys(TrainerConfig, ()) if known[-1] == wanted]
    if wanted in by_last_name:
        return _did_you_mean(dotted(by_last_name[wanted]))
    if wanted in SETTING_FOR_FLAG:
        return _did_you_mean(SETTING_FOR_FLAG[wanted])
    if len(in_other_sections) == 1:
        return _did_you_mean(dotted(in_other_sections[0]))
    if not key and wanted in _LAUNCHER_FLAGS:
        return "devices and processes are options of `accelerate launch`, and go before the script's name"
    if close := difflib.get_close_matches(wanted, by_last_name, n=1):
        return _did_you_mean(dotted(by_last_name[close[0]]))

    names = list(field_types(schema))
    if "params" in names and "target" in names:
        return _did_you_mean(dotted((*key, "params", name)))
    if key:
        return f"{dotted(key)} has {', '.join(names)}"
    return f"there are {', '.join(names)}, and a subclass of TrainerConfig can add more"


def explain_bare_argument(argument: str, following: str, schema: Any) -> str:
    """The error for a command-line argument without "=", such as the first half of `--learning_rate 0.1`."""
    name = argument.strip().lstrip("-")
    if name.endswith((".yaml", ".yml")):
        return f"{argument} has no value; write config={name}, or see --help"
    if name == "config":
        return f"{argument} has no value; write config=FILE.yaml, or see --help"
    parts, section = name.split("."), schema
    for depth, part in enumerate(parts):
        if section is None:  # inside a dict such as optimizer.params, any key is allowed
            break
        if part not in field_types(section):
            advice = suggest(part, section, tuple(parts[:depth]), dict.fromkeys(parts[depth + 1 :]))
            return f"{argument} is not a setting (settings are written key=value); {advice}"
        section = section_type(field_types(section)[part])
    if section is not None:
        return f"{argument} is a section; write {name}.KEY=VALUE, where KEY is one of {', '.join(field_types(section))}"
    value = following if isinstance(guess(following), int | float) and not is_secret_name(name) else "VALUE"
    return f"{argument} has no value; write {name}={value}, or see --help"


def _did_you_mean(setting: str) -> str:
    return f"did you mean {setting}? {_DIFFERENCES.get(setting, '')}".rstrip()


def _known_keys(schema: Any, key: Key) -> Iterator[Key]:
    """The keys of `schema`, of its sections, and of their default dicts, such as optimizer.params.lr."""
    for name, kind in field_types(schema).items():
        yield (*key, name)
        if section := section_type(kind):
            yield from _known_keys(section, (*key, name)) if section is not schema else ()
        elif isinstance(default := defaults(schema)[name], dict):
            yield from ((*key, name, inner) for inner in default)
