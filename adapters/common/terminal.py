"""Text for a terminal."""

from collections.abc import Iterable, Sequence
from unicodedata import east_asian_width


def escape_control_characters(text: str) -> str:
    """Escape control characters, with which a name could inject terminal commands."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_count(count: float, noun: str, plural: str = "") -> str:
    """Return `count` with `noun`, or with `plural` (by default `noun` + "s") unless it is 1."""
    number = f"{count:,.1f}".removesuffix(".0")
    return f"{number} {noun if count == 1 else plural or noun + 's'}"


def format_table(rows: Iterable[Sequence[str]], text_columns: int = 1) -> list[str]:
    """Return aligned lines: the first `text_columns` columns left, and the others right.

    Rich would take seconds to lay out ten thousand rows.
    """
    columns = []
    for index, raw in enumerate(zip(*rows, strict=True)):
        pad = str.ljust if index < text_columns else str.rjust
        if (text := "".join(raw)).isascii() and text.isprintable():  # the fast, common case
            width = max(map(len, raw))
            columns.append([pad(cell, width) for cell in raw])
            continue
        cells = list(map(escape_control_characters, raw))
        wide_counts = list(map(_count_wide_characters, cells))
        width = max(len(cell) + wide for cell, wide in zip(cells, wide_counts, strict=True))
        columns.append(
            [pad(cell, width - wide) for cell, wide in zip(cells, wide_counts, strict=True)]
        )
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _count_wide_characters(text: str) -> int:
    return 0 if text.isascii() else sum(east_asian_width(character) in "WF" for character in text)
