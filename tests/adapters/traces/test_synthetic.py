"""The synthetic traces, and `armful generate`."""

import tomllib
import tracemalloc
from math import log, log2

import numpy as np
import pytest
from pytest import approx

from armful.adapters.cli.main import main
from armful.adapters.traces import synthetic
from armful.adapters.traces.read import read_trace
from armful.adapters.traces.synthetic import GENERATORS, generate_trace
from tests.harness.policies import Device
from tests.harness.processes import run_armful


@pytest.mark.parametrize("kind", GENERATORS)
def test_rows_are_in_range_and_do_not_depend_on_how_they_are_sliced(kind):
    trace = generate_trace(kind, 5000, 64, seed=3)
    whole = trace.losses[:]
    assert whole.shape == (5000, 64) == (len(trace), len(trace.arms))
    assert 0 <= whole.min() < whole.max() <= 1
    again = generate_trace(kind, 5000, 64, seed=3).losses
    for start, stop in [(4999, 9000), (1000, 1030), (0, 1), (17, 3333), (20, 20)]:
        assert np.array_equal(again[start:stop], whole[start:stop])
    is_random = kind not in ("counter-2", "counter-3")
    assert np.array_equal(generate_trace(kind, 5000, 64, seed=4).losses[:], whole) != is_random


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_trace_can_be_tiny(kind):
    arms = 2 if kind == "ds" else 1
    assert generate_trace(kind, 1, arms, switch_cost=0).losses[:].shape == (1, arms)


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_million_steps_of_512_arms_take_little_memory(kind):
    tracemalloc.start()
    try:
        assert len(generate_trace(kind, 10**6, 512).losses[999_000:]) == 1000
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_each_step_of_the_walk_is_its_parent_plus_its_own_noise():
    walk = np.r_[0, synthetic._draw_multiscale_walk(100, 0.1, np.random.default_rng(0))]
    noise = np.random.default_rng(0).normal(0, 0.1, 101)
    assert [walk[t] - walk[t & (t - 1)] for t in range(1, 101)] == approx(noise[1:])


def test_mhm_has_one_arm_better_by_epsilon_under_shared_noise():
    steps = 200_000
    losses = generate_trace("mhm", steps, switch_cost=1e4, feedback_cost=1000).losses[:]
    sigma = 1 / (9 * log2(steps))
    epsilon = (4 / (9 * log(2))) ** (1 / 3) * sigma * 10 / steps ** (1 / 3)
    means = np.sort(losses.mean(axis=0))
    assert means[1:] - means[0] == approx([epsilon] * 3, rel=0.08)
    assert np.std(losses[:, 0] - losses[:, 1]) == approx(sigma * 2**0.5, rel=0.02)
    assert np.std(losses[:, 0]) > 2 * sigma


def test_ds_halves_the_best_arms_in_each_episode():
    losses = generate_trace("ds", 30_000, 8, switch_cost=1e4, feedback_cost=1e4).losses[:]
    best = []
    for episode in np.split(losses, 3):
        means = episode.mean(axis=0)
        assert len(set(means)) == 2
        best.append(set(np.flatnonzero(means == means.min())))
    assert [len(arms) for arms in best] == [4, 2, 1]
    assert best[0] > best[1] > best[2]


@pytest.mark.parametrize(("steps", "arms", "cost"), [(10**6, 4, 1), (10**5, 3, 0.1), (900, 9, 10)])
def test_the_counter_examples_use_rows_own_sub_episodes(steps, arms, cost):
    row = Device("row", arms, horizon=steps, switch_cost=cost)
    assert synthetic.compute_sub_episode_steps(steps, arms, cost) == row.decide().steps


def test_the_counter_examples_are_as_the_paper_describes_them():
    first = generate_trace("counter-1", 10**6).losses[:125_000].reshape(1000, 125, 4)
    assert (first == first[:, :1]).all()
    tosses = first[:, 0]
    assert tosses.mean(axis=0) == approx([0.5] * 4, abs=0.06)
    assert np.corrcoef(np.hstack([tosses[1:], tosses[:-1]]).T) == approx(np.eye(8), abs=0.12)

    assert generate_trace("counter-2", 3).losses[:].tolist() == [
        [0, 0, 1, 1],
        [1, 1, 0, 0],
        [0, 0, 1, 1],
    ]

    third = generate_trace("counter-3", 10**6).losses[:750]
    assert third.T.tolist() == [([0] * 125 + [1] * 250) * 2] * 4


def test_the_means_of_the_random_traces():
    assert generate_trace("gap", 50_000).totals / 50_000 == approx([0.5, 0.3, 0.5, 0.5], abs=0.01)
    spread = np.sort(generate_trace("stochastic", 50_000, 5).totals) / 50_000
    assert spread == approx([0.2, 0.3, 0.4, 0.5, 0.6], abs=0.01)
    cycles = generate_trace("drifting", 80_000, period=40_000).losses[:].reshape(2, 4, 10_000, 4)
    leaders = cycles[:, :, :2000].mean(axis=2).argmin(axis=2)
    assert sorted(leaders[0]) == [0, 1, 2, 3]
    assert np.array_equal(leaders[0], leaders[1])


def run_generate(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["generate", *map(str, arguments)])
    return stopped.value.code


@pytest.mark.parametrize("kind", ["mhm", "gap"])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.npy"])
def test_a_written_trace_reads_back_exactly(kind, name, tmp_path):
    assert (
        run_generate(kind, "--steps", 500, "--arms", 3, "--seed", 9, "--out", tmp_path / name) == 0
    )
    expected = generate_trace(kind, 500, 3, seed=9).losses[:]
    assert np.array_equal(read_trace(tmp_path / name).losses[0:500], expected)


def test_without_a_file_the_trace_goes_to_standard_output():
    done = run_armful("generate", "counter-2", "--steps", 2)
    assert (done.stdout, done.stderr) == ("arm0,arm1,arm2,arm3\n0,0,1,1\n1,1,0,0\n", "")


def test_a_staged_trace_comes_with_its_config(tmp_path, capsys):
    trace, config = tmp_path / "cascade.csv", tmp_path / "cascade.toml"
    assert run_generate("staged", "--steps", 50, "--out", trace, "--save-config", config) == 0
    (app,) = tomllib.loads(config.read_text())["apps"].values()
    header, *rounds = trace.read_text().splitlines()
    assert len(rounds) == 50
    assert all(f"{action}.loss" in header for action in app["actions"])
    assert run_generate("staged", "--steps", 50, "--out", trace) == 0
    assert capsys.readouterr().out == config.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["driftin"], "Did you mean 'drifting'"),
        (["ds", "--arms", 6], "power of two"),
        (["gap", "--out", "t.xlsx"], ".csv, .csv.gz or .npy"),
        (["mhm", "--switch-cost", "inf"], "finite"),
        (["gap", "--save-config", "t.toml"], "staged"),
        (["staged"], "--out"),
    ],
)
def test_bad_options_get_the_cause_and_the_fix(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in run_generate(*arguments)
    assert not list(tmp_path.iterdir())
