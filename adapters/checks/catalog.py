"""Describing the installed policies: their source, parameters and requirements.

The field names are the keys of `armful policies --json`.
"""

import inspect
from typing import Any

import msgspec
from msgspec import Struct
from msgspec import inspect as types

from armful.adapters.policies.installed import load_installed_plugins
from armful.adapters.policies.lookup import find_policy, list_installed
from armful.engine.core.policy import Needs
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import PolicyType

_TYPE_NAMES: dict[type, str] = {
    types.IntType: "whole number",
    types.FloatType: "number",
    types.StrType: "text",
    types.BoolType: "true or false",
    types.ListType: "list",
    types.TupleType: "list",
    types.VarTupleType: "list",
    types.DictType: "table",
    types.StructType: "table",
}
_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_MAX_DISPLAYED_BOUND = 1e12


class ParameterDescription(Struct, frozen=True):
    name: str
    takes: str
    required: bool
    default: Any
    description: str


class PolicyDescription(Struct, frozen=True):
    name: str
    kind: str
    source: str
    summary: str
    needs: Needs
    learns: bool
    parameters: list[ParameterDescription]


class PluginFault(Struct, frozen=True):
    package: str
    reason: str


class Catalog(Struct, frozen=True):
    policies: list[PolicyDescription]
    faults: list[PluginFault]
    losses: list[str] = []
    """The names of the losses that plugins register."""


def build_catalog(only: str | None = None) -> Catalog:
    """Describe the policy named `only`, or else every installed policy and plugin loss."""
    installed = {
        name: (policy, f"{plugin.package} {plugin.version}")
        for name, (plugin, policy) in list_installed("policy").items()
    }
    if only is not None:
        policy = find_policy(only)
        sources = (source for each, source in installed.values() if each is policy)
        return Catalog([_describe_policy(only, policy, next(sources, only.rpartition(":")[0]))], [])
    faults = [
        PluginFault(each.package, fault)
        for each in load_installed_plugins()
        for fault in each.faults
    ]
    entries = []
    for name, (policy, source) in sorted(installed.items()):
        try:
            entries.append(_describe_policy(name, policy, source))
        except ArmfulError as error:
            faults.append(PluginFault(source.partition(" ")[0], str(error)))
    return Catalog(entries, faults, sorted(list_installed("loss")))


def _describe_policy(name: str, policy: PolicyType, source: str) -> PolicyDescription:
    summary = " ".join(inspect.cleandoc(policy.__doc__ or "").partition("\n\n")[0].split())
    try:
        parameters = [_describe_parameter(field) for field in msgspec.structs.fields(policy)]
    except Exception as error:  # annotations and default factories run the plugin's code
        raise ArmfulError(f"the parameters of {name!r} cannot be read: {error!r}") from None
    return PolicyDescription(
        name, policy.kind, source, summary, policy.needs, policy.learns, parameters
    )


def _describe_parameter(field: msgspec.structs.FieldInfo) -> ParameterDescription:
    info = types.type_info(field.type)
    schema = (info.extra_json_schema if isinstance(info, types.Metadata) else None) or {}
    default = None if field.required else field.default
    if field.default_factory is not msgspec.NODEFAULT:
        default = field.default_factory()
    default = msgspec.to_builtins(default, enc_hook=repr)
    description = schema.get("description", "")
    return ParameterDescription(
        field.encode_name, _describe_type(info), field.required, default, description
    )


def _describe_type(info: types.Type) -> str:
    match info:
        case types.Metadata():
            return _describe_type(info.type)
        case types.UnionType():
            return " or ".join(
                _describe_type(t) for t in info.types if not isinstance(t, types.NoneType)
            )
        case types.LiteralType():
            return " or ".join(map(str, info.values))
        case types.EnumType():
            return " or ".join(str(member.value) for member in info.cls)
    bounds = [
        f"{sign} {bound:g}"
        for key, sign in _BOUNDS.items()
        if (bound := getattr(info, key, None)) is not None and abs(bound) < _MAX_DISPLAYED_BOUND
    ]
    return f"{_TYPE_NAMES.get(type(info), 'value')} {' and '.join(bounds)}".strip()
