"""Encoding of state. A scalar is unchanged; any other value becomes a tagged list."""

import copyreg
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from random import Random
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from msgspec.structs import astuple
from numpy.lib.array_utils import byte_bounds

from armful.engine.protocol.errors import ArmfulError
from armful.engine.state.classes import get_form, get_slots
from armful.engine.state.names import (
    BIT_GENERATORS,
    check_trusted,
    get_qualified_name,
    list_nested_code,
    resolve_name,
)

Node = list[Any]

_SCALARS = frozenset({type(None), bool, float, str, bytes})


class Writer:
    """Encodes one value. It tracks the mutable objects visited, so it cannot be reused."""

    __slots__ = ("_arrays", "_in_progress", "_shared", "_visited", "path")

    def __init__(self) -> None:
        self._visited: dict[int, tuple[Any, Node]] = {}  # holding the object keeps its id unique
        self._shared: dict[int, int] = {}
        self._in_progress: set[int] = set()
        self._arrays: list[Any] = []
        self.path: list[Any] = []
        """After an error, the keys that lead to the unsupported value."""

    def encode_root(self, value: Any) -> Any:
        """Return the node of the top-level `value`, with shared references marked."""
        node = self.encode(value)
        for identity, reference_id in self._shared.items():
            first = self._visited[identity][1]
            first[:] = ["shared", reference_id, first[:]]
        if any(current.base is not None for current in self._arrays):
            _reject_overlapping_arrays(self._arrays)
        return node

    def encode(self, value: Any) -> Any:
        """Return the node of a nested `value`."""
        cls: Any = type(value)
        if cls in _SCALARS:
            return value
        if cls is int:
            return value if -(2**63) <= value < 2**64 else ["int", hex(value)]
        if write := _IMMUTABLE.get(cls):
            return write(self, value)
        write = _MUTABLE.get(cls)
        if write is None:
            if isinstance(value, np.generic):
                return ["scalar", *_encode_array_data(value)]
            if isinstance(value, type) or cls is type(np.full):
                return ["named", *get_qualified_name(value)]
            names, form = get_qualified_name(cls), get_form(cls)
            if form == "enum":
                return ["enum", *names, value.name]
            if form == "namedtuple":
                return ["namedtuple", *names, self._encode_items(value)]
            if form == "struct" and cls.__struct_config__.frozen and not cls.__dictoffset__:
                return ["struct", *names, self._encode_mapping(_get_struct_fields(value))]
            write = _INSTANCES[form]
        identity = id(value)
        if identity in self._visited:
            if identity in self._in_progress:
                raise ArmfulError(f"a {cls.__name__} contains itself. Use a dataclass for it")
            return ["same", self._shared.setdefault(identity, len(self._shared))]
        node: Node = []
        self._visited[identity] = value, node
        node += write(self, value)
        return node

    def _encode_items(self, items: Iterable[Any]) -> Node:
        encode = self.encode
        return [item if type(item) in _SCALARS else encode(item) for item in items]

    def _encode_mapping(self, mapping: Mapping[Any, Any], tag: str = "dict") -> Node:
        keys, values, encode = self._encode_items(mapping), [], self.encode
        try:
            for value in mapping.values():
                values.append(value if type(value) in _SCALARS else encode(value))
        except ArmfulError:
            self.path.insert(0, list(mapping)[len(values)])
            raise
        return [tag, keys, values]

    def _encode_collection(self, items: Any) -> Node:
        return [type(items).__name__, self._encode_items(items)]

    def _encode_defaultdict(self, mapping: defaultdict[Any, Any]) -> Node:
        return [*self._encode_mapping(mapping, "defaultdict"), self.encode(mapping.default_factory)]

    def _encode_array(self, values: Any) -> Node:
        if values.flags.writeable:
            self._arrays.append(values)
        return ["array", *_encode_array_data(values)]

    def _encode_bit_generator(self, bits: Any) -> Node:
        seeds = getattr(bits.seed_seq, "state", None)  # `spawn` continues from this
        return ["bits", self._encode_mapping(bits.state), seeds and self._encode_mapping(seeds)]

    def _encode_random(self, random: Random) -> Node:
        version, words, gauss = random.getstate()
        return ["random", version, np.asarray(array("I", words), "<u4").tobytes(), gauss]

    def _encode_function(self, function: FunctionType) -> Node:
        name = function.__code__.co_qualname
        outer, separator, _ = name.partition(".<locals>.")
        if not separator or name != function.__qualname__:
            return ["named", *get_qualified_name(function)]
        constructor = resolve_name(function.__module__, outer)
        codes = list_nested_code(constructor, name) if isinstance(constructor, FunctionType) else []
        if function.__code__ not in codes:
            raise ArmfulError(f"{name} cannot be found again. Define it at the top of its module")
        captured = function.__defaults__, function.__kwdefaults__, function.__closure__
        code_index = codes.index(function.__code__)
        return ["inner", function.__module__, name, code_index, self._encode_items(captured)]

    def _encode_method(self, method: Any) -> Node:
        owner = method.__self__
        if type(owner) in (np.random.Generator, Random):
            return ["draw", self.encode(owner), method.__name__]
        if type(method) is MethodType:
            return ["method", *self._encode_items((method.__func__, owner))]
        return ["named", *get_qualified_name(method)]

    def _encode_cell(self, cell: CellType) -> Node:
        try:
            return ["cell", self._encode_items([cell.cell_contents])]
        except ValueError:  # not assigned yet
            return ["cell", []]

    def _encode_object(self, value: Any) -> Node:
        cls: Any = type(value)
        attributes = dict(getattr(value, "__dict__", ()))
        for name, slot in get_slots(cls).items():
            with suppress(AttributeError):  # not assigned yet
                attributes[name] = slot.__get__(value)
        return ["object", *get_qualified_name(cls), self._encode_mapping(attributes)]

    def _encode_struct(self, value: Any) -> Node:
        cls: Any = type(value)
        self._in_progress.add(id(value))
        fields = self._encode_mapping(_get_struct_fields(value))
        self._in_progress.remove(id(value))
        extra_attributes = {
            name: attribute
            for name, attribute in getattr(value, "__dict__", {}).items()
            if not isinstance(getattr(cls, name, None), cached_property)
        }
        return [
            "struct",
            *get_qualified_name(cls),
            fields,
            *([self._encode_mapping(extra_attributes)] if extra_attributes else []),
        ]

    def _encode_reduced(self, value: Any) -> Node:
        cls: Any = type(value)
        try:
            reduced: Node = [*value.__reduce_ex__(2), None]
        except TypeError as error:
            raise ArmfulError(f"a {cls.__name__} cannot be serialized: {error}") from None
        constructor, arguments, state, *items = reduced
        if any(items) or not (state is None or hasattr(value, "__setstate__")):
            raise ArmfulError(f"a {cls.__name__} needs a __setstate__ that restores it all")
        if constructor is vars(copyreg)["__newobj__"]:
            constructor, arguments = None, arguments[1:]
        else:
            check_trusted(constructor)
        self._in_progress.add(id(value))
        parts = self._encode_items((constructor, arguments, state))
        self._in_progress.remove(id(value))
        return ["reduced", *get_qualified_name(cls), parts]


