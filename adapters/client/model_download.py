"""Resumable HTTP downloads, with credentials that go only to the origins they were given for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from armful.adapters.common.broker import split_url
from armful.engine.protocol.errors import ArmfulError

if TYPE_CHECKING:
    import httpx

HTTP_PORTS = {"http": 80, "https": 443}
_MAX_REDIRECTS = 10
_RETRYABLE_STATUS_CODES = (408, 425, 429)

DownloadHeaders = Mapping[str, Mapping[str, str]]
"""Request headers by origin, such as {"https://models.example": {"Authorization": "..."}}."""

ReserveSpace = Callable[[int], None]
"""Called with the file's size in bytes before it grows to that size. Raises to abort."""


class TransientDownloadError(ArmfulError, ConnectionError):
    """A download failure that a retry may fix."""


class Downloader:
    """`timeout` is the seconds without progress after which a request fails."""

    def __init__(self, headers: DownloadHeaders, timeout: float) -> None:
        self._timeout = timeout
        self._headers_by_origin = {}
        for url, origin_headers in headers.items():
            origin = split_url(url, HTTP_PORTS)
            if not origin or not isinstance(origin_headers, Mapping):
                raise ArmfulError(
                    f"download_headers maps origins to headers, and {url!r} is not an origin with "
                    'a dict. Example: {"https://models.example": {"Authorization": "Bearer ..."}}.'
                )
            # A token that was read from a file usually ends with a newline.
            stripped = {name: value.strip() for name, value in origin_headers.items()}
            if not all(value.isascii() and value.isprintable() for value in stripped.values()):
                raise ArmfulError(f"The download_headers of {url!r} must be printable ASCII.")
            self._headers_by_origin[origin] = stripped

    def download(self, uri: str, path: Path, has_checksum: bool, reserve: ReserveSpace) -> None:
        """Complete the partial file `path` from `uri`, continuing after dropped connections.

        A partial file is resumed if the caller verifies a checksum afterwards, or if the server
        can confirm that the content is unchanged.
        """
        import httpx  # slow to import, and many devices never download

        largest_size = _get_size(path)
        try:
            with httpx.Client(timeout=self._timeout) as client:
                while True:
                    try:
                        return self._request(client, httpx.URL(uri), path, has_checksum, reserve)
                    except (httpx.NetworkError, httpx.RemoteProtocolError):
                        if _get_size(path) <= largest_size:
                            raise
                        largest_size = _get_size(path)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.DecodingError) as error:
            raise ArmfulError(f"The download failed: {error}") from None
        except httpx.HTTPError as error:
            message = f"The download failed with {type(error).__name__}: {error}"
            raise TransientDownloadError(message) from None

    def _request(
        self,
        client: "httpx.Client",
        url: "httpx.URL",
        path: Path,
        has_checksum: bool,
        reserve: ReserveSpace,
    ) -> None:
        validator_path = get_validator_path(path)
        validator = validator_path.read_bytes() if validator_path.exists() else b""
        size = _get_size(path) if has_checksum or validator else 0
        headers: dict[str, str] = {"Accept-Encoding": "identity"}
        if size:
            headers["Range"] = f"bytes={size}-"
            if validator and not has_checksum:
                headers["If-Range"] = validator.decode("ascii", "ignore")
        # httpx would forward custom headers, such as an API key, to a redirect's target.
        for _ in range(_MAX_REDIRECTS):
            origin = (url.scheme, url.raw_host.decode(), url.port or HTTP_PORTS.get(url.scheme, 0))
            credentials = self._headers_by_origin.get(origin, {})
            with client.stream("GET", url, headers=headers | credentials) as response:
                if size and response.status_code == 416:  # the partial file is too long
                    path.unlink()
                    return self._request(client, url, path, has_checksum, reserve)
                if not response.next_request:
                    return _save_response(response, path, size, reserve)
                url = response.next_request.url
            if origin[0] == "https" and url.scheme != "https" and not has_checksum:
                raise ArmfulError("The download is redirected from https to http, with no sha256.")
        raise ArmfulError(f"The download is redirected more than {_MAX_REDIRECTS} times.")


def get_validator_path(path: Path) -> Path:
    """Return the file that holds the ETag or Last-Modified value of the partial file `path`."""
    return path.with_suffix(".validator")


def _save_response(
    response: "httpx.Response", path: Path, resume_at: int, reserve: ReserveSpace
) -> None:
    status, headers = response.status_code, response.headers
    if status not in (200, 206):
        is_transient = status >= 500 or status in _RETRYABLE_STATUS_CODES
        hint = " Check download_headers." if status in (401, 403) else ""
        raise (TransientDownloadError if is_transient else ArmfulError)(
            f"{response.url.host} answered the download with HTTP {status}.{hint}"
        )
    size = resume_at if status == 206 else 0
    if status == 206 and not headers.get("Content-Range", "").startswith(f"bytes {size}-"):
        path.unlink(missing_ok=True)
        raise TransientDownloadError(f"{response.url.host} sent the wrong byte range.")
    reserve(size + int(headers.get("Content-Length", 0)))
    with path.open("ab" if size else "wb") as file:
        if not size:
            etag = headers.get("ETag", "W/")
            validator = headers.get("Last-Modified", "") if etag.startswith("W/") else etag
            get_validator_path(path).write_bytes(validator.encode())
        for chunk in response.iter_bytes():
            size += len(chunk)
            reserve(size)
            file.write(chunk)
    total = headers.get("Content-Range", "").rpartition("/")[2]
    if total.isdecimal() and size < int(total):
        raise TransientDownloadError(f"{response.url.host} sent only {size} of {total} bytes.")


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
