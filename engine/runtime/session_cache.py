"""The sessions in memory, and their contributions to the fleet statistics."""

import secrets
from collections.abc import Mapping

import msgspec
import structlog
from msgspec import Struct

from armful.engine.core.app import App
from armful.engine.ports import DeviceKey, Entry, Store
from armful.engine.protocol.errors import MessageRejectedError, format_suggestion
from armful.engine.runtime.fleet_pools import CountedContribution, FleetPools, get_pool_name
from armful.engine.runtime.kinds import SESSION_KINDS
from armful.engine.runtime.snapshots import restore_session
from armful.engine.sessions.app_encoding import decode_app, encode_app
from armful.engine.sessions.replies import Replies
from armful.engine.sessions.session import AnySession

log = structlog.get_logger()

MAX_CACHED_SESSIONS = 50_000
_IDLE_TIMEOUT_SECONDS = 900.0
_ENTRY_OVERHEAD_BYTES = 200
_NO_CONTRIBUTION = CountedContribution()


class CachedSession(Struct):
    """A session, and what this process knows of its stored form."""

    session: AnySession
    last_use_time: float
    is_stored: bool = True
    bytes_since_snapshot: int = 0
    bytes_since_checkpoint: int = 0
    checkpoint_time: float | None = None
    """None until this process has logged a checkpoint for the device."""
    counted: CountedContribution = _NO_CONTRIBUTION


def generate_epoch() -> str:
    """Return a random epoch, which distinguishes decisions before and after a reset."""
    return secrets.token_hex(4)


def estimate_entry_size(entry: Entry) -> int:
    """Return the cost of storing and replaying `entry`, in bytes."""
    return len(entry.payload) + _ENTRY_OVERHEAD_BYTES


class SessionCache:
    """Loads, creates and evicts sessions. A session is either cached or checked out."""

    def __init__(self, store: Store, pools: FleetPools) -> None:
        self._store, self._pools = store, pools
        self._sessions: dict[DeviceKey, CachedSession] = {}  # least recently used first
        # Until the startup scan ends, the devices whose stored contribution is in the pools.
        self._counted_devices: set[DeviceKey] | None = set()
        self.apps: Mapping[str, App] = {}
        self.configs: dict[str, bytes] = {}
        self.max_devices = 0
        self.device_count = 0
        self.backup_time = 0.0
        """When the state was copied, if it is a restored backup."""
        self.active_policy_call: tuple[DeviceKey, str] | None = None
        """The device and policy of an in-process call. A watchdog thread reads this."""

    @property
    def is_counting(self) -> bool:
        """Whether some stored contributions may be missing from the pools."""
        return self._counted_devices is not None

    def configure(self, apps: Mapping[str, App], max_devices: int) -> None:
        """Set the apps by name, and the limit on `device_count`."""
        self.apps, self.max_devices = apps, max_devices
        self.configs = {
            # The very object that sessions hold, so that comparing with theirs takes no time.
            name: decode_app(encode_app(app), type(app))[0]
            for name, app in apps.items()
        }

    def check_out(self, key: DeviceKey) -> CachedSession | None:
        """Remove the device's session from the cache and return it, if it is there."""
        return self._sessions.pop(key, None)

    def check_in(self, key: DeviceKey, cached: CachedSession, now: float) -> None:
        """Return a session to the cache, and count its present contribution."""
        session = cached.session
        if session.contribution is not cached.counted.data:
            counted = _get_contribution(key, session)
            if counted != cached.counted:
                self._pools.replace_contribution(cached.counted, counted)
            cached.counted = counted
        cached.last_use_time = now
        self._sessions[key] = cached

    async def load_session(self, key: DeviceKey, now: float) -> CachedSession | None:
        """Return the stored session, checked out, or None if the device is unknown."""
        if (stored := await self._store.load(key)) is None:
            return None
        try:
            session = restore_session(stored.snapshot)
        except msgspec.DecodeError as error:
            log.error("stored state is damaged", app=key[0], device=key[1], error=str(error))
            raise MessageRejectedError(
                "damaged_state", "This device's stored state is damaged."
            ) from None
        session.share_problem(now)
        for entry in stored.tail:
            _apply_tail_entry(session, entry)
        if 0 < session.last_seen <= self.backup_time:
            session.deduplicator.mark_restored()
        counted = _get_contribution(key, session)
        if self._mark_counted(key):
            self._pools.replace_contribution(_NO_CONTRIBUTION, counted)
        tail_bytes = sum(map(estimate_entry_size, stored.tail))
        return CachedSession(session, now, bytes_since_snapshot=tail_bytes, counted=counted)

    def create_session(self, key: DeviceKey, now: float) -> CachedSession:
        """Return a new session, checked out, or raise `MessageRejectedError`."""
        app = self.get_app(key[0])
        if self.device_count >= self.max_devices:
            raise MessageRejectedError(
                "too_many_devices", f"max_devices ({self.max_devices}) is reached."
            )
        self._mark_counted(key)
        session_type, config = SESSION_KINDS[app.kind], self.configs[key[0]]
        session = session_type(device=key[1], config=config, epoch=generate_epoch())
        return CachedSession(session, now, is_stored=False)

    def get_app(self, name: str) -> App:
        """Return the app `name`, or raise `MessageRejectedError`."""
        if (app := self.apps.get(name)) is None:
            hint = format_suggestion(name, self.apps)
            raise MessageRejectedError("unknown_app", f"There is no app {name!r}. {hint}")
        return app

    async def count_stored_contribution(self, key: DeviceKey, now: float) -> None:
        """Add the device's stored contribution to the pools, unless it is counted already."""
        if self._counted_devices is not None and key not in self._counted_devices:
            await self.load_session(key, now)

    def finish_counting(self) -> None:
        """Record that `count_stored_contribution` has covered every stored device."""
        self._counted_devices = None

    def evict_sessions(self, now: float) -> None:
        """Drop idle sessions from memory. Every cached session must be committed."""
        idle_keys: list[DeviceKey] = []
        for key, cached in self._sessions.items():
            is_full = len(self._sessions) - len(idle_keys) > MAX_CACHED_SESSIONS
            if not is_full and now - cached.last_use_time < _IDLE_TIMEOUT_SECONDS:
                break
            idle_keys.append(key)
        for key in idle_keys:
            del self._sessions[key]

    def _mark_counted(self, key: DeviceKey) -> bool:
        """Return whether the device was not counted before this call."""
        if self._counted_devices is None or key in self._counted_devices:
            return False
        self._counted_devices.add(key)
        return True


def _get_contribution(key: DeviceKey, session: AnySession) -> CountedContribution:
    if not session.contribution:
        return _NO_CONTRIBUTION
    return CountedContribution(get_pool_name(key[0], session.app), session.contribution)


def _apply_tail_entry(session: AnySession, entry: Entry) -> None:
    """Apply an entry that called no policy when it was logged."""
    session.is_passive = True
    next(session.apply(entry, Replies()), None)
    session.is_passive = False
