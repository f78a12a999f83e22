"""Accounting for the events of a device that hosts models."""

from collections.abc import Iterable, Sequence
from itertools import chain, compress, repeat
from math import nan
from operator import contains, getitem
from typing import Any

from msgspec import field

from armful.engine.hosting import label_rows
from armful.engine.hosting.app import Arm, HostingApp
from armful.engine.hosting.cloud_labels import (
    PredictedStep,
    encode_prediction,
)
from armful.engine.hosting.decision import Decision
from armful.engine.hosting.inventory import ArmInventory
from armful.engine.hosting.problem import Problem
from armful.engine.ports import PendingPrediction
from armful.engine.protocol.errors import (
    MessageRejectedError,
    NoFeasibleArmError,
    format_suggestion,
)
from armful.engine.protocol.messages import (
    MAX_CONTEXTS,
    MAX_OFFSET,
    HostingEvent,
)
from armful.engine.sessions.lease import Lease, get_row_packer
from armful.engine.sessions.replies import Replies
from armful.engine.sessions.session import Session


class HostingAccounting(Session[HostingApp, Problem, Decision, HostingEvent], kw_only=True):
    """The part of a hosting session that charges events and adds their labels to leases."""

    app_type = HostingApp
    event_type = HostingEvent

    memory_mb: float | None = None
    tags: tuple[str, ...] = ()
    inventory: ArmInventory = field(default_factory=ArmInventory)
    context_indices: dict[str, int] = field(default_factory=dict)
    """Each context's index in a lease's rows, from 1."""
    removed_arms: dict[str, float] = field(default_factory=dict)
    """The switch costs of arms that left the config, whose late events still count."""
    first_decision_ids: dict[str, int] = field(default_factory=dict)
    """For each arm whose version has changed, the first decision with the present version."""
    feedback_cost: float | None = None
    """The latest price, for full feedback that arrives after it left the config."""
    prediction_count: int = 0
    unserved_count: int = 0

    def count_run_events(
        self, events: Sequence[HostingEvent], indices: range, max_offset: int
    ) -> int:
        first = events[indices.start]
        decision, epoch, is_prediction = first.decision, first.epoch, first.losses is None
        for index in indices:
            event = events[index]
            if is_prediction:
                is_step = event.losses is None and event.predictions and event.offset is not None
            else:
                is_step = event.losses is not None and not event.full_feedback
            if not (
                is_step
                and event.decision == decision
                and event.epoch == epoch
                and (event.offset or 0) <= max_offset
                and event.picks is None
                and event.fault is None
            ):
                return index - indices.start
        return len(indices)

    def record_events(
        self,
        events: Sequence[HostingEvent],
        lease: Lease[Decision] | None,
        now: float,
        replies: Replies,
    ) -> bool:
        event, needs_decision = events[0], False
        if event.losses is not None:
            losses = self._scale_losses([each.losses or {} for each in events])
            if event.full_feedback:
                self._record_feedback(event, losses[0], lease)
            else:
                self._record_steps(events, losses, lease, now, replies, is_cloud_label=False)
        elif event.predictions is not None:
            self._record_predictions(events, lease, now, replies)
        else:
            needs_decision = self._record_state(event, now)
            replies.failed_arms += event.failed or ()
        if event.decision == 0 and event.served is not None:
            self.pick_count += len(events)  # they have no lease to count them
            replies.metrics.record_picks(now, None, len(events))
        if event.decision in self.inventory.uncharged and event.epoch in (None, self.epoch):
            self.inventory.confirm_decision(event.decision, self._charge_switch)
        return needs_decision

    def _record_steps(
        self,
        events: Sequence[HostingEvent],
        losses: list[dict[str, float]],
        lease: Lease[Decision] | None,
        time: float,
        replies: Replies,
        is_cloud_label: bool,
    ) -> None:
        """Record `events`, each of which has its scaled losses at the same index of `losses`."""
        decision_id = events[0].decision
        served: list[Any] = [event.served for event in events]
        if not all(map(contains, losses, served)):
            raise MessageRejectedError(
                "bad_event", "`served` must name an arm whose loss is in `losses`."
            )
        if lease and (repeated_indices := lease.mark_labelled(events)):
            is_new = [index not in repeated_indices for index in range(len(events))]
            events, losses = [*compress(events, is_new)], [*compress(losses, is_new)]
            served = [*compress(served, is_new)]
        self.ledger.charge_each_step([*map(getitem, losses, served)])
        contexts = [event.context or "" for event in events]
        offsets = [event.offset or 0 for event in events]
        metric_contexts = map(replies.metric_contexts.__getitem__, contexts)
        replies.metrics.record_labels(
            time,
            lease.stratum if lease else None,
            zip(offsets, served, losses, metric_contexts, strict=True),
            replies.metric_groups[self.status.group],
            is_cloud_label,
        )
        if lease and self.problem:
            if lease.is_closed:
                names = dict.fromkeys(chain.from_iterable(losses))
                self._add_labelled_arms(lease, decision_id, names, self.problem)
            slots = {self.problem.arms[arm]: slot for slot, arm in enumerate(lease.decision.arms)}
            indices = {name: self._get_context_index(name) for name in dict.fromkeys(contexts)}
            columns: list[Iterable[float]] = [
                map(indices.__getitem__, contexts),
                map(slots.get, served, repeat(-1)),
            ]
            for name in slots:
                columns.append(map(dict.get, losses, repeat(name), repeat(nan)))
            if slots:
                self.add_labels(lease, events, columns)

    def _add_labelled_arms(
        self, lease: Lease[Decision], decision_id: int, names: Iterable[str], problem: Problem
    ) -> None:
        """Add to a closed lease the arms of `names` that it lacks, as after an eviction."""
        arms = lease.decision.arms
        added_arms = [
            arm
            for name in names
            if (arm := problem.arm_indices.get(name)) is not None
            and arm not in arms
            and self.first_decision_ids.get(name, 0) <= decision_id
        ]
        if added_arms:
            previous_slots = [*range(len(arms)), *[None] * len(added_arms)]
            label_rows.replace_lease_arms(lease, [*arms, *added_arms], previous_slots)

    def _record_predictions(
        self,
        events: Sequence[HostingEvent],
        lease: Lease[Decision] | None,
        now: float,
        replies: Replies,
    ) -> None:
        arms, epoch = self.app.arms_by_name, events[0].epoch or self.epoch
        pick_count, expiry_time = lease.pick_count if lease else 0, now + self.app.label_timeout
        start, stratum = (lease.start, lease.stratum) if lease else (None, None)
        pending, served_counts = [], dict[str, int]()
        for event in events:
            served, predictions = event.served, event.predictions or {}
            if event.prediction_id is None or served is None or served not in predictions:
                raise MessageRejectedError(
                    "bad_event",
                    "`predictions` needs a `prediction_id`, and a `served` arm among them.",
                )
            for arm in predictions:
                if arm not in arms:
                    self._check_arm_name(arm)
            offset = pick_count if event.offset is None else event.offset
            has_offset = lease is not None and offset <= MAX_OFFSET
            if has_offset and offset >= pick_count:
                pick_count = offset + 1
            step = PredictedStep(
                now,
                epoch,
                event.decision,
                event.origin,
                offset if has_offset else None,
                event.context,
                served,
                start,
                stratum,
            )
            record = encode_prediction(step, predictions)
            pending.append(PendingPrediction(event.prediction_id, expiry_time, record))
            served_counts[served] = served_counts.get(served, 0) + 1
        if lease:
            lease.pick_count = pick_count
        self.prediction_count += len(pending)
        replies.predictions += pending
        for served, count in served_counts.items():
            replies.metrics.record_predictions(now, served, count)

    def _record_state(self, event: HostingEvent, now: float) -> bool:
        fields = (
            event.picks,
            event.loaded,
            event.failed,
            event.hosted,
            event.unserved,
            event.fault,
        )
        if event.served or all(value is None for value in fields):
            raise MessageRejectedError(
                "bad_event",
                "An event needs `losses`, `predictions`, or a state field such as `picks`.",
            )
        for arm in (*(event.loaded or ()), *(event.failed or ())):
            self._check_arm_name(arm)
        inventory = self.inventory
        excluded_arms = set(inventory.retry_times)
        self.unserved_count += event.unserved or 0
        if event.loaded is not None:
            inventory.reports_loads = True
            inventory.record_loaded(event.loaded)
            for arm in event.loaded:
                self._charge_switch(arm)
        if event.hosted is not None:
            inventory.hosted = [
                name
                for name in dict.fromkeys(event.hosted)
                if name in self.app.arms_by_name or name in self.removed_arms
            ]
            # An arm that is hosted and has failed is an earlier version, so it stays excluded.
            inventory.record_loaded(set(inventory.hosted) - self.first_decision_ids.keys())
        for arm in event.failed or ():
            inventory.record_failed(arm, now)
        has_changed = bool(event.failed) or excluded_arms != inventory.retry_times.keys()
        return has_changed and self._has_problem_changed(now)

    def _record_feedback(
        self, event: HostingEvent, losses: dict[str, float], lease: Lease[Decision] | None
    ) -> None:
        if self.feedback_cost is None:
            raise MessageRejectedError(
                "bad_event", "This app has no feedback_cost, so it requests no full feedback."
            )
        pending = lease.pending_feedback_offsets if lease else []
        if lease and self.problem and pending and event.offset in (None, *pending):
            missing_arms = [
                arm
                for arm in self.problem.arms
                if arm not in losses or self.first_decision_ids.get(arm, 0) > event.decision
            ]
            if missing_arms and not lease.is_closed:
                raise MessageRejectedError(
                    "bad_event", f"Full feedback needs every arm; {missing_arms[0]!r} is absent."
                )
            offset = pending[0] if event.offset is None else event.offset
            pending.remove(offset)
            if not missing_arms and lease.decision.arms:
                row = [self._get_context_index(event.context), *map(losses.get, self.problem.arms)]
                lease.feedback_rows += get_row_packer(len(row)).pack(offset, *row)
        self.ledger.charge_feedback(self.feedback_cost)

    def _scale_losses(self, rows: list[dict[str, float]]) -> list[dict[str, float]]:
        arms = self.app.arms_by_name
        if self.app.loss_range == (0, 1):  # the usual case, which needs no copy
            for arm, loss in chain.from_iterable(map(dict.items, rows)):
                if not (0.0 <= loss <= 1.0 and arm in arms):
                    break
            else:
                return rows
        for arm in dict.fromkeys(chain.from_iterable(rows)):
            self._check_arm_name(arm)
        return [{arm: self.scale_loss(loss, arm) for arm, loss in row.items()} for row in rows]

    def _check_arm_name(self, name: str) -> None:
        if name not in self.app.arms_by_name and name not in self.removed_arms:
            name = name[:256]
            hint = format_suggestion(name, list(self.app.arms_by_name)[:20])
            raise MessageRejectedError("unknown_arm", f"This app has no arm {name!r}. {hint}")

    def _get_context_index(self, context: str | None) -> int:
        indices = self.context_indices
        if context and context not in indices and len(indices) < MAX_CONTEXTS:
            indices[context] = len(indices) + 1
        return indices.get(context or "", 0)

    def _charge_switch(self, arm: str) -> None:
        if not (arm == self.app.fallback_arm and self._get_fallback_arm()):
            self.ledger.charge_switch(self.removed_arms.get(arm, self.app.get_switch_cost(arm)))

    def _get_fallback_arm(self) -> Arm | None:
        if self.status.protocol < 2:
            return None
        return self.app.get_fallback_arm(self.memory_mb, self.tags)

    def _has_problem_changed(self, now: float) -> bool:
        try:
            return self.build_problem(now) != self.problem
        except NoFeasibleArmError:
            return False
