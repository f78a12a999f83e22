import json

import numpy as np
import pytest

from armful.engine.core.ledger import Ledger
from armful.engine.metrics import (
    MetricsRecorder,
    Sampling,
    Stratum,
    compute_arm_metrics,
    compute_totals,
    estimate_savings,
    sum_buckets,
)

STRATUM = Stratum("old", Sampling.DIRECT, 0, 0)


def take_total(recorder):
    return sum_buckets(recorder.take_buckets().values())


def test_totals_agree_with_the_ledger_and_count_unlabelled_predictions():
    recorder, first = MetricsRecorder(), Ledger(2, 0.5, 1, 3.0, 1, 0.25)
    last = Ledger(10, 2.5, 2, 4.0, 1, 0.25, 6.0, 0.75)
    recorder.record_ledger(0, Ledger(), first)
    recorder.record_ledger(1000, first, last)
    recorder.record_picks(0, None, 100)
    recorder.record_predictions(0, "old", 100)
    recorder.record_labels(0, None, [(0, "old", {"old": 1.0}, "")], has_prediction=True)
    recorder.record_labels(0, None, [(0, "new", {"new": 1.0}, "")])
    recorder.record_label_delays(0, [30, 90])
    buckets = recorder.take_buckets()
    totals = compute_totals(sum_buckets(buckets.values()))
    assert sorted(buckets) == [0, 1000]
    assert (totals.cost, totals.loss, totals.switches) == (last.cost, last.loss, last.switches)
    assert (totals.label_coverage, totals.mean_label_delay_seconds) == (0.1, 60)
    assert totals.served_by_arm == {"old": 100, "new": 1}
    assert recorder.take_buckets() == {}


def test_buckets_do_not_depend_on_how_events_are_batched():
    losses = np.random.default_rng(0).integers(4, size=(300, 2)) / 4
    whole, single, parts = MetricsRecorder(), MetricsRecorder(), []
    for offset, (old, new) in enumerate(losses.tolist()):
        for recorder in (whole, single):
            recorder.record_picks(offset, STRATUM, 2)
            recorder.record_labels(
                offset, STRATUM, [(offset, "new", {"old": old, "new": new}, "c")], "g"
            )
        parts += json.loads(json.dumps(single.take_buckets())).values()
    assert take_total(whole) == sum_buckets(parts)


def test_an_empty_period_has_no_figures():
    assert compute_totals({}).label_coverage is None
    assert estimate_savings({}).estimate is None
    assert "default arm" in estimate_savings({}).reason
    assert compute_arm_metrics({}, ["a"], None)["a"].comparison.difference is None


def test_arms_are_compared_on_the_same_steps_by_context_and_group():
    recorder, rng = MetricsRecorder(), np.random.default_rng(0)
    name, night = 'spe"cial,ist]', 'night","x'
    for offset in range(4000):
        context = night if offset % 10 == 0 else "day"
        losses = {"old": 0.3, name: 0.1 if context == night else 0.7}
        losses = {arm: float(rng.random() < mean) for arm, mean in losses.items()}
        served = name if context == night else "old"
        recorder.record_labels(
            0, STRATUM, [(offset, served, losses, context)], "rare" * (offset < 9)
        )
    bucket = take_total(recorder)
    arm = compute_arm_metrics(bucket, ["old", name], "old")[name]
    assert arm.traffic_share == 0.1
    assert arm.served_loss == pytest.approx(0.1, abs=0.05)
    for comparison, expected in [(arm.comparison, 0.34), (arm.by_context[night], -0.2)]:
        assert comparison.difference == pytest.approx(expected, abs=1.5 * comparison.ci95)
        assert comparison.ci95 < 0.1
    assert (arm.by_group["rare"].label_count, arm.by_group["rare"].difference) == (9, None)
    assert list(compute_arm_metrics(bucket, [name], "old", 1)[name].by_context) == ["day"]
    assert compute_arm_metrics(bucket, ["old"], name)["old"].comparison.label_count == 0
