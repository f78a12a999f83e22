"""Conversion of user input to a typed struct, with error messages for the user."""

import re
from typing import Any, TypeVar

import msgspec

from armful.engine.protocol.errors import ArmfulError, format_suggestion

StructT = TypeVar("StructT", bound=msgspec.Struct)

_TYPE_DESCRIPTIONS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
    "`float | null`": "a number",
    "`str | null`": "text",
    "`int | str | null`": "a whole number or text",
    "`int | null`": "a whole number",
}


def convert_to_struct(values: Any, struct: type[StructT], field_kind: str) -> StructT:
    """Build `struct` from plain `values`. Errors call a field `field_kind`, such as "key"."""
    try:
        return msgspec.convert(values, struct, strict=False)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
    location = path.strip(".`")
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", reason, re.DOTALL):
        hint = (
            f"Remove it from {location}."
            if location
            else format_suggestion(match[1], struct.__struct_fields__)
        )
        raise ArmfulError(f"unknown {field_kind} {match[1]!r}. {hint}")
    reason = reason.replace("Object missing required field", f"missing {field_kind}")
    for type_name, description in _TYPE_DESCRIPTIONS.items():
        reason = reason.replace(type_name, description)
    reason = reason[0].lower() + reason[1:]
    raise ArmfulError(f"{location}: {reason}" if location else reason)
