"""The baselines of a staged trace: best-first, and the best plan in hindsight."""

from functools import cache

import numpy as np
from msgspec import Struct

from armful.adapters.traces.staged import StagedTrace
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.staged_messages import Path
from armful.engine.staged.problem import StagedProblem

Choices = dict[Path, Ints]
"""By path and feedback code: 0 to stop or else 1 + an index into the allowed actions."""

# These count array cells. Each limit takes one or two seconds.
_MAX_EXACT_WORK = 3e8
_SEARCH_WORK = 2e8
_CALL_WORK = 5000
_SWEEP_COUNT = 4


class Hindsight(Struct, frozen=True):
    """Totals over the rounds."""

    best_first_cost: float
    best_plan_cost: float
    exact: bool
    """False if there were too many plans to prove that the one found is the best."""


def compute_hindsight_costs(
    trace: StagedTrace, problem: StagedProblem, weights: Floats | None = None
) -> Hindsight:
    """Return the costs of the baselines on `trace`. `weights` is each row's number of rounds."""
    rounds = _MergedRounds.merge_rows(trace, problem, weights)
    best_first = rounds.compute_cost(rounds.build_best_first_plan())
    exact = rounds.estimate_exact_work() <= _MAX_EXACT_WORK
    best = (
        rounds.compute_lowest_cost((), np.arange(len(rounds.weights)))
        if exact
        else rounds.search_plans()
    )
    return Hindsight(best_first, min(best, best_first), exact)


