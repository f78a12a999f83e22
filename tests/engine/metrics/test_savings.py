"""The savings estimate against the truth, which only a simulation knows."""

import numpy as np
import pytest

from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.trace import Trace
from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.hosting.policy import Policy
from armful.engine.metrics import MetricsRecorder, Sampling, Stratum, estimate_savings, sum_buckets

ARMS = ("default", "b", "c")


class Constant(Policy):
    arms: tuple[int, ...] = (1, 2)

    def decide(self, now):
        return Decision(self.arms, 200, ServeRule(decay=0.5, carry=True))


def create_fleet(seed, device_count=20, step_count=2000):
    """Return devices that differ, with losses that are constant for 100 steps at a time."""
    rng = np.random.default_rng(seed)
    means = np.array([0.55, 0.45, 0.45]) + rng.uniform(-0.05, 0.05, (device_count, 1, 3))
    drift = rng.uniform(-0.2, 0.2, (device_count, step_count // 100, 3)).repeat(100, axis=1)
    return {f"d{index}": Trace(ARMS, losses) for index, losses in enumerate(means + drift)}


def replay(traces, arms, seed=0, policy=Constant, **settings):
    app = HostingApp(
        arms=ARMS, default_arm="default", capacity=len(arms), seed=seed, params={"arms": arms}
    )
    result = replay_fleet(traces, app, policy, SimulationSettings(**settings))
    return sum(trace.totals[0] + 1 for trace in traces.values()) - result.cost, result.savings


def test_the_estimate_is_exact_if_every_step_scores_the_default_arm():
    truth, savings = replay(create_fleet(0, 3, 500), (0, 1))
    assert savings.estimate == pytest.approx(truth, abs=savings.ci95)
    assert savings.ci95 < 1e-6
    assert savings.overhead_cost == 3


@pytest.mark.parametrize(
    ("arms", "observe"),
    [((0, 1), "hosted"), ((1, 2), "hosted"), ((1,), "hosted"), ((1, 0), "served")],
)
def test_the_interval_covers_the_truth(arms, observe):
    runs = [
        replay(create_fleet(seed), arms, seed, label_rate=0.1, label_delay=5, observe=observe)
        for seed in range(20)
    ]
    errors = np.array([(savings.estimate - truth) / savings.ci95 for truth, savings in runs])
    assert np.count_nonzero(abs(errors) <= 1) >= 17
    assert abs(errors.mean()) < 0.3
    if observe == "hosted" and len(arms) == 2:
        assert all(savings.estimate > savings.ci95 for _, savings in runs)


def test_no_number_without_evidence():
    class NoHoldout(Constant):
        allows_holdout = False

    _, savings = replay(create_fleet(0, 3), (1, 2), policy=NoHoldout)
    assert (savings.estimate, savings.ci95, savings.unmeasured_share) == (None, None, 1)
    assert "100% of the steps" in savings.reason
    _, savings = replay(create_fleet(0, 1, 200), (0, 1), label_rate=0.05)
    assert savings.estimate is None
    assert "at least 30" in savings.reason


def test_labels_that_arrive_after_the_end_are_not_used():
    traces = create_fleet(0, 4, 1000)
    _, before = replay(traces, (0, 1), label_delay=100)
    for trace in traces.values():
        trace.losses[-100:] = 1.0
    assert replay(traces, (0, 1), label_delay=100)[1] == before


def test_a_device_that_scores_its_shadow_arm_on_some_steps_is_not_underweighted():
    recorder, stratum = MetricsRecorder(), Stratum("default", Sampling.DIRECT, 0, 0)
    recorder.record_picks(0, stratum, 4000)
    for offset in range(4000):
        served = "b" if offset % 2 else "default"
        losses = {"default": 0.5, "b": 0.25}
        scored = losses if offset % 10 < 2 else {served: losses[served]}
        recorder.record_labels(0, stratum, [(offset, served, scored, "")])
    assert estimate_savings(
        sum_buckets(recorder.take_buckets().values())
    ).estimate == pytest.approx(500)
