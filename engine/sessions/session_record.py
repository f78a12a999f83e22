"""The stored fields of a session, and the methods that each kind of app must define."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct, field

from armful.engine.core.app import App
from armful.engine.core.ledger import Ledger
from armful.engine.core.policy import DecisionT, Now, ProblemT
from armful.engine.ports import Entry, PolicyResult, Summary
from armful.engine.protocol.messages import DecisionMessage, Hello
from armful.engine.sessions.app_encoding import compute_config_digest, decode_app
from armful.engine.sessions.decoding import EventT
from armful.engine.sessions.deduplication import EventDeduplicator
from armful.engine.sessions.device_status import DeviceStatus
from armful.engine.sessions.lease import Lease
from armful.engine.sessions.lease_table import LeaseTable
from armful.engine.sessions.replies import Replies

AppT = TypeVar("AppT", bound=App)


class SessionRecord(
    Struct,
    Generic[AppT, ProblemT, DecisionT, EventT],
    kw_only=True,
    dict=True,
    omit_defaults=True,
    tag_field="kind",
):
    """The fields are the stored format. A new one needs a default, a changed one a migration."""

    app_type: ClassVar[type[App]]
    event_type: ClassVar[Any]

    device: str
    config: bytes
    epoch: str
    ledger: Ledger = field(default_factory=Ledger)
    deduplicator: EventDeduplicator = field(default_factory=EventDeduplicator)
    status: DeviceStatus = field(default_factory=DeviceStatus)
    last_seen: float = 0.0
    pick_count: int = 0
    rejected_count: int = 0
    retired: bool = False

    problem: ProblemT | None = None
    """The problem that the leases refer to. None before the first decision."""
    leases: LeaseTable[DecisionT] = field(default_factory=LeaseTable)
    step: int = 0
    """The number of picks since learning started."""
    decision_id: int = 0
    encoded_decision: bytes = b""
    decision_send_time: float | None = None
    """When the decision was last sent. None once an event of the device has named it."""
    decision_deadline: float | None = None
    observation_deadline: float | None = None
    remaining_label_count: int | None = None
    """The number of labels until the current decision's `label_limit` is reached."""
    late_label_count: int = 0
    """The number of unobserved labels that arrived after their lease ended."""

    policy_state: bytes | None = None
    policy_problem: ProblemT | None = None
    """The problem that `policy_state` refers to, if a failed call left it behind `problem`."""
    contribution: bytes = b""
    max_open_leases: int = 256
    explanation: str = ""
    warning: str = ""
    fault: str = ""
    has_feasible_arm: bool = True

    def __post_init__(self) -> None:
        self.is_passive = False
        """If true, the session only accounts for events, and makes no policy call."""
        self.app: AppT
        self.config, self.app = decode_app(self.config, self.app_type)

    @property
    def deadline(self) -> float | None:
        """When the session next needs a `timeout` entry."""
        if self.decision_deadline is None or self.observation_deadline is None:
            return self.decision_deadline or self.observation_deadline
        return min(self.decision_deadline, self.observation_deadline)

    def build_summary(self, app_name: str) -> Summary:
        """Return the device's summary, for the app named `app_name`."""
        status = self.status
        return Summary(
            app=app_name,
            device=self.device,
            kind=self.app.kind,
            policy=self.app.policy,
            config_digest=compute_config_digest(self.config),
            ledger=self.ledger,
            decision=self.encoded_decision,
            last_seen=self.last_seen,
            deadline=self.deadline,
            explanation=self.explanation,
            caveat=self.warning,
            fault=self.fault,
            has_feasible_arm=self.has_feasible_arm,
            rejected_count=self.rejected_count,
            missing_count=self.deduplicator.missing_count,
            shed=status.dropped_event_count,
            retired=self.retired,
            group=status.group,
            pick_count=self.pick_count,
            device_fault=status.fault,
            duplicate_id_time=status.duplicate_id_time,
            has_contribution=bool(self.contribution),
            **self.get_summary_fields(),
        )

    # The methods that each kind of app defines.

    def record_events(
        self, events: Sequence[EventT], lease: Lease[DecisionT] | None, now: float, replies: Replies
    ) -> bool:
        """Charge a run and add it to `lease`, or raise `MessageRejectedError` with no change.

        Return whether the current decision must be replaced.
        """
        raise NotImplementedError

    def count_run_events(self, events: Sequence[EventT], indices: range, max_offset: int) -> int:
        """Return how many of the first `indices` are a run: events that are recorded together.

        All are steps of one lease. None has `picks` or `fault`, or an offset above `max_offset`.
        """
        return 0

    def build_problem(self, now: float) -> ProblemT:
        """Return the device's problem at time `now`, or raise `NoFeasibleArmError`."""
        raise NotImplementedError

    def build_observation(self, lease: Lease[DecisionT], is_final: bool) -> Any:
        """Return the unobserved labels of `lease` in the form that the policy receives."""
        raise NotImplementedError

    def build_now(self, problem: ProblemT) -> Now | None:
        """Return the argument of the policy's `decide`, or None if it is not to decide."""
        return Now(self.step, group=self.status.group)

    def build_substitute_decision(self, previous: DecisionT | None, problem: ProblemT) -> DecisionT:
        """Return a decision made without the policy. `previous` is None after a problem change."""
        raise NotImplementedError

    def issue_lease(
        self, lease: Lease[DecisionT], result: PolicyResult | None, now: float, replies: Replies
    ) -> DecisionMessage:
        """Put the new `lease` into effect, and return its message.

        `result` is the policy call that made its decision, or None for a substitute decision.
        """
        raise NotImplementedError

    def adopt_decision(self, message: bytes, now: float) -> None:
        """Put a recorded decision `message` into effect for accounting, without the policy."""
        raise NotImplementedError

    def reduce_decision(self, decision: DecisionT | None) -> DecisionT:
        """Return the part of `decision` that a closed lease keeps. None means unknown."""
        raise NotImplementedError

    def convert_lease(self, lease: Lease[DecisionT], problem: ProblemT) -> None:
        """Make `lease` and its unobserved rows refer to `problem` instead of `self.problem`."""
        raise NotImplementedError

    def apply_labels(self, entry: Entry, replies: Replies) -> None:
        """Record the losses of a `label` entry."""
        raise NotImplementedError

    def apply_hello(self, hello: Hello) -> None:
        """Record the device's capabilities from `hello`."""

    def set_pinned_arms(self, arms: Sequence[str]) -> None:
        """Restrict the device to `arms`, or release it if there are none."""

    def get_summary_fields(self) -> dict[str, Any]:
        """Return the fields of `Summary` that are specific to this kind of app."""
        return {}
