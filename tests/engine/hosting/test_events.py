"""Real event streams: each event counts once, and none stalls a learner."""

import numpy as np
import pytest

from armful.engine.sessions.sequence import MAX_GAPS
from tests.harness.engine import OBSERVED, EngineHarness
from tests.harness.live import make_loss_event

MAX_OPEN_LEASES = 256


@pytest.fixture
def harness(tmp_path):
    return EngineHarness(tmp_path, switch_cost=2.0, feedback_cost=0.5)


def get_status_fields(harness, *fields):
    return tuple(harness.get_status()[field] for field in fields)


def test_the_ledger_matches_a_worked_example(harness):
    first = harness.send_hello(full_feedback=True)
    assert (first["arms"], first["full_feedback_at"]) == (["a", "b"], [1])
    assert get_status_fields(harness, "steps", "cost") == (0, 0)
    all_losses = {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}
    feedback = {"seq": 3, "decision": 1, "offset": 1, "full_feedback": True, "losses": all_losses}
    replies = harness.send(
        [
            make_loss_event(0, first, 0.5),
            make_loss_event(1, first, 0.25),
            make_loss_event(2, first, 1),
            feedback,
        ]
    )
    assert replies["ack"] == [{"seq": 3}]
    [second] = replies["decision"]
    assert second["arms"] == ["b", "c"]
    harness.send(make_loss_event(4, second, 0.125))
    assert get_status_fields(harness, "steps", "loss", "switches", "feedback_requests") == (
        4,
        1.875,
        3,
        1,
    )
    assert harness.get_status()["cost"] == 1.875 + 3 * 2.0 + 0.5
    [observation] = OBSERVED
    assert observation.final and observation.decision.note == {"lease": 1}
    assert observation.losses[:, 0].tolist() == [0.5, 0.25, 1.0]
    assert observation.feedback.tolist() == [[0.1, 0.2, 0.3, 0.4]]


def test_arms_in_the_hello_are_free_and_each_arm_has_its_price(tmp_path):
    harness = EngineHarness(tmp_path, arms=["a", {"name": "b", "switch_cost": 7}, "c"])
    harness.send(make_loss_event(0, harness.send_hello(arms=["a"]), 0))
    assert get_status_fields(harness, "switches", "cost") == (1, 7)


def test_a_device_that_reports_loads_is_charged_only_for_those(harness):
    decision = harness.send_hello(reports_loads=True)
    harness.send([make_loss_event(0, decision, 0), {"seq": 1, "decision": 1, "loaded": ["b"]}])
    assert get_status_fields(harness, "steps", "switches") == (1, 1)


def test_a_declared_range_scales_losses(tmp_path):
    harness = EngineHarness(tmp_path, loss_range=[-10, 30])
    harness.send(make_loss_event(0, harness.send_hello(), 0))
    assert harness.get_status()["loss"] == 0.25


def test_a_repeated_hello_gets_the_same_decision(harness):
    assert harness.send_hello() == harness.send_hello()


def test_a_duplicate_is_acknowledged_again_and_counted_once(harness):
    event = make_loss_event(0, harness.send_hello())
    harness.send(event)
    harness.restart()
    reordered = {**event, "losses": dict(reversed(event["losses"].items()))}
    assert harness.send(reordered) == {"ack": [{"seq": 0}], "decision": [], "error": []}
    assert harness.get_status()["steps"] == 1


def test_a_counter_restarted_without_a_new_boot_gets_an_error_for_every_event(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 5000})
    decision = harness.send_hello()
    harness.send([make_loss_event(seq, decision, 0) for seq in range(1000)])
    for seq in (0, 500, 999):
        [error] = harness.send(make_loss_event(seq, decision, 1))["error"]
        assert (error["seq"], error["code"]) == (seq, "seq_reused")
    assert harness.send(make_loss_event(0, decision, 1, boot="second"))["ack"] == [
        {"seq": 0, "boot": "second"}
    ]
    assert get_status_fields(harness, "steps", "loss") == (1001, 1)


