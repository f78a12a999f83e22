"""Wall time of whole commands, at their usual size and at ten times that."""

import subprocess
import time

from tests.harness.engine import EngineHarness
from tests.harness.live import make_loss_event
from tests.harness.processes import ARMFUL

HEADER = "| Command | Usual size | Seconds | At ten times that |\n|---|---|--:|--:|"


def time_command(*arguments, repeats=2):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run([*ARMFUL, *map(str, arguments)], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return min(times)


def write_fleet_state(directory, devices):
    harness = EngineHarness(
        directory, policy="auto", arms=[f"model-{number}" for number in range(16)]
    )
    for first in range(0, devices, 1000):
        names = [f"device-{number}" for number in range(first, first + 1000)]
        for name in names:
            harness.enqueue("hello", {}, name)
        for name, decision in zip(names, harness.step()["decision"], strict=True):
            harness.enqueue("loss", [make_loss_event(seq, decision) for seq in range(3)], name)
        harness.step()
        harness.published.clear()
    harness.store.close()
    return directory


def measure_commands(directory):
    def write_trace(steps):
        path = directory / f"{steps}.csv"
        time_command(
            "generate", "drifting", "--steps", steps, "--arms", 8, "--out", path, repeats=1
        )
        return path

    yield f"| `--help` | | {time_command('--help'):.2f} | |"
    yield f"| `check auto` | | {time_command('check', 'auto'):.2f} | |"
    states = {
        count: write_fleet_state(directory / str(count), count) for count in (10_000, 100_000)
    }
    report = ["--report", directory / "report.html"]
    for name, size, unit, arguments in (
        ("replay", 1000, "steps", lambda n: ["replay", write_trace(n)]),
        ("replay", 1_000_000, "steps", lambda n: ["replay", write_trace(n)]),
        ("replay --report", 100_000, "steps", lambda n: ["replay", write_trace(n), *report]),
        ("compare", 30_000, "steps", lambda n: ["compare", write_trace(n)]),
        ("status", 10_000, "devices", lambda n: ["status", "--state", states[n]]),
        ("status --json", 10_000, "devices", lambda n: ["status", "--json", "--state", states[n]]),
        ("export", 10_000, "devices", lambda n: ["export", "--state", states[n]]),
        (
            "export --history",
            10_000,
            "devices",
            lambda n: ["export", "--history", "--state", states[n]],
        ),
    ):
        usual, large = (time_command(*arguments(count)) for count in (size, 10 * size))
        yield f"| `{name}` | {size:,} {unit} | {usual:.2f} | {large:.2f} |"
