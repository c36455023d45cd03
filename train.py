"""Train an E1 protein model.

accelerate launch train.py                              a tiny model, on the proteins that ship with the package
accelerate launch train.py dataset.train=my.fasta       on your own sequences, or on a folder of alignments
accelerate launch train.py model.pretrained=FOLDER optimizer.params.lr=2e-5     from weights in E1's format
python train.py --help                                  every setting
"""

from dataclasses import dataclass, field

from accel_trainer import TrainerConfig, load_config, set_seed
from accel_trainer.config.schema import DataConfig, EvalConfig, OptimizerConfig, ScheduleConfig, TrainConfig
from accel_trainer.protein import DatasetConfig, E1Trainer, MaskingConfig, ModelConfig, SplitReport


@dataclass
class Config(TrainerConfig):
    model: ModelConfig = field(default_factory=ModelConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    masking: MaskingConfig = field(default_factory=MaskingConfig)

    # Defaults that suit the tiny model on a laptop.
    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_steps=400))
    data: DataConfig = field(default_factory=lambda: DataConfig(batch_tokens=4096))
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={"lr": 1e-3}))
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(warmup_steps=30))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(every_steps=100))


def main() -> None:
    config = load_config(Config)
    set_seed(config.seed)  # before the model, whose initial weights it decides
    model = config.model.build()
    train_data, eval_data = config.dataset.build()
    collator = config.masking.build(pad_to_multiple_of=config.data.length_multiple)
    report = SplitReport(train_data, eval_data)
    trainer = E1Trainer(model, train_data, eval_data, config=config, collate_fn=collator, callbacks=[report])
    trainer.fit()
    trainer.accelerator.print(f"model       {trainer.export(trainer.run_dir / 'export')}")


if __name__ == "__main__":
    main()
