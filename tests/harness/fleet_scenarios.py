"""Synthetic fleets with 0/1 losses, and a record of what their devices served."""

from collections import Counter, defaultdict

import numpy as np

from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.trace import Trace
from armful.engine.hosting.app import HostingApp


def build_fleet(error_rates, device_count, step_count, seed=0, prefix="device", **trace_fields):
    """Return a trace for each device.

    `error_rates` maps each arm to its error rate, or to one rate for each context. Contexts are
    drawn uniformly at each step.
    """
    rng = np.random.default_rng(seed)
    rates = np.array(np.broadcast_arrays(*map(np.atleast_1d, error_rates.values()))).T
    traces = {}
    for index in range(device_count):
        contexts = rng.integers(len(rates), size=step_count)
        losses = 1.0 * (rng.random((step_count, len(error_rates))) < rates[contexts])
        fields = dict(trace_fields)
        if len(rates) > 1:
            names = ("", *(f"context{context}" for context in range(len(rates))))
            fields |= {"contexts": contexts + 1, "context_names": names}
        traces[f"{prefix}{index}"] = Trace(tuple(error_rates), losses, **fields)
    return traces


class FleetRun:
    """One replay of `auto`. `settings` has fields of `SimulationSettings` and of `HostingApp`."""

    def __init__(self, traces, **settings):
        self.traces, self.arms = traces, next(iter(traces.values())).arms
        fields = SimulationSettings.__struct_fields__
        simulation = {name: settings.pop(name) for name in fields if name in settings}
        app = HostingApp(**{"arms": self.arms, **settings})
        self.served = {device: np.empty(len(trace), int) for device, trace in traces.items()}
        self.leases = defaultdict(list)
        policy = find_policy(app.policy)
        self.result = replay_fleet(
            traces, app, policy, SimulationSettings(**simulation), self._record_lease
        )

    def _record_lease(self, device, lease):
        self.served[device][lease.start : lease.start + lease.steps] = lease.served
        self.leases[device].append(lease)

    def get_shares(self, start=0, stop=None, prefix=""):
        """Return each arm's share of steps `start` to `stop`, on devices with the id `prefix`."""
        served = [
            arms[start:stop] for device, arms in self.served.items() if device.startswith(prefix)
        ]
        shares = np.bincount(np.concatenate(served)) / sum(map(len, served))
        return Counter(dict(zip(self.arms, shares.tolist(), strict=False)))

    def get_error_rate(self, start=0, stop=None, prefix=""):
        """Return the mean served loss over the same steps as `get_shares`."""
        losses = [
            self.traces[device].losses[np.arange(len(arms)), arms][start:stop]
            for device, arms in self.served.items()
            if device.startswith(prefix)
        ]
        return np.concatenate(losses).mean()
