"""What a policy may keep on `self`, and what saved bytes may not do."""

import enum
import os
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from river import bandit, proba, stats

from armful import ArmfulError, Decision, Now, Policy, ServeRule
from armful.engine.hosting.app import HostingApp
from armful.engine.sessions.learner import Learner
from armful.engine.state import dump, load

CALLS = []


class RiverTrustingPolicy(Policy):
    """Its existence allows state to name the classes of this package and of River."""

    trusts = ("river",)


@dataclass
class Arm:
    total: float = 0.0
    recent: list = field(default_factory=list)

    def __post_init__(self):
        CALLS.append("post_init")

    def add(self, loss):
        self.total += loss


@dataclass(frozen=True, slots=True)
class Key:
    name: str


class Pair(NamedTuple):
    arm: int
    loss: float


Point = namedtuple("Point", "x y")


class Phase(enum.IntEnum):
    EXPLORE = 1
    EXPLOIT = 2


class CallRecorder:
    def __new__(cls):
        CALLS.append("new")
        return super().__new__(cls)

    def __setattr__(self, name, value):
        CALLS.append("setattr")
        super().__setattr__(name, value)

    def __setstate__(self, state):
        CALLS.append("setstate")


class Box(msgspec.Struct, dict=True):
    contents: object = None


class PostInitStruct(msgspec.Struct):
    def __post_init__(self):
        CALLS.append("post_init")


class Finalized:
    def __del__(self):
        CALLS.append("del")


class Table(dict):
    pass


def round_trip(value):
    return load(dump(value))


def get_half():
    return 0.5


@pytest.mark.parametrize(
    "value",
    [
        Arm(1.5, [0.25]),
        {Key("a"): Pair(1, 0.5), Point(1, 2): Phase.EXPLOIT},
        Counter(a=2, b=-1, c=0.5),
        OrderedDict(b=1, a=2),
        deque([1, 2], maxlen=2),
        SimpleNamespace(best=3),
        Decision((1, 2), 5, ServeRule(scores=[1.0, 2.0]), note=Pair(1, 0.5)),
        [range(2, 9, 3), 1 + 2j, bytearray(b"ab"), -(2**200), frozenset({1}), np.float32(0.1)],
        [get_half, float, Arm, np.zeros, np.full],
    ],
    ids=lambda value: type(value).__name__,
)
def test_supported_values_round_trip_with_their_types(value):
    assert round_trip(value) == value
    assert repr(round_trip(value)) == repr(value)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
TAGS = st.sampled_from(["list", "same", "shared", "named"])


