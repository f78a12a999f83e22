"""Saved state across renamed classes and new state versions."""

import sys
from dataclasses import dataclass

import msgspec
import pytest

from armful import ArmfulError, Decision, Policy, stored_as
from armful.engine.state import dump, load
from tests.harness.engine import EngineHarness


@dataclass
class ObsoleteCounter:
    total: int


class FirstVersion(Policy):
    def start(self):
        self.counter = ObsoleteCounter(0)

    def observe(self, observation):
        self.counter.total += len(observation.losses)

    def decide(self, now):
        return Decision([0], 2, note=10)


class SecondVersion(Policy):
    state_version = 2

    @classmethod
    def migrate_state(cls, version, attributes):
        attributes["label_count"] = attributes.pop("counter").total
        return attributes

    @classmethod
    def migrate_note(cls, version, note):
        return {"weight": note}

    def observe(self, observation):
        self.label_count += observation.decision.note["weight"]

    def decide(self, now):
        return Decision([0], self.label_count, note={"weight": 0})


class VersionWithoutMigration(FirstVersion):
    state_version = 2


@stored_as("earlier.module:Average")
class RunningMean(msgspec.Struct):
    sample_count: int = msgspec.field(name="n")


def test_a_renamed_class_and_field_keep_their_stored_names():
    earlier = msgspec.msgpack.encode(["struct", "earlier.module", "Average", ["dict", ["n"], [3]]])
    assert load(earlier) == RunningMean(3)
    assert dump(RunningMean(3)) == earlier


@pytest.fixture
def harness(tmp_path):
    harness = EngineHarness(tmp_path, policies={"mine": FirstVersion}, policy="mine")
    harness.send_hello()
    harness.serve_steps(4, {"a": 0.5})
    return harness


def test_state_and_notes_migrate_once(harness, monkeypatch):
    monkeypatch.delattr(sys.modules[__name__], "ObsoleteCounter")
    harness.policies["mine"] = SecondVersion
    for _ in range(2):
        harness.serve_steps(1, {"a": 0.5})
        assert (harness.get_decision()["steps"], harness.get_status()["fault"]) == (14, "")


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ([VersionWithoutMigration], "defines no migrate_state for version 1"),
        ([SecondVersion, FirstVersion], "it has state_version 2, and the policy 1"),
    ],
)
def test_a_version_mismatch_is_reported(harness, policies, message):
    for harness.policies["mine"] in policies:
        harness.serve_steps(1, {"a": 0.5})
    assert message in harness.get_status()["fault"]


def test_a_stored_name_needs_a_module():
    with pytest.raises(ValueError, match="module:Class"):
        stored_as("Average")
    with pytest.raises(ArmfulError, match="cannot be restored"):
        load(msgspec.msgpack.encode(["object", "earlier.module", "Unknown", ["dict", [], []]]))
