"""Protein language models: files, splits, an encoder compatible with Profluent-E1, variant scores and embeddings."""

from accel_trainer.protein.collator import E1Collator
from accel_trainer.protein.embedding import embed
from accel_trainer.protein.homologs import HomologDataset
from accel_trainer.protein.job import DatasetConfig, MaskingConfig, ModelConfig
from accel_trainer.protein.model import E1ForMaskedLM
from accel_trainer.protein.model_config import E1Config
from accel_trainer.protein.preparer import E1BatchPreparer, get_context
from accel_trainer.protein.reading import read_sequences, read_table
from accel_trainer.protein.rows import DataPrepConfig
from accel_trainer.protein.scoring import score_variants
from accel_trainer.protein.sequences import SequenceDataset
from accel_trainer.protein.sources import SAMPLE_PROTEINS
from accel_trainer.protein.split_report import SplitReport
from accel_trainer.protein.splits import count_near_copies, split_sequences
from accel_trainer.protein.table_splits import split_table
from accel_trainer.protein.tokenizer import get_tokenizer
from accel_trainer.protein.trainer import E1Trainer

__all__ = [
    "SAMPLE_PROTEINS",
    "DataPrepConfig",
    "DatasetConfig",
    "E1BatchPreparer",
    "E1Collator",
    "E1Config",
    "E1ForMaskedLM",
    "E1Trainer",
    "HomologDataset",
    "MaskingConfig",
    "ModelConfig",
    "SequenceDataset",
    "SplitReport",
    "count_near_copies",
    "embed",
    "get_context",
    "get_tokenizer",
    "read_sequences",
    "read_table",
    "score_variants",
    "split_sequences",
    "split_table",
]
