"""`RemoteFleetService`: the methods of `FleetService` that the CLI uses, over HTTP."""

import ipaddress
import json
import os
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from msgspec.structs import asdict

from armful.adapters.common.outputs import open_output
from armful.adapters.http import API_PREFIX, MAX_BODY_BYTES, MAX_PAGE_SIZE
from armful.adapters.http.messages import ERROR_STATUSES, ErrorBody, RollbackRequest, TokenRequest
from armful.adapters.operations import records
from armful.adapters.operations.periods import ALL_TIME, Period
from armful.adapters.operations.tokens import TOKEN_VARIABLE, read_environment_token
from armful.adapters.sqlite.store import DATABASE
from armful.engine.protocol.errors import ArmfulError

T = TypeVar("T")

CA_FILE_VARIABLE = "ARMFUL_API_CA_FILE"

_TIMEOUT = httpx.Timeout(600, connect=10)
_ERROR_TYPES = {status: error_type for error_type, status in ERROR_STATUSES.items()}


@asynccontextmanager
async def connect_to_server(url: str) -> AsyncIterator["RemoteFleetService"]:
    """Connect to the API at `url`, with the token in ARMFUL_API_TOKEN."""
    base_url = _parse_url(url)
    if not (token := read_environment_token()):
        raise ArmfulError(
            f"--server needs a token in {TOKEN_VARIABLE}. An engine's first admin token is in the "
            "file api-token of its state directory."
        )
    async with httpx.AsyncClient(
        base_url=str(base_url).rstrip("/").removesuffix(API_PREFIX) + API_PREFIX,
        headers={"Authorization": f"Bearer {token}"},
        timeout=_TIMEOUT,
        verify=_create_tls_context() if base_url.scheme == "https" else False,
        trust_env=not _is_loopback(base_url.host),  # a proxy must not see a local request's token
    ) as client:
        try:
            yield RemoteFleetService(client)
        except httpx.HTTPError as error:
            advice = "Check that `armful serve --http` listens there"
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = f"To trust a private authority, set {CA_FILE_VARIABLE}"
            reason = str(error).rstrip(".") or type(error).__name__
            raise ArmfulError(f"The request to {url} failed: {reason}. {advice}.") from None


