"""The tiny training job that a recipe of `chaos_recipes.py` describes. Every model predicts tokens."""

import importlib
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from chaos_recipes import TRANSFORMERS, Recipe
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from accel_trainer import EMA, Callback, Mixture, Trainer, set_seed

VOCABULARY, WIDTH = 24, 16
PROMPT = [2, 3, 4]  # all samples begin alike, so that a resume cannot tell them apart by their first tokens


def import_libraries(recipe: Recipe) -> None:
    """Import what the job will, so that the processes which are forked for it need not."""
    names = ["torch._dynamo", "torch.utils.tensorboard", "torch.distributed.fsdp", "accel_trainer.trainer"]
    names += ["multiprocessing.queues", "multiprocessing.synchronize"]
    if recipe.model in TRANSFORMERS:
        family = "bert" if recipe.model == "bert" else "llama"
        names += [f"transformers.models.{family}.modeling_{family}"]
    names += ["peft"] * (recipe.model == "lora") + ["datasets"] * (recipe.data == "datasets stream")
    for name in names + ["schedulefree"] * (recipe.optimizer == "schedule-free"):
        importlib.import_module(name)
    if recipe.model in TRANSFORMERS:  # its first call compiles a thousand patterns
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(family)


def build_trainer(recipe: Recipe, folder: Path, rank: int, callback: Callback, notify: Callable[..., None]) -> Trainer:
    set_seed(recipe.seed)
    model = build_model(recipe)
    # Each launch has other global generators from here on, which must not matter.
    random.seed()
    np.random.seed()
    torch.seed()
    held_out = [make_samples(11, first_id=1000), make_samples(5, first_id=2000)]
    eval_data = [None, held_out[0], {"first": held_out[0], "second": held_out[1]}][recipe.eval_sets]
    config = {**recipe.config, "run": {"dir": str(folder), "snapshot_exclude": ["*"]}}
    if recipe.storage != "disk":
        config["checkpoint"] = config["checkpoint"] | {"mirror": mirror_of(folder).as_uri()}
    trainer = Job(
        model,
        build_data(recipe, rank),
        eval_data,
        config=config,
        collate_fn=None if recipe.data == "DataLoader" else collate,
        eval_collate_fn=collate,
        callbacks=[callback, *[OwnSaves()] * recipe.own_saves, Counting(), *[EMA(0.9)] * recipe.ema],
    )
    trainer.recipe, trainer.notify = recipe, notify
    return trainer


def mirror_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-mirror")


class Job(Trainer):
    recipe: Recipe
    notify: Callable[..., None]
    ids_in_step: list[int]

    def train_step(self, batches):
        self.ids_in_step = [number for batch in batches for number in batch["ids"].tolist()]
        if self.recipe.model != "two models":
            return super().train_step(batches)
        for name in self.model:
            self.optimize(lambda batch, name=name: self._training_loss(batch, self.model[name]), batches, name)
        return None

    def compute_loss(self, batch):
        return self._training_loss(batch, self.model)

    def eval_step(self, batch):
        self.notify("evaluation")
        return _loss(batch, self.model["second"] if self.recipe.model == "two models" else self.model)

    def _training_loss(self, batch, model):
        self.notify("step")
        return _loss(batch, model) * self.recipe.bad_steps.get(self.state.step, 1.0)

    def configure_optimizers(self):
        if self.recipe.optimizer in ("list", "schedule-free"):
            models = self.model if self.recipe.model == "two models" else {"": self.model}
            optimizers = {name: self._own_optimizers(model) for name, model in models.items()}
        else:
            built = super().configure_optimizers()
            optimizers = {name: [one] for name, one in (built if isinstance(built, dict) else {"": built}).items()}
        pairs = {name: [(one, self._scheduler(one)) for one in several] for name, several in optimizers.items()}
        return pairs.get("", pairs)

    def _own_optimizers(self, model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.recipe.optimizer == "list":
            return [torch.optim.NAdam(trained[::2], lr=0.01), torch.optim.SGD(trained[1::2], lr=0.05, momentum=0.9)]
        from schedulefree import AdamWScheduleFree

        return [AdamWScheduleFree(trained, lr=0.01, warmup_steps=2)]

    def _scheduler(self, optimizer):
        match self.recipe.scheduler:
            case "SequentialLR":
                phases = [lr_scheduler.LinearLR(optimizer, total_iters=5), lr_scheduler.ExponentialLR(optimizer, 0.9)]
                return lr_scheduler.SequentialLR(optimizer, phases, milestones=[5])
            case "OneCycleLR":
                has_momentum = {"momentum", "betas"} & optimizer.defaults.keys()
                steps = self.planned_steps or 200
                return lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps, cycle_momentum=bool(has_momentum))
            case "ReduceLROnPlateau":
                return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.2)
        return None


class OwnSaves(Callback):
    """Saves before the later callbacks, the logging and the evaluation of a step, which a resume must catch up on."""

    def on_step_end(self, trainer):
        if trainer.state.step % 3 == 0:
            trainer.save_checkpoint()


