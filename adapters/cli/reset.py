"""`armful reset`."""

from armful.adapters.cli.device_commands import create_command

command = create_command(
    "reset", "Events that are still in transit count toward cost, but not toward learning."
)
