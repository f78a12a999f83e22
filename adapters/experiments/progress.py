"""A progress bar on standard error, shown only on a terminal and only after a delay."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from armful.adapters.experiments.job import Advance

_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.2


@contextmanager
def show_progress(steps: int | None, is_enabled: bool = True) -> Iterator[Advance | None]:
    """Yield a function that advances the bar. `steps` is None while the total is unknown."""
    if not (is_enabled and sys.stderr.isatty()):
        yield None
        return
    completed_steps, finished = 0, Event()

    def advance(count: int) -> None:
        nonlocal completed_steps
        completed_steps += count

    def render_bar() -> None:
        if finished.wait(_DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(
                "Replaying" if steps else "Reading", total=steps, completed=completed_steps
            )
            while not finished.wait(_REFRESH_SECONDS):
                bar.update(task, completed=completed_steps)

    render_thread = Thread(target=render_bar, daemon=True)
    render_thread.start()
    try:
        yield advance
    finally:
        finished.set()
        render_thread.join()
