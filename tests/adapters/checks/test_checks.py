"""Every built-in policy passes the checks, and each check catches policies broken on purpose."""

import json
import os
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import numpy as np
import pytest

from armful import ArmfulError, Decision, Needs, Plan, Policy, Rule, ServeRule, StagedPolicy
from armful.adapters.checks import progress
from armful.plugins import armful_policies
from armful.testing import CHECKS, assert_passes, check
from tests.harness.plugin_site import ROOT
from tests.harness.processes import run_armful


class Correct(Policy):
    def start(self):
        self.totals = np.zeros(len(self.problem.arms))
        self.counts = np.zeros(len(self.problem.arms))

    def compute_scores(self):
        return self.totals / np.maximum(self.counts, 1) - 1 / np.sqrt(self.counts + 1)

    def decide(self, now):
        return Decision(self.compute_scores().argsort()[: self.problem.capacity], 200)

    def observe(self, observation):
        self.add_losses(list(observation.decision.arms), observation.losses)

    def add_losses(self, arms, losses):
        self.totals[arms] += np.nansum(losses, axis=0)
        self.counts[arms] += np.isfinite(losses).sum(axis=0)


class HostsTwo(Correct):
    def decide(self, now):
        return Decision(self.compute_scores().argsort()[:2], 200)


class DividesBySwitchCost(Correct):
    def decide(self, now):
        return Decision([0], 1 + int(1 / self.problem.switch_cost))


class FailsFromSixArms(Correct):
    def compute_scores(self):
        return np.arange(5.0)[np.arange(len(self.counts))]


class GlobalRandom(Correct):
    def compute_scores(self):
        return super().compute_scores() + [random.random() for _ in self.counts]


class SharesAClassList(Correct):
    calls: ClassVar[list] = []

    def decide(self, now):
        self.calls.append(now)
        return Decision([len(self.calls) % 2], 200)


class DependsOnSetOrder(Correct):
    def decide(self, now):
        # So many names that two processes cannot agree on them by chance.
        first = next(iter({f"{now.step}/{number}" for number in range(100)}))
        return Decision([0], 1 + int(first.partition("/")[2]))


class KeepsAGenerator(Correct):
    def start(self):
        super().start()
        self.generator = (turn for turn in range(10))


class DrawsInExplain(Correct):
    def compute_scores(self):
        return self.rng.random(len(self.counts))

    def explain(self):
        return str(self.rng.random())


class SharesStateWithANote(Correct):
    def decide(self, now):
        return Decision([0], 1 + int(self.counts[1]), note=self.counts)

    def observe(self, observation):
        if observation.decision.note is not None:
            observation.decision.note[1] += 1


class Overflows(Correct):
    """Exp3's weights, which stay finite for some 30,000 steps."""

    def start(self):
        super().start()
        self.weights = [1.0] * len(self.counts)

    def observe(self, observation):
        super().observe(observation)
        for arm, losses in zip(observation.decision.arms, observation.losses.T, strict=True):
            self.weights[arm] *= 1.022 ** float((1 - losses).sum())


class DividesByZeroVariance(Correct):
    def observe(self, observation):
        super().observe(observation)
        self.standardised = (
            observation.losses - observation.losses.mean()
        ) / observation.losses.std()


class KeepsEveryLease(Correct):
    def observe(self, observation):
        super().observe(observation)
        self.means = [*getattr(self, "means", []), float(observation.losses.sum())]


class AwaitsEveryLabel(Correct):
    def start(self):
        super().start()
        self.pending = {}

    def observe(self, observation):
        super().observe(observation)
        self.pending[observation.start] = self.pending.get(observation.start, 0) + len(
            observation.losses
        )
        if self.pending[observation.start] >= observation.decision.steps:
            del self.pending[observation.start]


class MaximizesLoss(Correct):
    def add_losses(self, arms, losses):
        super().add_losses(arms, 1 - losses)


class RoundsLosses(Correct):
    def add_losses(self, arms, losses):
        super().add_losses(arms, losses.round())


class ChoosesAtRandom(Correct):
    def compute_scores(self):
        return self.rng.random(len(self.counts))


class SumsNan(Correct):
    def add_losses(self, arms, losses):
        self.totals[arms] += losses.sum(axis=0)
        self.counts[arms] += len(losses)


