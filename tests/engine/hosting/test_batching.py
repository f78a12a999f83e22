"""A session's state must not depend on how its events are divided into messages."""

import random
from contextlib import closing

import pytest

from armful.engine.runtime import session_cache
from armful.engine.runtime.snapshots import save_session
from tests.harness.engine import EngineHarness

IRREGULAR_FIELDS = [
    {"losses": {"unknown": 0.5}},
    {"served": "unknown"},
    {"losses": {"a": 7.0}, "served": "a"},
    {"losses": "malformed"},
    {"offset": None},
    {"offset": 0},
    {"offset": 500},
    {"origin": None},
    {"origin": "other"},
    {"epoch": "other"},
    {"decision": 0},
    {"boot": "other"},
    {"first_seq": 5},
    {"picks": 30},
    {"fault": "overheated"},
    {"full_feedback": True},
]


def build_events(rng, decision, first_seq, first_offset):
    is_prediction = rng.random() < 0.3
    events = []
    for index in range(rng.choice([1, 5, 30, 300])):
        values = {arm: rng.random() for arm in decision["arms"]}
        event = {
            "seq": first_seq + index,
            "decision": decision["id"],
            "origin": "0",
            "offset": first_offset + index,
            "context": rng.choice(["day", "night", None]),
            "served": rng.choice(decision["arms"]),
        }
        if is_prediction:
            event |= {"predictions": values, "prediction_id": str(first_seq + index)}
        else:
            event["losses"] = values
        events.append(event | (rng.choice(IRREGULAR_FIELDS) if rng.random() < 0.04 else {}))
    return events


def get_snapshot(harness):
    key = "cams", "d1"
    cached = harness.engine.sessions.check_out(key)
    harness.engine.sessions.check_in(key, cached, harness.now)
    cached.session.decision_send_time = None  # each message's last event can cause a resend
    cached.session.deduplicator.boots = dict(
        sorted(cached.session.deduplicator.boots.items(), key=str)
    )
    return save_session(cached.session)


@pytest.mark.parametrize("label_limit", [None, 17])
@pytest.mark.parametrize("seed", range(3))
def test_an_array_has_the_effect_of_its_events_sent_singly(
    tmp_path, monkeypatch, seed, label_limit
):
    monkeypatch.setattr(session_cache, "generate_epoch", lambda: "epoch")
    monkeypatch.setattr("armful.engine.runtime.coalescer._MAX_MERGED_EVENTS", 1)
    settings = {"params": {"steps": 40, "label_limit": label_limit}, "feedback_cost": 1}
    batched, single = (EngineHarness(tmp_path / name, **settings) for name in ("array", "single"))
    with closing(batched.store), closing(single.store):
        rng, seq = random.Random(seed), 0
        decisions = [batched.send_hello()]
        single.send_hello()
        offsets = {}
        for _ in range(25):
            decision = decisions[-1] if rng.random() < 0.7 else rng.choice(decisions)
            events = build_events(rng, decision, seq, offsets.get(decision["id"], 0))
            seq += len(events)
            offsets[decision["id"]] = offsets.get(decision["id"], 0) + len(events)
            events += rng.sample(events, rng.randint(0, 1))

            replies = batched.send(events)
            for event in events:
                single.enqueue("loss", event)
            errors = single.step()["error"]

            assert get_snapshot(batched) == get_snapshot(single)
            assert sorted(replies["error"], key=str) == sorted(errors, key=str)
            decisions.append(batched.get_decision())
        assert decisions[-1]["id"] > 5
