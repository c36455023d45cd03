"""`accel-trainer train`: from a table to a tested model. `accel-trainer predict`: that model on a new table."""

import json
import logging
import math
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel_trainer import distributed
from accel_trainer.errors import ConfigError, DataError
from accel_trainer.files import write_atomically
from accel_trainer.protein.assays import Table, naming_settings, read_proteins, read_wild_type
from accel_trainer.protein.encoders import Encoding, encoding_of, evaluating, load_model
from accel_trainer.protein.progress import progress_bar
from accel_trainer.protein.reading import clean_protein
from accel_trainer.protein.splits import count_near_copies
from accel_trainer.protein.supervised import results
from accel_trainer.protein.supervised.features import pooled_features, weights_digest
from accel_trainer.protein.supervised.model import Predictor
from accel_trainer.protein.supervised.partition import Partition, are_variants, partition_rows
from accel_trainer.protein.supervised.settings import PredictorConfig, SupervisedConfig, TableConfig
from accel_trainer.protein.supervised.targets import find_target_column, read_targets
from accel_trainer.protein.supervised.training import ExampleCollator, Examples, PredictorTrainer, SameTask
from accel_trainer.protein.table_splits import PARTS
from accel_trainer.protein.writing import Cell, delimiter_for, output_path, replacing
from accel_trainer.runs.configuration import load_config
from accel_trainer.seeding import set_seed
from accel_trainer.tracking.held_warnings import holding_logger

logger = holding_logger(__name__)

_NEW_WEIGHTS_LR, _FINE_TUNING_LR = 1e-3, 1e-4


class LabelledTable:
    """The usable rows of the job's table, with their sequences, labels and split."""

    def __init__(self, config: TableConfig) -> None:
        if config.path is None:
            raise ConfigError("there is no table to train on; give table.path=FILE")
        given = read_wild_type(config.wild_type) if config.wild_type else None
        with naming_settings("table.offset", "table.skip_invalid=true", "table.column"):
            table, gapped, wild_type = read_proteins(
                config.path, config.column, given, config.offset, config.skip_invalid
            )
        self.reading = {"column": config.column, "wild_type": wild_type or given, "offset": config.offset}
        name = find_target_column(table, config.target)
        self.target, values, problems = read_targets(
            table, gapped, name, config.task, config.per_residue, config.ignore_label
        )
        if problems:
            first = f"{table.places[min(problems)]}: {problems[min(problems)]}"
            if not config.skip_invalid or len(problems) == len(values):
                raise DataError(f"{first}; correct it, or set table.skip_invalid=true to leave such rows out")
            logger.warning("Skipped %d row(s) without a usable label, the first at %s", len(problems), first)
        kept = [index for index in range(len(values)) if index not in problems]
        self.table: Table = table.select(kept)
        self.gapped = [gapped[index] for index in kept]
        self.sequences = [clean_protein(sequence, "a sequence") for sequence in self.gapped]
        self.values = [values[index] for index in kept]
        if len(set(self.sequences)) == 1:
            raise DataError(f"all rows of {table.path} have the same sequence; set table.column to the mutants' column")
        shares = {"validation": config.validation_share, "test": config.test_share}
        self.partition: Partition = partition_rows(
            self.table,
            self.sequences,
            config.split,
            config.split_column,
            config.split_identity,
            shares,
            config.cache_dir,
        )
        if not self.target.classes:
            training = np.concatenate([self.values[row] for row in self.partition.rows("train")])
            self.target.mean, self.target.std = float(np.nanmean(training)), float(np.nanstd(training)) or 1.0

    def examples(self, part: str, encoding: Encoding) -> Examples:
        rows = self.partition.rows(part)
        return Examples([self.sequences[row] for row in rows], [self.values[row] for row in rows], encoding)


def train(argv: Sequence[str]) -> dict[str, Any]:
    """Returns the content of the run's `results.json`."""
    config = load_config(SupervisedConfig, argv)
    with _warnings_on_main_only():
        data = LabelledTable(config.table)
        set_seed(config.seed)
        model, frozen = _build_model(config.model, data)
    is_fine_tuning = config.model.pretrained is not None and not frozen
    config.optimizer.params.setdefault("lr", _FINE_TUNING_LR if is_fine_tuning else _NEW_WEIGHTS_LR)
    sets = {part: data.examples(part, model.encoding) for part in PARTS}
    collator = ExampleCollator(model.encoding, data.target)
    encoder = config.model._shape() if config.model.pretrained is None else weights_digest(model.encoder)
    guard = SameTask(model, frozen, encoder, sets["train"], sets["validation"])
    # Made first, so that a wrong setting or a locked folder is reported before the embeddings are computed.
    trainer = PredictorTrainer(
        model, sets["train"], sets["validation"], config=config, collate_fn=collator, callbacks=[guard]
    )
    distributed.on_main(lambda: guard.check_before_resuming(trainer))
    split = distributed.on_main(lambda: _report_split(data, sets, config.table.cache_dir))
    if frozen and not data.target.per_residue:
        _add_features(model, [sets["train"], sets["validation"]], config.table.cache_dir)
        assert sets["train"].features is not None
        model.standardize_features(sets["train"].features)
    trainer.fit()
    export = trainer.export(trainer.run_dir / "export")
    return distributed.on_main(lambda: _test(export, data, sets, split, config.table.cache_dir))


