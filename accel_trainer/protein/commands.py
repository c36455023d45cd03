"""What `accel-trainer score` and `accel-trainer embed` do."""

import math
from argparse import Namespace
from pathlib import Path

from accel_trainer.errors import DataError
from accel_trainer.protein import assays
from accel_trainer.protein.correlation import spearman
from accel_trainer.protein.embedding import write_embeddings
from accel_trainer.protein.encoders import open_model
from accel_trainer.protein.progress import progress_bar
from accel_trainer.protein.reading import read_sequences
from accel_trainer.protein.scoring import Scan, ScoringOptions
from accel_trainer.protein.tables import is_number
from accel_trainer.protein.writing import delimiter_for, output_path, replacing

SCORE_COLUMN = "model_score"
_MEASUREMENT_COLUMNS = "dms_score", "measured", "measurement", "fitness", "target", "score", "activity", "effect"
_NOT_MEASUREMENTS = "", "id", "index", "no", "number", "pos", "position", "site", "unnamed:_0"


def score_table(arguments: Namespace) -> None:
    options = ScoringOptions(
        arguments.method, arguments.contexts, arguments.max_row_tokens, arguments.seed, arguments.batch_tokens
    )
    with assays.naming_settings("--offset", "--skip-invalid", "--column"):
        _score_table(arguments, options)


def _score_table(arguments: Namespace, options: ScoringOptions) -> None:
    whole = assays.read_mutant_table(arguments.table, arguments.column)
    destination = output_path(arguments.out, whole.path, "_scores.csv", arguments.wild_type, arguments.homologs)
    delimiter_for(destination)
    measured = whole.title(arguments.measured) if arguments.measured else _measurement_column(whole)

    given = assays.read_wild_type(arguments.wild_type) if arguments.wild_type else None
    kept = assays.supported_rows(whole, given) if arguments.skip_invalid else range(len(whole.rows))
    table = whole.select(kept)
    if given:
        for listed, place in zip(assays.wild_type_column(table) or [], table.places, strict=False):
            if listed != given:
                raise DataError(f"{place}: the row's wild type is not that of --wild-type; leave out --wild-type")
    wild_types = [given] * len(kept) if given else assays.stated_wild_types(table, arguments.offset)
    if wild_types is None and arguments.homologs:
        wild_types = [next(read_sequences(arguments.homologs)).sequence] * len(kept)
    if wild_types is None:
        raise DataError(f"{table.path} does not give the wild type; pass --wild-type with a sequence or a FASTA file")
    groups = assays.parse_rows(table, wild_types, arguments.offset)

    scores = [math.nan] * len(whole.rows)
    with replacing(destination) as output:
        model, encoding = open_model(arguments.model)
        scans = [
            Scan(model, encoding, text, [*rows.values()], arguments.homologs, options) for text, rows in groups.items()
        ]
        with progress_bar(f"Scoring {len(kept):,} mutants", sum(len(scan.passes) for scan in scans)) as advance:
            for scan, rows in zip(scans, groups.values(), strict=True):
                for index, score in zip(rows, scan.run(advance), strict=True):
                    scores[kept[index]] = score
        output.write(whole.format_with({SCORE_COLUMN: scores}, destination))
    print(f"Wrote {len(kept):,} scores to {destination}")
    if measured is not None:
        _print_correlation(whole, measured, scores)


def _measurement_column(table: assays.Table) -> str | None:
    """One with a usual name and any digit, else the only column that is mostly numbers."""
    names = table.header.names
    numeric = [
        name
        for name in names
        if names.count(name) == 1
        and name not in _NOT_MEASUREMENTS
        and not name.startswith(SCORE_COLUMN)
        and sum(map(is_number, table.column(name))) > sum(map(bool, table.column(name))) / 2
    ]
    named = [name for name in _MEASUREMENT_COLUMNS if names.count(name) == 1]
    usual = [name for name in named if any(map(str.isdigit, "".join(table.column(name))))]
    if not usual and len(numeric) > 1:
        print(f"For a correlation, choose --measured from: {', '.join(map(table.title, numeric))}")
        return None
    return next(map(table.title, usual or numeric), None)


def _print_correlation(table: assays.Table, column: str, scores: list[float]) -> None:
    values, problems = table.numbers(column)
    count = sum(not math.isnan(value + score) for value, score in zip(values, scores, strict=True))
    correlation = spearman(scores, values)
    result = "undefined without two different values" if math.isnan(correlation) else f"{correlation:.3f}"
    print(f"Spearman with {column}: {result} ({count:,} mutants)")
    if problems:
        first = min(problems)
        print(f"It leaves out {len(problems):,} row(s), the first at line {table.lines[first]}: {problems[first]}")


def embed_file(arguments: Namespace) -> None:
    source = Path(arguments.sequences).expanduser()
    destination = output_path(arguments.out, source, "_embeddings.safetensors")
    if destination.suffix not in ("", ".safetensors"):
        raise DataError(f"--out {destination}: embeddings are written as safetensors; end the name in .safetensors")
    records = read_sequences(source, skip_invalid=arguments.skip_invalid, column=arguments.column)
    count = write_embeddings(arguments.model, records, destination, arguments.per_residue, arguments.batch_tokens)
    print(f"Wrote the embeddings of {count:,} proteins to {destination}")
