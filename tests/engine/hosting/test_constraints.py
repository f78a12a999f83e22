"""No policy, pin, holdout or daily cap produces a decision that the device cannot host."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from armful import SHADOW, Decision, Policy, ServeRule
from tests.harness.engine import EngineHarness

SIZED_ARMS = [
    {"name": "tiny", "size_mb": 1},
    {"name": "small", "size_mb": 4},
    {"name": "large", "size_mb": 9},
    {"name": "gpu", "size_mb": 2, "requires": ["gpu"]},
]
PROTOCOL_2 = {"protocol": 2, "instance": "first"}


class RandomPolicy(Policy):
    """Proposes any set of arms, feasible or not, with some in shadow."""

    def decide(self, now):
        arms = self.rng.permutation(len(self.problem.arms))[: self.rng.integers(1, 4)]
        scores = [0.0, *self.rng.choice([0.0, SHADOW], len(arms) - 1)]
        return Decision(arms, 700, ServeRule(scores=scores))


class ShadowPolicy(Policy):
    """Hosts arm 1 in shadow once, and then fails."""

    def decide(self, now):
        if now.step:
            raise RuntimeError("on purpose")
        return Decision([0, 1], 2, ServeRule(scores=[5.0, SHADOW], carry=True))


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=4, max_size=4),
    config=st.fixed_dictionaries(
        {"policy": st.sampled_from(["random", "auto", "thompson"]), "capacity": st.integers(1, 3)},
        optional={
            "default_arm": st.sampled_from("abcd"),
            "fallback_arm": st.sampled_from("abcd"),
            "max_switches_per_day": st.integers(0, 3),
        },
    ),
    actions=st.lists(
        st.none() | st.integers(9, 20) | st.lists(st.sampled_from("abcd"), max_size=3), max_size=12
    ),
)
def test_every_decision_fits_the_device(sizes, config, actions):
    sizes_mb = dict(zip("abcd", sizes, strict=True))
    arms = [
        {"name": name, "size_mb": size, "requires": ["gpu"] * (name == "d")}
        for name, size in sizes_mb.items()
    ]
    with tempfile.TemporaryDirectory() as directory:
        harness = EngineHarness(
            Path(directory), None, {"random": RandomPolicy}, arms=arms, **config
        )
        for seq, action in enumerate([9, *actions]):
            if isinstance(action, int):
                memory_mb = action
                harness.send_hello(memory_mb=memory_mb, **PROTOCOL_2)
            elif action is None:
                harness.send({"seq": seq, "decision": harness.get_decision()["id"], "picks": 10**5})
            else:
                harness.apply_command("pin", *action)
            decision = harness.get_decision()
            fallback = {decision["fallback"]} if "fallback" in decision else set()
            loaded = set(decision["arms"]) | fallback
            assert sum(sizes_mb[arm] for arm in loaded) <= memory_mb and "d" not in loaded
            assert len(loaded - fallback) <= config["capacity"]
            assert decision["active"] not in decision["serve"].get("shadow", [])
        harness.store.close()


def test_a_policy_that_knows_only_capacity_gets_a_count_that_always_fits(tmp_path):
    harness = EngineHarness(tmp_path, arms=SIZED_ARMS, capacity=3)
    assert harness.send_hello("d1", memory_mb=12)["arms"] == ["tiny"]
    assert harness.send_hello("d2", memory_mb=13)["arms"] == ["tiny", "small"]
    assert harness.send_hello("d3", memory_mb=3, tags=["gpu"])["arms"] == ["tiny", "gpu"]


def test_a_device_on_which_nothing_fits_is_told_why_and_recovers(tmp_path):
    harness = EngineHarness(tmp_path, arms=SIZED_ARMS)
    replies = harness.send({"memory_mb": 0.5}, leaf="hello")
    [error] = replies["error"]
    assert error["code"] == "no_feasible_arm" and "'tiny', has size_mb = 1" in error["message"]
    assert not replies["decision"] and harness.get_status()["fault"] == error["message"]
    assert [fault.code for fault in harness.get_status()["faults"]] == ["no_feasible_arm"]
    [decision] = harness.configure(arms=[{"name": "micro", "size_mb": 0.1}])["decision"]
    assert decision["arms"] == ["micro"] and not harness.get_status()["fault"]


def test_the_fallback_arm_uses_memory_and_costs_no_switch(tmp_path):
    harness = EngineHarness(tmp_path, arms=SIZED_ARMS, fallback_arm="tiny")
    decision = harness.send_hello(memory_mb=9, **PROTOCOL_2)
    assert (decision["fallback"], decision["arms"]) == ("tiny", ["tiny", "small"])
    harness.send({"seq": 0, "decision": 1, "picks": 1})
    assert harness.get_status()["switches"] == 1


def test_a_pin_before_the_first_hello_applies_once_the_tags_are_known(tmp_path):
    harness = EngineHarness(tmp_path, arms=SIZED_ARMS)
    harness.apply_command("pin", "gpu")
    assert harness.send_hello(tags=["gpu"])["arms"] == ["gpu"]


def test_a_shadow_arm_stays_in_shadow_when_the_policy_fails(tmp_path):
    harness = EngineHarness(tmp_path, policies={"shadow": ShadowPolicy}, policy="shadow")
    assert harness.send_hello(**PROTOCOL_2)["serve"]["carry"]
    [decision] = harness.send({"seq": 0, "decision": 1, "picks": 3})["decision"]
    assert (decision["active"], decision["serve"]["shadow"]) == ("a", ["b"])
    assert not harness.send_hello("protocol 1")["serve"]["carry"]


def test_an_arm_that_fails_to_load_is_retried_with_back_off(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 100_000})
    harness.send_hello()
    for seq, delay in enumerate([15, 30, 60]):
        harness.send({"seq": seq, "decision": harness.get_decision()["id"], "failed": ["d"]})
        harness.restart()
        assert not harness.step(seconds=delay - 1)["decision"]
        assert harness.get_status()["unloadable"] == ["d"]
        assert harness.step(seconds=2)["decision"] and not harness.get_status()["unloadable"]
