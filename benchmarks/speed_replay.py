"""The speed of replay through the Python API, beside the peers on the same losses."""

import random

import numpy as np
from vowpalwabbit import Workspace

import armful
from armful.adapters.traces.read import read_recording, read_trace
from benchmarks.peers import measure_peers
from benchmarks.ratios import Ratio, measure_alternately, measure_cpu_seconds

UNIT = "steps/CPU-s"
PEER_FLEET_STEP_COUNT = 4000


def measure_replay_rate(losses, policy, **settings):
    """Return the steps per CPU-second of `policy` on the array `losses`."""

    def run_replay(table=losses):
        armful.replay(table, policy, feedback_cost=1, **settings)

    run_replay(losses[:200])  # loads the compiled code
    return len(losses) / measure_cpu_seconds(run_replay, repeats=2)


def find_fastest(peer_rates):
    """Return the name and the rate of the fastest peer."""
    return max(peer_rates.items(), key=lambda item: item[1])


def measure_synthetic_traces(_directory, arm_counts=(4, 16, 512), step_count=1_000_000):
    """Yield the ratios of each built-in policy on random losses."""
    for arm_count in arm_counts:
        rng = np.random.default_rng(arm_count)
        losses = rng.random((step_count, arm_count), np.float32)
        losses *= rng.uniform(0.5, 1, arm_count).astype(np.float32)
        peer_rates = measure_peers(losses)
        for capacity in (2, 1):
            rate = measure_replay_rate(losses, "auto", capacity=capacity)
            case = f"`auto`, {arm_count} arms, capacity {capacity}"
            yield Ratio(case, UNIT, rate, *find_fastest(peer_rates), 5)
        for policy in ("row", "rocf", "exp3"):
            rate, peer = measure_replay_rate(losses, policy), "River exp3"
            yield Ratio(f"`{policy}`, {arm_count} arms", UNIT, rate, peer, peer_rates[peer], 5)
        for policy in ("thompson", "ucb", "epsilon-greedy"):
            peer = f"River {policy}"
            for batch, table, target in ((100, losses, 2), (1, losses[:10_000], None)):
                rate = measure_replay_rate(table, policy, params={"batch": batch})
                case = f"`{policy}`, {arm_count} arms, batch {batch}"
                yield Ratio(case, UNIT, rate, peer, peer_rates[peer], target)


def measure_real_traces(directory):
    """Yield the ratios of `auto` on each single-device CSV trace in `directory`."""
    for path in sorted(directory.glob("*.csv*")):
        losses = read_trace(path).losses[:]
        peer = find_fastest(measure_peers(losses))
        for capacity in (2, 1):
            case = f"`auto`, {path.name.partition('.')[0]}, capacity {capacity}"
            rate = measure_replay_rate(losses, "auto", capacity=capacity)
            yield Ratio(case, UNIT, rate, *peer, 2)


def measure_fleet_traces(directory):
    """Yield the ratio of `auto` on each Parquet fleet trace in `directory`, reading included."""
    for path in sorted(directory.glob("*.parquet")):
        recording = read_recording(path)
        seconds, peer_seconds = measure_alternately(
            lambda path=path: armful.replay(path), create_vowpal_wabbit_run(recording), rounds=4
        )
        peer = "Vowpal Wabbit, contextual", PEER_FLEET_STEP_COUNT / peer_seconds
        yield Ratio(f"`auto`, fleet {path.stem}", UNIT, recording.steps / seconds, *peer, 30)


def create_vowpal_wabbit_run(recording):
    """Return a function that runs one pooled contextual bandit on the first steps of a fleet.

    The features are formatted here, outside the timing.
    """
    step_count = -(-PEER_FLEET_STEP_COUNT // len(recording.traces))
    actions = [f"|Arm a{column}" for column in range(len(recording.arms))]
    steps = [
        (f"shared |Device d{index} |Context c{trace.get_contexts(step, step + 1)[0]}", losses)
        for step in range(step_count)
        for index, trace in enumerate(recording.traces.values())
        for losses in trace.losses[step : step + 1].tolist()
    ][:PEER_FLEET_STEP_COUNT]
    assert len(steps) == PEER_FLEET_STEP_COUNT

    def run_bandit():
        workspace = Workspace("--cb_explore_adf --squarecb -q DA -q CA --quiet")
        rng = random.Random(0)
        for features, losses in steps:
            example = [features, *actions]
            probabilities = workspace.predict(example)
            (arm,) = rng.choices(range(len(actions)), probabilities)
            example[1 + arm] = f"0:{losses[arm]}:{probabilities[arm]} {actions[arm]}"
            workspace.learn(example)
        workspace.finish()

    return run_bandit
