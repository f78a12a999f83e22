"""Process-wide logging configuration, for the commands that run an engine."""

import logging
import sys
from contextlib import suppress

import structlog


def log_to_stderr(*, as_json: bool = False, level: int = logging.INFO) -> None:
    """Write log records of `level` or above to standard error, one per line."""
    processors = structlog.processors
    # Both renderers quote values, so a device's text cannot forge a line.
    renderer = (
        processors.JSONRenderer()
        if as_json
        else structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(),
            repr_native_str=True,
            exception_formatter=structlog.dev.plain_traceback,  # the default one prints locals
        )
    )
    structlog.configure(
        processors=[
            processors.add_log_level,
            processors.TimeStamper("iso"),
            *([processors.format_exc_info] if as_json else []),
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _StderrLogger(),
    )


class _StderrLogger:
    def __getattr__(self, _level: str) -> object:
        return _write_line


def _write_line(line: str) -> None:
    with suppress(OSError):  # a log on a full disk must not stop the engine
        sys.stderr.write(f"{line}\n")  # one call, so that threads do not interleave
        sys.stderr.flush()
