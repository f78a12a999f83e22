"""The device's side of the protocol: hellos and events out; decisions, acks and errors in.

Brokers lose messages that they have acknowledged, so recovery is end to end. The hello is the one
probe: the engine answers it with an ack and the current decision. It is sent on every connection,
when an ack is overdue, and when a decision is overdue, and it is repeated until it is answered.
"""

import asyncio
import logging
import re
from math import inf
from typing import Protocol

import msgspec

from armful.adapters.client.faults import FaultTracker
from armful.adapters.client.spool import Spool
from armful.adapters.client.uploader import SpoolUploader
from armful.adapters.common.broker import Broker, compute_backoff
from armful.adapters.common.mqtt import Failure, MqttConnection, Receipt
from armful.engine.protocol.messages import Ack, Error, Hello
from armful.engine.protocol.topics import build_topic

logger = logging.getLogger("armful.client")

_DECISION_TIMEOUT_SECONDS = 2.0
_FAST_HELLO_COUNT = 15  # covers a broker cluster's leader election
_MEDIUM_HELLO_COUNT = 60
_HELLOS_BEFORE_WARNING = 6
_FAULT_SECONDS = 60.0


class LinkListener(Protocol):
    def build_hello(self) -> Hello: ...

    def handle_decision(self, payload: bytes, retained: bool) -> None: ...

    def needs_decision(self) -> bool:
        """Whether the device has no decision, or has used up its lease."""

    def notify_waiters(self) -> None: ...


