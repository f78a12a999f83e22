"""A device that runs each input through stages, as its plan says."""

from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any, Unpack

import msgspec

from armful.adapters.client.controller import Controller
from armful.adapters.client.interfaces import AsyncInterface, BlockingInterface, DeviceInterface
from armful.adapters.client.runtime import DeviceRuntime, RuntimeOptions
from armful.adapters.client.tickets import Ticket, decode_ticket, encode_ticket
from armful.adapters.client.validation import UNBOUNDED_LOSS_RANGE, validate_loss
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.feedback import START, Feedback, normalize_feedback
from armful.engine.protocol.plan_executor import PlanExecutor
from armful.engine.protocol.staged_messages import Path, Stage, StagedDecisionMessage, StagedEvent

_History = tuple[Feedback, list[tuple[str, Feedback]]]
"""A round's start feedback, then each action with its feedback."""
_ExplorationCounts = list[tuple[tuple[int, str, str], list[int]]]


class StagedController(Controller[StagedDecisionMessage]):
    """Holds the executor of the current plan."""

    executor: PlanExecutor | None = None

    def apply_decision(self, decision: StagedDecisionMessage) -> None:
        if not any((r.ran, r.feedback) == ((), None) and r.next for r in decision.plan):
            raise ValueError("it has no rule to begin a round")
        self.executor = PlanExecutor(
            decision.plan, decision.stop_after_exploring, decision.actions, decision.seed
        )

    def dump_state(self) -> Any:
        return list(self.executor.exploration_counts.items()) if self.executor else []

    def restore_state(self, decision: StagedDecisionMessage, state: Any) -> None:
        counts = dict(msgspec.convert(state, _ExplorationCounts))
        self.apply_decision(decision)
        assert self.executor
        self.executor.exploration_counts = counts

    def is_decision_active(self) -> bool:
        return self.executor is not None


class Round:
    """One input's path through the plan. Iterate over it, and call `saw` after each action.

    It keeps the plan under which it began, even if another arrives meanwhile.
    """

    def __init__(
        self,
        runtime: DeviceRuntime[StagedDecisionMessage],
        decision: StagedDecisionMessage,
        executor: PlanExecutor,
        start: Any,
    ) -> None:
        self._runtime, self._bins, self._executor = runtime, decision.bins, executor
        start, name = self._parse_feedback(START, start)
        self._history: _History = (start, [])
        offset, picked_at = runtime.count_pick(), runtime.tickets.clock_base + monotonic()
        self._ticket = Ticket(
            decision.epoch, decision.id, offset, picked_at, self._history, runtime.origin
        )
        self.ran: Path = ()
        """The actions so far. The last one's answer is the round's."""
        self.action, self._is_last = executor.advance((), name, offset)
        """The action to run now, or None when the round is over."""

    def __iter__(self) -> Iterator[str]:
        while (action := self.action) is not None:
            yield action
            if self.action == action:
                raise ArmfulError(f"Call saw() with the feedback of {action!r}, or with None.")

    def saw(self, feedback: Any) -> None:
        """Give the feedback of the action that just ran: text, a number, or None for none."""
        if self.action is None:
            raise ArmfulError("This round is over. Begin another for the next input.")
        feedback, name = self._parse_feedback(self.action, feedback)
        self._history[1].append((self.action, feedback))
        self.ran, self.action = (*self.ran, self.action), None
        if not self._is_last:
            with self._runtime.lock:
                self.action, self._is_last = self._executor.advance(
                    self.ran, name, self._ticket.offset
                )

    @property
    def ticket(self) -> str:
        """Text that stands for this finished round in `report`, even after a reboot."""
        return encode_ticket(self._get_final_ticket())

    def _get_final_ticket(self) -> Ticket:
        if self.action is not None:
            raise ArmfulError(f"This round is not over: run {self.action!r}, then call saw().")
        return self._ticket

    def _parse_feedback(self, source: str, value: Any) -> tuple[Feedback, str]:
        """Return the feedback as it is sent, and its name in plans."""
        try:
            if value is not None:
                value = str(value) if isinstance(value, str) else float(value)
            return value, normalize_feedback(value, self._bins.get(source, ()))
        except (TypeError, ValueError, OverflowError) as error:
            raise ArmfulError(
                f"The feedback of {source!r} must be short text, one number or None: {error}."
            ) from None


class BaseStagedDevice(DeviceInterface[StagedDecisionMessage]):
    """The methods that `StagedDevice` and `AsyncStagedDevice` share. None waits for the network.

    Args:
        app: The app's name in the engine's config.
        device: This device's id, unique within the app.
        options: The broker, group and spool settings of every kind of device.
    """

    _controller: StagedController

    def __init__(self, app: str, device: str, **options: Unpack[RuntimeOptions]) -> None:
        self._runtime = DeviceRuntime(app, device, StagedDecisionMessage, **options)
        self._controller = StagedController()

    def begin(self, start: Any = None) -> Round | None:
        """Begin a round. Returns None until the device has its first plan.

        `start` is what is known of the input before any action runs, such as "night".
        """
        runtime = self._runtime
        with runtime.lock:
            self._check_open()
            decision, executor = runtime.decision, self._controller.executor
            return Round(runtime, decision, executor, start) if decision and executor else None

    def report(self, round: Round | str, losses: Mapping[str, float] | None) -> bool:
        """Report the loss of each action that ran, now or much later. Others are ignored.

        `losses=None` says that no label will come, and charges only the actions' costs.
        Returns False, and counts nothing, if the ticket has expired or was just reported.
        """
        if isinstance(round, Round):
            ticket = round._get_final_ticket()
            start, ran = round._history
        else:
            ticket = decode_ticket(round)
            try:
                start, ran = msgspec.convert(ticket.served, _History)
            except msgspec.ValidationError:
                raise ArmfulError(f"{round!r} is neither a round nor a round's ticket.") from None
        event = StagedEvent(
            seq=0,
            decision=ticket.decision,
            epoch=ticket.epoch,
            offset=ticket.offset,
            origin=ticket.origin,
            start=start,
            stages=[Stage(action, seen, self._get_loss(losses, action)) for action, seen in ran],
        )
        with self._runtime.lock:
            self._check_open()
            if is_new := self._runtime.tickets.mark_reported(ticket):
                self._runtime.append_event(event)
        return is_new

    def _get_loss(self, losses: Mapping[str, float] | None, action: str) -> float | None:
        if losses is None:
            return None
        if not hasattr(losses, "items") or action not in losses:
            raise ArmfulError(f"Give a dict with the loss of each action that ran, {action!r} too.")
        decision = self._runtime.decision
        loss_range = decision.loss_range if decision else UNBOUNDED_LOSS_RANGE
        return validate_loss(action, losses[action], loss_range)


class StagedDevice(BaseStagedDevice, BlockingInterface[StagedDecisionMessage]):
    """A staged device for blocking code. Use it in a `with` block."""


class AsyncStagedDevice(BaseStagedDevice, AsyncInterface[StagedDecisionMessage]):
    """A staged device for asyncio code. Use it in an `async with` block."""
