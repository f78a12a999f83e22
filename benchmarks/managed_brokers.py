"""A fleet of real clients within the quotas of AWS IoT Core and Azure Event Grid.

    python -m benchmarks.managed_brokers

The broker is Mosquitto, behind a proxy that enforces each service's per-connection quotas.
"""

import argparse
import asyncio
import random
import resource
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from multiprocessing import get_context
from pathlib import Path

from armful import AsyncDevice, Broker
from tests.harness.live import Engine, Mosquitto
from tests.harness.mqtt_proxy import AWS_IOT_CORE, AZURE_EVENT_GRID, MqttProxy

LIMITS = {"aws-iot-core": AWS_IOT_CORE, "azure-event-grid": AZURE_EVENT_GRID}
ARMS = ["tiny", "day", "night", "rain"]


async def run_devices(broker, directory, device_count, rate, seconds):
    """Return each device's step count, the seconds spent reporting, and those spent flushing."""

    async def load(arm):
        return arm.name

    async def report_steps(device):
        await asyncio.sleep(rng.random())
        step_count, started = 0, time.monotonic()
        while step_count < rate * seconds:
            due_count = min(rate * (time.monotonic() - started), rate * seconds)
            while step_count < due_count and (pick := device.pick()):
                losses = {arm: rng.random() * (1 + ARMS.index(arm)) / 4 for arm in pick.models}
                step_count += device.report(pick, losses)
            await asyncio.sleep(0.25)
        return step_count

    rng, devices = random.Random(0), []
    async with AsyncExitStack() as stack:
        for index in range(device_count):
            options = {"broker": broker, "spool": directory / f"spool{index}", "spare_slot": True}
            device = AsyncDevice("cams", f"d{index}", load=load, **options)
            devices.append(await stack.enter_async_context(device))
            await asyncio.sleep(0.004)  # AWS allows 500 connects a second for an account
        assert all(await asyncio.gather(*(device.ready(120) for device in devices)))
        started = time.monotonic()
        step_counts = await asyncio.gather(*map(report_steps, devices))
        reported = time.monotonic()
        await asyncio.gather(*(device.flush(120) for device in devices))
        return step_counts, reported - started, time.monotonic() - reported


def run_device_process(*arguments):
    return asyncio.run(run_devices(*arguments))


def measure_profile(profile, directory, options):
    """Print the results for one service, and return whether the fleet stayed within its quotas."""
    config = f'[apps.cams]\narms = {ARMS}\n[broker]\nprofile = "{profile}"\n'
    with (
        Mosquitto(directory) as broker,
        MqttProxy(broker.port, limits=LIMITS[profile]) as proxy,
        Engine(directory, proxy.url, config) as engine,
        get_context("spawn").Pool(1) as pool,
    ):
        sizes = options.devices, options.rate, options.seconds
        arguments = Broker(proxy.url, profile=profile), directory, *sizes
        step_counts, report_seconds, flush_seconds = pool.apply(run_device_process, arguments)
        stored = {summary.device: summary.ledger.steps for summary in engine.read_summaries()}
    exact_count = sum(stored.get(f"d{index}") == count for index, count in enumerate(step_counts))
    print(
        f"{profile}: {sum(step_counts):,} events in {report_seconds:.1f} s, all acknowledged "
        f"{flush_seconds:.1f} s later; {exact_count} of {options.devices} step counts exact; "
        f"{proxy.counts['publish_up']:,} publishes, at most {proxy.max_publish_rate} a second on "
        f"a connection; quota violations: {dict(proxy.violations) or 0}",
        flush=True,
    )
    return exact_count == options.devices and not proxy.violations


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--profile", choices=LIMITS)
    for name, default in {"devices": 1000, "rate": 10, "seconds": 60}.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N")
    options = parser.parse_args()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    results = []
    for profile in [options.profile] if options.profile else LIMITS:
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_profile(profile, Path(directory), options))
    sys.exit(int(not all(results)))


if __name__ == "__main__":
    main()
