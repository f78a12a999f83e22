"""Finding policies: in files, in installed plugins, and despite broken plugins."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import armful as api
from armful import ArmfulError, Now
from armful.adapters.experiments.job import Job
from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.settings import DEFAULT_SETTINGS
from armful.engine.hosting.app import HostingApp
from armful.engine.sessions.learner import Learner
from tests.harness.plugin_site import COUNTING_POLICY, Site, make_plugin_source
from tests.harness.processes import run_armful

APP = HostingApp(arms=("a", "b"))


def write_policy_file(directory, source=COUNTING_POLICY, name="mine.py"):
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(source)
    return f"{directory / name}:Mine"


def restore_and_decide(name, saved=None):
    learner = Learner(find_policy(name), APP, APP.build_problem(), "d", saved)
    return learner.decide(Now(0)).steps, learner.save()


def test_a_file_is_run_once_under_any_spelling_of_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        find_policy(write_policy_file(tmp_path))
        is find_policy("./mine.py:Mine")
        is find_policy("mine.py:Mine")
    )


def test_files_of_one_name_keep_their_own_classes_and_shadow_no_module(tmp_path):
    names = [write_policy_file(tmp_path / directory, name="json.py") for directory in "ab"]
    for name, saved in [(name, restore_and_decide(name)[1]) for name in names]:
        learner = Learner(find_policy(name), APP, APP.build_problem(), "d", saved)
        assert type(learner.policy.counts).__module__ == type(learner.policy).__module__
    assert sys.modules["json"] is json


def test_an_edited_file_is_run_again_and_takes_over_the_state(tmp_path):
    _, saved = restore_and_decide(write_policy_file(tmp_path))
    assert (
        restore_and_decide(
            write_policy_file(tmp_path, COUNTING_POLICY.replace("+= 1", "+= 10")), saved
        )[0]
        == 11
    )
    with pytest.raises(ArmfulError, match="Counts is not defined at the top of mine"):
        restore_and_decide(
            write_policy_file(tmp_path, COUNTING_POLICY.replace("Counts", "Other")), saved
        )


def test_state_is_restored_by_another_process_with_a_copy_of_the_file(tmp_path):
    _, saved = restore_and_decide(write_policy_file(tmp_path / "gateway"))
    code = (
        "import sys; from armful.adapters.policies.lookup import find_policy; "
        "from armful.engine.state import load; find_policy(sys.argv[1]); "
        "print(load(sys.stdin.buffer.read())['counts'])"
    )
    command = [sys.executable, "-c", code, write_policy_file(tmp_path / "laptop")]
    assert subprocess.check_output(command, input=saved).strip() == b"Counts(decisions=1)"


def test_a_file_may_import_a_sibling_module(tmp_path):
    (tmp_path / "sibling_module.py").write_text("class Counts:\n    decisions = 4")
    source = COUNTING_POLICY.replace("class Mine", "from sibling_module import Counts\nclass Mine")
    name = write_policy_file(tmp_path, source)
    assert restore_and_decide(name, restore_and_decide(name)[1])[0] == 6
    assert str(tmp_path) not in sys.path


def test_a_broken_file_is_not_run_again_until_it_is_fixed(tmp_path, capsys):
    name = write_policy_file(tmp_path, "print('run')\nraise SystemExit(3)")
    for _ in range(3):
        with pytest.raises(ArmfulError, match=r"SystemExit: 3 \(.*mine.py, line 2\)"):
            find_policy(name)
    assert capsys.readouterr().out == "run\n"
    assert find_policy(write_policy_file(tmp_path)).__name__ == "Mine"


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (COUNTING_POLICY, "mine.py:Mien", "Did you mean 'Mine'"),
        (COUNTING_POLICY, "mine.py:", "as in mine.py:Mine"),
        (COUNTING_POLICY, "mine.py", "Name the class too"),
        (COUNTING_POLICY, "mine.py:Counts", "subclass of armful.Policy"),
        (COUNTING_POLICY, "other.py:Mine", "other.py: No such file"),
        ("x = 1", "mine.py:Mine", "defines no policy"),
        ("x = 1\ndef f(:", "mine.py:Mine", r"SyntaxError.*mine.py, line 2"),
        ("import absent_library", "mine.py:Mine", r"absent_library.*mine.py, line 1"),
    ],
)
def test_a_file_that_has_no_policy_gives_the_reason(tmp_path, monkeypatch, source, name, message):
    monkeypatch.chdir(tmp_path)
    write_policy_file(tmp_path, source)
    with pytest.raises(ArmfulError, match=message):
        find_policy(name)


def test_compare_gives_the_same_from_its_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_policy_file(tmp_path)
    losses = np.random.default_rng(0).random((300, 3))
    serial, parallel = (
        api.compare(losses, ["./mine.py:Mine"], capacity=1, seeds=2, workers=workers).rows()
        for workers in (1, 2)
    )
    assert serial == parallel
    assert serial[0]["loss"] == pytest.approx(losses[:, 0].sum())


def test_a_policy_that_raises_in_replay_shows_its_line(tmp_path):
    name = write_policy_file(tmp_path, COUNTING_POLICY.replace("+= 1", "/= 0"))
    (tmp_path / "losses.csv").write_text("a,b\n0,1\n")
    process = run_armful("replay", tmp_path / "losses.csv", "--policy", name)
    assert process.returncode == 1
    assert "self.counts.decisions /= 0" in process.stderr
    assert 'mine.py", line 17' in process.stderr


BROKEN_PLUGINS = {
    "no-import": ("import absent_library", "absent_library' ("),
    "exits": ("raise SystemExit(2)", "SystemExit: 2"),
    "no-hook": (make_plugin_source("x").replace("@hookimpl", ""), "@armful.hookimpl"),
    "misspelt": (
        make_plugin_source("x").replace("_policies", "_policy"),
        "Did you mean 'armful_policies'",
    ),
    "bad-signature": (
        make_plugin_source("x").replace("policies()", "policies(x)"),
        "PluginValidationError",
    ),
    "hook-raises": (
        make_plugin_source("x").replace("return {", "return 1 / 0, {"),
        "in armful_policies",
    ),
    "gives-a-list": (make_plugin_source("x").replace("{'x': Mine}", "[Mine]"), "not a list"),
    "gives-an-object": (make_plugin_source("x").replace(": Mine}", ": Mine()}"), "not a Mine"),
    "bad-type": (
        make_plugin_source("y").replace("first: int", "first: 'Absent'"),
        "cannot be read",
    ),
    "bad-name": (make_plugin_source("a,b"), "letters, digits"),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("plugins"))
    for package, (source, _) in BROKEN_PLUGINS.items():
        site.install(package, source)
    for package, name in {
        "good": "good",
        "one": "duplicate",
        "two": "duplicate",
        "shadowing": "row",
    }.items():
        site.install(package, make_plugin_source(name))
    return site


def test_policies_lists_valid_policies_and_the_faults_of_other_plugins(site):
    listed = json.loads(run_armful("policies", "--json", env=site.env).stdout)
    entries = {entry["name"]: entry for entry in listed["policies"]}
    assert {"good", "one:duplicate", "two:duplicate", "shadowing:row", "fal"} <= entries.keys()
    assert not {"duplicate", "x"} & entries.keys()
    assert entries["row"]["source"].startswith("armful ")
    assert entries["row"]["needs"]["capacity"] == 2
    assert entries["fal"]["kind"] == "staged"
    faults = {fault["package"]: fault["reason"] for fault in listed["faults"]}
    assert faults.keys() == BROKEN_PLUGINS.keys()
    for package, (_, message) in BROKEN_PLUGINS.items():
        assert message in faults[package]


def test_policies_as_text(site):
    process = run_armful("policies", env=site.env)
    assert process.returncode == 0
    assert "good (hosting, from good 1.0)\n  Counts its decisions" in process.stdout
    assert "first (whole number; default 0)" in process.stdout
    assert "Needs a capacity of 2 or more." in process.stdout
    assert "the plugin exits failed: SystemExit: 2" in process.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no-import", "'no-import' is not available. The plugin no-import failed: ModuleNotFound"),
        ("duplicate", "Say one:duplicate or two:duplicate."),
        ("goood", "Did you mean 'good'? The plugin"),
    ],
)
def test_an_unavailable_policy_gives_the_reason(site, name, message):
    process = run_armful("policies", name, env=site.env)
    assert process.returncode == 1
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_a_built_in_policy_imports_no_plugin(site):
    code = (
        "import sys; from armful.adapters.policies.lookup import find_policy as find; "
        "print(find('row').__name__, 'shadowing' in sys.modules, find('shadowing:row').__name__)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=site.env, text=True)
    assert output.split() == ["Row", "False", "Mine"]


def test_a_worker_finds_its_own_copy_of_a_file_that_the_callers_directory_lacks(
    tmp_path, monkeypatch
):
    (tmp_path / "worker").mkdir()
    monkeypatch.chdir(tmp_path / "worker")
    Path("own.py").write_text("from armful import Policy\nclass Own(Policy): pass")
    app = HostingApp(arms=("a", "b"), policy="own.py:Own")
    assert (
        Job(app, None, tmp_path, None, DEFAULT_SETTINGS, False).get_policy_class().__name__ == "Own"
    )
