"""`armful replay`, when the file is a live device's exported history."""

from pathlib import Path

import msgspec

from armful.adapters.common.history import reject_history
from armful.adapters.common.terminal import escape_control_characters
from armful.adapters.operations.device_records import build_ledger_record
from armful.adapters.simulation.history import replay_history
from armful.engine.core.ledger import Ledger


def run(
    path: Path,
    *,
    overrides: list[str],
    device: str | None,
    as_json: bool,
    policy: str | None = None,
) -> None:
    """Replay the history in `path`, of `device` or all, and check it against the record.

    `overrides` are the replay options given; only `--policy`, naming the same policy, is allowed.
    """
    if rejected := [option for option in overrides if option != "--policy"]:
        reject_history(path, f"be replayed with {', '.join(rejected)}")
    reruns = replay_history(path, device, policy)
    if policy and any(
        _get_file_name(rerun.session.app.policy) != _get_file_name(policy)
        for rerun in reruns.values()
    ):
        reject_history(path)
    ledgers = [msgspec.structs.astuple(rerun.session.ledger) for rerun in reruns.values()]
    total = Ledger(*map(sum, zip(*ledgers, strict=True)))
    devices = [
        {
            "app": app,
            "device": device_id,
            "decisions": rerun.decision_count,
            **build_ledger_record(rerun.session.ledger),
        }
        for (app, device_id), rerun in reruns.items()
    ]
    if as_json:
        print(msgspec.json.encode({**build_ledger_record(total), "devices": devices}).decode())
        return
    for each in devices:
        line = "{device} of {app}: {decisions:,} decisions, {steps:,} steps, cost {cost:,.2f}"
        print(escape_control_characters(line.format(**each)))
    if adopted_count := sum(rerun.adopted_decision_count for rerun in reruns.values()):
        print(
            f"Every ledger matches the record. The {adopted_count:,} decisions that an earlier "
            "Armful made were taken from the record; all others match it."
        )
    else:
        print("Every decision and ledger matches the record.")


def _get_file_name(policy: str) -> str:
    """A policy file may be in another directory on the machine that replays."""
    return Path(policy).name
