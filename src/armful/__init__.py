"""Armful's public API. Names load on first use, so that a device never imports NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from armful.adapters.client.hosting import AsyncDevice as AsyncDevice
    from armful.adapters.client.hosting import Device as Device
    from armful.adapters.client.pick import Pick as Pick
    from armful.adapters.client.staged import AsyncStagedDevice as AsyncStagedDevice
    from armful.adapters.client.staged import Round as Round
    from armful.adapters.client.staged import StagedDevice as StagedDevice
    from armful.adapters.common.broker import Broker as Broker
    from armful.adapters.experiments.api import compare as compare
    from armful.adapters.experiments.api import replay as replay
    from armful.adapters.experiments.staged_api import replay_staged as replay_staged
    from armful.engine.core.arm_change import ArmChange as ArmChange
    from armful.engine.core.arrays import Floats as Floats
    from armful.engine.core.arrays import Ints as Ints
    from armful.engine.core.fleet import FleetStatistics as FleetStatistics
    from armful.engine.core.policy import MAX_LEASE as MAX_LEASE
    from armful.engine.core.policy import Needs as Needs
    from armful.engine.core.policy import Now as Now
    from armful.engine.core.stored_names import stored_as as stored_as
    from armful.engine.hosting.decision import Decision as Decision
    from armful.engine.hosting.decision import Observation as Observation
    from armful.engine.hosting.decision import ServeRule as ServeRule
    from armful.engine.hosting.policy import Policy as Policy
    from armful.engine.hosting.problem import Problem as Problem
    from armful.engine.ports.hooks import hookimpl as hookimpl
    from armful.engine.ports.observer import Committed as Committed
    from armful.engine.protocol.errors import ArmfulError as ArmfulError
    from armful.engine.protocol.errors import format_suggestion as format_suggestion
    from armful.engine.protocol.feedback import START as START
    from armful.engine.protocol.messages import Model as Model
    from armful.engine.protocol.serve_rule import SHADOW as SHADOW
    from armful.engine.protocol.staged_messages import Path as Path
    from armful.engine.protocol.staged_messages import Rule as Rule
    from armful.engine.staged.app import StagedApp as StagedApp
    from armful.engine.staged.observation import StagedObservation as StagedObservation
    from armful.engine.staged.observation import TransitionCount as TransitionCount
    from armful.engine.staged.plan import Plan as Plan
    from armful.engine.staged.policy import StagedPolicy as StagedPolicy
    from armful.engine.staged.problem import StagedProblem as StagedProblem

_EXPORTS = {
    "adapters.client.hosting": ["AsyncDevice", "Device"],
    "adapters.client.pick": ["Pick"],
    "adapters.client.staged": ["AsyncStagedDevice", "Round", "StagedDevice"],
    "adapters.common.broker": ["Broker"],
    "adapters.experiments.api": ["compare", "replay"],
    "adapters.experiments.staged_api": ["replay_staged"],
    "engine.core.arm_change": ["ArmChange"],
    "engine.core.arrays": ["Floats", "Ints"],
    "engine.core.fleet": ["FleetStatistics"],
    "engine.core.stored_names": ["stored_as"],
    "engine.protocol.serve_rule": ["SHADOW"],
    "engine.core.policy": ["Needs", "Now", "MAX_LEASE"],
    "engine.hosting.decision": ["Decision", "Observation", "ServeRule"],
    "engine.hosting.policy": ["Policy"],
    "engine.hosting.problem": ["Problem"],
    "engine.ports.hooks": ["hookimpl"],
    "engine.ports.observer": ["Committed"],
    "engine.protocol.errors": ["ArmfulError", "format_suggestion"],
    "engine.protocol.feedback": ["START"],
    "engine.protocol.messages": ["Model"],
    "engine.protocol.staged_messages": ["Path", "Rule"],
    "engine.staged.app": ["StagedApp"],
    "engine.staged.observation": ["StagedObservation", "TransitionCount"],
    "engine.staged.plan": ["Plan"],
    "engine.staged.policy": ["StagedPolicy"],
    "engine.staged.problem": ["StagedProblem"],
}
_MODULES_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'armful' has no attribute {name!r}")
    try:
        return getattr(import_module(f"armful.{_MODULES_BY_NAME[name]}"), name)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("armful."):
            raise
        raise ImportError(
            f"armful.{name} needs the `armful` package; `armful-client` has only the device client"
        ) from None


def __dir__() -> list[str]:
    return sorted(_MODULES_BY_NAME)
