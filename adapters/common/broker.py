"""The address, credentials and limits of an MQTT broker, for the engine and for devices."""

import codecs
import os
import random
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote, urlsplit

from msgspec import Meta, Struct

from armful.engine.protocol.errors import ArmfulError, format_suggestion

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_TLS_SCHEMES = ("mqtts", "wss")
_WEBSOCKET_SCHEMES = ("ws", "wss")


class BrokerProfile(Struct, frozen=True):
    """The limits of a broker that its CONNACK packet does not announce."""

    host_pattern: str = ""
    managed: bool = False
    """A cloud service with per-connection quotas."""
    max_packet_bytes: int = 2**28
    max_in_flight: int = 1000
    max_publish_rate: float = 0.0
    """Messages per second that one connection sends; 0 is unlimited."""
    min_connect_interval: float = 0.0
    """Seconds."""
    retain_available: bool = True
    connection_count: int = 1
    """The default number of the engine's connections."""
    alpn: str = "mqtt"
    """The default ALPN protocol on port 443."""


# Both services allow 100 messages a second on a connection, and AWS counts both directions. Sending
# 60 leaves 40 for receiving. Both ration retained messages, which the protocol does not need.
PROFILES = {
    "standard": BrokerProfile(),
    "aws-iot-core": BrokerProfile(
        host_pattern=r".+\.iot\.[\w-]+\.amazonaws\.com(\.cn)?",
        managed=True,
        max_packet_bytes=128_000,
        max_in_flight=100,
        max_publish_rate=60,
        min_connect_interval=1.1,
        retain_available=False,
        connection_count=48,
        alpn="x-amzn-mqtt-ca",
    ),
    "azure-event-grid": BrokerProfile(
        host_pattern=r".+\.eventgrid\.azure\.net",
        managed=True,
        max_packet_bytes=64_000,  # the quota of bytes in flight, which is below the message limit
        max_in_flight=100,
        max_publish_rate=60,
        min_connect_interval=1.1,
        retain_available=False,
        connection_count=48,
    ),
}


class Broker(Struct, frozen=True, forbid_unknown_fields=True):
    """A broker's URL and credentials. It names the source of a password and never holds one."""

    url: str = ""
    client_id: str | None = None
    username: str | None = None
    password_env: str = "ARMFUL_PASSWORD"
    password_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    alpn: str | None = None
    """The TLS ALPN protocol. For mqtts:// on port 443, the default is the profile's."""
    profile: str | None = None
    """A key of `PROFILES`. The default is detected from the host name."""
    connections: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """The number of the engine's connections. The default is the profile's."""

    def get_address(self) -> tuple[str, int]:
        """Return the host and port. Raise ArmfulError if `url` is invalid."""
        if "@" in self.url:
            raise ArmfulError(
                "Keep credentials out of the broker's URL. Set username, and put the password in "
                f"${self.password_env} or in password_file."
            )
        if parts := split_url(self.url, _DEFAULT_PORTS):
            return parts[1:]
        raise ArmfulError(
            f"The broker {self.get_display_url()!r} is not an address such as mqtt://HOST:1883, "
            "mqtts://HOST or wss://HOST/mqtt."
        )

    def get_websocket_path(self) -> str | None:
        """Return the HTTP request path of a ws:// or wss:// URL, and None for other URLs."""
        parts = urlsplit(self.url.strip())
        if parts.scheme not in _WEBSOCKET_SCHEMES:
            return None
        path = (parts.path or "/mqtt") + (f"?{parts.query}" if parts.query else "")
        return quote(path, safe="%/?:&=+,;$!*'()")

    def get_display_url(self) -> str:
        """Return `url` without its query, which can contain a token."""
        return self.url.partition("?")[0]

    def get_profile(self) -> BrokerProfile:
        """Return the limits that `profile` names, or those that match the host name."""
        if self.profile is None:
            host = self.get_address()[0]
            matches = (each for each in PROFILES.values() if re.fullmatch(each.host_pattern, host))
            return next(matches, PROFILES["standard"])
        if self.profile not in PROFILES:
            suggestion = format_suggestion(self.profile, PROFILES)
            raise ArmfulError(f"The broker profile {self.profile!r} is unknown. {suggestion}")
        return PROFILES[self.profile]

    def read_password(self) -> str | None:
        """Return the password from `password_file`, or from the variable `password_env`."""
        if self.password_file and not self.username:
            raise ArmfulError("The broker's password_file needs a username too.")
        if self.password_file:
            try:
                data = Path(self.password_file).read_bytes()
                is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                return data.decode("utf-16" if is_utf16 else "utf-8-sig").rstrip("\r\n")
            except (OSError, UnicodeDecodeError) as error:
                reason = getattr(error, "strerror", "it is not UTF-8 text")
                raise ArmfulError(
                    f"Cannot read the password_file {self.password_file}: {reason}."
                ) from None
        return os.environ.get(self.password_env) if self.username else None

    def create_tls_context(self) -> ssl.SSLContext | None:
        """Return a context that verifies the certificate and host name, or None without TLS."""
        scheme = urlsplit(self.url.strip()).scheme
        if scheme not in _TLS_SCHEMES:
            if self.ca_file or self.cert_file or self.key_file or self.alpn:
                raise ArmfulError(
                    "Certificates or alpn are set, so the broker's URL must be mqtts:// or wss://."
                )
            return None
        if self.key_file and not self.cert_file:
            raise ArmfulError("The broker's key_file needs a cert_file too.")
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            files = [str(file) for file in (self.ca_file, self.cert_file, self.key_file) if file]
            raise ArmfulError(
                f"Cannot load {', '.join(files)} as unencrypted PEM: {error}"
            ) from None
        if self.ca_file:
            # Python 3.13 requires X.509 extensions that a private CA made as mosquitto-tls(7)
            # describes does not have. This keeps the verification of Python 3.12.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.alpn or (scheme == "mqtts" and self.get_address()[1] == 443):
            context.set_alpn_protocols([self.alpn or self.get_profile().alpn])
        return context


def split_url(url: str, ports: Mapping[str, int]) -> tuple[str, str, int] | None:
    """Return the scheme, host and port of `url`, or None if it is invalid.

    `ports` maps each allowed scheme to its default port. Only WebSocket URLs can have a path.
    """
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        host = (parts.hostname or "").encode("idna").decode()
        is_path_valid = parts.path in ("", "/") or parts.scheme in _WEBSOCKET_SCHEMES
        if host and parts.scheme in ports and is_path_valid and parts.port != 0:
            return parts.scheme, host, parts.port or ports[parts.scheme]
    return None


def compute_backoff(failure_count: int, initial: float = 0.1, maximum: float = 10.0) -> float:
    """Return an exponential retry delay in seconds, with jitter to desynchronize a fleet."""
    return min(initial * 2.0 ** min(failure_count, 30), maximum) * random.uniform(0.5, 1.0)
