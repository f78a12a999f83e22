"""Installing test plugins into a temporary directory, not into the environment of the tests."""

import os
import textwrap
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]

COUNTING_POLICY = """
from dataclasses import dataclass
from armful import Decision, Policy, hookimpl

@dataclass
class Counts:
    decisions: int = 0

class Mine(Policy):
    "Counts its decisions, and uses the count as the lease length."
    first: int = 0

    def start(self):
        self.counts = Counts()

    def decide(self, now):
        self.counts.decisions += 1
        return Decision([self.first], self.counts.decisions)
"""


def make_plugin_source(name, policy_source=COUNTING_POLICY):
    """Return a module that registers the class `Mine` of `policy_source` as `name`."""
    return f"{policy_source}\n@hookimpl\ndef armful_policies():\n    return {{{name!r}: Mine}}\n"


class Site:
    """A directory of installed packages, for the processes that are started with `env`."""

    def __init__(self, parent_directory):
        self.directory = parent_directory / "site"
        self.directory.mkdir()
        self.env = {**os.environ, "PYTHONPATH": str(self.directory), "PYTHONDONTWRITEBYTECODE": "1"}

    def install(self, package, source):
        """Install `source` as the only module of `package`."""
        module = package.replace("-", "_")
        (self.directory / f"{module}.py").write_text(textwrap.dedent(source))
        self._write_metadata(package, "1.0", {package: module})

    def install_project(self, project_directory):
        """Do what `pip install -e` does, without the package index that its build needs."""
        metadata = tomllib.loads((project_directory / "pyproject.toml").read_text())["project"]
        for package in (project_directory / "src").iterdir():
            (self.directory / package.name).symlink_to(package)
        entry_points = metadata["entry-points"]["armful"]
        self._write_metadata(metadata["name"], metadata["version"], entry_points)

    def _write_metadata(self, package, version, entry_points):
        dist_info = self.directory / f"{package.replace('-', '_')}-{version}.dist-info"
        dist_info.mkdir(exist_ok=True)
        (dist_info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        lines = [f"{name} = {module}" for name, module in entry_points.items()]
        (dist_info / "entry_points.txt").write_text("\n".join(["[armful]", *lines]))
