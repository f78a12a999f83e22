"""Compression of stored data: Zstandard for writing, and zlib too for reading."""

import threading
import zlib

import zstandard

_ZSTD_PREFIX = b"\x28\xb5\x2f\xfd"


class _Codecs(threading.local):
    """One instance per thread, because the codecs are slow to create and are not thread-safe."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def compress_bytes(data: bytes) -> bytes:
    """Return `data` as a Zstandard frame."""
    return _codecs.compressor.compress(data)


def decompress_bytes(data: bytes) -> bytes:
    """Return the content of a Zstandard frame or a zlib stream, or raise `ValueError`."""
    try:
        if data.startswith(_ZSTD_PREFIX):
            return _codecs.decompressor.decompress(data)
        return zlib.decompress(data)
    except (zstandard.ZstdError, zlib.error) as error:
        raise ValueError(f"the compressed data is corrupt: {error}") from None
