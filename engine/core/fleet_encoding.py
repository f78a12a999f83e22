"""The stored form of contributions and fleet statistics."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from armful.engine.core.arrays import Floats
from armful.engine.core.compression import compress_bytes, decompress_bytes
from armful.engine.core.fleet import ArmKey, Contribution, FleetStatistics

_Arrays = dict[str, tuple[tuple[int, ...], bytes]]

_MIN_COMPRESSED_BYTES = 8192
_decode_contribution = msgspec.msgpack.Decoder(tuple[msgspec.Raw, _Arrays]).decode
# The devices of an app have few distinct lists of arms.
_decode_arms = lru_cache(maxsize=64)(msgspec.msgpack.Decoder(tuple[ArmKey, ...]).decode)
_decode_statistics = msgspec.msgpack.Decoder(tuple[_Arrays, _Arrays, int]).decode


def encode_contribution(contribution: Contribution | None) -> bytes:
    """Encode `contribution`. None encodes to no bytes."""
    if contribution is None:
        return b""
    return _pack((contribution.arms, _encode_arrays(contribution.arrays, "<f8")))


def decode_contribution(data: bytes) -> Contribution | None:
    """Invert `encode_contribution`."""
    if not data:
        return None
    arms, arrays = _decode_contribution(_unpack(data))
    shapes = tuple([(key, shape) for key, (shape, _) in arrays.items()])
    values = np.frombuffer(b"".join([data for _, data in arrays.values()]), "<f8")
    return Contribution(_decode_arms(bytes(arms)), shapes, values)


def encode_statistics(statistics: FleetStatistics) -> bytes:
    """Encode `statistics` without loss of precision."""
    totals = _encode_arrays(statistics.totals, "<f8")
    return _pack((totals, _encode_arrays(statistics.counts, "<u4"), statistics.device_count))


def decode_statistics(data: bytes) -> FleetStatistics:
    """Invert `encode_statistics`."""
    totals, counts, device_count = _decode_statistics(_unpack(data))
    return FleetStatistics(
        _decode_arrays(totals, "<f8"), _decode_arrays(counts, "<u4"), device_count
    )


def _encode_arrays(arrays: Mapping[str, Floats], dtype: str) -> _Arrays:
    return {
        key: (values.shape, values.astype(dtype, copy=False).tobytes())
        for key, values in arrays.items()
    }


def _decode_arrays(arrays: _Arrays, dtype: str) -> dict[str, Floats]:
    return {
        key: np.frombuffer(data, dtype).reshape(shape).astype(np.float64)
        for key, (shape, data) in arrays.items()
    }


def _pack(value: Any) -> bytes:
    data = msgspec.msgpack.encode(value)
    # With many arms, most elements are zero.
    return b"z" + compress_bytes(data) if len(data) >= _MIN_COMPRESSED_BYTES else b"m" + data


def _unpack(data: bytes) -> bytes:
    return decompress_bytes(data[1:]) if data.startswith(b"z") else data[1:]
