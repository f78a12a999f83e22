"""What a cluster costs: CPU for each event, a connected device, and pending predictions."""

import argparse
import asyncio
import math
import os
import tempfile
import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from armful.engine.ports import Label, PendingPrediction
from tests.harness import simulated_fleet
from tests.harness.cluster import Nats, get_output, open_partition_store, start_workers
from tests.harness.live import Engine, Mosquitto, RawMqttDevice
from tests.harness.processes import run_armful
from tests.harness.simulated_fleet import SimulatedFleet
from tests.harness.stores import ScriptedDevice

PARTITION_COUNT = 16
MAX_UNACKNOWLEDGED_DEVICES = 100
CONFIG = '[apps.cams]\narms = ["tiny", "day", "night", "rain"]\n'


def list_processes(programs):
    parents = [psutil.Process(program.process.pid) for program in programs]
    return [each for parent in parents for each in (parent, *parent.children(recursive=True))]


def read_cpu_seconds(programs):
    return sum(sum(process.cpu_times()[:2]) for process in list_processes(programs))


def read_resident_bytes(programs):
    return sum(process.memory_info().rss for process in list_processes(programs))


def wait_until_idle(programs):
    """Wait for background work, such as loading compiled code, to end."""
    previous_seconds = 0.0
    while (seconds := read_cpu_seconds(programs)) - previous_seconds > 0.1 * len(programs):
        previous_seconds = seconds
        time.sleep(2)


def compile_policy(directory):
    """Fill Numba's cache, so that no engine compiles while it is measured."""
    rows = [f"{device},{step},0,1,0,1" for device in "ab" for step in range(200)]
    (trace := directory / "trace.csv").write_text("\n".join(["device,step,w,x,y,z", *rows]))
    get_output(run_armful("replay", trace))


def measure_rates(port, engines, brokers, options):
    """Return the fleet, and events per CPU-second of the engines, without and with the brokers."""
    names = [f"cam-{index:04}" for index in range(options.devices)]
    with SimulatedFleet(port, names, window=MAX_UNACKNOWLEDGED_DEVICES) as fleet:
        fleet.run(options.batch, options.batch)  # the first message loads code and creates state
        wait_until_idle(engines)
        engine_start, broker_start = read_cpu_seconds(engines), read_cpu_seconds(brokers)
        fleet.run(options.batch * (options.messages + 1), options.batch, interval=1 / options.rate)
        engine_seconds = read_cpu_seconds(engines) - engine_start
        broker_seconds = read_cpu_seconds(brokers) - broker_start
    event_count = options.devices * options.batch * options.messages
    return fleet, event_count / engine_seconds, event_count / (engine_seconds + broker_seconds)


async def read_state_bytes(nats):
    async with nats.open() as cluster:
        return (await cluster.state.get_state()).bytes


def report_throughput(directory, options):
    print(f"Events per CPU-second: {options.devices:,} devices, {options.batch} events a message")
    print(f"{'':<12}{'engines':>10}{'ratio':>8}{'with brokers':>14}{'bytes a message':>17}")
    compile_policy(directory)
    simulated_fleet.RESEND_SECONDS = 60.0  # nothing fails here, and a resend would be extra work
    with Mosquitto(directory) as broker, Engine(directory, broker.url, CONFIG) as engine:
        _, baseline, total_rate = measure_rates(broker.port, [engine], [broker], options)
    print(f"{'one machine':<12}{baseline:>10,.0f}{1:>8.0%}{total_rate:>14,.0f}", flush=True)
    for count in options.workers:
        with ExitStack() as stack:
            run_directory = directory / str(count)
            nats = Nats(run_directory, 3, PARTITION_COUNT, current=options.current)
            workers = start_workers(stack, run_directory, stack.enter_context(nats), count, CONFIG)
            fleet, rate, total_rate = measure_rates(nats.mqtt_port, workers, nats.nodes, options)
            assert not fleet.list_mismatches(nats.read_devices())
            size = asyncio.run(read_state_bytes(nats)) / options.devices / (options.messages + 1)
        print(
            f"{f'{count} worker(s)':<12}{rate:>10,.0f}{rate / baseline:>8.0%}"
            f"{total_rate:>14,.0f}{size:>17,.0f}",
            flush=True,
        )


