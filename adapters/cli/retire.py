"""`armful retire`."""

from armful.adapters.cli.device_commands import create_command

command = create_command(
    "retire",
    "It clears the retained decision and the learning. A new hello reactivates the device.",
)
