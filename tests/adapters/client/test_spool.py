import subprocess
import sys
from threading import RLock
from unittest import mock

import pytest

from armful.adapters.client.spool import Spool
from armful.engine.protocol.messages import Event


def open_spool(directory, event_count=0, max_bytes=1 << 20):
    spool = Spool(directory, max_bytes, RLock())
    for _ in range(event_count):
        spool.append(Event(seq=0, decision=1, picks=1))
    return spool


def count_lines(spool):
    return [spool.read_lines(each, 0, 1 << 30).count(b"\n") for each in spool.segments]


def run_script(code, directory):
    header = (
        "import os, resource, sys, pathlib, threading\n"
        "from armful.adapters.client import spool as module\n"
        "from armful.engine.protocol.messages import Event\n"
        "spool = module.Spool(pathlib.Path(sys.argv[1]), 1 << 28, threading.RLock())\n"
    )
    command = [sys.executable, "-c", header + code, directory]
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize("damage", [b'{"seq":3,"bo', b"\0" * 40 + b"\n"])
def test_a_torn_tail_keeps_the_whole_lines(tmp_path, damage):
    spool = open_spool(tmp_path, 3)
    with spool.segments[0].path.open("ab") as file:
        file.write(damage)
    reopened = open_spool(tmp_path)
    assert reopened.boot != spool.boot
    assert (count_lines(reopened), reopened.dropped_count) == ([3], 0)


def test_events_after_a_damaged_line_are_counted_as_dropped(tmp_path):
    path = open_spool(tmp_path, 10).segments[0].path
    path.write_bytes(path.read_bytes().replace(b'"seq":3', b"\0" * 7))
    reopened = open_spool(tmp_path)
    assert (count_lines(reopened), reopened.dropped_count) == ([3], 6)


def test_read_lines_respects_the_size_limit_but_returns_at_least_one_line(tmp_path):
    spool = open_spool(tmp_path, 10)
    segment = spool.segments[0]
    line_bytes = segment.size // 10
    assert spool.read_lines(segment, 0, 3 * line_bytes + 5).count(b"\n") == 3
    assert len(spool.read_lines(segment, line_bytes, 1)) == line_bytes


def test_memory_mapped_events_survive_a_kill(tmp_path):
    code = """
module._HIGH_RATE_BYTES_PER_SECOND = module._MIN_FREE_BYTES_TO_MAP = 0
for _ in range(50_000):
    spool.append(Event(seq=0, decision=1, picks=1))
print(type(spool._file).__name__, flush=True)
os.kill(os.getpid(), 9)
"""
    assert run_script(code, tmp_path) == "mmap\n"
    reopened = open_spool(tmp_path, max_bytes=1 << 28)
    assert (sum(count_lines(reopened)), reopened.dropped_count) == (50_000, 0)


def test_a_full_disk_drops_events_and_later_writes_succeed(tmp_path):
    code = """
for limit in (resource.RLIM_INFINITY, 0, resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for _ in range(10):
        spool.append(Event(seq=0, decision=1, picks=1))
print(spool.dropped_count)
"""
    assert run_script(code, tmp_path) == "10\n"
    reopened = open_spool(tmp_path)
    assert count_lines(reopened) == [10, 10]
    assert [segment.first_seq for segment in reopened.segments] == [0, 20]


def test_an_interrupted_append_loses_no_later_event(tmp_path):
    spool = open_spool(tmp_path, 2)
    spool._file = mock.Mock(wraps=spool._file, write=mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        spool.append(Event(seq=0, decision=1, picks=1))
    spool.append(Event(seq=0, decision=1, picks=1))
    assert count_lines(open_spool(tmp_path)) == [2, 1]


def test_other_files_are_left_alone(tmp_path):
    paths = [tmp_path / "2026-01-31.jsonl", tmp_path / "events.jsonl"]
    for path in paths:
        path.write_text("{}\n")
    spool = open_spool(tmp_path)
    assert spool.is_delivered(spool.last_seq)
    spool.close()
    assert all(path.read_text() == "{}\n" for path in paths)
