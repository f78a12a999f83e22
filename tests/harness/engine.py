"""The real engine and SQLite store, stepped by the test, with an in-memory bus and a fake clock."""

import json

import numpy as np

from armful import Decision, Policy
from armful.adapters.common.history import build_history_header, iter_history_lines
from armful.adapters.operations.device_records import build_device_record
from armful.adapters.policies.lookup import find_policy
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.core.validation import convert_to_struct
from armful.engine.hosting.app import HostingApp
from armful.engine.ports import Message, OperatorCommand
from armful.engine.runtime.engine import Engine
from armful.engine.runtime.limits import Limits

ARMS = ["a", "b", "c", "d"]
OBSERVED = []
"""The observations and arm changes of `RotatingPolicy`, whose instances last for one call."""
FLEET_STATISTICS = []
"""The value of `now.fleet` in each decision of `CountingPolicy`."""


class RotatingPolicy(Policy):
    """Advances by one arm in each lease, and requests full feedback at offset 1 if it can."""

    steps: int = 3
    label_limit: int | None = None
    allows_holdout = False

    def start(self):
        self.lease_count = 0

    def adapt(self, change):
        OBSERVED.append(change)

    def decide(self, now):
        arm_count, first_arm = len(self.problem.arms), self.lease_count
        self.lease_count += 1
        return Decision(
            [(first_arm + slot) % arm_count for slot in range(self.problem.capacity)],
            self.steps,
            full_feedback_at=[1] if self.problem.feedback_cost is not None else [],
            note={"lease": self.lease_count},
            label_limit=self.label_limit,
        )

    def observe(self, observation):
        OBSERVED.append(observation)


class CountingPolicy(Policy):
    """Shares each arm's label count. Its lease length depends on the fleet's total."""

    def start(self):
        self.label_counts = np.zeros((len(self.problem.arms), 1))

    def adapt(self, change):
        self.label_counts = change.carry(self.label_counts, 0.0)

    def observe(self, observation):
        counts = np.isfinite(observation.losses).sum(axis=0)
        self.label_counts[list(observation.decision.arms), 0] += counts

    def decide(self, now):
        FLEET_STATISTICS.append(now.fleet)
        total = int(now.fleet.totals["labels"].sum()) if now.fleet else 0
        return Decision([0], 2 + total % 5)

    def get_fleet_statistics(self):
        return {"labels": self.label_counts}


def run_coroutine(coroutine):
    """Return the result of a coroutine that never waits for I/O, without an event loop."""
    try:
        while True:
            coroutine.send(None)
    except StopIteration as stop:
        return stop.value


class EngineHarness:
    """Serves the app "cams", whose config keys are `settings`. It is also the engine's bus."""

    def __init__(self, state_directory, limits=None, policies=None, **settings):
        OBSERVED.clear()
        FLEET_STATISTICS.clear()
        self.state_directory, self.limits, self.now = state_directory, limits or Limits(), 1e9
        self.published, self.acknowledged, self.store = [], [], None
        self.policies = {"rotate": RotatingPolicy, "count": CountingPolicy, **(policies or {})}
        self.settings = {"arms": ARMS, "policy": "rotate", **settings}
        self.restart()

    async def publish(self, messages):
        self.published += messages

    async def acknowledge(self, messages):
        self.acknowledged += messages

    def find_policy(self, name):
        return self.policies.get(name) or find_policy(name)

    def restart(self, **engine_options):
        """Replace the engine as after `kill -9`, and return what it publishes."""
        if self.store:
            self.store.close()
        self.store = SqliteStore(self.state_directory, serve=True)
        self.engine = Engine(self, self.store, lambda: self.now, self.find_policy, **engine_options)
        run_coroutine(self.engine.load_state())
        self.engine.connected()
        return self.configure()

    def configure(self, **settings):
        self.settings |= settings
        app = convert_to_struct(self.settings, HostingApp, "key")
        self.engine.configure({"cams": app}, self.limits)
        return self.step()

    def step(self, seconds=0.0):
        """Advance the clock and run until idle. Return the published bodies by topic leaf."""
        self.now += seconds
        start = len(self.published)
        run_coroutine(self.engine.step())
        while self.engine.has_work():
            run_coroutine(self.engine.step())
        bodies = {"decision": [], "ack": [], "error": []}
        for message in self.published[start:]:
            bodies[message.topic.rpartition("/")[2]].append(json.loads(message.payload or "null"))
        return bodies

    def enqueue(self, leaf, body, device="d1", app="cams"):
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.engine.receive(Message(f"armful/{app}/{device}/{leaf}", payload))

    def send(self, body, device="d1", leaf="loss", app="cams"):
        self.enqueue(leaf, body, device, app)
        return self.step()

    def send_hello(self, device="d1", **fields):
        """Return the decision that answers the hello."""
        return self.send(fields, device, "hello")["decision"][-1]

    def apply_command(self, command_type, *arms):
        run_coroutine(self.store.submit_command(OperatorCommand("cams", "d1", command_type, arms)))
        return self.step(seconds=1)

    def submit_labels(self, labels):
        """Store cloud `labels`, let the engine apply them, and return their outcomes."""
        outcomes = run_coroutine(self.store.submit_labels("cams", labels, self.now, self.now + 1e6))
        self.step(seconds=1)
        return outcomes

    def get_summary(self, device="d1"):
        return run_coroutine(self.store.get_summary(("cams", device)))

    def get_status(self, device="d1"):
        summary = self.get_summary(device)
        return summary and build_device_record(summary)

    def get_decision(self, device="d1"):
        return json.loads(self.get_summary(device).decision)

    def export_history(self, path, device="d1"):
        async def list_lines():
            return [line async for line in iter_history_lines(self.store, ("cams", device))]

        path.write_bytes(b"".join([build_history_header(), *run_coroutine(list_lines())]))
        return path

    def serve_steps(self, step_count, losses, device="d1"):
        """Follow whole leases for at least `step_count` steps, serving the lowest-loss arm."""
        seq = self.get_status(device)["steps"]
        end_seq = seq + step_count
        while seq < end_seq:
            decision = self.get_decision(device)
            hosted = {arm: losses[arm] for arm in decision["arms"]}
            event = {"decision": decision["id"], "served": min(hosted, key=hosted.get)}
            events = [{"seq": seq + i, "losses": hosted, **event} for i in range(decision["steps"])]
            assert not self.send(events, device)["error"]
            seq += len(events)
