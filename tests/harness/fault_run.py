"""A fleet under seeded faults: `kill -9` of engine, broker and devices, and MQTT packet faults.

The devices are real clients, several per process. They and the engine reach Mosquitto, at its
default settings, through the fault proxy. Each device counts the events that it writes to its
spool in a memory-mapped file, which survives `kill -9`.
"""

import asyncio
import json
import os
import random
import signal
import sys
import time
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from armful import AsyncDevice
from armful.adapters.client.pick import StepEvent
from armful.adapters.client.spool import Spool
from armful.engine.protocol.messages import HostingEvent
from tests.harness.live import Engine, Mosquitto, Process
from tests.harness.mqtt_proxy import QUOTA_EXCEEDED, Faults, MqttProxy
from tests.harness.processes import wait_until

ARMS = ["tiny", "day", "night", "rain"]
CONFIG = f"[apps.cams]\narms = {ARMS}\nfeedback_cost = 1.0\n"
LEDGER_FIELDS = ("steps", "loss", "switches", "feedback_requests")
STEPS, LOSS, SWITCHES, FEEDBACK_REQUESTS, IS_WRITING, DECISION_ID = range(6)
"""The columns of the counter file."""

NETWORK_FAULTS = {
    "drop": Faults(drop=0.3, drop_unacknowledged=0.1),
    "delay": Faults(delay_seconds=0.8),
    "reject": Faults(reject=0.5),
    "throttle": Faults(bytes_per_second=8000, reject=0.1, reason_code=QUOTA_EXCEEDED),
    "handshake": Faults(disconnect=0.2, reject_connect=0.3, reject_subscribe=0.3),
    "blackout": Faults(drop=1),
}
_FAULTS_PER_RECOVERY = 4


@dataclass
class FaultRunResult:
    ledgers: np.ndarray
    """The engine's `LEDGER_FIELDS`, one row per device."""
    reported: np.ndarray
    """The same, as the devices counted them."""
    recovery_seconds: list
    """From the end of a series of faults, including the last, until `is_recovered`."""
    injected: dict


def count_spooled_events(counters):
    """Make every Spool of this process count its events in the row of its device."""
    append = Spool.append

    def append_and_count(spool, event):
        row = counters[int(spool._directory.name.removeprefix("spool"))]
        row[IS_WRITING] = 1
        seq = append(spool, event)
        if isinstance(event, StepEvent):
            row[STEPS] += 1
            row[LOSS] += event.losses[event.served]
        elif isinstance(event, HostingEvent):
            row[SWITCHES] += len(event.loaded or ())
            row[FEEDBACK_REQUESTS] += event.full_feedback
        row[IS_WRITING] = 0
        return seq

    Spool.append = append_and_count


async def run_devices(directory, url, first_index, device_count):
    """Report steps up to the limit in step_limit.npy, until killed."""
    counters = np.load(directory / "counters.npy", mmap_mode="r+").view(np.ndarray)
    step_limit = np.load(directory / "step_limit.npy", mmap_mode="r").view(np.ndarray)
    count_spooled_events(counters)
    rng = random.Random(first_index)

    async def load(arm):
        return arm.name

    async def score_all(losses):
        return losses

    async with AsyncExitStack() as stack:
        devices = []
        for index in range(first_index, first_index + device_count):
            options = {"broker": url, "spool": directory / f"spool{index}", "spare_slot": True}
            device = AsyncDevice("cams", f"d{index}", load=load, score_all=score_all, **options)
            devices.append((await stack.enter_async_context(device), counters[index]))
        while True:
            for device, row in devices:
                for _ in range(min(20, int(step_limit[0] - row[STEPS]))):
                    # Multiples of 1/1024 add up exactly, in any order.
                    losses = {
                        arm: rng.randrange(700 + 100 * index) / 1024
                        for index, arm in enumerate(ARMS)
                    }
                    if pick := device.pick(losses):
                        device.report(pick, {arm: losses[arm] for arm in pick.models})
                row[DECISION_ID] = device.decision.id if device.decision else -1
            await asyncio.sleep(0.03)


def kill_between_writes(process, counters):
    """Kill `process` while no event is being written, since such an event may or may not count."""
    while True:
        process.process.send_signal(signal.SIGSTOP)
        os.waitpid(process.process.pid, os.WUNTRACED)
        if not counters[:, IS_WRITING].any():
            return process.kill()
        process.process.send_signal(signal.SIGCONT)
        time.sleep(0.003)


