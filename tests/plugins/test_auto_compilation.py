"""The kernels of `auto` give the same decisions interpreted and compiled, and never wait."""

import asyncio
import os
import subprocess
import sys
import threading

from armful.plugins.auto.compilation import Compiler, compiler
from tests.harness.fleet_scenarios import FleetRun, build_fleet

FIRST_DECISIONS = """
from numba.core import event
from armful.plugins.auto import compilation
from tests.harness.policies import Device
class Child:
    def __init__(self, *arguments, **options): print("child")
    def poll(self): return None
compilation.subprocess.Popen, compilation.MAX_INTERPRETED_SECONDS = Child, 0
with event.install_recorder("numba:run_pass") as recorder:
    decisions = Device("auto", 3).run([0.5, 0.1, 0.9], 300)
print(decisions[-1].arms[0], sum("armful" in e.data["module"] for _, e in recorder.buffer))
"""


def test_interpreted_and_compiled_kernels_decide_identically(compiled_auto, monkeypatch):
    traces = build_fleet({"a": (0.1, 0.5), "b": (0.5, 0.1), "c": 0.3}, 4, 400, group="all")

    def list_decisions():
        leases = FleetRun(traces, feedback_cost=0.2, label_rate=0.7, label_delay=5).leases
        return [lease.decision for device in traces for lease in leases[device]]

    compiled = list_decisions()
    for entry in compiler.entry_points:
        monkeypatch.setattr(entry, "run", entry.function)
    assert list_decisions() == compiled


def test_with_an_empty_cache_it_decides_without_compiling_and_starts_one_child(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FIRST_DECISIONS]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.split() == ["child", "1", "0"]


def test_an_event_loop_does_not_wait_for_the_cache(monkeypatch):
    instance, is_loading, may_finish = Compiler(), threading.Event(), threading.Event()
    results = []

    def load_slowly():
        is_loading.set()
        results.append(may_finish.wait(30))

    async def decide_twice():
        instance.add_interpreted_time(1.0)
        assert is_loading.wait(30)
        instance.add_interpreted_time(1.0)

    monkeypatch.setattr(instance, "_load_or_start_child", load_slowly)
    asyncio.run(decide_twice())
    [thread] = [each for each in threading.enumerate() if each.name == "armful-kernels"]
    may_finish.set()
    thread.join()
    assert results == [True]
