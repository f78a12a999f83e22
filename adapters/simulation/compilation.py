"""Compiling the simulator's loops, and the protocol functions that they share with the client."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit
from numba.extending import register_jitable

from armful.engine.protocol.plan_executor import choose_action, select_rule
from armful.engine.protocol.serve_rule import (
    choose_slot,
    hash_offset,
    initialize_scores,
    update_scores,
)

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

for _function in (
    choose_action,
    choose_slot,
    hash_offset,
    initialize_scores,
    select_rule,
    update_scores,
):
    register_jitable(_function)


def compile_loop(function: FunctionT, **options: Any) -> FunctionT:
    """Compile `function` on its first call, and cache the result if a directory is writable."""
    try:
        return cast(FunctionT, njit(cache=True, **options)(function))
    except RuntimeError:
        return cast(FunctionT, njit(**options)(function))


def compile_without_allocation(function: FunctionT) -> FunctionT:
    """Compile a `function` that creates no array, without reference counts on its array views."""
    return compile_loop(function, _nrt=False)
