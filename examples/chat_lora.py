"""Chat fine-tuning with LoRA: the loss on the answers alone, packed, and a merged export that generates.

accelerate launch examples/chat_lora.py    # teaches a small chat model to answer with a date in ISO format
"""

import datetime
import random
from dataclasses import dataclass, field

import peft
import torch
import transformers

from accel_trainer import Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import CheckpointConfig, DataConfig, EvalConfig, OptimizerConfig, TrainConfig


@dataclass
class Config(TrainerConfig):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_steps=20))
    data: DataConfig = field(default_factory=lambda: DataConfig(batch_size=8, pack=True))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 1e-3}))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(at_start=True))
    checkpoint: CheckpointConfig = field(default_factory=lambda: CheckpointConfig(save_frozen=False))


def conversation():
    day = datetime.date(1950, 1, 1) + datetime.timedelta(random.randrange(30_000))
    question = random.choice(["{}", "Which date is {}?", "The letter was posted in Lisbon on {}. When was that?"])
    question = question.format(f"{day.day} {day:%B %Y}")
    return [{"role": "user", "content": question}, {"role": "assistant", "content": day.isoformat()}]


def tokenize(messages, tokenizer):
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    tokens = tokenizer.apply_chat_template(messages)["input_ids"]
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}  # -100 has no loss


if __name__ == "__main__":
    config = load_config(Config)
    set_seed(config.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    rows = [tokenize(conversation(), tokenizer) for _ in range(1000)]

    collator = transformers.DataCollatorForSeq2Seq(tokenizer)  # pads the labels too
    trainer = Trainer(model, rows[16:], rows[:16], config=config, collate_fn=collator, tokenizer=tokenizer)
    trainer.fit()

    folder = trainer.export(trainer.run_dir / "merged", merge=True)  # loads without PEFT
    merged, tokenizer = (kind.from_pretrained(folder) for kind in (type(base), transformers.AutoTokenizer))
    question = [{"role": "user", "content": "Which date is 20 July 1969?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = merged.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    trainer.accelerator.print(f"{question[0]['content']} -> {tokenizer.decode(answer, skip_special_tokens=True)}")
