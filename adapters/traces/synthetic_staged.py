"""Staged problems with known means, and traces drawn from them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from armful.adapters.common.outputs import open_output
from armful.adapters.traces.staged import StagedTrace
from armful.engine.core.arrays import Floats
from armful.engine.protocol.feedback import START
from armful.engine.staged.app import StagedApp

_NAMES = ("tiny", "small", "large", "cloud")
_BLOCK_ROUNDS = 1 << 16


@dataclass(frozen=True)
class StagedSource:
    """Each round's input is of a hidden kind. Given the kind, the actions are independent."""

    app: StagedApp
    kinds: Floats
    """The probability of each kind."""
    emissions: list[Floats]
    """For the start and then each action, the probability of each feedback, a row per kind."""
    means: list[Floats]
    """For each action, the probability of a loss of 1, by kind and its own feedback."""

    @property
    def names(self) -> list[list[str]]:
        return [[f"f{code}" for code in range(table.shape[1])] for table in self.emissions]

    def draw(self, rounds: int, seed: int | np.random.Generator) -> StagedTrace:
        rng = np.random.default_rng(seed)
        kinds = rng.choice(len(self.kinds), rounds, p=self.kinds)
        feedbacks = np.empty((rounds, len(self.emissions)), np.uint8)
        for column, table in enumerate(self.emissions):
            below = table.cumsum(axis=1)[kinds, :-1]
            feedbacks[:, column] = (below <= rng.random((rounds, 1))).sum(axis=1)
        means = [table[kinds, feedbacks[:, 1 + a]] for a, table in enumerate(self.means)]
        losses = rng.random((rounds, len(means))) < np.column_stack(means)
        return StagedTrace(feedbacks, self.names, losses.astype(np.float64))

    def compute_expectation(self) -> tuple[StagedTrace, Floats]:
        """A row for every kind and set of feedbacks with its mean losses, and its probability."""
        shape = (len(self.kinds), *(table.shape[1] for table in self.emissions))
        kinds, *columns = np.indices(shape).reshape(len(shape), -1)
        probabilities = [table[kinds, f] for table, f in zip(self.emissions, columns, strict=True)]
        means = [table[kinds, f] for table, f in zip(self.means, columns[1:], strict=True)]
        feedbacks = np.column_stack(columns).astype(np.uint8)
        trace = StagedTrace(feedbacks, self.names, np.column_stack(means))
        return trace, self.kinds[kinds] * np.prod(probabilities, axis=0)


def generate_staged_source(
    seed: int, *, actions: int = 3, feedbacks: int = 3, starts: int = 2, stages: int = 3
) -> StagedSource:
    """Return a problem whose costlier actions tend to be better, with informative feedbacks."""
    rng = np.random.default_rng([seed, 0])
    kinds = max(2, feedbacks)
    names = _NAMES if actions <= len(_NAMES) else [f"model{a}" for a in range(actions)]
    spends = np.cumsum([1, *rng.integers(1, 5, actions - 1)]).tolist()
    app = StagedApp(
        actions=dict(zip(names, spends, strict=False)),
        stages=stages,
        budget=int(rng.integers(spends[-1] + 1, sum(spends[-stages:]) + 2)),
        cost_weight=round(rng.uniform(0.05, 0.3) / spends[-1], 4),
    )

    def draw_emissions(values: int, signal_weight: float) -> Floats:
        indicators = np.eye(values)[rng.permutation(kinds) % values]
        return signal_weight * indicators + (1 - signal_weight) * rng.dirichlet(
            np.full(values, 2.0), kinds
        )

    emissions = [draw_emissions(starts, rng.uniform(0, 0.4))]
    emissions += [draw_emissions(feedbacks, rng.uniform(0.2, 1)) for _ in range(actions)]
    means = []
    for mean_loss in np.linspace(0.5, 0.25, actions):
        by_kind = rng.beta(2 * mean_loss, 2 * (1 - mean_loss), (kinds, 1))
        means.append(np.clip(by_kind + rng.normal(0, 0.05, (kinds, feedbacks)), 0.01, 0.99))
    return StagedSource(app, rng.dirichlet(np.full(kinds, 4.0)), emissions, means)


def write_staged_problem(out: Path, *, rounds: int, seed: int) -> str:
    """Write a CSV trace of a random problem, and return the TOML of its app."""
    source, rng = generate_staged_source(seed), np.random.default_rng([seed, 1])
    app = source.app
    header = [START, *(f"{a}.{part}" for a in app.actions for part in ("feedback", "loss"))]
    with open_output(out) as file:
        file.write(",".join(header).encode() + b"\n")
        for start in range(0, rounds, _BLOCK_ROUNDS):
            file.write(_encode_csv_rows(source.draw(min(_BLOCK_ROUNDS, rounds - start), rng)))
    spends = ", ".join(f"{action} = {spend}" for action, spend in app.actions.items())
    return (
        f'[apps.cascade]\nkind = "staged"\nactions = {{ {spends} }}\nstages = {app.stages}\n'
        f"budget = {app.budget}\ncost_weight = {app.cost_weight}\n"
    )


def _encode_csv_rows(trace: StagedTrace) -> bytes:
    """Every code and loss here is one digit, so all lines have the same shape."""
    line = b"f0" + b",f0,0" * trace.losses.shape[1] + b"\n"
    text = np.tile(np.frombuffer(line, np.uint8), (len(trace), 1))
    text[:, 1] += trace.feedbacks[:, 0]
    text[:, 4::5] += trace.feedbacks[:, 1:]
    text[:, 6::5] += trace.losses.astype(np.uint8)
    return text.tobytes()