class Counting(Callback):
    """Its state shows a call that a resume has repeated or left out."""

    def __init__(self) -> None:
        self.steps = self.evaluations = 0

    def on_step_end(self, trainer):
        self.steps += 1
        trainer.log({"noise": random.random()})

    def on_evaluate(self, trainer, metrics):
        self.evaluations += 1

    def state_dict(self) -> dict[str, int]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


def _loss(batch: dict[str, torch.Tensor], model: Any) -> torch.Tensor:
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"])["loss"]


# Models.


class TokenModel(nn.Module):
    def __init__(self, body: nn.Module, tied: bool = False) -> None:
        super().__init__()
        self.embedding, self.body = nn.Embedding(VOCABULARY, WIDTH), body
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.body(self.embedding(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


class Convolutions(nn.Module):
    """Reads each token's embedding as one row of an image with four channels."""

    def __init__(self, batch_norm: bool) -> None:
        super().__init__()
        norm = nn.BatchNorm2d(6) if batch_norm else nn.Identity()
        self.layers = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), norm, nn.ReLU(), nn.Conv2d(6, 4, 3, padding=1))

    def forward(self, hidden):
        return self.layers(hidden.unflatten(2, (-1, 4)).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(2)


def build_model(recipe: Recipe) -> Any:
    dtype = torch.bfloat16 if recipe.bf16_weights else torch.float32
    if recipe.model in TRANSFORMERS:
        return _transformer(recipe.model).to(dtype)
    if recipe.model == "two models":
        return {"first": TokenModel(_mlp()).to(dtype), "second": TokenModel(_mlp(), tied=True).to(dtype)}
    if recipe.model.startswith("conv"):
        return TokenModel(Convolutions("BatchNorm" in recipe.model)).to(dtype, memory_format=torch.channels_last)
    return TokenModel(_mlp(), tied=recipe.model == "tied").to(dtype)


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.Dropout(0.2), nn.GELU(), nn.Linear(32, WIDTH), nn.LayerNorm(WIDTH))


def _transformer(name: str) -> nn.Module:
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 32, "max_position_embeddings": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    if name == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    if name == "llama":
        return model
    import peft

    adapters = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters)


# Data.


def make_samples(count: int, first_id: int = 0) -> list[dict[str, Any]]:
    rng = random.Random(first_id)
    tails = [
        rng.choices(range(5, VOCABULARY), range(VOCABULARY - 5, 0, -1), k=rng.randint(2, 12)) for _ in range(count)
    ]
    return [{"input_ids": PROMPT + tail, "id": first_id + index} for index, tail in enumerate(tails)]


def collate(samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Masks tokens at random, with the global generators of Python, NumPy and torch."""
    tokens = pad_sequence([torch.as_tensor(sample["input_ids"]) for sample in samples], batch_first=True)
    real = tokens != 0
    masked = real & (torch.rand(tokens.shape) < 0.2 * (random.random() + np.random.rand()))
    return {
        "input_ids": tokens.masked_fill(masked, 1),
        "attention_mask": real.long(),
        "labels": tokens.masked_fill(~real, -100),
        "ids": torch.tensor([sample["id"] for sample in samples]),
    }


class AugmentedDataset:
    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self.samples, self.lengths = samples, [len(sample["input_ids"]) for sample in samples]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.samples[index]
        return sample | {"input_ids": [*sample["input_ids"][:-1], random.randrange(5, VOCABULARY)]}


class Stream(IterableDataset):
    """Has another order in each epoch, and divides itself among workers as torch's manual shows."""

    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self.samples, self.epoch = samples, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._share())

    def _share(self) -> list[dict[str, Any]]:
        order, worker = random.Random(self.epoch).sample(self.samples, len(self.samples)), get_worker_info()
        return order if worker is None else order[worker.id :: worker.num_workers]


class StreamWithState(Stream):
    position = start = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.position, self.start = self.start, 0
        for sample in self._share()[self.position :]:
            self.position += 1
            yield sample
        self.position = 0

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = self.start = state["position"]


def build_data(recipe: Recipe, rank: int) -> Any:
    samples = make_samples(recipe.samples)
    match recipe.data:
        case "list":
            return samples
        case "augmented dataset":
            return AugmentedDataset(samples)
        case "DataLoader":
            return DataLoader(samples, batch_size=7, shuffle=True, collate_fn=collate)
        case "stream":
            return Stream(samples)
        case "stream with state":
            return StreamWithState(samples)
        case "split stream":  # into uneven shares
            return StreamWithState(samples if recipe.processes == 1 else [samples[:13], samples[13:]][rank])
        case "datasets stream":
            import datasets

            return datasets.Dataset.from_list(samples).to_iterable_dataset(4).shuffle(seed=0, buffer_size=5)
    second = StreamWithState if recipe.data == "mixture with a stream" else AugmentedDataset
    sources = {"large": samples[11:], "small": second(samples[:11])}
    return Mixture(sources, weights={"large": 0.6, "small": 0.4}, by=recipe.mix_by)
