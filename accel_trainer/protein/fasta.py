"""The records of FASTA, A3M and A2M text."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import ascii_letters

from accel_trainer.errors import DataError
from accel_trainer.protein.text import MAX_RECORD_BYTES, decode

GAPS = b"-."
_PLAIN = ascii_letters.encode() + GAPS
_COMMENT_MARKS = ("#", ";", "!")
_INVISIBLE = r"\s\u200b\u00ad"
# A digit between two letters is a typing mistake, not a position number.
_MISTAKE = re.compile(rf"[^A-Za-z0-9.*{_INVISIBLE}-]|(?<=[A-Za-z])[0-9]+(?=[A-Za-z])")
_NOT_PLAIN = re.compile(r"[^A-Za-z.-]+")
_ODD_HEADER = re.compile(rb"^(?![#;!])[^>\n]*>", re.MULTILINE)
FIRST_HEADER = re.compile(rb"^[ \t]*>", re.MULTILINE)


class BadRecord(Exception):
    """Why a record cannot be used, and how many lines into its sequence the cause lies."""

    def __init__(self, cause: str, lines_in: int = -1, cure: str = "") -> None:
        self.cause, self.lines_in, self.cure = cause, lines_in, cure


def split_records(blocks: Iterable[bytes], path: Path) -> Iterator[tuple[int, bytes, bytes]]:
    """Each record's line number, header and raw sequence lines. The first block holds the first header."""
    blocks = iter(blocks)
    first = next(blocks)
    header_start = FIRST_HEADER.search(first)
    assert header_start
    line = 1 + first.count(b"\n", 0, header_start.start())
    text = first[header_start.end() :]
    while True:
        block = next(blocks, None)
        records = (text + (block or b"")).split(b"\n>")
        text = b"" if block is None else records.pop()
        for record in records:
            header, _, body = record.partition(b"\n")
            if b">" in body:
                yield from _split_further(line, header, body)
            else:
                _check_size(record, line, path)
                yield line, header, body
            line += record.count(b"\n") + 1
        if block is None:
            return
        if len(text) > MAX_RECORD_BYTES:
            # Indented headers can make many records look like one.
            header, _, body = text.partition(b"\n")
            *whole, (line, header, body) = _split_further(line, header, body)
            yield from whole
            text = header + b"\n" + body
            _check_size(text, line, path)


def _check_size(record: bytes, line: int, path: Path) -> None:
    if len(record) > MAX_RECORD_BYTES:
        raise DataError(
            f"{path}, line {line}: the record is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB, "
            "far more than any protein; is this the right file?"
        )


def _split_further(line: int, header: bytes, body: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Headers that are indented, or that follow a sequence because a file with no final newline was joined on."""
    start = 0
    for match in _ODD_HEADER.finditer(body) if b">" in body else ():
        yield line, header, body[start : match.end() - 1]
        line += body.count(b"\n", start, match.end()) + 1
        end = body.find(b"\n", match.end())
        end = len(body) if end < 0 else end
        header, start = body[match.end() : end], end + 1
    yield line, header, body[start:]


def clean_sequence(raw: bytes) -> bytes:
    """The letters and gaps alone, in the case they were written in."""
    sequence = raw.replace(b"\n", b"")
    if not sequence.isalpha():
        sequence = sequence.rstrip().removesuffix(b"*")
        if sequence.translate(None, _PLAIN):
            sequence = _clean_by_line(decode(raw))
        if not sequence.strip(GAPS):
            raise BadRecord("it has no residues")
    return sequence


def _clean_by_line(text: str) -> bytes:
    kept, stop_line = [], None
    for number, line in enumerate(text.split("\n")):
        if line.lstrip().startswith(_COMMENT_MARKS):
            continue
        if mistake := _MISTAKE.search(line):
            raise BadRecord(f"{mistake[0][:10]!r} at column {mistake.start() + 1} is not a residue", number)
        if stop_line is None and "*" in line:
            line, _, after = line.partition("*")
            stop_line = number
            kept.append(line)
            line = after
        if stop_line is not None and re.search("[A-Za-z]", line):
            raise BadRecord("a '*' (stop) stands inside the sequence", stop_line)
        kept.append(line)
    return _NOT_PLAIN.sub("", "".join(kept)).encode()
