"""The `migrates` check, on successive versions of one policy file."""

import json

import pytest

from armful import ArmfulError
from armful.testing import assert_passes, check, save_state
from tests.harness.processes import run_armful

VERSION_1 = """
from dataclasses import dataclass
import numpy as np
from armful import Decision, Policy, stored_as

@dataclass
class Sums:
    values: np.ndarray

class Mine(Policy):
    def start(self):
        self.sums = Sums(np.zeros(len(self.problem.arms)))

    def decide(self, now):
        return Decision([self.sums.values.argmin()], 100, note={"weight": 1.0})

    def observe(self, observation):
        if note := observation.decision.note:
            losses = np.nansum(observation.losses)
            self.sums.values[observation.decision.arms[0]] += note["weight"] * losses
"""
RENAMED_ATTRIBUTE = VERSION_1.replace("self.sums", "self.totals")
RENAMED_CLASS = VERSION_1.replace("Sums", "Totals")
CHANGED_NOTE = VERSION_1.replace('"weight"', '"scale"')
MIGRATIONS = """
    state_version = 2

    @classmethod
    def migrate_state(cls, version, attributes):
        attributes["totals"] = {totals}
        return attributes
"""
NOTE_MIGRATION = """
    @classmethod
    def migrate_note(cls, version, note):
        return {"scale": note["weight"]}
"""


@pytest.fixture(scope="module")
def state_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version-1")
    (directory / "versioned.py").write_text(VERSION_1)
    arguments = ["versioned.py:Mine", "--only", "valid", "--save-state", "v1.json"]
    assert run_armful("check", *arguments, cwd=directory).returncode == 0
    return directory / "v1.json"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (VERSION_1, None),
        (RENAMED_ATTRIBUTE, "no attribute 'totals'"),
        (RENAMED_ATTRIBUTE + MIGRATIONS.format(totals='attributes.pop("sums")'), None),
        (RENAMED_ATTRIBUTE + MIGRATIONS.format(totals="Sums(np.zeros(6))"), "arm at 0%"),
        (RENAMED_CLASS, "Sums is not defined"),
        (RENAMED_CLASS.replace("@dataclass", '@stored_as("versioned:Sums")\n@dataclass'), None),
        (CHANGED_NOTE, "KeyError: 'scale'"),
        (CHANGED_NOTE + MIGRATIONS.format(totals="None") + NOTE_MIGRATION, None),
    ],
    ids=range(8),
)
def test_a_new_version_passes_only_with_a_correct_migration(tmp_path, state_file, source, message):
    (tmp_path / "versioned.py").write_text(source)
    report = check(f"{tmp_path}/versioned.py:Mine", "migrates", state_files=[state_file])
    (result,) = report.verdicts
    assert result.outcome == ("FAIL" if message else "pass"), str(result)
    assert not message or message in result.failure.what


def test_the_command_loads_a_file_that_an_editor_has_saved(tmp_path, state_file):
    (tmp_path / "versioned.py").write_text(VERSION_1)
    (tmp_path / "v1.json").write_text(state_file.read_text(), "utf-8-sig", newline="\r\n")
    arguments = ["versioned.py:Mine", "--only", "migrates", "--load-state", "v1.json", "--json"]
    report = json.loads(run_armful("check", *arguments, cwd=tmp_path).stdout)
    assert report["verdicts"][0]["outcome"] == "pass"


@pytest.mark.parametrize("policy", ["rocf", "lookahead"])
def test_a_built_in_policy_opens_its_own_state_file(tmp_path, policy):
    save_state(policy, tmp_path / "state.json")
    assert_passes(policy, "migrates", state_files=tmp_path / "state.json")


def test_bad_files_are_rejected_and_never_overwritten(tmp_path, state_file):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ArmfulError, match="exists already"):
        save_state("ucb", tmp_path / "other.json")
    for policy, path, message in [
        ("ucb", tmp_path / "other.json", "not from `armful check --save-state`"),
        ("ucb", tmp_path / "absent.json", "No such file"),
        ("fal", state_file, "a hosting policy's state"),
    ]:
        with pytest.raises(ArmfulError, match=message):
            check(policy, state_files=[path])
