"""The options for fleets, sparse labels, a default arm, memory and prediction tables."""

import json

import numpy as np
import pandas as pd
import pytest

import armful
from tests.harness.experiments import ARMS, generate_losses, run_command

LOSSES = generate_losses(2400)
FLEET = pd.DataFrame(LOSSES, columns=ARMS).assign(device=["x", "y", "z"] * 800)
SIZES_MB = {"a": 1, "b": 1, "c": 2, "d": 6}


def test_sparse_labels_depend_only_on_the_seed_and_every_step_is_charged(tmp_path):
    masks = []
    for policy in ("auto", "exp3"):
        result = armful.replay(FLEET, policy, label_rate=0.25, log=tmp_path / "log")
        log = pd.read_json(tmp_path / "log", lines=True).sort_values(["step", "device"])
        served = [ARMS.index(arm) for arm in log.served]
        assert result.loss == pytest.approx(LOSSES[np.arange(2400), served].sum())
        masks.append(log.labelled.tolist())
    assert masks[0] == masks[1]
    assert np.mean(masks[0]) == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize(("observe", "expected"), [("hosted", {2}), ("served", {1})])
def test_observe_decides_whose_losses_a_policy_receives(observe, expected):
    counts = set()

    class CountsLosses(armful.Policy):
        def decide(self, now):
            return armful.Decision([0, 1], 100)

        def observe(self, observation):
            counts.update(np.isfinite(observation.losses).sum(axis=1).tolist())

    armful.replay(LOSSES, CountsLosses, observe=observe)
    assert counts == expected


def test_savings_and_the_best_single_model(tmp_path, capsys):
    FLEET.to_csv(tmp_path / "f.csv", index=False)
    options = [tmp_path / "f.csv", "--default-arm", "b", "--policy", "auto", "--seeds", 2]
    _, out, err = run_command(capsys, "replay", *options, "--json")
    result, totals = json.loads(out), LOSSES.sum(axis=0) + 3
    assert "Read 4 arms" in err
    assert result["savings"] == pytest.approx(totals[1] - result["cost"])
    assert result["best_single_arm"] == "d"
    assert result["excess_cost"] == pytest.approx(result["cost"] - totals[3])
    assert {"estimated_savings", "estimated_savings_ci95"} <= set(result)
    for command in ("replay", "compare"):
        lines = run_command(capsys, command, *options)[1].splitlines()
        for name, total in (("best single model (d)", totals[3]), ("default arm (b)", totals[1])):
            assert any(line.startswith(name) and f"{total:,.1f}" in line for line in lines)
    assert "savings" not in armful.replay(FLEET).to_dict()


def test_replay_keeps_to_the_budget_and_reports_what_more_memory_saves(tmp_path):
    result = armful.replay(FLEET, memory_mb=3, arm_sizes_mb=SIZES_MB, log=tmp_path / "log")
    hosted = pd.read_json(tmp_path / "log", lines=True).arms
    assert len(hosted) == 2400
    assert max(sum(map(SIZES_MB.get, arms)) for arms in hosted) <= 3
    assert result.best_single_arm == "c"
    double, full = result.more_memory
    assert (double["memory_mb"], full["memory_mb"]) == (6, 8)
    assert full["saving"] == pytest.approx(result.cost - armful.replay(FLEET).cost)
    assert "Is more memory (3 MB to 6 MB) worth it?" in str(result)
    assert "would save nothing" in str(armful.replay(FLEET, memory_mb=8, arm_sizes_mb=SIZES_MB))


def test_compare_sweeps_memory_with_sizes_from_a_config(tmp_path, capsys):
    FLEET.to_csv(tmp_path / "f.csv", index=False)
    arms = ", ".join(f'{{ name = "{arm}", size_mb = {mb} }}' for arm, mb in SIZES_MB.items())
    (tmp_path / "c.toml").write_text(f'[apps.cams]\narms = [{arms}]\ndefault_arm = "a"\n')
    options = ["--memory-mb", "0.5,2,8", "--policy", "auto", "--seeds", 2, "--json"]
    options += ["--config", tmp_path / "c.toml", "--report", tmp_path / "r.html"]
    result = json.loads(run_command(capsys, "compare", tmp_path / "f.csv", *options)[1])
    assert [(row["memory_mb"], row["default_arm"]) for row in result["results"]] == [
        (2, "a"),
        (8, "a"),
    ]
    assert "Is more memory (2 MB to 8 MB) worth it?" in result["advice"][0]
    assert any("Skipped auto in 0.5 MB" in note for note in result["notes"])
    assert "memory (MB)" in (tmp_path / "r.html").read_text()


def test_prediction_table_costs_the_same_as_its_losses(tmp_path, capsys):
    errors = pd.DataFrame(LOSSES > 0.3, columns=ARMS)
    errors.replace({True: "dog", False: "cat"}).assign(answer="cat").to_csv(tmp_path / "p.csv")
    options = ["--label-column", "answer", "--loss", "zero_one", "--policy", "exp3", "--json"]
    out = run_command(capsys, "compare", tmp_path / "p.csv", *options, "--seeds", 2)[1]
    expected = armful.compare(errors, "exp3", seeds=2, rewards=False).rows()
    assert json.loads(out)["results"] == expected


def test_app_with_a_loss_never_reads_predictions_as_losses(tmp_path):
    (tmp_path / "c.toml").write_text('[apps.cams]\narms = ["a", "b"]\nloss = "zero_one"\n')
    table = {"a": [0, 0, 0], "b": [1, 1, 0], "label": [1, 1, 0]}
    with pytest.raises(armful.ArmfulError, match="label_column='label'"):
        armful.replay(table, config=tmp_path / "c.toml")
    assert armful.replay(table, config=tmp_path / "c.toml", label_column="label").best_arm == "b"


def test_errors_name_the_callers_own_syntax(tmp_path, capsys):
    FLEET.add_suffix("_f1").to_csv(tmp_path / "f.csv")
    assert "Add --rewards, or --no-rewards" in run_command(capsys, "replay", tmp_path / "f.csv")[0]
    with pytest.raises(armful.ArmfulError, match="Add rewards=True, or rewards=False"):
        armful.replay(tmp_path / "f.csv")
    with pytest.raises(TypeError, match="label_colum"):
        armful.replay(FLEET, label_colum="a")
