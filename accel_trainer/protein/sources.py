"""The files that a dataset reads: one, those in a folder, or those that match a pattern."""

import glob
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from accel_trainer.errors import DataError
from accel_trainer.protein.cache import CacheWriter
from accel_trainer.protein.reading import ALIGNMENT_ENDINGS, SequenceFile, has_ending

# 2,000 proteins from UniProt (CC BY 4.0); see the README beside them.
SAMPLE_PROTEINS = Path(__file__).parent / "sample" / "uniprot.fasta.gz"

_SEQUENCE_ENDINGS = *ALIGNMENT_ENDINGS, ".fasta", ".fa", ".faa", ".fas", ".afa"
_FILES_JUDGED, _RECORDS_JUDGED = 20, 50
_LEAST_FAMILY_IDENTITY = 0.2  # unrelated proteins agree at about 6% of their positions


def is_pattern(source: Path) -> bool:
    return any(sign in str(source) for sign in "*?[") and not source.exists()


def files_in(source: Path) -> list[Path]:
    """A folder's files that are not hidden, in linked subfolders too; or the matches of a pattern such as `*.fa`."""
    if is_pattern(source):
        matches = glob.glob(str(source), recursive=True)
        if not matches:
            raise DataError(f"no file matches {source}; check the pattern")
        return sorted({file for match in map(Path, matches) for file in (files_in(match) if match.exists() else ())})
    if not source.is_dir():
        return [source]

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}; check its permissions") from error

    files, seen = [], set()
    for folder, subfolders, names in os.walk(source, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(files)


def holds_alignments(source: Path) -> bool:
    """Whether to read `source` as families. Several FASTA files are, unless their records are evidently not aligned."""
    if not (source.is_dir() or is_pattern(source)):
        return has_ending(source, ALIGNMENT_ENDINGS)
    files = files_in(source)
    if any(has_ending(file, ALIGNMENT_ENDINGS) for file in files):
        return True
    verdicts = [is_alignment(file) for file in files[:: max(len(files) // _FILES_JUDGED, 1)]]
    return verdicts.count(True) >= verdicts.count(False)


def is_alignment(path: Path) -> bool | None:
    """None if the file does not tell."""
    file = SequenceFile(path, skip_invalid=True, warn=lambda message: None)
    try:
        records = [entry.aligned for entry in islice(file.entries(), _RECORDS_JUDGED)]
    except DataError:
        return None
    if file.table is not None:
        return False if records else None
    if len(records) < 2:
        return None
    query, *others = (record.upper() if records[0].islower() else file.match_columns(record) for record in records)
    fitting = [other for other in others if len(other) == len(query)]
    if len(fitting) <= len(others) / 2:
        return False
    same = sum(a == b for other in fitting for a, b in zip(query, other, strict=True))
    return any(b"-" in record for record in records) or same > _LEAST_FAMILY_IDENTITY * len(query) * len(fitting)


def open_files(
    source: Path, files: list[Path], writer: CacheWriter, skip_invalid: bool, column: str | None, *, aligned: bool
) -> Iterator[SequenceFile]:
    """Search tools leave logs, plots and hit lists beside their alignments. Those are left out, with a warning."""
    problems = []
    for path in files:
        if path != source and (skip_invalid or not has_ending(path, _SEQUENCE_ENDINGS)):
            try:
                next(iter(SequenceFile(path, skip_invalid, column, aligned=aligned, warn=lambda message: None)))
            except DataError as error:
                problems.append(str(error).partition("; ")[0])
                continue
        yield SequenceFile(
            path, skip_invalid, column, aligned=aligned, warn=writer.warnings.append, on_bytes=writer.on_bytes
        )
    wanted, formats = ("alignment", "A3M, A2M or aligned FASTA") if aligned else ("sequences", "FASTA, CSV or TSV")
    example = f" (such as {problems[0]})" if problems else ""
    if len(problems) == len(files):
        raise DataError(f"{source} holds no {wanted}{example}; put {formats} files in it")
    if problems:
        writer.warnings.append(f"{source}: left out {len(problems)} file(s) that hold no {wanted}{example}")
