"""Fine-tune ESM-2 on your own sequences by masked-language modelling. A Hugging Face model needs no subclass.

pip install transformers
accelerate launch examples/esm2_finetune.py fasta=my_family.a3m split=similarity train.max_epochs=3
"""

import json
import zlib
from dataclasses import dataclass, field

from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from accel_trainer import Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import DataConfig, OptimizerConfig, setting
from accel_trainer.protein import SAMPLE_PROTEINS, count_near_copies, read_sequences, split_sequences


@dataclass
class Config(TrainerConfig):
    fasta: str | None = setting(None, "a FASTA file or an alignment; null = the sample that ships with the package")
    pretrained: str = setting("facebook/esm2_t6_8M_UR50D", "a Hub repo or a folder")
    max_tokens: int = setting(1024, "longer sequences lose their ends")
    data: DataConfig = field(default_factory=lambda: DataConfig(batch_tokens=4096))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 5e-5}))
    split: str | None = setting(None, "how 5% are held out: hash or similarity; null = hash")


def split(sequences: list[str], method: str | None) -> tuple[list[str], list[str]]:
    if method == "similarity":
        return split_sequences(sequences, 0.05)
    if method not in (None, "hash"):
        raise SystemExit(f"error: split is {method!r}; use hash or similarity")
    held_out = {text for text in sequences if zlib.crc32(text.encode()) % 20 == 0}
    return [text for text in sequences if text not in held_out], [text for text in sequences if text in held_out]


def main() -> None:
    config = load_config(Config)
    set_seed(config.seed)
    tokenizer = AutoTokenizer.from_pretrained(config.pretrained)
    model = AutoModelForMaskedLM.from_pretrained(config.pretrained)
    # The masked-language loss never reaches the contact head, and DDP refuses parameters that get no gradient.
    model.esm.contact_head.requires_grad_(False)

    train, held_out = split(
        [record.sequence for record in read_sequences(config.fasta or SAMPLE_PROTEINS)], config.split
    )
    train_data, eval_data = (
        [dict(tokenizer(text, truncation=True, max_length=config.max_tokens)) for text in part]
        for part in (train, held_out)
    )

    collator = DataCollatorForLanguageModeling(tokenizer, pad_to_multiple_of=config.data.length_multiple)
    trainer = Trainer(model, train_data, eval_data or None, config=config, collate_fn=collator, tokenizer=tokenizer)
    if eval_data and trainer.accelerator.is_main_process:
        report = count_near_copies(train, held_out)
        trainer.tracker.print(f"warning: {report}; set split=similarity" if report.are_many else f"Split: {report}")
        (trainer.run_dir / "split.json").write_text(json.dumps({"near_copies": str(report), "held_out": held_out}))
    if eval_data:
        trainer.evaluate(name="start")  # the loss to beat; on proteins at large, ESM-2 has little left to learn
    trainer.fit()
    trainer.accelerator.print(f"model       {trainer.export(trainer.run_dir / 'export')}")


if __name__ == "__main__":
    main()
