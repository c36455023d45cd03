"""Fine-tune ESM-2 on your own sequences by masked-language modelling. A Hugging Face model needs no subclass.

pip install transformers
accelerate launch examples/esm2_finetune.py fasta=my_family.fasta train.max_epochs=3
"""

import zlib
from dataclasses import dataclass, field

from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from accel_trainer import Trainer, TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import DataConfig, OptimizerConfig, setting
from accel_trainer.protein import SAMPLE_PROTEINS, read_sequences


@dataclass
class Config(TrainerConfig):
    fasta: str | None = setting(None, "the sequences; null = the sample that ships with the package")
    pretrained: str = setting("facebook/esm2_t6_8M_UR50D", "a Hub repo or a folder")
    max_tokens: int = setting(1024, "longer sequences lose their ends")
    data: DataConfig = field(default_factory=lambda: DataConfig(batch_tokens=4096))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 5e-5}))


def main() -> None:
    config = load_config(Config)
    set_seed(config.seed)
    tokenizer = AutoTokenizer.from_pretrained(config.pretrained)
    model = AutoModelForMaskedLM.from_pretrained(config.pretrained)
    # The masked-language loss never reaches the contact head, and DDP refuses parameters that get no gradient.
    model.esm.contact_head.requires_grad_(False)

    train_data, eval_data = [], []
    for record in read_sequences(config.fasta or SAMPLE_PROTEINS):
        sample = tokenizer(record.sequence, truncation=True, max_length=config.max_tokens)
        held_out = zlib.crc32(record.sequence.encode()) % 20 == 0  # by content, so duplicates fall on one side
        (eval_data if held_out else train_data).append(dict(sample))

    collator = DataCollatorForLanguageModeling(tokenizer, pad_to_multiple_of=config.data.length_multiple)
    trainer = Trainer(model, train_data, eval_data or None, config=config, collate_fn=collator)
    if eval_data:
        trainer.evaluate(name="start")  # the loss to beat; on proteins at large, ESM-2 has little left to learn
    trainer.fit()
    trainer.accelerator.print(f"model       {trainer.export(trainer.run_dir / 'export', tokenizer=tokenizer)}")


if __name__ == "__main__":
    main()