class RequiresItsNote(Correct):
    def decide(self, now):
        return Decision(super().decide(now).arms, 200, note=0.5)

    def observe(self, observation):
        self.add_losses(
            list(observation.decision.arms), observation.losses * observation.decision.note
        )


class UsesTheLatestDecision(Correct):
    def decide(self, now):
        self.latest = super().decide(now)
        return self.latest

    def observe(self, observation):
        self.add_losses(list(self.latest.arms), observation.losses)


class KeepsOldIndices(Correct):
    def adapt(self, change):
        pass


class NeverExploresNewArms(Correct):
    def adapt(self, change):
        self.totals, self.counts = change.carry(self.totals, 1e6), change.carry(self.counts, 1e6)


class ForgetsFinalLeases(Correct):
    def start(self):
        super().start()
        self.final_starts = getattr(self, "final_starts", deque(maxlen=1000))

    def observe(self, observation):
        assert observation.start not in self.final_starts, "labels after the final observation"
        self.final_starts.extend([observation.start] * observation.final)
        super().observe(observation)


class AssumesTheCurrentCapacity(Correct):
    def observe(self, observation):
        np.zeros(self.problem.capacity)[: observation.losses.shape[1]] += observation.losses.sum(0)
        super().observe(observation)


class IgnoresSizes(Correct):
    def decide(self, now):
        return Decision(self.compute_scores().argsort()[: self.problem.max_capacity], 200)


class DividesByEachSwitchCost(Correct):
    def compute_scores(self):
        return super().compute_scores() + [0 / cost for cost in self.problem.switch_costs]


class Contextual(Correct):
    def start(self):
        super().start()
        self.by_context = {}

    def get_context_key(self, observation, index):
        return observation.context_names[index]

    def observe(self, observation):
        super().observe(observation)
        for index in np.unique(observation.contexts):
            key = self.get_context_key(observation, index)
            totals, counts = self.by_context.setdefault(key, np.ones((2, len(self.counts))))
            losses = observation.losses[observation.contexts == index]
            totals[list(observation.decision.arms)] += np.nansum(losses, axis=0)
            counts[list(observation.decision.arms)] += np.isfinite(losses).sum(axis=0)

    def decide(self, now):
        arms = super().decide(now).arms
        rules = {
            context: ServeRule(scores=1e6 * (totals / counts)[arms])
            for context, (totals, counts) in self.by_context.items()
        }
        return Decision(arms, 200, rules.pop("", ServeRule()), serve_by_context=rules)


class AssumesStableContextIndices(Contextual):
    def get_context_key(self, observation, index):
        return ["", "day", "night", "rain", *map(str, range(4, 100))][index]


class ReturnsARuleForNoContext(Contextual):
    def decide(self, now):
        return Decision([0], 200, serve_by_context=dict.fromkeys(self.by_context, ServeRule()))


class Pooling(Correct):
    fleet_weight = 20

    def get_fleet_statistics(self):
        scale = 100 / np.maximum(self.counts, 100)
        return {"losses": np.column_stack([self.totals, self.counts]) * scale[:, None]}

    def decide(self, now):
        sums = np.column_stack([self.totals, self.counts])
        if now.fleet:
            fleet_sums = now.fleet.totals["losses"]
            sums += fleet_sums / (1 + fleet_sums[:, 1:] / self.fleet_weight)
        scores = sums[:, 0] / np.maximum(sums[:, 1], 1) - 1 / np.sqrt(self.counts + 1)
        return Decision(scores.argsort()[: self.problem.capacity], 200)


class SharesAPrior(Pooling):
    def get_fleet_statistics(self):
        return {"losses": super().get_fleet_statistics()["losses"] + 1}


class SharesAnArmIndex(Pooling):
    def get_fleet_statistics(self):
        return super().get_fleet_statistics() | {"best": [self.counts.argmax()]}


class SharesItsPosterior(Pooling):
    def decide(self, now):
        if now.fleet and not self.counts.any():
            self.prior = now.fleet.totals["losses"] / 100
        return super().decide(now)

    def observe(self, observation):
        super().observe(observation)
        if (prior := vars(self).pop("prior", None)) is not None:
            self.totals, self.counts = self.totals + prior[:, 0], self.counts + prior[:, 1]


class SharesUnboundedSums(Pooling):
    def get_fleet_statistics(self):
        return {"losses": np.column_stack([self.totals, self.counts])}


class SharesTheWrongShape(Pooling):
    def get_fleet_statistics(self):
        return {"losses": np.array([self.totals, self.counts])}


