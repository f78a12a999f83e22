"""Other bandit libraries' decisions per CPU-second on a table of losses.

Each gets its input ready-made, outside the timing, and runs on a prefix of the table.
"""

import tempfile
from pathlib import Path

import numpy as np
from mabwiser.mab import MAB, LearningPolicy
from river import bandit, proba
from vowpalwabbit import Workspace

from benchmarks.ratios import measure_cpu_seconds

RIVER = {
    "epsilon-greedy": lambda: bandit.EpsilonGreedy(0.1, seed=0),
    "ucb": lambda: bandit.UCB(1, seed=0),
    "thompson": lambda: bandit.ThompsonSampling(reward_obj=proba.Beta(), seed=0),
    "exp3": lambda: bandit.Exp3(0.05, seed=0),
}


def measure_river(name, losses):
    arms = list(range(losses.shape[1]))
    prefix = losses[: max(1500, 80_000 // len(arms))]
    rewards = (prefix < 0.5 if name == "thompson" else 1 - prefix).tolist()

    def run():
        policy = RIVER[name]()
        for row in rewards:
            arm = policy.pull(arms)
            policy.update(arm, row[arm])

    return len(rewards) / measure_cpu_seconds(run)


def measure_vowpal_wabbit(losses):
    """From a file of uniformly logged choices, its fastest way. It writes no predictions."""
    count = losses.shape[1]
    steps = min(len(losses), max(20_000, 1_000_000 // count))
    logged = np.random.default_rng(0).integers(count, size=steps)
    lines = (
        f"{arm + 1}:{losses[step, arm]:.4f}:{1 / count:.6f} | c\n"
        for step, arm in enumerate(logged)
    )
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "logged.txt").write_text("".join(lines))

        def run():
            workspace = Workspace(arg_list=["--cb_explore", str(count), "-d", str(path), "--quiet"])
            workspace.run_parser()
            assert workspace.get_weighted_examples() == steps
            workspace.finish()

        return steps / measure_cpu_seconds(run)


def measure_mabwiser(losses):
    arms, rewards = list(range(losses.shape[1])), (1 - losses[:200]).tolist()

    def run():
        policy = MAB(arms, LearningPolicy.EpsilonGreedy(0.1), seed=0)
        policy.fit([0], [0.0])
        for row in rewards:
            arm = policy.predict()
            policy.partial_fit([arm], [row[arm]])

    return len(rewards) / measure_cpu_seconds(run)


def measure_peers(losses):
    rates = {f"River {name}": measure_river(name, losses) for name in RIVER}
    return rates | {
        "Vowpal Wabbit": measure_vowpal_wabbit(losses),
        "MABWiser": measure_mabwiser(losses),
    }
