"""Every setting, with its default and its meaning."""

# ruff: noqa: RUF009  (`setting` returns a field)

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


def setting(default: T, meaning: str) -> T:
    """A dataclass field whose meaning `--help` shows."""
    if isinstance(default, list | dict):
        return field(default_factory=lambda: deepcopy(default), metadata={"help": meaning})
    return field(default=default, metadata={"help": meaning})


@dataclass
class RunConfig:
    root: str | None = setting(None, "where numbered runs are made; null = $OUTPUT_DIR, else ./logs")
    name: str = setting("run", "the end of the folder's name, as in 0007_run")
    dir: str | None = setting(None, "an exact folder instead; the same command starts the run or continues it")
    resume: str | None = setting(None, "latest, a run's number, a run or checkpoint folder, hf://user/repo, or a URL")
    init_from: str | None = setting(None, "weights only, from the same kinds of source or a .safetensors file")
    trust_remote: bool = setting(False, "allow interpolations and targets outside torch.optim in a downloaded config")
    snapshot_exclude: list[str] = setting([], "patterns of files to leave out of code.tar.gz")
    check: bool = setting(False, "instead of training, check the promises on this job, print a table and exit")


@dataclass
class TrainConfig:
    max_steps: int | None = setting(None, "stop after this many optimizer steps")
    max_epochs: int | None = setting(None, "stop after this many epochs; one epoch when no limit at all is given")
    max_time: str | None = setting(None, "save and stop once this launch has run so long, as in 3h50m")
    grad_clip: float | None = setting(1.0, "the largest gradient norm; null = no clipping")
    freeze: list[str] = setting([], "patterns of the names of parameters that are not trained")
    on_nonfinite: str = setting("skip", "what a NaN or infinite loss or gradient does: skip or raise")
    max_skipped: int = setting(20, "skipped steps allowed in a row; one more is an error")
    find_unused_parameters: bool = setting(False, "let DDP train a model that leaves some parameters unused")
    max_tokens: int | None = setting(None, "stop with the first step that reaches this many real tokens")
    timeout: str | None = setting(None, "end the job when a process makes no progress for so long, as in 15m")
    skip_spikes: bool = setting(False, "skip a step whose gradient norm is far above the recent ones")
    activation_checkpointing: bool = setting(False, "recompute each layer in the backward pass, to save memory")
    tf32: bool | None = setting(None, "TF32 for fp32 matmuls and convolutions on GPUs; null = as torch is set")


@dataclass
class DataConfig:
    batch_size: int | None = setting(None, "samples a step, over all processes; 32 when batch_tokens is null too")
    batch_tokens: int | None = setting(None, "or rows x longest row of the global batch, with like lengths grouped")
    micro_batch_size: int | str | None = setting(None, "most samples in one forward pass, or auto")
    micro_batch_tokens: int | None = setting(None, "most rows x longest row in one forward pass")
    length_multiple: int = setting(1, "token budgets count lengths as rounded up to this; have the collator pad to it")
    shuffle: bool = setting(True, "a new order each epoch")
    drop_last: bool = setting(False, "with batch_size, leave out an epoch's short last batch in training")
    num_workers: int = setting(0, "loader processes for each training process")
    split_by_process: bool = setting(False, "each process's stream already holds only its own share")
    pack: bool = setting(False, "run each padded micro-batch without its padding; the gradient stays the same")
    group_lengths: bool = setting(True, "false, with data.pack: batch_tokens counts real tokens, in shuffled order")
    stream_workers: int = setting(0, "processes that read a stream ahead of the step")


@dataclass
class OptimizerConfig:
    target: str = setting("torch.optim.AdamW", "the optimizer's import path")
    params: dict[str, Any] = setting({"lr": 3e-4}, "its arguments; a new target does not inherit the old ones")
    no_decay: bool | list[str] = setting(False, "patterns of parameters without weight decay; true = biases and norms")
    groups: list[dict[str, Any]] = setting([], "parameters with their own settings, as in [{params: head, lr: 0.01}]")


@dataclass
class ScheduleConfig:
    name: str = setting("cosine", "constant, linear, cosine or wsd (warm-up, stable, decay)")
    warmup_steps: int = setting(0, "steps over which the learning rate rises")
    total_steps: int | None = setting(None, "the horizon; null = train.max_steps, else the planned steps")
    min_ratio: float = setting(0.0, "the final learning rate, as a share of the peak")
    decay_share: float = setting(0.1, "the share of the horizon that wsd spends decaying")
    warmup_share: float | None = setting(None, "the warm-up as a share of the horizon, instead of warmup_steps")


@dataclass
class EvalConfig:
    every_steps: int | None = setting(None, "steps between evaluations; null = each epoch")
    metric: str = setting("loss", "what decides best and patience; set/metric for one of several sets")
    mode: str = setting("min", "min or max")
    patience: int | None = setting(None, "stop after this many evaluations in a row without improvement")
    min_delta: float = setting(0.0, "an improvement must exceed this")
    batch_size: int | None = setting(None, "samples in an evaluation batch, over all processes; null = as in training")
    max_samples: int | None = setting(None, "evaluate a fixed random subset of at most this many samples of each set")
    every_epochs: int | None = setting(None, "epochs between evaluations, instead of every_steps")
    at_start: bool = setting(False, "also evaluate before the first step")


@dataclass
class CheckpointConfig:
    every_steps: int | None = setting(None, "steps between checkpoints")
    every_minutes: float | None = setting(30.0, "minutes between checkpoints")
    keep_last: int = setting(3, "how many of the newest to keep; -1 = all")
    keep_best: int = setting(5, "how many of the best to keep; -1 = all")
    background: bool = setting(True, "write on a thread, from a copy of the state; false needs no room for the copy")
    save_frozen: bool = setting(True, "false leaves out parameters that are not trained, such as a LoRA base")
    mirror: str | None = setting(None, "an fsspec URL that gets a copy of each checkpoint, as in s3://bucket/run")


@dataclass
class LogConfig:
    every_steps: int = setting(10, "steps between records of the training metrics")
    trackers: list[str] = setting(["tensorboard"], "tensorboard, and Accelerate's trackers such as wandb or mlflow")
    flops_per_token: float | None = setting(None, "training FLOPs of a token, for mfu; null = the model's estimate")


@dataclass
class HubConfig:
    repo_id: str | None = setting(None, "push to this repo while training, as in user/model")
    private: bool = setting(True, "whether the repo must be private")
    push: str = setting("best", "best, last, or checkpoints (which adds the newest resumable checkpoint)")
    delete_superseded: bool = setting(False, "free Hub storage by deleting this run's replaced files for good")


@dataclass
class TrainerConfig:
    """Subclass it, as a dataclass, to add sections of your own."""

    seed: int = setting(0, "decides the data order and every random draw in a step")
    precision: str | None = setting(None, "bf16, fp16, fp32 or no; null = the launcher's")
    compile: bool = setting(False, "run the model through torch.compile")
    debug: bool = setting(False, "blocking CUDA launches, anomaly detection and distributed debug output")
    run: RunConfig = field(default_factory=RunConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    hub: HubConfig = field(default_factory=HubConfig)
