"""Drawing a training set-up from a seed, for `chaos.py`. `chaos_job.py` builds what is drawn here."""

import random
from dataclasses import dataclass
from typing import Any

LAYOUTS = ("one process", "DDP", "FSDP2")
TRANSFORMERS = ("llama", "bert", "lora")
MODELS = ("mlp", "conv", "conv with BatchNorm", "tied", "two models", *TRANSFORMERS)
OPTIMIZERS = ("AdamW", "SGD", "RMSprop", "groups", "list", "schedule-free")
OWN_SCHEDULERS = ("SequentialLR", "OneCycleLR", "ReduceLROnPlateau")
DATASETS = ("list", "augmented dataset", "DataLoader")
STREAMS = ("stream", "stream with state", "split stream", "datasets stream")
MIXTURES = ("mixture of datasets", "mixture with a stream")
STORAGES = ("disk", "disk and mirror", "mirror only")  # the last loses the run's folder with each kill


@dataclass(frozen=True)
class Recipe:
    seed: int
    layout: str
    model: str
    bf16_weights: bool
    optimizer: str
    scheduler: str | None  # None: the config's schedule
    data: str
    samples: int
    mix_by: str
    eval_sets: int
    ema: bool
    own_saves: bool  # a callback calls save_checkpoint
    storage: str
    bad_steps: dict[int, float]  # what the loss of these steps is multiplied by
    config: dict[str, Any]

    @property
    def processes(self) -> int:
        return 1 if self.layout == "one process" else 2


