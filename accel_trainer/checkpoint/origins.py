"""The URL that a folder was downloaded from, which is the name that its user knows it by."""

from pathlib import Path

_urls: dict[Path, str] = {}


def note_origin(folder: Path, url: str) -> None:
    """`url` must hold no credentials."""
    _urls[folder] = url.rstrip("/")


def shown(path: Path) -> str:
    """For messages: the URL of a downloaded path, and any other path as it is."""
    for folder in (path, *path.parents):
        if folder in _urls:
            return "/".join([_urls[folder], *path.relative_to(folder).parts])
    return str(path)
