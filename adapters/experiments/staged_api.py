"""`armful.replay_staged`, which the replay command calls for a staged app."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np

from armful.adapters.common.outputs import check_outputs, open_text_output
from armful.adapters.common.terminal import format_count
from armful.adapters.experiments.intervals import compute_mean_margin
from armful.adapters.experiments.settings import build_run_options, override_settings
from armful.adapters.experiments.staged_results import StagedReplay
from armful.adapters.policies.lookup import find_policy, split_name_and_class
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.kernel import SimulatedLease
from armful.adapters.simulation.settings import DEFAULT_DEVICE, SimulationSettings
from armful.adapters.simulation.staged_hindsight import compute_hindsight_costs
from armful.adapters.traces.files import TraceFile
from armful.adapters.traces.staged import (
    StagedTrace,
    describe_unbinned_feedbacks,
    read_staged_traces,
)
from armful.engine.core.validation import convert_to_struct
from armful.engine.sessions.learner import Learner, PolicyType
from armful.engine.staged.app import StagedApp


def replay_staged(
    trace: Any,
    app: StagedApp | Mapping[str, Any],
    policy: str | PolicyType | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    seed: int | None = None,
    seeds: int = 1,
    device: str | None = None,
    label_delay: int = 0,
    label_rate: float = 1.0,
    fleet_learning: bool | None = None,
    loss_range: tuple[float, float] | None = None,
    log: str | os.PathLike[str] | None = None,
) -> StagedReplay:
    """Run a policy over a staged trace: a path or a data frame, of one device or of a fleet.

    `app` has the keys of a staged app's config, and supplies each setting that is None. A round is
    labelled with probability `label_rate`, `label_delay` rounds late. `log` receives a line of
    JSON for each round of the first seed. Best-first and the best plan are each one plan for all
    devices.
    """
    path = trace.path if isinstance(trace, TraceFile) else trace
    source = Path(path) if isinstance(path, str | os.PathLike) else None
    check_outputs([Path(log) if log else None], [source])
    options = build_run_options(
        seeds=seeds, label_delay=label_delay, label_rate=label_rate, device=device
    )
    policy_name, given_class = split_name_and_class(policy)
    staged_app = override_settings(
        app if isinstance(app, StagedApp) else convert_to_struct(app, StagedApp, "key"),
        policy=policy_name,
        params=params,
        seed=seed,
        fleet_learning=fleet_learning,
        loss_range=loss_range,
    )
    policy_class = given_class or find_policy(staged_app.policy)
    problem, device_id = staged_app.build_problem(), options.device or DEFAULT_DEVICE
    # Starting the policy rejects an unsuitable one before a long trace is read.
    warning = Learner[Any, Any](policy_class, staged_app, problem, device_id).policy.caveat()

    traces = read_staged_traces(trace, staged_app, options.device)
    traces = {id_ or device_id: each for id_, each in traces.items()}
    settings = SimulationSettings(label_delay=options.label_delay, label_rate=options.label_rate)
    recorder, results = _RoundRecorder(len(problem.actions), len(traces) > 1), []
    for index in range(options.seeds):
        seeded_app = override_settings(staged_app, seed=staged_app.seed + index)
        with open_text_output(Path(log)) if log and not index else nullcontext() as recorder.log:
            results.append(
                replay_fleet(traces, seeded_app, policy_class, settings, recorder.record_lease)
            )

    all_rounds = _concatenate_traces(list(traces.values()))
    hindsight = compute_hindsight_costs(all_rounds, problem)
    counts = {"action": len(problem.actions), "device": len(traces), "round": len(all_rounds)}
    summary = ", ".join(format_count(count, noun) for noun, count in counts.items())
    notes = [f"Read {summary}; lower is better.", *filter(None, [warning])]
    notes += describe_unbinned_feedbacks(all_rounds, problem)
    if over_budget := [action for action in staged_app.actions if action not in problem.actions]:
        notes.append(f"These actions exceed the budget and never run: {', '.join(over_budget)}.")
    if not hindsight.exact:
        notes.append("There are too many plans to try all, so a better one may exist.")
    ledgers = [ledger for result in results for ledger in result.ledgers.values()]
    costs = np.array([result.cost for result in results])
    mean_runs = recorder.run_counts / options.seeds
    return StagedReplay(
        policy=staged_app.policy,
        rounds=len(all_rounds),
        seeds=options.seeds,
        loss=sum(ledger.loss for ledger in ledgers) / options.seeds,
        spent=sum(ledger.spent for ledger in ledgers) / options.seeds,
        cost=float(costs.mean()),
        margin=compute_mean_margin(costs),
        best_first_cost=hindsight.best_first_cost,
        best_plan_cost=hindsight.best_plan_cost,
        best_plan_exact=hindsight.exact,
        runs=dict(zip(problem.actions, mean_runs.tolist(), strict=True)),
        notes=notes,
    )


def _concatenate_traces(traces: list[StagedTrace]) -> StagedTrace:
    """Return the rounds of all `traces`, which share their feedback codes."""
    if len(traces) == 1:
        return traces[0]
    feedbacks = np.concatenate([trace.feedbacks for trace in traces])
    losses = np.concatenate([trace.losses for trace in traces])
    return StagedTrace(feedbacks, traces[0].names, losses)


class _RoundRecorder:
    """Counts each action's runs, and writes a line per round to `log` if that is set."""

    def __init__(self, action_count: int, names_devices: bool) -> None:
        self.run_counts = np.zeros(action_count)
        self.log: TextIO | None = None
        self._names_devices = names_devices

    def record_lease(self, device: str, lease: SimulatedLease) -> None:
        rounds = lease.rounds
        counts = np.bincount(rounds.actions.ravel() + 1, minlength=len(self.run_counts) + 1)
        self.run_counts += counts[1:]
        if self.log is None:
            return
        labelled = set(lease.observation.offsets.tolist())
        arrays = (rounds.actions, rounds.feedbacks, rounds.losses)
        rows = zip(*(array.tolist() for array in arrays), strict=True)
        for offset, (action_indices, codes, losses) in enumerate(rows):
            actions = [rounds.action_names[index] for index in action_indices if index >= 0]
            start, *feedbacks = (rounds.feedback_names[code] for code in codes if code >= 0)
            line = {
                "round": lease.start + offset,
                "start": start,
                "actions": actions,
                "feedbacks": feedbacks,
                "loss": losses[len(actions) - 1],
                "labelled": offset in labelled,
            }
            if self._names_devices:
                line["device"] = device
            self.log.write(msgspec.json.encode(line).decode() + "\n")
