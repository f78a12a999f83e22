"""The dashboard's page times with 10,000 devices and 30 days of data, and its load on the engine.

    python -m benchmarks.dashboard [--devices N] [--directory DIRECTORY]

The real engine builds the state on a simulated clock. `armful serve` then serves it to Chromium.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.scale import Fleet, split_into_groups
from tests.harness.browser import launch_browser, sign_in
from tests.harness.engine import EngineHarness
from tests.harness.live import Engine, Mosquitto, RawMqttDevice
from tests.harness.processes import find_free_port

ARMS = [f"model-{index}" for index in range(16)]
SETTINGS = {"policy": "auto", "arms": ARMS, "default_arm": ARMS[0], "capacity": 3}
CONFIG = "[apps.cams]\n" + "".join(f"{key} = {value!r}\n" for key, value in SETTINGS.items())
CONTEXT_COUNT = GROUP_COUNT = 8
BUSY_DEVICE = "device-0"
PAGES = {
    "Overview": "/?since=30d",
    "Models": "/models?since=30d",
    "Devices": "/devices",
    "Devices, searched and sorted": "/devices?search=device-1&sort=cost&order=desc",
    "One device": f"/device?id={BUSY_DEVICE}",
    "Changes": "/changes",
}
WINDOW_SECONDS = 30


class SegmentedFleet(Fleet):
    def send_hellos(self, names):
        for name in names:
            group = f"group-{self.rng.randrange(GROUP_COUNT)}"
            self.harness.enqueue("hello", {"protocol": 2, "group": group}, name)
        self.run_engine()

    def build_event(self, device):
        context = f"context-{self.rng.randrange(CONTEXT_COUNT)}"
        return super().build_event(device) | {"context": context}


def build_state(directory, device_count):
    """Fill every time bucket of 30 days. BUSY_DEVICE sends 200 events in each interval."""
    harness, end = EngineHarness(directory, **SETTINGS), time.time()
    fleet, names = SegmentedFleet(harness), [f"device-{index}" for index in range(device_count)]
    ages = [*range(30 * 86400, 86400, -3600), *range(86400, 7200, -900)]
    ages += [*range(7200, 600, -60), *range(600, 0, -5)]
    harness.now = end - ages[0] - 3600
    for group in split_into_groups(names):
        fleet.send_hellos(group)
    for age, active_names in zip(ages, np.array_split(names, len(ages)), strict=True):
        harness.now = end - age
        fleet.send_batches(active_names.tolist())
        for _ in range(4):
            fleet.send_batches([BUSY_DEVICE])
    harness.store.close()


def measure_page_seconds(page, path):
    """Return the time from navigation until the browser has painted the page with its charts."""
    assert page.goto(path).ok
    script = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
    return page.evaluate(f"{script}.then(() => performance.now() / 1000)")


def measure_engine(engine, device):
    """Return the engine's CPU seconds in one window, and the latencies of a device's requests."""
    process, latencies = psutil.Process(engine.process.pid), []
    initial_cpu_seconds, deadline = sum(process.cpu_times()[:2]), time.monotonic() + WINDOW_SECONDS
    while (started_at := time.monotonic()) < deadline:
        device.send_hello()
        latencies.append(time.monotonic() - started_at)
        time.sleep(0.02)
    return sum(process.cpu_times()[:2]) - initial_cpu_seconds, latencies


def print_page_times(browser, engine, url):
    print("| Page | First load after a restart, s | Median of 9 more, s |\n|---|--:|--:|")
    page = sign_in(browser, url, (engine.state / "api-token").read_text().strip())
    for name, path in PAGES.items():
        page.goto("about:blank")
        engine.stop()
        engine.start()
        first, *others = (measure_page_seconds(page, path) for _ in range(10))
        print(f"| {name} | {first:.2f} | {np.median(others):.2f} |", flush=True)
    return page.context


def print_engine_load(context, engine, device):
    paths = [PAGES[name] for name in ("Overview", "Models", "Devices", "One device")]
    windows = {0: [], len(paths): []}
    for page_count in [*windows] * 2:
        for page in context.pages:
            page.close()
        for path in paths[:page_count]:
            context.new_page().goto(path)
        windows[page_count].append(measure_engine(engine, device))
    print("\n| Open pages | Engine CPU, % of a core | Latency: median, ms | 99th percentile, ms |")
    print("|--:|--:|--:|--:|")
    for page_count, results in windows.items():
        cpu_seconds, latencies = zip(*results, strict=True)
        median, tail = np.percentile(np.concatenate(latencies), [50, 99]) * 1000
        cpu_percent = 100 * np.mean(cpu_seconds) / WINDOW_SECONDS
        print(f"| {page_count} | {cpu_percent:.1f} | {median:.1f} | {tail:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--directory", type=Path, help="keep the state here, and reuse it")
    options, port = parser.parse_args(), find_free_port()
    with TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        if not (directory / "state").exists():
            with ProcessPoolExecutor(1) as executor:
                executor.submit(build_state, directory / "state", options.devices).result()
        with (
            Mosquitto(directory) as broker,
            Engine(directory, broker.url, CONFIG, "--http", port) as engine,
            launch_browser() as browser,
        ):
            context = print_page_times(browser, engine, f"http://127.0.0.1:{port}")
            with RawMqttDevice(broker.port, "timed") as device:
                print_engine_load(context, engine, device)


if __name__ == "__main__":
    main()
