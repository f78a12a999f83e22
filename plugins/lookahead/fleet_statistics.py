"""Sharing the outcome counts of `lookahead` between the devices of a fleet.

A key is the JSON of [problem digest, stage, feedback, next feedback]. Its array has a row for each
(path, action) of that stage: a count, a total loss and, before the last stage, the follow-ups.
Paths have no arm axis, so the digest separates devices whose paths differ, as they do while a
config change is rolled out.

A device scales a cell of n samples to the weight c × ln(1 + n / c), so a busy device cannot
outweigh many others. The receiver inverts that for the devices' mean weight.
"""

from collections.abc import Mapping
from hashlib import blake2b

import numpy as np
from msgspec import json

from armful import FleetStatistics, Floats, Ints, Path, StagedProblem
from armful.plugins.lookahead.model import Outcome, OutcomeCounts, TransitionGraph

_MAX_VALUE_COUNT = 65_536
_MAX_KEY_COUNT = 1024
# The c above.
_LINEAR_SAMPLE_COUNT = 8.0
# Bounds the size of a plan, if the devices report many different feedbacks.
_MAX_RECEIVED_OUTCOMES = 10_000
# Candidates for the number of a device's own samples to which the fleet's mean is equivalent.
_EQUIVALENT_SAMPLE_COUNTS = 4.0 ** np.arange(-1, 9)
# A log prior over those, in favour of a fleet of similar devices.
_LOG_PRIOR = 0.4 * np.arange(len(_EQUIVALENT_SAMPLE_COUNTS))


def encode_counts(
    graph: TransitionGraph, rows: Floats, problem: StagedProblem
) -> dict[str, Floats]:
    """Return the fleet statistics for `rows`, which has a row for each outcome of `graph`."""
    digest, edges = _compute_digest(problem), _list_edges(problem)
    edge_indices = {edge: index for stage in edges for index, edge in enumerate(stage)}
    cell_sizes = _sum_by_cell(graph.cells, rows[:, 0]) / _LINEAR_SAMPLE_COUNT + 1e-12
    rows = rows * (np.log1p(cell_sizes) / cell_sizes)[:, None]
    members: dict[tuple[int, str, str], list[tuple[int, int]]] = {}
    for (ran, feedback, action, next_feedback), outcome in graph.outcomes.items():
        member = edge_indices[ran, action], outcome
        members.setdefault((len(ran), feedback, next_feedback), []).append(member)

    # If not all keys fit, prefer those with the most samples per row.
    indices = {key: np.array(pairs).T for key, pairs in members.items()}
    density = {key: rows[pairs[1], 0].sum() / len(edges[key[0]]) for key, pairs in indices.items()}
    arrays, free_value_count = dict[str, Floats](), _MAX_VALUE_COUNT
    for key in sorted(density, key=density.__getitem__, reverse=True)[:_MAX_KEY_COUNT]:
        stage, (edge_rows, outcomes) = key[0], indices[key]
        width = rows.shape[1] if stage + 1 < problem.stages else 2
        if width * len(edges[stage]) <= free_value_count:
            array = np.zeros((len(edges[stage]), width))
            array[edge_rows] = rows[outcomes, :width]
            arrays[json.encode((digest, *key)).decode()] = array.ravel()
            free_value_count -= array.size
    return arrays


def pool_counts(
    own_graph: TransitionGraph, own_rows: Floats, fleet: FleetStatistics, problem: StagedProblem
) -> OutcomeCounts | None:
    """Add the other devices' rows to `own_rows`, weighted by how well they predict those.

    Returns None if `fleet` has no outcome of `problem`.
    """
    outcomes, fleet_rows = _decode_counts(fleet.totals, problem, own_rows.shape[1])
    if not outcomes:
        return None
    graph = own_graph.copy()
    indices, cells = graph.index_outcomes(outcomes, problem), graph.cells
    local, remote = np.zeros((2, len(graph.outcomes), own_rows.shape[1]))
    local[: len(own_rows)], remote[indices] = own_rows, fleet_rows
    mean_weights = _sum_by_cell(cells, remote[:, 0]) / (_LINEAR_SAMPLE_COUNT * fleet.device_count)
    mean_weights = np.clip(mean_weights, 1e-12, 20.0)
    remote *= (np.expm1(mean_weights) / mean_weights)[:, None]

    # A cell's mean on this device is the fleet's mean plus a deviation, which has the variance of
    # a mean of `equivalent` samples. So no amount of fleet data outweighs that many samples.
    equivalent = _estimate_equivalent_sample_count(local[:, :2].T, remote[:, :2].T, cells)
    weights = equivalent / (equivalent + _sum_by_cell(cells, remote[:, 0]))
    pooled = local + weights[:, None] * remote
    device_count = 1 + fleet.device_count * (weights @ remote[:, 0]) / remote[:, 0].sum()
    follow_ups = pooled[:, 2:].reshape(len(pooled), -1, 2)
    return OutcomeCounts(graph, pooled[:, 0], pooled[:, 1], follow_ups, device_count)


