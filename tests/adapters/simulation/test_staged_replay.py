import json
import tomllib
from itertools import product

import numpy as np
import pytest

from armful import ArmfulError, Plan, Rule, StagedApp, StagedPolicy, replay_staged
from armful.adapters.config.file import read_config
from armful.adapters.simulation import staged_hindsight
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.simulation.staged_hindsight import compute_hindsight_costs
from armful.adapters.traces.staged import read_staged_trace
from armful.adapters.traces.synthetic_staged import generate_staged_source, write_staged_problem
from armful.engine.protocol.feedback import normalize_feedback
from armful.engine.protocol.plan_executor import PlanExecutor
from tests.harness.processes import run_armful

APP = {"actions": {"tiny": 1, "cloud": 4}, "cost_weight": 0.1}
HEADER = "tiny.feedback,tiny.loss,cloud.feedback,cloud.loss\n"
TRACE = HEADER + "sure,0,,0\nunsure,1,,0\nsure,0,,1\nunsure,1,,0.25\n"


class Escalate(StagedPolicy):
    def decide(self, now):
        return Plan([Rule((), None, "tiny"), Rule(("tiny",), "unsure", "cloud")], steps=3)


def write_file(directory, text, name="trace.csv"):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def read_feedbacks(source, **settings):
    trace = read_staged_trace(source, StagedApp(**APP | settings))
    return [trace.names[1][code] for code in trace.feedbacks[:, 1]]


def test_replay_matches_a_manual_calculation(tmp_path):
    result = replay_staged(write_file(tmp_path, TRACE), APP, Escalate, log=tmp_path / "log")
    assert (result.rounds, result.loss, result.spent) == (4, 0.25, 12)
    assert result.cost == pytest.approx(1.45)
    assert result.best_first_cost == result.best_plan_cost == pytest.approx(1.45)
    assert result.runs == {"tiny": 4, "cloud": 2}
    assert json.loads((tmp_path / "log").read_text().splitlines()[3]) == {
        "round": 3,
        "start": "",
        "actions": ["tiny", "cloud"],
        "feedbacks": ["unsure", ""],
        "loss": 0.25,
        "labelled": True,
    }


def test_late_labels_reach_the_policy_once_and_no_sooner(tmp_path):
    labelled, finals = [], []

    class Counting(Escalate):
        def observe(self, observation):
            labelled.extend(observation.start + observation.offsets)
            finals.extend([observation.start] * observation.final)
            assert observation.losses.base is None

        def decide(self, now):
            assert labelled == list(range(max(0, now.step - 4)))
            return super().decide(now)

    replay_staged(write_file(tmp_path, HEADER + "sure,0,,0\n" * 14), APP, Counting, label_delay=4)
    assert finals == [0, 3, 6]


def test_late_rounds_are_reindexed_or_dropped_when_the_problem_changes(tmp_path):
    observations = []

    class Recording(Escalate):
        def observe(self, observation):
            observations.append(observation)

        def decide(self, now):
            return super().decide(now) if now.step < 3 else Plan([Rule((), None, "tiny")], 10)

    app = StagedApp(**APP)
    trace = read_staged_trace(write_file(tmp_path, TRACE + "sure,0,,0\n" * 6), app)
    settings = SimulationSettings(label_delay=7, config_changes=[(3, StagedApp(**APP, stages=1))])
    replay_fleet({"d1": trace}, app, Recording, settings)
    (late,) = [observation for observation in observations if len(observation.offsets)]
    assert (late.offsets.tolist(), late.actions.tolist()) == ([0, 2], [[0], [0]])
    assert [(count.action, count.gave, count.count) for count in late.tallies()] == [
        ("tiny", "sure", 2)
    ]


def test_the_commands_generate_and_replay(tmp_path):
    trace, config = tmp_path / "t.csv.gz", tmp_path / "t.toml"
    assert (
        run_armful(
            "generate", "staged", "-o", trace, "--save-config", config, "--steps", 3000
        ).stdout
        == ""
    )
    process = run_armful(
        "replay", trace, "--config", config, "--policy", "fal", "--seeds", 2, "--json"
    )
    figures = json.loads(process.stdout)
    assert figures == replay_staged(trace, read_config(config).app(None), "fal", seeds=2).to_dict()
    assert figures["rounds"] == 3000
    assert figures["regret"] == figures["cost"] - figures["best_first_cost"]
    assert figures["best_plan_cost"] <= figures["best_first_cost"]


def test_a_generated_trace_has_the_means_of_its_source(tmp_path):
    toml = write_staged_problem(tmp_path / "t.csv", rounds=70_000, seed=3)
    source = generate_staged_source(3)
    assert read_config(write_file(tmp_path, toml, "t.toml")).app(None) == source.app
    trace, (means, probabilities) = (
        read_staged_trace(tmp_path / "t.csv", source.app),
        source.compute_expectation(),
    )
    assert trace.losses.mean(axis=0) == pytest.approx(probabilities @ means.losses, abs=0.01)
    sampled, true = (
        compute_hindsight_costs(trace, source.app.build_problem()),
        compute_hindsight_costs(means, source.app.build_problem(), probabilities),
    )
    assert sampled.best_plan_cost / 70_000 == pytest.approx(true.best_plan_cost, abs=0.01)


