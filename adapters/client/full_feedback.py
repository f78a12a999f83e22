"""Runs `score_all` in the background on the inputs for which full feedback is bought."""

import asyncio
import copy
import logging
from collections.abc import Callable
from typing import Any

from armful.adapters.client.callbacks import CallbackRunner
from armful.adapters.client.runtime import DeviceRuntime
from armful.adapters.client.tickets import Ticket
from armful.adapters.client.validation import UNBOUNDED_LOSS_RANGE, validate_losses
from armful.engine.protocol.messages import HostingDecisionMessage, HostingEvent

logger = logging.getLogger("armful.client")

_MAX_PENDING_COUNT = 64
_FAULT_SECONDS = 300.0


class FeedbackScorer:
    """Scores one input at a time. `timeout` is the seconds after which a call is abandoned."""

    def __init__(
        self,
        runtime: DeviceRuntime[HostingDecisionMessage],
        runner: CallbackRunner,
        score_all: Callable[[Any], Any],
        timeout: float,
    ) -> None:
        self._runtime, self._runner = runtime, runner
        self._score_all, self._timeout = score_all, timeout
        self._queue: asyncio.Queue[tuple[Ticket, Any]] = asyncio.Queue()
        self._has_warned_of_copy = False
        self.pending_count = 0

    def submit(self, ticket: Ticket, input: Any) -> None:
        """Queue a copy of `input`, because the caller may reuse its buffer. Thread-safe."""
        if self.pending_count >= _MAX_PENDING_COUNT:
            logger.warning("score_all cannot keep up, so one full feedback is skipped")
            return
        item, runtime = (ticket, self._copy_input(input)), self._runtime
        with runtime.lock:
            if runtime.is_open:
                self.pending_count += 1
                runtime.loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def run(self) -> None:
        runtime = self._runtime
        while True:
            ticket, input = await self._queue.get()
            try:
                await self._score_input(ticket, input)
                runtime.faults.clear_fault("score_all")
            except Exception as error:
                text = f"score_all failed, so a full feedback is skipped: {error!r}."
                runtime.faults.set_fault("score_all", text, _FAULT_SECONDS, error)
            with runtime.lock:
                self.pending_count -= 1
            runtime.notify_waiters()

    async def _score_input(self, ticket: Ticket, input: Any) -> None:
        async with asyncio.timeout(self._timeout):
            losses = await self._runner.call(self._score_all, input)
        runtime = self._runtime
        loss_range = runtime.decision.loss_range if runtime.decision else UNBOUNDED_LOSS_RANGE
        event = HostingEvent(
            seq=0,
            decision=ticket.decision,
            epoch=ticket.epoch,
            offset=ticket.offset,
            origin=ticket.origin,
            context=ticket.context,
            losses=validate_losses(losses, loss_range),
            full_feedback=True,
        )
        with runtime.lock:
            runtime.append_event(event, urgent=not runtime.is_fresh())

    def _copy_input(self, input: Any) -> Any:
        if isinstance(input, memoryview):
            return memoryview(input.tobytes()).cast(input.format, input.shape or ())  # type: ignore[call-overload]
        try:
            return copy.deepcopy(input)
        except Exception as error:
            if type(input) in (tuple, list):
                return type(input)(map(self._copy_input, input))
            if type(input) is dict:
                return {key: self._copy_input(value) for key, value in input.items()}
            if not self._has_warned_of_copy:
                self._has_warned_of_copy = True
                logger.warning("score_all gets the input itself, since copying failed: %r", error)
            return input
