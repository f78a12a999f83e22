"""Each operator command, on a state directory and through `--server`."""

import csv
import io
import json
import re
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet
import pytest

from armful.adapters.http import client
from tests.harness.operations import FLEET_CONFIG, run_command, serve_fleet
from tests.harness.processes import find_free_port


@pytest.fixture(params=["state", "server"])
def run(request, fleet, capsys, monkeypatch):
    if request.param == "state":
        yield lambda *arguments: run_command(capsys, *arguments, "--state", fleet.directory)
        return
    monkeypatch.setattr(client, "MAX_PAGE_SIZE", 2)
    with serve_fleet(fleet) as (url, token):
        monkeypatch.setenv("ARMFUL_API_TOKEN", token)
        capsys.readouterr()
        yield lambda *arguments: run_command(capsys, *arguments, "--server", url)


def test_status_shows_traffic_coverage_loaded_arms_and_faults(run):
    text = run("status").stdout
    assert "Engine: not running" in text and "load_failed on yard of cams: cannot load" in text
    assert re.search(r"cams +\.\. +general, day .* ok +100 +0% +- ", text)
    assert re.search(r"porch-2 +general .* ok +100 +10.0% +0.200", text)
    detail = run("status", "--device", "porch-2").stdout
    assert "assigned   general, day (shadow)\nloaded     general\n" in detail
    assert "100 with recorded predictions" in run("status", "--device", "..").stdout
    assert len(json.loads(run("status", "--json").stdout)["devices"]) == 6
    troubled = json.loads(run("status", "--json", "--trouble").stdout)["devices"]
    assert [each["device"] for each in troubled] == ["yard"]
    assert "Did you mean 'cams'?" in run("status", "--app", "cam").code


def test_savings_and_arms(run):
    [report] = json.loads(run("savings", "--json", "--since", "1h").stdout)["apps"]
    assert f"savings   {report['savings']['estimate']:,.1f} (95% interval" in run("savings").stdout
    assert "no estimate" in run("savings", "--until", "2020-01-01").stdout
    text = run("arms", "--app", "cams").stdout
    assert re.search(r"broken +rejected .* \+0\.\d+ ± 0\.\d+ +2,000 +yes", text)
    assert re.search(r"\nnight +night +-0\.\d+ ±", text)


def test_device_commands_report_each_device(run):
    result = run("pin", "cams", "porch-*", "night")
    assert result.code == 1 and "porch-1: stored" in result.stdout
    assert "porch-2: not pinned; 'night' requires ['gpu']" in result.stdout
    assert "learning of 3 devices" in run("reset", "cams", "*", "--group", "outdoor").code
    assert run("reset", "cams", "*", "--group", "outdoor", "--yes").code == 0
    assert run("retire", "cams", "..").code == run("release", "cams", "*").code == 0
    changes = json.loads(run("changes", "--json", "--limit", 4).stdout)["changes"]
    assert [each["action"] for each in changes] == ["release", "retire", "reset", "pin"]
    assert re.search(r"(initial|local:\S+) +pin +cams +1 matching porch", run("changes").stdout)


def test_apply_and_rollback(run, tmp_path):
    (path := tmp_path / "new.toml").write_text(FLEET_CONFIG.replace('"spare"', '"spare", "v2"'))
    assert run("apply", path, "--dry-run").stdout.startswith("+ cams arms.v2\nDry run")
    assert "Applied as version 2" in run("apply", path).stdout
    assert "No difference" in run("apply", path).stdout
    assert run("rollback").stdout.startswith("- cams arms.v2\nApplied as version 3")
    path.write_text("[apps.cams]")
    assert f"{path}: [apps.cams] missing key" in run("apply", path).code


def test_tokens(run):
    assert run("tokens", "create", "ci", "--role", "label").stdout.startswith("armful_")
    assert re.search(r"ci +label", run("tokens", "list").stdout)
    assert run("tokens", "revoke", "ci").code == 0
    assert "no token 'ci'" in run("tokens", "revoke", "ci").code
    assert "Did you mean 'read'?" in run("tokens", "create", "x", "--role", "reader").code


def test_label_files_of_each_format_agree(run, tmp_path):
    items = [{"prediction_id": "007", "label": 1}, {"prediction_id": "8", "label": 0}]
    (tmp_path / "l.csv").write_text("prediction_id,label\n007,1\n9,\n8,0\n")
    (tmp_path / "l.jsonl").write_text("\n".join(map(json.dumps, items)))
    pyarrow.parquet.write_table(pa.Table.from_pylist(items), tmp_path / "l.parquet")
    result = run("labels", "import", tmp_path / "l.csv")
    assert result.code == 1 and result.stderr.startswith("row 3: invalid")
    assert result.stdout == "3 labels: 2 stored until their predictions arrive, 1 invalid.\n"
    for name in ("l.jsonl", "l.parquet"):
        result = run("labels", "import", tmp_path / name, "--json")
        assert json.loads(result.stdout) == {"counts": {"duplicate": 2}, "rejected": []}


def test_export_and_backup(run, tmp_path, capsys):
    rows = list(csv.DictReader(io.StringIO(run("export", "--group", "outdoor").stdout)))
    assert [row["faults"] for row in rows] == ["", "", "load_failed"]
    assert run("export", "--history", "--device", "yard").stdout.count("\n") == 3
    assert "no device 'x'" in run("export", "--history", "--device", "x").code
    assert run("backup", tmp_path / "copy").code == 0
    assert "porch-1" in run_command(capsys, "status", "--state", tmp_path / "copy").stdout
    assert "already holds" in run("backup", tmp_path / "copy").code


def test_a_wrong_server_or_token_is_explained(fleet, capsys, monkeypatch):
    def get_error(url, *arguments):
        return run_command(capsys, "status", "--server", url, *arguments).code

    with serve_fleet(fleet) as (url, _):
        assert "needs a token in ARMFUL_API_TOKEN" in get_error(url)
        monkeypatch.setenv("ARMFUL_API_TOKEN", "wrong")
        assert "unknown or revoked" in get_error(url)
        assert "answered 404" in get_error(f"{url}/other")
        assert "only one of" in get_error(url, "--state", fleet.directory)
    assert "listens there" in get_error(f"http://127.0.0.1:{find_free_port()}")
    assert "must be http://" in get_error("localhost:8080")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "Upgrade Armful"),
        ("CREATE TABLE other (x)", "is not Armful's state"),
        (None, "holds no Armful state"),
    ],
)
def test_an_unreadable_state_is_named(tmp_path, capsys, statement, message):
    if statement:
        with closing(sqlite3.connect(tmp_path / "armful.db")) as database:
            database.execute(statement)
    assert message in run_command(capsys, "status", "--state", tmp_path).code
