"""Traces made from a seed. Rows are computed on access, so a long trace takes no memory.

MHM, DS and the counter-examples are those of Shi, Lin and Jiao, "Power-of-2-Arms for Bandit
Learning With Switching Costs", with its equation numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from math import ceil, floor, log, log2, sqrt

import numpy as np
from numpy.random import Generator, default_rng
from numpy.typing import ArrayLike

from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.errors import ArmfulError

# Random draws are seeded chunk by chunk, so a row does not depend on how the trace is sliced.
CHUNK_CELLS = 1 << 16

RowFunction = Callable[[Ints, Generator], ArrayLike]
"""The losses at some consecutive steps, given those steps and a generator of their own."""


@dataclass(frozen=True)
class _ComputedRows:
    steps: int
    arms: int
    seed: int
    compute_rows: RowFunction

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, steps: slice, /) -> Floats:
        start, stop, stride = steps.indices(self.steps)
        size = max(1, CHUNK_CELLS // self.arms)
        rows = np.empty((max(0, stop - start), self.arms))
        for first in range(start - start % size, stop, size):
            indices = np.arange(first, min(first + size, self.steps))
            chunk = np.asarray(self.compute_rows(indices, default_rng([self.seed, 1, first])))
            begin, end = max(first, start), min(first + size, stop)
            rows[begin - start : end - start] = chunk[begin - first : end - first]
        return rows[::stride]


def _build_trace(steps: int, arms: int, seed: int, compute_rows: RowFunction) -> Trace:
    return Trace(
        tuple(f"arm{arm}" for arm in range(arms)), _ComputedRows(steps, arms, seed, compute_rows)
    )


def _generate_bernoulli(steps: int, arms: int, seed: int, means: Callable[[Ints], Floats]) -> Trace:
    return _build_trace(
        steps, arms, seed, lambda indices, rng: rng.random((len(indices), arms)) < means(indices)
    )


def generate_gap(steps: int, arms: int = 4, *, seed: int = 0) -> Trace:
    """0/1 losses with a mean of 0.3 on the second arm and 0.5 on the others."""
    means = np.where(np.arange(arms) == 1, 0.3, 0.5)
    return _generate_bernoulli(steps, arms, seed, lambda indices: means)


def generate_stochastic(steps: int, arms: int = 4, *, seed: int = 0) -> Trace:
    """0/1 losses whose means are spread evenly from 0.2 to 0.6, in a random order."""
    means = default_rng(seed).permutation(np.linspace(0.2, 0.6, arms))
    return _generate_bernoulli(steps, arms, seed, lambda indices: means)


def generate_drifting(
    steps: int, arms: int = 4, *, seed: int = 0, period: int | None = None
) -> Trace:
    """0/1 losses whose means oscillate between 0.1 and 0.6, so that each arm is best in turn."""
    phases = default_rng(seed).permutation(arms) / arms
    cycle = period or max(1, steps // 2)

    def compute_means(indices: Ints) -> Floats:
        return 0.35 - 0.25 * np.cos(2 * np.pi * (indices[:, None] / cycle - phases))

    return _generate_bernoulli(steps, arms, seed, compute_means)


def generate_mhm(
    steps: int,
    arms: int = 4,
    *,
    seed: int = 0,
    switch_cost: float = 1.0,
    feedback_cost: float | None = 1.0,
) -> Trace:
    """Algorithm 1: one arm is better by ε, under noise that all the arms share."""
    rng = default_rng(seed)
    epsilon, sigma = _compute_mhm_parameters(steps, arms, switch_cost, feedback_cost)
    means = 1 / 2 - epsilon * (np.arange(arms) == rng.integers(arms))
    walk = _draw_multiscale_walk(steps, sigma, rng)

    def compute_rows(indices: Ints, rng: Generator) -> ArrayLike:
        return _draw_mhm_losses(walk[indices], means, sigma, rng)

    return _build_trace(steps, arms, seed, compute_rows)


def generate_dividing_set(
    steps: int,
    arms: int = 4,
    *,
    seed: int = 0,
    switch_cost: float = 1.0,
    feedback_cost: float | None = 1.0,
) -> Trace:
    """Algorithm 2 over MHM: in each episode, half of the best arms stop being the best."""
    if arms < 2 or arms & (arms - 1):
        raise ArmfulError(
            f"the DS adversary halves its arms, so it cannot have {arms}. "
            "Give it a power of two, such as 4 or 512."
        )
    rng = default_rng(seed)
    episodes = arms.bit_length() - 1
    length = ceil(steps / episodes)
    # Step 1: the optimal arms of episode j are the first K / 2^j of one random order.
    rank = rng.permutation(arms)
    optimal = np.array([rank < arms >> j for j in range(1, episodes + 1)])
    # Step 2: MHM starts anew in each episode, with the optimal arms and the rest as its two arms.
    epsilon, sigma = _compute_mhm_parameters(length, 2, switch_cost, feedback_cost)
    walk = np.concatenate([_draw_multiscale_walk(length, sigma, rng) for _ in range(episodes)])
    means = np.array([1 / 2 - epsilon, 1 / 2])

    def compute_rows(indices: Ints, rng: Generator) -> ArrayLike:
        two = _draw_mhm_losses(walk[indices], means, sigma, rng)
        losses: Floats = np.where(optimal[indices // length], two[:, :1], two[:, 1:])
        return losses

    return _build_trace(steps, arms, seed, compute_rows)


def _compute_mhm_parameters(
    steps: int, arms: int, switch_cost: float, feedback_cost: float | None
) -> tuple[float, float]:
    """ε and σ, by (12)."""
    price = min(3 / 4 * arms * switch_cost, np.inf if feedback_cost is None else feedback_cost)
    sigma = 1 / (9 * log2(max(2, steps)))
    return sigma * (4 / (9 * log(2)) * price / steps) ** (1 / 3), sigma


def _draw_mhm_losses(walk: Floats, means: Floats, sigma: float, rng: Generator) -> Floats:
    """(6). Departure: the paper's losses are within 0 to 1 only with high probability, so clip."""
    return (walk[:, None] + means + rng.normal(0, sigma, (len(walk), len(means)))).clip(0, 1)


