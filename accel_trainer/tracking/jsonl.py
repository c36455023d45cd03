"""metrics.jsonl: one strict JSON object for each step and split, in the order of the steps."""

import codecs
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from accel_trainer.errors import RunError
from accel_trainer.tracking.means import finite_or_none
from accel_trainer.tracking.writing import MAX_BACKLOG_BYTES, size_of, write_error, write_from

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
            elif line.strip() and line.endswith("\n"):  # the last line may still be being written
                logger.warning("%s, line %d, is not a record of metrics and is left out", path, number)


class MetricsFile:
    """Appends records. Those of the newest step can still gain keys, and are then written again in place.

    If a write fails, the records stay in memory for the next `flush`. If the file is deleted or edited meanwhile, they
    follow whatever it then holds.
    """

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / FILE_NAME
        self._reset(-1)

    def _reset(self, step: int) -> None:
        self._finished = bytearray()  # the lines of steps before the newest that are not yet final in the file
        self._newest: dict[str, dict[str, Any]] = {}  # by split
        self._step = step
        self._first_step = step + 1  # the file's records from this step on are replaced by the next flush
        self._offset = 0  # where the last record before `_first_step` ends, without its newline
        self._size: int | None = None  # of the file when we last used it; None when `_offset` has to be found again
        self._changed = False

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, and an unfinished last line. Only the dropped part of the file is read."""
        self._reset(step)
        self._changed = True
        for end, record in self._records_backwards() if step >= 0 else ():
            if record["step"] < step:
                self._offset = end
                break
            if record["step"] == step:
                self._newest = {record["split"]: record} | self._newest
        self._first_step, self._size = step, size_of(self.path)
        self.flush()

    def add(self, step: int, split: str, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns those of the metrics that the file did not hold yet."""
        if step != self._step:
            if len(self._finished) < MAX_BACKLOG_BYTES:
                self._finished += self._newest_lines()
            self._newest, self._step = {}, step
        record = self._newest.setdefault(split, {"step": step, "split": split})
        new_metrics = {}
        for key, value in metrics.items():
            name, stored = _RENAMED.get(key, key), finite_or_none(value)
            if name not in record or record[name] != stored:
                record[name], new_metrics[key] = stored, value
        self._changed = True
        return new_metrics

    def flush(self) -> None:
        if not self._changed:
            return
        expected_size, self._size = self._size, None
        size = size_of(self.path)
        if size != expected_size:
            earlier = (end for end, record in self._records_backwards() if record["step"] < self._first_step)
            self._offset = next(earlier, 0) if self._first_step > 0 else 0
        final = (b"\n" if self._offset else b"") + self._finished
        data = final + self._newest_lines()
        write_from(self.path, self._offset, data)
        self._size = self._offset + len(data)
        self._offset += max(len(final) - 1, 0)
        self._finished, self._first_step, self._changed = bytearray(), self._step, False
        if expected_size is not None and size < expected_size:
            raise RunError(f"{self.path} was deleted or shortened during the run; train.log has the lost records.")

    def has_grown_elsewhere(self) -> bool:
        """Whether another job has added records, which a `flush` would cut off."""
        return self._size is not None and size_of(self.path) > self._size

    def _newest_lines(self) -> bytes:
        return "".join([json.dumps(record) + "\n" for record in self._newest.values()]).encode()

    def _records_backwards(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each record, and where its line ends."""
        try:
            with self.path.open("rb") as file:
                for start, line in _lines_backwards(file):
                    if record := _parse(line):
                        yield start + len(line), record
        except FileNotFoundError:
            return
        except OSError as error:
            raise write_error(self.path, error) from error


def _parse(line: str | bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    is_record = (
        isinstance(record, dict) and isinstance(record.get("step"), int) and isinstance(record.get("split"), str)
    )
    return record if is_record else None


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
