"""Within `label_timeout`, every label reaches the policy exactly once."""

import numpy as np
import pytest

from armful import Observation
from armful.engine.ports import Label
from armful.engine.sessions.lease_table import MAX_CLOSED_LEASES
from tests.harness.engine import OBSERVED, EngineHarness, RotatingPolicy, run_coroutine
from tests.harness.live import make_loss_event


class ShortMemoryPolicy(RotatingPolicy):
    max_open_leases = 4


def list_labelled_observations():
    return [each for each in OBSERVED if isinstance(each, Observation) and len(each.losses)]


def end_lease(harness, seq, boot="picks"):
    decision = harness.get_decision()
    event = {"seq": seq, "boot": boot, "decision": decision["id"], "picks": decision["steps"] + 1}
    harness.send(event)
    return decision


def make_prediction_event(seq, decision, predictions, **fields):
    return {
        "seq": seq,
        "decision": decision["id"],
        "offset": seq,
        "origin": "p1",
        "served": "a",
        "prediction_id": f"id{seq}",
        "predictions": predictions,
        **fields,
    }


def test_picks_past_the_end_of_a_lease_postpone_the_start_of_the_next(tmp_path):
    harness = EngineHarness(tmp_path)
    first = harness.send_hello()
    harness.send([make_loss_event(seq, first, offset=seq) for seq in range(3)])
    second = harness.get_decision()
    harness.send([make_loss_event(seq, first, offset=seq) for seq in range(3, 10)])
    harness.send([make_loss_event(10 + offset, second, offset=offset) for offset in range(3)])
    steps = [each.start + each.offsets for each in list_labelled_observations()]
    assert np.concatenate(steps).tolist() == list(range(13))


def test_labels_survive_a_config_change_with_the_new_indices(tmp_path):
    harness = EngineHarness(tmp_path)
    first = harness.send_hello()
    harness.configure(arms=["d", "c", "b", "a"], switch_cost=5)
    harness.send(make_loss_event(0, first, losses={"a": 0.25, "b": 0.5}, offset=0))
    end_lease(harness, 0)
    [observation] = list_labelled_observations()
    assert (observation.decision.arms, observation.losses.tolist()) == ((3, 2), [[0.25, 0.5]])
    assert observation.final and observation.decision.note is None


def test_labels_survive_a_failed_load(tmp_path):
    harness = EngineHarness(tmp_path)
    first = harness.send_hello()
    harness.send({"seq": 0, "decision": 1, "failed": ["d"]})
    harness.send([make_loss_event(1 + offset, first, offset=offset) for offset in range(3)])
    end_lease(harness, 0)
    assert [each.offsets.tolist() for each in list_labelled_observations()] == [[0, 1, 2]]


@pytest.mark.parametrize("lease_count", [1, 2 * MAX_CLOSED_LEASES])
def test_a_label_of_an_earlier_version_is_not_credited_to_the_new_one(tmp_path, lease_count):
    harness = EngineHarness(
        tmp_path, policies={"rotate": ShortMemoryPolicy}, arms=[{"name": "a", "uri": "v1"}, "b"]
    )
    first = harness.send_hello()
    harness.configure(arms=[{"name": "a", "uri": "v2"}, "b"])
    for seq in range(lease_count):
        end_lease(harness, seq)
    harness.send(make_loss_event(0, first, losses={"a": 1.0, "b": 0.5}, offset=0))
    end_lease(harness, lease_count)
    [observation] = list_labelled_observations()
    assert (observation.decision.arms, observation.losses.tolist()) == ((1,), [[0.5]])
    assert observation.served.tolist() == [-1]


def test_labels_teach_after_any_number_of_leases_and_the_snapshot_stays_small(tmp_path):
    harness = EngineHarness(tmp_path, policies={"rotate": ShortMemoryPolicy})
    harness.send_hello()
    decisions = [end_lease(harness, seq) for seq in range(300)]
    assert len(run_coroutine(harness.store.load(("cams", "d1"))).snapshot) < 6000
    harness.step(seconds=6 * 86400)
    harness.restart()
    harness.send([make_loss_event(seq, each, offset=1) for seq, each in enumerate(decisions)])
    end_lease(harness, 300)
    observations = list_labelled_observations()
    assert [each.decision.arms for each in observations] == [
        (index % 4, (index + 1) % 4) for index in range(300)
    ]
    assert [each.start for each in observations] == pytest.approx(range(0, 1200, 4), abs=5)
    assert harness.get_summary().pick_count == 301 * 4


