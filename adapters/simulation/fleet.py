"""Replaying the traces of a fleet in time order, with the engine's own fleet aggregator."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush
from typing import Any

from msgspec import Struct

from armful.adapters.simulation.device import DeviceSimulator
from armful.adapters.simulation.hosting_kernel import HostingKernel
from armful.adapters.simulation.kernel import Kernel, SimulatedLease
from armful.adapters.simulation.label_sampling import LabelSampling
from armful.adapters.simulation.label_schedule import DelayedLabels
from armful.adapters.simulation.savings_meter import FleetMetrics, SavingsMeter
from armful.adapters.simulation.settings import DEFAULT_SETTINGS, SimulationSettings
from armful.adapters.simulation.staged_kernel import StagedKernel
from armful.engine.core.app import App
from armful.engine.core.buckets import Metrics
from armful.engine.core.fleet import Contribution
from armful.engine.core.fleet_aggregator import FleetAggregator
from armful.engine.core.ledger import Ledger
from armful.engine.core.policy import BasePolicy
from armful.engine.hosting.app import HostingApp
from armful.engine.metrics import Savings, estimate_savings
from armful.engine.sessions.learner import Learner, PolicyType

FleetLeaseCallback = Callable[[str, SimulatedLease], None]
"""Called with a device's id and each of its leases, before the policy observes the lease."""


class FleetResult(Struct, frozen=True):
    ledgers: dict[str, Ledger]
    """By device. Unlike a live ledger, each counts the loss of unlabelled steps too."""
    metrics: Metrics
    """What a live engine would have recorded from the labels. Empty without a default arm."""

    @property
    def cost(self) -> float:
        """The total over the devices."""
        return sum(ledger.cost for ledger in self.ledgers.values())

    @property
    def steps(self) -> int:
        """The total over the devices."""
        return sum(ledger.steps for ledger in self.ledgers.values())

    @property
    def savings(self) -> Savings | None:
        """What a live engine would report. None without a default arm."""
        return estimate_savings(self.metrics) if self.metrics else None


def replay_fleet(
    traces: Mapping[str, Any],
    app: App,
    policy: PolicyType,
    settings: SimulationSettings = DEFAULT_SETTINGS,
    on_lease: FleetLeaseCallback | None = None,
) -> FleetResult:
    """Run `policy` with one seed on `traces`, a `Trace` or a `StagedTrace` for each device id."""
    return FleetSimulator(traces, app, policy, settings, on_lease).run()


class _ActiveDevice(Struct):
    id: str
    trace: Any
    simulator: DeviceSimulator
    app_index: int
    end: int
    """The device's step count at the next config change, or else at the end of its trace."""
    contribution: Contribution | None = None


