"""Replaying one device's hosting trace, and the fixed arms that a replay is compared with."""

from collections.abc import Callable, Mapping

import numpy as np

from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.kernel import SimulatedLease
from armful.adapters.simulation.settings import DEFAULT_DEVICE, SimulationSettings
from armful.adapters.traces.trace import Trace
from armful.engine.core.ledger import Ledger
from armful.engine.hosting.app import HostingApp
from armful.engine.sessions.learner import PolicyType


def replay_hosting(
    trace: Trace,
    app: HostingApp,
    policy: PolicyType,
    *,
    device: str = DEFAULT_DEVICE,
    label_delay: int = 0,
    on_lease: Callable[[SimulatedLease], None] | None = None,
) -> Ledger:
    """Run `policy` with one seed on one `device`, with labels `label_delay` steps late."""
    callback = None if on_lease is None else lambda _, lease: on_lease(lease)
    settings = SimulationSettings(label_delay=label_delay)
    return replay_fleet({device: trace}, app, policy, settings, callback).ledgers[device]


def find_best_fixed_arm(trace: Trace, app: HostingApp) -> tuple[str, float]:
    """Return the arm that costs least if it serves all of `trace`, and that cost."""
    return find_best_single_model({DEFAULT_DEVICE: trace}, app)


def find_best_single_model(traces: Mapping[str, Trace], app: HostingApp) -> tuple[str, float]:
    """Return the arm that costs least if it serves all of `traces`, and that cost.

    The cost includes one download on each device.
    """
    arms = next(iter(traces.values())).arms
    costs = len(traces) * np.array([app.get_switch_cost(arm) for arm in arms], np.float64)
    for trace in traces.values():
        costs += trace.totals
    return arms[costs.argmin()], float(costs.min())
