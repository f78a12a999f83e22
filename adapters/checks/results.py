"""The results of the checks. The field names are the keys of `armful check --json`."""

import textwrap
from typing import Literal

from msgspec import Struct

_WIDTH = 100
_INDENT = " " * 8


class Failure(Struct, frozen=True):
    """The smallest failing case that was found, what went wrong, and how to fix it."""

    case: str
    what: str
    fix: str
    error: str = ""
    """The exception and its location, if one was raised."""


class Speed(Struct, frozen=True):
    """A policy's speed on one case, in CPU time."""

    case: str
    replay_steps_per_second: float
    live_decision_seconds: float
    """Restoring the state, observing, deciding and saving."""
    state_bytes: int


class CheckResult(Struct, frozen=True):
    """The outcome of one check."""

    check: str
    outcome: Literal["pass", "FAIL", "skip"]
    remark: str
    """What the check verifies, or why it was skipped."""
    failure: Failure | None = None

    def __str__(self) -> str:
        lines = [f"{self.outcome}  {self.check:<9} {self.remark}"]
        if failure := self.failure:
            lines += _wrap_field("case", failure.case)
            # Not wrapped, so that a file name and line number can be clicked or searched for.
            lines.append(f"{_INDENT}what  " + failure.what.replace("\n", f"\n{_INDENT}      "))
            lines += _wrap_field("fix", failure.fix)
        return "\n".join(lines)


class Report(Struct, frozen=True):
    """The outcomes of the checks that ran on one policy."""

    policy: str
    verdicts: list[CheckResult]
    speed: Speed | None
    """None if a check failed, or only some were requested."""

    @property
    def failed(self) -> list[str]:
        """The names of the checks that failed."""
        return [result.check for result in self.verdicts if result.failure]

    def format_summary(self) -> str:
        """Return the lines that follow the individual results."""
        if self.failed:
            return f"{self.policy} fails: {', '.join(self.failed)}."
        if not (speed := self.speed):
            return f"{self.policy} passes."
        return (
            f"Speed, with {speed.case}:\n"
            f"  replay  {speed.replay_steps_per_second:,.0f} steps per CPU-second\n"
            f"  live    {speed.live_decision_seconds * 1e6:,.0f} microseconds per decision, with "
            f"{speed.state_bytes:,} bytes of state\n\n{self.policy} passes."
        )

    def __str__(self) -> str:
        return "\n".join([*map(str, self.verdicts), "", self.format_summary()])


def _wrap_field(label: str, text: str) -> list[str]:
    prefix = f"{_INDENT}{label:<6}"
    return textwrap.wrap(text, _WIDTH, initial_indent=prefix, subsequent_indent=" " * len(prefix))
