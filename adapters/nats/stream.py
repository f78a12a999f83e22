"""The JetStream calls that a cluster needs, retried across leader elections.

Every read goes to the stream's leader, and none creates a consumer: a replica can lag, and a new
consumer can be assigned to a node that has just failed.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from nats import errors
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.api import Header, StreamState
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from armful.adapters.nats.connection import Connection, TransientRequestError
from armful.engine.ports import StoreUnavailableError
from armful.engine.protocol.errors import ArmfulError

T = TypeVar("T")

RETRY_TIMEOUT_SECONDS = 15.0
"""How long a request is retried. A leader election takes 4 to 9 s."""
_REQUEST_TIMEOUT_SECONDS = 1.0
_CREATE_TIMEOUT_SECONDS = 5.0
_PROBE_INTERVAL_SECONDS = 0.1
_FIRST_WRITE_SETTLE_SECONDS = 0.25
_PAGE_SIZE = 16
_FIRST_VERSION_WITH_ATOMIC_SWAP = (2, 10)

_MESSAGE_NOT_FOUND, _STREAM_NOT_FOUND, _NAME_IN_USE = 10037, 10059, 10058
_WRONG_LAST_SEQUENCE, _NOT_CLUSTERED = 10071, 10074
_NO_LEADER, _NO_SUITABLE_PEERS, _STREAM_OFFLINE, _WRITE_IN_FLIGHT = 10008, 10005, 10118, 10164
_TRANSIENT_CODES = (None, _NO_LEADER, _NO_SUITABLE_PEERS, _STREAM_OFFLINE, _WRITE_IN_FLIGHT)


class FencedError(ArmfulError):
    """A compare-and-swap failed: another worker wrote last, so this one's state is stale."""


class RequestRejectedError(StoreUnavailableError):
    """JetStream answered with the error `code`."""

    code: int | None = None


class StoredMessage(Struct):
    subject: str
    sequence: int
    data: bytes


class _SubjectCounts(Struct):
    subjects: dict[str, int] = {}


class _SubjectPage(Struct):
    error: dict[str, Any] | None = None
    state: _SubjectCounts = msgspec.field(default_factory=_SubjectCounts)
    total: int = 0


