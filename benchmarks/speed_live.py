"""`armful serve` beside an aiomqtt loop: events per CPU-second, and decision latency."""

import json
import random
import sqlite3
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import msgspec
import numpy as np
import psutil

from armful.adapters.client.runtime import BATCH_EVENT_COUNT
from benchmarks.ratios import Ratio
from tests.harness.live import Engine, Mosquitto, Process, RawMqttDevice, make_loss_event

ARMS = ["tiny", "day", "night", "rain"]
MEAN_LOSSES = dict(zip(ARMS, (0.5, 0.43, 0.47, 0.56), strict=True))
CONFIG = f"[apps.cams]\narms = {ARMS}\n"
BROKER_SETTINGS = (
    "allow_anonymous true\nset_tcp_nodelay true\n"
    "max_queued_messages 1000000\nmax_inflight_messages 1000"
)
DEVICE_COUNT = 100
EVENTS_PER_SECOND = 1000
"""The whole fleet's rate in the continuous case. The peer can sustain it."""
WARM_UP_DECISION_COUNT = 200
"""The engine loads its compiled kernels during these."""
PEER_DECISION = {"id": 1, "epoch": "0", "arms": ARMS[:2], "active": ARMS[0], "steps": 2**31}


@dataclass
class DeviceState:
    decision: dict
    offset: int = 0
    next_seq: int = 0
    acknowledged_seq: int = -1


