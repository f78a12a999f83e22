"""A simulated hosting device: it loads arms, follows serve rules and reveals labels."""

import numpy as np

from armful.adapters.simulation.hosting_loop import FIRST_SCORE, NO_LABEL, serve_lease
from armful.adapters.simulation.kernel import SimulatedLease
from armful.adapters.simulation.label_sampling import LabelSampling
from armful.adapters.traces.trace import Trace
from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.ledger import Ledger
from armful.engine.hosting.decision import Decision, Observation
from armful.engine.hosting.problem import Problem
from armful.engine.protocol.errors import ArmfulError

_EMPTY_INDICES = np.empty(0, np.int64)
_EVERY_STEP = LabelSampling()


class HostingKernel:
    """The problem's arms are matched to the trace's columns by name."""

    def __init__(
        self,
        trace: Trace,
        problem: Problem,
        sampling: LabelSampling = _EVERY_STEP,
        observes_hosted: bool = True,
        block_steps: int | None = None,
    ) -> None:
        """`block_steps` is the least number of rows to read from `trace` at once.

        Without `observes_hosted`, a label reveals only the served arm's loss.
        """
        self.sampling = sampling
        self.hosted: tuple[int, ...] = ()
        self._observes_hosted = observes_hosted
        self._block_steps = block_steps or trace.block_steps
        self._hosted_columns: tuple[int, ...] = ()
        self._hosted_column_array = _EMPTY_INDICES
        self._table = np.zeros((1, FIRST_SCORE))
        self._table_rows: dict[str, int] = {}
        # A label that is due after the end of the trace never arrives, whatever the exact delay.
        queue_length = min(sampling.delay, len(trace))
        self._queued_keys = np.full((queue_length, 1), NO_LABEL)
        self._queued_losses = np.empty((queue_length, 0))
        self._set_trace(trace)
        self._set_columns(problem)

    def set_problem(self, problem: Problem, change: ArmChange, trace: Trace | None = None) -> None:
        """Continue with `problem`, and with another `trace` if one is given."""
        kept = [arm for arm in map(change.renumber, self.hosted) if arm is not None]
        if trace is not None:
            self._set_trace(trace)
            self._queued_keys[:, 0] = NO_LABEL
        self._set_columns(problem)
        # Carried scores are matched by column, and columns differ between traces.
        columns = [change.renumber(arm) for arm in self.hosted]
        self._hosted_column_array = np.array(
            [-1 if arm is None else self._columns[arm] for arm in columns], np.int64
        )
        self.hosted, self._hosted_columns = problem.select_feasible_arms(kept), ()

    def run_lease(
        self, decision: Decision, start: int, step_count: int, seed: int, ledger: Ledger
    ) -> SimulatedLease:
        """Serve `step_count` steps from `start` with the lease's `seed`, and charge `ledger`."""
        previous_columns, previous_table = self._hosted_column_array, self._table
        is_unchanged = decision.arms == self.hosted and self._hosted_columns
        switching_cost = 0.0 if is_unchanged else self._load_arms(tuple(decision.arms), ledger)
        context_rows = self._build_serve_table(decision)
        if start + step_count > self._window_end:
            self._read_window(start, step_count)
        first_row = start - self._window_start
        offsets = self.sampling.get_labelled_offsets(start, step_count)
        label_count = len(offsets)
        served = np.empty(step_count, np.int64)
        losses = np.empty((label_count, len(self.hosted)))
        contexts, served_slots = np.empty(label_count, np.int64), np.empty(label_count, np.int64)
        loss = serve_lease(
            self._window_losses,
            self._window_contexts,
            first_row,
            offsets,
            self._observes_hosted,
            self._hosted_column_array,
            self._table,
            previous_columns,
            previous_table,
            context_rows,
            seed,
            start,
            self._queued_keys,
            self._queued_losses,
            self._scratch,
            served,
            losses,
            contexts,
            served_slots,
        )
        ledger.charge_steps(loss, step_count)
        feedback_offsets = feedback_contexts = _EMPTY_INDICES
        feedback = self._empty_feedback
        if decision.full_feedback_at:
            rows = self._request_feedback(decision, offsets, step_count, ledger)
            feedback_offsets, feedback_contexts = offsets.take(rows), contexts.take(rows)
            feedback = self._window_losses.take(feedback_offsets + first_row, axis=0)
            if self._feedback_columns is not None:
                feedback = feedback.take(self._feedback_columns, axis=1)
        observation = Observation(
            decision,
            start,
            offsets,
            losses,
            feedback_offsets,
            feedback,
            True,
            self._trace.context_names,
            contexts,
            feedback_contexts,
            served_slots,
        )
        return SimulatedLease(
            decision, start, step_count, observation, served, self._hosted_columns, switching_cost
        )

    def _set_trace(self, trace: Trace) -> None:
        self._trace = trace
        self._context_indices = {name: index for index, name in enumerate(trace.context_names)}
        self._shared_rows = np.zeros(len(trace.context_names), np.int64)
        self._window_start = self._window_end = 0

    def _set_columns(self, problem: Problem) -> None:
        self._problem = problem
        self._columns: list[int] | range = range(len(problem.arms))
        self._feedback_columns = None
        if problem.arms != self._trace.arms:
            columns = {name: column for column, name in enumerate(self._trace.arms)}
            if missing := [name for name in problem.arms if name not in columns]:
                raise ArmfulError(f"The trace has no column for the arm {missing[0]!r}.")
            self._columns = [columns[name] for name in problem.arms]
            self._feedback_columns = np.array(self._columns)
        self._empty_feedback = np.empty((0, len(problem.arms)))
        slot_count = problem.max_capacity + (problem.fallback_arm is not None)
        self._scratch = np.empty(slot_count)
        if (added_count := slot_count - self._queued_losses.shape[1]) > 0:
            padding = np.full((len(self._queued_keys), added_count), NO_LABEL)
            self._queued_keys = np.hstack([self._queued_keys, padding])
            self._queued_losses = np.hstack([self._queued_losses, padding])

    def _load_arms(self, arms: tuple[int, ...], ledger: Ledger) -> float:
        """Host `arms`, and return the cost of the downloads."""
        problem, total_cost = self._problem, 0.0
        for arm in arms:
            if arm not in self.hosted and arm != problem.fallback_arm:
                ledger.charge_switch(problem.switch_costs[arm])
                total_cost += problem.switch_costs[arm]
        self.hosted = self._hosted_columns = arms
        if self._feedback_columns is not None:
            self._hosted_columns = tuple(map(self._columns.__getitem__, arms))
        self._hosted_column_array = np.array(self._hosted_columns)
        return total_cost

    def _build_serve_table(self, decision: Decision) -> Ints:
        """Set the serve table for `decision`, and return each context's row in it."""
        rule = decision.serve
        rows = [(rule.rate, rule.decay, rule.carry, 0, *rule.scores)]
        context_rows, table_rows = self._shared_rows, {}
        if decision.serve_by_context:
            context_rows = context_rows.copy()
            for name, rule in decision.serve_by_context.items():
                if (context := self._context_indices.get(name)) is not None:
                    context_rows[context] = table_rows[name] = len(rows)
                    previous_row = self._table_rows.get(name, 0)
                    rows.append((rule.rate, rule.decay, rule.carry, previous_row, *rule.scores))
        self._table, self._table_rows = np.array(rows, np.float64), table_rows
        return context_rows

    def _read_window(self, start: int, step_count: int) -> None:
        trace, stop = self._trace, start + max(step_count, self._block_steps)
        self._window_losses: Floats = np.ascontiguousarray(trace.losses[start:stop], np.float64)
        self._window_contexts = _EMPTY_INDICES
        if trace.contexts is not None:
            self._window_contexts = np.array(trace.get_contexts(start, stop), np.int64)
        self._window_start, self._window_end = start, start + len(self._window_losses)
        if len(self._window_losses) < step_count:
            raise IndexError(f"step {start + step_count} is past the end of the trace")

    def _request_feedback(
        self, decision: Decision, labelled_offsets: Ints, step_count: int, ledger: Ledger
    ) -> Ints:
        """Charge the requested full feedback, and return its indices in `labelled_offsets`.

        A step with no label has no losses to buy.
        """
        rows = np.array([at for at in decision.full_feedback_at if at < step_count], np.int64)
        if len(labelled_offsets) < step_count:
            first = labelled_offsets.searchsorted(rows)
            rows = first[labelled_offsets.searchsorted(rows, "right") > first]
        for _ in range(len(rows)):
            ledger.charge_feedback(self._problem.feedback_cost or 0.0)
        return rows
