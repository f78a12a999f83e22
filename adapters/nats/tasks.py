"""Running background loops whose failure must end the others."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def run_until_first_completed(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Run `coroutines` until one returns or raises, and cancel the rest.

    Unlike `asyncio.TaskGroup`, it raises the exception itself and not an `ExceptionGroup`.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
