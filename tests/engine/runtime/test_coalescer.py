"""Holding and merging of single events changes no result and delays no decision."""

from armful.engine.ports import Message
from armful.engine.runtime.coalescer import MessageCoalescer, merge_payloads
from tests.harness.engine import EngineHarness
from tests.harness.live import make_loss_event

KEY = ("cams", "d1")
STEP = Message("armful/cams/d1/loss", b'{"served": "a"}')
STATE = Message("armful/cams/d1/loss", b'{"picks": 9}')


def create_busy_coalescer():
    coalescer = MessageCoalescer()
    for _ in range(1000):
        assert coalescer.add_message(KEY, STEP)
    coalescer.take_due_messages(1.0)
    return coalescer


def test_a_message_that_may_end_a_lease_releases_the_held_ones_in_order():
    coalescer = create_busy_coalescer()
    coalescer.set_allowance(KEY, 2)
    assert [len(coalescer.add_message(KEY, STEP)) for _ in range(3)] == [0, 0, 3]
    coalescer.set_allowance(KEY, 2)
    coalescer.add_message(KEY, STEP)
    assert coalescer.add_message(KEY, STATE) == [STEP, STATE]


def test_messages_are_held_for_half_a_second_at_most():
    coalescer = create_busy_coalescer()
    coalescer.set_allowance(KEY, 1000)
    released_counts = []
    for now in (1.25, 1.5):
        for _ in range(100):
            coalescer.add_message(KEY, STEP)
        released_counts.append(len(coalescer.take_due_messages(now).get(KEY, [])))
    assert released_counts == [0, 200]


def test_holding_stops_when_the_senders_wait_for_acks():
    coalescer = create_busy_coalescer()
    coalescer.set_allowance(KEY, 1000)
    for tick in range(1, 5):
        assert not coalescer.add_message(KEY, STEP)
        assert coalescer.take_due_messages(1 + tick / 20) == {KEY: [STEP]}
    assert all(coalescer.add_message(KEY, STEP) for _ in range(1000))
    coalescer.take_due_messages(2.0)
    assert not coalescer.is_enabled


def test_an_occasional_quiet_tick_does_not_stop_holding():
    coalescer = create_busy_coalescer()
    for tick in range(1, 200):
        coalescer.set_allowance(KEY, 1000)
        for _ in range(50 if tick % 15 else 0):
            assert not coalescer.add_message(KEY, STEP)
        coalescer.take_due_messages(1 + tick / 20)


def test_only_consecutive_identical_hellos_are_merged():
    hello, other = (Message("armful/cams/d1/hello", body) for body in (b"{}", b'{"shed": 1}'))
    merged = merge_payloads([hello, hello, other, STEP, other])
    assert [is_hello for is_hello, _ in merged] == [True, True, False, True]


def test_an_invalid_message_does_not_affect_those_merged_around_it(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 100})
    decision = harness.send_hello()
    for seq, payload in enumerate([b'{"seq": 1', b'{"a": "\xff"}', b"{},{}", b"{}"]):
        harness.enqueue("loss", make_loss_event(seq, decision))
        harness.enqueue("loss", payload)
    replies = harness.step()
    assert [error["code"] for error in replies["error"]] == ["bad_json"] * 3 + ["bad_event"]
    assert replies["ack"] == [{"seq": 3}] and harness.get_status()["steps"] == 4