def compute_cost_by_enumeration(trace, problem, ran=(), rows=None):
    rows = np.arange(len(trace)) if rows is None else rows
    column = problem.actions.index(ran[-1]) + 1 if ran else 0
    codes, costs = trace.feedbacks[rows, column], []
    options = [*problem.offers(ran), *[None] * bool(ran)]
    for plan in product(range(len(options)), repeat=len(trace.names[column])):
        costs.append(0.0)
        for choice, action in enumerate(options):
            routed_rows = rows[np.array(plan)[codes] == choice]
            if action is None:
                costs[-1] += trace.losses[routed_rows, column - 1].sum()
            elif len(routed_rows):
                costs[-1] += len(routed_rows) * problem.price(action)
                costs[-1] += compute_cost_by_enumeration(
                    trace, problem, (*ran, action), routed_rows
                )
    return min(costs)


@pytest.mark.parametrize("seed", range(8))
def test_the_best_plan_is_the_best_of_all_plans(seed, monkeypatch):
    source = generate_staged_source(seed, feedbacks=2)
    trace, problem = source.draw(60, seed), source.app.build_problem()
    best = compute_hindsight_costs(trace, problem)
    assert best.exact
    assert best.best_plan_cost == pytest.approx(compute_cost_by_enumeration(trace, problem))
    monkeypatch.setattr(staged_hindsight, "_MAX_EXACT_WORK", 0)
    found = compute_hindsight_costs(trace, problem)
    assert not found.exact
    assert best.best_plan_cost - 1e-9 <= found.best_plan_cost <= 1.05 * best.best_plan_cost


def test_best_first_is_greedy(tmp_path):
    rows = "x,1,,0,,1\n" * 3 + "y,1,,1,,0\n" * 2
    header = "probe.feedback,probe.loss,a.feedback,a.loss,b.feedback,b.loss\n"
    app = {"actions": {"probe": 1, "a": 1, "b": 1}, "stages": 2, "cost_weight": 0.1}
    result = replay_staged(write_file(tmp_path, header + rows), app)
    assert (result.best_first_cost, result.best_plan_cost) == pytest.approx((2.5, 1.0))


def test_a_trace_and_an_event_normalize_feedbacks_identically(tmp_path):
    cells = ["0.5", "0.49", " 1.0", "1", "TRUE", "timeout", "", "-0.0", "9e-1", "é"]
    trace = write_file(tmp_path, HEADER + "".join(f"{cell},0,,0\n" for cell in cells))
    values = [0.5, 0.49, 1, 1.0, True, " timeout", None, 0, "0.9", "e\u0301"]
    plain = ["0.5", "0.49", "1", "1", "1", "timeout", "", "0", "0.9", "é"]
    binned = ["bin1", "bin0", "bin2", "bin2", "bin2", "timeout", "", "bin0", "bin2", "é"]
    assert read_feedbacks(trace) == [normalize_feedback(value) for value in values] == plain
    assert read_feedbacks(trace, bins=(0.5, 0.9)) == binned
    assert [normalize_feedback(value, (0.5, 0.9)) for value in values] == binned


def test_text_among_binned_numbers_gets_a_note(tmp_path):
    trace = write_file(tmp_path, HEADER + "0.9,0,,0\n#DIV/0!,0,,0\n")
    _, note = replay_staged(trace, APP | {"bins": 2}).notes
    assert "#DIV/0!" in note


def test_other_forms_of_a_table_read_identically(tmp_path):
    import pandas

    frame = pandas.DataFrame(
        {"tiny.feedback": [0.25, None, 0.75], "tiny.loss": [0, 1, 0.5], "cloud.feedback": "x"}
    ).assign(**{"cloud.loss": False, "comment": "-"})
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",", header=list(map(str.title, frame)))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in (frame, *tmp_path.glob("a.*")):
        assert read_feedbacks(source, bins=2) == ["bin0", "", "bin1"]


def test_a_declared_range_and_a_device_column(tmp_path):
    rows = "d1,sure,10,,10\nd2,sure,30,,10\nd1,unsure,30,,15\n"
    trace = write_file(tmp_path, "device," + HEADER + rows)
    result = replay_staged(trace, APP, Escalate, loss_range=(10, 30), device="d1")
    assert (result.rounds, result.loss) == (2, 0.25)
    result = replay_staged(trace, APP, Escalate, loss_range=(10, 30))
    assert (result.rounds, result.loss) == (3, 1.25)
    assert result.notes == ["Read 2 actions, 2 devices, 3 rounds; lower is better."]


