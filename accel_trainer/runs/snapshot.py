"""code.tar.gz: the user's source and config files as they were at launch."""

import gzip
import io
import itertools
import logging
import os
import re
import sys
import tarfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from accel_trainer.checkpoint.store import is_ours
from accel_trainer.files import write_atomically
from accel_trainer.runs.catalog import is_run
from accel_trainer.runs.scrubbing import scrub_file

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 1_000_000
MAX_TOTAL_BYTES = 20_000_000
MAX_ENTRIES_SEARCHED = 50_000  # a project's folder may hold a dataset of millions of files

_CODE = re.compile(r".*\.(pyi?|pyx|c|cc|cpp|cu|cuh|h|hpp)")
_CONFIG = re.compile(r".*\.(ya?ml|toml|json|cfg|ini|sh|sbatch|slurm)|requirements.*\.txt|Makefile|Dockerfile")
_CREDENTIALS = re.compile(r"(.*[-_.])?(secrets?|credentials?|token|service[-_]account)\.\w+", re.IGNORECASE)
_GENERATED = ("__pycache__", "node_modules", "site-packages", "wandb", "mlruns")

Ignores = list[tuple[str, GitIgnoreSpec]]


def launched_script() -> Path | None:
    """None in a notebook, and where the program is an installed tool."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    if not file or not os.path.isfile(file):
        return None
    script = Path(file).resolve()
    installed = {"site-packages", "dist-packages"} & set(script.parts) or script.parent == Path(
        sys.prefix, "bin"
    ).resolve()
    return None if installed else script


def project_root(script: Path | None) -> Path:
    start = script.parent if script else Path.cwd()
    for folder in (start, *start.parents):
        if folder == Path(os.path.expanduser("~")):
            break
        if (folder / ".git").exists() or (folder / "pyproject.toml").exists():
            return folder
    return start


def save_snapshot(run: Path, project: Path, script: Path | None, exclude: Sequence[str], secrets: set[str]) -> str:
    """Archive the code in `run`, and return the archive's name. Archives of earlier code are kept."""
    archive = _pack(project, script, exclude, secrets)
    previous = b""
    for number in itertools.count(1):
        path = run / ("code.tar.gz" if number == 1 else f"code-{number}.tar.gz")
        if not path.exists():
            write_atomically(path, archive)
            if previous:
                logger.warning(
                    "The code has changed (%s); the new code is in %s", _changes(previous, archive), path.name
                )
            break
        if (previous := path.read_bytes()) == archive:
            break
    return path.name


def _changes(before: bytes, after: bytes) -> str:
    try:
        names = sorted({name for name, _ in _contents(before) ^ _contents(after)})
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        return "the earlier snapshot is damaged"
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "") or "no file's content"


def _contents(packed: bytes) -> set[tuple[str, bytes]]:
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return {(member.name, file.read()) for member in archive if (file := archive.extractfile(member))}


def _pack(project: Path, script: Path | None, exclude: Sequence[str], secrets: set[str]) -> bytes:
    """The same files give the same bytes: the archive holds no times or owners."""
    files = dict.fromkeys([*([script] if script else []), *_project_files(project, exclude)])
    buffer, room, left_out, unsafe = io.BytesIO(), MAX_TOTAL_BYTES, [], []
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in files:
            member = tarfile.TarInfo(path.relative_to(project).as_posix())
            try:
                status = path.stat()
                content = path.read_bytes() if path == script or status.st_size <= min(MAX_FILE_BYTES, room) else None
            except OSError:
                content = None
            if content is None:
                left_out.append(member.name)
                continue
            if (content := _without_secrets(path.name, content, secrets)) is None:
                unsafe.append(member.name)
                continue
            member.size, member.mode = len(content), 0o755 if status.st_mode & 0o100 else 0o644
            archive.addfile(member, io.BytesIO(content))
            room -= len(content)
    if left_out:
        logger.warning(
            "The code snapshot leaves out %d files that are unreadable or over its limits (%g MB each, %g MB in all), "
            "such as %s; run.snapshot_exclude leaves files out without a warning",
            *(len(left_out), MAX_FILE_BYTES / 1e6, MAX_TOTAL_BYTES / 1e6, ", ".join(left_out[:3])),
        )
    if unsafe:
        logger.warning(
            "The code snapshot leaves out %s, where a secret could not be removed reliably; "
            "run.snapshot_exclude leaves files out without a warning",
            ", ".join(unsafe),
        )
    return gzip.compress(buffer.getvalue(), compresslevel=3, mtime=0)


def _without_secrets(name: str, content: bytes, secrets: set[str]) -> bytes | None:
    encoding, errors = ("utf-16", "replace") if b"\0" in content[:4] else ("utf-8", "surrogateescape")
    text = content.decode(encoding, errors)
    if (clean := scrub_file(name, text, secrets, is_config=bool(_CONFIG.fullmatch(name)))) is None:
        return None
    return content if clean == text else clean.encode(encoding, errors)


def _project_files(project: Path, exclude: Sequence[str]) -> Iterator[Path]:
    """Shallow files first, so that the limits cut off the deep ones. Links are not followed."""
    excluded = GitIgnoreSpec.from_lines(exclude)
    pending = deque([("", _read_ignores(project / ".git/info/exclude", ""))])
    room = MAX_ENTRIES_SEARCHED
    while pending:
        prefix, ignores = pending.popleft()
        ignores = _read_ignores(project / prefix / ".gitignore", prefix) + ignores
        try:
            with os.scandir(project / prefix) as listing:
                entries = sorted(itertools.islice(listing, room), key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            name = prefix + entry.name + "/" * is_folder
            if entry.name.startswith(".") or not (_holds_source(entry) if is_folder else _is_source(entry)):
                continue
            if excluded.match_file(name) or _is_ignored(name, ignores):
                continue
            if is_folder:
                pending.append((name, ignores))
            else:
                yield project / name
        room -= len(entries)
        if room <= 0:
            logger.warning(
                "The code snapshot stopped searching in %s; list data folders in run.snapshot_exclude", prefix
            )
            return


def _is_source(entry: os.DirEntry[str]) -> bool:
    wanted = _CODE.fullmatch(entry.name) or (_CONFIG.fullmatch(entry.name) and not _CREDENTIALS.fullmatch(entry.name))
    return bool(wanted) and entry.is_file(follow_symlinks=False)


def _holds_source(entry: os.DirEntry[str]) -> bool:
    is_environment = any(os.path.exists(os.path.join(entry, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (entry.name in _GENERATED or is_environment or is_run(Path(entry)) or is_ours(Path(entry)))


def _read_ignores(file: Path, prefix: str) -> Ignores:
    try:
        return [(prefix, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", "replace").splitlines()))]
    except OSError:
        return []
    except ValueError as error:
        logger.warning("The code snapshot leaves out %s, whose ignore rules it cannot read: %s", file.parent, error)
        return [(prefix, GitIgnoreSpec.from_lines(["*"]))]


def _is_ignored(name: str, ignores: Ignores) -> bool:
    """As in git, the nearest file with a matching rule decides."""
    verdicts = (rules.check_file(name.removeprefix(prefix)).include for prefix, rules in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)
