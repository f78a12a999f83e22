"""Baselines for fleet traces whose devices have equal lengths. Each returns the total cost."""

from collections import deque

import numpy as np
from vowpalwabbit import Workspace

from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import SimulationSettings
from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.hosting.policy import Policy

AB_TEST_FRACTION = 0.1


def run_ab_test(traces, setting, seed):
    """Assign arms to devices at random for a tenth of the steps, then serve the winner everywhere.

    A device serves its arms in turn, and a label scores all of them.
    """
    losses = np.array([trace.losses for trace in traces.values()])
    device_count, step_count, arm_count = losses.shape
    rng, test_steps = np.random.default_rng(seed), int(AB_TEST_FRACTION * step_count)
    slots = np.arange(device_count * setting.capacity).reshape(device_count, -1)
    assignment = rng.permutation(arm_count)[slots % arm_count]
    end, cost = test_steps + setting.label_delay, setting.switch_cost * assignment.size
    sums, counts = np.zeros(arm_count), np.zeros(arm_count)
    for device, arms in enumerate(assignment):
        cost += losses[device, :end][:, arms].mean(axis=1).sum()
        labelled = losses[device, :test_steps][rng.random(test_steps) < setting.label_rate]
        sums[arms] += labelled[:, arms].sum(axis=0)
        counts[arms] += len(labelled)
    winner = np.where(counts > 0, sums / np.maximum(counts, 1), np.inf).argmin()
    download_count = (assignment != winner).all(axis=1).sum()
    return cost + setting.switch_cost * download_count + losses[:, end:, winner].sum()


def run_vowpal_wabbit(traces, setting, seed):
    """One SquareCB learner for the fleet, with the device and the context crossed with the arm.

    It ignores the capacity, and pays once for each arm that a device serves.
    """
    workspace = Workspace("--cb_explore_adf --squarecb --gamma_scale 1000 -q sa --quiet")
    rng, pending, loaded, cost = np.random.default_rng(seed), deque(), set(), 0.0
    first = next(iter(traces.values()))
    actions = [f"|a arm{arm}" for arm in range(len(first.arms))]
    for step in range(len(first)):
        while pending and pending[0][0] < step:
            workspace.learn(pending.popleft()[1])
        for device, trace in enumerate(traces.values()):
            lines = [f"shared |s device{device} context{trace.contexts[step]}", *actions]
            probabilities = np.array(workspace.predict(lines))
            cumulative = probabilities.cumsum()
            arm = int(cumulative.searchsorted(rng.random() * cumulative[-1]))
            cost += trace.losses[step, arm]
            loaded.add((device, arm))
            if rng.random() < setting.label_rate:
                lines[1 + arm] = f"0:{trace.losses[step, arm]}:{probabilities[arm]} {actions[arm]}"
                pending.append((step + setting.label_delay, lines))
    workspace.finish()
    return cost + setting.switch_cost * len(loaded)


class GreedyPacking(Policy):
    """Packs arms in the order of the fleet's mean loss, unscored arms first."""

    def start(self):
        self.totals = np.zeros((len(self.problem.arms), 2))
        self.tie_breakers = 1e-9 * self.rng.random(len(self.totals))

    def decide(self, now):
        sums, counts = (self.totals + (now.fleet.totals["losses"] if now.fleet else 0)).T
        means = sums / np.maximum(counts, 1) + self.tie_breakers
        arms = self.problem.select_feasible_arms(means.argsort().tolist())
        scores = 100 * np.where(counts > 0, means, 1)[list(arms)]
        return Decision(arms, 16 + int(now.step**0.5), ServeRule(decay=0.99, scores=scores))

    def observe(self, observation):
        arms = list(observation.decision.arms)
        self.totals[arms, 0] += observation.losses.sum(axis=0)
        self.totals[arms, 1] += len(observation.losses)

    def get_fleet_statistics(self):
        return {"losses": self.totals}


def run_greedy_packing(traces, setting, seed, arms, memory_mb):
    app = HostingApp(
        arms=arms, capacity=setting.capacity, switch_cost=setting.switch_cost, seed=seed
    )
    simulation = SimulationSettings(
        label_delay=setting.label_delay, label_rate=setting.label_rate, memory_mb=memory_mb
    )
    return replay_fleet(traces, app, GreedyPacking, simulation).cost
