"""Many simulated devices on one MQTT connection. Each resends until acknowledged.

They report no loads, so the engine charges them for each decision's new arms, and
each computes the ledger that this implies.
"""

import json
import queue
import random
import time
from collections import deque
from dataclasses import dataclass, field

from tests.harness.live import RawMqttDevice

RESEND_SECONDS = 2.0


@dataclass
class SimulatedDevice:
    name: str
    decision: dict | None = None
    offset: int = 0
    hosted: list = field(default_factory=list)
    unacknowledged: deque = field(default_factory=deque)
    sent_at: float = -RESEND_SECONDS
    ledger: dict = field(default_factory=lambda: {"steps": 0, "loss": 0.0, "switches": 0})
    decision_hashes: dict = field(default_factory=dict)
    """A hash of each decision, by epoch and id."""

    def serve_step(self, rng):
        decision = self.decision
        # Multiples of 1/1024 add up exactly, in any order.
        losses = {arm: rng.randrange(1025) / 1024 for arm in decision["arms"]}
        event = {
            "seq": self.ledger["steps"],
            "epoch": decision["epoch"],
            "decision": decision["id"],
            "offset": self.offset,
            "served": decision["active"],
            "losses": losses,
        }
        self.offset += 1
        self.ledger["steps"] += 1
        self.ledger["loss"] += losses[decision["active"]]
        self.ledger["switches"] += len(set(decision["arms"]) - set(self.hosted))
        self.hosted = decision["arms"]
        return event


class SimulatedFleet:
    def __init__(self, port, names, app="cams", seed=0, window=500):
        """At most `window` devices await an answer at once, which a broker's queue can hold."""
        self.devices = {name: SimulatedDevice(name) for name in names}
        self.conflicts = []
        """Devices that got two different decisions under one id."""
        self.decided = []
        """The monotonic arrival time and the device of each new decision."""
        self._rng, self._window = random.Random(seed), window
        self._client = RawMqttDevice(
            port, "+", app, lambda client: client.max_inflight_messages_set(0)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.__exit__()

    def run(self, steps, batch=10, timeout=600, on_poll=lambda: None, interval=0.0):
        """Run until each device has `steps` acknowledged steps in total, `batch` per message.

        On average, messages are at least `interval` seconds apart.
        """
        next_send_time = time.monotonic()
        deadline = next_send_time + timeout
        idle, waiting = deque(self.devices.values()), {}
        while idle or waiting:
            now = time.monotonic()
            assert now < deadline, f"{len(idle) + len(waiting)} devices did not finish"
            on_poll()
            while idle and len(waiting) < self._window and now >= next_send_time:
                device = idle.popleft()
                next_send_time += interval
                if device.decision:
                    count = min(batch, steps - device.ledger["steps"])
                    device.unacknowledged += [device.serve_step(self._rng) for _ in range(count)]
                device.sent_at, waiting[device.name] = -RESEND_SECONDS, device
            for device in waiting.values():
                if now - device.sent_at >= RESEND_SECONDS:
                    device.sent_at = now
                    if device.decision is None:
                        self._client.send("hello", {}, device.name)
                    elif events := list(device.unacknowledged):
                        self._client.send("loss", events if batch > 1 else events[0], device.name)
            time.sleep(0.002)
            self._process_replies()
            for device in [d for d in waiting.values() if d.decision and not d.unacknowledged]:
                del waiting[device.name]
                if device.ledger["steps"] < steps:
                    idle.append(device)

    def list_mismatches(self, records):
        """Return the devices whose own ledger differs from their entry in `records`."""
        return [
            name
            for name, device in self.devices.items()
            if device.ledger != {key: records.get(name, {}).get(key) for key in device.ledger}
        ]

    def _process_replies(self):
        for device, decision in self._drain_messages("decision"):
            key, digest = (decision["epoch"], decision["id"]), hash(json.dumps(decision))
            if device.decision_hashes.setdefault(key, digest) != digest:
                self.conflicts.append(device.name)
            if device.decision is None or decision["id"] > device.decision["id"]:
                device.decision, device.offset = decision, 0
                self.decided.append((time.monotonic(), device.name))
        for device, ack in self._drain_messages("ack"):
            while device.unacknowledged and device.unacknowledged[0]["seq"] <= ack["seq"]:
                device.unacknowledged.popleft()

    def _drain_messages(self, leaf):
        try:
            while True:
                name, body = self._client.received[leaf].get_nowait()
                if body and name in self.devices:
                    yield self.devices[name], body
        except queue.Empty:
            return
