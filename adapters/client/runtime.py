"""What every kind of device shares: the spool, the link, the current decision and saved state."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from hashlib import blake2b
from pathlib import Path
from threading import RLock
from time import monotonic
from typing import Any, Generic, NamedTuple, NoReturn, TypedDict
from urllib.parse import quote
from weakref import WeakSet

import msgspec

from armful.adapters.client.callbacks import run_in_thread
from armful.adapters.client.controller import Controller, DecisionT
from armful.adapters.client.faults import FaultTracker
from armful.adapters.client.link import EngineLink
from armful.adapters.client.saved_state import SavedState, StateFile
from armful.adapters.client.spool import Spool, SpooledEvent
from armful.adapters.client.tickets import TicketRegistry
from armful.adapters.client.validation import validate_number, validate_short_text
from armful.adapters.common.broker import Broker
from armful.adapters.common.directories import lock_directory
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import (
    MAX_OFFSET,
    PROTOCOL_VERSION,
    Event,
    Hello,
)
from armful.engine.protocol.topics import validate_topic_level

logger = logging.getLogger("armful.client")

BATCH_EVENT_COUNT = 800
"""About how many loss events fill the largest message."""
_EVENTS_PER_WAKEUP = 4 * BATCH_EVENT_COUNT
_CLOSE_TIMEOUT_SECONDS = 5.0
_PROGRESS_INTERVAL_SECONDS = 5.0

_open_runtimes: "WeakSet[DeviceRuntime[Any]]" = WeakSet()


class RuntimeOptions(TypedDict, total=False):
    """The keyword arguments of every kind of device."""

    broker: str | Broker
    group: str | None
    spool: str | Path | None
    spool_megabytes: float
    flush_interval: float
    ticket_lifetime: float


class _Settings(NamedTuple):
    """Grouped, because CPython calls methods more slowly on an object with over 30 attributes."""

    app: str
    device: str
    broker: Broker
    group: str | None
    spool_bytes: int
    flush_interval: float
    ticket_lifetime: float


class DeviceRuntime(Generic[DecisionT]):
    """`lock` guards the decision, the pick count, the controller's state and the spool."""

    spool: Spool
    tickets: TicketRegistry
    origin: str
    """Names this process's sequence of offsets, so that a restart never repeats a pick's key."""

    def __init__(
        self,
        app: str,
        device: str,
        decision_type: type[DecisionT],
        *,
        broker: str | Broker = "mqtt://127.0.0.1:1883",
        group: str | None = None,
        spool: str | Path | None = None,
        spool_megabytes: float = 256.0,
        flush_interval: float = 0.5,
        ticket_lifetime: float = 7 * 86400.0,
    ) -> None:
        validate_topic_level(app, "An app's name")
        validate_topic_level(device, "A device's id")
        self._decision_type = decision_type
        self._settings = _Settings(
            app,
            device,
            Broker(broker) if isinstance(broker, str) else broker,
            validate_short_text(group, "group"),
            int(min(validate_number(spool_megabytes, "spool_megabytes", 0.01) * 2**20, 2**62)),
            validate_number(flush_interval, "flush_interval"),
            validate_number(ticket_lifetime, "ticket_lifetime"),
        )
        # Absolute, because the program may change its working directory.
        self.directory = Path(spool or _get_default_directory(app, device)).expanduser().absolute()
        self.lock = RLock()
        self.faults = FaultTracker()
        self.is_open = self.was_opened = self.is_forked = False
        self.decision: DecisionT | None = None
        self.pick_count = 0
        """The number of picks under `decision`."""
        self._last_offset = self._next_batch_seq = -1
        self._reported_pick_count = self._reported_drop_count = self._rollback_count = 0
        self._reported_fault = ""
        self._is_retired = False
        self._changed = asyncio.Event()

    @property
    def online(self) -> bool:
        return self.is_open and self._link.online

    async def open(self, controller: Controller[DecisionT]) -> None:
        """Lock the spool directory, restore the saved state, and start the background tasks."""
        self._controller, self.loop = controller, asyncio.get_running_loop()
        message = f"Another process is using the spool {self.directory}. Give each device its own."
        with ExitStack() as cleanup:
            self._directory_lock = await run_in_thread(lock_directory, self.directory, message)
            cleanup.callback(self._directory_lock.close)
            settings = self._settings
            self.spool = await run_in_thread(Spool, self.directory, settings.spool_bytes, self.lock)
            self.origin = self.spool.boot
            self.tickets = TicketRegistry(settings.ticket_lifetime, self.spool.boot)
            self._link = EngineLink(
                settings.broker, settings.app, settings.device, self.spool, self.faults, self
            )
            self._state_file = StateFile(self.directory)
            self._restore_state()
            cleanup.pop_all()
        self.is_open = self.was_opened = True
        _open_runtimes.add(self)
        self._tasks = [
            asyncio.create_task(work)
            for work in (self._link.connection.run(), self._flush_periodically())
        ]
        for task in self._tasks:
            task.add_done_callback(_log_task_error)
        controller.start()

    async def close(self) -> None:
        """Deliver what a short wait allows, save the state, and release everything."""
        deadline = monotonic() + _CLOSE_TIMEOUT_SECONDS
        try:
            await self._flush_while_reachable(deadline)
            self._controller.stop()
            await self._flush_while_reachable(deadline)  # events spooled during the first wait
        finally:
            self._controller.stop()
            with self.lock:
                self.is_open = False
            self.notify_waiters()
            for task in self._tasks:
                task.cancel()
            self._link.close()
            self.spool.close()
            self._state_file.write(self._encode_state(), is_final=True)
            self._directory_lock.close()
        await asyncio.wait(self._tasks, timeout=1)
        await self._controller.release_resources()

    def raise_not_open(self) -> NoReturn:
        if self.is_forked:
            raise ArmfulError(
                "This device was opened before a fork, and works only in the parent process. Open "
                "a device in each child process, with its own id and spool."
            )
        raise ArmfulError("The device is not open. Use it inside `with` or `async with`.")

    def count_pick(self) -> int:
        """Count one pick under the current decision, and return its offset. Hold `lock`."""
        offset = self.pick_count
        self.pick_count = offset + 1
        if offset >= self._last_offset:
            if offset <= self._last_offset + 1:
                # The label of a lease's last pick usually follows. After that pick, it is late.
                self._report_pick_count(urgent=offset > self._last_offset)
            elif offset >= MAX_OFFSET:
                self.pick_count = offset
        return offset

    def append_event(self, event: SpooledEvent, urgent: bool = False) -> None:
        """Spool `event`. It is sent at once if it is `urgent` or completes a lease or batch.

        The caller holds `lock`.
        """
        seq = self.spool.append(event)
        if urgent or event.offset == self._last_offset or seq >= self._next_batch_seq:
            self._next_batch_seq = seq + _EVENTS_PER_WAKEUP
            self.loop.call_soon_threadsafe(self._link.send_now)

    def append_state_event(self, event: Event, urgent: bool = False) -> None:
        """Spool `event` under the current decision, unless the device has closed."""
        with self.lock:
            if decision := self.decision:
                event.decision, event.epoch = decision.id, decision.epoch
            if self.is_open:
                self.append_event(event, urgent)

    def is_ready(self) -> bool:
        return self._controller.is_ready()

    def is_fresh(self) -> bool:
        """Whether the decision has steps left and is fully in effect."""
        return self.pick_count <= self._last_offset and self._controller.is_decision_active()

    async def wait_for_model(self, is_done: Callable[[], bool], timeout: float | None) -> bool:
        """Wait until `is_done()`, unless a pick that the caller still holds prevents it."""
        await self.wait_until(lambda: is_done() or not self._controller.check_wait(), timeout)
        return is_done()

    async def flush(self, timeout: float | None, should_stop: Callable[[], bool] = bool) -> bool:
        """Wait until the engine has stored every event so far, or `should_stop()`."""
        controller, last_seq = self._controller, None

        def is_flushed() -> bool:
            nonlocal last_seq
            if last_seq is None and not controller.has_pending_events():
                self._report_progress()
                last_seq = self.spool.last_seq
                self._link.send_now()
            return last_seq is not None and self.spool.is_delivered(last_seq)

        await self.wait_until(lambda: is_flushed() or should_stop(), timeout)
        return is_flushed()

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        """Return when `condition()` holds, the device closes, or `timeout` seconds pass."""
        self._link.send_now()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.is_open and not condition():
                    await self._changed.wait()

    def notify_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    def build_hello(self) -> Hello:
        hello = self._controller.build_hello()
        hello.protocol, hello.group = PROTOCOL_VERSION, self._settings.group
        hello.boot = hello.instance = self.spool.boot
        hello.shed = self._reported_drop_count = self.spool.dropped_count
        hello.fault = self.faults.get_text()
        return hello

    def needs_decision(self) -> bool:
        # A hello would bring a retired device back.
        return self.pick_count > self._last_offset and not self._is_retired

    def handle_decision(self, payload: bytes, retained: bool) -> None:
        """Apply a decision message. Raises `ValueError` if it is invalid."""
        self._is_retired = not payload
        if not payload:
            logger.warning("this device was retired; it keeps serving on its last decision")
            return
        decision, previous = msgspec.json.decode(payload, type=self._decision_type), self.decision
        is_new_epoch = previous is not None and previous.epoch != decision.epoch
        is_rollback = previous is not None and not is_new_epoch and decision.id <= previous.id
        # A broker that restarts can deliver an outdated retained decision.
        if decision == previous or (previous and retained and is_rollback):
            return
        with self.lock:
            self._controller.apply_decision(decision)
            self._report_pick_count()
            if is_new_epoch or is_rollback:  # this device may have used the same offsets before
                self._rollback_count += 1
                self.origin = f"{self.spool.boot}.{self._rollback_count}"
            self._set_decision(decision, pick_count=0)
        if is_new_epoch and not retained:
            self._link.request_hello()  # an engine with new state knows nothing of this device

    def _set_decision(self, decision: DecisionT, pick_count: int) -> None:
        self.decision, self._last_offset = decision, decision.steps - 1
        self.pick_count, self._reported_pick_count = pick_count, 0

    def _report_pick_count(self, urgent: bool = False) -> None:
        with self.lock:
            if self.pick_count > self._reported_pick_count:
                self._reported_pick_count = self.pick_count
                self.append_state_event(Event(seq=0, decision=0, picks=self.pick_count), urgent)

    def _report_progress(self) -> None:
        self._report_pick_count()
        self._controller.report_progress()
        self._report_faults()

    def _report_faults(self) -> None:
        fault = self.faults.get_text()
        has_dropped = self.spool.dropped_count != self._reported_drop_count
        if (has_dropped or fault != self._reported_fault) and not self._is_retired:
            self._link.request_hello()
        if fault != self._reported_fault:
            self._reported_fault = fault
            self.append_state_event(Event(seq=0, decision=0, fault=fault))

    async def _flush_while_reachable(self, deadline: float) -> None:
        await self.flush(deadline - monotonic(), lambda: self._link.is_unreachable)

    async def _flush_periodically(self) -> None:
        progress_time = monotonic() + _PROGRESS_INTERVAL_SECONDS
        while True:
            await asyncio.sleep(self._settings.flush_interval)
            if monotonic() >= progress_time:
                progress_time = monotonic() + _PROGRESS_INTERVAL_SECONDS
                self._report_progress()
            self._report_faults()
            self._link.send_now()
            state = self._encode_state()
            if self.spool.needs_sync or self._state_file.differs_from(state):
                await run_in_thread(self._sync_files, state)

    def _sync_files(self, state: bytes) -> None:
        self.spool.sync()
        self._state_file.write(state)

    def _encode_state(self) -> bytes:
        with self.lock:
            self.tickets.record_clock_step()
            state = SavedState(
                decision=msgspec.Raw(msgspec.json.encode(self.decision)),
                pick_count=self.pick_count,
                dropped_count=self.spool.dropped_count,
                controller_state=self._controller.dump_state(),
                clock_corrections=self.tickets.clock_corrections,
                fault=self._reported_fault,
            )
            return msgspec.json.encode(state)

    def _restore_state(self) -> None:
        try:
            state = self._state_file.read()
            self.spool.dropped_count += state.dropped_count
            self.tickets.clock_corrections = state.clock_corrections
            self._reported_fault = state.fault
            if bytes(state.decision) != b"null":
                decision = msgspec.json.decode(state.decision, type=self._decision_type)
                self._controller.restore_state(decision, state.controller_state)
                self._set_decision(decision, state.pick_count)
        except ValueError as error:
            logger.warning("the saved decision is unreadable (%s); waiting for the engine's", error)


def _get_default_directory(app: str, device: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    name = f"{app}/{device}"
    digest = blake2b(name.encode(), digest_size=8).hexdigest()
    return home / "armful" / f"{quote(name.replace('/', '-'), safe='')[:80]}-{digest}"


def _log_task_error(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.error("a background task of the device stopped", exc_info=error)


def _disable_after_fork() -> None:
    """A child shares the spool's file and counters with its parent, so it must never write."""
    for runtime in _open_runtimes:
        # The thread that held the lock does not exist in the child.
        runtime.is_forked, runtime.is_open, runtime.lock = runtime.is_open, False, RLock()
    _open_runtimes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_after_fork)
