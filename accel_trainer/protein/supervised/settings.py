"""The settings of `accel-trainer train`."""

from dataclasses import dataclass, field

from accel_trainer.config.schema import EvalConfig, OptimizerConfig, TrainConfig, TrainerConfig, setting
from accel_trainer.protein.job import ModelConfig


@dataclass
class TableConfig:
    path: str | None = setting(None, "a CSV or TSV file with sequences or mutants, and the column to predict")
    target: str | None = setting(None, "the column to predict; null = one named target, label, DMS_score or the like")
    task: str | None = setting(None, "regression or classes; null = regression for numbers other than 0 and 1")
    per_residue: bool | None = setting(None, "whether a cell has a label for each residue; null = judged by its length")
    ignore_label: str | None = setting(None, "a label that marks a residue as unlabelled")
    column: str | None = setting(None, "the column of sequences or mutants; null = found by its name")
    wild_type: str | None = setting(None, "a sequence or a FASTA file, for a table that lists only mutations")
    offset: int = setting(1, "the number of the wild type's first residue")
    split: str | None = setting(None, "column, similarity or hash; null = the first of these that suits the table")
    split_column: str | None = setting(None, "the column with train, validation and test; null = found by its name")
    split_identity: float | None = setting(None, "what counts as similar; null = 0.5, else 0.7 or 0.9 if need be")
    validation_share: float = setting(0.1, "the share of validation rows, if the table marks none")
    test_share: float = setting(0.1, "the share of test rows, if the table has no split")
    skip_invalid: bool = setting(False, "leave out and count rows with a bad sequence or label, instead of stopping")
    cache_dir: str | None = setting(None, "null = $ACCEL_TRAINER_CACHE, else ~/.cache/accel_trainer")


@dataclass
class PredictorConfig(ModelConfig):
    pretrained: str | None = setting(None, "a folder or Hub repo of E1 or ESM-2; null = a new E1 of the size below")
    frozen: bool | None = setting(None, "train only the head; null = true for a pretrained model")
    pooling: str = setting("mean", "how the residues' embeddings become the protein's: mean or max")
    head_size: int = setting(256, "the width of the head's hidden layer; 0 = a linear head")


@dataclass
class SupervisedConfig(TrainerConfig):
    table: TableConfig = field(default_factory=TableConfig)
    model: PredictorConfig = field(default_factory=PredictorConfig)

    train: TrainConfig = field(default_factory=lambda: TrainConfig(max_epochs=100))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(patience=20))
    # The job chooses the learning rate unless one is given, since fine-tuning needs a lower one than a new head does.
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(params={}))
