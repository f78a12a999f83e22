"""What is specific to the SQLite store: disk use, concurrent readers and the format 1 file."""

import gzip
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from armful import ArmfulError
from armful.adapters.sqlite.store import DATABASE, SqliteStore
from tests.harness.stores import ScriptedDevice

KEY = ("cams", "d1")
DISK_BYTES = 12 << 20


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


async def test_history_is_pruned_before_the_disk_fills(tmp_path, monkeypatch):
    def get_disk_usage(_):
        return SimpleNamespace(free=DISK_BYTES - get_directory_size(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    device = ScriptedDevice(KEY)
    with SqliteStore(tmp_path, serve=True) as store:
        for index in range(400):
            await store.commit([device.build_change(size=100_000, checkpoint=index % 3 == 0)])
            assert get_directory_size(tmp_path) < DISK_BYTES
        await device.check(store)


async def test_a_stalled_history_reader_does_not_grow_the_wal(tmp_path):
    device = ScriptedDevice(KEY)
    with SqliteStore(tmp_path, serve=True) as store, SqliteStore(tmp_path) as reader:
        for _ in range(3):
            await store.commit([device.build_change()])
        expected_entries, history = list(device.entries), reader.iter_history(KEY)
        first_entry = await anext(history)
        for _ in range(150):
            await store.commit([device.build_change(size=100_000)])
        assert (tmp_path / f"{DATABASE}-wal").stat().st_size < 8 << 20
        assert [first_entry, *[entry async for entry in history]] == expected_entries


async def test_only_an_engine_upgrades_a_format_1_file(tmp_path):
    sample = Path(__file__).parents[2] / "formats" / "1" / f"{DATABASE}.gz"
    (tmp_path / DATABASE).write_bytes(gzip.decompress(sample.read_bytes()))
    with SqliteStore(tmp_path) as reader:
        summaries = await reader.list_summaries(None, 100)
        assert await reader.list_documents("") == await reader.list_matched_labels(1) == []
        with pytest.raises(ArmfulError, match="Start `armful serve` once"):
            await reader.put_document("name", b"")
    with closing(sqlite3.connect(tmp_path / DATABASE)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
    with SqliteStore(tmp_path, serve=True) as store:
        assert await store.put_document("name", b"")
        assert await store.list_summaries(None, 100) == summaries


async def test_the_end_of_a_history_can_be_read_alone(tmp_path):
    device = ScriptedDevice(KEY)
    with SqliteStore(tmp_path, serve=True) as store:
        await store.commit([device.build_change(size=1000) for _ in range(10)])
        assert [entry async for entry in store.iter_history(KEY, 2500)] == device.entries[-3:]
