"""The figures of docs/staged.md.

python -m benchmarks.staged [family] [drift] [fleet] [cascade] [speed]
"""

import argparse
import dataclasses
import tempfile
from functools import partial
from itertools import permutations, product
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from armful import replay_staged
from armful.adapters.config.file import read_config
from armful.adapters.policies import find_policy
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.staged import replay_rounds
from armful.adapters.simulation.staged_hindsight import compute_hindsight_costs
from armful.adapters.traces.staged import StagedTrace
from armful.adapters.traces.synthetic_staged import generate_staged_source, write_staged_problem
from benchmarks.ratios import HEADER, Ratio, measure_alternately, measure_cpu_seconds

ROUNDS = 100_000
FIRST_SEED = 1000  # the policies' constants were chosen on seeds below 200
D_GRID = (0.3, 1, 3, 10, 30, 100)
FAMILIES = {
    "3 actions, 3 feedbacks, 2 starts": ({}, 60),
    "4 actions, 4 feedbacks": ({"actions": 4, "feedbacks": 4, "starts": 1}, 30),
    "6 actions, 5 feedbacks, 3 starts": ({"actions": 6, "feedbacks": 5, "starts": 3}, 10),
}
FLEET_SIZE = 20
FLEET_PROBLEM_COUNT = 10
CASCADE_CONFIG = Path(__file__).parent.parent / "examples" / "cascade.toml"


def replay_cost(trace, app, policy, **params):
    return replay_rounds(trace, replace(app, params=params), find_policy(policy)).cost


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row("---", *["--:"] * (len(titles) - 1))


def measure_regrets(seed, shape):
    """Return whether greedy is optimal, and the regrets of best-first, lookahead and each FAL."""
    source = generate_staged_source(seed, **shape)
    app, trace, (means, probabilities) = (
        source.app,
        source.draw(ROUNDS, seed),
        source.compute_expectation(),
    )
    expected = compute_hindsight_costs(means, app.build_problem(), probabilities)
    hindsight = compute_hindsight_costs(trace, app.build_problem())
    costs = [hindsight.best_first_cost, *(replay_cost(trace, app, p) for p in ("lookahead", "fal"))]
    costs += [replay_cost(trace, app, "fal", d=d) for d in D_GRID]
    is_greedy_optimal = expected.best_first_cost - expected.best_plan_cost < 1e-9
    return is_greedy_optimal, *np.subtract(costs, hindsight.best_plan_cost)


def benchmark_families():
    """Print the regret against the best plan, and each default's excess over its own benchmark."""
    results = {
        name: np.array([measure_regrets(FIRST_SEED + index, shape) for index in range(count)])
        for name, (shape, count) in FAMILIES.items()
    }
    results["all"] = np.vstack(list(results.values()))
    print_header(
        "Problems", "Count", "lookahead", "fal, best D", "Ratio", "fal, best D for each", "Ratio"
    )
    for name, result in results.items():
        is_greedy = result[:, 0] > 0
        subsets = {", greedy is optimal": is_greedy, ", it is not": ~is_greedy, "": slice(None)}
        for label, selector in subsets.items():
            if len(rows := result[selector]) and (label or name == "all"):
                lookahead, by_d = rows[:, 2].mean(), rows[:, 4:].mean(axis=0)
                best_each = rows[:, 4:].min(axis=1).mean()
                print_row(
                    name + label,
                    len(rows),
                    f"{lookahead:,.0f}",
                    f"{by_d.min():,.0f} (D = {D_GRID[by_d.argmin()]})",
                    f"{lookahead / by_d.min():.2f}",
                    f"{best_each:,.0f}",
                    f"{lookahead / best_each:.2f}",
                )
    print_header("Problems", "Excess per round", "Mean", "Worst", "Within")
    for name in FAMILIES:
        _, best_first, lookahead, fal, *_ = results[name].T / ROUNDS
        for label, excess, target in (
            ("fal over best-first", fal - best_first, 0.02),
            ("lookahead over best plan", lookahead, 0.01),
        ):
            within = f"{np.count_nonzero(excess <= target)} of {len(excess)} within {target}"
            print_row(name, label, f"{excess.mean():.4f}", f"{excess.max():.4f}", within)


def concatenate_traces(first, second):
    feedbacks = np.vstack([first.feedbacks, second.feedbacks])
    return StagedTrace(feedbacks, first.names, np.vstack([first.losses, second.losses]))


def improve_worst_action(source, seed):
    """Return a change that a plan cannot observe unless it runs that action."""
    means, probabilities = source.compute_expectation()
    worst = (probabilities @ means.losses).argmax()
    tables = [table / 20 if a == worst else table for a, table in enumerate(source.means)]
    return dataclasses.replace(source, means=tables)