class Stream:
    """One stream. Subjects are passed and returned without the prefix that they share."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name, self._prefix = f"ARMFUL_{name.upper()}", f"armful-{name}."
        self._leader_probe: asyncio.Task[None] | None = None

    async def exists(self) -> bool:
        try:
            await self.get_state()
        except RequestRejectedError as error:
            if error.code != _STREAM_NOT_FOUND:
                raise
            return False
        return True

    async def create(self, **settings: Any) -> None:
        """Create the stream unless it exists: three replicas, or one on a single node."""
        if await self.exists():
            return
        settings |= {"name": self.name, "subjects": [f"{self._prefix}>"], "storage": "file"}

        async def add_stream(jetstream: JetStreamContext) -> None:
            try:
                await jetstream.add_stream(num_replicas=3, **settings)
            except APIError as error:
                if error.err_code == _NOT_CLUSTERED:
                    await jetstream.add_stream(num_replicas=1, **settings)
                elif error.err_code != _NAME_IN_USE:
                    raise

        await self._call(add_stream, _CREATE_TIMEOUT_SECONDS)

    async def publish(self, subject: str, data: bytes) -> int:
        """Append `data` and return its sequence number. A retry can append it twice."""
        return (await self._call(lambda js: js.publish(self._prefix + subject, data))).seq

    async def compare_and_swap(self, subject: str, data: bytes, expected_sequence: int) -> int:
        """Append `data` if the subject's last sequence number is `expected_sequence` (0: none).

        Raises `FencedError` otherwise. A write whose reply was lost is recognized by its `data`,
        which must therefore differ from that of every other write.

        NATS 2.9 compares before it replicates, so there, overlapping writes can all succeed. A
        subject with competing writers needs `compare_and_swap_contended`, and readers of any other
        must expect the duplicate that a retry can leave.
        """
        headers = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(expected_sequence)}

        async def publish_if_unchanged(jetstream: JetStreamContext) -> int | None:
            # NATS 2.9 replicates a write that expects no message even if it fails. A node that is
            # killed soon afterwards then stores other messages twice when it restarts.
            must_check_empty = not expected_sequence and not self._is_swap_atomic
            if must_check_empty and await self._has_message(jetstream, subject):
                return None
            return (await jetstream.publish(self._prefix + subject, data, headers=headers)).seq

        try:
            sequence = await self._call(publish_if_unchanged)
        except RequestRejectedError as error:
            if error.code != _WRONG_LAST_SEQUENCE:
                raise
            sequence = None
        return sequence or await self._confirm_last_write(subject, data)

    async def compare_and_swap_contended(
        self, subject: str, data: bytes, expected_sequence: int
    ) -> int:
        """Like `compare_and_swap`, but it also selects one of several writers on NATS 2.9.

        There a write that NATS delays can still succeed after another has been confirmed.
        """
        if self._is_swap_atomic:
            return await self.compare_and_swap(subject, data, expected_sequence)

        async def publish_if_empty(jetstream: JetStreamContext) -> bool:
            # One call, so that a retry checks the subject again.
            if await self._has_message(jetstream, subject):
                return False
            await jetstream.publish(self._prefix + subject, data)
            return True

        if expected_sequence:
            await self.compare_and_swap(subject, data, expected_sequence)
        elif await self._call(publish_if_empty):
            # Another writer may have seen the subject empty too, and not have written yet.
            await asyncio.sleep(_FIRST_WRITE_SETTLE_SECONDS)
        # Every overlapping write precedes this one in the Raft log. The last of them wins.
        await self.publish("barrier", b"")
        return await self._confirm_last_write(subject, data)

    @property
    def _is_swap_atomic(self) -> bool:
        return self.connection.server_version >= _FIRST_VERSION_WITH_ATOMIC_SWAP

    async def _has_message(self, jetstream: JetStreamContext, subject: str) -> bool:
        """Make one request with no retry, for use inside a function that `_call` retries."""
        with suppress(NotFoundError):
            await jetstream.get_last_msg(self.name, self._prefix + subject)
            return True
        return False

    async def _confirm_last_write(self, subject: str, data: bytes) -> int:
        if (last := await self.get_last_message(subject)) and last.data == data:
            return last.sequence
        raise FencedError(f"another worker has written {self._prefix}{subject}")

    async def get_message(self, sequence: int) -> StoredMessage | None:
        return await self._get(seq=sequence)

    async def get_last_message(self, subject: str) -> StoredMessage | None:
        return await self._get(subject=self._prefix + subject)

    async def get_next_message(self, pattern: str, after: int = 0) -> StoredMessage | None:
        """Return the first message that matches `pattern` with a sequence number over `after`."""
        return await self._get(seq=after + 1, subject=self._prefix + pattern, next=True)

    async def iter_pages(self, after: int) -> AsyncIterator[tuple[list[StoredMessage], int]]:
        """Yield the current messages past sequence `after` in pages, each with its end sequence."""
        state = await self.get_state()
        for start in range(max(after + 1, state.first_seq, 1), state.last_seq + 1, _PAGE_SIZE):
            sequences = range(start, min(start + _PAGE_SIZE, state.last_seq + 1))
            messages = await gather_all(map(self.get_message, sequences))
            yield list(filter(None, messages)), sequences[-1]

    async def list_subjects(self, pattern: str) -> list[str]:
        """Return the sorted subjects that match `pattern` and hold a message."""
        subjects: set[str] = set()

        async def request_page(_: JetStreamContext) -> _SubjectPage:
            # nats-py's stream_info takes no offset, and a page has at most 100,000 subjects.
            request = {"subjects_filter": self._prefix + pattern, "offset": len(subjects)}
            client = await self.connection.get_client()
            reply = await client.request(
                f"$JS.API.STREAM.INFO.{self.name}", msgspec.json.encode(request), 2
            )
            page = msgspec.json.decode(reply.data, type=_SubjectPage)
            if page.error:
                APIError.from_error(page.error)
            return page

        while True:
            page, previous_count = await self._call(request_page), len(subjects)
            subjects.update(page.state.subjects)
            if len(subjects) >= page.total or len(subjects) == previous_count:
                return sorted(subject.removeprefix(self._prefix) for subject in subjects)

    async def get_state(self) -> StreamState:
        """Return the stream's message count, size and range of sequence numbers."""
        return (await self._call(lambda js: js.stream_info(self.name))).state

    async def purge(self, pattern: str, before: int | None = None) -> None:
        """Delete the messages that match `pattern`: all, or those below the sequence `before`."""
        if before is None or before > 1:  # NATS treats 1, like 0, as no limit
            await self._call(lambda js: js.purge_stream(self.name, before, self._prefix + pattern))

    async def _get(self, **request: Any) -> StoredMessage | None:
        try:
            message = await self._call(lambda js: js.get_msg(self.name, **request))
        except RequestRejectedError as error:
            if error.code != _MESSAGE_NOT_FOUND:
                raise
            return None
        assert message.subject and message.seq
        subject = message.subject.removeprefix(self._prefix)
        return StoredMessage(subject, message.seq, message.data or b"")

    async def _call(
        self,
        request: Callable[[JetStreamContext], Awaitable[T]],
        timeout: float = _REQUEST_TIMEOUT_SECONDS,
    ) -> T:
        if self._leader_probe is None or self._leader_probe.done():
            with suppress(TransientRequestError):  # tenacity costs as much CPU as a request
                return await self._send(request, timeout)
        start_time = time.monotonic()

        async def retry_request() -> T:
            await self._wait_for_leader()
            # The leader answers, so another timeout means that it is slow: allow more each time.
            return await self._send(request, timeout + (time.monotonic() - start_time) / 2)

        try:
            return await AsyncRetrying(
                retry=retry_if_exception_type(TransientRequestError),
                stop=stop_after_delay(RETRY_TIMEOUT_SECONDS),
                wait=wait_fixed(_PROBE_INTERVAL_SECONDS),
                reraise=True,
            )(retry_request)
        except TransientRequestError as error:
            raise StoreUnavailableError(self._format_error(error)) from None

    async def _send(self, request: Callable[[JetStreamContext], Awaitable[T]], timeout: float) -> T:
        async with self.connection.request_slots:
            client = await self.connection.get_client()
            try:
                return await request(_get_context(client, timeout))
            except APIError as error:
                reason = error.description or "JetStream is not enabled, or has no leader"
                if error.err_code in _TRANSIENT_CODES:
                    raise TransientRequestError(reason) from None
                rejection = RequestRejectedError(self._format_error(reason))
                rejection.code = error.err_code
                raise rejection from None
            except (errors.NoRespondersError, NoStreamResponseError):
                raise TransientRequestError("JetStream is not enabled, or has no leader") from None
            except (errors.Error, OSError):
                reason = self.connection.permission_error or "the JetStream request timed out"
                raise TransientRequestError(reason) from None

    async def _wait_for_leader(self) -> None:
        if self._leader_probe is None or self._leader_probe.done():
            self._leader_probe = asyncio.create_task(self._probe_leader())
        await asyncio.shield(self._leader_probe)

    async def _probe_leader(self) -> None:
        """Return when the leader answers, or after the retry timeout.

        NATS drops requests during an election. Small overlapping probes, shared by all callers,
        detect its end without waiting for a timeout or resending large requests.
        """
        answered = asyncio.Event()

        async def send_probe() -> None:
            with suppress(TransientRequestError):
                with suppress(ArmfulError):  # "not found" is an answer, and a fatal error ends it
                    await self._send(
                        lambda js: js.get_msg(self.name, subject=self._prefix + "_"), 2
                    )
                answered.set()

        probes = []
        for _ in range(int(RETRY_TIMEOUT_SECONDS / _PROBE_INTERVAL_SECONDS)):
            probes.append(asyncio.create_task(send_probe()))
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), _PROBE_INTERVAL_SECONDS)
                break
        for probe in probes:
            probe.cancel()

    def _format_error(self, reason: object) -> str:
        return f"NATS at {self.connection.address}: {self.name}: {reason}"


@lru_cache(maxsize=8)
def _get_context(client: Client, timeout: float) -> JetStreamContext:
    return client.jetstream(timeout=timeout)


async def gather_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await `calls` concurrently. Raises only after all end, and prefers a `FencedError`."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    if failures := [result for result in results if isinstance(result, BaseException)]:
        raise max(failures, key=lambda failure: isinstance(failure, FencedError))
    return results  # type: ignore[return-value]