class RemoteFleetService:
    """Each method has the contract of the `FleetService` method of the same name."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client

    async def get_engine_status(self) -> records.EngineStatus:
        return await self._call("GET", ["engine"], records.EngineStatus)

    async def get_status(self) -> records.FleetStatus:
        return await self._call("GET", ["apps"], records.FleetStatus)

    async def list_devices(self, query: records.DeviceQuery) -> records.DevicePage:
        parameters = asdict(query)
        app = parameters.pop("app")
        path = ["devices"] if app is None else ["apps", app, "devices"]
        parameters["limit"] = query.limit or MAX_PAGE_SIZE
        # By key, since a device that registers meanwhile shifts the later pages.
        devices: dict[tuple[str, str], records.DeviceRecord] = {}
        while True:
            page = await self._call("GET", path, records.DevicePage, **parameters)
            devices |= {(device.app, device.device): device for device in page.devices}
            if query.limit or page.next_offset is None:
                return records.DevicePage(list(devices.values()), page.total, page.next_offset)
            parameters["offset"] = page.next_offset

    async def get_device(self, app: str, device: str) -> records.DeviceDetail:
        return await self._call("GET", ["apps", app, "devices", device], records.DeviceDetail)

    def iter_history(self, query: records.DeviceQuery) -> AsyncIterator[bytes]:
        return self._stream(
            "GET", ["history"], app=query.app, device=query.device, group=query.group
        )

    async def get_savings(self, app: str, period: Period = ALL_TIME) -> records.SavingsReport:
        path = ["apps", app, "savings"]
        return await self._call("GET", path, records.SavingsReport, **_format_period(period))

    async def get_arms(self, app: str, period: Period = ALL_TIME) -> records.ArmsReport:
        path = ["apps", app, "arms"]
        return await self._call("GET", path, records.ArmsReport, **_format_period(period))

    async def submit_labels(self, app: str, items: Sequence[Any]) -> records.LabelBatchResult:
        body = json.dumps(items, default=str).encode()
        if len(body) <= MAX_BODY_BYTES or len(items) == 1:
            return await self._call("POST", ["apps", app, "labels"], records.LabelBatchResult, body)
        middle = len(items) // 2
        results = (await self.submit_labels(app, items[:middle])).results
        results += (await self.submit_labels(app, items[middle:])).results
        return records.LabelBatchResult(Counter(result.status for result in results), results)

    async def submit_command(
        self, app: str, request: records.CommandRequest
    ) -> records.CommandResult:
        return await self._call("POST", ["apps", app, "commands"], records.CommandResult, request)

    async def apply_config(self, content: bytes, *, dry_run: bool = False) -> records.ConfigChange:
        return await self._call("PUT", ["config"], records.ConfigChange, content, dry_run=dry_run)

    async def roll_back_config(
        self, version: int | None = None, *, dry_run: bool = False
    ) -> records.ConfigChange:
        body = RollbackRequest(version, dry_run)
        return await self._call("POST", ["config", "rollback"], records.ConfigChange, body)

    async def list_changes(
        self, limit: int = 100, before: int | None = None
    ) -> list[records.ChangeRecord]:
        result_type = list[records.ChangeRecord]
        return await self._call("GET", ["changes"], result_type, limit=limit, before=before)

    async def list_tokens(self) -> list[records.TokenRecord]:
        return await self._call("GET", ["tokens"], list[records.TokenRecord])

    async def create_token(self, name: str, role: records.Role) -> records.CreatedToken:
        return await self._call("POST", ["tokens"], records.CreatedToken, TokenRequest(name, role))

    async def revoke_token(self, name: str) -> records.TokenRecord:
        return await self._call("DELETE", ["tokens", name], records.TokenRecord)

    async def write_backup(self, target: Path) -> None:
        if (target / DATABASE).exists():
            raise ArmfulError(f"{target} already holds a state. Choose a new directory.")
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_output(target / DATABASE) as file:
            async for chunk in self._stream("GET", ["backup"]):
                file.write(chunk)

    async def _call(
        self, method: str, path: list[str], result_type: type[T], body: Any = None, **query: Any
    ) -> T:
        content = b"".join([chunk async for chunk in self._stream(method, path, body, **query)])
        try:
            return msgspec.json.decode(content, type=result_type)
        except msgspec.DecodeError as error:
            raise ArmfulError(f"{self._client.base_url} is not Armful's API: {error}.") from None

    async def _stream(
        self, method: str, path: list[str], body: Any = None, **query: Any
    ) -> AsyncIterator[bytes]:
        if not all(segment and "/" not in segment for segment in path):
            raise ArmfulError(f"A name cannot be empty or contain a slash: {path[1:]}.")
        # Dots are escaped too, since a segment ".." would otherwise select another route.
        url = "/".join(quote(segment, safe="").replace(".", "%2E") for segment in path)
        content = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        parameters = {name: value for name, value in query.items() if value is not None}
        async with self._client.stream(method, url, content=content, params=parameters) as response:
            if not response.is_success:
                await response.aread()
                raise _build_error(response)
            async for chunk in response.aiter_bytes():
                yield chunk


def _build_error(response: httpx.Response) -> ArmfulError:
    with suppress(msgspec.DecodeError):
        detail = msgspec.json.decode(response.content, type=ErrorBody).detail
        if response.status_code == 401:
            detail = f"{detail} Check {TOKEN_VARIABLE}."
        if detail != response.reason_phrase:
            return _ERROR_TYPES.get(response.status_code, ArmfulError)(detail)
    return ArmfulError(
        f"{response.url} answered {response.status_code} {response.reason_phrase}. "
        "Give the address of `armful serve --http`."
    )


def _parse_url(text: str) -> httpx.URL:
    if "@" in text:
        raise ArmfulError(f"Keep credentials out of --server. Put the token in {TOKEN_VARIABLE}.")
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url.copy_with(query=None, fragment=None)
    raise ArmfulError(f"--server must be http://HOST:PORT or https://HOST:PORT, not {text!r}.")


def _create_tls_context() -> ssl.SSLContext:
    ca_file = os.environ.get(CA_FILE_VARIABLE) or None
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ArmfulError(f"{CA_FILE_VARIABLE}: cannot read {ca_file}: {error.strerror}") from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _format_period(period: Period) -> dict[str, Any]:
    return {
        name: datetime.fromtimestamp(timestamp, UTC).isoformat()
        for name, timestamp in period._asdict().items()
        if timestamp is not None
    }