def read_ledgers(engine, device_count):
    """Return the stored `LEDGER_FIELDS` and decision id of each device."""
    ledgers, decision_ids = np.zeros((device_count, len(LEDGER_FIELDS))), np.zeros(device_count)
    for summary in engine.read_summaries():
        index = int(summary.device.removeprefix("d"))
        ledgers[index] = [getattr(summary.ledger, field) for field in LEDGER_FIELDS]
        decision_ids[index] = json.loads(summary.decision)["id"]
    return ledgers, decision_ids


def is_recovered(engine, counters):
    """Whether the engine has stored every step, and every device holds its latest decision."""
    ledgers, decision_ids = read_ledgers(engine, len(counters))
    are_stored = ledgers[:, STEPS] >= counters[:, STEPS]
    return (are_stored & (decision_ids == counters[:, DECISION_ID])).all()


def run_faults(directory, *, device_count, step_count, fault_counts, seed=0, fault_seconds=3.0):
    """Report `step_count` steps from each device while faults occur in a seeded order.

    `fault_counts` has the number of each fault: "engine", "broker" and "device" kills, and the
    keys of NETWORK_FAULTS. A network fault lasts `fault_seconds`, or through a following kill.
    """
    rng = random.Random(seed)
    create = np.lib.format.open_memmap
    counters = create(directory / "counters.npy", "w+", float, (device_count, DECISION_ID + 1))
    step_limit = create(directory / "step_limit.npy", "w+", int, (1,))
    faults = [name for name, count in fault_counts.items() for _ in range(count)]
    rng.shuffle(faults)
    recovery_seconds = []
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(directory, "allow_anonymous true"))
        proxy = stack.enter_context(MqttProxy(broker.port, seed=seed))
        engine = stack.enter_context(Engine(directory, proxy.url, CONFIG))
        groups, group_size = [], max(device_count // 5, 2)
        for first in range(0, device_count, group_size):
            rows = counters[first : first + group_size]
            command = [sys.executable, "-m", __name__, directory, proxy.url, first, len(rows)]
            log_path = directory / f"devices{first}.log"
            process = Process(command, log_path, cwd=Path(__file__).parents[2])
            groups.append((stack.enter_context(process), rows))

        def wait_for(condition):
            def is_true():
                for process in (engine, *(process for process, _ in groups)):
                    assert process.process.poll() is None, process.read_output()
                return condition()

            wait_until(is_true, timeout=180, pause=0.1)

        wait_for(lambda: (counters[:, DECISION_ID] > 0).all())
        for number, fault in enumerate(faults, 1):
            stored_count = read_ledgers(engine, device_count)[0][:, STEPS].sum()
            step_limit[0] = step_count * number // len(faults)
            if fault in NETWORK_FAULTS:
                proxy.faults = NETWORK_FAULTS[fault]
                time.sleep(fault_seconds)
            else:
                if proxy.faults == Faults():  # kill while the engine processes these steps
                    wait_for(
                        lambda count=stored_count: (
                            read_ledgers(engine, device_count)[0][:, STEPS].sum() > count
                        )
                    )
                if fault == "device":
                    process, rows = rng.choice(groups)
                    kill_between_writes(process, rows)
                    rows[:, DECISION_ID] = -1
                else:
                    process = engine if fault == "engine" else broker
                    process.kill()
                time.sleep(rng.uniform(0, 0.3))
                proxy.faults = Faults()
                process.start()
            if number % _FAULTS_PER_RECOVERY == 0 or number == len(faults):
                if fault in NETWORK_FAULTS:
                    wait_for(lambda: (counters[:, STEPS] >= step_limit[0]).all())
                proxy.faults, started = Faults(), time.monotonic()
                wait_for(lambda: (counters[:, STEPS] >= step_limit[0]).all())
                wait_for(lambda: is_recovered(engine, counters))
                recovery_seconds.append(time.monotonic() - started)
                print(f"fault {number} ({fault}): recovered in {recovery_seconds[-1]:.1f} s")

        # The last decision can still cause a load, which is one more event.
        deadline = time.monotonic() + 15
        while True:
            ledgers = read_ledgers(engine, device_count)[0]
            reported = np.array(counters[:, : len(LEDGER_FIELDS)])
            if (ledgers == reported).all() or time.monotonic() > deadline:
                return FaultRunResult(ledgers, reported, recovery_seconds, dict(+proxy.counts))
            time.sleep(0.1)


if __name__ == "__main__":
    asyncio.run(run_devices(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])))
