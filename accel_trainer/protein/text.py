"""A text file, however it was saved, as blocks of whole lines in UTF-8 that end with a line feed."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from itertools import chain
from pathlib import Path

from accel_trainer.errors import DataError

MAX_LINE_BYTES = 4 * 2**20
MAX_RECORD_BYTES = 8 * 2**20
_BLOCK_BYTES = 2**20
# MMseqs2 and ColabFold end each alignment with a NUL byte. This character after a '>' records that one came before.
AFTER_NUL = b"\x1e"

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Without a byte-order mark, the places of the zeros in the first four bytes identify UTF-16 and UTF-32.
_ZEROS = {"x000": "utf-32-le", "000x": "utf-32-be", "x0x0": "utf-16-le", "0x0x": "utf-16-be"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"{\\rtf": "rich text",
    b"# STOCKHOLM": "a Stockholm alignment",
    b"CLUSTAL ": "a Clustal alignment",
    b">P1;": "in PIR format, whose description lines would be read as residues",
}


def decode(text: bytes) -> str:
    """Text that is not UTF-8 was most likely saved by Windows."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "replace")


def read_blocks(path: Path, on_bytes: Callable[[int], object] | None = None) -> Iterator[bytes]:
    """`on_bytes` is called with the number of bytes that each read took from the file on disk."""
    lines_before, rest = 0, b""
    try:
        with path.open("rb") as file:
            for chunk in _as_utf8(_unzipped(file, on_bytes), path):
                text = rest + chunk
                # A last carriage return may be half of a CRLF, so it waits for the next chunk.
                end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, len(text.rstrip(b"\r")))) + 1
                block, rest = _tidy(text[:end]), text[end:]
                if len(rest) > MAX_LINE_BYTES or block.find(b"\n") > MAX_LINE_BYTES:
                    raise DataError(
                        f"{path}, line {lines_before + 1}: the line is longer than the limit of "
                        f"{MAX_LINE_BYTES // 2**20} MiB, far more than any protein; is this the right file?"
                    )
                lines_before += block.count(b"\n")
                if block:
                    yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}, after line {lines_before}: the gzip is damaged ({error}); copy it again") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}; check the path") from error
    if rest:
        yield _tidy(rest + b"\n")


def _tidy(block: bytes) -> bytes:
    if b"\r" in block:
        # The first form is what a CRLF becomes when Windows converts it a second time.
        block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\xef" in block:
        block = block.replace(codecs.BOM_UTF8, b"")  # files joined end to end have marks in the middle
    if b"\0" in block:
        block = block.replace(b"\0>", b">" + AFTER_NUL)
    for filler in (b"\0", b"\x1a"):  # database separators, and DOS's end of file
        if filler in block:
            block = block.replace(filler, b" ")
    return block


def _unzipped(file: BufferedReader, on_bytes: Callable[[int], object] | None) -> Iterator[bytes]:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    position = 0
    while chunk := stream.read(_BLOCK_BYTES):
        if on_bytes:
            on_bytes(file.tell() - position)
            position = file.tell()
        yield chunk


def _as_utf8(chunks: Iterator[bytes], path: Path) -> Iterator[bytes]:
    first = next(chunks, b"")
    for magic, kind in _OTHER_FORMATS.items():
        if first.startswith(magic):
            raise DataError(f"{path} is {kind}; save it as plain or gzipped FASTA, A3M, CSV or TSV")
    marked = next((name for mark, name in _MARKS.items() if first.startswith(mark)), None)
    encoding = marked or _ZEROS.get("".join("x" if byte else "0" for byte in first[:4]))
    if encoding is None:
        return chain([first], chunks)
    return (text.encode() for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"))
