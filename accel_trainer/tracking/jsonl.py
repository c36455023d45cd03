"""metrics.jsonl: one strict JSON object for each step and split, in the order of the steps."""

import codecs
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from accel_trainer.tracking.means import finite_or_none
from accel_trainer.tracking.writing import unwritable, write_from

logger = logging.getLogger(__name__)

FILE_NAME = "metrics.jsonl"
BLOCK = 1 << 16
_RENAMED = {"step": "step_", "split": "split_"}


def read_metrics(run_dir: str | Path) -> Iterator[dict[str, Any]]:
    """A run's records, oldest first. A value that was not finite is None. The run may still be writing."""
    path = Path(run_dir, FILE_NAME)
    if not path.exists():
        return
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if record := _parse(line):
                yield record
            elif line.strip() and line.endswith("\n"):  # an unfinished last line is no damage
                logger.warning("%s, line %d, is not a record of metrics and is left out", path, number)


class MetricsFile:
    """Appends records. Those of the newest step stay open to more keys, and are then written again in place."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / FILE_NAME
        self._offset = 0  # where the lines of `_finished` and `_newest` begin
        self._finished = bytearray()
        self._newest: dict[str, dict[str, Any]] = {}
        self._step = -1
        self._changed = False

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, and a torn last line. The file is read from its end, and no further."""
        self._offset, self._finished, self._newest, self._step = 0, bytearray(), {}, step
        if step >= 0 and self.path.exists():
            try:
                self._find_end_of(step)
            except OSError as error:
                raise unwritable(self.path, error) from error
        self._changed = True
        self.flush()

    def _find_end_of(self, step: int) -> None:
        with self.path.open("rb") as file:
            for start, line in _lines_backwards(file):
                record = _parse(line)
                if record and record["step"] < step:
                    self._offset = start
                    self._finished += line + b"\n"
                    return
                if record and record["step"] == step:
                    self._newest = {record["split"]: record} | self._newest

    def add(self, step: int, split: str, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns those of the metrics that the file did not hold yet."""
        if step != self._step:
            self._finished += self._newest_lines()
            self._newest, self._step = {}, step
        record = self._newest.setdefault(split, {"step": step, "split": split})
        news = {}
        for key, value in metrics.items():
            name, stored = _RENAMED.get(key, key), finite_or_none(value)
            if name not in record or record[name] != stored:
                record[name], news[key] = stored, value
        self._changed = True
        return news

    def flush(self) -> None:
        if self._changed:
            write_from(self.path, self._offset, bytes(self._finished) + self._newest_lines())
            self._offset += len(self._finished)
            self._finished, self._changed = bytearray(), False

    def has_grown_elsewhere(self) -> bool:
        """Whether somebody else has added records, which a `flush` would cut off."""
        return self.path.exists() and self.path.stat().st_size > self._offset + len(self._newest_lines())

    def _newest_lines(self) -> bytes:
        return "".join([json.dumps(record) + "\n" for record in self._newest.values()]).encode()


def _parse(line: str | bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    whole = isinstance(record, dict) and isinstance(record.get("step"), int) and isinstance(record.get("split"), str)
    return record if whole else None


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line without its newline, and where it starts."""
    position, head = file.seek(0, os.SEEK_END), b""
    while position:
        size = min(BLOCK, position)
        position = file.seek(position - size)
        block = file.read(size) + head
        end = position + len(block)
        head, *lines = block.split(b"\n")
        for line in reversed(lines):
            yield end - len(line), line
            end -= len(line) + 1
    yield 0, head