def _sum_by_cell(cells: Ints, counts: Floats) -> Floats:
    """Return, for each outcome, the total of `counts` over the outcomes of its cell."""
    return np.bincount(cells, counts)[cells].astype(np.float64)


def _estimate_equivalent_sample_count(local: Floats, remote: Floats, cells: Ints) -> float:
    """Return the empirical Bayes estimate, from rows of counts and of total losses by outcome."""
    local_cell, remote_cell = (_sum_by_cell(cells, row[0]) for row in (local, remote))
    # Two kinds of ratio are compared: each outcome's mean loss, and its probability in its cell.
    local_total, local_count = np.hstack([local[::-1], [local[0], local_cell]])
    remote_total, remote_count = np.hstack([remote[::-1], [remote[0], remote_cell]])
    shared = (local_count >= 0.5) & (remote_count >= 0.5)
    local_total, local_count = local_total[shared], local_count[shared]
    remote_total, remote_count = remote_total[shared], remote_count[shared]
    mean = (local_total + remote_total + 0.5) / (local_count + remote_count + 1)
    squares = (local_total / local_count - remote_total / remote_count) ** 2 / (mean * (1 - mean))
    variance = 1 / local_count + 1 / remote_count + 1 / _EQUIVALENT_SAMPLE_COUNTS[:, None]
    log_likelihood = -0.5 * (np.log(variance) + squares / variance).sum(axis=1)
    return float(_EQUIVALENT_SAMPLE_COUNTS[(log_likelihood + _LOG_PRIOR).argmax()])


def _decode_counts(
    totals: Mapping[str, Floats], problem: StagedProblem, width: int
) -> tuple[list[Outcome], Floats]:
    """Return the fleet's outcomes, and a row of `width` values for each."""
    own_digest, edges = _compute_digest(problem), _list_edges(problem)
    outcomes, blocks = list[Outcome](), [np.empty((0, width))]
    for key in sorted(totals):
        digest, stage, feedback, next_feedback = json.decode(key)
        if digest == own_digest:
            array = totals[key].reshape(len(edges[stage]), -1)
            observed = np.flatnonzero(array[:, 0] > 0.01)
            blocks.append(np.zeros((len(observed), width)))
            blocks[-1][:, : array.shape[1]] = np.maximum(array[observed], 0.0)
            for index in observed.tolist():
                ran, action = edges[stage][index]
                outcomes.append((ran, feedback, action, next_feedback))
    rows = np.vstack(blocks)
    if len(outcomes) > _MAX_RECEIVED_OUTCOMES:
        most_frequent = np.argsort(-rows[:, 0], kind="stable")[:_MAX_RECEIVED_OUTCOMES]
        return [outcomes[index] for index in most_frequent.tolist()], rows[most_frequent]
    return outcomes, rows


def _list_edges(problem: StagedProblem) -> list[list[tuple[Path, str]]]:
    """Return every possible (path, action), for each stage."""
    edges: list[list[tuple[Path, str]]] = [[] for _ in range(problem.stages)]
    for ran, offers in problem.paths.items():
        edges[len(ran)] += [(ran, action) for action in offers]
    return edges


def _compute_digest(problem: StagedProblem) -> str:
    structure = json.encode((list(problem.paths.items()), problem.bins), order="sorted")
    return blake2b(structure, digest_size=6).hexdigest()
