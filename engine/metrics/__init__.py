"""Additive time buckets, and the estimators that read them. Live service and replay share both."""

from armful.engine.metrics.arms import ArmMetrics, LossComparison, compute_arm_metrics
from armful.engine.metrics.buckets import sum_buckets
from armful.engine.metrics.recorder import MetricsRecorder
from armful.engine.metrics.savings import Savings, estimate_savings
from armful.engine.metrics.stratum import Sampling, Stratum
from armful.engine.metrics.totals import Totals, compute_totals

__all__ = [
    "ArmMetrics",
    "LossComparison",
    "MetricsRecorder",
    "Sampling",
    "Savings",
    "Stratum",
    "Totals",
    "compute_arm_metrics",
    "compute_totals",
    "estimate_savings",
    "sum_buckets",
]