def test_a_staged_fleet_shares_what_its_sparse_labels_teach(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        f"d{device},{'unsure' if is_hard else 'sure'},{is_hard},,0\n"
        for device in range(20)
        for is_hard in rng.binomial(1, 0.3, 200)
    ]
    trace, log = write_file(tmp_path, "device," + HEADER + "".join(rows)), tmp_path / "log"
    shared = replay_staged(trace, APP, label_rate=0.3, log=log)
    assert shared.cost < replay_staged(trace, APP, label_rate=0.3, fleet_learning=False).cost
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert len({(line["device"], line["round"]) for line in lines}) == 4000
    assert np.mean([line["labelled"] for line in lines]) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (HEADER, "no rounds"),
        (
            TRACE.replace("tiny.loss", "tiny_loss"),
            "no column 'tiny.loss'.*Did you mean 'tiny_loss'",
        ),
        (TRACE + "sure,2,,0\n", r"row 6, column 'tiny.loss': 2.0 is outside"),
        (TRACE + "sure,0,,\n", r"row 6, column 'cloud.loss': the cell is empty"),
        (TRACE + "NaN,0,,0\n", r"row 6, column 'tiny.feedback'.*finite"),
        (TRACE + "x" * 200 + ",0,,0\n", "row 6.*at most 128 characters"),
        (HEADER + "".join(f"0.{n:03},0,,0\n" for n in range(300)), "row 258.*give the app bins"),
    ],
    ids=range(7),
)
def test_a_bad_trace_is_rejected_with_its_row_and_column(tmp_path, text, reason):
    with pytest.raises(ArmfulError, match=reason):
        replay_staged(write_file(tmp_path, text), APP)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("actions = {a = 3, b = 2}\nbudget = 1", "no action fits the budget of 1.*'b', spends 2"),
        ("actions = {}", "actions"),
        ("actions = {a = -1}", "actions"),
        ("actions = {a = nan}", "actions"),
        ("actions = {start = 1}", "rename"),
        ("actions = {a = 1}\nstages = 0", "stages"),
        ("actions = {a = 1}\ncost_weight = -1", "cost_weight"),
        ("actions = {a = 1}\nbins = [0.9, 0.5]", "bins must be ascending"),
        ("actions = {a = 1}\nbins = 1000", "bins"),
        ("actions = {tiny = 1}\nbins = {tini = 4}", "Did you mean 'tiny'"),
        ("actions = {a = 1}\ncapacity = 2", "unknown key 'capacity'"),
        ("[apps.x.actions]\n" + "".join(f"a{n} = 1\n" for n in range(64)), "Lower stages"),
    ],
    ids=range(12),
)
def test_an_impossible_config_is_rejected(tmp_path, keys, reason):
    with pytest.raises(ArmfulError, match=reason):
        read_config(write_file(tmp_path, f'[apps.x]\nkind = "staged"\n{keys}', "c.toml"))


def test_offers_follow_the_budget_and_the_stages():
    keys = tomllib.loads("actions = {c = 0.3, b = 0.2, a = 0.1, large = 9}\nbudget = 0.3")
    problem = StagedApp(**keys).build_problem()
    assert problem.paths == {(): ("a", "b", "c"), ("a",): ("b",), ("b",): ("a",)}
    assert problem.stages == 2


START_RULE = Rule((), None, "tiny")


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (None, "must return a Plan"),
        (Plan([START_RULE], 0), "steps must be from 1"),
        (Plan([START_RULE], 1.5), "whole number"),
        (Plan([], 1), "to begin any round"),
        (Plan([START_RULE, START_RULE], 1), "two rules"),
        (Plan([Rule((), None, None)], 1), "cannot stop before"),
        (Plan([START_RULE, Rule(("tiny",), None, "cloud")], 1), "within the budget"),
        (Plan([START_RULE, Rule(("tiny",), None, None, {"tiny": 1})], 1), "cannot follow"),
        (Plan([START_RULE, Rule("tiny", None, None)], 1), "tuple of names"),
        (Plan([START_RULE, Rule(("tiny",), 3, None)], 1), "must be text"),
        (Plan([START_RULE] * 20_001, 1), "at most 20000 rules"),
    ],
    ids=range(11),
)
def test_a_plan_that_no_device_could_follow_is_rejected(plan, reason):
    with pytest.raises(ArmfulError, match=reason):
        StagedApp(**APP, budget=4).build_problem().validate_decision(plan)


def test_a_policy_of_the_other_kind_is_rejected(tmp_path):
    with pytest.raises(ArmfulError, match="is for hosting apps"):
        replay_staged(write_file(tmp_path, TRACE), APP, "ucb")


def test_quotas_are_counted_for_each_feedback():
    executor = PlanExecutor([Rule((), None, "a", {"b": 2, "c": 1})], False, ("a", "b", "c"), 123)
    day = [executor.advance((), "day", offset)[0] for offset in range(5)]
    assert (sorted(day[:3]), day[3:]) == (["b", "b", "c"], ["a", "a"])
    assert executor.advance((), "night", 5)[0] != "a"