def _get_struct_fields(value: Any) -> dict[str, Any]:
    """Return the fields by their encoded names, which `msgspec.field(name=)` can keep stable."""
    return dict(zip(value.__struct_encode_fields__, astuple(value), strict=True))


def _encode_array_data(values: Any) -> Node:
    if values.dtype.kind not in "biufcSUmM":
        raise ArmfulError(
            f"it is an array of {values.dtype}. Use a list, or one array for each field"
        )
    return [values.dtype.str, values.shape, values.tobytes()]


def _reject_overlapping_arrays(arrays: list[Any]) -> None:
    """Raise if two arrays share memory, because they would be restored as independent copies."""
    candidates: list[tuple[int, Any]] = []
    for current in sorted(arrays, key=byte_bounds):
        low, high = byte_bounds(current)
        candidates = [(end, other) for end, other in candidates if end > low]
        for _, other in candidates:
            if np.shares_memory(current, other):
                raise ArmfulError(
                    f"two arrays, of shapes {other.shape} and {current.shape}, share memory. "
                    "Keep a .copy() of the slice, or its index"
                )
        candidates.append((high, current))


Write = Callable[[Writer, Any], Node]

_IMMUTABLE: dict[type, Write] = {
    tuple: Writer._encode_collection,
    frozenset: Writer._encode_collection,
    range: lambda writer, span: ["range", writer._encode_items((span.start, span.stop, span.step))],
    complex: lambda _, number: ["complex", number.real, number.imag],
    partial: lambda writer, f: ["partial", writer._encode_items((f.func, f.args, f.keywords))],
    FunctionType: Writer._encode_function,
    MethodType: Writer._encode_method,
    BuiltinFunctionType: Writer._encode_method,
}
_MUTABLE: dict[type, Write] = {
    list: Writer._encode_collection,
    set: Writer._encode_collection,
    dict: Writer._encode_mapping,
    Counter: lambda writer, counts: writer._encode_mapping(counts, "counter"),
    OrderedDict: lambda writer, mapping: writer._encode_mapping(mapping, "ordered"),
    defaultdict: Writer._encode_defaultdict,
    deque: lambda writer, items: ["deque", writer._encode_items(items), items.maxlen],
    bytearray: lambda _, data: ["bytearray", bytes(data)],
    np.ndarray: Writer._encode_array,
    np.random.Generator: lambda writer, rng: ["generator", writer.encode(rng.bit_generator)],
    **dict.fromkeys(BIT_GENERATORS.values(), Writer._encode_bit_generator),
    Random: Writer._encode_random,
    CellType: Writer._encode_cell,
}
_INSTANCES: dict[str, Write] = {
    "object": Writer._encode_object,
    "struct": Writer._encode_struct,
    "reduced": Writer._encode_reduced,
}
