"""Running checks in a child process, so that a policy that hangs or crashes is just a failure."""

import faulthandler
import multiprocessing
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from armful.adapters.checks import progress
from armful.adapters.checks.subject import Subject
from armful.adapters.policies.tracebacks import find_dump_location
from armful.adapters.policies.worker_process import WorkerError, describe_exit
from armful.engine.protocol.errors import ArmfulError

ItemT = TypeVar("ItemT")

_POLL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 2.0


def iterate_in_worker(
    generate: Callable[..., Iterator[ItemT]], subject: Subject, *arguments: Any
) -> Iterator[ItemT]:
    """Yield the items of `generate(subject, *arguments)`, which runs in a child process.

    Raises `WorkerError` if the child exits early or `subject.progress` becomes overdue.
    """
    # A fork can run a class that cannot be imported, such as one from a test or a notebook.
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as directory, receiver:
        dump_path = Path(directory, "stack")
        dump_path.touch()
        process = context.Process(
            target=_send_items, args=(sender, dump_path, generate, subject, *arguments)
        )
        subject.progress.start_case("")
        with sender:
            process.start()
        try:
            while True:
                if receiver.poll(_POLL_SECONDS):
                    if (item := receiver.recv()) is None:
                        return
                    if isinstance(item, ArmfulError):
                        raise item
                    yield item
                elif subject.progress.is_overdue:
                    process.terminate()
                    process.join(_EXIT_TIMEOUT_SECONDS)
                    reason = f"timed out after {progress.CALL_TIMEOUT_SECONDS:g} s"
                    break
        except EOFError:
            process.join()
            reason = describe_exit(process.exitcode)
        finally:
            process.kill()
            process.join()
        raise WorkerError(reason + find_dump_location(dump_path.read_bytes()))


def _send_items(
    sender: Connection, dump_path: Path, generate: Callable[..., Iterator[Any]], *arguments: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Floating-point warnings are ignored, since the checks inspect the resulting values.
    with dump_path.open("wb") as dump_file, np.errstate(all="ignore"):
        faulthandler.enable(dump_file, all_threads=False)
        if sys.platform != "win32":
            faulthandler.register(signal.SIGTERM, dump_file, all_threads=False, chain=True)
        try:
            for item in generate(*arguments):
                sender.send(item)
        except ArmfulError as error:
            sender.send(ArmfulError(str(error)))
        sys.stdout.flush()
        sender.send(None)
