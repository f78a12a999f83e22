"""The engine against a simple model of the ledger, and against arbitrary payloads."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from armful.engine.protocol.messages import Hello, HostingEvent
from tests.harness.engine import ARMS, EngineHarness

LOSS = st.integers(0, 8).map(lambda eighths: eighths / 8)


class LossyNetwork(RuleBasedStateMachine):
    """A device reports events; the network delays, reorders, repeats and drops them."""

    @initialize(policy=st.sampled_from(["rotate", "auto", "row", "rocf"]))
    def start_engine(self, policy):
        self.directory = tempfile.TemporaryDirectory()
        self.harness = EngineHarness(
            Path(self.directory.name), policy=policy, switch_cost=2, feedback_cost=0.5
        )
        self.decision = self.harness.send_hello(full_feedback=True, reports_loads=True)
        self.boot = self.seq = self.offset = 0
        self.reported, self.delivered = [], {}

    def report_event(self, **fields):
        identity = {"decision": self.decision["id"], "epoch": self.decision["epoch"]}
        self.reported.append({"boot": self.boot, "seq": self.seq, **identity, **fields})
        self.seq += 1

    @rule(losses=st.lists(LOSS | st.just(7.0), min_size=1, max_size=4))
    def serve_steps(self, losses):
        for loss in losses:
            arms = self.decision["arms"]
            self.report_event(offset=self.offset, served=arms[0], losses=dict.fromkeys(arms, loss))
            self.offset += 1

    @rule(loss=LOSS)
    def report_feedback(self, loss):
        self.report_event(offset=self.offset, full_feedback=True, losses=dict.fromkeys(ARMS, loss))

    @rule(arm=st.sampled_from(ARMS), outcome=st.sampled_from(["loaded", "failed"]))
    def report_load(self, arm, outcome):
        self.report_event(**{outcome: [arm]})

    @rule()
    def pick_without_a_label(self):
        self.offset += 2
        self.report_event(picks=self.offset)

    @rule()
    def receive_decision(self):
        if (decision := self.harness.get_decision()) != self.decision:
            self.decision, self.offset = decision, 0

    @rule()
    def reboot(self):
        self.boot, self.seq = self.boot + 1, 0

    @precondition(lambda self: self.reported)
    @rule(data=st.data())
    def deliver_events(self, data):
        events = data.draw(st.lists(st.sampled_from(self.reported), min_size=1, max_size=8))
        self.delivered |= {(event["boot"], event["seq"]): event for event in events}
        replies = self.harness.send(events)
        assert {error["code"] for error in replies["error"]} <= {"bad_loss"}
        for ack in replies["ack"]:
            assert all((ack["boot"], seq) in self.delivered for seq in range(ack["seq"] + 1))
            assert (ack["boot"], ack["seq"] + 1) not in self.delivered

    @rule(seconds=st.sampled_from([1, 4000, 10**6]))
    def advance_clock(self, seconds):
        self.harness.step(seconds)

    @rule()
    def restart_engine(self):
        self.harness.restart()

    @rule(command=st.sampled_from([("pin", "a"), ("release",), ("reset",)]))
    def apply_command(self, command):
        self.harness.apply_command(*command)

    @rule(arms=st.sampled_from([ARMS, ARMS[1:], ARMS[::-1]]), capacity=st.integers(2, 4))
    def reconfigure(self, arms, capacity):
        self.harness.configure(arms=arms, capacity=capacity)

    @invariant()
    def check_ledger(self):
        events = self.delivered.values()
        losses = [e["losses"][e["served"]] for e in events if "served" in e]
        losses = [loss for loss in losses if loss <= 1]
        loads = sum("loaded" in event for event in events)
        feedback_count = sum("full_feedback" in event for event in events)
        status = self.harness.get_status()
        assert (status["steps"], status["cost"]) == (
            len(losses),
            sum(losses) + 2 * loads + feedback_count / 2,
        )
        assert not status["fault"] or "needs a capacity" in status["fault"]

    @invariant()
    def check_one_decision_per_id(self):
        sent = {m.payload for m in self.harness.published if m.topic.endswith("decision")}
        assert len(sent) == len({json.loads(payload)["id"] for payload in sent})

    def teardown(self):
        if hasattr(self, "harness"):
            self.harness.store.close()
            self.directory.cleanup()


TestLossyNetwork = LossyNetwork.TestCase
TestLossyNetwork.settings = settings(max_examples=50, stateful_step_count=50)

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(ARMS), inner),
    max_leaves=4,
)
FIELDS = [*HostingEvent.__struct_fields__, *Hello.__struct_fields__]
MUTATED_EVENTS = st.dictionaries(
    st.sampled_from(FIELDS),
    JSON_VALUES | st.sampled_from(ARMS) | st.lists(st.sampled_from(ARMS)),
    max_size=3,
).map(lambda overrides: {"seq": 0, "decision": 1, "served": "a", "losses": {"a": 0.5}} | overrides)
PAYLOADS = st.binary() | (
    JSON_VALUES | MUTATED_EVENTS | st.lists(MUTATED_EVENTS | JSON_VALUES)
).map(lambda body: json.dumps(body).encode())


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    harness = EngineHarness(tmp_path_factory.mktemp("bytes"), policy="auto", feedback_cost=1)
    harness.send_hello("other")
    return harness


@settings(max_examples=600)
@given(leaf=st.sampled_from(["hello", "loss"]), payload=PAYLOADS, is_known=st.booleans())
def test_any_bytes_are_applied_or_answered_with_an_error(harness, leaf, payload, is_known):
    device, other_status = f"d{len(harness.acknowledged)}", harness.get_status("other")
    if is_known:
        harness.send_hello(device)
    harness.now += 1
    replies = harness.send(payload, device, leaf)
    status = harness.get_status(device)
    assert replies["error"] or status["last_seen"] == harness.now
    assert harness.acknowledged[-1].topic.endswith(f"{device}/{leaf}")
    assert harness.get_status("other") == other_status
    assert not (status and status["fault"])
