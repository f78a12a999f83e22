"""One persistent MQTT session of the engine, with backpressure and retries of failed publishes."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice

import structlog

from armful.adapters.common.broker import Broker, compute_backoff
from armful.adapters.common.mqtt import Failure, MqttConnection, Receipt
from armful.adapters.common.mqtt.failures import create_failure
from armful.adapters.mqtt.read_pacer import ReadPacer
from armful.engine.ports import Listener, Message

log = structlog.get_logger()

_MAX_UNSENT_COUNT = 256
"""A longer queue would only delay replies. In the engine's backlog, messages can share one."""
_RETRY_TIMEOUT_SECONDS = 300.0
"""After this long a message is abandoned. A device's next message triggers a new reply."""
_PROBLEM_SECONDS = 60.0
"""How long an oversized message is reported, and an inferred size limit is applied."""
_POLL_SECONDS = 0.05
_MAX_DEFERRED_COUNT = 10_000


class Channel:
    """Delivers messages on `filters` to `listener`, and publishes until the broker accepts.

    Only the latest message on a topic is retried, because it supersedes the earlier ones. Nothing
    is retried across a reconnect: `listener.connected` makes the engine republish its decisions.
    Other replies that are published while the connection is not ready wait for it, because a broker
    delivers a session's queue before it confirms the subscriptions.

    `side_topics` maps further topics, which are subscribed at QoS 0 if the broker allows it, to
    functions that receive their payloads. `on_state_change` is called with None after each connect,
    and with the failure after each disconnect or failed attempt.
    """

    def __init__(
        self,
        broker: Broker,
        client_id: str,
        filters: Collection[str],
        listener: Listener,
        side_topics: Mapping[str, Callable[[bytes], None]] | None = None,
        on_state_change: Callable[[Failure | None], None] = lambda failure: None,
    ) -> None:
        self._on_state_change = on_state_change
        self._listener, self._side_topics = listener, side_topics or {}
        subscriptions = dict.fromkeys(filters, 1) | dict.fromkeys(self._side_topics, 0)
        self.connection = MqttConnection(
            broker,
            client_id,
            subscriptions,
            self,
            persistent=True,
            optional_filters=self._side_topics,
        )
        self.received_count = self._failed_publish_count = 0
        self._max_unsent_count = int(broker.get_profile().max_publish_rate) or _MAX_UNSENT_COUNT
        self._unconfirmed: dict[str, Message] = {}
        self._first_failure_times: dict[str, float] = {}
        self._retry_topics: dict[str, None] = {}
        self._deferred: dict[str, Message] = {}
        self._retry_round = 0
        self._retry_timer: asyncio.TimerHandle | None = None
        self._pause_timer: asyncio.Handle | None = None
        self._pacer = ReadPacer()
        self._rejection: Failure | None = None
        self._size_failure: tuple[Failure, float] | None = None
        self._size_limit: tuple[int, float] = (0, 0.0)  # payload bytes, and when it expires

    async def run(self) -> None:
        """Stay connected until cancelled."""
        try:
            await self.connection.run()
        finally:
            self._clear()

    async def run_once(self) -> Failure:
        """Connect once, and return the failure that ends the connection."""
        try:
            return await self.connection.run_once()
        finally:
            self._clear()

    async def publish(self, messages: Sequence[Message]) -> None:
        """Queue `messages` in order, and wait while the queue is full."""
        connection = self.connection
        for message in messages:
            while connection.unsent_count >= self._max_unsent_count and connection.connected:
                connection.resume_reading()
                await asyncio.sleep(0.002)
            self._send(message)

    async def acknowledge(self, messages: Sequence[Message]) -> None:
        """Tell the broker that `messages` need no redelivery."""
        self.connection.acknowledge([message.receipt[1] for message in messages])

    async def drain(self) -> None:
        """Wait until the broker has replied to every publish, or the connection ends."""
        await self.connection.drain()

    def get_problems(self) -> list[str]:
        """Describe the current failures. Other threads can call this."""
        connection, problems = self.connection, []
        url, failure = connection.broker.get_display_url(), connection.failure
        if not connection.connected:
            problems.append(f"not connected to {url}" + (f": {failure.message}" if failure else ""))
        elif failure:
            problems.append(f"unstable connection to {url}: {failure.message}")
        if self._first_failure_times and (rejection := self._rejection):
            problems.append(rejection.message)
        if (size_failure := self._size_failure) and time.monotonic() < size_failure[1]:
            problems.append(size_failure[0].message)
        return problems

    def on_connected(self) -> None:
        self._on_state_change(None)
        deferred, self._deferred = self._deferred, {}
        for message in deferred.values():
            self._send(message)
        self._listener.connected()

    def on_disconnected(self, failure: Failure) -> None:
        if failure.cause == "packet_size" and self._unconfirmed:
            # Otherwise one oversized decision would end every connection, for all devices.
            size = max(len(message.payload) for message in self._unconfirmed.values())
            self._size_limit = (size, time.monotonic() + _PROBLEM_SECONDS)
        self._clear()
        self._on_state_change(failure)

    def on_message(self, topic: str, payload: bytes, retained: bool, receipt: Receipt) -> None:
        if topic in self._side_topics:
            self._side_topics[topic](payload)
            self.connection.acknowledge([receipt])
            return
        self.received_count += 1
        self._pacer.record_message(topic)
        if self._pause_timer is None:
            self._pause_timer = asyncio.get_running_loop().call_soon(self._finish_read)
        self._listener.receive(Message(topic, payload, False, (self.connection, receipt)))

    def on_publish_result(self, topic: str, payload: bytes, failure: Failure | None) -> None:
        if (latest := self._unconfirmed.get(topic)) is None:
            return
        if failure is None:
            if latest.payload is payload:
                del self._unconfirmed[topic]
            if self._first_failure_times.pop(topic, None):
                self._retry_round = 0
                if not self._first_failure_times:
                    self._rejection = None
            return
        self._log_failure(failure)
        self._rejection = self._rejection or failure
        self._first_failure_times.setdefault(topic, time.monotonic())
        if latest.payload is payload:
            self._retry_topics[topic] = None
            self._schedule_retry()

    def _send(self, message: Message) -> None:
        connection, topic, size = self.connection, message.topic, len(message.payload)
        is_oversized = 0 < self._size_limit[0] <= size and time.monotonic() < self._size_limit[1]
        if not is_oversized and connection.publish(topic, message.payload, message.retain):
            self._unconfirmed[topic] = message
        elif connection.connected:
            description = f"A message of {size} bytes on {topic[:600]!r} exceeds the broker's limit"
            failure = create_failure("packet_size", description)
            self._size_failure = (failure, time.monotonic() + _PROBLEM_SECONDS)
            self._unconfirmed.pop(topic, None)
            self._first_failure_times.pop(topic, None)
            self._log_failure(failure)
        elif not message.retain and len(self._deferred) < _MAX_DEFERRED_COUNT:
            self._deferred[topic] = message

    def _log_failure(self, failure: Failure) -> None:
        self._failed_publish_count += 1
        if self._failed_publish_count.bit_count() == 1:  # exponentially less often
            count = self._failed_publish_count
            log.warning("publish failed", cause=failure.cause, reason=failure.message, count=count)

    def _schedule_retry(self) -> None:
        if self._retry_timer is None:
            delay = compute_backoff(self._retry_round, initial=0.2, maximum=2.0)
            self._retry_timer = asyncio.get_running_loop().call_later(delay, self._retry)

    def _retry(self) -> None:
        self._retry_timer = None
        self._retry_round += 1
        deadline = time.monotonic() - _RETRY_TIMEOUT_SECONDS
        retry_count = max(self._max_unsent_count - self.connection.unsent_count, 1)
        for topic in list(islice(self._retry_topics, retry_count)):
            del self._retry_topics[topic]
            if self._first_failure_times.get(topic, deadline) < deadline:
                del self._first_failure_times[topic]
                self._unconfirmed.pop(topic, None)
            elif message := self._unconfirmed.get(topic):
                self._send(message)
        if self._retry_topics:
            self._schedule_retry()

    def _finish_read(self) -> None:
        self._pause_reading(self._pacer.compute_pause(time.monotonic()))

    def _pause_reading(self, seconds: float) -> None:
        """Pause for `seconds`, and then for as long as the listener is saturated."""
        self._pause_timer = None
        if self._listener.saturated:
            seconds = _POLL_SECONDS
        # PUBACK packets arrive on the same socket, and unsent messages wait for them.
        if seconds and not self.connection.unsent_count:
            self.connection.pause_reading()
        else:
            self.connection.resume_reading()
        if seconds:
            loop = asyncio.get_running_loop()
            self._pause_timer = loop.call_later(seconds, self._pause_reading, 0)

    def _clear(self) -> None:
        for timer in (self._retry_timer, self._pause_timer):
            if timer:
                timer.cancel()
        self._retry_timer = self._pause_timer = self._rejection = None
        self._unconfirmed, self._first_failure_times, self._retry_topics = {}, {}, {}