def _draw_multiscale_walk(steps: int, sigma: float, rng: Generator) -> Floats:
    """G(1) to G(T), by (7). The parent of t is t without its lowest set bit."""
    walk = rng.normal(0, sigma, steps + 1)
    walk[0] = 0
    for bit in reversed(range(steps.bit_length())):
        children = walk[1 << bit :: 2 << bit]
        children += walk[:: 2 << bit][: len(children)]
    return walk[1:]


def compute_sub_episode_steps(steps: int, arms: int, switch_cost: float) -> int:
    """The τ₂ of ROW at capacity 2, by (46), to which counter-examples 1 and 3 are aligned."""
    arms = max(2, arms)
    c1 = sqrt(log(arms) / (5 / 2 + min(2, arms - 2) * 2 * switch_cost))
    return max(2, floor(log(2) * sqrt(steps) / (c1 * 4 * (arms - 1))))


def generate_counter_example_1(
    steps: int, arms: int = 4, *, seed: int = 0, switch_cost: float = 1.0
) -> Trace:
    """In each of ROW's sub-episodes, a coin toss gives each arm all 0s or all 1s."""
    length = compute_sub_episode_steps(steps, arms, switch_cost)
    # A bit a toss: with hundreds of arms, a sub-episode is two steps long.
    shape = (ceil(steps / length), ceil(arms / 8))
    tosses = default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    return _build_trace(
        steps, arms, seed, lambda indices, rng: np.unpackbits(tosses[indices // length], 1, arms)
    )


def generate_counter_example_2(steps: int, arms: int = 4) -> Trace:
    """Half of the arms lose 0, 1, 0, 1, ... and the others 1, 0, 1, 0, ..."""
    second_half = np.arange(arms) >= arms / 2
    return _build_trace(steps, arms, 0, lambda indices, rng: (indices[:, None] + second_half) % 2)


def generate_counter_example_3(steps: int, arms: int = 4, *, switch_cost: float = 1.0) -> Trace:
    """Every arm loses 0 in the first sub-episode of each of ROW's episodes, and 1 in the rest."""
    length = compute_sub_episode_steps(steps, arms, switch_cost)

    def compute_rows(indices: Ints, rng: Generator) -> ArrayLike:
        return (indices[:, None] // length % max(1, arms - 1) > 0) * np.ones(arms)

    return _build_trace(steps, arms, 0, compute_rows)


GENERATORS: dict[str, Callable[..., Trace]] = {
    "mhm": generate_mhm,
    "ds": generate_dividing_set,
    "counter-1": generate_counter_example_1,
    "counter-2": generate_counter_example_2,
    "counter-3": generate_counter_example_3,
    "gap": generate_gap,
    "stochastic": generate_stochastic,
    "drifting": generate_drifting,
}


def generate_trace(kind: str, steps: int, arms: int = 4, **settings: float | None) -> Trace:
    """Return a trace of `kind`, a key of GENERATORS. Unused `settings` are ignored."""
    generator = GENERATORS[kind]
    known = signature(generator).parameters
    return generator(steps, arms, **{name: settings[name] for name in settings if name in known})
