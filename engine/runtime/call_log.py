"""The log entries that make a device's policy calls reproducible.

Fleet statistics and failures such as timeouts do not follow from the device's own log. Each is
logged before the input entry that caused the call, with the call's index within that entry.
"""

import msgspec

from armful.engine.core.fleet import FleetStatistics
from armful.engine.core.fleet_encoding import decode_statistics, encode_statistics
from armful.engine.ports import Entry, PolicyFailure

_decode_fleet = msgspec.msgpack.Decoder(tuple[int, bytes]).decode
_decode_failure = msgspec.json.Decoder(tuple[int, PolicyFailure]).decode


def build_fleet_entry(now: float, call_index: int, statistics: FleetStatistics) -> Entry:
    """Return the entry that records the `statistics` that a policy call received."""
    return Entry(now, "fleet", msgspec.msgpack.encode((call_index, encode_statistics(statistics))))


def decode_fleet_entry(entry: Entry) -> tuple[int, FleetStatistics]:
    """Return the call index and the statistics of a `fleet` entry."""
    call_index, data = _decode_fleet(entry.payload)
    return call_index, decode_statistics(data)


def build_failure_entry(now: float, call_index: int, failure: PolicyFailure) -> Entry:
    """Return the entry that records the `failure` of a policy call."""
    return Entry(now, "policy_failure", msgspec.json.encode((call_index, failure)))


def decode_failure_entry(entry: Entry) -> tuple[int, PolicyFailure]:
    """Return the call index and the failure of a `policy_failure` entry."""
    return _decode_failure(entry.payload)
