"""Replay of an exported history through the engine's sessions, checked against its record."""

from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from armful.adapters.common.history import HistoryLine, read_history
from armful.adapters.policies.lookup import find_policy, is_file_policy
from armful.engine.core.fleet import FleetStatistics
from armful.engine.ports import DeviceKey, Entry, PolicyFailure, PolicyRequest, PolicyResult
from armful.engine.protocol.errors import ArmfulError
from armful.engine.runtime.call_log import decode_failure_entry, decode_fleet_entry
from armful.engine.runtime.snapshots import SNAPSHOT_FORMAT, get_snapshot_format, restore_session
from armful.engine.sessions.learner import FindPolicy, PolicyType
from armful.engine.sessions.policy_call import run_policy
from armful.engine.sessions.replies import Replies


class DeviceReplay:
    """One device's session, driven by its history.

    The part of a history that an earlier release logged came from that release's policies and
    lease rules. There the recorded decisions are adopted, and only the ledger is checked.
    """

    def __init__(self, checkpoint: bytes, find_policy: FindPolicy) -> None:
        self._find_policy = find_policy
        self._unmatched_decisions: deque[bytes] = deque()
        self._statistics: dict[int, FleetStatistics] = {}
        self._failures: dict[int, PolicyFailure] = {}
        self.decision_count = self.adopted_decision_count = 0
        self._restore_checkpoint(checkpoint)

    def apply_line(self, line: HistoryLine) -> None:
        """Apply `line`, or raise `ArmfulError` if the replay differs from it."""
        unmatched = self._unmatched_decisions
        if line.kind == "decision":
            self.decision_count += 1
            payload = line.entry.payload
            if self._is_earlier_format:
                self._adopt_decision(payload, line.at)
            elif not unmatched or unmatched.popleft() != payload:
                raise self._build_mismatch_error()
        elif unmatched or (line.kind == "ledger" and self.session.ledger != line.ledger):
            raise self._build_mismatch_error()
        elif line.kind == "checkpoint":
            if self._is_earlier_format:
                self._restore_checkpoint(line.entry.payload)
        elif line.kind == "fleet":
            self._statistics.update([decode_fleet_entry(line.entry)])
        elif line.kind == "policy_failure":
            self._failures.update([decode_failure_entry(line.entry)])
        elif line.kind != "ledger":
            self._apply_entry(line.entry)

    def _restore_checkpoint(self, checkpoint: bytes) -> None:
        self.session = restore_session(checkpoint)
        self._is_earlier_format = get_snapshot_format(checkpoint) < SNAPSHOT_FORMAT
        self.session.is_passive = self._is_earlier_format

    def _adopt_decision(self, message: bytes, timestamp: float) -> None:
        self.adopted_decision_count += 1
        if message:
            self.session.adopt_decision(message, timestamp)

    def _apply_entry(self, entry: Entry) -> None:
        replies = Replies()
        calls = self.session.apply(entry, replies)
        with suppress(StopIteration):
            request = next(calls)
            for call_index in count():
                request = calls.send(self._run_call(request, call_index))
        self._statistics.clear()
        self._failures.clear()
        if not self._is_earlier_format:
            self._unmatched_decisions += replies.decisions

    def _run_call(self, request: PolicyRequest, call_index: int) -> PolicyResult | PolicyFailure:
        if request.now is not None:
            request.now = replace(request.now, fleet=self._statistics.get(call_index))
        return self._failures.get(call_index) or run_policy(request, self._find_policy)

    def _build_mismatch_error(self) -> ArmfulError:
        cause = self.session.fault or "the policy's code or the file has changed since the export"
        return ArmfulError(f"the replay departs from the record here: {cause}")


def replay_history(
    path: Path, device: str | None, policy: str | None
) -> dict[DeviceKey, DeviceReplay]:
    """Replay the history at `path`, of `device` or of every device.

    A history cannot load a policy file by itself: `policy` must name that file.
    """

    def find_allowed_policy(name: str) -> PolicyType:
        if not is_file_policy(name):
            return find_policy(name)
        if policy is None:
            raise ArmfulError(f"a history cannot load code; if you trust it, add --policy {name}")
        return find_policy(policy)

    replays: dict[DeviceKey, DeviceReplay] = {}
    for line_number, line in read_history(path):
        key = (line.app, line.device)
        if device not in (None, line.device):
            continue
        try:
            if key in replays:
                replays[key].apply_line(line)
            elif line.kind == "checkpoint":
                replays[key] = DeviceReplay(line.entry.payload, find_allowed_policy)
            else:
                raise ArmfulError("a device's history must start with a checkpoint")
        except (ArmfulError, msgspec.DecodeError) as error:
            raise ArmfulError(f"{path}, line {line_number}: {error}") from None
    if not replays:
        raise ArmfulError(f"{path} holds no history{f' of the device {device!r}' * bool(device)}.")
    return replays
