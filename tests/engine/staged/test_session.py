"""A staged session on its own, saved and restored around every message."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from armful import Plan, Rule, StagedApp, StagedPolicy
from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.staged import replay_rounds
from armful.adapters.traces.synthetic_staged import generate_staged_source
from armful.engine.ports import Entry
from armful.engine.protocol.plan_executor import PlanExecutor
from armful.engine.protocol.staged_messages import StagedDecisionMessage
from armful.engine.runtime.snapshots import restore_session, save_session
from armful.engine.sessions.app_encoding import encode_app
from armful.engine.sessions.policy_call import run_policy_calls
from armful.engine.sessions.replies import Replies
from armful.engine.staged.session import StagedSession

APP = StagedApp(
    actions={"tiny": 1, "small": 3, "cloud": 8},
    budget=10,
    cost_weight=0.02,
    bins=(0.5,),
    policy="scripted",
)
OBSERVED = []


class ScriptedPolicy(StagedPolicy):
    fails_at: int = -1

    def decide(self, now):
        if now.step == self.fails_at:
            raise RuntimeError("on purpose")
        rules = [Rule((), None, "tiny"), Rule(("tiny",), "bin0", "cloud", {"small": 1})]
        return Plan(rules, 3, stop_after_exploring=True, note=now.step)

    def observe(self, observation):
        OBSERVED.append(observation)


class SessionHarness:
    def __init__(self, app=APP):
        OBSERVED.clear()
        self.session = StagedSession(device="d1", config=encode_app(app), epoch="e")
        self.seq, self.now = 0, 0.0
        self.apply("hello", b"{}")

    def apply(self, kind, payload=b""):
        replies = Replies()
        run_policy_calls(
            self.session.apply(Entry(self.now, kind, payload), replies), self.find_policy
        )
        self.session = restore_session(save_session(self.session))
        return replies.errors

    @staticmethod
    def find_policy(name):
        return ScriptedPolicy if name == "scripted" else find_policy(name)

    @property
    def decision(self):
        return msgspec.json.decode(self.session.encoded_decision, type=StagedDecisionMessage)

    def send(self, *events):
        shared = {"decision": self.session.decision_id}
        events = [
            {"seq": self.seq + index, **shared, **event} for index, event in enumerate(events)
        ]
        self.seq += len(events)
        return self.apply("loss", json.dumps(events).encode())


def build_round(*stages, **fields):
    keys = ("action", "feedback", "loss")
    return {"stages": [dict(zip(keys, stage, strict=False)) for stage in stages], **fields}


CONFIDENT = ("tiny", 0.9, 0.25)
UNCERTAIN = ("tiny", 0.1, 1.0)


@pytest.mark.parametrize("policy", ["fal", "lookahead"])
@pytest.mark.parametrize("batch", [7, 1000])
def test_live_equals_replay_however_events_are_batched(policy, batch):
    source = generate_staged_source(2)
    trace, app, replayed = source.draw(1000, 0), replace(source.app, policy=policy, seed=5), []
    ledger = replay_rounds(trace, app, find_policy(policy), device="d1", on_lease=replayed.append)
    harness = SessionHarness(app)
    for lease in replayed:
        plan, events = harness.decision, []
        assert (list(plan.plan), plan.steps) == (list(lease.decision.rules), lease.decision.steps)
        executor = PlanExecutor(plan.plan, plan.stop_after_exploring, plan.actions, plan.seed)
        for offset in lease.offsets.tolist():
            start, *feedbacks = (f"f{code}" for code in trace.feedbacks[lease.start + offset])
            stages, ran, feedback, last = [], (), start, False
            while not last:
                action, last = executor.advance(ran, feedback, offset)
                if action is None:
                    break
                ran, feedback = (*ran, action), feedbacks[index := plan.actions.index(action)]
                stages.append((action, feedback, trace.losses[lease.start + offset, index]))
            events.append(build_round(*stages, start=start))
        for first in range(0, len(events), batch):
            assert not harness.send(*events[first : first + batch])
    live = harness.session.ledger
    assert (live.steps, live.loss, live.spent) == (ledger.steps, ledger.loss, ledger.spent)
    assert live.cost == pytest.approx(ledger.cost)


@pytest.mark.parametrize(
    ("event", "code", "reason"),
    [
        (build_round(("small", 0.9, 0)), "off_plan", "it would run 'tiny', not run 'small'"),
        (
            build_round(UNCERTAIN),
            "off_plan",
            "gave 'bin0', it would run 'cloud' or run 'small', not stop",
        ),
        (build_round(CONFIDENT, ("cloud", 1, 0)), "off_plan", "it would stop, not run 'cloud'"),
        (build_round(UNCERTAIN, UNCERTAIN), "off_plan", "only once"),
        (build_round(("small", 0, 0), ("cloud", 0, 0), decision=77), "off_plan", "spends 11"),
        (build_round(("tini", 0.9, 0)), "unknown_action", "Did you mean 'tiny'"),
        (build_round(("tiny", 0.9, 1.5)), "bad_loss", "outside loss_range"),
        (build_round(("tiny", 0.9, float("nan"))), "bad_loss", "nan"),
        (build_round(("tiny", float("inf"), 0)), "bad_feedback", "finite"),
        (build_round(("tiny", [0.9], 0)), "bad_event", "feedback"),
        (build_round(UNCERTAIN, ("cloud",)), "bad_event", "every stage, or for none"),
        (build_round(), "bad_event", "length"),
        ({"served": "tiny", "losses": {"tiny": 0}}, "bad_event", "needs `stages`"),
    ],
    ids=range(13),
)
def test_an_impossible_event_is_rejected_and_the_rest_applies(event, code, reason):
    harness = SessionHarness()
    (error,) = harness.send(event, build_round(CONFIDENT))
    assert (error.seq, error.code) == (0, code)
    assert reason in error.message
    assert harness.session.ledger.cost == pytest.approx(0.27)
    assert harness.session.step == 1


def test_a_round_may_not_continue_after_exploring_if_the_plan_says_so():
    rules = [Rule((), None, "a", {"b": 1}), Rule(("b",), None, "c")]
    stops, continues = (PlanExecutor(rules, flag, "abc", 0) for flag in (True, False))
    assert "stops once 'b' has run" in stops.find_violation(("b", "c"), ["", "", ""])
    assert not stops.find_violation(("b",), ["", ""])
    assert not continues.find_violation(("b", "c"), ["", "", ""])
    assert "not stop" in continues.find_violation(("b",), ["", ""])


def test_labels_may_be_late_out_of_order_or_never_arrive():
    harness = SessionHarness()
    harness.send(build_round(CONFIDENT, offset=2), {"picks": 4})
    assert harness.decision.id == 2
    late = build_round(UNCERTAIN, ("small", "ok", 0.5), offset=0, decision=1)
    assert not harness.send(late, build_round(("tiny", 0.9), offset=1, decision=1), {"picks": 4})
    assert [
        (observation.offsets.tolist(), observation.final, observation.decision.note)
        for observation in OBSERVED
    ] == [
        ([2], False, 0),
        ([0], False, 0),
    ]
    assert [msgspec.structs.astuple(tally) for tally in OBSERVED[1].tallies()] == [
        ((), "", "tiny", "bin0", 1, 1.0),
        (("tiny",), "bin0", "small", "ok", 1, 0.5),
    ]
    ledger = harness.session.ledger
    assert (ledger.steps, ledger.loss, ledger.spent) == (2, 0.75, 6)

    harness.now += APP.label_timeout + 1
    harness.send({"picks": 4})
    assert [
        (observation.start, observation.tallies()) for observation in OBSERVED if observation.final
    ] == [(0, []), (4, [])]


@pytest.mark.parametrize("policy", ["fal", "lookahead"])
def test_a_policy_keeps_planning_without_any_label(policy):
    harness = SessionHarness(replace(APP, policy=policy, label_timeout=3))
    for harness.now in range(30):
        harness.send({"picks": harness.decision.steps + 1})
    assert (harness.decision.id, harness.session.fault) == (31, "")


def test_rounds_past_the_lease_count_and_teach():
    harness = SessionHarness()
    assert not harness.send(*[build_round(CONFIDENT, decision=1)] * 10)
    harness.send(*[build_round(CONFIDENT)] * 3)
    assert harness.session.ledger.steps == harness.session.step == 13
    assert sum(len(observation.offsets) for observation in OBSERVED) == 13


@pytest.mark.parametrize("policy", ["fal", "lookahead"])
def test_a_reload_replans_and_late_rounds_of_a_removed_action_count(policy):
    app = replace(APP, policy=policy)
    harness = SessionHarness(app)
    harness.send(build_round(("cloud", 0.9, 0)), build_round(("small", 0.9, 0)))
    harness.apply("configure", encode_app(replace(app, actions={"small": 3, "new": 1}, budget=4)))
    assert (harness.decision.actions, harness.session.fault) == (["new", "small"], "")
    assert not harness.send(build_round(("cloud", 0.9, 1), decision=1))
    assert harness.session.ledger.spent == 19
    assert harness.send(build_round(("cloud", 0.9, 1)))[0].code == "off_plan"


def test_unbinned_confidences_are_rejected_until_the_config_gives_bins():
    harness = SessionHarness(replace(APP, bins=None))
    errors = harness.send(*(build_round(("tiny", n / 1000, 0), decision=1) for n in range(258)))
    assert [(error.seq, error.code) for error in errors[:1]] == [(256, "too_many_feedbacks")]
    harness.apply("configure", encode_app(APP))
    assert not harness.send(build_round(CONFIDENT))


def test_a_failing_policy_leaves_the_device_on_its_plan_without_exploring():
    harness = SessionHarness(replace(APP, params={"fails_at": 3}))
    harness.send(*[build_round(CONFIDENT)] * 3)
    assert "on purpose" in harness.session.fault
    assert harness.decision.plan == [Rule((), None, "tiny"), Rule(("tiny",), "bin0", "cloud")]


def test_a_late_round_teaches_after_a_cost_change_and_not_after_new_bins():
    harness = SessionHarness()
    harness.apply("configure", encode_app(replace(APP, cost_weight=0.5)))
    assert not harness.send(build_round(CONFIDENT, decision=1, offset=0), {"picks": 4})
    harness.apply("configure", encode_app(replace(APP, bins=(0.2,))))
    assert not harness.send(build_round(CONFIDENT, decision=1, offset=1), {"picks": 4})
    assert [offset for each in OBSERVED for offset in each.offsets] == [0]
    assert harness.session.ledger.steps == 2
