"""`armful paper`, on shortened runs."""

import csv

import numpy as np
import pytest
from matplotlib.image import imread

from armful.adapters.cli import paper as paper_command
from armful.adapters.cli.main import main
from armful.adapters.experiments.paper import (
    AUTO_2,
    EXP3,
    ROW_2,
    Point,
    build_experiments,
    measure_regrets,
)
from armful.adapters.experiments.paper_figures import draw_experiment
from armful.adapters.traces.synthetic import generate_trace
from tests.harness.policies import Replay


def build_short_experiments(quick):
    return [
        type(each)(each.figure, each.axis, [p for p in each.points if p.steps * p.arms <= 200_000])
        for each in build_experiments(quick=True)
    ]


def test_the_full_experiments_have_the_papers_settings():
    two, three, four = build_experiments()
    assert {(point.trace, point.steps, point.switch_cost) for point in two.points} == {
        ("ds", 10**6, 10)
    }
    assert two.points[-1].arms == 512
    for experiment, switch_cost in ((three, 1), (four, 0.1)):
        assert {(point.arms, point.switch_cost) for point in experiment.points} == {
            (4, switch_cost)
        }
        assert len({point.trace for point in experiment.points if point.steps == 3_162_278}) == 4


def test_a_point_is_a_replay_whatever_the_number_of_workers():
    points = [Point("ds", steps, 4, 2.0, (EXP3, ROW_2)) for steps in (500, 2000)]
    serial, parallel = measure_regrets(points, 2, workers=1), measure_regrets(points, 2, workers=2)
    assert all(np.array_equal(serial[point], parallel[point]) for point in points)
    trace = generate_trace("ds", 500, seed=1, switch_cost=2)
    assert serial[points[0]][1, 1] == Replay(trace, "row", switch_cost=2, seed=1).regret


def test_each_line_is_the_mean_over_the_seeds():
    experiment = build_short_experiments(True)[1]
    runs = np.array([[1, 2, 3, 4, 5, -100], [3, 4, 5, 6, 7, -300]])
    figure = draw_experiment(experiment, {point: runs * point.steps for point in experiment.points})
    assert len(figure.axes) == 4
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    assert lines[str(ROW_2)].get_xydata().tolist() == [[10_000, 40_000], [31_623, 126_492]]
    assert lines[str(AUTO_2)].get_ydata()[0] == -2_000_000
    assert "log scale" in figure.axes[0].get_ylabel()


def test_the_command_writes_the_figures_and_every_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(paper_command, "build_experiments", build_short_experiments)
    out = tmp_path / "new" / "figures"
    arguments = ["--quick", "--figure", "2", "--figure", "3", "--seeds", "1", "--workers", "1"]
    with pytest.raises(SystemExit, match="0"):
        main(["paper", "--out", str(out), *arguments])
    assert {file.name for file in out.iterdir()} == {"figure-2.png", "figure-3.png", "regret.csv"}
    assert imread(out / "figure-3.png").std() > 0.05
    runs = list(csv.DictReader((out / "regret.csv").read_text().splitlines()))
    assert len(runs) == 3 + 4 * 2 * 6
    assert (runs[0]["figure"], runs[0]["policy"]) == ("2", "exp3")
    assert f"{float(runs[0]['regret']):,.0f}" in capsys.readouterr().out
