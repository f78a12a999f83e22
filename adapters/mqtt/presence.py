"""Engine heartbeats, which reveal a second engine and an ACL that silently blocks delivery."""

import os
import secrets
import socket
import time
from contextlib import suppress
from typing import Annotated

import msgspec
import structlog

from armful.engine.protocol.topics import ROOT

log = structlog.get_logger()

PRESENCE_TOPIC = f"{ROOT}/engines"
HEARTBEAT_SECONDS = 2.0
_EXPIRY_SECONDS = 7.0
_MAX_MISSED_HEARTBEATS = 3
_MAX_ENGINE_COUNT = 16
_SUSPENSION_SECONDS = 600.0


class _Heartbeat(msgspec.Struct):
    instance: Annotated[str, msgspec.Meta(max_length=64)]
    host: Annotated[str, msgspec.Meta(max_length=256)]
    pid: int
    leaving: bool = False


class PresenceMonitor:
    """Tracks the heartbeats on `PRESENCE_TOPIC`, including the echo of this engine's own."""

    def __init__(self) -> None:
        self._own = _Heartbeat(secrets.token_hex(8), socket.gethostname()[:256], os.getpid())
        self._others: dict[str, tuple[_Heartbeat, float]] = {}
        self._missed_count = self._unechoed_disconnect_count = 0
        self._has_echo = False
        self._resume_time = 0.0

    @property
    def is_suspended(self) -> bool:
        """Whether to send no heartbeat, because the broker seems to disconnect at each one."""
        return time.monotonic() < self._resume_time

    def record_disconnect(self) -> None:
        """Count a lost connection. Some brokers close it at a publish that their ACL denies."""
        if self._missed_count and not self._has_echo and not self.is_suspended:
            self._unechoed_disconnect_count += 1
            if self._unechoed_disconnect_count >= 2:
                self._resume_time = time.monotonic() + _SUSPENSION_SECONDS
                log.warning("heartbeats paused; allow their topic in the ACL", topic=PRESENCE_TOPIC)

    def create_heartbeat(self, *, leaving: bool = False) -> bytes:
        """Return the payload to publish, and expect its echo."""
        self._missed_count += 1
        return msgspec.json.encode(msgspec.structs.replace(self._own, leaving=leaving))

    def receive(self, payload: bytes) -> None:
        """Record a heartbeat. Ignore any other payload."""
        with suppress(ValueError, RecursionError):
            heartbeat = msgspec.json.decode(payload, type=_Heartbeat)
            if heartbeat.instance == self._own.instance:
                self._missed_count, self._has_echo = 0, True
                return
            others = self._get_live_engines()
            others.pop(heartbeat.instance, None)
            if not heartbeat.leaving and len(others) < _MAX_ENGINE_COUNT:
                others[heartbeat.instance] = (heartbeat, time.monotonic())
            self._others = others

    def get_problems(self) -> list[str]:
        """Describe each other engine. Other threads can call this."""
        return [
            f"another engine (process {heartbeat.pid} on {heartbeat.host!r}) uses this broker, so "
            "devices receive conflicting decisions. Stop one, or give each its own broker."
            for heartbeat, _ in self._get_live_engines().values()
        ]

    @property
    def is_echo_missing(self) -> bool:
        """Whether the broker has delivered none of the last heartbeats back to this engine."""
        return self._missed_count > _MAX_MISSED_HEARTBEATS

    def _get_live_engines(self) -> dict[str, tuple[_Heartbeat, float]]:
        oldest = time.monotonic() - _EXPIRY_SECONDS
        return {key: value for key, value in self._others.items() if value[1] > oldest}