@given(
    st.recursive(
        SCALARS | TAGS,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(TAGS, inner),
    )
)
def test_nested_values_are_never_parsed_as_tags(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("dtype", ["?", "i1", ">u4", "f4", "c16", "U3", "M8[s]"])
def test_an_array_keeps_its_type_and_shape_and_can_be_written(dtype):
    values = np.arange(6).astype(dtype).reshape(2, 3).T
    restored = round_trip(values)
    assert restored.dtype == values.dtype
    assert np.array_equal(restored, values)
    assert restored.flags.writeable


def test_a_defaultdict_keeps_its_factory_of_any_kind():
    arms = 3
    factories = [int, get_half, Arm, partial(float, 1), lambda: 0.25, lambda n=2: [n] * arms]
    restored = round_trip([defaultdict(factory, known=7) for factory in factories])
    assert [each["new"] for each in restored] == [0, 0.5, Arm(), 1.0, 0.25, [2, 2, 2]]
    assert {each["known"] for each in restored} == {7}
    assert dump(round_trip(restored)) == dump(restored)


def test_generators_continue_their_sequence():
    python, numpy = Random(1), np.random.default_rng(1)
    python.gauss(), numpy.spawn(2), numpy.integers(9, dtype=np.uint32)
    twister = np.random.Generator(np.random.MT19937(3))

    def draw_numbers(python, numpy, twister):
        spawned = numpy.spawn(1)[0]
        return python.gauss(), python.random(), numpy.random(), spawned.random(), twister.random()

    assert draw_numbers(*round_trip((python, numpy, twister))) == draw_numbers(
        python, numpy, twister
    )


@pytest.mark.parametrize(
    "create",
    [list, set, dict, Counter, deque, Arm, Box, Random, np.random.default_rng, lambda: np.ones(2)],
)
def test_two_names_for_one_object_stay_one_and_equal_objects_stay_two(create):
    one, other = create(), create()
    restored = round_trip({"a": one, "b": [(one,), other]})
    assert restored["a"] is restored["b"][0][0]
    assert restored["a"] is not restored["b"][1]


def test_a_helper_and_a_method_keep_sharing_the_policys_generator():
    rng, arm = np.random.default_rng(0), Arm()
    shared_rng = np.random.Generator(rng.bit_generator)
    rng, helper, draw, shared_rng, add, arm = round_trip(
        (rng, Box(rng), rng.random, shared_rng, arm.add, arm)
    )
    drawn = [rng.random(), helper.contents.random(), draw(), shared_rng.random()]
    assert drawn == np.random.default_rng(0).random(4).tolist()
    add(2.0)
    assert arm.total == 2.0


def test_cycles_survive():
    arm, box = Arm(), Box()
    arm.recent.append({"owner": arm})
    box.itself = box
    arm, box = round_trip((arm, box))
    assert arm.recent[0]["owner"] is arm
    assert box.itself is box


def test_arrays_that_overlap_are_rejected_and_those_that_only_interleave_are_not():
    table = np.arange(6.0).reshape(2, 3)
    with pytest.raises(ArmfulError, match=r"share memory.*\.copy\(\)"):
        dump({"table": table, "row": table[1]})
    assert [column.tolist() for column in round_trip(list(table.T))] == table.T.tolist()


def create_local_instance():
    class Local:
        pass

    return Local()


def create_cyclic_struct():
    box = Box([])
    box.contents.append(box)
    return box


@pytest.mark.parametrize(
    ("create", "expected_message"),
    [
        (threading.Lock, "most of _thread cannot"),
        (lambda: os.system, "cannot be part of a policy's state"),
        (lambda: np.ma.masked_array([1.0]), "most of numpy"),
        (lambda: np.array([None]), "array of object"),
        (create_local_instance, "top of its module"),
        (create_cyclic_struct, "contains itself"),
        (Table, "extends a container"),
        (PostInitStruct, 'trusts = ("tests",)'),
        (Finalized, 'trusts = ("tests",)'),
        (RiverTrustingPolicy, "holds a policy"),
        (lambda: RiverTrustingPolicy().explain, "holds a policy"),
    ],
)
def test_an_unsupported_value_is_rejected_with_its_path_and_a_fix(create, expected_message):
    with pytest.raises(ArmfulError, match=r"^helper\.recent\S* cannot be saved") as error:
        dump({"fine": 1, "helper": Arm(recent=create())})
    assert expected_message in str(error.value)


def test_restoring_runs_none_of_a_classs_code():
    recorder = CallRecorder()
    recorder.level = 3
    saved = dump([recorder, Arm(2.0)])
    CALLS.clear()
    recorder, arm = load(saved)
    assert (recorder.level, arm.total) == (3, 2.0)
    assert not CALLS


EMPTY = ["dict", [], []]


@pytest.mark.parametrize(
    "node",
    [
        ["named", "os", "getcwd"],
        ["named", "builtins", "eval"],
        ["named", "numpy", "load"],
        ["named", "armful.adapters.common.directories", "replace_file"],
        ["named", __name__, "os.getcwd"],
        ["named", __name__, "partial"],
        ["named", "this", "d"],
        ["object", "json.decoder", "JSONDecoder", EMPTY],
        ["object", __name__, "Finalized", EMPTY],
        ["struct", __name__, "Arm", EMPTY],
        ["struct", __name__, "PostInitStruct", EMPTY],
        ["reduced", __name__, "CallRecorder", [None, ["tuple", []], 1]],
        ["draw", "text", "upper"],
        ["generator", ["dict", ["bit_generator"], ["seed"]]],
        ["array", "O", [1], bytes(8)],
        ["same", 0],
        ["unknown tag"],
    ],
    ids=str,
)
def test_saved_bytes_cannot_name_forbidden_objects(node):
    CALLS.clear()
    with pytest.raises(ArmfulError, match=r"cannot be restored.*armful reset"):
        load(msgspec.msgpack.encode(node))
    assert "this" not in sys.modules
    assert not set(CALLS) - {"del"}


@pytest.mark.parametrize(
    "create",
    [
        lambda: bandit.ThompsonSampling(proba.Beta(), seed=1),
        lambda: bandit.UCB(0.5, seed=1),
        lambda: bandit.EpsilonGreedy(0.2, reward_obj=stats.EWMean(0.1), seed=1),
        lambda: bandit.Exp3(0.1, seed=1),
    ],
    ids=["thompson", "ucb", "epsilon-greedy", "exp3"],
)
def test_rivers_bandits_continue_identically(create):
    def iter_pulls(transfer):
        policy, rewards = create(), Random(0)
        for step in range(100):
            policy = transfer(policy)
            arm = policy.pull(range(2 + step // 40))  # new arms need the defaultdicts' factories
            policy.update(arm, rewards.random() < 0.3 * arm)
            yield arm

    assert list(iter_pulls(round_trip)) == list(iter_pulls(lambda policy: policy))


def test_the_first_format_is_still_read():
    restored = load(bytes.fromhex(FIRST_FORMAT))
    assert restored.pop("rng").random() == np.random.default_rng(5).random()
    assert restored.pop("array").tolist() == [1, 2]
    assert restored == {
        "rule": ServeRule(2.0),
        "rest": [2**70, (np.int8(3),), {1}, frozenset({2}), deque([b"x"], 4)],
    }


FIRST_FORMAT = (
    "93a46469637494a3726e67a56172726179a472756c65a4726573749492a967656e657261746f7293a46269747393"
    "a46469637494ad6269745f67656e657261746f72a57374617465aa6861735f75696e743332a875696e7465676572"
    "94a5504347363493a46469637492a57374617465a3696e639292a3696e74d9223078653530306331643132396365"
    "393138336439373362393231653535346566656592a3696e74d92230786166366637623863393336616234613434"
    "663032306237623264313032333464000093a46469637494a7656e74726f7079a9737061776e5f6b6579a9706f6f"
    "6c5f73697a65b26e5f6368696c6472656e5f737061776e6564940592a57475706c6590040094a56172726179a37c"
    "75319102c402010294a6737472756374b661726d66756c2e656e67696e652e6465636973696f6ea9536572766552"
    "756c6593a46469637494a472617465a56465636179a673636f726573a5636172727994cb4000000000000000cb3f"
    "f000000000000092a57475706c6590c292a46c6973749592a3696e74b43078343030303030303030303030303030"
    "30303092a57475706c659194a67363616c6172a37c693190c4010392a3736574910192a966726f7a656e73657491"
    "0293a5646571756591c4017804"
)


def test_a_parameter_that_a_policy_changes_is_saved_and_not_shared():
    class Decays(Policy):
        rate: float = 1.0
        seen: Any = None

        def decide(self, now):
            self.rate /= 2
            self.seen.append(now.step)
            return Decision([0], 1)

    app, saved = HostingApp(arms=("a",), params={"seen": []}), None
    for step in range(3):
        learner = Learner(Decays, app, app.build_problem(), "d", saved)
        learner.decide(Now(step))
        saved = learner.save()
    assert (learner.policy.rate, learner.policy.seen) == (1 / 8, [0, 1, 2])
    assert app.params == {"seen": []}
