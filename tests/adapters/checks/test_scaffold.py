"""`armful new-plugin`."""

import json
import subprocess
import sys

import pytest

from armful import ArmfulError
from armful.adapters.checks.scaffold import write_plugin
from armful.adapters.policies.lookup import find_policy
from armful.testing import CHECKS, assert_passes
from tests.harness.plugin_site import Site
from tests.harness.processes import run_armful


@pytest.mark.parametrize("options", [[], ["--staged"]], ids=["hosting", "staged"])
def test_a_new_plugin_passes_its_own_tests(tmp_path, options):
    assert run_armful("new-plugin", "my-idea", *options, cwd=tmp_path).returncode == 0
    command = [sys.executable, "-m", "pytest", "-q", "my-idea"]
    env = {**Site(tmp_path).env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert f"{len(CHECKS) + 1} passed" in done.stdout, done.stdout


def test_reserved_and_unusual_names_register_unchanged(tmp_path):
    site = Site(tmp_path)
    names = ["my-idea", "class", "None", "json", "numpy", "policy", "decision", "Mixed_Case2"]
    for name in names:
        write_plugin(name, tmp_path, staged=name == "class")
        site.install_project(tmp_path / name)
    listed = json.loads(run_armful("policies", "--json", env=site.env, cwd=tmp_path).stdout)
    kinds = {entry["name"]: entry["kind"] for entry in listed["policies"]}
    assert [kinds[name] for name in names] == ["hosting", "staged", *["hosting"] * 6]
    assert not listed["faults"]
    second_attempt = run_armful("new-plugin", "my_idea", env=site.env, cwd=tmp_path)
    assert "armful-my-idea is installed already" in second_attempt.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("row", "armful has a policy called 'row'"),
        ("armful", "shadow Armful"),
        *[(name, "cannot name") for name in ("", "2x", "a b", "../up", "a.b", "a-", "é", "x" * 65)],
    ],
)
def test_an_invalid_name_is_rejected_and_nothing_is_written(tmp_path, name, message):
    with pytest.raises(ArmfulError, match=message):
        write_plugin(name, tmp_path, staged=False)
    assert not list(tmp_path.iterdir())


def test_the_class_shadows_nothing_that_its_module_imports(tmp_path):
    policy_file = write_plugin("counter", tmp_path, staged=True)
    assert_passes(f"{policy_file}:MyCounter", "valid")


def test_it_never_overwrites(tmp_path):
    policy_file = write_plugin("mine", tmp_path, staged=False)
    with pytest.raises(ArmfulError, match="exists already"):
        write_plugin("mine", tmp_path, staged=True)
    assert find_policy(f"{policy_file}:Mine").kind == "hosting"
