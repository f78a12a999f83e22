"""The session of a device that runs rounds of stages."""

from collections.abc import Sequence
from math import nan

import msgspec
import numpy as np
from msgspec import field
from msgspec.structs import replace

from armful.engine.ports import PolicyResult
from armful.engine.protocol.errors import MessageRejectedError, format_suggestion
from armful.engine.protocol.feedback import (
    MAX_FEEDBACKS,
    START,
    format_feedback_limit_error,
    normalize_feedback,
)
from armful.engine.protocol.plan_executor import PlanExecutor
from armful.engine.protocol.staged_messages import (
    Path,
    Rule,
    Stage,
    StagedDecisionMessage,
    StagedEvent,
)
from armful.engine.sessions.learner import derive_device_seed, derive_lease_seed
from armful.engine.sessions.lease import Lease
from armful.engine.sessions.replies import Replies
from armful.engine.sessions.session import Session
from armful.engine.staged.app import StagedApp
from armful.engine.staged.observation import StagedObservation, renumber_feedbacks
from armful.engine.staged.plan import Plan
from armful.engine.staged.problem import StagedProblem

_MAX_REMOVED_ACTIONS = 1024
_SUBSTITUTE_LEASE_ROUNDS = 500


class StagedSession(
    Session[StagedApp, StagedProblem, Plan, StagedEvent], kw_only=True, tag="staged"
):
    """Validates and accounts for a device's rounds, and issues its plans.

    A lease's row is: each stage's action, the start's and each stage's feedback, each stage's loss.
    """

    app_type = StagedApp
    event_type = StagedEvent

    feedback_codes: dict[str, int] = field(default_factory=dict)
    """Each feedback's number in a lease's rows, in order of first appearance."""
    feedback_codes_by_source: dict[str, dict[str, int]] = field(default_factory=dict)
    """The part of `feedback_codes` that each action, and the start, has produced."""
    removed_actions: dict[str, float] = field(default_factory=dict)
    """The spends of actions that left the config, whose late rounds still count."""
    first_decision_id: int = 0
    """The first decision under the present problem. Earlier ones may have had another budget."""
    first_binned_decision_id: int = 0
    """The first decision under the present bins. Earlier feedbacks have another meaning."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._cached_executor: tuple[Plan, PlanExecutor] | None = None

    def apply_config(self, config: bytes) -> None:
        previous_app = self.app
        super().apply_config(config)
        spends = self.removed_actions | previous_app.actions
        removed = [(name, spend) for name, spend in spends.items() if name not in self.app.actions]
        self.removed_actions = dict(removed[-_MAX_REMOVED_ACTIONS:])
        problem, previous_problem = self.app.build_problem(), previous_app.build_problem()
        if problem != previous_problem:
            self.first_decision_id = self.decision_id + 1
        sources = (START, *(name for name in problem.actions if name in spends))
        if any(problem.bins.get(name) != previous_problem.bins.get(name) for name in sources):
            self.first_binned_decision_id = self.decision_id + 1

    def record_events(
        self, events: Sequence[StagedEvent], lease: Lease[Plan] | None, now: float, replies: Replies
    ) -> bool:
        [event] = events
        if event.stages is None:
            if event.picks is None and event.fault is None:
                raise MessageRejectedError(
                    "bad_event", "An event of a staged app needs `stages` or `picks`."
                )
            return False
        path = tuple(stage.action for stage in event.stages)
        spent = sum(map(self._get_spend, path))
        losses = self._scale_losses(event.stages)
        self._check_limits(event, path, spent)
        feedbacks = self._normalize_feedbacks(event, event.stages)
        if lease and self.problem:
            row = self._build_row(event, lease, self.problem, path, feedbacks, losses)
            if lease.mark_labelled(events):
                return False
            if row:
                self.add_labels(lease, events, [*zip(row)])
        if losses:
            self.ledger.charge_steps(losses[-1])
        self.ledger.charge_spending(spent, self.app.cost_weight)
        return False

    def _build_row(
        self,
        event: StagedEvent,
        lease: Lease[Plan],
        problem: StagedProblem,
        path: Path,
        feedbacks: list[str],
        losses: list[float],
    ) -> list[float]:
        """Return the round's row, or no values if the round is impossible under `problem`."""
        if lease.is_closed:
            has_same_bins = event.decision >= self.first_binned_decision_id
            if not has_same_bins or path[-1] not in problem.offers(path[:-1]):
                return []
        elif violation := self._get_executor(lease.decision).find_violation(path, feedbacks):
            raise MessageRejectedError(
                "off_plan", f"Plan {event.decision} has no such round: {violation}."
            )
        padding = problem.stages - len(path)
        actions = [*map(problem.actions.index, path), *[-1] * padding]
        codes = [*self._encode_feedbacks((START, *path), feedbacks), *[-1] * padding]
        return [*actions, *codes, *(losses or [nan] * len(path)), *[nan] * padding]

    def _get_spend(self, action: str) -> float:
        spend = self.app.actions.get(action, self.removed_actions.get(action))
        if spend is None:
            hint = format_suggestion(action, self.app.actions)
            raise MessageRejectedError(
                "unknown_action", f"This app has no action {action!r}. {hint}"
            )
        return spend

    def _scale_losses(self, stages: list[Stage]) -> list[float]:
        """Return each stage's scaled loss, or no values for a round that has no label."""
        losses = [self.scale_loss(s.loss, s.action) for s in stages if s.loss is not None]
        if 0 < len(losses) < len(stages):
            raise MessageRejectedError("bad_event", "Give a `loss` for every stage, or for none.")
        return losses

    def _check_limits(self, event: StagedEvent, path: Path, spent: float) -> None:
        if len(set(path)) < len(path):
            raise MessageRejectedError("off_plan", "An action may run only once in a round.")
        problem = self.app.build_problem()
        is_current = event.epoch in (None, self.epoch) and event.decision >= self.first_decision_id
        if is_current and path[-1] not in problem.offers(path[:-1]):
            budget = "" if problem.budget is None else f" and spend {problem.budget:g}"
            raise MessageRejectedError(
                "off_plan",
                f"A round may have {problem.stages} stages{budget}, "
                f"and this one has {len(path)} and spends {spent:g}.",
            )

    def _normalize_feedbacks(self, event: StagedEvent, stages: list[Stage]) -> list[str]:
        bins = self.app.build_problem().bins
        try:
            return [
                normalize_feedback(event.start, bins.get(START, ())),
                *(normalize_feedback(s.feedback, bins.get(s.action, ())) for s in stages),
            ]
        except ValueError as error:
            raise MessageRejectedError(
                "bad_feedback", f"This round cannot be read: {error}."
            ) from None

    def _get_executor(self, plan: Plan) -> PlanExecutor:
        if self._cached_executor is None or self._cached_executor[0] is not plan:
            self._cached_executor = plan, PlanExecutor(plan.rules, plan.stop_after_exploring, (), 0)
        return self._cached_executor[1]

    def _encode_feedbacks(self, sources: Path, feedbacks: Sequence[str]) -> list[int]:
        pairs = list(zip(sources, feedbacks, strict=True))
        for source, feedback in pairs:
            known = self.feedback_codes_by_source.get(source, ())
            if len(known) >= MAX_FEEDBACKS and feedback not in known:
                raise MessageRejectedError(
                    "too_many_feedbacks", format_feedback_limit_error(source)
                )
        for source, feedback in pairs:
            code = self.feedback_codes.setdefault(feedback, len(self.feedback_codes))
            self.feedback_codes_by_source.setdefault(source, {})[feedback] = code
        return [self.feedback_codes[feedback] for feedback in feedbacks]

    def build_problem(self, now: float) -> StagedProblem:
        return self.app.build_problem()

    def build_observation(self, lease: Lease[Plan], is_final: bool) -> StagedObservation:
        assert self.problem
        stages = self.problem.stages
        offsets, rows = lease.get_labels(3 * stages + 1)
        is_labelled = np.isfinite(rows[:, -stages])
        codes, losses = rows[is_labelled, :-stages].astype(np.int64), rows[is_labelled, -stages:]
        feedbacks, names = renumber_feedbacks(codes[:, stages:], list(self.feedback_codes))
        return StagedObservation(
            lease.decision,
            lease.start,
            offsets[is_labelled],
            codes[:, :stages],
            feedbacks,
            losses,
            self.problem.actions,
            names,
            is_final,
        )

    def build_substitute_decision(self, previous: Plan | None, problem: StagedProblem) -> Plan:
        rules = (previous and previous.rules) or [Rule((), None, problem.actions[0])]
        plan = Plan([replace(rule, explore={}) for rule in rules], _SUBSTITUTE_LEASE_ROUNDS)
        return problem.validate_decision(plan)

    def issue_lease(
        self, lease: Lease[Plan], result: PolicyResult | None, now: float, replies: Replies
    ) -> StagedDecisionMessage:
        assert self.problem
        has_rows = any(other.unobserved_bytes for other in self.leases.active.values())
        if not has_rows and (self.step == 0 or self.first_decision_id == self.decision_id):
            # No row uses the codes, and new bins must not find the limit already reached.
            self.feedback_codes, self.feedback_codes_by_source = {}, {}
        device_seed = derive_device_seed(self.app.seed, self.device)
        return StagedDecisionMessage(
            id=self.decision_id,
            epoch=self.epoch,
            steps=lease.steps,
            loss_range=self.app.loss_range,
            plan=lease.decision.rules,
            stop_after_exploring=lease.decision.stop_after_exploring,
            actions=self.problem.actions,
            bins=self.problem.bins,
            seed=derive_lease_seed(device_seed, self.decision_id),
        )

    def adopt_decision(self, message: bytes, now: float) -> None:
        recorded = msgspec.json.decode(message, type=StagedDecisionMessage)
        plan = Plan(recorded.plan, recorded.steps, recorded.stop_after_exploring)
        if self.problem != self.build_problem(now):
            self.problem = self.build_problem(now)
            self.leases.active.clear()
        self.decision_id = recorded.id
        self.leases.active[recorded.id] = Lease(plan, plan.steps, self.step, end_time=now)

    def reduce_decision(self, decision: Plan | None) -> Plan:
        return Plan((), decision.steps if decision else 1)

    def convert_lease(self, lease: Lease[Plan], problem: StagedProblem) -> None:
        assert self.problem
        lease.decision = self.reduce_decision(lease.decision)
        if (problem.arm_keys, problem.stages) != (self.problem.arm_keys, self.problem.stages):
            lease.clear_rows()
