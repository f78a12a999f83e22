"""The main loop of a worker process: read a call from stdin, and write its result to stdout.

A message is `HEADER` (a zero byte and a length) followed by a pickle. Output that starts with any
other byte is a `faulthandler` stack dump, after which the process exits.
"""

import faulthandler
import os
import pickle
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

HEADER = struct.Struct("<xQ")


def encode_message(value: Any) -> bytes:
    """Return `value` pickled, with its header."""
    payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(payload)) + payload


def serve_calls(memory_mb: int) -> None:
    """Execute (function, arguments, timeout in seconds) messages until stdin closes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A plugin's input() and print() must not touch the message streams.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # A service manager signals every process of the unit. The engine ends its workers itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable(replies, all_threads=False)
    _limit_memory(memory_mb)
    while header := requests.read(HEADER.size):
        function, arguments, timeout = pickle.loads(requests.read(*HEADER.unpack(header)))
        # This watchdog is a C thread. It works while the plugin holds the GIL, and after the
        # engine has been killed.
        faulthandler.dump_traceback_later(timeout, file=replies, exit=True)
        reply = encode_message(function(*arguments))
        faulthandler.cancel_dump_traceback_later()
        replies.write(reply)
        replies.flush()


def _limit_memory(memory_mb: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    # RLIMIT_DATA, unlike RLIMIT_AS, ignores shared libraries and reserved address space. Setting
    # it fails if the inherited limit is lower. A container's limit may be lower too, so make the
    # kernel's out-of-memory killer prefer this process to the engine.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory_mb << 20, memory_mb << 20))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    try:
        serve_calls(int(sys.argv[1]))
    except BrokenPipeError:
        pass  # the engine has exited
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # without waiting for threads that a plugin started
