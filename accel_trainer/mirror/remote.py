"""The few operations that a mirror needs of an fsspec file system, with errors that hold no credentials."""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from accel_trainer.checkpoint.manifest import BLOCK_BYTES, Entry
from accel_trainer.config.redaction import scrub, secret_values
from accel_trainer.errors import AccelTrainerError, CheckpointError, ConfigError
from accel_trainer.files import flush_to_disk
from accel_trainer.watchdog import heartbeat

_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss", "adl"), "adlfs"),
    **dict.fromkeys(("sftp", "ssh"), "paramiko"),
    **dict.fromkeys(("http", "https"), "aiohttp requests"),
    "hdfs": "pyarrow",
    "smb": "smbprotocol",
    "oss": "ossfs",
    "oci": "ocifs",
    "webdav": "webdav4",
}


_clients: dict[str, tuple[Any, tuple[Any, str]]] = {}


def _connect(url: str) -> tuple[Any, str]:
    """An object store's client takes a while to make, so it is reused. Other drivers hold a connection, which may drop.

    fsspec's own cache would not notice new credentials or another endpoint in the environment.
    """
    import fsspec

    settings = os.getpid(), dict(os.environ), repr(fsspec.config.conf)
    if url in _clients and _clients[url][0] == settings:
        return _clients[url][1]
    client, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    if client.async_impl:
        _clients[url] = settings, (client, root)
    return client, root


class UnreachableError(CheckpointError):
    """A request to the storage failed. It may succeed later."""


class Remote:
    """A folder at a URL. Names are relative to it, with "/" between their parts, and "" is the folder itself."""

    def __init__(self, url: str) -> None:
        url = url.strip()
        passwords = re.findall(r"://[^/:@]*:(.+)@", url)
        self._secrets = {*secret_values({"url": url}) - {url}, *passwords, *map(unquote, passwords)}
        self._shown = scrub(url, self._secrets).rstrip("/")
        if re.match(r"(?!file:)[A-Za-z][\w+.-]+:/(?!/)", url):  # fsspec would take it for a local folder
            raise ConfigError(f"{self._shown} has only one slash after its scheme; write it as in s3://bucket/run")
        for protocol in re.findall(r"(?:^|::)([A-Za-z][\w+.-]*)(?=://|::)", url):
            self._require_driver(protocol)
        with self._requesting("reach"):
            self._fs, root = _connect(url)
        self._root = root.rstrip("/")
        # In S3, GCS and Azure a file appears all at once, and folders need not be made.
        self._is_object_store = self._fs.async_impl

    def __str__(self) -> str:
        return self._shown

    @property
    def name(self) -> str:
        return posixpath.basename(self._root)

    def is_local_folder(self, folder: Path) -> bool:
        return bool(getattr(self._fs, "local_file", False)) and Path(self._root).resolve() == folder.resolve()

    def list(self, folder: str = "") -> dict[str, int | None]:
        """Each entry's size, or None for a folder. Empty only if the storage says that there is nothing.

        fsspec's `exists`, `find` and `glob` are avoided, because they take a failed request for a missing file.
        """
        return {name: None if e["type"] == "directory" else e["size"] for name, e in self.details(folder).items()}

    def details(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """As `list`, with all that the storage says of each entry. If `folder` is a file, its entry is named ""."""
        path = self._path(folder)
        with self._requesting("list"):
            self._fs.invalidate_cache()
            try:
                entries = self._fs.ls(path, detail=True)
            except FileNotFoundError:
                self._require_bucket()
                return {}
        found = {}
        for entry in entries:
            if entry["name"].strip("/") != path.strip("/"):
                found[posixpath.basename(entry["name"].rstrip("/"))] = entry
            elif entry["type"] == "file" and entry["size"]:  # not the empty object that some tools mark a folder with
                found[""] = entry
        return found

    def read(self, name: str) -> bytes | None:
        with self._requesting("read from"):
            try:
                return self._fs.cat_file(self._path(name))
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes) -> None:
        """The file has the old content or the new, whenever the writer dies."""
        path = self._path(name)
        with self._requesting("write to"):
            if self._is_object_store:
                self._fs.pipe_file(path, content)
            else:
                self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
                partial = posixpath.join(posixpath.dirname(path), f".{posixpath.basename(path)}.partial")
                self._fs.pipe_file(partial, content)
                self._flush(partial)
                self._fs.mv(partial, path)

    def upload(self, source: Path, name: str, on_block: Callable[[], None]) -> Entry:
        """Returns the size and checksum of what was sent."""
        path, digest, size = self._path(name), hashlib.sha256(), 0
        with source.open("rb") as reader, self._requesting("write to"):
            if not self._is_object_store:
                self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
            with self._fs.open(path, "wb") as writer:
                while block := reader.read(BLOCK_BYTES):
                    writer.write(block)
                    digest.update(block)
                    size += len(block)
                    heartbeat()
                    on_block()
            self._flush(path)
        return {"size": size, "sha256": digest.hexdigest()}

    def download(self, name: str, target: Path) -> Entry:
        """Returns the size and checksum of what arrived."""
        digest, size = hashlib.sha256(), 0
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as writer:
                for block in self._blocks(name):
                    writer.write(block)
                    digest.update(block)
                    size += len(block)
                    heartbeat()
            flush_to_disk(target)
        except OSError as error:
            raise CheckpointError(f"cannot download to {target}: {error.strerror}. Check the disk.") from error
        return {"size": size, "sha256": digest.hexdigest()}

    def delete(self, name: str) -> None:
        with self._requesting("delete from"), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def delete_folder_if_empty(self, folder: str) -> None:
        if not self._is_object_store and not self.list(folder):
            with suppress(OSError):
                self._fs.rmdir(self._path(folder))

    def _blocks(self, name: str) -> Iterator[bytes]:
        with self._requesting("read from"), self._fs.open(self._path(name), "rb") as reader:
            while block := reader.read(BLOCK_BYTES):
                yield block

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _flush(self, path: str) -> None:
        if getattr(self._fs, "local_file", False) and os.path.isfile(path):
            flush_to_disk(Path(path))

    def _require_bucket(self) -> None:
        """A missing bucket gives the same error as a missing folder, but is far more likely a typing mistake."""
        if self._is_object_store and "://" not in self._root:
            bucket = self._root.lstrip("/").partition("/")[0]
            try:
                self._fs.info(bucket)
            except FileNotFoundError:
                raise FileNotFoundError(f"there is no bucket named {bucket}") from None
            except PermissionError:  # access may be limited to the run's own prefix
                pass

    def _require_driver(self, protocol: str) -> None:
        import fsspec

        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            cure = f"Run: pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else str(error)
            raise ConfigError(f"{self} needs fsspec's driver for {protocol}://, which is missing. {cure}") from None
        except ValueError:
            raise ConfigError(f"fsspec knows no {protocol}:// in {self}. Write a URL like s3://bucket/run.") from None

    @contextmanager
    def _requesting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except AccelTrainerError:
            raise
        except Exception as error:  # each driver has errors of its own, whose text and traceback may hold the URL
            reason = scrub(f"{type(error).__name__}: {error}", self._secrets).rstrip(".")
            raise UnreachableError(f"cannot {verb} {self} ({reason})") from None
