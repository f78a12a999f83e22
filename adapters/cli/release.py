"""`armful release`."""

from armful.adapters.cli.device_commands import create_command

command = create_command("release", "The policy has kept learning from the pinned arms.")
