"""The log of a hosting replay: one line of JSON per step."""

import json
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:  # importing it loads Numba
    from armful.adapters.simulation.kernel import SimulatedLease


class StepLog:
    """Each device's lines are in step order. Devices that learn as a fleet are interleaved."""

    def __init__(self, file: TextIO, arms: tuple[str, ...], names_devices: bool) -> None:
        """With `names_devices`, every line has a `device` field."""
        self._file, self._names_devices = file, names_devices
        self._encoded_arms = [json.dumps(arm) for arm in arms]

    def record_lease(self, device: str, lease: "SimulatedLease") -> None:
        """Write a line for each step of `lease`."""
        arms = self._encoded_arms
        hosted = f', "arms": [{", ".join(arms[column] for column in lease.hosted)}], "served": '
        suffix = f', "device": {json.dumps(device)}}}\n' if self._names_devices else "}\n"
        labelled = set(lease.observation.offsets.tolist())
        with_feedback = set(lease.observation.feedback_offsets.tolist())
        self._file.writelines(
            f'{{"step": {lease.start + offset}{hosted}{arms[column]}, '
            f'"full_feedback": {"true" if offset in with_feedback else "false"}, '
            f'"labelled": {"true" if offset in labelled else "false"}{suffix}'
            for offset, column in enumerate(lease.served.tolist())
        )
