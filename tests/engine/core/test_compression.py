"""Stored data opens whichever codec compressed it, and damage is detected."""

import zlib

import msgspec
import numpy as np
import pytest

from armful.engine.core.compression import decompress_bytes
from armful.engine.core.fleet import build_contribution
from armful.engine.core.fleet_encoding import decode_contribution, encode_contribution
from armful.engine.runtime.snapshots import restore_session, save_session
from tests.harness.engine import EngineHarness, run_coroutine


@pytest.fixture
def snapshot(tmp_path):
    harness = EngineHarness(tmp_path, policy="auto", arms=[f"arm-{index}" for index in range(50)])
    harness.send_hello()
    with harness.store as store:
        return run_coroutine(store.load(("cams", "d1"))).snapshot


def test_a_snapshot_that_zlib_compressed_is_restored(snapshot):
    with_zlib = snapshot[:2] + zlib.compress(decompress_bytes(snapshot[2:]))
    assert save_session(restore_session(with_zlib)) == snapshot


def test_a_contribution_that_zlib_compressed_is_decoded():
    values = np.arange(5000.0)
    encoded = encode_contribution(build_contribution((("a", None),), {"key": values}))
    with_zlib = encoded[:1] + zlib.compress(decompress_bytes(encoded[1:]))
    assert np.array_equal(decode_contribution(with_zlib).arrays["key"], values)


def test_a_changed_byte_in_a_compressed_snapshot_is_detected(snapshot):
    for index in range(20, len(snapshot), 97):
        damaged = bytearray(snapshot)
        damaged[index] ^= 0xFF
        with pytest.raises(msgspec.DecodeError, match="corrupt"):
            restore_session(bytes(damaged))
