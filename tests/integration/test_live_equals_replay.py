"""A device that waits for each next decision gets a replay's decisions and cost."""

import json
from collections import deque

import msgspec
import numpy as np
import pytest

import armful
from armful.adapters.client.arm_selector import ArmSelector
from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.trace import Trace
from armful.engine.hosting.app import HostingApp
from armful.engine.metrics import compute_totals, estimate_savings, sum_buckets
from armful.engine.protocol.messages import HostingDecisionMessage
from armful.engine.protocol.serve_rule import choose_slot, update_scores
from tests.harness.engine import EngineHarness, run_coroutine
from tests.harness.live import Engine, Mosquitto, RawMqttDevice

ARMS = ["tiny", "day", "night", "rain"]
LOSSES = np.random.default_rng(5).beta([4, 2, 3, 5], 4, (700, 4))
APPS = {
    "auto2": 'policy = "auto"',
    "auto1": 'policy = "auto"\ncapacity = 1',
    "row": 'policy = "row"\nhorizon = 20000\ncapacity = 3',
    "rocf": 'policy = "rocf"\nhorizon = "doubling"',
    "exp3": 'policy = "exp3"\nhorizon = 700',
}
CONFIG = "\n".join(
    f"[apps.{name}]\narms = {json.dumps(ARMS)}\nfeedback_cost = 0.5\nseed = 3\n"
    f"fleet_learning = false\n{settings}"
    for name, settings in APPS.items()
)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    with Mosquitto(directory) as broker, Engine(directory, broker.url, CONFIG) as engine:
        yield broker, engine


def assert_same_as_replay(engine, app, device, steps, tmp_path):
    trace, log = tmp_path / "trace.csv", tmp_path / "log.jsonl"
    np.savetxt(trace, LOSSES, "%.17g", ",", header=",".join(ARMS), comments="")
    replayed = armful.replay(trace, config=engine.config, app=app, device=device, log=log)
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    assert steps == [(line["arms"], line["served"]) for line in logged]
    live = engine.read_devices()[device]
    assert live["steps"] == len(LOSSES)
    assert live["feedback_requests"] == replayed.feedback_requests
    assert live["loss"] == pytest.approx(replayed.loss, abs=1e-9)
    return live, replayed


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
@pytest.mark.parametrize("app", APPS)
def test_a_raw_mqtt_device_at_any_batch_size(deployment, app, batch_size, tmp_path):
    broker, engine = deployment
    name = f"{app}:{batch_size}"
    steps, previous_scores, seq = [], {}, 0
    with RawMqttDevice(broker.port, name, app) as device:
        decision = device.send_hello(full_feedback=True)
        while True:
            arms, rule = decision["arms"], decision["serve"]
            initial_scores = rule["scores"] | previous_scores if rule["carry"] else rule["scores"]
            scores = [initial_scores[arm] for arm in arms]
            rate = np.inf if rule["rate"] is None else rule["rate"]
            events, feedback = [], []
            for offset, row in enumerate(LOSSES[len(steps) :][: decision["steps"]].tolist()):
                losses = dict(zip(ARMS, row, strict=True))
                arm = arms[choose_slot(scores, rate, rule["seed"], offset)]
                update_scores(scores, [losses[hosted] for hosted in arms], rule["decay"])
                steps.append((arms, arm))
                events.append(
                    {"served": arm, "losses": {hosted: losses[hosted] for hosted in arms}}
                )
                if offset in decision["full_feedback_at"]:
                    feedback.append({"offset": offset, "losses": losses, "full_feedback": True})
            previous_scores = dict(zip(arms, scores, strict=True))
            events = [
                {"seq": seq + index, "decision": decision["id"], **event}
                for index, event in enumerate(events + feedback)
            ]
            seq += len(events)
            for start in range(0, len(events), batch_size):
                device.send(
                    "loss", events[start] if batch_size == 1 else events[start : start + batch_size]
                )
            if len(steps) == len(LOSSES):
                break
            decision = device.receive("decision", lambda new, old=decision: new["id"] > old["id"])
        device.receive("ack", lambda ack: ack["seq"] == seq - 1)
    live, replayed = assert_same_as_replay(engine, app, name, steps, tmp_path)
    assert live["cost"] == pytest.approx(replayed.cost, abs=1e-9)


