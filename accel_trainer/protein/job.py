"""The `model`, `dataset` and `masking` sections of the main job, and what they build."""

import sys
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from accel_trainer.config.schema import setting
from accel_trainer.errors import ConfigError
from accel_trainer.protein.cache import warn_once
from accel_trainer.protein.collator import E1Collator
from accel_trainer.protein.homologs import HomologDataset
from accel_trainer.protein.model import E1ForMaskedLM
from accel_trainer.protein.model_config import E1Config
from accel_trainer.protein.rows import DataPrepConfig
from accel_trainer.protein.sequences import SequenceDataset
from accel_trainer.protein.sources import SAMPLE_PROTEINS, holds_alignments
from accel_trainer.protein.splits import warn_of_near_copies

ProteinDataset = SequenceDataset | HomologDataset


@dataclass
class ModelConfig:
    pretrained: str | None = setting(None, "a folder or Hub repo in E1's format, which then decides the size")
    hidden_size: int = setting(E1Config.hidden_size, "the width")
    intermediate_size: int | None = setting(None, "the MLP's inner width; null = 3 x hidden_size")
    num_hidden_layers: int = setting(E1Config.num_hidden_layers, "the depth")
    num_attention_heads: int = setting(E1Config.num_attention_heads, "query heads")
    num_key_value_heads: int | None = setting(None, "key and value heads; null = as many as query heads")
    global_attention_every_n_layers: int = setting(3, "every n-th layer also sees the earlier homologs; 0 = none")
    gradient_checkpointing: bool = setting(False, "save memory by computing each layer again in the backward pass")

    def build(self) -> E1ForMaskedLM:
        if self.pretrained is None:
            shape = self._shape()
            if self.intermediate_size is None:
                shape["intermediate_size"] = 3 * self.hidden_size
            model = E1ForMaskedLM(E1Config(**shape))
        else:
            model = E1ForMaskedLM.from_pretrained(self.pretrained).train()
            self._check_shape(model.config)
        model.config.gradient_checkpointing = self.gradient_checkpointing
        return model

    def _shape(self) -> dict[str, Any]:
        names = [each.name for each in fields(ModelConfig) if each.name not in ("pretrained", "gradient_checkpointing")]
        return {name: getattr(self, name) for name in names}

    def _check_shape(self, pretrained_config: Any) -> None:
        for name, value in self._shape().items():
            if value not in (getattr(ModelConfig, name), actual := getattr(pretrained_config, name, None)):
                raise ConfigError(f"model.{name}={value}, but model.pretrained has {actual}; leave one of them out")


@dataclass
class DatasetConfig:
    train: str | None = setting(None, "a FASTA file, table or alignment, or a folder or glob; null = the sample")
    eval: str | None = setting(None, "the same for evaluation; null = a held-out part of dataset.train")
    eval_share: float = setting(0.05, "the share of sequences, or of families, that is held out; 0 = none")
    max_tokens: int = setting(1024, "longer sequences are cropped to this; each has 4 tokens besides its residues")
    column: str | None = setting(None, "a table's sequence column; null = found by its name")
    skip_invalid: bool = setting(False, "leave out and count records that are not proteins, instead of stopping")
    cache_dir: str | None = setting(None, "null = $ACCEL_TRAINER_CACHE, else ~/.cache/accel_trainer")
    homologs: bool | None = setting(None, "put homologs before each query; null = if the files are alignments")
    max_row_tokens: int = setting(2048, "most tokens in a row of homologs and query")
    max_sequences: int = setting(16, "most sequences in such a row, the query included")
    min_identity: float = setting(0.0, "the least identity of a homolog to its query")
    max_identity: float = setting(0.95, "the most; near-copies would give the masked residues away")
    queries_per_family: int | None = setting(128, "most rows that an alignment gives in an epoch; null = all members")
    # These default to null, which leaves the experiment id of older runs as it was.
    split: str | None = setting(None, "how to hold out: hash, similarity, or column (a table's own); null = hash")
    split_identity: float | None = setting(None, "what counts as similar; null = 0.5, else 0.7 or 0.9 if need be")
    crop: str | None = setting(None, "how long homologs are cropped: random, or aligned to the query; null = random")
    min_coverage: float | None = setting(None, "leave out members that fill less than this share of the alignment")

    def build(self) -> tuple[ProteinDataset, ProteinDataset | None]:
        """The training data and the evaluation data."""
        if self.eval and (self.split or self.split_identity):
            raise ConfigError("dataset.eval and dataset.split both choose the held-out data; leave one of them out")
        data = self._open(self.train or SAMPLE_PROTEINS)
        if self.eval:
            held_out = self._open(self.eval)
            cure = "remove them from dataset.train, or replace dataset.eval with dataset.split=similarity"
            warn_of_near_copies(self.eval, data, held_out, cure, self.cache_dir)
            return data, held_out
        train, held_out = data.split(self.eval_share, self.split or "hash", self.split_identity)
        if self.split != "column":
            self._warn_of_sizes(train, held_out)
        return train, held_out if len(held_out) else None

    def _warn_of_sizes(self, train: ProteinDataset, held_out: ProteinDataset) -> None:
        def is_lopsided(kept: int, held: int) -> bool:
            return held > max(0.2, 2 * self.eval_share) * (kept + held)

        # Rows alone would mislead: queries_per_family gives both sides of one large family the same number.
        sequences = len(train._queries.numbers), len(held_out._queries.numbers)
        if self.eval_share and not len(held_out):
            warn_once(f"{self.train} has only one distinct sequence, so nothing is held out; set dataset.eval")
        elif is_lopsided(len(train), len(held_out)) and is_lopsided(*sequences):
            warn_once(
                f"{self.train}: {len(held_out):,} rows are held out and {len(train):,} trained on, since families and "
                "duplicates stay together; to train on all, set dataset.eval or dataset.eval_share=0"
            )

    def _open(self, source: str | Path) -> ProteinDataset:
        path = Path(source).expanduser()
        if self.homologs or (self.homologs is None and holds_alignments(path)):
            return HomologDataset(
                path,
                self.max_tokens,
                max_row_tokens=self.max_row_tokens,
                max_sequences=self.max_sequences,
                min_identity=self.min_identity,
                max_identity=self.max_identity,
                queries_per_family=self.queries_per_family,
                skip_invalid=self.skip_invalid,
                cache_dir=self.cache_dir,
                min_coverage=self.min_coverage,
                crop=self.crop,
            )
        return SequenceDataset(
            path, self.max_tokens, skip_invalid=self.skip_invalid, column=self.column, cache_dir=self.cache_dir
        )


@dataclass
class MaskingConfig:
    mask_rate: float = setting(0.15, "the share of residues that are targets")
    mask_share: float = setting(0.8, "the share of targets that become ?")
    random_share: float = setting(0.1, "the share of targets that become a random amino acid")
    mask_homologs: bool = setting(False, "choose targets in the homologs too")

    def build(self, pad_to_multiple_of: int = 1) -> E1Collator:
        # The dataset's settings and the model limit the rows, so the collator needs no limits of its own.
        limits = DataPrepConfig(max_num_sequences=sys.maxsize, max_num_positions_within_seq=sys.maxsize)
        return E1Collator(**asdict(self), pad_to_multiple_of=pad_to_multiple_of, data_prep_config=limits)
