"""One live device's state machine: a function of its log entries, with no I/O.

A subclass defines the events and decisions of one kind of app. The session never calls a policy:
it yields a `PolicyRequest` and resumes with the outcome, so the call can run in another process,
and a failed call leaves the saved policy state unchanged.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from armful.engine.core.policy import DecisionT, Now, ProblemT
from armful.engine.metrics import Stratum
from armful.engine.ports import Entry, PolicyFailure, PolicyRequest, PolicyResult
from armful.engine.protocol.errors import MessageRejectedError, NoFeasibleArmError
from armful.engine.protocol.messages import MAX_OFFSET
from armful.engine.sessions.app_encoding import decode_app
from armful.engine.sessions.decoding import EventT, decode_events, decode_hello
from armful.engine.sessions.lease import Lease
from armful.engine.sessions.lease_table import LeaseTable
from armful.engine.sessions.replies import Replies
from armful.engine.sessions.session_record import AppT, SessionRecord

PolicyCalls = Generator[PolicyRequest, PolicyResult | PolicyFailure, None]
"""A computation that yields each policy call that it needs, and is sent the outcome."""

LABEL_GRACE_SECONDS = 0.5
"""How long a lease with all its picks made waits for its last labels."""
RESEND_INTERVAL_SECONDS = 2.0
MAX_UNOBSERVED_LATE_LABELS = 4096
"""At this count, late labels are passed to the policy without waiting for a decision."""


class Session(SessionRecord[AppT, ProblemT, DecisionT, EventT], kw_only=True):
    """The transitions that every kind of app shares."""

    def count_routine_steps(self) -> int:
        """Return how many more consecutive steps the device can report without a new decision."""
        lease = self.leases.active.get(self.decision_id)
        if lease is None or lease.end_time is not None:
            return 0
        return min(lease.steps - lease.pick_count, self.remaining_label_count or lease.steps) - 1

    def apply(self, entry: Entry, replies: Replies) -> PolicyCalls:
        """Apply `entry`. An unreadable message raises `MessageRejectedError`, with no change."""
        now, needs_decision = entry.timestamp, False
        match entry.kind:
            case "loss":
                yield from self._apply_events(entry, replies)
            case "hello":
                needs_decision = self._apply_hello(entry, replies)
            case "label":
                self.apply_labels(entry, replies)
                needs_decision = self._is_label_limit_reached()
            case "timeout":
                needs_decision = self.apply_timeout(now)
            case "inactive":
                self.contribution = b""
            case "configure" | "pin" | "release" | "reset" | "retire":
                self._apply_operator_entry(entry, replies)
                needs_decision = True
        if needs_decision:
            yield from self._decide(now, replies)
        elif self._is_observation_due(entry):
            yield from self._call_policy(self.problem, None, now)

    def share_problem(self, now: float) -> None:
        """Replace a restored copy of the problem with the one instance that like devices share."""
        with suppress(NoFeasibleArmError):
            if (problem := self.build_problem(now)) == self.problem:
                self.problem = problem

    def apply_config(self, config: bytes) -> None:
        """Switch to the encoded app `config`. A changed policy restarts learning."""
        previous = self.app
        self.config, self.app = decode_app(config, self.app_type)
        if any(getattr(previous, k) != getattr(self.app, k) for k in ("policy", "params", "seed")):
            self.reset_learning(self.epoch)

    def apply_timeout(self, now: float) -> bool:
        """Handle expired timers, and return whether a new decision is needed."""
        return self.decision_deadline is not None and self.decision_deadline <= now

    def reset_learning(self, epoch: str) -> None:
        """Discard the policy's state and the leases, and continue in `epoch`."""
        self.epoch, self.step, self.late_label_count = epoch, 0, 0
        self.problem = self.policy_problem = self.policy_state = None
        self.decision_deadline = self.observation_deadline = self.remaining_label_count = None
        self.contribution, self.explanation, self.warning, self.fault = b"", "", "", ""
        next_id = self.decision_id + 1
        self.leases = LeaseTable(first_decision_id=next_id, min_decision_id=next_id)

    def scale_loss(self, loss: float, name: str) -> float:
        """Return the `loss` of the arm or action `name`, scaled from `loss_range` to 0..1."""
        low, high = self.app.loss_range
        if not low <= loss <= high:
            raise MessageRejectedError(
                "bad_loss", f"The loss of {name!r} is {loss}, outside loss_range [{low}, {high}]."
            )
        return (loss - low) / (high - low)

    def find_lease(self, epoch: str | None, decision_id: int) -> Lease[DecisionT] | None:
        """Return the lease of an event, rebuilding it if evicted. None if it teaches nothing."""
        if epoch is not None and epoch != self.epoch:
            return None
        leases = self.leases
        lease = leases.active.get(decision_id) or leases.activate(decision_id)
        if (
            lease is None
            and self.problem
            and leases.min_decision_id <= decision_id < self.decision_id
        ):
            # Its picks were counted before it was evicted, and its start is interpolated.
            first_id = leases.first_decision_id
            steps = self.step / (self.decision_id - first_id + 1)
            lease = leases.active[decision_id] = Lease(
                self.reduce_decision(None),
                max(int(steps), 1),
                int(steps * (decision_id - first_id)),
                self.last_seen,
                pick_count=MAX_OFFSET + 1,
                is_final=True,
                is_closed=True,
            )
        return lease

    def add_labels(
        self, lease: Lease[DecisionT], events: Sequence[EventT], columns: Sequence[Iterable[float]]
    ) -> None:
        """Add a row to `lease` for each of `events`, and count them toward the next policy call."""
        lease.add_labels(events, columns)
        if lease.end_time is not None:
            self.late_label_count += len(events)
        if self.remaining_label_count is not None:
            self.remaining_label_count -= len(events)

    def _is_observation_due(self, entry: Entry) -> bool:
        if entry.kind == "timeout" and self.observation_deadline is not None:
            return self.observation_deadline <= entry.timestamp
        return self.late_label_count >= MAX_UNOBSERVED_LATE_LABELS and not self.is_passive

    def _is_label_limit_reached(self) -> bool:
        return self.remaining_label_count is not None and self.remaining_label_count <= 0

    def _apply_operator_entry(self, entry: Entry, replies: Replies) -> None:
        if entry.kind == "configure":
            self.apply_config(entry.payload)
        elif entry.kind in ("pin", "release"):
            self.set_pinned_arms(msgspec.json.decode(entry.payload))
        else:
            self.reset_learning(entry.payload.decode())
            self.retired = entry.kind == "retire"
            if self.retired:
                self.set_pinned_arms([])
                self.encoded_decision, self.decision_send_time = b"", None
                replies.decisions.append(b"")

    def _apply_hello(self, entry: Entry, replies: Replies) -> bool:
        hello = decode_hello(entry.payload)
        self.status.apply_hello(hello, self.decision_id)
        self.apply_hello(hello)
        self.last_seen, self.retired = entry.timestamp, False
        if hello.boot is not None:
            self.deduplicator.acknowledge(hello.boot, replies)
        try:
            has_changed = self.problem != self.build_problem(entry.timestamp)
        except NoFeasibleArmError:
            return True
        replies.repeat_decision, self.decision_send_time = True, entry.timestamp
        lease = self.leases.active.get(self.decision_id)
        # The current lease has ended only if no arm was feasible when it did.
        return has_changed or lease is None or lease.end_time is not None

    def _apply_events(self, entry: Entry, replies: Replies) -> PolicyCalls:
        items = decode_events(entry.payload, self.event_type)
        now = self.last_seen = entry.timestamp
        initial_rejected_count = replies.rejected_count
        events = self.deduplicator.select_new_events(items, replies)
        pick_counts: dict[Stratum | None, int] = {}
        start = rejected_run_end = 0
        while start < len(events):
            event = events[start]
            lease = self.find_lease(event.epoch, event.decision)
            run = [event] if start < rejected_run_end else self._select_run(events, start, lease)
            previous_pick_count = lease.pick_count if lease else 0
            try:
                needs_decision = self.record_events(run, lease, now, replies)
            except MessageRejectedError as error:
                if len(run) > 1:  # retry them singly, so that only the invalid ones are rejected
                    rejected_run_end = start + len(run)
                else:
                    replies.reject(event, error.code, str(error))
                    start += 1
                continue
            start += len(run)
            replies.applied_events += run
            if event.fault is not None:
                self.status.fault = event.fault
            if lease:
                if event.picks and event.picks > lease.pick_count:
                    lease.pick_count = event.picks
                if new_pick_count := lease.pick_count - previous_pick_count:
                    self.step += new_pick_count
                    self.pick_count += new_pick_count
                    if lease.end_time is not None:
                        self.leases.postpone_leases(event.decision, new_pick_count)
                    pick_counts[lease.stratum] = pick_counts.get(lease.stratum, 0) + new_pick_count
                if lease.end_time is None:
                    self.decision_send_time = None
                    if lease.pick_count >= lease.steps:
                        is_overrun = lease.pick_count > lease.steps
                        needs_decision = needs_decision or is_overrun or lease.is_complete
                        self.decision_deadline = self.decision_deadline or now + LABEL_GRACE_SECONDS
            if needs_decision or self._is_label_limit_reached():
                yield from self._decide(now, replies)
        for stratum, pick_count in pick_counts.items():
            replies.metrics.record_picks(now, stratum, pick_count)
        self.rejected_count += replies.rejected_count - initial_rejected_count
        if self.problem is None:
            yield from self._decide(now, replies)
        elif events:
            self._check_latest_event(events[-1], now, replies)

    def _select_run(
        self, events: list[EventT], start: int, lease: Lease[DecisionT] | None
    ) -> list[EventT]:
        """Return events from index `start`, of which only the last can cause a decision."""
        count, max_offset = self.remaining_label_count or len(events), MAX_OFFSET
        if lease and lease.end_time is None:
            count, max_offset = min(count, lease.steps - lease.label_count), lease.steps - 1
        if count > 1 and start + 1 < len(events):
            count = self.count_run_events(events, range(start, len(events))[:count], max_offset)
        return events[start : start + max(count, 1)]

    def _check_latest_event(self, event: EventT, now: float, replies: Replies) -> None:
        """Resend the decision if the device appears not to have it, and detect a duplicate id."""
        if len(self.status.instances) > 1:
            self.status.check_duplicate_id(event.boot, event.decision, now)
        has_unknown_decision = not 0 < event.decision <= self.decision_id or (
            event.epoch not in (None, self.epoch)
        )
        send_time = self.decision_send_time
        if (
            has_unknown_decision
            if send_time is None
            else now - send_time >= RESEND_INTERVAL_SECONDS
        ):
            replies.repeat_decision, self.decision_send_time = True, now

    def _decide(self, now: float, replies: Replies) -> PolicyCalls:
        if self.retired or self.is_passive:
            return
        self.decision_deadline = self.remaining_label_count = None
        previous = self.leases.active.get(self.decision_id)
        if previous and previous.end_time is None:
            previous.end_time = now
        try:
            problem = self.build_problem(now)
        except NoFeasibleArmError as error:
            self.fault, self.has_feasible_arm = str(error), False
            replies.reject(None, "no_feasible_arm", self.fault)
            return
        self.has_feasible_arm = True
        previous_decision = previous.decision if previous and problem == self.problem else None
        result = yield from self._call_policy(problem, self.build_now(problem), now)
        decision: Any
        if result is None or result.decision is None:
            result, decision = None, self.build_substitute_decision(previous_decision, problem)
        else:
            decision = result.decision
        self.decision_id += 1
        lease = Lease(decision, decision.steps, self.step)
        self.encoded_decision = msgspec.json.encode(self.issue_lease(lease, result, now, replies))
        self.leases.add(self.decision_id, lease, now, self.app.label_timeout)
        self.decision_send_time = now
        replies.decisions.append(self.encoded_decision)

    def _call_policy(
        self, problem: Any, state: Now | None, now: float
    ) -> Generator[PolicyRequest, PolicyResult | PolicyFailure, PolicyResult | None]:
        """Pass new labels to the policy, move to `problem`, and decide if `state` is given."""
        leases, has_changed = self.leases, problem != self.problem
        observable = leases.list_observable(
            now, self.app.label_timeout, self.max_open_leases, close_all=has_changed
        )
        observations = [
            self.build_observation(lease, is_final)
            for decision_id, is_final in observable
            if (lease := leases.active[decision_id]).unobserved_bytes or is_final != lease.is_final
        ]
        saved_problem = self.policy_problem or self.problem if self.policy_state else None
        outcome = yield PolicyRequest(
            self.app,
            self.device,
            self.policy_state,
            saved_problem,
            observations,
            self.problem,
            problem,
            state,
        )
        self.observation_deadline, self.late_label_count = None, 0
        if isinstance(outcome, PolicyResult):
            self._store_result(outcome)
        else:
            self.fault = outcome.message
            self.policy_problem = None if saved_problem == problem else saved_problem
        if isinstance(outcome, PolicyResult) or outcome.discard_observations:
            leases.mark_observed(observable)
        else:
            leases.trim_unobserved(self.max_open_leases)
        if has_changed:
            for lease in leases.iter_leases():
                self.convert_lease(lease, problem)
                lease.is_final = lease.is_closed = True
        leases.close_final_leases(self.decision_id, self.reduce_decision)
        self.problem = problem
        return outcome if isinstance(outcome, PolicyResult) else None

    def _store_result(self, result: PolicyResult) -> None:
        self.policy_state, self.policy_problem = result.saved_state, None
        self.contribution, self.max_open_leases = result.contribution, result.max_open_leases
        self.warning, self.fault = result.warning, ""
        if result.decision is not None:
            self.explanation = result.explanation


AnySession = Session[Any, Any, Any, Any]
