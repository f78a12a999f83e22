"""Replaying one device's staged trace."""

from collections.abc import Callable

from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import DEFAULT_DEVICE, SimulationSettings
from armful.adapters.traces.staged import StagedTrace
from armful.engine.core.ledger import Ledger
from armful.engine.sessions.learner import PolicyType
from armful.engine.staged.app import StagedApp
from armful.engine.staged.observation import StagedObservation


def replay_rounds(
    trace: StagedTrace,
    app: StagedApp,
    policy: PolicyType,
    *,
    device: str = DEFAULT_DEVICE,
    label_delay: int = 0,
    on_lease: Callable[[StagedObservation], None] | None = None,
) -> Ledger:
    """Run `policy` with one seed on one `device`, with labels `label_delay` rounds late.

    `on_lease` receives all rounds of each lease, whether or not their labels are due.
    """
    callback = None if on_lease is None else lambda _, lease: on_lease(lease.rounds)
    settings = SimulationSettings(label_delay=label_delay)
    return replay_fleet({device: trace}, app, policy, settings, callback).ledgers[device]