def test_the_ack_waits_for_a_gap_and_the_learner_does_not(harness):
    decision = harness.send_hello()
    replies = harness.send([make_loss_event(seq, decision) for seq in (0, 2, 3)])
    assert replies["ack"] == [{"seq": 0}] and replies["decision"]
    assert harness.get_status()["missing"] == 1
    assert harness.send(make_loss_event(4, decision, first_seq=2))["ack"] == [{"seq": 4}]
    harness.send(make_loss_event(1, decision))  # below first_seq, but it still counts
    assert get_status_fields(harness, "steps", "missing") == (5, 0)


def test_gaps_beyond_the_limit_are_abandoned_with_an_error(harness):
    decision = harness.send_hello()
    replies = harness.send([make_loss_event(2 * index, decision) for index in range(MAX_GAPS + 2)])
    assert [error["code"] for error in replies["error"]] == ["gap_abandoned"]
    assert harness.get_status()["steps"] == MAX_GAPS + 2


@pytest.mark.parametrize("with_offsets", [False, True])
def test_reordered_labels_reach_the_policy_in_order(harness, with_offsets):
    decision = harness.send_hello()
    for index in (2, 0, 1):
        harness.send(
            make_loss_event(
                index, decision, index / 4, **({"offset": index} if with_offsets else {})
            )
        )
    [observation] = OBSERVED
    assert (observation.offsets.tolist(), observation.losses[:, 0].tolist()) == (
        [0, 1, 2],
        [0, 0.25, 0.5],
    )


def test_a_lease_ends_on_picks_and_late_labels_go_to_their_own_decision(harness):
    first = harness.send_hello()
    assert not harness.send({"seq": 0, "decision": 1, "picks": 3})["decision"]
    harness.restart()  # the timer survives a restart
    [second] = harness.step(seconds=1)["decision"]
    harness.step(seconds=3 * 86400)
    harness.send(
        [make_loss_event(1 + index, first, offset=index, losses={"a": 0.5}) for index in range(3)]
    )
    assert harness.send({"seq": 4, "decision": second["id"], "picks": 4})["decision"]
    [observation] = OBSERVED
    assert observation.final and observation.decision.note == {"lease": 1}
    assert np.isnan(observation.losses[:, 1]).all() and (observation.losses[:, 0] == 0.5).all()


def test_labels_past_the_timeout_count_and_teach_nothing(tmp_path):
    harness = EngineHarness(tmp_path, label_timeout=60)
    first = harness.send_hello()
    harness.send({"seq": 0, "decision": 1, "picks": 4})
    harness.step(seconds=61)
    harness.send({"seq": 1, "decision": 2, "picks": 4})
    assert [(observation.final, len(observation.losses)) for observation in OBSERVED] == [(True, 0)]
    harness.send([make_loss_event(2, first, offset=0), {"seq": 3, "decision": 3, "picks": 4}])
    assert len(OBSERVED) == 1 and harness.get_status()["steps"] == 1


def test_labels_that_never_arrive_leave_the_state_bounded(harness):
    harness.send_hello()
    harness.send(
        [{"seq": index, "decision": index + 1, "picks": 4} for index in range(3 * MAX_OPEN_LEASES)]
    )
    assert harness.get_decision()["id"] == 3 * MAX_OPEN_LEASES + 1
    assert len(OBSERVED) == 2 * MAX_OPEN_LEASES + 1 and all(
        observation.final for observation in OBSERVED
    )


def test_steps_past_the_end_count_and_teach(harness):
    first = harness.send_hello()
    [second] = harness.send([make_loss_event(seq, first) for seq in range(5)])["decision"]
    harness.send([make_loss_event(seq, second) for seq in range(5, 8)])
    assert [observation.offsets.tolist() for observation in OBSERVED] == [
        [0, 1, 2],
        [3, 4],
        [0, 1, 2],
    ]
    assert harness.get_status()["steps"] == 8


