"""Opening a file or standard input, and identifying its format from its contents."""

import gzip
import os
import shutil
import sys
import zlib
from codecs import EncodedFile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from armful.adapters.common.directories import STANDARD_INPUT
from armful.engine.protocol.errors import ArmfulError

Format = Literal["delimited", "json", "parquet", "npy", "workbook"]

_MAGIC_NUMBERS: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_ENCODING_SAMPLE_BYTES = 8 << 20


@dataclass(frozen=True)
class TraceFile:
    """A file that can be read more than once. Text is UTF-8, and only text can be `is_gzipped`."""

    path: Path
    name: str
    """The name that messages use."""
    format: Format
    is_gzipped: bool
    is_temporary: bool
    """Whether `path` is a copy, which is deleted when `open_file` exits."""

    def open(self) -> gzip.GzipFile | BufferedReader:
        return gzip.open(self.path) if self.is_gzipped else self.path.open("rb")


@contextmanager
def open_file(source: str | os.PathLike[str] | TraceFile) -> Iterator[TraceFile]:
    """Open a path, or standard input for "-". The contents decide the format, not the name."""
    if isinstance(source, TraceFile):
        yield source
        return
    path = Path(source)
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with ExitStack() as cleanup:

        def copy_to_temporary(stream: BufferedIOBase, encoding: str | None = None) -> Path:
            copy = Path(cleanup.enter_context(TemporaryDirectory(prefix="armful-")), "trace")
            with stream, copy.open("wb") as file:
                shutil.copyfileobj(
                    EncodedFile(stream, "utf-8", encoding) if encoding else stream, file
                )
            return copy

        def open_stream() -> BufferedIOBase:
            return gzip.open(path) if is_gzipped else path.open("rb")

        try:
            if path == STANDARD_INPUT:
                path = copy_to_temporary(open(sys.stdin.fileno(), "rb", closefd=False))  # noqa: SIM115
            elif not path.is_file():
                path = copy_to_temporary(path.open("rb"))
            with path.open("rb") as raw:
                is_gzipped = raw.read(2) == b"\x1f\x8b"
        except OSError as error:
            raise ArmfulError(f"{name}: {error.strerror}. Give the path of a data file.") from None
        try:
            with open_stream() as stream:
                head = stream.read(_ENCODING_SAMPLE_BYTES)
            file_format = next(
                (f for magic, f in _MAGIC_NUMBERS.items() if head.startswith(magic)), None
            )
            encoding = None if file_format or head.isascii() else _detect_legacy_encoding(head)
            if encoding or (file_format and is_gzipped):
                path, is_gzipped = copy_to_temporary(open_stream(), encoding), False
            head = head[:4096].decode(encoding or "utf-8", "ignore").encode()
            file_format = file_format or _detect_text_format(head, name)
            yield TraceFile(path, name, file_format, is_gzipped, path != Path(source))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise build_corrupt_file_error(name, error) from None
        except UnicodeDecodeError:
            raise build_encoding_error(name) from None


def build_corrupt_file_error(name: str, error: Exception) -> ArmfulError:
    reason = str(error).partition("\n")[0][:200].rstrip(".")
    return ArmfulError(f"{name}: the file is damaged or truncated ({reason}). Export it again.")


def build_encoding_error(name: str) -> ArmfulError:
    return ArmfulError(f"{name}: the text has NUL bytes or an unknown encoding. Save it as UTF-8.")


def _detect_legacy_encoding(head: bytes) -> str | None:
    """Return the encoding of a file that starts with `head`, or None if it is UTF-8."""
    from charset_normalizer import from_bytes

    if len(head) == _ENCODING_SAMPLE_BYTES:  # end on a character boundary in every encoding
        head = head[: (head.rfind(b"\n") + 1) & ~1]
    matches = from_bytes(head, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    # In order of _ENCODINGS, since `matches.best()` takes some valid UTF-8 for Windows-1252.
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)
    return None if encoding in ("ascii", "utf_8") else encoding


def _detect_text_format(head: bytes, name: str) -> Format:
    if b"\0" in head:
        raise build_encoding_error(name)
    text = b"".join(head.removeprefix(b"\xef\xbb\xbf").split())
    if text.startswith((b"[{", b"[[")):
        raise ArmfulError(
            f'{name}: this is a JSON array. Write JSON Lines, one object a line: {{"a": 0.1}}.'
        )
    is_json = text.startswith((b'{"', b"{}")) or b'\n{"' in head
    return "json" if is_json else "delimited"
