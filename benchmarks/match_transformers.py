"""Twenty steps of a causal language model without dropout, here and in transformers.Trainer, on the same batches."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from accel_trainer import Trainer, set_seed

STEPS, BATCH_SIZE, RATE = 20, 4, 5e-5
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def build(name):
    set_seed(0)
    if name is None:
        config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2, **NO_DROPOUT)
        return transformers.GPT2LMHeadModel(config)
    return transformers.AutoModelForCausalLM.from_pretrained(name, **NO_DROPOUT)


def samples(name):
    """This file's own lines, which have very different lengths."""
    encode = transformers.AutoTokenizer.from_pretrained(name).encode if name else lambda line: list(line.encode())
    lines = [line.strip() for line in Path(__file__).read_text().splitlines() if len(line.strip()) > 12]
    return [{"input_ids": encode(lines[i % len(lines)])} for i in range(STEPS * BATCH_SIZE)]


def collate(batch):
    labels = pad_sequence([torch.tensor(sample["input_ids"]) for sample in batch], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


def ours(name, folder):
    config = {
        "run": {"root": folder},
        "train": {"max_steps": STEPS},
        "data": {"batch_size": BATCH_SIZE, "micro_batch_size": 3, "shuffle": False},
        "optimizer": {"params": {"lr": RATE, "weight_decay": 0.0}},
        "schedule": {"name": "linear"},
        "log": {"every_steps": 1, "trackers": []},
    }
    trainer = Trainer(build(name), samples(name), config=config, collate_fn=collate)
    trainer.fit()
    return [json.loads(line)["loss"] for line in (trainer.run_dir / "metrics.jsonl").read_text().splitlines()]


def theirs(name, folder):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=RATE,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    model = build(name)
    # GPT-2 leaves this unset, and that Trainer then divides by a count with each row's first token, never a target.
    model.loss_type = "ForCausalLM"
    trainer = transformers.Trainer(model, arguments, collate, samples(name))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--quick", action="store_true", help="a tiny random GPT-2, with no download")
    arguments = parser.parse_args()
    name = None if arguments.quick else arguments.model
    with tempfile.TemporaryDirectory() as folder:
        gap = max(abs(a - b) for a, b in zip(ours(name, folder), theirs(name, folder), strict=True))
    print(f"largest difference in loss over {STEPS} steps: {gap:.1e}")
    if gap > 1e-4:
        raise SystemExit("the losses differ by more than 1e-4")


if __name__ == "__main__":
    main()
