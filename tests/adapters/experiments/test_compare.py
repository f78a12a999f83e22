import csv
import io
import json
import os
import sys

import numpy as np
import pytest
from scipy import stats

import armful
from armful.adapters.common.spreadsheet import write_csv
from armful.adapters.experiments import workers
from armful.adapters.experiments.intervals import compute_margin
from armful.adapters.traces import spill
from tests.harness import processes
from tests.harness.experiments import (
    ARMS,
    CUSTOM_POLICY_SOURCE,
    generate_losses,
    run_command,
    write_table,
)

LOSSES = generate_losses()
SWEEP = {"policies": ["exp3", "row", "./mine.py:Mine"], "switch_cost": [1, 4], "seeds": 3}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "t.csv", ARMS, LOSSES)
    (tmp_path / "mine.py").write_text(CUSTOM_POLICY_SOURCE)
    return tmp_path


class HostsFirstArms(armful.Policy):
    """Hosts the first arms, and serves the one with the lowest latest loss."""

    def decide(self, now):
        return armful.Decision(range(self.problem.capacity), 1000, armful.ServeRule(decay=0))


def test_each_row_is_the_replay_of_its_setting(capsys):
    options = "--policy exp3,rocf --capacity 1 --switch-cost 1,3 --feedback-cost 0.5 "
    options += "--param rocf.eta=0.1 --param rocf.eta=0.2 --seeds 3 --seed 2 --json"
    rows = json.loads(run_command(capsys, "compare", "t.csv", *options.split())[1])["results"]
    assert [row["policy"] for row in rows] == ["exp3", "rocf eta=0.1", "rocf eta=0.2"] * 2
    setting = {"capacity": 1, "switch_cost": 3, "feedback_cost": 0.5, "seeds": 3, "seed": 2}
    expected = armful.replay("t.csv", "rocf", params={"eta": 0.2}, **setting).to_dict()
    assert rows[-1] | expected | {"policy": "rocf eta=0.2", "switch_cost": 3} == rows[-1]
    for row in rows:
        assert row["cost"] == pytest.approx(
            row["loss"] + row["switching_cost"] + row["requesting_cost"]
        )


def test_what_cannot_run_is_noted_and_the_rest_runs(capsys):
    code, out, err = run_command(capsys, "compare", "t.csv", "--policy", "row,exp3", "--seeds", "2")
    assert code == 0
    assert "Skipped row at capacity 1" in err
    assert "Is a second slot worth it?" in out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--policy row --capacity 1", "Nothing can run"),
        ("--policy exp3,rows", "Did you mean 'row'"),
        ("--param rocf.etta=1", "Did you mean 'eta'"),
        ("--policy exp3 --param rocf.eta=1", "not among the policies"),
        ("--param eta=1", "POLICY.eta"),
        ("--capacity 1,two", "--capacity: "),
        ("--workers 0", "--workers: "),
        ("--seeds 100000", "800,000 runs"),
        ("--csv t.csv", "also an input"),
    ],
)
def test_a_bad_sweep_is_rejected(options, cause, capsys):
    assert cause in run_command(capsys, "compare", "t.csv", *options.split())[0]


def test_feedback_can_be_swept_on_and_off():
    frame = armful.compare(LOSSES, "rocf", capacity=1, feedback_cost=[None, 1], seeds=2).to_frame()
    assert list(frame.feedback_requests > 0) == [False, True]


def test_a_second_slot_is_worth_it_only_where_it_helps():
    day = np.arange(1000) // 100 % 2
    (yes,) = armful.compare(np.c_[day, 1 - day], [HostsFirstArms], seeds=2).advice
    # One slot loses 500 and loads once. Two lose a step at each of 9 changes, and load twice.
    assert "worth it? Yes, if it costs you less than 0.49 of loss a step" in yes
    assert "490.0 ± 0.0" in yes
    (no,) = armful.compare(np.c_[day * 0, day], [HostsFirstArms], seeds=2).advice
    assert "worth it? No." in no
    (one,) = armful.compare(np.c_[day, 1 - day], [HostsFirstArms], seeds=1).advice
    assert "Run more seeds" in one


@pytest.mark.parametrize("seeds", [2, 3, 5, 6, 10, 200])
def test_the_interval_is_students(seeds):
    samples = np.random.default_rng(seeds).normal(size=seeds)
    expected = stats.t.ppf(0.975, seeds - 1) * stats.sem(samples)
    assert compute_margin(samples) == pytest.approx(expected, rel=3e-4)


def test_a_formula_stays_text_in_the_csv(capsys, working_directory):
    write_table(working_directory / "n.csv", ["a", "=1+1"], LOSSES[:, [0, 3]])
    run_command(capsys, "compare", "n.csv", "--policy", "exp3", "--seeds", "2", "--csv", "out.csv")
    rows = list(csv.DictReader((working_directory / "out.csv").read_text().splitlines()))
    assert [(row["capacity"], row["best_arm"]) for row in rows] == [("1", "'=1+1"), ("2", "'=1+1")]
    file = io.StringIO()
    write_csv(file, ["@h"], [["+1", "-x", " =y", "\tz", -1.5, None, "a-b"]])
    assert file.getvalue() == "'@h\r\n'+1,'-x,' =y,'\tz,-1.5,,a-b\r\n"


def test_results_do_not_depend_on_the_workers(monkeypatch):
    expected = armful.compare("t.csv", workers=1, **SWEEP).rows()
    assert armful.compare("t.csv", workers=2, **SWEEP).rows() == expected
    # Workers also read a spilled trace, and take over a sweep that was begun here.
    monkeypatch.setattr(spill, "MEMORY_BYTES", 64)
    monkeypatch.setattr(workers, "_MIN_PARALLEL_SECONDS", 0)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    assert armful.compare("t.csv", **SWEEP).rows() == expected


@pytest.mark.cluster
def test_dask_gives_the_same_results_without_the_callers_files(monkeypatch, capsys):
    distributed = pytest.importorskip("distributed")

    def remove_file_access():
        from armful.adapters.traces.spill import Spill

        os.chdir(os.sep)
        del Spill.__getitem__

    monkeypatch.setattr(spill, "MEMORY_BYTES", 64)
    options = ["compare", "t.csv", "--policy", ",".join(SWEEP["policies"]), "--seeds", 3, "--json"]
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        with distributed.Client(cluster) as client:
            client.run(remove_file_access)
        code, remote, _ = run_command(capsys, *options, "--scheduler", cluster.scheduler_address)
        assert code == 0
        assert cluster.scheduler.n_tasks > 1
        with distributed.Client(cluster) as client:
            client.run(lambda: sys.modules.update(armful=None))
        message, _, _ = run_command(capsys, *options, "--scheduler", cluster.scheduler_address)
        assert "lacks Armful" in message
    assert remote == run_command(capsys, *options, "--workers", 1)[1]


@pytest.mark.cluster
def test_an_absent_scheduler_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(armful.ArmfulError, match="No Dask scheduler"):
        armful.compare(LOSSES, scheduler=f"tcp://127.0.0.1:{processes.find_free_port()}")
