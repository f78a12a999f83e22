"""A stand-in for the engine that sends exactly the decisions that a client test gives it."""

import json
import socket
import threading
from collections import defaultdict

from paho.mqtt import client as paho


def build_decision(decision_id, arms, *, scores=None, shadow=(), rate=None, carry=False, **fields):
    """Return a hosting decision as JSON values. By default its first arm serves."""
    rule = {
        "rate": rate,
        "decay": 1.0,
        "scores": scores or {arm: 1000.0 * index for index, arm in enumerate(arms)},
        "carry": carry,
        "seed": 1,
        "shadow": list(shadow),
    }
    return {
        "id": decision_id,
        "epoch": "e1",
        "steps": 100_000,
        "loss_range": [0, 1],
        "arms": list(arms),
        "active": arms[0],
        "full_feedback_at": [],
        "capacity": len(arms),
        "serve": rule,
        **fields,
    }


class ScriptedEngine:
    """Serves the device `cams/d`: it answers hellos, and stores and acknowledges events."""

    def __init__(self, port):
        self.decision, self.hellos, self.message_sizes = None, [], []
        self._events_by_boot = defaultdict(dict)
        self._acknowledged_seqs = defaultdict(lambda: -1)
        self._lock, subscribed = threading.Lock(), threading.Event()
        self._client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self._client.on_message = self._handle_message
        self._client.on_subscribe = lambda *_: subscribed.set()
        self._client.connect("127.0.0.1", port)
        self._client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._client.subscribe([("armful/cams/d/hello", 0), ("armful/cams/d/loss", 0)])
        self._client.loop_start()
        assert subscribed.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def decide(self, *arms, publish=True, **options):
        """Make the next decision current, with the `options` of `build_decision`."""
        self.decision = build_decision(
            self.decision["id"] + 1 if self.decision else 1, arms, **options
        )
        if publish:
            self.publish("decision", self.decision)
        return self.decision

    def publish(self, leaf, body):
        payload = body if isinstance(body, bytes) else json.dumps(body)
        self._client.publish(f"armful/cams/d/{leaf}", payload)

    def get_events(self, field):
        """Return the stored events that have `field`, each once."""
        with self._lock:
            boots = self._events_by_boot.values()
            return [each[seq] for each in boots for seq in sorted(each) if field in each[seq]]

    def get_values(self, field):
        return [event[field] for event in self.get_events(field)]

    def _handle_message(self, _client, _data, message):
        body = json.loads(message.payload)
        if message.topic.endswith("hello"):
            self.hellos.append(body)
            boot = body["boot"]
            if self.decision:
                self.publish("decision", self.decision)
        else:
            self.message_sizes.append(len(message.payload))
            boot = body[0]["boot"]
            with self._lock:
                events = self._events_by_boot[boot]
                events.update((event["seq"], event) for event in body)
            seq = max(self._acknowledged_seqs[boot], body[0]["first_seq"] - 1)
            while seq + 1 in events:
                seq += 1
            self._acknowledged_seqs[boot] = seq
        self.publish("ack", {"seq": self._acknowledged_seqs[boot], "boot": boot})
