"""Helpers for tests that run real programs."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

ARMFUL = [sys.executable, "-m", "armful"]


def run_armful(*arguments, **options):
    """Run the command, and return the completed process with its output as text."""
    options = {"capture_output": True, "text": True, "timeout": 300, **options}
    return subprocess.run([*ARMFUL, *map(str, arguments)], **options)


def find_program(program):
    """Return the path of `program`, or None."""
    # Debian installs servers in /usr/sbin, which is not on an unprivileged user's PATH.
    return shutil.which(program) or shutil.which(program, path="/usr/sbin:/usr/local/sbin")


def require_program(program):
    """Return the path of `program`. If it is missing, skip the test, or fail it if $CI is set."""
    if not (path := find_program(program)):
        end_test = pytest.fail if os.environ.get("CI") else pytest.skip
        end_test(f"{program} is not installed")
    return path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=60, pause=0.02):
    """Call `condition` every `pause` seconds until its result is true, and return that result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(pause)
    return result


async def wait_until_async(condition, timeout=60, pause=0.01):
    """Like `wait_until`, without blocking the event loop."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        await asyncio.sleep(pause)
    return result
