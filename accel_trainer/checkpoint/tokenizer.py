"""A run's tokenizer or processor, kept in `RUN_DIR/tokenizer/` so that every export can include it."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from accel_trainer.errors import CheckpointError, ConfigError
from accel_trainer.files import flush_to_disk

TOKENIZER_FOLDER = "tokenizer"
# A folder cannot be renamed over another. While it is replaced, the old one has this name, and still counts.
_REPLACED = ".tokenizer.replaced"


def save_tokenizer(run_dir: str | os.PathLike[str], tokenizer: Any) -> Path:
    """Write a tokenizer or processor to `RUN_DIR/tokenizer/`. A crash leaves the old one or the new one, complete."""
    run_dir = Path(run_dir)
    folder, old = run_dir / TOKENIZER_FOLDER, run_dir / _REPLACED
    draft = run_dir / f".tokenizer.draft-{uuid.uuid4().hex[:8]}"
    try:
        for leftover in run_dir.glob(".tokenizer.draft-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)
        write_tokenizer(tokenizer, draft)
        for path in (*draft.rglob("*"), draft):
            flush_to_disk(path)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        draft.rename(folder)
        flush_to_disk(run_dir)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"cannot save the tokenizer to {folder}: {error}. Check the disk.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def saved_tokenizer(run_dir: Path) -> Path | None:
    """The folder that holds the run's tokenizer, if it has one."""
    return next((path for path in (run_dir / TOKENIZER_FOLDER, run_dir / _REPLACED) if path.is_dir()), None)


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    kind = type(tokenizer).__name__
    if not callable(getattr(tokenizer, "save_pretrained", None)):
        raise ConfigError(
            f"the tokenizer is a {kind}, which has no save_pretrained(folder). Pass a tokenizer or processor, such as "
            "AutoTokenizer.from_pretrained(NAME) or PreTrainedTokenizerFast(tokenizer_object=...)."
        )
    try:
        tokenizer.save_pretrained(str(folder))
    except OSError:
        raise
    except Exception as error:
        raise ConfigError(
            f"the tokenizer cannot be saved: {kind}.save_pretrained raised {type(error).__name__}: {error}. "
            "Pass one that can be, or none."
        ) from error
