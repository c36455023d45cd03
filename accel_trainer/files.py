"""Local files: telling their paths from URLs, and writing them so that a crash never leaves half a file."""

import os
import re
import uuid
from pathlib import Path

# One slash is enough, because Path("s3://bucket") drops the second. fsspec chains schemes with "::".
_URL = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+:/")


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_url(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a URL such as s3://bucket/run, which `open` would take for a local folder named "s3:"."""
    return _URL.match(os.fspath(path).strip()) is not None