@pytest.mark.parametrize("app", APPS)
def test_the_client(deployment, app, tmp_path):
    broker, engine = deployment
    steps, loads = [], []
    options = {"broker": broker.url, "load": loads.append, "score_all": lambda losses: losses}
    with armful.Device(app, f"{app}-client", **options) as device:
        for row in LOSSES:
            assert device.fresh(60)
            losses = dict(zip(ARMS, row, strict=True))
            pick = device.pick(losses)
            steps.append((device.decision.arms, pick.arm))
            loads_while_serving = len(loads)
            device.report(pick, {arm: losses[arm] for arm in pick.models})
        assert device.fresh(60) and device.flush(60)
    live, replayed = assert_same_as_replay(engine, app, f"{app}-client", steps, tmp_path)
    assert loads_while_serving == replayed.switches
    assert live["switches"] == len(loads)


def serve_with_late_labels(harness, trace, label_delay):
    """Serve `trace` as a client would, and return each step's hosted and served arms."""
    harness.send_hello(protocol=2)
    steps, labels, selector, decision_id, seq = [], deque(), None, None, 0
    for row, context_index in zip(trace.losses.tolist(), trace.contexts, strict=True):
        decision = msgspec.convert(harness.get_decision(), HostingDecisionMessage)
        if decision.id != decision_id:
            selector, decision_id, offset = ArmSelector(decision, selector), decision.id, 0
        context = trace.context_names[context_index]
        arm = selector.choose_arm(offset, context)
        steps.append((decision.arms, arm))
        losses = {name: row[ARMS.index(name)] for name in decision.arms}
        label = {"offset": offset, "served": arm, "losses": losses, "context": context}
        labels.append({"decision": decision_id, **label})
        offset += 1
        events = [{"decision": decision_id, "picks": offset}]
        if len(labels) > label_delay:
            events.append(labels.popleft())
            selector.apply_losses(events[-1]["losses"], events[-1]["context"])
        replies = harness.send([{"seq": seq + index, **e} for index, e in enumerate(events)])
        assert not replies["error"]
        seq += len(events)
        if offset == decision.steps and not replies["decision"]:
            harness.step(seconds=1)  # the engine waits briefly for a lease's last labels
    return steps


@pytest.mark.parametrize("policy", ["auto", "thompson"])
def test_late_labels_contexts_and_the_holdout_give_the_same_steps_and_savings(policy, tmp_path):
    rng = np.random.default_rng(1)
    contexts = rng.integers(1, 3, size=1000)
    means = np.array([[0, 0, 0, 0], [0.6, 0.2, 0.5, 0.4], [0.6, 0.5, 0.2, 0.4]])[contexts]
    trace = Trace(tuple(ARMS), rng.beta(means * 6, 6 - means * 6), contexts, ("", "day", "night"))
    settings = {"arms": ARMS, "policy": policy, "default_arm": "tiny", "horizon": "doubling"}
    harness = EngineHarness(tmp_path, **settings)
    live_steps = serve_with_late_labels(harness, trace, label_delay=30)

    replayed_steps = []
    result = replay_fleet(
        {"d1": trace},
        HostingApp(**settings),
        find_policy(policy),
        SimulationSettings(label_delay=30),
        lambda _, lease: replayed_steps.extend(
            ([ARMS[column] for column in lease.hosted], ARMS[served]) for served in lease.served
        ),
    )
    assert live_steps == replayed_steps
    buckets = run_coroutine(harness.store.list_metrics("cams", 0, 2e9, 3600))
    metrics = sum_buckets(buckets.values())
    assert any("holdout" in key for key in metrics)
    for key, values in result.metrics.items():
        assert metrics[key] == pytest.approx(values), key
    assert estimate_savings(metrics).reason == result.savings.reason
    assert compute_totals(metrics).cost == pytest.approx(harness.get_status()["cost"])
