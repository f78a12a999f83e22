"""The inputs that do not come from the bus: timers, commands, labels and scans of the store."""

from collections.abc import Container
from contextlib import suppress
from functools import partial
from itertools import islice

from armful.engine.ports import DeviceKey, MatchedLabel, Message, OperatorCommand, Store
from armful.engine.protocol.errors import MessageRejectedError
from armful.engine.protocol.topics import build_topic
from armful.engine.runtime.backlog import MAX_GROUP_DEVICES
from armful.engine.runtime.device_batch import DeviceBatch
from armful.engine.runtime.device_processor import INACTIVE_SECONDS
from armful.engine.runtime.session_cache import SessionCache
from armful.engine.runtime.store_retry import StoreRetry
from armful.engine.sessions.app_encoding import compute_config_digest

_SCAN_PAGE_SIZE = 250
_LABEL_PAGE_SIZE = 250  # a decision waits for the page that is being applied


class Scheduler:
    """Collects a `DeviceBatch` for each device that needs processing without a message."""

    def __init__(self, store: Store, store_retry: StoreRetry, sessions: SessionCache) -> None:
        self._store, self._store_retry, self._sessions = store, store_retry, sessions
        self._batches: dict[DeviceKey, DeviceBatch] = {}
        self._deadlines: dict[DeviceKey, float] = {}
        self._scan_cursor: DeviceKey | None = None
        self._scan_generation = 0
        self._is_republishing = False
        self.is_scanning = False

    def has_batches(self, excluded_devices: Container[DeviceKey]) -> bool:
        """Return whether `take_batches` would return any."""
        return any(key not in excluded_devices for key in self._batches)

    def take_batches(self, excluded_devices: Container[DeviceKey]) -> dict[DeviceKey, DeviceBatch]:
        """Remove and return a group of batches of devices outside `excluded_devices`."""
        keys = (key for key in self._batches if key not in excluded_devices)
        return {key: self._batches.pop(key) for key in list(islice(keys, 8 * MAX_GROUP_DEVICES))}

    def set_deadline(self, key: DeviceKey, deadline: float | None) -> None:
        """Process the device at time `deadline`, or cancel its timer if that is None."""
        if deadline is None:
            self._deadlines.pop(key, None)
        else:
            self._deadlines[key] = deadline

    def poll_timers(self, now: float) -> None:
        """Schedule the devices whose deadline has passed."""
        for key in [key for key, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[key]
            self._get_batch(key)

    async def poll_commands(self, busy_devices: Container[DeviceKey]) -> None:
        """Schedule the stored commands. Those of `busy_devices` may be in progress, and wait."""
        commands_by_device: dict[DeviceKey, list[OperatorCommand]] = {}
        for command in await self._store_retry.call(self._store.list_commands):
            commands_by_device.setdefault((command.app, command.device), []).append(command)
        for key, commands in commands_by_device.items():
            if key not in busy_devices:
                self._get_batch(key).commands = commands

    async def poll_labels(self, busy_devices: Container[DeviceKey]) -> None:
        """Schedule a page of matched labels, except those of `busy_devices`."""
        labels_by_device: dict[DeviceKey, list[MatchedLabel]] = {}
        list_labels = partial(self._store.list_matched_labels, _LABEL_PAGE_SIZE)
        for label in await self._store_retry.call(list_labels):
            labels_by_device.setdefault((label.app, label.device), []).append(label)
        for key, labels in labels_by_device.items():
            if key not in busy_devices:
                self._get_batch(key).labels = labels

    def start_scan(self, republish: bool = False) -> None:
        """Scan every stored device, from the first. With `republish`, resend its decision."""
        self.is_scanning, self._scan_cursor = True, None
        self._is_republishing = self._is_republishing or republish
        self._scan_generation += 1

    async def scan_page(self, now: float) -> list[Message]:
        """Visit a page of devices: count contributions, restore timers and detect old configs.

        Return the decisions to publish again.
        """
        generation, sessions, messages = self._scan_generation, self._sessions, []
        list_summaries = partial(self._store.list_summaries, self._scan_cursor, _SCAN_PAGE_SIZE)
        page = await self._store_retry.call(list_summaries)
        digests = {name: compute_config_digest(config) for name, config in sessions.configs.items()}
        for summary in page:
            key = (summary.app, summary.device)
            if summary.has_contribution and sessions.is_counting:
                with suppress(MessageRejectedError):
                    await self._store_retry.call(
                        partial(sessions.count_stored_contribution, key, now)
                    )
            if summary.app not in digests:
                continue
            if summary.deadline is not None:
                self._deadlines.setdefault(key, summary.deadline)
            is_inactive = summary.has_contribution and now - summary.last_seen > INACTIVE_SECONDS
            if summary.config_digest != digests[summary.app] or is_inactive:
                self._get_batch(key).repeat_decision = self._is_republishing
            elif self._is_republishing and (summary.decision or summary.retired):
                topic = build_topic(*key, "decision")
                messages.append(Message(topic, summary.decision, retain=True))
        if generation == self._scan_generation:  # otherwise a reconnection has restarted the scan
            self._scan_cursor = (page[-1].app, page[-1].device) if page else None
            if not page:
                self.is_scanning = self._is_republishing = False
                sessions.finish_counting()
        return messages

    def _get_batch(self, key: DeviceKey) -> DeviceBatch:
        if (batch := self._batches.get(key)) is None:
            batch = self._batches[key] = DeviceBatch(key)
        return batch