def test_labels_of_evicted_leases_expire_too(tmp_path):
    harness = EngineHarness(tmp_path, policies={"rotate": ShortMemoryPolicy}, label_timeout=160)
    first = harness.send_hello()
    for seq in range(200):
        harness.now += 1
        end_lease(harness, seq)
    harness.send(make_loss_event(0, first, offset=0))
    end_lease(harness, 200)
    assert not list_labelled_observations() and harness.get_status()["steps"] == 1


def test_a_label_limit_ends_a_long_lease(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 100_000, "label_limit": 3})
    decision = harness.send_hello()
    assert not harness.send([make_loss_event(seq, decision) for seq in range(2)])["decision"]
    assert harness.send(make_loss_event(2, decision))["decision"][0]["id"] == 2


def test_a_long_backlog_is_observed_in_full(tmp_path):
    harness = EngineHarness(tmp_path)
    first = harness.send_hello()
    for start in range(0, 15_000, 5000):
        harness.send([make_loss_event(seq, first) for seq in range(start, start + 5000)])
    end_lease(harness, 0)
    assert sum(len(each.losses) for each in list_labelled_observations()) == 15_000


def test_a_pick_counts_once_across_boots_and_a_reused_offset_counts_again(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 100})
    decision = harness.send_hello()
    for boot, origin in enumerate(["first", "first", "second"]):
        replies = harness.send(make_loss_event(0, decision, offset=0, origin=origin, boot=boot))
        assert replies["ack"] and not replies["error"]
        harness.restart()
    assert harness.get_status()["steps"] == 2


def test_contexts_and_served_slots_reach_the_policy(tmp_path):
    harness = EngineHarness(tmp_path)
    decision = harness.send_hello()
    fields = [{"context": "night", "served": "b"}, {}, {"context": "day"}]
    harness.send([make_loss_event(seq, decision) | each for seq, each in enumerate(fields)])
    [observation] = OBSERVED
    assert [observation.context_names[i] for i in observation.contexts] == ["night", "", "day"]
    assert observation.served.tolist() == [1, 0, 0]


def test_contexts_beyond_the_limit_count_as_no_context(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 100})
    decision = harness.send_hello()
    harness.send([make_loss_event(seq, decision, context=f"c{seq}") for seq in range(100)])
    assert np.count_nonzero(OBSERVED[0].contexts) == 64 and len(OBSERVED[0].losses) == 100


def test_cloud_labels_count_once_and_teach_a_silent_device(tmp_path):
    harness = EngineHarness(tmp_path, loss="zero_one")
    decision = harness.send_hello()
    assert harness.submit_labels([Label("id0", "cat")]) == ["pending"]
    predictions = {"a": "cat", "b": "dog"}
    harness.send([make_prediction_event(seq, decision, predictions) for seq in range(4)])
    last_seen = harness.now
    labels = [Label("id1", "dog"), Label("id2", loss=0.5), Label("id3", losses={"a": 0, "b": 1})]
    assert harness.submit_labels(labels) == ["accepted"] * 3
    harness.restart()
    assert harness.submit_labels(labels) == ["duplicate"] * 3
    harness.send(make_loss_event(4, decision, offset=1, origin="p1"), "d2")
    harness.step(seconds=60)
    [observation] = list_labelled_observations()
    np.testing.assert_array_equal(observation.losses, [[0, 1], [1, 0], [0.5, np.nan], [0, 1]])
    summary = harness.get_summary()
    assert (summary.ledger.steps, summary.ledger.loss) == (4, 1.5)
    assert (summary.prediction_count, summary.pick_count, summary.last_seen) == (4, 4, last_seen)


def test_a_pick_with_a_local_and_a_cloud_label_counts_once(tmp_path):
    harness = EngineHarness(tmp_path, loss="zero_one")
    decision = harness.send_hello()
    prediction = make_prediction_event(0, decision, {"a": 1})
    harness.send([prediction, make_loss_event(1, decision, offset=0, origin="p1")])
    harness.submit_labels([Label("id0", 1)])
    assert harness.get_status()["steps"] == 1


def test_a_broken_shadow_arm_gets_the_worst_loss_and_voids_no_label(tmp_path):
    harness = EngineHarness(tmp_path, loss="absolute", loss_range=[0, 10])
    decision = harness.send_hello()
    predictions = [{"a": 3, "b": None}, {"a": 3, "b": 1e9}, {"a": None, "b": None}]
    harness.send([make_prediction_event(seq, decision, p) for seq, p in enumerate(predictions)])
    harness.submit_labels([Label(f"id{seq}", 4) for seq in range(3)])
    harness.step(seconds=60)
    assert list_labelled_observations()[0].losses.tolist() == [[0.1, 1.0], [0.1, 1.0]]
    summary = harness.get_summary()
    assert summary.rejected_label_count == 1 and "'id2'" in summary.label_error
    assert run_coroutine(harness.store.list_matched_labels(10)) == []
