"""Classification of connection and publish failures by cause, each with its fix."""

import ssl
from collections.abc import Collection
from typing import Literal

from msgspec import Struct
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode

from armful.adapters.common.mqtt.publisher import OutgoingMessage

Cause = Literal[
    "network",
    "certificate",
    "credentials",
    "acl",
    "duplicate_client_id",
    "packet_size",
    "quota",
    "protocol",
]


class Failure(Struct, frozen=True):
    """Why a connection ended or a publish was rejected."""

    cause: Cause
    message: str


_FIXES: dict[Cause, str] = {
    "credentials": "Check the username, password, client id and client certificate.",
    "acl": "Allow this user to use that topic in the broker's ACL.",
    "duplicate_client_id": "Duplicate client id: give each process its own client_id.",
    "packet_size": "Raise the broker's maximum packet size.",
    "quota": "Raise the broker's quota, or select its limits with the broker setting `profile`.",
}
_CAUSES_BY_REASON_CODE: dict[int, Cause] = {
    **dict.fromkeys((0x00, 0x80, 0x88, 0x89, 0x8B, 0x8D, 0x98, 0x9C, 0x9D, 0xA0), "network"),
    **dict.fromkeys((0x85, 0x86, 0x8A, 0x8C), "credentials"),
    **dict.fromkeys((0x93, 0x96, 0x97, 0x9F), "quota"),
    0x87: "acl",
    0x8E: "duplicate_client_id",
    0x95: "packet_size",
}
# X509_V_ERR_* codes that only VERIFY_X509_STRICT reports.
_STRICT_VERIFY_CODES = range(78, 95)
_NAME_MISMATCH_CODES = (62, 64)


def create_failure(cause: Cause, description: str) -> Failure:
    """Return a Failure whose message is `description` followed by the fix for `cause`."""
    return Failure(cause, f"{description}. {_FIXES.get(cause, '')}".rstrip())


def classify_reason_code(action: str, packet_type: int, code: int, detail: str = "") -> Failure:
    """Return the Failure for a reason code in a packet of `packet_type`.

    `action` says what the broker did, and `detail` is the packet's Reason String.
    """
    cause = _CAUSES_BY_REASON_CODE.get(code, "protocol")
    if cause == "acl" and packet_type == PacketTypes.CONNACK:
        cause = "credentials"
    if code == 0x80 and packet_type == PacketTypes.SUBACK:
        cause = "acl"  # the only failure code of MQTT 3.1.1
    try:
        name = str(ReasonCode(packet_type, identifier=code))
    except (KeyError, ValueError):
        name = f"reason code {code:#x}"
    return create_failure(cause, f"The broker {action}: {name}" + f" ({detail!r})" * bool(detail))


def classify_socket_error(error: Exception) -> Failure:
    """Return the Failure for an exception from a TCP, TLS or WebSocket operation."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _STRICT_VERIFY_CODES:
            fix = (
                "Python 3.13 and later require the keyUsage and key identifier extensions in "
                "certificates from the system's trust store. Set ca_file to the CA certificate, "
                "or reissue the certificates with those extensions."
            )
        elif error.verify_code in _NAME_MISMATCH_CODES:
            fix = "Use the host name that is in the broker's certificate."
        else:
            fix = "Check ca_file, the certificate's validity dates and the system clock."
        reason = error.verify_message.rstrip(".")
        return Failure("certificate", f"TLS certificate verify failed: {reason}. {fix}")
    if isinstance(error, ssl.SSLError) and "ALERT" in (
        reason := getattr(error, "reason", "") or ""
    ):
        return Failure(
            "certificate",
            f"The broker rejected the TLS handshake: {reason}. Check the client certificate "
            "(cert_file and key_file) and alpn.",
        )
    return create_failure("network", f"The connection failed: {error}")


class CloseDiagnoser:
    """Infers why a broker closes established connections without a reason code.

    MQTT 3.1.1 has no way to give the reason, and Mosquitto 2.0.11 often omits it in MQTT 5.
    """

    def __init__(self, client_id: str | None) -> None:
        self._client_id = client_id
        self._close_count = self._retained_close_count = self.max_accepted_bytes = 0
        self._large_close_count = 0
        self._has_accepted_retained = False

    @property
    def is_retain_rejected(self) -> bool:
        """Whether the broker appears to close the connection at any retained message."""
        return self._retained_close_count >= 2 and not self._has_accepted_retained

    def record_accepted(self, message: OutgoingMessage) -> None:
        """Record that the broker acknowledged `message`."""
        self.max_accepted_bytes = max(self.max_accepted_bytes, len(message.payload))
        self._has_accepted_retained |= message.retain

    def reset(self) -> None:
        """Start a new count, because the broker was unreachable or a connection was stable."""
        self._close_count = self._large_close_count = 0
        if not self.is_retain_rejected:
            self._retained_close_count = 0

    def diagnose(self, failure: Failure, in_flight: Collection[OutgoingMessage]) -> Failure:
        """Return the probable cause of `failure`, a close with `in_flight` unacknowledged."""
        self._close_count += 1
        max_in_flight_bytes = max((len(message.payload) for message in in_flight), default=0)
        if max_in_flight_bytes > max(2 * self.max_accepted_bytes, 1024):
            self._large_close_count += 1
            if self._large_close_count == 1:
                return failure  # it can be a broker crash during the first large batch
            return create_failure(
                "packet_size",
                f"The broker closed the connection during a publish of {max_in_flight_bytes} "
                "bytes, which probably exceeds its packet size limit",
            )
        self._retained_close_count += any(message.retain for message in in_flight)
        if self._close_count < 3:
            return failure
        if in_flight and not self.max_accepted_bytes:
            return create_failure(
                "acl", "The broker closes the connection at each publish, and has accepted none"
            )
        if self._client_id is None:
            return failure  # a random id has no duplicate
        return create_failure(
            "duplicate_client_id",
            "The broker repeatedly accepts and then closes the connection, probably because "
            f"another process connects with the client id {self._client_id!r}",
        )
