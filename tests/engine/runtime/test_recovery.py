"""Recovery from lost decisions, restored backups, duplicate ids and failing policies."""

import asyncio

from armful.adapters.simulation import history
from armful.engine.ports import PolicyFailure
from armful.engine.sessions.deduplication import MAX_BOOTS
from armful.engine.sessions.policy_call import run_policy
from tests.harness.engine import OBSERVED, EngineHarness, RotatingPolicy
from tests.harness.live import make_loss_event


class ScriptedRunner:
    """Isolates every policy. Calls of the device "slow" wait until `resume_event` is set."""

    def __init__(self, harness):
        self.harness, self.resume_event, self.failure = harness, asyncio.Event(), None

    def is_isolated(self, policy):
        return True

    async def run(self, request):
        if request.device == "slow":
            await self.resume_event.wait()
        return self.failure or run_policy(request, self.harness.find_policy)


async def step_until_idle(harness):
    for _ in range(10):
        await harness.engine.step()
        await asyncio.sleep(0)


def test_a_device_that_names_an_old_decision_gets_the_current_one_again(tmp_path):
    harness = EngineHarness(tmp_path)
    first = harness.send_hello()
    [second] = harness.send([make_loss_event(seq, first) for seq in range(3)])["decision"]
    assert not harness.send(make_loss_event(3, first))["decision"]
    harness.now += 3
    assert harness.send(make_loss_event(4, first))["decision"] == [second]
    harness.send(make_loss_event(5, second))
    harness.now += 3
    assert not harness.send(make_loss_event(6, first))["decision"]  # only a late label
    assert harness.send(make_loss_event(7, first | {"id": 0}))["decision"] == [second]


def test_two_live_processes_with_one_id_are_detected_and_a_restart_is_not(tmp_path):
    harness = EngineHarness(tmp_path)
    first = harness.send_hello(instance="x", boot="x")
    harness.send_hello(instance="y", boot="y")
    [second] = harness.send([make_loss_event(seq, first, boot="x") for seq in range(3)])["decision"]
    harness.send(make_loss_event(0, second, boot="y"))
    assert harness.get_summary().duplicate_id_time is None
    harness.send(make_loss_event(3, second, boot="x"))
    assert harness.get_summary().duplicate_id_time == harness.now


def test_events_of_many_boots_count_once(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 100_000})
    decision = harness.send_hello()
    events = [make_loss_event(0, decision, boot=boot) for boot in range(3 * MAX_BOOTS)]
    for _ in range(2):
        assert len(harness.send(events)["ack"]) == len(events)
        harness.restart()
    assert harness.get_status()["steps"] == len(events)


def test_the_ack_passes_what_a_restored_backup_lacks_and_no_other_gap(tmp_path):
    harness = EngineHarness(tmp_path / "state", params={"steps": 100_000})
    decision = harness.send_hello()
    harness.send([make_loss_event(seq, decision) for seq in range(10)])
    harness.store.backup(tmp_path / "backup")
    later_events = [make_loss_event(seq, decision) for seq in range(20, 30)]
    assert [harness.send(later_events)["ack"] for _ in range(3)] == [[{"seq": 9}]] * 3
    live_client_id, harness.state_directory = harness.store.client_id, tmp_path / "backup"
    harness.restart()
    assert [harness.send(later_events)["ack"] for _ in range(2)] == [[{"seq": 9}], [{"seq": 29}]]
    assert harness.get_status()["missing"] == 10 and harness.store.client_id != live_client_id


async def test_a_device_that_waits_for_its_policy_delays_no_other(tmp_path):
    harness = EngineHarness(tmp_path)
    harness.restart(runner=(runner := ScriptedRunner(harness)))
    harness.enqueue("hello", {}, "slow")
    await step_until_idle(harness)
    harness.enqueue("loss", {"seq": 0, "decision": 1, "picks": 1}, "slow")
    harness.enqueue("hello", {}, "fast")
    await step_until_idle(harness)
    assert [message.topic for message in harness.acknowledged] == ["armful/cams/fast/hello"]
    assert harness.get_summary("slow") is None and not harness.engine.has_work()
    runner.resume_event.set()
    await step_until_idle(harness)
    assert len(harness.acknowledged) == 3 and harness.get_summary("slow").pick_count == 1


async def test_labels_outlast_a_timeout_and_the_history_replays(tmp_path, monkeypatch):
    harness = EngineHarness(tmp_path / "state")
    first = harness.send_hello()
    harness.restart(runner=(runner := ScriptedRunner(harness)))
    runner.failure = PolicyFailure("timed out")
    harness.enqueue("loss", [make_loss_event(seq, first) for seq in range(3)])
    await step_until_idle(harness)
    assert harness.get_status()["fault"] == "timed out" and not OBSERVED
    harness.restart()
    harness.send({"seq": 3, "decision": 2, "picks": 10**4})
    assert (len(OBSERVED[0].losses), OBSERVED[0].decision.note) == (3, {"lease": 1})
    assert not harness.get_status()["fault"]
    monkeypatch.setattr(history, "find_policy", harness.find_policy)
    path = harness.export_history(tmp_path / "history.jsonl")
    assert history.replay_history(path, None, None)["cams", "d1"].decision_count == 3


def test_labels_are_kept_while_a_policy_raises_and_the_config_changes(tmp_path):
    def raise_error(self, problem, rng):
        raise RuntimeError("on purpose")

    harness = EngineHarness(tmp_path)
    first = harness.send_hello()
    harness.policies["rotate"] = type("Broken", (RotatingPolicy,), {"attach": raise_error})
    harness.send([make_loss_event(seq, first, losses={"a": 0, "b": 1}) for seq in range(3)])
    harness.configure(arms=["c", "b"])
    harness.policies["rotate"] = RotatingPolicy
    harness.apply_command("release")
    change, observation = OBSERVED[:2]
    assert change.previous == [2, 1]
    assert (observation.decision.arms, observation.losses.tolist()) == ((1,), [[1.0]] * 3)


def test_an_observation_that_makes_the_policy_raise_is_not_retried(tmp_path):
    class FragilePolicy(RotatingPolicy):
        def observe(self, observation):
            assert observation.losses.max(initial=0) < 1

    harness = EngineHarness(tmp_path, policies={"rotate": FragilePolicy})
    first = harness.send_hello()
    harness.send([make_loss_event(seq, first, 1.0) for seq in range(3)])
    assert "AssertionError" in harness.get_status()["fault"]
    harness.apply_command("release")
    assert not harness.get_status()["fault"]
