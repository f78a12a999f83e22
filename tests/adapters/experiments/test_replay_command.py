import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import armful
from armful.adapters.cli import replay_history
from armful.adapters.common import history
from armful.adapters.experiments import progress
from tests.harness import processes
from tests.harness.experiments import ARMS, UNSAFE_NAMES, generate_losses, run_command, write_table

LOSSES = generate_losses()
CONFIG = """
[apps.cams]
arms = ["d", { name = "b", switch_cost = 9 }, "a"]
policy = "rocf"
params = { eta = 0.1 }
capacity = 1
switch_cost = 2.5
feedback_cost = 0.5
seed = 4
horizon = 900
loss_range = [0, 2]
max_switches_per_day = 3
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "t.csv", ARMS, LOSSES)
    (tmp_path / "c.toml").write_text(CONFIG)
    return tmp_path


@pytest.fixture
def replay(capsys):
    def as_json(options, trace="t.csv"):
        code, out, _ = run_command(capsys, "replay", trace, *options.split(), "--json")
        assert code == 0
        return json.loads(out)

    return as_json


def test_a_fixed_arm_has_the_manually_computed_cost(replay, working_directory):
    write_table(working_directory / "s.csv", ["a", "b"], [[0.5, 0.25], [1, 0], [0.5, 0.25]])
    result = replay("--policy fixed --param arms=a --switch-cost 3", "s.csv")
    expected = {"steps": 3, "loss": 2, "switches": 1, "feedback_requests": 0, "cost": 5}
    assert result | expected | {"best_arm": "b", "best_cost": 3.5, "regret": 1.5} == result
    expensive = replay("--policy fixed --switch-cost 3 --arm-switch-cost b=10", "s.csv")
    assert (expensive["best_arm"], expensive["regret"]) == ("a", 0)


@pytest.mark.parametrize("policy", ["auto", "row", "rocf"])
def test_the_log_adds_up_to_the_summary(policy, replay, working_directory):
    result = replay(f"--policy {policy} --feedback-cost 0.5 --switch-cost 2 --log out.jsonl")
    lines = [
        json.loads(line) for line in (working_directory / "out.jsonl").read_text().splitlines()
    ]
    assert [line["step"] for line in lines] == list(range(len(LOSSES)))
    assert list(lines[0]) == ["step", "arms", "served", "full_feedback", "labelled"]
    assert all(line["served"] in line["arms"] for line in lines)
    loss = sum(LOSSES[line["step"], ARMS.index(line["served"])] for line in lines)
    hosted = [set(), *(set(line["arms"]) for line in lines)]
    switches = sum(len(now - before) for before, now in pairwise(hosted))
    requests = sum(line["full_feedback"] for line in lines)
    assert (result["switches"], result["feedback_requests"]) == (switches, requests)
    assert result["cost"] == pytest.approx(loss + 2 * switches + 0.5 * requests)


def test_seeds_count_up_from_the_first(replay):
    costs = [replay(f"--policy exp3 --seed {seed}")["cost"] for seed in (5, 6, 7)]
    assert len(set(costs)) == 3
    assert replay("--policy exp3 --seed 5 --seeds 3")["cost"] == pytest.approx(np.mean(costs))


@pytest.mark.parametrize("option", ["--device x", "--horizon doubling", "--label-delay 40"])
def test_an_option_reaches_the_learner(option, replay):
    assert replay(f"--policy exp3 {option}")["cost"] != replay("--policy exp3")["cost"]


def test_an_app_supplies_the_settings_and_options_override_them(replay, capsys):
    same = (
        "--arm d --arm b --arm a --arm-switch-cost b=9 --capacity 1 --switch-cost 2.5 "
        "--feedback-cost 0.5 --seed 4 --horizon 900 --loss-range 0 2"
    )
    assert replay("--config c.toml --app cams") == replay(f"{same} --policy rocf --param eta=0.1")
    other = "--policy fixed --switch-cost 7"  # it has no eta, so the app's must be dropped
    assert replay(f"--config c.toml {other}") == replay(f"{same} {other}")
    _, _, notes = run_command(capsys, "replay", "t.csv", "--config", "c.toml")
    assert "daily caps" in notes
    assert "Not taken as arms: 'c'" in notes


def test_rescaled_rewards_give_the_same_decisions(replay, working_directory):
    eighths = (LOSSES * 8).round() / 8
    write_table(working_directory / "l.csv", ARMS, eighths)
    write_table(working_directory / "r.csv", ARMS, 96 - 128 * eighths)
    assert replay("--rewards --loss-range -32 96", "r.csv") == replay("", "l.csv")


def test_a_fleet_that_learns_alone_is_the_sum_of_its_devices(replay, working_directory):
    rows = [["x" if step % 3 else "y", *row] for step, row in enumerate(LOSSES)]
    write_table(working_directory / "f.csv", ["device", *ARMS], rows)
    write_table(working_directory / "y.csv", ARMS, LOSSES[::3])
    fleet = replay("--log out.jsonl --no-fleet-learning", "f.csv")
    y, x = (replay(f"--device {name} --no-fleet-learning", "f.csv") for name in "yx")
    assert y == replay("--device y --no-fleet-learning", "y.csv")
    for figure in ("steps", "cost", "switches", "best_cost", "regret"):
        assert fleet[figure] == pytest.approx(x[figure] + y[figure])
        assert [device[figure] for device in fleet["devices"]] == [y[figure], x[figure]]
    log = pd.read_json(working_directory / "out.jsonl", lines=True)
    assert log.groupby("device").size().to_dict() == {"x": 400, "y": 200}


def test_the_summary_is_readable_and_the_warning_is_on_stderr(capsys, replay):
    _, out, err = run_command(capsys, "replay", "t.csv", "--policy", "row")
    assert "600 steps, 4 arms" in out
    assert f"{replay('--policy row')['regret']:,.1f}" in out.splitlines()[-1]
    assert "Theorem 4.1" in err


@pytest.mark.parametrize("name", [*UNSAFE_NAMES, "\x1b[2Jgone"])
def test_a_name_stays_text_in_the_terminal(name, capsys, working_directory):
    write_table(working_directory / "n.csv", ["a", name], LOSSES[:, [0, 3]])
    _, out, _ = run_command(capsys, "replay", "n.csv")
    assert name.replace("\x1b", r"\x1b") in out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--capacity 0", "--capacity: expected a whole number >= 1"),
        ("--switch-cost nan", "--switch-cost: "),
        ("--feedback-cost -1", "--feedback-cost: "),
        ("--label-delay -1", "--label-delay: "),
        ("--label-rate 1.5", "--label-rate: "),
        ("--observe all", "'hosted' or 'served'"),
        ("--default-arm e", "no arm 'e'"),
        ("--memory-mb 0", "--memory-mb: "),
        ("--memory-mb 4", "--arm-size-mb"),
        ("--memory-mb 4 --arm-size-mb *=5", "No arm fits"),
        ("--label-column a", "--loss zero_one"),
        ("--seeds 0", "--seeds: "),
        ("--seeds 1000000000", "--seeds: "),
        ("--horizon soon", "--horizon"),
        ("--loss-range 1 1", "--loss-range must be"),
        ("--policy rows", "Did you mean 'row'"),
        ("--policy row --capacity 1", "capacity of 2"),
        ("--policy rocf --param etta=1", "Did you mean 'eta'"),
        ("--param eta", "NAME=VALUE"),
        ("--arm-switch-cost e=1", "no arm 'e'"),
        ("--arm-switch-cost a=-1", "switch cost of 'a'"),
        ("--arm a --arm a", "twice"),
        ("--app cams", "--config"),
        ("--loss-range 0 0.5", "t.csv: row 2, column 'a'"),
        ("--report t.csv", "also an input"),
        ("--report old.txt", "also another output"),
        ("--config c.toml --report c.toml", "also an input"),
        ("--report missing/r.html", "directory that exists"),
    ],
)
def test_bad_input_is_reported_and_no_file_changes(options, cause, capsys, working_directory):
    (working_directory / "old.txt").write_text("previous contents")
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    message, out, _ = run_command(capsys, "replay", "t.csv", "--log", "old.txt", *options.split())
    assert cause in message
    assert not out
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before


def test_a_link_to_the_input_is_not_overwritten(capsys, working_directory):
    (working_directory / "link").symlink_to("t.csv")
    assert "also an input" in run_command(capsys, "replay", "t.csv", "--log", "link")[0]


def test_a_policy_that_fails_midway_leaves_the_old_log(working_directory):
    class FailsMidway(armful.Policy):
        def decide(self, now):
            return armful.Decision([0 if now.step < 100 else 99], 10)

    (working_directory / "old.txt").write_text("previous contents")
    with pytest.raises(armful.ArmfulError, match="arms must be"):
        armful.replay(LOSSES, FailsMidway, log="old.txt")
    assert (working_directory / "old.txt").read_text() == "previous contents"
    assert not list(working_directory.glob(".armful-*"))


def test_a_live_history_cannot_score_another_policy(capsys, working_directory, monkeypatch):
    (working_directory / "h.jsonl").write_bytes(history.build_history_header())
    assert "only the losses" in run_command(capsys, "compare", "h.jsonl")[0]
    received = {}
    monkeypatch.setattr(replay_history, "run", lambda path, **options: received.update(options))
    run_command(capsys, "replay", "h.jsonl", "--policy", "row", "--switch-cost", 0, "--device", "x")
    assert (received["overrides"], received["device"]) == (["--policy", "--switch-cost"], "x")
    with pytest.raises(armful.ArmfulError, match="only the losses"):
        armful.replay("h.jsonl")


def test_standard_input_and_no_unnecessary_imports(replay):
    parquet = pd.DataFrame(LOSSES, columns=ARMS).to_parquet()
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = processes.run_armful("replay", "-", "--json", input=parquet, text=False, env=env)
    assert json.loads(done.stdout) == replay("")
    imported = {line.split()[-1] for line in done.stderr.decode().splitlines()}
    assert "pyarrow" in imported
    assert not imported & {"pandas", "matplotlib", "joblib", "distributed"}


def test_no_text_format_loads_pandas(working_directory):
    (working_directory / "a").write_text(
        "Title\ndate;a;b\n2024-01-01;0,5;true\n;;\n2024-01-02;1;false\n"
    )
    (working_directory / "b").write_text(
        '{"device": "x", "date": "2024-01-01", "arm": "a", "loss": 0}\n'
    )
    script = (
        "import sys; from armful.adapters.traces.read import read_trace as read\n"
        "read('a', rewards=False), read('b', device='x'); sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_long_run_shows_progress_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    shown = []
    with progress.show_progress(200) as advance:
        advance(50)
        processes.wait_until(lambda: shown.append(capsys.readouterr()) or "25%" in shown[-1].err)
    assert not any(capture.out for capture in shown)


def test_the_api_agrees_with_the_command(replay):
    frame = pd.DataFrame(LOSSES, columns=ARMS)
    expected = replay("--policy exp3 --seeds 3 --switch-cost 2")
    settings = {"seeds": np.int64(3), "switch_cost": np.float32(2)}
    for result in (
        armful.replay(frame, "exp3", **settings),
        armful.replay(LOSSES, "exp3", arms=ARMS, **settings),
    ):
        assert result.to_dict() == expected
        assert result.to_frame().regret.mean() == pytest.approx(result.regret)
        assert list(result.to_frame().seed) == [0, 1, 2]


def test_a_staged_app_receives_its_options(replay, capsys):
    run_command(
        capsys, "generate", "staged", "--steps", 200, "--out", "s.csv", "--save-config", "s.toml"
    )
    result = replay("--config s.toml --policy fal --seeds 2", "s.csv")
    assert (result["policy"], result["rounds"], result["seeds"]) == ("fal", 200, 2)
    message, _, _ = run_command(capsys, "replay", "s.csv", "--config", "s.toml", "--capacity", 1)
    assert "takes no --capacity" in message


def test_the_manuals_examples_run(working_directory, capsys):
    docs = Path(__file__).parents[3] / "docs"
    exec(re.search("```python(.*?)```", (docs / "replay.md").read_text("utf-8"), re.DOTALL)[1], {})
    assert "second slot" in capsys.readouterr().out
    for table in re.findall("```csv\n(.*?)```", (docs / "traces.md").read_text("utf-8"), re.DOTALL):
        (working_directory / "shown.csv").write_text(table)
        loss = "zero_one" if "label" in table else None
        assert armful.replay("shown.csv", loss=loss).best_arm == "day"