def override_qos(qos, client):
    subscribe = client.subscribe
    client.subscribe = lambda filters: subscribe([(name, qos) for name, _ in filters])


def report_connections(directory, options):
    """NATS creates a replicated consumer for every subscription at QoS 1."""
    count, idle_seconds = 100, 10
    for qos in (0, 1):
        with Nats(directory / str(qos), 3, current=options.current) as nats, ExitStack() as stack:
            stack.enter_context(RawMqttDevice(nats.mqtt_port))  # makes NATS create its MQTT streams
            start_bytes, start_cpu = read_resident_bytes(nats.nodes), read_cpu_seconds(nats.nodes)
            time.sleep(idle_seconds)
            background_cpu = read_cpu_seconds(nats.nodes) - start_cpu
            for index in range(count):
                device = RawMqttDevice(
                    nats.mqtt_port, f"c{index}", prepare=partial(override_qos, qos)
                )
                stack.enter_context(device)
            connected_cpu = read_cpu_seconds(nats.nodes)
            time.sleep(idle_seconds)
            idle_cpu = read_cpu_seconds(nats.nodes) - connected_cpu - background_cpu
            print(
                f"QoS {qos}, for each device, over the three nodes: "
                f"{(read_resident_bytes(nats.nodes) - start_bytes) / count / 1024:,.0f} KB, "
                f"{1000 * (connected_cpu - start_cpu - background_cpu) / count:.1f} CPU-ms to "
                f"connect, {1000 * idle_cpu / idle_seconds / count:.3f} CPU-ms a second when idle"
            )


async def measure_predictions(nats, count):
    def print_row(name, start_cpu, item_count):
        rate = item_count / (time.process_time() - start_cpu)
        memory = psutil.Process().memory_info().rss >> 20, read_resident_bytes(nats.nodes) >> 20
        print(f"{name:<32}{rate:>14,.0f}{memory[0]:>11} MB{memory[1]:>8} MB", flush=True)

    def get_prediction_id(index):
        return str(uuid.uuid5(uuid.NAMESPACE_OID, str(index)))

    print(f"{'':<32}{'a CPU-second':>14}{'this process':>14}{'NATS':>11}")
    async with nats.open(create=True) as cluster:
        store, device = await open_partition_store(cluster), ScriptedDevice(("cams", "cam"))
        for part in range(10):
            start_cpu = time.process_time()
            for start in range(part * count // 10, (part + 1) * count // 10, 1000):
                predictions = [
                    PendingPrediction(get_prediction_id(index), 1e9 + index, os.urandom(40))
                    for index in range(start, start + 1000)
                ]
                await store.commit(
                    [replace(device.build_change(snapshot=True), predictions=predictions)]
                )
                await store.list_matched_labels(1)
            print_row(f"{start + 1000:,} pending predictions", start_cpu, count // 10)

        start_cpu, store = time.process_time(), await open_partition_store(cluster)
        await store.list_matched_labels(1)
        print_row("Replayed by a new worker", start_cpu, count)
        start_cpu, indices = time.process_time(), range(0, count, count // 10_000)
        for start in range(0, len(indices), 1000):
            labels = [Label(get_prediction_id(index), 1) for index in indices[start : start + 1000]]
            assert set(await store.submit_labels("cams", labels, 0.0, 1e9)) == {"accepted"}
        print_row("Labels, 1,000 a call", start_cpu, len(indices))


def report_predictions(directory, options):
    with Nats(directory, 1, 1, current=options.current) as nats:
        asyncio.run(measure_predictions(nats, options.predictions))


def main():
    reports = {
        "throughput": report_throughput,
        "connections": report_connections,
        "predictions": report_predictions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=reports)
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=100, help="events in each message")
    parser.add_argument("--messages", type=int, default=3, help="timed messages of each device")
    parser.add_argument("--rate", type=float, default=math.inf, help="messages a second, at most")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--predictions", type=int, default=10_000_000)
    parser.add_argument("--current", action="store_true", help="use the test extra's nats-server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        reports[options.report](Path(directory), options)
    print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
