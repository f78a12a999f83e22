"""Checking that an app's policy and loss can run, before its config takes effect."""

from typing import Any

from msgspec import Struct

from armful.adapters.policies.lookup import find_loss, find_policy, is_built_in_policy
from armful.adapters.policies.source_snapshot import SourceSnapshot, take_snapshot
from armful.adapters.policies.tracebacks import format_plugin_error, make_package_matcher
from armful.adapters.policies.worker_process import (
    DEFAULT_LIMITS,
    WorkerError,
    WorkerLimits,
    WorkerProcess,
)
from armful.engine.core.app import App
from armful.engine.core.losses import BUILTIN_LOSSES
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import Learner


class PolicyUnavailableError(ArmfulError):
    """The policy's code cannot be found or imported."""


class ValidatedPolicy(Struct, frozen=True):
    """The third-party code that passed validation for one app."""

    policy: str
    plugin_loss: str | None = None
    """The name of the app's loss, unless it is built in or unset."""
    sources: SourceSnapshot = {}
    warning: str = ""
    """The policy's `caveat()`."""
    load_error: str = ""
    """Why the policy is unavailable, if `allow_missing` let it pass."""


async def validate_policy(
    app_name: str, app: App, *, allow_missing: bool = False, limits: WorkerLimits = DEFAULT_LIMITS
) -> ValidatedPolicy:
    """Load the policy and the loss of `app`, and start the policy with the app's parameters.

    Third-party code runs in a temporary worker process under `limits`. Raises `ArmfulError` if
    any step fails, except that with `allow_missing` an unavailable policy sets `load_error`.
    """
    loss = getattr(app, "loss", None)
    plugin_loss = None if loss in BUILTIN_LOSSES else loss
    if is_built_in_policy(app.policy) and plugin_loss is None:
        result = _validate_in_process(app_name, app, None, allow_missing)
    else:
        arguments = app_name, app, plugin_loss, allow_missing
        try:
            async with WorkerProcess(limits.memory_mb) as worker:
                result = await worker.call(
                    _validate_in_process, *arguments, timeout=limits.load_timeout
                )
        except WorkerError as error:
            subject = f"policy {app.policy!r}" + (f" or loss {loss!r}" if plugin_loss else "")
            result = PolicyUnavailableError(f"{subject} {error}")
            if allow_missing:
                return ValidatedPolicy(app.policy, plugin_loss, load_error=str(result))
    if isinstance(result, ArmfulError):
        raise result
    return result


def _validate_in_process(
    app_name: str, app: App, plugin_loss: str | None, allow_missing: bool
) -> ValidatedPolicy | ArmfulError:
    try:
        loss_modules = [getattr(find_loss(plugin_loss), "__module__", "")] if plugin_loss else []
    except ArmfulError as error:
        return error
    try:
        policy = find_policy(app.policy)
    except ArmfulError as error:
        if not allow_missing:
            return PolicyUnavailableError(str(error))
        sources = take_snapshot(loss_modules)
        return ValidatedPolicy(app.policy, plugin_loss, sources, load_error=str(error))
    try:
        learner: Learner[Any, Any] = Learner(policy, app, app.build_problem(), app_name)
        warning = str(learner.policy.caveat() or "")
    except ArmfulError as error:
        return ArmfulError(str(error))  # a plugin's own subclass could not be unpickled
    except (Exception, SystemExit) as error:
        reason = format_plugin_error(error, make_package_matcher(policy.__module__))
        return ArmfulError(f"policy {app.policy!r} cannot start: {reason}")
    if is_built_in_policy(app.policy) and not plugin_loss:
        return ValidatedPolicy(app.policy, warning=warning)
    sources = take_snapshot([policy.__module__, *loss_modules])
    return ValidatedPolicy(app.policy, plugin_loss, sources, warning)
