"""What a simulated device may learn, and when."""

import tracemalloc

import numpy as np
import pytest

from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.hosting import find_best_single_model
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.trace import Trace
from armful.engine.hosting.app import Arm, HostingApp
from armful.engine.hosting.decision import Decision
from armful.engine.hosting.policy import Policy
from armful.engine.protocol.errors import ArmfulError

ARMS = ("a", "b", "c")
APP = HostingApp(arms=ARMS)


def create_trace(step_count, seed=0, **fields):
    return Trace(ARMS, np.random.default_rng(seed).random((step_count, 3)), **fields)


def create_policy(decide=lambda policy, now: Decision((0, 1), 5), **class_attributes):
    """Return a policy class whose `calls` lists the input of every instance."""

    class Recording(Policy):
        calls = []  # noqa: RUF012

        def start(self):
            self.label_count = 0

        def observe(self, observation):
            self.label_count += len(observation.offsets)
            self.calls.append(observation)

        def decide(self, now):
            self.calls.append(now)
            return decide(self, now)

        def adapt(self, change):
            self.calls.append(change)

        def get_fleet_statistics(self):
            return {"labels": np.array([self.label_count])}

    return type("Configured", (Recording,), class_attributes)


def get_calls(policy, attribute):
    return [call for call in policy.calls if hasattr(call, attribute)]


def get_labelled_steps(policy):
    return [int(step) for o in get_calls(policy, "offsets") for step in o.start + o.offsets]


def get_fleet_label_counts(traces, group, settings=SimulationSettings(), app=APP):  # noqa: B008
    policy = create_policy()
    replay_fleet(traces, app, policy, settings)
    inputs = [now for now in get_calls(policy, "fleet") if now.group == group]
    return [now.fleet and now.fleet.totals["labels"][0] for now in inputs]


@pytest.mark.parametrize("order", [1, -1])
def test_equal_steps_are_simultaneous(order):
    traces = dict([("x", create_trace(20, group="x")), ("y", create_trace(20, group="y"))][::order])
    for group in "xy":
        assert get_fleet_label_counts(traces, group) == [None, 0, 5, 10]


def test_devices_start_late_stop_early_and_skip_steps():
    traces = {
        "early": create_trace(20),
        "late": create_trace(15, start_step=8, group="late"),
    }
    assert get_fleet_label_counts(traces, "late") == [5, 10, 15]
    delayed = SimulationSettings(label_delay=7)
    assert get_fleet_label_counts(traces, "late", delayed) == [0, 3, 8]
    traces["early"] = create_trace(20, fleet_steps=np.arange(20) * 2)
    assert get_fleet_label_counts(traces, "late") == [0, 5, 5]


def test_without_fleet_learning_nothing_is_shared():
    traces = {"x": create_trace(10, group="x"), "y": create_trace(10)}
    app = HostingApp(arms=ARMS, fleet_learning=False)
    assert get_fleet_label_counts(traces, "x", app=app) == [None, None]


@pytest.mark.parametrize("delay", [0, 3, 5, 17, 10**9])
@pytest.mark.parametrize("rate", [1.0, 0.3])
def test_each_label_arrives_once_and_on_time(delay, rate):
    policy, labelled = create_policy(max_open_leases=2), []
    replay_fleet(
        {"x": create_trace(200)},
        APP,
        policy,
        SimulationSettings(label_delay=delay, label_rate=rate),
        lambda _, lease: labelled.extend(lease.start + lease.observation.offsets),
    )
    delivered = []
    for call in policy.calls:
        if hasattr(call, "offsets"):
            delivered += list(call.start + call.offsets)
            assert call.losses.base is None
        else:
            assert delivered == [step for step in labelled if step < call.step - delay]
    assert len(labelled) == pytest.approx(200 * rate, rel=0.3)


def test_labelled_steps_depend_on_the_seed_alone_and_every_step_costs():
    trace, settings = create_trace(2000), SimulationSettings(label_rate=0.1)
    steps = []
    for seed, decision in [
        (0, Decision((0,), 7)),
        (0, Decision((2, 1), 90)),
        (1, Decision((0,), 7)),
    ]:
        policy = create_policy(lambda *_, decision=decision: decision)
        result = replay_fleet({"x": trace}, HostingApp(arms=ARMS, seed=seed), policy, settings)
        steps.append(get_labelled_steps(policy))
    assert steps[0] == steps[1] != steps[2]
    assert result.cost == pytest.approx(trace.totals[0] + 1)


def test_a_served_only_label_has_one_loss_and_its_context():
    trace = create_trace(10, contexts=np.arange(10) % 3, context_names=("", "day", "night"))
    policy = create_policy(lambda *_: Decision((2, 0), 10))
    replay_fleet({"x": trace}, APP, policy, SimulationSettings(observe="served"))
    (observation,) = get_calls(policy, "offsets")
    assert observation.losses[:, 0].tolist() == trace.losses[:, 2].tolist()
    assert np.isnan(observation.losses[:, 1]).all()
    assert observation.served.tolist() == [0] * 10
    assert [observation.context_names[c] for c in observation.contexts[:3]] == ["", "day", "night"]


