"""The commit loop: take a group of inputs, apply it, commit it, and only then reply."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from armful.engine.core.app import App
from armful.engine.ports import (
    BACKUP_DOCUMENT,
    Bus,
    Clock,
    DeviceKey,
    FleetExchange,
    Message,
    PolicyRunner,
    Store,
    StoreUnavailableError,
)
from armful.engine.ports.observer import Committed
from armful.engine.protocol.errors import MessageRejectedError
from armful.engine.protocol.messages import MAX_MESSAGE_BYTES
from armful.engine.protocol.topics import MAX_LEVEL_LENGTH
from armful.engine.runtime.backlog import MAX_BYTES, Backlog
from armful.engine.runtime.coalescer import TICK_SECONDS, MessageCoalescer
from armful.engine.runtime.device_batch import DeviceBatch, build_error_message
from armful.engine.runtime.device_processor import DeviceProcessor
from armful.engine.runtime.fleet_pools import FleetPools
from armful.engine.runtime.limits import Limits
from armful.engine.runtime.scheduler import Scheduler
from armful.engine.runtime.session_cache import SessionCache
from armful.engine.runtime.store_retry import StoreRetry
from armful.engine.sessions.learner import FindPolicy

_MAINTENANCE_INTERVAL_SECONDS = 0.25
_EXCHANGE_INTERVAL_SECONDS = 2.0
_SCAN_INTERVAL_SECONDS = 86400.0
_STARTUP_SCAN_SECONDS = 2.0
_STOP_TIMEOUT_SECONDS = 2.0


class Engine:
    """Serves the devices of one store over one bus. It is the bus's `Listener`."""

    def __init__(
        self,
        bus: Bus,
        store: Store,
        clock: Clock,
        find_policy: FindPolicy,
        on_commit: Callable[[list[Committed]], None] | None = None,
        *,
        runner: PolicyRunner | None = None,
        exchange: FleetExchange | None = None,
        retain_events: bool = True,
    ) -> None:
        """Without a `runner`, every policy runs in process. `exchange` is for a cluster.

        Without `retain_events`, `on_commit` receives only the number of events, which is faster.
        """
        self._bus, self._store, self._clock, self._on_commit = bus, store, clock, on_commit
        self._exchange = exchange
        self._pools = FleetPools(is_shared=exchange is not None)
        self._store_retry = StoreRetry(self._prune_store)
        self.sessions = SessionCache(store, self._pools)
        self.backlog = Backlog()
        self._coalescer = MessageCoalescer()
        self._scheduler = Scheduler(store, self._store_retry, self.sessions)
        self._processor = DeviceProcessor(
            self.sessions, self._pools, self._store_retry, find_policy, runner, retain_events
        )
        self._limits = Limits()
        self._next_apps: Mapping[str, App] | None = None
        self._rejected_messages: list[Message] = []
        self._rejections: dict[DeviceKey, MessageRejectedError] = {}
        # The devices that may wait for the policy runner. They are excluded from other groups.
        self._busy_devices: dict[DeviceKey, asyncio.Task[DeviceBatch]] = {}
        self._finished_tasks: list[asyncio.Task[DeviceBatch]] = []
        self._next_maintenance_time = self._next_scan_time = 0.0
        self._may_have_labels = self._is_stopping = False
        self._wake_event = asyncio.Event()

    @property
    def store_error(self) -> str:
        """The reason why nothing can be committed at present, or ""."""
        return self._store_retry.error

    @property
    def saturated(self) -> bool:
        """Whether the bus should pause. While the store fails, messages stay with the broker."""
        return self.backlog.size > MAX_BYTES or bool(self._store_retry.error)

    def configure(self, apps: Mapping[str, App], limits: Limits) -> None:
        """Use `apps` and `limits` from the next group on. Silent devices follow in a scan."""
        self._next_apps, self._limits = apps, limits
        self._wake_event.set()

    def set_max_devices(self, max_devices: int) -> None:
        """Override the limit on stored devices, until the next `configure`."""
        self.sessions.max_devices = max_devices

    def stop(self) -> None:
        """Make `run` return once the messages received so far are committed and answered."""
        self._is_stopping = self._store_retry.is_stopping = True
        self._wake_event.set()

    def receive(self, message: Message) -> None:
        """Queue a `hello` or `loss` message."""
        if self._is_stopping:
            return  # it is not acknowledged, so the broker keeps it
        _, app, device, _ = message.topic.split("/")
        key = (app, device)
        if len(message.payload) > MAX_MESSAGE_BYTES:
            reason = f"A message may hold at most {MAX_MESSAGE_BYTES} bytes. Send smaller arrays."
            self._reject_message(key, message, "too_large", reason)
        elif len(app) > MAX_LEVEL_LENGTH or not 0 < len(device) <= MAX_LEVEL_LENGTH:
            reason = f"An app's name and a device's id must be 1 to {MAX_LEVEL_LENGTH} characters."
            self._reject_message(key, message, "bad_topic", reason)
        elif messages := self._coalescer.add_message(key, message):
            self._queue_messages({key: messages})

    def connected(self) -> None:
        """Publish every device's decision again."""
        self._scheduler.start_scan(republish=True)
        self._wake_event.set()

    async def load_state(self) -> None:
        """Read what the engine needs from the store before its first `step`."""
        self.sessions.device_count = await self._store_retry.call(self._store.count_devices)
        get_document = partial(self._store.get_document, BACKUP_DOCUMENT)
        if document := await self._store_retry.call(get_document):
            self.sessions.backup_time = msgspec.json.decode(document.body, type=float)
        # So that the first decisions after a restart have the fleet's statistics.
        self._apply_next_config()
        deadline = time.monotonic() + _STARTUP_SCAN_SECONDS
        while self._scheduler.is_scanning and time.monotonic() < deadline:
            await self._bus.publish(await self._scheduler.scan_page(self._clock()))

    async def run(self) -> None:
        """Serve until `stop` is called."""
        await self.load_state()
        tasks = [
            asyncio.create_task(self._run_maintenance_timer()),
            asyncio.create_task(self._run_coalescer_timer()),
        ]
        if self._exchange:
            tasks.append(asyncio.create_task(self._run_exchange(self._exchange)))
        try:
            while not self._is_stopping:
                self._wake_event.clear()
                await self.step()
                await (asyncio.sleep(0) if self.has_work() else self._wake_event.wait())
                for task in tasks:
                    if task.done():
                        task.result()
            await self._drain_backlog()
        finally:
            for pending in (*tasks, *self._busy_devices.values()):
                pending.cancel()

    def has_work(self) -> bool:
        """Return whether `step` has anything to do without waiting."""
        busy_devices, scheduler = self._busy_devices, self._scheduler
        return (
            self.backlog.has_messages(busy_devices)
            or scheduler.has_batches(busy_devices)
            or scheduler.is_scanning
            or self._may_have_labels
        )

    async def step(self) -> None:
        """Process one group: apply, commit, publish and acknowledge."""
        now, scheduler = self._clock(), self._scheduler
        self._apply_next_config()
        outgoing = await scheduler.scan_page(now) if scheduler.is_scanning else []
        is_maintenance_due = now >= self._next_maintenance_time
        if is_maintenance_due:
            self._next_maintenance_time = now + _MAINTENANCE_INTERVAL_SECONDS
            scheduler.poll_timers(now)
            await scheduler.poll_commands(self._busy_devices)
        if is_maintenance_due or self._may_have_labels:
            await scheduler.poll_labels(self._busy_devices)

        batches = await self._process_group(now)
        await self._commit_batches(batches, now)
        self._may_have_labels = any(batch.applied_labels for batch in batches)

        received, self._rejected_messages = self._rejected_messages, []
        rejections, self._rejections = self._rejections, {}
        for batch in batches:
            outgoing += batch.build_messages()
            received += batch.messages
        outgoing += [build_error_message(key, error) for key, error in rejections.items()]
        await self._bus.publish(outgoing)
        await self._bus.acknowledge(received)
        if self._on_commit and (records := [b.build_committed() for b in batches if b.cached]):
            self._on_commit(records)
        if is_maintenance_due:
            await self._run_maintenance(now)

    async def _process_group(self, now: float) -> list[DeviceBatch]:
        """Return the batches that are ready to commit, and start tasks for those that may wait."""
        group = self._scheduler.take_batches(self._busy_devices)
        for key, messages in self.backlog.take_group(self._busy_devices).items():
            if batch := group.get(key):
                batch.messages = messages
            else:
                group[key] = DeviceBatch(key, messages)
        batches = []
        for key, batch in group.items():
            if self._processor.may_wait(batch):
                task = asyncio.create_task(self._processor.process(batch, now))
                task.add_done_callback(self._on_task_done)
                self._busy_devices[key] = task
            else:
                batches.append(await self._processor.process(batch, now))
        finished_tasks, self._finished_tasks = self._finished_tasks, []
        for task in finished_tasks:
            batches.append(task.result())
            del self._busy_devices[batches[-1].key]
        return batches

    async def _commit_batches(self, batches: list[DeviceBatch], now: float) -> None:
        changes = [batch.build_change(now) for batch in batches if batch.entries]
        commands = [command for batch in batches for command in batch.commands]
        if changes or commands:
            await self._store_retry.call(partial(self._store.commit, changes, commands))
        for batch in batches:
            if batch.cached and batch.cached.is_stored:
                self.sessions.check_in(batch.key, batch.cached, now)
                session = batch.cached.session
                self._scheduler.set_deadline(batch.key, session.deadline)
                if self._coalescer.is_enabled:
                    self._coalescer.set_allowance(batch.key, session.count_routine_steps())

    async def _drain_backlog(self) -> None:
        """Commit what is queued. A device that still waits for its policy is left to the broker."""
        self._queue_messages(self._coalescer.take_all_messages())
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while True:
            await self.step()
            if self.backlog.has_messages(self._busy_devices) or self._finished_tasks:
                await asyncio.sleep(0)
            elif self._busy_devices and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            else:
                return

    async def _run_maintenance(self, now: float) -> None:
        self.sessions.evict_sessions(now)
        await self._prune_store()
        with suppress(StoreUnavailableError):
            await self._store.expire_predictions(now)
        if now >= self._next_scan_time and not self._scheduler.is_scanning:
            self._scheduler.start_scan()  # finds the devices that have become inactive
            self._next_scan_time = now + _SCAN_INTERVAL_SECONDS

    async def _prune_store(self) -> None:
        before = self._clock() - self._limits.history_days * 86400
        with suppress(StoreUnavailableError):
            await self._store.prune(before, int(self._limits.history_megabytes * 2**20))

    async def _run_maintenance_timer(self) -> None:
        while True:
            await _sleep_until_tick(_MAINTENANCE_INTERVAL_SECONDS)
            self._next_maintenance_time = 0.0  # even if the clock has been set back
            self._wake_event.set()

    async def _run_coalescer_timer(self) -> None:
        coalescer = self._coalescer
        while True:
            await (asyncio.sleep(TICK_SECONDS) if coalescer.is_enabled else _sleep_until_tick(1.0))
            self._queue_messages(coalescer.take_due_messages(time.monotonic()))

    async def _run_exchange(self, exchange: FleetExchange) -> None:
        while True:
            if not self.sessions.is_counting:
                with suppress(StoreUnavailableError):
                    remote = await exchange.exchange(self._pools.encode_local_totals())
                    self._pools.replace_remote_totals(remote)
            await _sleep_until_tick(_EXCHANGE_INTERVAL_SECONDS)

    def _apply_next_config(self) -> None:
        if self._next_apps is not None:
            self.sessions.configure(self._next_apps, self._limits.max_devices)
            self._next_apps, self._next_scan_time = None, self._clock() + _SCAN_INTERVAL_SECONDS
            self._scheduler.start_scan()

    def _on_task_done(self, task: asyncio.Task[DeviceBatch]) -> None:
        self._finished_tasks.append(task)
        self._wake_event.set()

    def _reject_message(self, key: DeviceKey, message: Message, code: str, reason: str) -> None:
        self._rejected_messages.append(Message(message.topic, b"", receipt=message.receipt))
        self._rejections[key] = MessageRejectedError(code, reason)
        self._wake_event.set()

    def _queue_messages(self, messages_by_device: Mapping[DeviceKey, Sequence[Message]]) -> None:
        for key, messages in messages_by_device.items():
            for message in messages:
                if not self.backlog.add_message(key, message):
                    reason = "This device's queue is full. Send it again after the next ack."
                    self._reject_message(key, message, "backlog_full", reason)
            self._wake_event.set()


async def _sleep_until_tick(interval: float) -> None:
    """Sleep until the next multiple of `interval` seconds, so that a worker's engines wake once."""
    await asyncio.sleep(interval - time.monotonic() % interval)
