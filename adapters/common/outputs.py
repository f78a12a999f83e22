"""Writing result files atomically, and never over an input."""

import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from gzip import GzipFile
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO

from armful.adapters.common.directories import STANDARD_INPUT
from armful.engine.protocol.errors import ArmfulError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Reject any of `outputs` that is unwritable, repeated, or one of `inputs`."""
    uses_by_file = {_get_file_identity(path): "an input" for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir() or path == STANDARD_INPUT:
            raise ArmfulError(f"{path}: cannot write here. Name a file in a directory that exists.")
        _check_suffix(path)
        identity = _get_file_identity(path)
        if identity and identity in uses_by_file:
            raise ArmfulError(
                f"{path}: this is also {uses_by_file[identity]}. Write to another file."
            )
        uses_by_file[identity] = "another output"


def _check_suffix(path: Path) -> None:
    if (suffix := path.suffix.lower()) in (".docx", ".ods", ".pdf", ".xls", ".xlsx"):
        raise ArmfulError(
            f"{path}: Armful writes no {suffix} files. Use .csv for a table, or .html for a report."
        )


def _get_file_identity(path: Path) -> object:
    """Return a value that is equal for two names of one file, or None for a terminal or pipe."""
    try:
        status = os.fstat(0) if path == STANDARD_INPUT else path.stat()
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


@contextmanager
def open_text_output(path: Path) -> Iterator[TextIO]:
    """Open `path` as `open_output` does, for UTF-8 text."""
    with (
        open_output(path) as raw,
        TextIOWrapper(raw, "utf-8", errors="replace", newline="") as file,
    ):
        yield file


@contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO | GzipFile]:
    """Open standard output, or a temporary file that replaces `path` once it is complete.

    A `path` that ends in .gz is gzipped.
    """
    if path is None or path == STANDARD_INPUT:
        yield sys.stdout.buffer
        return
    _check_suffix(path)
    with _open_atomic(path) as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        # With no name or time in the header, the same content gives the same bytes.
        with GzipFile("", "wb", 3, file, mtime=0) as zipped:
            yield zipped


@contextmanager
def _open_atomic(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd"))):
        with path.open("ab") as file:
            yield file
        return
    target = path.resolve()
    temporary_path = target.with_name(f".armful-{secrets.token_hex(8)}")
    try:
        with temporary_path.open("xb") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