def test_full_feedback_is_bought_only_on_labelled_steps():
    trace = create_trace(100)
    policy = create_policy(lambda *_: Decision((0,), 10, full_feedback_at=range(10)))
    settings = SimulationSettings(label_rate=0.5, label_delay=4)
    result = replay_fleet({"x": trace}, HostingApp(arms=ARMS, feedback_cost=2), policy, settings)
    for observation in get_calls(policy, "offsets"):
        assert observation.feedback_offsets.tolist() == observation.offsets.tolist()
        assert (observation.feedback == trace.losses[observation.start + observation.offsets]).all()
    assert 0 <= result.ledgers["x"].feedback_requests - len(get_labelled_steps(policy)) <= 4


def test_label_limit_ends_a_lease_when_the_labels_arrive():
    policy = create_policy(lambda *_: Decision((0,), 1000, label_limit=4))
    replay_fleet({"x": create_trace(25)}, APP, policy, SimulationSettings(label_delay=10))
    assert [now.step for now in get_calls(policy, "fleet")] == [0, 14, 18, 22]


def test_labels_beyond_max_open_leases_arrive_without_the_note():
    policy = create_policy(lambda _, now: Decision((0,), 5, note=now.step), max_open_leases=2)
    replay_fleet({"x": create_trace(30)}, APP, policy, SimulationSettings(label_delay=20))
    first = [o for o in get_calls(policy, "offsets") if o.start == 0]
    assert [(len(o.offsets), o.decision.note, o.final) for o in first] == [
        (0, 0, True),
        (5, None, True),
    ]


def test_a_config_change_reindexes_the_labels_in_transit():
    traces = {"x": create_trace(30), "late": create_trace(5, start_step=40)}
    policy, hosted = create_policy(), []
    settings = SimulationSettings(label_delay=8, config_changes=[(12, HostingApp(arms=("b", "c")))])
    result = replay_fleet(
        traces,
        HostingApp(arms=("a", "b")),
        policy,
        settings,
        lambda _, lease: hosted.append((lease.start, lease.hosted)),
    )
    assert hosted[2:4] == [(10, (0, 1)), (12, (1, 2))]
    assert hosted[-1] == (0, (1, 2))
    assert result.ledgers["x"].switches == 3
    assert get_labelled_steps(policy) == list(range(22))
    (change,) = get_calls(policy, "previous")
    late = policy.calls[policy.calls.index(change) + 2]
    assert (late.start, late.decision.arms, late.final) == (0, (0,), True)
    assert late.losses.tolist() == [[traces["x"].losses[4, 1]]]


def test_memory_budgets_and_the_fallback_arm():
    arms = (Arm("a", size_mb=1), Arm("b", size_mb=10), Arm("c", size_mb=4))
    app, hosted = HostingApp(arms=arms, fallback_arm="a"), {}
    policy = create_policy(lambda p, _: Decision(range(len(p.problem.arms)), 5))
    result = replay_fleet(
        {"small": create_trace(5), "large": create_trace(5)},
        app,
        policy,
        SimulationSettings(memory_mb={"small": 6}),
        lambda device, lease: hosted.update({device: lease.hosted}),
    )
    assert hosted == {"small": (0, 2), "large": (0, 1, 2)}
    assert [ledger.switching_cost for ledger in result.ledgers.values()] == [1, 2]


def test_an_arm_without_a_column_is_rejected():
    with pytest.raises(ArmfulError, match="no column for the arm 'z'"):
        replay_fleet({"x": create_trace(5)}, HostingApp(arms=("a", "z")), create_policy())


def test_the_best_single_model_pays_one_download_on_each_device():
    traces = {
        "x": Trace(ARMS, np.tile([0.0, 0.25, 1.0], (8, 1))),
        "y": Trace(ARMS, np.tile([1.0, 0.25, 0.0], (8, 1))),
    }
    assert find_best_single_model(traces, APP) == ("b", 6.0)


def test_interleaved_devices_stream_their_traces():
    class GeneratedRows:
        def __len__(self):
            return 40_000

        def __getitem__(self, steps):
            return np.zeros((len(range(len(self))[steps]), 64))

    class Sharing(Policy):
        def decide(self, now):
            return Decision((0, 1), 500)

        def get_fleet_statistics(self):
            return {"count": np.ones(1)}

    arms = tuple(map(str, range(64)))
    traces = {str(device): Trace(arms, GeneratedRows()) for device in range(20)}
    replay_fleet({"x": create_trace(5)}, APP, Sharing)  # loads the compiled code
    tracemalloc.start()
    result = replay_fleet(traces, HostingApp(arms=arms), Sharing)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.steps == 800_000
    assert peak_bytes < 16 << 20  # the losses take 390 MB