def test_an_unknown_epoch_or_decision_counts_and_teaches_nothing(harness):
    decision = harness.send_hello()
    unknown_events = [
        make_loss_event(0, decision, epoch="old"),
        make_loss_event(1, decision | {"id": 99}),
    ]
    assert harness.send(unknown_events)["ack"] == [{"seq": 1}]
    harness.send([make_loss_event(seq, decision) for seq in (2, 3, 4)])
    assert len(OBSERVED[0].losses) == 3 and harness.get_status()["steps"] == 5


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"losses": {"a": float("nan")}}, "bad_loss"),
        ({"losses": {"a": 1e308}}, "bad_loss"),
        ({"losses": {"a": 0.1, "b": -0.1}}, "bad_loss"),
        ({"losses": {"a": "0.1"}}, "bad_event"),
        ({"losses": {"a": None}}, "bad_event"),
        ({"losses": {"a": True}}, "bad_event"),
        ({"losses": {"b": 0.1}}, "bad_event"),
        ({"losses": None}, "bad_event"),
        ({"losses": {"a": 0.1, "z": 0.1}}, "unknown_arm"),
        ({"losses": {"a": 0.1, "\ud800": 0.1}}, "bad_event"),
        ({"offset": -1}, "bad_event"),
        ({"decision": "one"}, "bad_event"),
    ],
)
def test_a_rejected_event_uses_its_seq_and_the_rest_of_its_array_applies(harness, change, code):
    decision = harness.send_hello()
    replies = harness.send(
        [
            make_loss_event(0, decision),
            make_loss_event(1, decision) | change,
            make_loss_event(2, decision),
        ]
    )
    assert [(error["seq"], error["code"]) for error in replies["error"]] == [(1, code)]
    assert replies["ack"] == [{"seq": 2}]
    assert get_status_fields(harness, "steps", "loss", "refused") == (2, 0.5, 1)


@pytest.mark.parametrize(
    ("payload", "code"),
    [
        (b"", "bad_json"),
        (b"\xff\xfe{", "bad_json"),
        (b"[]", "bad_event"),
        (b'{"served": "a"}', "bad_event"),
        (b"[" * 200_000, "too_deep"),
        (b" " * 2_000_000, "too_large"),
        (b"[" + b"0," * 50_000 + b"0]", "too_large"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_unreadable_message_changes_nothing(harness, payload, code):
    harness.send(make_loss_event(0, harness.send_hello()))
    before = harness.get_status()
    for device in ("d1", "unknown"):
        replies = harness.send(payload, device)
        assert [error["code"] for error in replies["error"]] == [code] and not replies["ack"]
    assert harness.get_status() == before and harness.get_status("unknown") is None


def test_an_unknown_app_is_named(harness):
    [error] = harness.send({}, leaf="hello", app="cam")["error"]
    assert error["code"] == "unknown_app" and "'cams'" in error["message"]


def test_an_arm_that_fails_to_load_is_excluded_temporarily(harness):
    harness.send_hello(reports_loads=True)
    [without] = harness.send({"seq": 0, "decision": 1, "failed": ["b"]})["decision"]
    assert without["arms"] == ["c", "d"] and harness.get_status()["unloadable"] == ["b"]
    assert OBSERVED[-1].previous == [0, 2, 3]
    harness.step(seconds=16)
    assert OBSERVED[-1].previous == [0, None, 1, 2] and not harness.get_status()["unloadable"]
    assert harness.get_status()["switches"] == 0


def test_feedback_is_requested_only_if_offered_and_useful(tmp_path):
    harness = EngineHarness(tmp_path, feedback_cost=1)
    assert harness.send_hello()["full_feedback_at"] == []
    assert harness.send_hello(full_feedback=True)["full_feedback_at"] == [1]
    assert harness.configure(capacity=4)["decision"][0]["full_feedback_at"] == []
