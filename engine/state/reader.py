"""Decoding of state from the tagged lists that the writer produces."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from random import Random
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from msgspec.structs import force_setattr

from armful.engine.protocol.errors import ArmfulError
from armful.engine.state.classes import Form, get_form, get_slots
from armful.engine.state.names import BIT_GENERATORS, check_trusted, list_nested_code, resolve_name

Node = list[Any]


class Reader:
    """Decodes one value. With `is_migrating`, an obsolete class becomes a `SimpleNamespace`."""

    __slots__ = ("_is_migrating", "_shared")

    def __init__(self, is_migrating: bool = False) -> None:
        self._is_migrating = is_migrating
        self._shared: dict[int, Any] = {}

    def decode(self, node: Any, reference_id: int | None = None) -> Any:
        """Return the value of `node`. `reference_id` is set if other nodes refer to it."""
        if type(node) is not list:
            return node
        build, fill = _BUILDERS[node[0]]
        try:
            value = build(self, node)
        except (ArmfulError, TypeError):
            if not self._is_migrating or node[0] not in _OBSOLETE_BUILDERS:
                raise
            build, fill = _OBSOLETE_BUILDERS[node[0]]
            value = build(self, node)
        if reference_id is not None:
            self._shared[reference_id] = value  # before it is filled, since it may contain itself
        if fill:
            fill(self, value, node)
        return value

    def _decode_items(self, items: Node) -> list[Any]:
        decode = self.decode
        return [decode(item) if type(item) is list else item for item in items]

    def _fill_mapping(self, mapping: Any, node: Node) -> None:
        pairs = zip(self._decode_items(node[1]), self._decode_items(node[2]), strict=True)
        # A Counter's own update would count the pairs.
        (dict.update if type(mapping) is Counter else type(mapping).update)(mapping, pairs)

    def _fill_defaultdict(self, mapping: Any, node: Node) -> None:
        self._fill_mapping(mapping, node)
        mapping.default_factory = self.decode(node[3])

    def _fill_cell(self, cell: CellType, node: Node) -> None:
        for contents in self._decode_items(node[1]):
            cell.cell_contents = contents

    def _build_partial(self, node: Node) -> Any:
        function, arguments, keywords = self._decode_items(node[1])
        return partial(function, *arguments, **keywords)

    def _build_nested_function(self, node: Node) -> FunctionType:
        _, module, name, code_index, captured = node
        outer = resolve_name(module, name.partition(".<locals>.")[0])
        defaults, keyword_defaults, closure = self._decode_items(captured)
        code = list_nested_code(outer, name)[code_index]
        function = FunctionType(code, outer.__globals__, None, defaults, closure)
        function.__kwdefaults__ = keyword_defaults
        return function

    def _build_generator_method(self, node: Node) -> Any:
        owner, name = self.decode(node[1]), node[2]
        if type(owner) not in (np.random.Generator, Random) or name.startswith("_"):
            raise ArmfulError(f"{name} is not a generator's method")
        return getattr(owner, name)

    def _build_object(self, node: Node) -> Any:
        cls = _resolve_class(node, "object")
        return cls() if cls is SimpleNamespace else object.__new__(cls)

    def _fill_object(self, value: Any, node: Node) -> None:
        attributes = self.decode(node[3])
        for name, slot in get_slots(value.__class__).items():
            if name in attributes:
                slot.__set__(value, attributes.pop(name))
        if attributes:
            object.__getattribute__(value, "__dict__").update(attributes)

    def _build_struct(self, node: Node) -> Any:
        cls, fields = _resolve_class(node, "struct"), self.decode(node[3])
        if cls.__struct_encode_fields__ != cls.__struct_fields__:
            names = dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
            fields = {names.get(name, name): field for name, field in fields.items()}
        value = cls(**fields)
        if hasattr(cls, "__post_init__"):  # the saved values already include its effect
            for name, field in fields.items():
                force_setattr(value, name, field)
        return value

    def _fill_struct(self, value: Any, node: Node) -> None:
        if len(node) > 4:
            vars(value).update(self.decode(node[4]))

    def _build_namedtuple(self, node: Node) -> Any:
        cls = _resolve_class(node, "namedtuple")
        if len(node[3]) != len(cls._fields):
            raise ArmfulError(f"{cls.__name__} had {len(node[3])} fields when it was saved")
        return tuple.__new__(cls, self._decode_items(node[3]))

    def _build_reduced(self, node: Node) -> Any:
        cls = _resolve_class(node, "reduced")
        constructor, arguments, state = self._decode_items(node[3])
        if constructor is None:
            value = cls.__new__(cls, *arguments)
        else:
            check_trusted(constructor)
            value = constructor(*arguments)
        if state is not None:
            cls.__setstate__(value, state)
        return value


def _resolve_class(node: Node, form: Form) -> Any:
    cls = resolve_name(node[1], node[2])
    if not isinstance(cls, type) or get_form(cls) != form:
        raise ArmfulError(f"{node[2]} is no longer the kind of class that it was")
    return cls


def _build_array(node: Node) -> Any:
    _, dtype, shape, data = node
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _build_bit_generator(state: dict[str, Any], seeds: dict[str, Any] | None) -> Any:
    bits = BIT_GENERATORS[state["bit_generator"]](np.random.SeedSequence(**seeds) if seeds else 0)
    bits.state = state
    return bits


def _build_random(node: Node) -> Random:
    _, version, words, gauss = node
    random = Random.__new__(Random)  # seeding it would dominate the restore time
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    return random


def _fill_sequence(reader: Reader, items: Any, node: Node) -> None:
    items.extend(reader._decode_items(node[1]))


Build = Callable[[Reader, Node], Any]
Fill = Callable[[Reader, Any, Node], object]

_BUILDERS: dict[str, tuple[Build, Fill | None]] = {
    "shared": (lambda reader, node: reader.decode(node[2], node[1]), None),
    "same": (lambda reader, node: reader._shared[node[1]], None),
    "int": (lambda _, node: int(node[1], 16), None),
    "complex": (lambda _, node: complex(*node[1:]), None),
    "range": (lambda reader, node: range(*reader._decode_items(node[1])), None),
    "bytearray": (lambda _, node: bytearray(memoryview(node[1])), None),
    "tuple": (lambda reader, node: tuple(reader._decode_items(node[1])), None),
    "frozenset": (lambda reader, node: frozenset(reader._decode_items(node[1])), None),
    "list": (lambda *_: [], _fill_sequence),
    "deque": (lambda _, node: deque(maxlen=node[2]), _fill_sequence),
    "set": (
        lambda *_: set(),
        lambda reader, items, node: items.update(reader._decode_items(node[1])),
    ),
    "dict": (lambda *_: {}, Reader._fill_mapping),
    "counter": (lambda *_: Counter(), Reader._fill_mapping),
    "ordered": (lambda *_: OrderedDict(), Reader._fill_mapping),
    "defaultdict": (lambda *_: defaultdict(), Reader._fill_defaultdict),
    "array": (lambda _, node: _build_array(node), None),
    "scalar": (lambda _, node: _build_array(node)[()], None),
    "bits": (lambda reader, node: _build_bit_generator(*reader._decode_items(node[1:])), None),
    "generator": (lambda reader, node: np.random.Generator(reader.decode(node[1])), None),
    "random": (lambda _, node: _build_random(node), None),
    "named": (lambda _, node: resolve_name(node[1], node[2]), None),
    "inner": (Reader._build_nested_function, None),
    "cell": (lambda *_: CellType(), Reader._fill_cell),
    "partial": (Reader._build_partial, None),
    "method": (lambda reader, node: MethodType(*reader._decode_items(node[1:])), None),
    "draw": (Reader._build_generator_method, None),
    "enum": (lambda _, node: _resolve_class(node, "enum").__members__[node[3]], None),
    "namedtuple": (Reader._build_namedtuple, None),
    "struct": (Reader._build_struct, Reader._fill_struct),
    "object": (Reader._build_object, Reader._fill_object),
    "reduced": (Reader._build_reduced, None),
}
_OBSOLETE_BUILDERS: dict[str, tuple[Build, Fill | None]] = {
    "object": (lambda *_: SimpleNamespace(), Reader._fill_object),
    "struct": (lambda *_: SimpleNamespace(), Reader._fill_object),
    "namedtuple": (lambda reader, node: tuple(reader._decode_items(node[3])), None),
    "enum": (lambda _, node: node[3], None),
}
