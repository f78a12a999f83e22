"""Topic names: armful/<app>/<device>/<leaf>."""

import re

from armful.engine.protocol.errors import ArmfulError

ROOT = "armful"
MAX_LEVEL_LENGTH = 256

# Wildcards, the separator, and the characters for which MQTT allows a broker to disconnect.
_INVALID_CHARACTERS = re.compile(r"[/+#\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff]")


def build_topic(app: str, device: str, leaf: str) -> str:
    """Return the topic of one device's messages of type `leaf`."""
    return f"{ROOT}/{app}/{device}/{leaf}"


def validate_topic_level(name: object, description: str) -> None:
    """Raise unless `name` is one literal topic level. `description` names it in the error."""
    if not isinstance(name, str):
        raise ArmfulError(f"{description} must be text, not {name!r}")
    if not 0 < len(name) <= MAX_LEVEL_LENGTH or _INVALID_CHARACTERS.search(name):
        raise ArmfulError(
            f"{description} must be 1 to {MAX_LEVEL_LENGTH} characters with no /, +, # or control "
            f"character, not {name[:MAX_LEVEL_LENGTH]!r}"
        )
