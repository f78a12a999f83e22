"""A simulated staged device: it follows each plan over the trace's rows, in compiled code."""

from typing import Any

import numpy as np

from armful.adapters.simulation.compilation import compile_loop
from armful.adapters.simulation.kernel import SimulatedLease
from armful.adapters.simulation.label_sampling import LabelSampling
from armful.adapters.simulation.observations import select_rows
from armful.adapters.traces.staged import Codes, StagedTrace
from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.ledger import Ledger
from armful.engine.protocol.plan_executor import NO_RULE, STOP, choose_action, select_rule
from armful.engine.staged.observation import StagedObservation, renumber_feedbacks
from armful.engine.staged.plan import Plan
from armful.engine.staged.problem import StagedProblem

_ANY_FEEDBACK = -1
_EVERY_ROUND = LabelSampling()


class StagedKernel:
    """The trace's actions are the problem's, in the same order."""

    hosted: tuple[int, ...] = ()

    def __init__(
        self, trace: StagedTrace, problem: StagedProblem, sampling: LabelSampling = _EVERY_ROUND
    ) -> None:
        self.sampling = sampling
        self._index_problem(trace, problem)

    def set_problem(
        self, problem: StagedProblem, change: ArmChange, trace: StagedTrace | None = None
    ) -> None:
        """Continue with `problem`. If its actions differ, `trace` must have the new ones."""
        if trace is None and problem.actions != self._problem.actions:
            raise ValueError("a problem with other actions needs a trace of those actions")
        self._index_problem(self._trace if trace is None else trace, problem)

    def run_lease(
        self, plan: Plan, start: int, step_count: int, seed: int, ledger: Ledger
    ) -> SimulatedLease:
        """Run `step_count` rounds from `start` with the lease's `seed`, and charge `ledger`."""
        problem = self._problem
        actions, feedbacks, losses, last_actions, loss, spent = _run_rounds(
            self._trace.feedbacks[start : start + step_count],
            self._trace.losses[start : start + step_count],
            self._name_indices,
            self._spends,
            self._child_nodes,
            problem.stages,
            *self._encode_rules(plan),
            plan.stop_after_exploring,
            seed,
        )
        ledger.charge_steps(loss, step_count)
        ledger.charge_spending(spent, problem.cost_weight)
        feedbacks, names = renumber_feedbacks(feedbacks, self._feedback_names)
        offsets = np.arange(step_count)
        observation = rounds = StagedObservation(
            plan, start, offsets, actions, feedbacks, losses, problem.actions, names, True
        )
        if self.sampling.rate < 1:
            labelled_offsets = self.sampling.get_labelled_offsets(start, step_count)
            observation = select_rows(rounds, labelled_offsets, final=True)
        return SimulatedLease(plan, start, step_count, observation, last_actions, rounds=rounds)

    def _index_problem(self, trace: StagedTrace, problem: StagedProblem) -> None:
        """Number the actions, the feedbacks and the paths, which become nodes of a tree."""
        self._trace, self._problem = trace, problem
        actions = {None: STOP} | {name: index for index, name in enumerate(problem.actions)}
        self._action_indices = actions
        self._spends = np.array([problem.spends[action] for action in problem.actions])
        self._feedback_names = sorted({name for column in trace.names for name in column})
        name_indices = {name: index for index, name in enumerate(self._feedback_names)}
        self._name_indices = np.zeros((len(trace.names), max(map(len, trace.names))), np.int64)
        for row, column in zip(self._name_indices, trace.names, strict=True):
            row[: len(column)] = [name_indices[name] for name in column]
        codes = [
            {None: _ANY_FEEDBACK} | {name: code for code, name in enumerate(column)}
            for column in trace.names
        ]
        self._nodes = {
            path: (node, codes[actions[path[-1]] + 1 if path else 0])
            for node, path in enumerate(problem.paths)
        }
        self._child_nodes = np.full((len(self._nodes), len(problem.actions)), STOP)
        for path, (node, _) in self._nodes.items():
            if path:
                self._child_nodes[self._nodes[path[:-1]][0], actions[path[-1]]] = node

    def _encode_rules(self, plan: Plan) -> tuple[Ints, Ints]:
        """Return rows of (node, feedback code, action), and rows of (rule, action, quota)."""
        actions, rules, quotas = self._action_indices, list[int](), list[int]()
        for rule in plan.rules:
            node, codes = self._nodes.get(rule.ran) or (0, {})
            if (code := codes.get(rule.feedback)) is not None:  # otherwise it is unreachable
                for action, quota in rule.explore.items():
                    quotas += (len(rules) // 3, actions[action], quota)
                rules += (node, code, actions[rule.next])
        return np.array(rules, np.int64).reshape(-1, 3), np.array(quotas, np.int64).reshape(-1, 3)


@compile_loop
def _run_rounds(
    trace_feedbacks: Codes,
    trace_losses: Floats,
    name_indices: Ints,
    spends: Floats,
    child_nodes: Ints,
    stage_count: int,
    rules: Ints,
    quota_entries: Ints,
    stop_after_exploring: bool,
    seed: int,
) -> tuple[Ints, Ints, Floats, Ints, float, float]:
    """Return each round's actions, feedbacks, losses and last action, the loss and the spending."""
    round_count, (column_count, code_count) = len(trace_losses), name_indices.shape
    # The extra last column is the one that _ANY_FEEDBACK indexes.
    rule_indices = np.full((len(child_nodes), code_count + 1), NO_RULE, np.int32)
    for rule in range(len(rules)):
        rule_indices[rules[rule, 0], rules[rule, 1]] = rule
    quotas: Any = np.zeros((len(rules), len(spends)), np.int32)
    has_quotas = np.zeros(len(rules), np.bool_)
    for rule, action, quota in quota_entries:
        quotas[rule, action], has_quotas[rule] = quota, True
    counts: Any = np.zeros((stage_count, column_count, code_count, len(spends)), np.int32)

    actions = np.full((round_count, stage_count), -1, np.int64)
    feedbacks = np.full((round_count, stage_count + 1), -1, np.int64)
    losses = np.full((round_count, stage_count), np.nan)
    last_actions = np.empty(round_count, np.int64)
    total_loss = spent = 0.0
    for offset in range(round_count):
        node = column = 0
        code = trace_feedbacks[offset, 0]
        feedbacks[offset, 0] = name_indices[0, code]
        for stage in range(stage_count):
            rule = select_rule(rule_indices[node, code], rule_indices[node, _ANY_FEEDBACK])
            if rule == NO_RULE:
                break
            action, is_last = rules[rule, 2], False
            if has_quotas[rule]:
                state_counts = counts[stage, column, code]
                action, is_last = choose_action(
                    action, quotas[rule], state_counts, stop_after_exploring, seed, offset, stage
                )
            if action == STOP:
                break
            node, column = child_nodes[node, action], action + 1
            code = trace_feedbacks[offset, column]
            actions[offset, stage] = action
            feedbacks[offset, stage + 1] = name_indices[column, code]
            losses[offset, stage] = trace_losses[offset, action]
            spent += spends[action]
            if node == STOP or is_last:
                break
        last_actions[offset] = column - 1
        total_loss += trace_losses[offset, column - 1]
    return actions, feedbacks, losses, last_actions, total_loss, spent
