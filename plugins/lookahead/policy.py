"""The default staged policy: learn the transition model, and plan over the rest of the round.

A device follows the plan that is optimal under the estimates. Exploration is Thompson sampling
expressed as quotas: an action is run in a state about as often as the optimal plans of posterior
draws would run it there. So a device whose lease has expired follows the best plan, not a draw.
"""

from collections import deque
from typing import Any

import numpy as np

from armful import ArmChange, Floats, Ints, Now, Path, Plan, Rule, StagedObservation, StagedPolicy
from armful.plugins.lookahead.fleet_statistics import encode_counts, pool_counts
from armful.plugins.lookahead.follow_ups import FollowUps
from armful.plugins.lookahead.model import OutcomeCounts, TransitionGraph
from armful.plugins.lookahead.solver import Solution, solve_plan
from armful.plugins.lookahead.statistics import DiscountedStatistics

_MIN_LEASE_ROUNDS, _TYPICAL_LEASE_ROUNDS, _MAX_LEASE_ROUNDS = 16, 1000, 4000
_FORCED_EXPLORATION_INTERVAL = 500
_OFF_PLAN_QUOTA = 4
# Rules for off-plan paths are added only while the plan has fewer rules than this.
_OFF_PLAN_RULE_LIMIT = 2000


class Lookahead(StagedPolicy):
    """Plans over the remaining stages and budget, learns as a fleet, and follows drift."""

    state_version = 2
    max_open_leases = 8

    @classmethod
    def migrate_state(cls, version: int, attributes: dict[str, Any]) -> dict[str, Any]:
        graph_fields = vars(attributes["model"])
        graph_fields["state_group_ids"] = graph_fields.pop("kin")
        return {
            "rng": attributes["rng"],
            "graph": TransitionGraph(**graph_fields),
            "statistics": attributes["memory"],
            "follow_ups": _create_follow_ups(len(attributes["memory"].moments)),
            "retained_window": attributes["kept"],
            "first_round": attributes["since"],
            "explanation": attributes["reason"],
        }

    def start(self) -> None:
        self.graph = TransitionGraph()
        self.statistics = DiscountedStatistics(np.zeros((len(self.problem.actions), 3)))
        self.follow_ups = _create_follow_ups(len(self.problem.actions))
        self.retained_window: int | None = None
        """The rounds that were retained, if drift was detected since the last decision."""
        self.first_round = 0
        """The earliest round that the statistics cover."""
        self.explanation = ""

    def observe(self, observation: StagedObservation) -> None:
        if transitions := observation.tallies():
            outcomes = [(each.ran, each.feedback, each.action, each.gave) for each in transitions]
            indices = self.graph.index_outcomes(outcomes, self.problem)
            counts = np.array([each.count for each in transitions], np.float64)
            losses = np.array([each.loss for each in transitions])
            window = self.statistics.update(observation, indices, counts, losses, self.graph.cells)
            if window:
                self.retained_window, self.follow_ups.sums[:] = window, 0.0
            tallied = dict(zip(outcomes, indices.tolist(), strict=True))
            self.follow_ups.update(observation, self.graph, tallied)

    def get_fleet_statistics(self) -> dict[str, Floats]:
        return encode_counts(self.graph, self._stack_statistics(), self.problem)

    def decide(self, now: Now) -> Plan:
        if self.retained_window:
            self.first_round = max(self.first_round, now.step - self.retained_window)
            self.retained_window = None
        data = OutcomeCounts(self.graph, self.statistics.counts[-1], self.statistics.losses[-1])
        if now.fleet is not None:
            own = self._stack_statistics()
            data = pool_counts(self.graph, own, now.fleet, self.problem) or data
        graph, actions = data.graph, self.problem.actions
        # A lease must be long enough to change the estimates, which takes longer in a large graph.
        max_steps = min(max(_TYPICAL_LEASE_ROUNDS, len(graph.outcomes)), _MAX_LEASE_ROUNDS)
        steps = min(_MIN_LEASE_ROUNDS + (now.step - self.first_round) // 16, max_steps)
        if () not in graph.states:
            self.explanation = "no labelled rounds yet; exploring every action"
            return Plan([Rule((), None, actions[0], dict.fromkeys(actions, 4))], steps)
        weights = self.statistics.compute_sample_weights(graph.cells)
        solution = solve_plan(data, weights, self.rng)
        rules = self._build_rules(graph, solution, self._draw_quotas(data, solution, steps))
        self.explanation = (
            f"first action: {rules[0].next}; expected cost {solution.cost:.3g} per round, "
            f"estimated from round {self.first_round} on"
        )
        if data.graph is not self.graph:
            self.explanation += " and from the fleet"
        return Plan(rules, steps)

    def _stack_statistics(self) -> Floats:
        """Return a row per outcome: its count, its total loss and its flattened follow-ups."""
        follow_ups = self.follow_ups.expand(self.graph).reshape(-1, 2 * len(self.problem.actions))
        return np.column_stack([self.statistics.counts[-1], self.statistics.losses[-1], follow_ups])

    def _draw_quotas(self, data: OutcomeCounts, solution: Solution, steps: int) -> Ints:
        is_alternative = np.isfinite(data.graph.prices) & (
            np.arange(len(self.problem.actions)) != solution.choices[:, None]
        )
        # One lease adds at most half to a cell's samples, since the first few may rule it out.
        max_quotas = (2 + solution.samples / 2) / data.device_count
        # Thompson sampling explores more than is optimal, and more so with many devices at once.
        expected_quotas = np.minimum(steps * solution.demand / data.device_count**0.25, max_quotas)
        # A round that exploration has taken off the plan explores further at little extra cost.
        expected_quotas += _OFF_PLAN_QUOTA * solution.support * (solution.visits[:, None] == 0)
        # An action that improves while it is never run shows no drift, so force some exploration.
        forced = is_alternative * solution.visits[:, None] / (1 + solution.samples)
        forced_round_count = steps / _FORCED_EXPLORATION_INTERVAL / data.device_count
        expected_quotas += forced * (forced_round_count / max(forced.sum(), 1e-300))
        quotas: Ints = (expected_quotas + self.rng.random(expected_quotas.shape)).astype(np.int64)
        quotas *= is_alternative
        return quotas

    def _build_rules(self, graph: TransitionGraph, solution: Solution, quotas: Ints) -> list[Rule]:
        """Return the rules of the plan's paths, then those of the paths that exploration takes."""
        actions, states = self.problem.actions, graph.states
        names = (*actions, None)
        choices = [names[choice] for choice in solution.choices.tolist()]
        sample_counts = solution.samples.sum(axis=1).tolist()
        explore: dict[int, dict[str, int]] = {}
        cells = zip(np.argwhere(quotas).tolist(), quotas[quotas > 0].tolist(), strict=True)
        for (state, index), quota in cells:
            explore.setdefault(state, {})[actions[index]] = quota
        rules, paths, off_plan_paths = list[Rule](), deque[Path]([()]), deque[Path]()
        while paths or (off_plan_paths and len(rules) < _OFF_PLAN_RULE_LIMIT):
            ran = (paths or off_plan_paths).popleft()
            # An unseen feedback is treated as the most frequent one, until the next plan.
            default = choices[max(states[ran].values(), key=sample_counts.__getitem__)]
            specific_rules = [
                Rule(ran, feedback, choices[state], explore.get(state, {}))
                for feedback, state in states[ran].items()
                if choices[state] != default or state in explore
            ]
            rules += [Rule(ran, None, default), *specific_rules]
            planned = {default, *(rule.next for rule in specific_rules)}
            explored = {action for rule in specific_rules for action in rule.explore}
            for action in self.problem.offers(ran):
                if (action in planned or action in explored) and (*ran, action) in states:
                    (paths if action in planned else off_plan_paths).append((*ran, action))
        return rules

    def adapt(self, change: ArmChange) -> None:
        """Retain the statistics of every path that is still possible and has the same bins."""
        problem, old = self.problem, self.statistics
        pairs = zip(problem.actions, change.previous, strict=True)
        unchanged = {action for action, old_index in pairs if old_index is not None}
        retained = {
            (ran, feedback, action, next_feedback): index
            for (ran, feedback, action, next_feedback), index in self.graph.outcomes.items()
            if unchanged.issuperset((*ran, action)) and action in problem.offers(ran)
        }
        self.graph, columns = TransitionGraph(), list(retained.values())
        self.graph.index_outcomes(list(retained), problem)
        self.statistics = DiscountedStatistics(
            change.carry(old.moments, 0.0), old.counts[:, columns], old.losses[:, columns]
        )
        self.follow_ups = _create_follow_ups(len(problem.actions))
        self.retained_window = _MIN_LEASE_ROUNDS  # short leases again, to explore what is new

    def explain(self) -> str:
        return self.explanation


def _create_follow_ups(action_count: int) -> FollowUps:
    return FollowUps(np.zeros((0, action_count, 2)))