@contextmanager
def _warnings_on_main_only() -> Iterator[None]:
    """Every process reads the same table and model, and would repeat their warnings."""
    package = logging.getLogger("accel_trainer.protein")
    level = package.level
    package.setLevel(level if distributed.is_main() else logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


def _build_model(config: PredictorConfig, data: LabelledTable) -> tuple[Predictor, bool]:
    if config.pretrained is None:
        encoder, revision = config.build(), None
    else:
        encoder, revision = load_model(config.pretrained, needs_head=False)
        config._check_shape(encoder.config)
    if config.gradient_checkpointing:
        encoder.gradient_checkpointing_enable()
    encoding = encoding_of(encoder, revision=revision)
    model = Predictor(encoder, encoding, data.target, config.pooling, config.head_size, data.reading)
    frozen = config.pretrained is not None if config.frozen is None else config.frozen
    if frozen:
        model.freeze_encoder()
    else:
        model.eval().freeze_unused()
    return model.train(), frozen


def _add_features(model: Predictor, sets: list[Examples], cache_dir: str | None) -> None:
    """The main process computes them, and the others then find them in the cache."""

    def load() -> None:
        for examples in sets:
            examples.features = pooled_features(
                model.encoder, model.encoding, examples.sequences, model.pooling, cache_dir
            )

    model.to(distributed.device())
    distributed.on_main(load)
    if not distributed.is_main():
        load()


def _report_split(data: LabelledTable, sets: dict[str, Examples], cache_dir: str | None) -> dict[str, Any]:
    report: dict[str, Any] = {"train": {"rows": len(sets["train"])}}
    logger.info(
        "Predicting %r as %s from %s training rows", data.target.name, _task_of(data), f"{len(sets['train']):,}"
    )
    if not data.target.classes and len(np.unique(np.concatenate(data.values))) <= 10:
        logger.info("The target has few distinct values; if they are classes, set table.task=classes")
    trained, everything = np.concatenate(sets["train"].values), np.concatenate(data.values)
    classes = enumerate(data.target.classes)
    if rare := [name for index, name in classes if np.mean(trained == index) < np.mean(everything == index) / 5]:
        logger.warning(
            "The split leaves few or no training rows of the class(es) %s; add rows, or change table.split or "
            "table.split_identity", ", ".join(rare[:10]),
        )  # fmt: skip
    combined = (name for name in data.target.classes if _is_combination(name, data.target.classes))
    if example := next(combined, None):
        logger.warning(
            "A cell with several labels, such as %r, is learned as one class of its own; to predict each label, "
            "train on a column of 0 and 1 for it", example,
        )  # fmt: skip
    for part, method in data.partition.methods.items():
        copies = count_near_copies(sets["train"].sequences, sets[part].sequences, cache_dir=cache_dir)
        report[part] = {"rows": len(sets[part]), "method": method, "near_copies": asdict(copies)}
        logger.info("The %s rows (%s): %s", part, method, copies)
        if are_variants(data.sequences):  # among variants of one protein, only a repeated sequence is a leak
            copies = count_near_copies(sets["train"].sequences, sets[part].sequences, 1.0, cache_dir=cache_dir)
        if copies.are_many:
            cure = "hash" if copies.identity == 1 else "similarity"
            logger.warning("The %s result will be too optimistic: %s; set table.split=%s", part, copies, cure)
    return report


def _is_combination(name: str, classes: list[str]) -> bool:
    """Whether a class name lists several labels, each of which also occurs in another class."""
    labels = re.split(r"\s*[|;,]\s*", name)
    return len(labels) > 1 and all(any(label in other for other in classes if other != name) for label in labels)


def _task_of(data: LabelledTable) -> str:
    task = f"{len(data.target.classes)} classes" if data.target.classes else "a number"
    return f"{task} for each {'residue' if data.target.per_residue else 'protein'}"


def _test(
    export: Path, data: LabelledTable, sets: dict[str, Examples], split: dict[str, Any], cache_dir: str | None
) -> dict[str, Any]:
    """Measure the export itself, so that the figures are those of the model that `predict` loads."""
    run_dir, model = export.parent, Predictor.from_pretrained(export).to(distributed.device())
    write_atomically(
        run_dir / "split.csv", data.table.format_with({"used_for": data.partition.parts.tolist()}, Path(".csv"))
    )
    outcome: dict[str, Any] = {"target": data.target.name, "split": split}
    for part in [part for part in ("validation", "test") if len(sets[part])]:
        examples = sets[part]
        if sets["train"].features is None:
            with progress_bar(f"Predicting the {part} rows", len(examples)) as advance:
                predictions = model.predict(examples.sequences, advance=advance)
        else:
            features = pooled_features(model.encoder, model.encoding, examples.sequences, model.pooling, cache_dir)
            with evaluating(model):
                predictions = list(model.decode(model(features=torch.from_numpy(features).to(distributed.device()))))
        path, table = run_dir / f"{part}_predictions.csv", data.table.select(data.partition.rows(part))
        gapped = [data.gapped[row] for row in data.partition.rows(part)]
        write_atomically(path, table.format_with(results.prediction_columns(data.target, predictions, gapped), path))
        measured = {
            "model": results.metrics(data.target, predictions, examples.values),
            "baseline": results.baseline(data.target, sets["train"].values, examples.values),
        }
        outcome[part] = {
            who: {name: None if math.isnan(value) else value for name, value in own.items()}
            for who, own in measured.items()
        }
    write_atomically(run_dir / "results.json", json.dumps(outcome, indent=2) + "\n")
    _print_results(outcome, "most frequent class" if data.target.classes else "training mean", export)
    return outcome


def _print_results(outcome: dict[str, Any], baseline: str, export: Path) -> None:
    print(f"\n{'':<30}{'model':<12}baseline ({baseline})")
    for part in [part for part in ("validation", "test") if part in outcome]:
        for name in outcome[part]["model"]:
            values = [outcome[part][who][name] for who in ("model", "baseline")]
            model, trivial = ("-" if value is None else f"{value:.4g}" for value in values)
            print(f"{f'{part} {name}':<30}{model:<12}{trivial}")
    if "test" not in outcome:
        print("There are no test rows. The validation rows chose the checkpoint, so their figures are optimistic.")
    print(f"\nmodel       {export}")


def predict_table(arguments: Namespace) -> None:
    source = Path(arguments.table).expanduser()
    destination = output_path(arguments.out, source, "_predictions.csv", arguments.wild_type)
    delimiter_for(destination)
    model = Predictor.from_pretrained(arguments.model).to(distributed.device())
    stored = model.config["table"]
    wild_type = read_wild_type(arguments.wild_type) if arguments.wild_type else stored["wild_type"]
    offset = stored["offset"] if arguments.offset is None else arguments.offset
    column = arguments.column or (stored["column"] if _has_column(source, stored["column"]) else None)
    with naming_settings("--offset", "--skip-invalid", "--column"):
        table, gapped, _ = read_proteins(source, column, wild_type, offset, arguments.skip_invalid)
    sequences = [clean_protein(sequence, "a sequence") for sequence in gapped]
    with replacing(destination) as output:
        with progress_bar(f"Predicting {len(sequences):,} proteins", len(sequences)) as advance:
            predictions = model.predict(sequences, arguments.batch_tokens, advance)
        columns = results.prediction_columns(model.target, predictions, gapped)
        if arguments.skip_invalid:
            table, columns = _with_skipped_rows(table, columns)
        output.write(table.format_with(columns, destination))
    print(f"Wrote {len(sequences):,} predictions of {model.target.name} to {destination}")


def _with_skipped_rows(table: Table, columns: dict[str, list[Cell]]) -> tuple[Table, dict[str, list[Cell]]]:
    """Skipped rows get empty cells, so that the new columns line up with the user's own sheet."""
    try:
        whole = Table.read(table.path, [table.header.sequence_column], or_fasta=False)
    except DataError:  # a FASTA file, or rows with too many cells
        return table, columns
    by_line = {title: dict(zip(table.lines, cells, strict=True)) for title, cells in columns.items()}
    return whole, {title: [cells.get(line, "") for line in whole.lines] for title, cells in by_line.items()}


def _has_column(source: Path, column: str | None) -> bool:
    try:
        return column is not None and bool(Table.read(source, [column], or_fasta=False))
    except DataError:
        return False
