"""A size-bounded directory of verified model files.

A file gets its final name only after it is complete, verified and synced, so a power cut can
leave only a partial file, which the next download resumes. Names are hashes: no text from a
decision becomes a path.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from threading import Event, Lock
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from armful.adapters.client.model_download import (
    HTTP_PORTS,
    Downloader,
    ReserveSpace,
    TransientDownloadError,
    get_validator_path,
)
from armful.adapters.common.directories import sync_path
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import Model

_KEY_LENGTH = 64
_CACHE_FILE_NAME = re.compile(r"[0-9a-f]{64}(\.\w{1,16})?", re.ASCII)
_RESERVATION_STEP_BYTES = 1 << 20


class ModelCache:
    """Thread-safe. `model_directory`, if given, is the only directory that `file` URIs may name."""

    def __init__(
        self, directory: Path, max_bytes: int, downloader: Downloader, model_directory: Path | None
    ) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._downloader, self._model_directory = downloader, model_directory
        self._lock = Lock()
        self._locks_by_key: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self._reserved_bytes: dict[str, int] = {}
        self._protected_keys: frozenset[str] = frozenset()

    def protect_models(self, models: Iterable[Model]) -> None:
        """Exempt exactly these models' files from eviction."""
        self._protected_keys = frozenset(_compute_key(model) for model in models if model.uri)

    def fetch_model(self, model: Model, cancelled: Event) -> Path:
        """Return the verified local file of `model`, downloading it unless it is cached.

        Blocks. Raises `ArmfulError` on failure, or soon after `cancelled` is set.
        """
        if not is_fetchable(model):
            raise ArmfulError(f"arm.path needs an http, https or file uri for {model.name!r}.")
        key = _compute_key(model)
        # Some frameworks choose a format by the file's extension.
        name = key + PurePosixPath(urlsplit(model.uri or "").path).suffix
        is_safe = _CACHE_FILE_NAME.fullmatch(name) and not name.endswith((".partial", ".validator"))
        path = self._directory / (name if is_safe else key)
        with self._lock:
            key_lock = self._locks_by_key.setdefault(key, Lock())
        with key_lock:
            # With no checksum, only the source itself says what a local file now holds.
            is_cacheable = model.sha256 or not _is_file_uri(model)
            if is_cacheable and path.exists() and _matches_checksum(path, model):
                with suppress(OSError):
                    os.utime(path)  # eviction is by modification time
                return path
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            try:
                self._store_model(model, path, lambda size: self._reserve(key, size, cancelled))
            finally:
                with self._lock:
                    self._reserved_bytes.pop(key, None)
        return path

    def verify_source(self, model: Model) -> None:
        """Raise `ArmfulError` if the model's `file` URI names a file that fails its `sha256`.

        This covers a `load` callback that opens `arm.uri` itself.
        """
        with suppress(OSError):
            source = _get_source_path(model)
            if self._is_allowed(source, model) and source.is_file():
                _verify_checksum(source, model)

    def _store_model(self, model: Model, path: Path, reserve: ReserveSpace) -> None:
        partial_path = path.with_suffix(".partial")
        was_resumed = partial_path.exists()
        if _is_file_uri(model):
            self._copy_source(model, partial_path, reserve)
        else:
            self._downloader.download(model.uri or "", partial_path, bool(model.sha256), reserve)
        get_validator_path(partial_path).unlink(missing_ok=True)
        try:
            _verify_checksum(partial_path, model)
        except ArmfulError:
            partial_path.unlink()
            if not was_resumed:
                raise
            self._store_model(model, path, reserve)  # the earlier part may have been corrupt
            return
        sync_path(partial_path)
        partial_path.replace(path)
        sync_path(self._directory)

    def _copy_source(self, model: Model, destination: Path, reserve: ReserveSpace) -> None:
        source = _get_source_path(model)
        if not self._is_allowed(source, model):
            raise ArmfulError(
                f"The file uri of {model.name!r} is outside model_directory."
                if self._model_directory
                else f"The file uri of {model.name!r} needs a sha256 in the app's config, or a "
                "model_directory on the device that contains it."
            )
        if not source.is_file():
            raise ArmfulError(f"The file uri of {model.name!r} does not name a regular file.")
        _verify_checksum(source, model)
        reserve(source.stat().st_size)
        shutil.copyfile(source, destination)

    def _is_allowed(self, source: Path, model: Model) -> bool:
        """A checksum proves that the sender of the decision already knows the file's content."""
        if self._model_directory:
            return source.is_relative_to(self._model_directory.resolve())
        return bool(model.sha256)

    def _reserve(self, key: str, size: int, cancelled: Event) -> None:
        """Evict the least recently used files until `size` bytes fit for `key`."""
        if cancelled.is_set():
            raise TransientDownloadError("The download was cancelled.")
        if size <= self._reserved_bytes.get(key, -1):
            return
        with self._lock:
            reserved = self._reserved_bytes | {key: 0}
            available, evictable = self._max_bytes - sum(reserved.values()), []
            for path in self._directory.iterdir():
                file_key = path.name[:_KEY_LENGTH]
                if _CACHE_FILE_NAME.fullmatch(path.name) and file_key not in reserved:
                    with suppress(FileNotFoundError):
                        status = path.stat()
                        available -= status.st_size
                        if file_key not in self._protected_keys:
                            evictable.append((status.st_mtime, status.st_size, path))
            if size > available + sum(file_size for _, file_size, _ in evictable):
                raise ArmfulError(
                    f"A model file of {size / 2**20:.1f} MB does not fit beside the hosted models' "
                    f"files in cache_megabytes={self._max_bytes / 2**20:g}."
                )
            evictable.sort(reverse=True)
            while size > available:
                _, file_size, path = evictable.pop()
                path.unlink(missing_ok=True)
                available += file_size
            # A response of unknown length grows in steps, to avoid a directory scan per chunk.
            margin = _RESERVATION_STEP_BYTES if key in self._reserved_bytes else 0
            self._reserved_bytes[key] = min(size + margin, available)


def is_fetchable(model: Model) -> bool:
    return (model.uri or "").partition(":")[0].lower() in (*HTTP_PORTS, "file")


def has_verifiable_source(model: Model) -> bool:
    return bool(model.sha256) and _is_file_uri(model)


def _is_file_uri(model: Model) -> bool:
    return (model.uri or "").lower().startswith("file:")


def _get_source_path(model: Model) -> Path:
    from urllib.request import url2pathname  # slow to import

    parts = urlsplit(model.uri or "")
    # file://models/a.onnx has the host "models". Keeping it makes the path not exist.
    host = "" if parts.netloc in ("", "localhost") else parts.netloc
    return Path(host + url2pathname(parts.path)).resolve()


def _compute_key(model: Model) -> str:
    identity = f"sha256:{model.sha256.lower()}" if model.sha256 else f"uri:{model.uri}"
    return hashlib.sha256(identity.encode()).hexdigest()


def _matches_checksum(path: Path, model: Model) -> bool:
    if not model.sha256:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == model.sha256.lower()


def _verify_checksum(path: Path, model: Model) -> None:
    # The message reaches the engine, so it omits the digest of what may be a private file.
    if not _matches_checksum(path, model):
        raise ArmfulError(f"The file of {model.name!r} does not match its sha256.")