class _MergedRounds(Struct):
    """A trace in which rows with equal feedbacks are merged, since no plan distinguishes them."""

    problem: StagedProblem
    feedback_counts: list[int]
    feedbacks: Ints
    """A row for the start and each action, and a column per merged row."""
    weights: Floats
    losses: Floats
    """A row per action, summed."""

    @classmethod
    def merge_rows(
        cls, trace: StagedTrace, problem: StagedProblem, weights: Floats | None
    ) -> "_MergedRounds":
        feedback_counts, groups = list(map(len, trace.names)), np.zeros(len(trace), np.int64)
        for codes, size in zip(trace.feedbacks.T, feedback_counts, strict=True):
            groups = groups * size + codes
            groups = (np.cumsum(np.bincount(groups) > 0) - 1)[groups]
        representatives = np.empty(groups.max() + 1, np.int64)
        representatives[groups] = np.arange(len(trace))
        weights = np.ones(len(trace)) if weights is None else weights
        totals: Floats = np.array(
            [np.bincount(groups, weights * x) for x in (1, *trace.losses.T)], np.float64
        )
        feedbacks = np.ascontiguousarray(trace.feedbacks[representatives].T, np.int64)
        return cls(problem, feedback_counts, feedbacks, totals[0], totals[1:])

    def _get_column(self, ran: Path) -> int:
        return 1 + self.problem.actions.index(ran[-1]) if ran else 0

    def _compute_stop_costs(self, ran: Path, rows: Ints | slice) -> Floats:
        """Return the cost of stopping now or after each next action, with a column per row."""
        stop = self.losses[self._get_column(ran) - 1, rows]
        stop_costs = [stop if ran else np.full_like(stop, 1e200)]  # finite, since it is multiplied
        for action in self.problem.offers(ran):
            loss = self.losses[self._get_column((action,)) - 1, rows]
            stop_costs.append(loss + self.problem.price(action) * self.weights[rows])
        return np.array(stop_costs)

    def _sum_by_feedback(self, ran: Path, rows: Ints | slice, costs: Floats) -> Floats:
        codes, size = (
            self.feedbacks[self._get_column(ran), rows],
            self.feedback_counts[self._get_column(ran)],
        )
        return np.array([np.bincount(codes, row, size) for row in costs])

    def _route_rows(self, ran: Path, rows: Ints, choices: Ints) -> dict[Path, Ints]:
        """Return the rows that `choices` sends to each longer path."""
        chosen = choices[self.feedbacks[self._get_column(ran), rows]]
        offers = enumerate(self.problem.offers(ran), 1)
        return {(*ran, a): part for choice, a in offers if len(part := rows[chosen == choice])}

    def compute_cost(self, plan: Choices) -> float:
        total, reached = 0.0, [(Path(), np.arange(len(self.weights)))]
        for ran, rows in reached:
            if ran:  # the last action's loss replaces the previous action's
                before = self.losses[self._get_column(ran[:-1]) - 1, rows].sum() if ran[1:] else 0.0
                total += self._compute_stop_costs(ran, rows)[0].sum() - before
                total += self.problem.price(ran[-1]) * self.weights[rows].sum()
            if ran in plan:
                reached += self._route_rows(ran, rows, plan[ran]).items()
        return float(total)

    def build_best_first_plan(self) -> Choices:
        """Return FAL's plan, given the true mean of each cell over the rows that reach it."""
        plan, reached = Choices(), {Path(): np.arange(len(self.weights))}
        while reached := {ran: rows for ran, rows in reached.items() if self.problem.offers(ran)}:
            cells: dict[tuple[Path, str | None], Floats] = {}
            for ran, rows in reached.items():
                weights, *costs = self._sum_by_feedback(
                    ran, rows, np.vstack([self.weights[rows], self._compute_stop_costs(ran, rows)])
                )
                for action, cost in zip((None, *self.problem.offers(ran)), costs, strict=True):
                    cells[ran[-1:], action] = cells.get((ran[-1:], action), 0) + np.array(
                        [cost, weights]
                    )
            inner_paths: dict[Path, Ints] = {}
            for ran, rows in reached.items():
                offered = np.array([cells[ran[-1:], a] for a in (None, *self.problem.offers(ran))])
                plan[ran] = (offered[:, 0] / np.maximum(offered[:, 1], 1e-100)).argmin(axis=0)
                inner_paths |= self._route_rows(ran, rows, plan[ran])
            reached = inner_paths
        return plan

    # A plan depends only on the last feedback, so a state's best action depends on which rows
    # reach it. Backward induction terminal_costs ignores that, so this enumerates every routing.

    def compute_lowest_cost(self, ran: Path, rows: Ints) -> float:
        """Return the lowest cost of any plan for `rows` after the actions `ran`."""
        inner_paths = self._get_inner_paths(ran)
        is_terminal = [
            True,
            *((*ran, action) not in inner_paths for action in self.problem.offers(ran)),
        ]
        terminal_costs = self._sum_by_feedback(
            ran, rows, self._compute_stop_costs(ran, rows)[is_terminal]
        ).min(axis=0)
        if not inner_paths:
            return float(terminal_costs.sum())
        subsets = _enumerate_subsets(len(terminal_costs))
        codes = self.feedbacks[self._get_column(ran), rows]
        prices = subsets @ np.bincount(codes, self.weights[rows], len(terminal_costs))
        best = subsets @ terminal_costs
        superset, part = _enumerate_subset_pairs(len(terminal_costs))
        for path in inner_paths:
            if self._get_inner_paths(path):
                after = np.array(
                    [self.compute_lowest_cost(path, rows[s[codes] > 0]) for s in subsets]
                )
            else:
                parts = (rows[codes == code] for code in range(len(terminal_costs)))
                tables = [
                    self._sum_by_feedback(path, p, self._compute_stop_costs(path, p)) for p in parts
                ]
                after = np.tensordot(subsets, np.array(tables), 1).min(axis=1).sum(axis=1)
            after += self.problem.price(path[-1]) * prices
            np.minimum.at(best, superset, best[superset ^ part] + after[part])
        return float(best[-1])

    def _get_inner_paths(self, ran: Path) -> list[Path]:
        """Return the extensions of `ran` by one action that another action may follow."""
        paths = ((*ran, action) for action in self.problem.offers(ran))
        return [path for path in paths if self.problem.offers(path)]

    def estimate_exact_work(self) -> float:
        work: dict[Path, float] = {}
        for ran in reversed(list(self.problem.paths)):
            size = self.feedback_counts[self._get_column(ran)]
            work[ran] = (_CALL_WORK + len(self.weights)) * (2 + len(self.problem.offers(ran)))
            for path in self._get_inner_paths(ran):
                calls = 2.0**size if self._get_inner_paths(path) else 1 + size / 2
                work[ran] = min(work[ran] + calls * work[path] + 100 * 3.0**size, 1e100)
        return work[()]

    def search_plans(self) -> float:
        """Return the lowest cost that coordinate descent finds from several initial plans."""
        rng, sample = np.random.default_rng(0), self
        choice_count = sum(2 + len(offers) for offers in self.problem.paths.values())
        if len(self.weights) > (
            max_rows := max(1000, int(_SEARCH_WORK / _SWEEP_COUNT / choice_count))
        ):
            rows = rng.choice(len(self.weights), max_rows, replace=False)
            parts = self.feedbacks[:, rows], self.weights[rows], self.losses[:, rows]
            sample = _MergedRounds(self.problem, self.feedback_counts, *parts)
        work = _SWEEP_COUNT * choice_count * (len(sample.weights) + _CALL_WORK)
        lowest_cost = np.inf
        for attempt in range(min(max(1, int(_SEARCH_WORK / work)), 50)):
            plan = Choices() if attempt != 1 else self.build_best_first_plan()
            if attempt > 1:
                for ran, offers in self.problem.paths.items():
                    plan[ran] = rng.integers(
                        1 + len(offers), size=self.feedback_counts[self._get_column(ran)]
                    )
            for _ in range(_SWEEP_COUNT):
                sample.improve_plan(plan, (), np.ones(len(sample.weights)))
            lowest_cost = min(lowest_cost, self.compute_cost(plan))
        return lowest_cost

    def improve_plan(self, plan: Choices, ran: Path, reach: Floats) -> Floats:
        """Optimize `plan` after `ran` for rows weighted by `reach`, and return their costs."""
        all_rows, codes = slice(None), self.feedbacks[self._get_column(ran)]
        costs = self._compute_stop_costs(ran, all_rows)
        for choice, action in enumerate(self.problem.offers(ran), 1):
            if self.problem.offers(path := (*ran, action)):
                # Other rows keep a small weight, which decides the states that no row reaches.
                share = np.where(plan[ran] == choice, 1.0, 1e-6)[codes] if ran in plan else 1.0
                after = self.improve_plan(plan, path, reach * share)
                costs[choice] = after + self.problem.price(action) * self.weights
        plan[ran] = self._sum_by_feedback(ran, all_rows, costs * reach).argmin(axis=0)
        return np.take_along_axis(costs, plan[ran][codes][None], axis=0).ravel()


@cache
def _enumerate_subsets(size: int) -> Floats:
    """Return an indicator row for each subset of `size` elements, ordered by bit mask."""
    return (np.arange(2**size)[:, None] >> np.arange(size) & 1).astype(np.float64)


@cache
def _enumerate_subset_pairs(size: int) -> tuple[Ints, Ints]:
    """Return the bit masks of every pair of a set and one of its subsets."""
    superset = part = np.zeros(1, np.int64)
    for bit in 1 << np.arange(size):
        superset, part = (
            np.r_[superset, superset | bit, superset | bit],
            np.r_[part, part, part | bit],
        )
    return superset, part