def benchmark_drift():
    """Print the regret against the best plan of each half, if the problem changes halfway."""
    changes = {
        "every mean and feedback": lambda source, seed: generate_staged_source(seed + 500),
        "the worst action's loss falls to a twentieth": improve_worst_action,
    }
    print_header("What changes", "lookahead", "fal", "Best single plan")
    for name, change in changes.items():
        regrets = []
        for seed in range(FIRST_SEED, FIRST_SEED + 20):
            source, length = generate_staged_source(seed), ROUNDS // 2
            halves = source.draw(length, seed), change(source, seed).draw(length, seed + 1)
            trace, problem = concatenate_traces(*halves), source.app.build_problem()
            costs = [replay_cost(trace, source.app, policy) for policy in ("lookahead", "fal")]
            costs.append(compute_hindsight_costs(trace, problem).best_plan_cost)
            best = sum(compute_hindsight_costs(half, problem).best_plan_cost for half in halves)
            regrets.append(np.array(costs) - best)
        print_row(name, *(f"{regret:,.0f}" for regret in np.mean(regrets, axis=0)))


def measure_fleet_regrets(sources, seed):
    """Return the mean regret without and with fleet learning, for one device per source."""
    app, problem = sources[0].app, sources[0].app.build_problem()
    traces = {
        f"device{index}": source.draw(ROUNDS, np.random.default_rng([seed, index]))
        for index, source in enumerate(sources)
    }
    best = sum(compute_hindsight_costs(trace, problem).best_plan_cost for trace in traces.values())
    apps = replace(app, fleet_learning=False), app
    costs = [replay_fleet(traces, each, find_policy("lookahead")).cost for each in apps]
    return np.subtract(costs, best) / len(traces)


def benchmark_fleet():
    """Print lookahead's regret per device against its own best plan, alone and in a fleet."""
    print_header("Problems", "Devices", "Alone", "In the fleet", "Ratio")
    small, _, large = FAMILIES
    for name, are_identical in ((small, True), (small, False), (large, True)):
        regrets = []
        for seed in range(FIRST_SEED, FIRST_SEED + FLEET_PROBLEM_COUNT):
            seeds = [seed if are_identical else seed + 100 * index for index in range(FLEET_SIZE)]
            sources = [generate_staged_source(each, **FAMILIES[name][0]) for each in seeds]
            regrets.append(measure_fleet_regrets(sources, seed))
        alone, pooled = np.mean(regrets, axis=0)
        devices = "one distribution" if are_identical else "unrelated distributions"
        print_row(name, devices, f"{alone:,.0f}", f"{pooled:,.0f}", f"{pooled / alone:.2f}")


def evaluate_threshold_cascade(columns, app, order, thresholds):
    """Return the mean loss and spending, if each action escalates below its threshold."""
    is_active, loss, spent = True, 0.0, 0.0
    for action, threshold in zip(order, (*thresholds, -np.inf), strict=True):
        is_confident = columns[f"{action}.feedback"] >= threshold
        loss += np.mean(columns[f"{action}.loss"] * (is_active & is_confident))
        spent += np.mean(is_active) * app.actions[action]
        is_active = is_active & ~is_confident
    return loss, spent


def benchmark_cascade():
    """Print the cost of the policies and of threshold cascades on the digits example."""
    from examples.cascade import prepare_stream, write_trace

    app = read_config(CASCADE_CONFIG).app("cascade")
    with tempfile.TemporaryDirectory() as directory:
        write_trace(*prepare_stream(ROUNDS, 0), path := Path(directory, "digits.csv"))
        replays = {p: replay_staged(path, app, p, seeds=10) for p in ("lookahead", "fal")}
        table = np.genfromtxt(path, delimiter=",", names=True, deletechars="")
    columns = {name: table[name].copy() for name in table.dtype.names}
    actions, grid = app.build_problem().actions, [*np.arange(30, 100, 2) / 100, 0.99, 0.999]

    def find_best_cascade(candidates):
        results = {c: evaluate_threshold_cascade(columns, app, *c) for c in candidates}
        best = min(results, key=lambda c: results[c][0] + app.cost_weight * results[c][1])
        return f"{' → '.join(best[0])} below {', '.join(map(str, best[1]))}", results[best]

    orders = [order for size in (2, 3) for order in permutations(actions, size)]
    ascending = [order for order in orders if sorted(order, key=actions.index) == list(order)]
    shared = find_best_cascade((order, (x,) * (len(order) - 1)) for order in orders for x in grid)
    per_stage = find_best_cascade(
        (order, xs) for order in ascending for xs in product(grid, repeat=len(order) - 1)
    )
    rows = {f"always {a}": evaluate_threshold_cascade(columns, app, (a,), ()) for a in actions}
    rows[f"best threshold: {shared[0]}"] = shared[1]
    rows[f"best for each stage: {per_stage[0]}"] = per_stage[1]
    rows |= {policy: (r.loss / ROUNDS, r.spent / ROUNDS) for policy, r in replays.items()}
    print_header("Per round", "Loss", "Spent", "Cost")
    for name, (loss, spent) in rows.items():
        print_row(name, f"{loss:.4f}", f"{spent:.2f}", f"{loss + app.cost_weight * spent:.4f}")
    print_row("best plan over the bins", "", "", f"{replays['fal'].best_plan_cost / ROUNDS:.4f}")