class IgnoresItsOwnData(Pooling):
    def decide(self, now):
        if not now.fleet:
            return super().decide(now)
        totals, counts = now.fleet.totals["losses"].T
        return Decision([((totals + 1) / (counts + 1)).argmin()], 200)


class HasNoMigration(Correct):
    state_version = 2


class RunsTheCheapest(StagedPolicy):
    def decide(self, now):
        return Plan([Rule((), None, self.problem.actions[0])], 1000)


class IgnoresTheBudget(StagedPolicy):
    def decide(self, now):
        first, last = self.problem.actions[0], self.problem.actions[-1]
        return Plan([Rule((), None, first), Rule((first,), None, last)], 100)


BROKEN_POLICIES = [
    ("valid", HostsTwo, "1 to 1 different arms"),
    ("valid", DividesBySwitchCost, "ZeroDivisionError"),
    ("valid", IgnoresTheBudget, "cannot follow"),
    ("repeats", GlobalRandom, "another with the same seed"),
    ("repeats", SharesAClassList, "decision 1 differs"),
    ("repeats", DependsOnSetOrder, "in a new process"),
    ("restores", KeepsAGenerator, "generator cannot be saved"),
    ("restores", DrawsInExplain, "differs"),
    ("restores", SharesStateWithANote, "differs"),
    ("finite", Overflows, "self.weights holds infinity"),
    ("finite", DividesByZeroVariance, "self.standardised holds NaN"),
    ("bounded", KeepsEveryLease, "self.means grew"),
    ("bounded", AwaitsEveryLabel, "self.pending grew"),
    ("learns", MaximizesLoss, "arm0 served 0%"),
    ("learns", RoundsLosses, "arm3 served"),
    ("learns", ChoosesAtRandom, "must serve 60%"),
    ("learns", RunsTheCheapest, "action2 served 0%"),
    ("untidy", SumsNan, "self.totals holds NaN"),
    ("untidy", RequiresItsNote, "TypeError"),
    ("untidy", UsesTheLatestDecision, "latest"),
    ("adapts", KeepsOldIndices, "arms must be from 0 to 2"),
    ("adapts", NeverExploresNewArms, "arm6 served 0%"),
    ("late", ForgetsFinalLeases, "labels after the final observation"),
    ("late", AssumesTheCurrentCapacity, "broadcast"),
    ("memory", IgnoresSizes, "that fit in"),
    ("memory", DividesByEachSwitchCost, "ZeroDivisionError"),
    ("contexts", AssumesStableContextIndices, "each context's best arm served"),
    ("contexts", ReturnsARuleForNoContext, "Steps with no context use serve"),
    ("fleet", SharesAPrior, "'losses' is not zero before the first observation"),
    ("fleet", SharesAnArmIndex, "'best' changes when the device lists its arms in another order"),
    ("fleet", SharesItsPosterior, "'losses' depends on now.fleet"),
    ("fleet", SharesUnboundedSums, "the largest fleet statistic grew"),
    ("fleet", SharesTheWrongShape, "has shape (2, 6)"),
    ("fleet", IgnoresItsOwnData, "arm1 served 0%"),
    ("migrates", HasNoMigration, "migrate_state is not defined"),
]


@pytest.mark.parametrize("name", armful_policies())
def test_every_built_in_policy_passes(name):
    # With irregular labels these two need 400,000 steps. ROCF covers the code that they share.
    only = [each for each in CHECKS if each != "untidy"] if name in ("row", "exp3") else []
    report = check(name, *only)
    assert not report.failed, str(report)
    is_staged = armful_policies()[name].kind == "staged"
    skipped = {result.check for result in report.verdicts if result.outcome == "skip"}
    expected = {"migrates", "fleet", "memory", "contexts"} if is_staged else {"migrates", "fleet"}
    expected -= {"fleet"} if name in ("auto", "lookahead") else set()
    assert skipped == expected | ({"learns"} if name == "fixed" else set())
    assert only or report.speed.state_bytes > 0


def test_the_base_of_the_broken_policies_passes():
    assert_passes(Correct)
    assert_passes(Contextual, "contexts")
    assert_passes(Pooling, "fleet")


def test_the_river_example_passes():
    assert_passes(f"{ROOT}/examples/river_policy.py:RiverThompson")


def test_each_check_has_a_broken_policy():
    assert {name for name, *_ in BROKEN_POLICIES} == set(CHECKS)


