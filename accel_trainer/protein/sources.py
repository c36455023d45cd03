"""The files that a dataset reads: one, or those in a folder that hold sequences."""

import os
from collections.abc import Iterator
from pathlib import Path

from accel_trainer.errors import DataError
from accel_trainer.protein.cache import CacheWriter
from accel_trainer.protein.reading import ALIGNMENT_ENDINGS, SequenceFile, has_ending

_SEQUENCE_ENDINGS = *ALIGNMENT_ENDINGS, ".fasta", ".fa", ".faa", ".fas", ".afa"


def files_in(source: Path) -> list[Path]:
    """All that are not hidden, in linked folders too."""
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
