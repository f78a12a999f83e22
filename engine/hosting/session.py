"""The session of a device that hosts models."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import Any

import msgspec
from msgspec import field

from armful.engine.core.policy import Now
from armful.engine.hosting import label_rows
from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.daily_limits import DailyUsage
from armful.engine.hosting.decision import Decision, Observation
from armful.engine.hosting.decision_message import build_decision_message
from armful.engine.hosting.holdout import Holdout
from armful.engine.hosting.label_accounting import LabelAccounting
from armful.engine.hosting.problem import Problem
from armful.engine.hosting.substitute_decision import build_holding_decision, build_pinned_decision
from armful.engine.ports import PolicyResult
from armful.engine.protocol.messages import (
    Hello,
    HostingDecisionMessage,
)
from armful.engine.sessions.app_encoding import decode_app
from armful.engine.sessions.learner import derive_device_seed, derive_lease_seed
from armful.engine.sessions.lease import Lease
from armful.engine.sessions.replies import Replies

_MAX_REMOVED_ARMS = 4096


class HostingSession(LabelAccounting, kw_only=True, tag="hosting"):
    """Builds a device's problem from its hello and the config, and issues its leases."""

    offers_feedback: bool = False
    preloaded_arm: str | None = None
    shadow_arms: list[str] = field(default_factory=list)
    pinned_arms: list[str] = field(default_factory=list)
    daily_usage: DailyUsage = field(default_factory=DailyUsage)
    holdout: Holdout = field(default_factory=Holdout)

    def apply_hello(self, hello: Hello) -> None:
        inventory = self.inventory
        if hello.full_feedback is not None:
            self.offers_feedback = hello.full_feedback
        if hello.memory_mb is not None or hello.is_complete:
            self.memory_mb = hello.memory_mb
        if hello.tags is not None or hello.is_complete:
            self.tags = tuple(sorted(set(hello.tags or ())))
        inventory.reports_loads = hello.reports_loads or inventory.reports_loads
        if hello.arms is not None:
            inventory.charged = self._select_known_arms(hello.arms)
            if self.problem is None:
                inventory.requested = inventory.charged
            if not self.last_seen and inventory.charged:
                self.preloaded_arm = inventory.charged[0]

    def apply_config(self, config: bytes) -> None:
        previous_app, inventory = self.app, self.inventory
        super().apply_config(config)
        arms, previous_arms = self.app.arms_by_name, previous_app.arms_by_name
        costs = self.removed_arms | {
            arm: previous_app.get_switch_cost(arm) for arm in previous_arms
        }
        changed = {
            name
            for name, arm in arms.items()
            if name in costs
            and (name not in previous_arms or previous_arms[name].version != arm.version)
        }
        removed = [(name, cost) for name, cost in costs.items() if name not in arms]
        self.removed_arms = dict(removed[-_MAX_REMOVED_ARMS:])
        first_ids = self.first_decision_ids | dict.fromkeys(sorted(changed), self.decision_id + 1)
        self.first_decision_ids = {name: first_ids[name] for name in first_ids if name in arms}
        inventory.requested = [a for a in inventory.requested if a in arms and a not in changed]
        inventory.charged = [arm for arm in inventory.charged if arm not in changed]
        inventory.record_loaded([*inventory.retry_times, *inventory.retry_delays])
        self.set_pinned_arms(self.pinned_arms)
        self.label_error = ""

    def apply_timeout(self, now: float) -> bool:
        self.inventory.remove_expired_exclusions(now)
        return super().apply_timeout(now) or self._has_problem_changed(now)

    def set_pinned_arms(self, arms: Sequence[str]) -> None:
        self.pinned_arms = self._select_known_arms(arms)

    def reset_learning(self, epoch: str) -> None:
        super().reset_learning(epoch)
        self.holdout, self.context_indices = Holdout(), {}

    @property
    def deadline(self) -> float | None:
        deadline = super().deadline
        if self.inventory.retry_times and not self.retired:
            return min(deadline or inf, *self.inventory.retry_times.values())
        return deadline

    def _select_known_arms(self, names: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name in self.app.arms_by_name]

    def build_problem(self, now: float) -> Problem:
        return _build_shared_problem(
            self.config,
            self.offers_feedback,
            self.inventory.get_excluded_arms(now),
            self.memory_mb,
            self.tags,
            self.preloaded_arm,
            self.status.protocol >= 2,
        )

    def build_observation(self, lease: Lease[Decision], is_final: bool) -> Observation:
        assert self.problem
        context_names = ("", *self.context_indices)
        arm_count = len(self.problem.arms)
        observation = label_rows.build_observation(lease, arm_count, context_names, is_final)
        if self.problem.default_arm is not None:
            self.holdout.observe(observation)
        return observation

    def build_now(self, problem: Problem) -> Now | None:
        if _select_arms(self.pinned_arms, problem):
            return None
        hosted = _select_arms(self.inventory.requested, problem)
        return Now(self.step, hosted, group=self.status.group)

    def build_substitute_decision(self, previous: Decision | None, problem: Problem) -> Decision:
        if pinned := _select_arms(self.pinned_arms, problem):
            self.explanation = ""
            return build_pinned_decision(pinned, problem)
        hosted = _select_arms(self.inventory.requested, problem)
        shadow = [arm for arm in hosted if problem.arms[arm] in self.shadow_arms]
        return build_holding_decision(previous, hosted, shadow, problem)

    def issue_lease(
        self, lease: Lease[Decision], result: PolicyResult | None, now: float, replies: Replies
    ) -> HostingDecisionMessage:
        assert self.problem
        app, problem, inventory = self.app, self.problem, self.inventory
        device_seed = derive_device_seed(app.seed, self.device)
        decision = self._apply_overrides(lease, bool(result and result.allows_holdout), now)
        lease.decision, lease.steps = decision, decision.steps
        lease.pending_feedback_offsets = list(decision.full_feedback_at)
        self.remaining_label_count = decision.label_limit
        default_arm = problem.default_arm
        if (
            self.decision_id == 1
            and default_arm is not None
            and problem.arms[default_arm] not in inventory.charged
        ):
            replies.metrics.record_default_download(now, problem.switch_costs[default_arm])
        had_shadow_arms = bool(self.shadow_arms)
        self.shadow_arms = [problem.arms[arm] for arm in decision.list_shadow_arms()]
        self._request_arms([problem.arms[arm] for arm in decision.arms], now)
        return build_decision_message(
            decision,
            problem,
            app,
            decision_id=self.decision_id,
            epoch=self.epoch,
            seed=derive_lease_seed(device_seed, self.decision_id),
            fallback=self._get_fallback_arm(),
            memory_mb=self.memory_mb,
            # A protocol 1 device knows a shadow arm only by its score, which `carry` would mask.
            allow_carry=self.status.protocol >= 2 or not (had_shadow_arms or self.shadow_arms),
        )

    def adopt_decision(self, message: bytes, now: float) -> None:
        recorded = msgspec.json.decode(message, type=HostingDecisionMessage)
        self.decision_id = recorded.id
        self._request_arms(recorded.arms, now)

    def reduce_decision(self, decision: Decision | None) -> Decision:
        return Decision(decision.arms, decision.steps) if decision else Decision((), 1)

    def convert_lease(self, lease: Lease[Decision], problem: Problem) -> None:
        assert self.problem
        slots = {}
        for slot, previous_arm in enumerate(lease.decision.arms):
            key = self.problem.arm_keys[previous_arm]
            if (arm := problem.arm_indices.get(key[0])) is not None and problem.arm_keys[
                arm
            ] == key:
                slots[arm] = slot
        label_rows.replace_lease_arms(lease, list(slots), list(slots.values()))
        if problem.arm_keys != self.problem.arm_keys or not slots:
            lease.feedback_rows.clear()

    def get_summary_fields(self) -> dict[str, Any]:
        inventory = self.inventory
        return {
            "arms": [] if self.retired else inventory.requested,
            "hosted": inventory.hosted,
            "shadow": self.shadow_arms,
            "pinned": self.pinned_arms,
            "unloadable": [*inventory.retry_times],
            "memory_mb": self.memory_mb,
            "tags": self.tags,
            "prediction_count": self.prediction_count,
            "unserved_count": self.unserved_count,
            "rejected_label_count": self.rejected_label_count,
            "label_error": self.label_error,
        }

    def _apply_overrides(
        self, lease: Lease[Decision], allows_holdout: bool, now: float
    ) -> Decision:
        """Return the lease's decision after the holdout and the daily caps, and set its stratum."""
        assert self.problem
        problem, seed = self.problem, derive_device_seed(self.app.seed, self.device)
        decision, lease.stratum = self.holdout.apply(
            lease.decision, problem, self.step, seed, allows_holdout
        )
        if not _select_arms(self.pinned_arms, problem):
            hosted = _select_arms(self.inventory.requested, problem)
            limited = self.daily_usage.apply_limits(decision, hosted, problem, self.app, now)
            if limited.arms != decision.arms:
                _, lease.stratum = self.holdout.apply(limited, problem, self.step, seed, False)
            decision = limited
        return decision

    def _request_arms(self, names: list[str], now: float) -> None:
        self.inventory.request_arms(self.decision_id, names)
        self.inventory.remove_expired_exclusions(now)
        if self.app.feedback_cost is not None:
            self.feedback_cost = self.app.feedback_cost


@lru_cache(maxsize=1024)
def _build_shared_problem(
    config: bytes,
    full_feedback: bool,
    excluded_arms: frozenset[str],
    memory_mb: float | None,
    tags: tuple[str, ...],
    preloaded_arm: str | None,
    use_fallback: bool,
) -> Problem:
    app: HostingApp = decode_app(config, HostingApp)[1]
    return app.build_problem(
        full_feedback=full_feedback,
        without=excluded_arms,
        memory_mb=memory_mb,
        tags=tags,
        preloaded=preloaded_arm,
        use_fallback=use_fallback,
    )


def _select_arms(names: Sequence[str], problem: Problem) -> tuple[int, ...]:
    """Return the indices of those of `names` that are in `problem` and fit together."""
    indices = problem.arm_indices
    return problem.select_feasible_arms(indices[name] for name in names if name in indices)