class FleetSimulator:
    """A decision sees the contributions of the other devices' decisions at earlier fleet steps.

    Decisions at the same fleet step are simultaneous, so the order of the devices has no effect.
    """

    def __init__(
        self,
        traces: Mapping[str, Any],
        app: App,
        policy: PolicyType,
        settings: SimulationSettings = DEFAULT_SETTINGS,
        on_lease: FleetLeaseCallback | None = None,
    ) -> None:
        self._traces, self._policy, self._settings = traces, policy, settings
        self._on_lease = on_lease
        self._apps = [app, *(changed for _, changed in settings.config_changes)]
        self._change_steps = [step for step, _ in settings.config_changes]
        self._has_default_arm = any(getattr(each, "default_arm", None) for each in self._apps)
        self._shares_statistics = (
            len(traces) > 1
            and app.fleet_learning
            and policy.get_fleet_statistics is not BasePolicy.get_fleet_statistics
        )
        self._metrics = FleetMetrics()
        self._ledgers: dict[str, Ledger] = {}

    def run(self) -> FleetResult:
        """Run every device to the end of its trace."""
        if self._shares_statistics:
            self._run_interleaved()
        else:
            for device_id in self._traces:
                self._run_alone(device_id)
        ledgers = {device_id: self._ledgers[device_id] for device_id in self._traces}
        return FleetResult(ledgers, self._metrics.compute_total())

    def _run_alone(self, device_id: str) -> None:
        device = self._start_device(device_id)
        step_count = len(device.trace)
        while device.simulator.step < step_count:
            self._advance_device(device, None)
        device.simulator.deliver_labels()

    def _run_interleaved(self) -> None:
        aggregator = FleetAggregator()
        active: dict[str, _ActiveDevice] = {}
        queue = [(_get_fleet_step(trace, 0), id_) for id_, trace in self._traces.items()]
        heapify(queue)
        while queue:
            fleet_step, decided = queue[0][0], []
            while queue and queue[0][0] == fleet_step:
                device_id = heappop(queue)[1]
                if device_id not in active:
                    active[device_id] = self._start_device(device_id)
                self._advance_device(active[device_id], aggregator)
                decided.append(active[device_id])
            for device in decided:
                contribution = device.simulator.learner.get_contribution()
                aggregator.update(device.contribution, contribution)
                device.contribution = contribution
                if (step := device.simulator.step) < len(device.trace):
                    heappush(queue, (_get_fleet_step(device.trace, step), device.id))
                else:
                    active.pop(device.id).simulator.deliver_labels()

    def _advance_device(self, device: _ActiveDevice, aggregator: FleetAggregator | None) -> None:
        simulator, fleet = device.simulator, None
        if simulator.step == device.end:
            device.app_index, device.end = self._find_app(device.trace, simulator.step)
            problem = self._build_problem(device.id, device.app_index)
            if problem != simulator.learner.problem:
                simulator.change_problem(problem)
        if aggregator and aggregator.device_count > (device.contribution is not None):
            arms = simulator.learner.problem.arm_keys
            fleet = aggregator.get_statistics(arms, device.contribution)
        lease = simulator.advance_lease(fleet, device.end)
        if self._on_lease:
            self._on_lease(device.id, lease)

    def _start_device(self, device_id: str) -> _ActiveDevice:
        trace, settings = self._traces[device_id], self._settings
        app_index, end = self._find_app(trace, 0)
        app, problem = self._apps[app_index], self._build_problem(device_id, app_index)
        learner: Learner[Any, Any] = Learner(self._policy, app, problem, device_id)
        # The serve rule's draws use the low half of the seed.
        sampling = LabelSampling(learner.seed >> 32, settings.label_rate, settings.label_delay)
        group, meter = getattr(trace, "group", ""), None
        kernel: Kernel
        if isinstance(app, HostingApp):
            # Devices that run together divide the memory that one would use alone.
            sharing_count = len(self._traces) if self._shares_statistics else 1
            block_steps = max(1, trace.block_steps // sharing_count)
            observes_hosted = settings.observe == "hosted"
            kernel = HostingKernel(trace, problem, sampling, observes_hosted, block_steps)
        else:
            kernel = StagedKernel(trace, problem, sampling)
        if self._has_default_arm:
            may_override, labelled_end = self._policy.allows_holdout, len(trace) - sampling.delay
            meter = SavingsMeter(self._metrics, learner.seed, group, may_override, labelled_end)
        simulator = DeviceSimulator(kernel, learner, DelayedLabels(sampling.delay), group, meter)
        self._ledgers[device_id] = simulator.ledger
        return _ActiveDevice(device_id, trace, simulator, app_index, end)

    def _find_app(self, trace: Any, step: int) -> tuple[int, int]:
        """Return the index of the app at a device's `step`, and the step at which it ends."""
        index = bisect_right(self._change_steps, _get_fleet_step(trace, step))
        if index == len(self._change_steps):
            return index, len(trace)
        steps, change_step = range(len(trace)), self._change_steps[index]
        return index, bisect_left(steps, change_step, key=lambda row: _get_fleet_step(trace, row))

    def _build_problem(self, device_id: str, app_index: int) -> Any:
        app = self._apps[app_index]
        if not isinstance(app, HostingApp):
            return app.build_problem()
        return app.build_problem(
            steps=len(self._traces[device_id]),
            memory_mb=self._settings.get_memory_mb(device_id),
            tags=self._settings.tags,
        )


def _get_fleet_step(trace: Any, step: int) -> int:
    if getattr(trace, "fleet_steps", None) is None:
        return int(getattr(trace, "start_step", 0)) + step
    return int(trace.get_fleet_steps(step, step + 1)[0])
