"""Text classification with accuracy and F1: which module of Python's standard library does a docstring come from?

accelerate launch examples/text_classification.py
"""

import inspect
import random
from dataclasses import dataclass, field
from importlib import import_module

import torch
import transformers

from accel_trainer import Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import EvalConfig, OptimizerConfig, ScheduleConfig, TrainConfig

MODULES = ["os", "decimal", "asyncio", "logging"]


@dataclass
class Config(TrainerConfig):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_epochs=4))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 2e-4}, no_decay=True))
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(warmup_share=0.1))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(metric="f1", mode="max"))


class Classifier(Trainer):
    def compute_metrics(self, outputs):
        guess, truth = outputs["logits"].argmax(-1), outputs["labels"]
        hits, guessed, true = (torch.bincount(x, minlength=len(MODULES)) for x in (truth[guess == truth], guess, truth))
        return {"accuracy": hits.sum() / len(truth), "f1": (2 * hits / (guessed + true).clamp(min=1)).mean()}


def docstrings(module):
    members = [value for name, value in vars(import_module(module)).items() if name[0] != "_"]
    members += [method for kind in members if inspect.isclass(kind) for method in vars(kind).values()]
    return sorted({member.__doc__ for member in members if inspect.isroutine(member) and member.__doc__})


if __name__ == "__main__":
    config = load_config(Config)
    set_seed(config.seed)
    transformers.logging.set_verbosity_error()  # or it reports that the classification head is new
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    names = dict(enumerate(MODULES))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(config.model, id2label=names)
    texts = [(text, label) for label, module in names.items() for text in docstrings(module)]
    random.shuffle(texts)
    rows = [{**tokenizer(text, truncation=True, max_length=48), "labels": label} for text, label in texts]

    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = Classifier(model, rows[100:], rows[:100], config=config, collate_fn=collator, tokenizer=tokenizer)
    trainer.fit()

    classify = transformers.pipeline("text-classification", model=str(trainer.export(trainer.run_dir / "export")))
    for text in ["Remove a directory and return its path.", "Cancel the task and wait for the event loop."]:
        trainer.accelerator.print(f"{text} -> {classify(text)[0]['label']}")