@pytest.mark.parametrize(("name", "policy", "message"), BROKEN_POLICIES)
def test_a_broken_policy_fails_its_check(name, policy, message):
    (result,) = check(policy, name).verdicts
    assert result.outcome == "FAIL"
    assert message in result.failure.what
    assert result.failure.case
    assert result.failure.fix


def test_a_failure_is_shrunk_and_gives_the_line():
    first, *rest = check(FailsFromSixArms).verdicts
    assert first.failure.case == "6 arms (arm0 to arm5); capacity 1; switch cost 1"
    line = FailsFromSixArms.compute_scores.__code__.co_firstlineno + 1
    assert f"{__file__}, line {line}, in compute_scores" in first.failure.what
    assert {result.outcome for result in rest} == {"skip"}


class Hangs(Correct):
    def compute_scores(self):
        while True:
            pass


def test_a_call_that_never_returns_is_a_failure_with_its_location(monkeypatch):
    monkeypatch.setattr(progress, "CALL_TIMEOUT_SECONDS", 2)
    with ThreadPoolExecutor() as executor:  # a signal could not interrupt this thread
        first, second = executor.submit(check, Hangs, "valid", "learns").result().verdicts
    assert "at decision 1, step 0: the policy timed out after 2 s" in first.failure.what
    assert __file__ in first.failure.what and "in compute_scores" in first.failure.what
    assert first.failure.case.startswith("1 arm")
    assert second.outcome == "skip"


class ExitsInAdapt(Correct):
    def adapt(self, change):
        os._exit(3)


def test_the_checks_continue_after_a_policy_ends_its_process():
    first, second = check(ExitsInAdapt, "adapts", "bounded").verdicts
    assert "exit status 3" in first.failure.what
    assert second.outcome == "pass"


def test_an_annotation_cannot_turn_a_declaration_into_a_parameter():
    with pytest.raises(TypeError, match=r"Typed\.learns is annotated"):

        class Typed(Policy):
            learns: bool = False


class UsesSentinelsAndWindows(Correct):
    def start(self):
        super().start()
        self.last_loss = np.full(len(self.counts), np.nan)
        self.recent, self.sliced = deque(maxlen=10**6), []

    def observe(self, observation):
        super().observe(observation)
        self.ruled_out = np.where((self.compute_scores() > 0.8) & (self.counts > 500), np.inf, 0)
        self.recent.append(observation.start)
        self.sliced = [*self.sliced, observation.start][-60:]


def test_sentinels_and_sliding_windows_pass():
    assert_passes(UsesSentinelsAndWindows, "finite", "bounded")


class HasRequirements(Correct):
    needs = Needs(capacity=3, full_feedback=True)

    def decide(self, now):
        assert self.problem.capacity >= 3
        return Decision(super().decide(now).arms, 200, full_feedback_at=[0])


def test_a_policy_runs_only_where_its_needs_are_met():
    report = check(HasRequirements, "valid", "learns", "untidy", "adapts")
    assert {result.outcome for result in report.verdicts} == {"pass"}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["fixed", "valid"], {"params": {"arms": "day"}}, "Nothing was checked.*no arm 'day'"),
        (["ucb"], {"params": {"bach": 1}}, "Did you mean 'batch'"),
        (["ucb", "finit"], {}, "Did you mean 'finite'"),
        (["ucb"], {"effort": 0}, "from 1 to"),
        ([Correct()], {}, "subclass of Policy, not a Correct"),
    ],
)
def test_bad_input_raises(arguments, options, message):
    with pytest.raises(ArmfulError, match=message):
        check(*arguments, **options)


def test_assert_passes_raises_the_case_and_the_fix():
    with pytest.raises(AssertionError, match=r"(?s)HostsTwo fails: valid.*case  2 arms.*Needs"):
        assert_passes(HostsTwo)


def test_the_command_prints_json_and_exits_non_zero_whatever_the_policy_prints(tmp_path):
    (tmp_path / "printing.py").write_text(
        "from armful import Policy\nprint('hello')\n"
        "class Printing(Policy):\n  def decide(self, now): print('hello')"
    )
    done = run_armful("check", "printing.py:Printing", "--json", cwd=tmp_path)
    assert done.returncode == 1
    assert "must return a Decision" in json.loads(done.stdout)["verdicts"][0]["failure"]["what"]