class Dice:
    """Each choice has a generator of its own, so adding one leaves the other choices of a seed as they were."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def pick(self, name: str, *options: Any) -> Any:
        return random.Random(f"{self._seed}/{name}").choice(options)

    def chance(self, name: str, probability: float) -> bool:
        return random.Random(f"{self._seed}/{name}").random() < probability


def draw_recipe(seed: int) -> Recipe:
    dice = Dice(seed)
    layout, model = LAYOUTS[seed % len(LAYOUTS)], dice.pick("model", *MODELS)
    data = dice.pick("data", *DATASETS, *STREAMS, *MIXTURES)
    optimizer = dice.pick("optimizer", *OPTIMIZERS)
    eval_sets, steps = dice.pick("eval sets", 0, 1, 1, 1, 2), dice.pick("steps", *range(13, 18))
    limit = dice.pick("limit", "steps", "steps", "epochs", "tokens")
    scheduler = dice.pick("scheduler", None, None, None, *OWN_SCHEDULERS)
    if optimizer == "schedule-free" or (scheduler == "ReduceLROnPlateau" and not eval_sets):
        scheduler = None

    config = {
        "seed": seed,
        "precision": dice.pick("precision", "fp32", "fp32", "bf16"),
        "train": _train(dice, model, limit, steps),
        "data": _batching(dice, layout, model, data),
        "checkpoint": {
            "every_steps": dice.pick("save every", 1, 2, 3, 5),
            "keep_last": dice.pick("keep last", 1, 1, 2),
            "keep_best": dice.pick("keep best", 1, 2),
            "background": dice.chance("background", 0.7),
            "save_frozen": dice.chance("save frozen", 0.5),
        },
        "log": {
            "every_steps": dice.pick("log every", 1, 3, 4),
            "trackers": dice.pick("board", [], [], ["tensorboard"]),
        },
    }
    if optimizer in ("AdamW", "SGD", "RMSprop", "groups"):
        config["optimizer"] = _optimizer(optimizer, model)
    if scheduler is None:
        config["schedule"] = _schedule(dice, optimizer, steps if limit == "epochs" and data not in DATASETS else None)
    if eval_sets:
        config["eval"] = _evaluation(dice, eval_sets)
    return Recipe(
        seed=seed,
        layout=layout,
        model=model,
        bf16_weights=config["precision"] == "bf16" and dice.chance("bf16 weights", 0.3),
        optimizer=optimizer,
        scheduler=scheduler,
        data=data,
        samples=dice.pick("samples", *range(36, 52)),
        mix_by=dice.pick("mix by", "samples", "tokens"),
        eval_sets=eval_sets,
        ema=optimizer != "schedule-free" and dice.chance("ema", 0.5),
        own_saves=dice.chance("own saves", 0.3),
        storage=dice.pick("storage", *STORAGES, *["disk"] * 7),
        bad_steps=dice.pick("bad steps", {}, {9: 1e4, 12: 1e4}, {4: float("nan"), 10: 1e4, 11: 1e4}),
        config=config,
    )


def _train(dice: Dice, model: str, limit: str, steps: int) -> dict[str, Any]:
    limits = {"steps": {"max_steps": steps}, "epochs": {"max_epochs": 2}, "tokens": {"max_tokens": 70 * steps}}
    return limits[limit] | {
        "grad_clip": dice.pick("clip", 1.0, 0.1),
        "skip_spikes": dice.chance("skip spikes", 0.5),
        "activation_checkpointing": model in TRANSFORMERS and dice.chance("activation checkpointing", 0.25),
        "timeout": dice.pick("timeout", None, None, "10m"),
    }


def _batching(dice: Dice, layout: str, model: str, data: str) -> dict[str, Any]:
    config: dict[str, Any] = {"pack": model in TRANSFORMERS and dice.chance("pack", 0.6)}
    cuts = [{}, {"micro_batch_size": 3}, {"micro_batch_tokens": 48}]
    config |= dice.pick("cut", *cuts, {} if layout == "FSDP2" else {"micro_batch_size": "auto"})
    if data == "DataLoader":
        return config
    if dice.chance("token budget", 0.5):
        config |= {"batch_tokens": 80, "group_lengths": not config["pack"] or dice.chance("group lengths", 0.5)}
    else:
        config |= {"batch_size": dice.pick("batch size", 6, 7, 8), "drop_last": dice.chance("drop last", 0.3)}
    config |= {"num_workers": dice.pick("workers", 0, 0, 0, 0, 0, 0, 1, 2), "split_by_process": data == "split stream"}
    if data in STREAMS or data == "mixture with a stream":
        config["stream_workers"] = dice.pick("stream workers", 0, 0, 1, 2)
    return config


def _optimizer(name: str, model: str) -> dict[str, Any]:
    if name == "groups":
        special = {"llama": "*mlp*", "bert": "*attention*", "lora": "*lora_B*"}.get(model, "*embedding*")
        return {"params": {"lr": 0.01}, "no_decay": True, "groups": [{"params": special, "lr": 0.03}]}
    extra = {"AdamW": {}, "SGD": {"momentum": 0.9}, "RMSprop": {"centered": True, "momentum": 0.5}}[name]
    return {"target": f"torch.optim.{name}", "params": {"lr": 0.01, **extra}}


def _schedule(dice: Dice, optimizer: str, horizon: int | None) -> dict[str, Any]:
    if optimizer == "schedule-free":
        return {"name": "constant"}
    warmup = dice.pick("warm-up", {}, {"warmup_steps": 3}, {"warmup_share": 0.25})
    return {"name": dice.pick("schedule", "constant", "linear", "cosine", "wsd"), "total_steps": horizon, **warmup}


def _evaluation(dice: Dice, sets: int) -> dict[str, Any]:
    return {
        **dice.pick("evaluate", {"every_steps": 3}, {"every_steps": 5}, {"every_epochs": 1}),
        "metric": "loss" if sets == 1 else "first/loss",
        # With 0.5, few evaluations are an improvement, so the best is an early step and patience runs out.
        "min_delta": dice.pick("min delta", 0.0, 0.5),
        "patience": dice.pick("patience", None, 2),
        "at_start": dice.chance("evaluate at start", 0.25),
        "max_samples": dice.pick("evaluation subset", None, None, 9),
    }
