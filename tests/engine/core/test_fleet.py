"""The fleet aggregator against a direct sum, and the limits on a contribution."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from armful import ArmfulError
from armful.engine.core.fleet import build_contribution
from armful.engine.core.fleet_aggregator import MAX_SHARED_KEYS, FleetAggregator
from armful.engine.core.fleet_encoding import decode_contribution, encode_contribution

ARM_KEYS = [("a", None), ("b", "v1"), ("b", "v2"), ("c", None)]
ARM_LISTS = st.lists(st.sampled_from(ARM_KEYS), min_size=1, unique=True).map(tuple)


@st.composite
def draw_contribution(draw):
    arms, rng = draw(ARM_LISTS), np.random.default_rng(draw(st.integers(0, 99)))
    shapes = {"scalar": (2,), "vector": (len(arms), 2), "matrix": (len(arms), len(arms), 1)}
    keys = draw(st.sets(st.sampled_from(list(shapes))))
    return build_contribution(arms, {key: rng.integers(-2, 3, shapes[key]) for key in sorted(keys)})


def reindex_array(values, source_arms, target_arms):
    selector = np.array([[target == source for source in source_arms] for target in target_arms])
    if values.ndim == 3:
        return np.einsum("ia,jb,abf->ijf", selector, selector, values)
    return selector @ values if values.ndim == 2 else values


@given(st.lists(st.tuples(st.integers(0, 3), draw_contribution())), ARM_LISTS)
def test_a_device_receives_the_sum_of_the_others_latest_contributions(updates, arms):
    aggregator, latest = FleetAggregator(), {}
    for device, contribution in updates:
        aggregator.update(latest.get(device), contribution)
        latest[device] = decode_contribution(encode_contribution(contribution))
        for receiver, own in latest.items():
            others = [each for other, each in latest.items() if other != receiver and each]
            for order in (arms, own.arms) if own else (arms,):
                assert_is_sum(aggregator.get_statistics(order, own), order, others)
    others = [each for device, each in latest.items() if device and each]
    assert_is_sum(aggregator.get_statistics(arms, latest.get(0)), arms, others)


def assert_is_sum(statistics, arms, others):
    assert statistics.device_count == len(others)
    assert set(statistics.totals) == {key for each in others for key in each.arrays}
    for key, total in statistics.totals.items():
        parts = [reindex_array(c.arrays[key], c.arms, arms) for c in others if key in c.arrays]
        assert np.array_equal(total, sum(parts))
        assert np.array_equal(statistics.counts[key], sum(part != 0 for part in parts))


def test_a_device_receives_its_own_keys_and_a_bounded_number_of_others():
    arms, aggregator = (ARM_KEYS[0],), FleetAggregator()
    contributions = [
        build_contribution(arms, {"all": [1], f"group {index // 2}": [1]}) for index in range(2000)
    ]
    for contribution in contributions:
        aggregator.update(None, contribution)
    totals = aggregator.get_statistics(arms, contributions[-1]).totals
    assert (totals["all"], totals["group 999"]) == (1999, 1)
    assert len(totals) <= MAX_SHARED_KEYS + 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"k": np.zeros((3, 1))}, r"shape \(3, 1\)"),
        ({"k": 1.0}, r"shape \(\)"),
        ({"k": [np.nan]}, "finite"),
        ({"k": [1e300]}, "magnitude"),
        ({"k": np.zeros(70_000)}, "at most 65536 values"),
        ({1: [1.0]}, "text keys"),
    ],
)
def test_an_invalid_contribution_is_rejected(arrays, message):
    with pytest.raises(ArmfulError, match=message):
        build_contribution(tuple(ARM_KEYS[:2]), arrays)