class LoadGenerator:
    """Devices that follow the consumer's decisions, on one MQTT connection."""

    def __init__(self, client, consumer, device_count=DEVICE_COUNT, prefix="d"):
        self.client, self.process = client, psutil.Process(consumer.process.pid)
        self.rng, self.devices = random.Random(0), {}
        for name in (f"{prefix}{index}" for index in range(device_count)):
            decision = PEER_DECISION
            if isinstance(consumer, Engine):
                client.send("hello", {"protocol": 2}, name)
                decision = client.receive("decision", lambda each, name=name: each[0] == name)[1]
            self.devices[name] = DeviceState(decision)

    def send_events(self, name, event_count):
        device, events = self.devices[name], []
        decision = device.decision
        for _ in range(event_count):
            losses = {
                arm: round(MEAN_LOSSES[arm] + self.rng.uniform(-0.4, 0.4), 6)
                for arm in decision["arms"]
            }
            fields = {"boot": "0", "epoch": decision["epoch"], "offset": device.offset}
            context = ("day", "night")[device.next_seq // 500 % 2]
            events.append(
                make_loss_event(device.next_seq, decision, losses=losses, context=context, **fields)
            )
            device.offset += 1
            device.next_seq += 1
        payload = msgspec.json.encode(events if event_count > 1 else events[0])
        return self.client.send("loss", payload, name)

    def read_replies(self):
        replies = self.client.received
        assert replies["error"].empty(), replies["error"].get()
        while not replies["decision"].empty():
            name, decision = replies["decision"].get()
            if decision["id"] > (device := self.devices[name]).decision["id"]:
                device.decision, device.offset = decision, 0
        while not replies["ack"].empty():
            name, ack = replies["ack"].get()
            self.devices[name].acknowledged_seq = ack["seq"]

    def wait_for_acks(self):
        while any(each.acknowledged_seq + 1 < each.next_seq for each in self.devices.values()):
            time.sleep(0.005)
            self.read_replies()

    def send_continuously(self, step_count):
        """Send single events at EVENTS_PER_SECOND, without waiting for replies."""
        started = time.monotonic()
        for index, name in enumerate(list(self.devices) * step_count):
            time.sleep(max(started + index / EVENTS_PER_SECOND - time.monotonic(), 0))
            self.read_replies()
            self.send_events(name, 1)
        self.wait_for_acks()

    def send_queued(self, step_count, batch_size):
        """Repeatedly queue the rest of each lease while the consumer is stopped, and resume it."""
        remaining = dict.fromkeys(self.devices, step_count)
        while any(remaining.values()):
            self.process.send_signal(SIGSTOP)
            for name, device in self.devices.items():
                count = min(remaining[name], max(device.decision["steps"] - device.offset, 1))
                remaining[name] -= count
                for start in range(0, count, batch_size):
                    sent = self.send_events(name, min(batch_size, count - start))
            sent.wait_for_publish()
            self.process.send_signal(SIGCONT)
            self.wait_for_acks()

    def get_cpu_seconds(self):
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    def wait_until_idle(self):
        """Wait for the consumer's background compilation to end."""
        previous = -1.0
        while (current := self.get_cpu_seconds()) - previous > 0.05:
            previous = current
            time.sleep(2)

    def measure_rate(self, send, step_count, *arguments):
        """Return events per CPU-second of the consumer and its child processes."""

        started = self.get_cpu_seconds()
        send(self, step_count, *arguments)
        return len(self.devices) * step_count / (self.get_cpu_seconds() - started)


def measure_throughput(directory, round_count=3):
    """Yield the throughput ratios. The two alternate, and each keeps its best round."""
    script = Path(__file__).with_name("plain_loop.py")
    with (
        Mosquitto(directory, BROKER_SETTINGS) as broker,
        Mosquitto(directory, BROKER_SETTINGS) as peer_broker,
        Process([sys.executable, script, peer_broker.port, *ARMS], directory / "peer.log") as peer,
        Engine(directory, broker.url, CONFIG) as engine,
        RawMqttDevice(broker.port, "+") as engine_client,
        RawMqttDevice(peer_broker.port, "+") as peer_client,
    ):
        peer.wait_for_output("serving")
        ours, theirs = LoadGenerator(engine_client, engine), LoadGenerator(peer_client, peer)
        ours.send_queued(2000, BATCH_EVENT_COUNT)  # a new device's first leases are short
        ours.wait_until_idle()
        continuous, queued = LoadGenerator.send_continuously, LoadGenerator.send_queued
        rates = [
            (
                ours.measure_rate(continuous, 100),
                theirs.measure_rate(continuous, 50),
                ours.measure_rate(queued, 300, 1),
                theirs.measure_rate(queued, 100, 1),
                LoadGenerator(engine_client, engine, 20, f"r{index}-").measure_rate(
                    queued, 50_000, BATCH_EVENT_COUNT
                ),
            )
            for index in range(round_count)
        ]
    continuous_rate, peer_continuous_rate, queued_rate, peer_rate, batch_rate = np.max(rates, 0)
    for case, rate, baseline, target in (
        ("single events, arriving continuously", continuous_rate, peer_continuous_rate, 4),
        ("single events, from a queue", queued_rate, peer_rate, 4),
        ("the client's batching", batch_rate, peer_rate, 40),
    ):
        yield Ratio(f"serve, {case}", "events/CPU-s", rate, "aiomqtt", baseline, target)


def measure_latency(directory, sample_count=1000):
    """Yield the ratio of decision latency to a bare round trip and commit, sampled alternately."""
    database = sqlite3.connect(directory / "baseline.db")
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (x)")
    engine_seconds, baseline_seconds, seq = [], [], 0
    with (
        Mosquitto(directory) as broker,
        Engine(directory, broker.url, CONFIG),
        RawMqttDevice(broker.port, "timed") as device,
        RawMqttDevice(broker.port, "+", "baseline") as requester,
        RawMqttDevice(broker.port, "d1", "echo") as responder,
    ):
        publish = responder.client.publish
        responder.client.on_message = lambda *_: publish("armful/baseline/d1/ack", "{}", 1)
        decision = device.send_hello()
        for _ in range(WARM_UP_DECISION_COUNT + sample_count):
            events = [make_loss_event(seq + index, decision) for index in range(decision["steps"])]
            seq += len(events)
            if len(events) > 1:
                for start in range(0, len(events) - 1, 5000):
                    device.send("loss", events[:-1][start : start + 5000])
                device.receive("ack", lambda ack, stored=seq - 2: ack["seq"] == stored)
            started = time.perf_counter()
            device.send("loss", events[-1])
            decision = device.receive("decision")
            engine_seconds.append(time.perf_counter() - started)

            started = time.perf_counter()
            requester.client.publish("armful/echo/d1/ack", json.dumps(events[-1]), 1)
            requester.receive("ack")
            with database:
                database.execute("INSERT INTO t VALUES (?)", [seq])
            baseline_seconds.append(time.perf_counter() - started)
    samples = engine_seconds[-sample_count:], baseline_seconds[-sample_count:]
    rate, baseline = 1 / np.percentile(samples, 99, axis=1)
    yield Ratio("last event to decision", "1/p99 s", rate, "round trip + commit", baseline, 1 / 3)