def run_river(rows, problem, create_bandit):
    """Run one River bandit per state, rewarded by the round's cost. Return the stage count."""
    indices = {action: index for index, action in enumerate(problem.actions)}
    prices = {action: problem.price(action) for action in indices}
    arms = {ran: [*offers, "stop"] if ran else [*offers] for ran, offers in problem.paths.items()}
    bandits, stage_count, scale = {}, 0, 1 + sum(prices.values())
    for feedbacks, losses in rows:
        ran, feedback, pulls, total_price = (), feedbacks[0], [], 0.0
        while offers := arms.get(ran):
            if (bandit := bandits.get((ran, feedback))) is None:
                bandit = bandits[ran, feedback] = create_bandit()
            pulls.append((bandit, action := bandit.pull(offers)))
            if action == "stop":
                break
            ran, feedback = (*ran, action), feedbacks[1 + indices[action]]
            total_price += prices[action]
        stage_count += len(ran)
        reward = 1 - (total_price + losses[indices[ran[-1]]]) / scale
        for bandit, action in pulls:
            bandit.update(action, reward)
    return stage_count


def find_fastest_river(source, round_count=30_000):
    """Return the name of River's fastest bandit on `source`, and a function that runs it."""
    from river import bandit, proba

    trace = source.draw(round_count, 0)
    rows = list(zip(trace.feedbacks.tolist(), trace.losses.tolist(), strict=True))
    factories = {
        "EpsilonGreedy": lambda: bandit.EpsilonGreedy(0.05, seed=0),
        "UCB": lambda: bandit.UCB(delta=0.1, seed=0),
        "ThompsonSampling": lambda: bandit.ThompsonSampling(proba.Gaussian(), burn_in=2, seed=0),
        "Exp3": lambda: bandit.Exp3(0.05, seed=0),
    }
    runs = {
        name: partial(run_river, rows, source.app.build_problem(), factory)
        for name, factory in factories.items()
    }
    return max(runs.items(), key=lambda item: item[1]() / measure_cpu_seconds(item[1], 2))


def compare_with_peer(peer, case, stage_count, run_armful):
    peer_name, run_peer = peer
    own_seconds, peer_seconds = measure_alternately(run_armful, run_peer)
    peer_rate = run_peer() / peer_seconds
    return Ratio(case, "stages/s", stage_count / own_seconds, peer_name, peer_rate, 2)


def count_stages(trace, app, policy):
    counts = []
    replay_rounds(trace, app, policy, on_lease=lambda r: counts.append((r.actions >= 0).sum()))
    return sum(counts)


def measure_ratios():
    """Yield speed ratios. A stage is an action that ran. Only the last case reads a file."""
    for name, (shape, _) in FAMILIES.items():
        source = generate_staged_source(FIRST_SEED, **shape)
        peer = find_fastest_river(source)
        for round_count, policy in product((ROUNDS, 10 * ROUNDS), ("lookahead", "fal")):
            run = source.draw(round_count, 0), source.app, find_policy(policy)
            case = f"{policy}, {name}, {round_count:,} rounds"
            yield compare_with_peer(peer, case, count_stages(*run), partial(replay_rounds, *run))
    source = generate_staged_source(FIRST_SEED)
    with tempfile.TemporaryDirectory() as directory:
        write_staged_problem(path := Path(directory, "t.csv"), rounds=10 * ROUNDS, seed=FIRST_SEED)
        run_armful = partial(replay_staged, path, source.app)
        case = "lookahead, 3 actions, 1,000,000 rounds, with reading the CSV and both benchmarks"
        stage_count = sum(run_armful().runs.values())
        yield compare_with_peer(find_fastest_river(source), case, stage_count, run_armful)


def benchmark_speed():
    print(f"\n{HEADER}")
    for ratio in measure_ratios():
        print(ratio, flush=True)


def main():
    parts = {
        "family": benchmark_families,
        "drift": benchmark_drift,
        "fleet": benchmark_fleet,
        "cascade": benchmark_cascade,
        "speed": benchmark_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; if unset, all")
    selected = parser.parse_args().parts or parts
    if unknown := set(selected) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in selected:
        parts[name]()


if __name__ == "__main__":
    main()
