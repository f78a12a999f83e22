"""A staged device's plan, as the rows of a table."""

from typing import NamedTuple

import msgspec

from armful.adapters.operations.records import DeviceDetail
from armful.engine.protocol.staged_messages import Path, StagedDecisionMessage


class PlanRow(NamedTuple):
    """After the actions `ran` and any of `feedbacks`, run `next`. None is any other, or stop."""

    ran: Path
    feedbacks: tuple[str | None, ...]
    next: str | None
    explored: tuple[str, ...]


Plan = tuple[PlanRow, ...]


def read_plan(device: DeviceDetail) -> Plan:
    """Return the plan of the device's decision, with a row for all feedbacks that act alike."""
    if device.kind != "staged" or not device.decision:
        return ()
    feedbacks: dict[tuple[Path, str | None, tuple[str, ...]], list[str | None]] = {}
    rules = msgspec.convert(device.decision, StagedDecisionMessage).plan
    for rule in sorted(rules, key=lambda rule: (rule.ran, rule.feedback is None)):
        key = rule.ran, rule.next, tuple(sorted(rule.explore))
        feedbacks.setdefault(key, []).append(rule.feedback)
    return tuple(
        PlanRow(ran, tuple(each), next_action, explored)
        for (ran, next_action, explored), each in feedbacks.items()
    )