class EngineLink:
    """Create it and call it on the device's event loop."""

    def __init__(
        self,
        broker: Broker,
        app: str,
        device: str,
        spool: Spool,
        faults: FaultTracker,
        listener: LinkListener,
    ) -> None:
        self._spool, self._faults, self._listener = spool, faults, listener
        self._url = broker.get_display_url()
        self._prefix = build_topic(app, device, "")
        # At QoS 1, NATS creates a replicated consumer per filter, which stalls when a node dies.
        subscriptions = {self._prefix + leaf: 0 for leaf in ("decision", "ack", "error")}
        self.connection = MqttConnection(broker, broker.client_id, subscriptions, self)
        min_interval = 1.0 if broker.get_profile().managed else 0.0
        self._uploader = SpoolUploader(
            spool, self.connection, self._prefix + "loss", faults, min_interval
        )
        self.online = False
        """Whether the engine is answering."""
        self.is_unreachable = False
        """Whether the latest connection or attempt has failed."""
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._hello_time = self._decision_timeout_time = inf
        self._hello_count = self._decision_request_count = 0
        self._last_warning = ""

    def send_now(self) -> None:
        """Send every event so far, without waiting for a full batch."""
        self._uploader.request_flush()
        self._advance()

    def request_hello(self) -> None:
        """Send a hello now, and repeat it until it is answered."""
        self._hello_time, self._hello_count = -inf, 0
        self._advance()

    def close(self) -> None:
        self.online = False
        if self._timer:
            self._timer.cancel()

    def on_connected(self) -> None:
        self.is_unreachable = False
        self._uploader.request_flush()
        self.request_hello()

    def on_disconnected(self, failure: Failure) -> None:
        self.online, self.is_unreachable = False, True
        self._uploader.handle_disconnect(may_be_oversized=failure.cause == "packet_size")
        self._report_failure(failure)
        self._listener.notify_waiters()

    def on_publish_result(self, topic: str, payload: bytes, failure: Failure | None) -> None:
        if failure:
            self._report_failure(failure)

    def on_message(self, topic: str, payload: bytes, retained: bool, receipt: Receipt) -> None:
        leaf = topic.rpartition("/")[2]
        try:
            if leaf == "decision":
                self._listener.handle_decision(payload, retained)
                if not (self.online or retained) and self._hello_count > _FAST_HELLO_COUNT:
                    self._hello_time = -inf  # the engine is back
            elif leaf == "ack":
                self._handle_ack(msgspec.json.decode(payload, type=Ack))
            else:
                error = msgspec.json.decode(payload, type=Error)
                self._warn_once(f"The engine rejected a message: {error.message}")
        except (ValueError, RecursionError) as error:
            text = f"The device ignored an invalid {leaf}: {error}."
            self._faults.set_fault(f"invalid {leaf}", text, _FAULT_SECONDS)
        self._advance()
        self._listener.notify_waiters()

    def _handle_ack(self, ack: Ack) -> None:
        if not isinstance(ack.boot, str):
            return
        if self._uploader.apply_ack(ack.boot, ack.seq, self._loop.time()):
            self.online = True
        elif ack.boot == self._spool.boot:  # it covers nothing new, so it answers a hello
            if not self.online:
                self._uploader.handle_silent_loss()
                self._last_warning = ""
            self.online, self._hello_time = True, inf

    def _advance(self) -> None:
        """Do whatever is due, and set the timer for the next deadline."""
        if not self.connection.connected:
            return
        now, next_time = self._loop.time(), inf
        if self.online and now >= self._uploader.get_timeout_time():
            self.online, self._hello_time = False, now
            # The broker is connected, so an engine that is late again may be overloaded.
            self._hello_count = _FAST_HELLO_COUNT if self._uploader.is_retrying else 0
        if self.online:
            next_time = min(self._uploader.send_batches(now), self._uploader.get_timeout_time())
        if not (self.online and self._listener.needs_decision()):
            self._decision_timeout_time, self._decision_request_count = inf, 0
        elif self._decision_timeout_time == inf:
            self._decision_timeout_time = now + _DECISION_TIMEOUT_SECONDS
        elif now >= self._decision_timeout_time:
            self._decision_request_count += 1
            delay = _compute_hello_delay(_FAST_HELLO_COUNT + self._decision_request_count)
            self._decision_timeout_time = now + delay
            self._publish_hello()
        if now >= self._hello_time:
            self._repeat_hello(now)
        next_time = min(next_time, self._hello_time, self._decision_timeout_time)
        if next_time < (self._timer.when() if self._timer else inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(next_time, self._handle_timer)

    def _handle_timer(self) -> None:
        self._timer = None
        self._advance()

    def _repeat_hello(self, now: float) -> None:
        self._hello_time = now + _compute_hello_delay(self._hello_count)
        self._hello_count += 1
        self._publish_hello()
        was_rejected = self._last_warning.startswith("The engine rejected")
        if self._hello_count == _HELLOS_BEFORE_WARNING and not (self.online or was_rejected):
            self._warn_once(
                f"no engine answers at {self._url}. Check that `armful serve` uses this broker, "
                f"and that the broker's ACL allows both of them to use {self._prefix}#."
            )

    def _publish_hello(self) -> None:
        payload = msgspec.json.encode(self._listener.build_hello())
        self.connection.publish(self._prefix + "hello", payload)

    def _report_failure(self, failure: Failure) -> None:
        text = f"{self._url}: {failure.message}"
        if failure.cause in ("acl", "duplicate_client_id") and re.search(r"[.\s]", self._prefix):
            text += (
                f" If the broker is NATS, the topic {self._prefix!r} may be the cause: NATS before "
                "2.10 rejects a dot in an app or device id, and no version accepts white space."
            )
        if failure.cause == "network":  # an outage needs no action on the device
            self._warn_once(text)
        else:
            self._faults.set_fault("connection", text, _FAULT_SECONDS)

    def _warn_once(self, text: str) -> None:
        if text != self._last_warning:
            logger.warning("%s", text)
        self._last_warning = text


def _compute_hello_delay(hello_count: int) -> float:
    """Return seconds. While the engine is down, hellos accumulate at the broker."""
    if hello_count < _FAST_HELLO_COUNT:
        return compute_backoff(0, initial=1.2)
    maximum = 4.0 if hello_count < _MEDIUM_HELLO_COUNT else 8.0
    return compute_backoff(0, initial=maximum, maximum=maximum)
