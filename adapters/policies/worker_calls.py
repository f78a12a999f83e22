"""The functions that `SubprocessRunner` calls in a worker process."""

from contextlib import suppress
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from armful.adapters.policies.lookup import find_loss, find_policy
from armful.adapters.policies.source_snapshot import SourceSnapshot, install_snapshot
from armful.adapters.policies.tracebacks import format_plugin_error, make_package_matcher
from armful.engine.core.losses import LossFunction
from armful.engine.ports import LossRequest, PolicyFailure, PolicyRequest, PolicyResult
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.policy_call import run_policy

_MAX_ERROR_LENGTH = 500


def preload_plugin(sources: SourceSnapshot, is_loss: bool, name: str) -> None:
    """Import the policy or loss `name` from `sources`. The first call reports any error."""
    install_snapshot(sources)
    with suppress(ArmfulError):
        (find_loss if is_loss else find_policy)(name)


def call_policy(request: PolicyRequest) -> PolicyResult | PolicyFailure:
    """Run `request` on the policy that its app names."""
    return run_policy(request, find_policy)


def call_loss(request: LossRequest) -> list[float | str] | PolicyFailure:
    """Return the loss, or an error message, for each pair in `request`."""
    try:
        loss_function = find_loss(request.loss)
        return [_compute_loss(loss_function, *pair) for pair in request.pairs]
    except ArmfulError as error:
        return PolicyFailure(str(error))
    except MemoryError:
        return PolicyFailure("MemoryError")


def _compute_loss(loss_function: LossFunction, prediction: Any, label: Any) -> float | str:
    try:
        loss: object = loss_function(prediction, label)
        if isinstance(loss, Real | np.bool_) and isfinite(loss):
            return float(loss)
        message = f"the loss function must return a finite number, not {loss!r}"
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        matcher = make_package_matcher(getattr(loss_function, "__module__", None) or "")
        message = str(error) if type(error) is ValueError else format_plugin_error(error, matcher)
    return message[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
