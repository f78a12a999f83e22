"""The code in docs/tutorial.md and docs/plugins.md, run as written."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import numpy as np

from armful.adapters.policies import find_policy
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.traces.trace import Trace
from armful.engine.hosting.app import HostingApp
from armful.testing import assert_passes
from tests.harness.live import Process
from tests.harness.plugin_site import ROOT, Site
from tests.harness.processes import ARMFUL, find_free_port, require_program, run_armful


def iter_code_blocks(page):
    """Yield each block's language and text, and the last file name that precedes it."""
    text, end = (ROOT / "docs" / page).read_text(), 0
    for block in re.finditer(r"^```(\w+)\n(.*?)^```$", text, re.M | re.S):
        file_names = re.findall(r"`(\w+\.(?:py|toml))`", text[end : block.start()])
        end = block.end()
        yield block[1], block[2], file_names[-1] if file_names else None


class PageRunner:
    """Executes a page's commands in one directory."""

    def __init__(self, directory, stack):
        self.directory, self.stack, self.site = directory, stack, Site(directory)
        self.programs = {"armful": ARMFUL, "python": [sys.executable]}
        self.programs["mosquitto"] = [require_program("mosquitto")]
        self.outputs = {}

    def run_command(self, line):
        program, *arguments = shlex.split(line, comments=True)
        command = [*self.programs.get(program, [program]), *arguments]
        options = {"cwd": self.directory, "env": self.site.env}
        if program == "pip":
            self.site.install_project(self.directory / arguments[-1])
        elif arguments[-1] == "&":
            log = self.directory / f"{program}.log"
            process = self.stack.enter_context(Process(command[:-1], log, **options))
            process.wait_for_output("serving" if program == "armful" else "running")
        else:
            result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
            assert result.returncode == line.endswith("# fails"), result.stdout + result.stderr
            self.outputs[arguments[0]] = self.last_output = result.stdout

    def apply_diff(self, file, diff):
        old, new = (
            "".join(line[1:] for line in diff.splitlines(True) if line[0] in (sign, " "))
            for sign in "-+"
        )
        source = (self.directory / file).read_text()
        assert old in source
        (self.directory / file).write_text(source.replace(old, new))


def run_page(page, directory, should_run=lambda language, text: True):
    port = str(find_free_port())
    with ExitStack() as stack:
        runner = PageRunner(directory, stack)
        for language, text, file in iter_code_blocks(page):
            text = text.replace("1884", port)
            if not should_run(language, text):
                continue
            if language == "sh":
                for line in text.splitlines():
                    runner.run_command(line)
            elif language == "diff":
                runner.apply_diff(file, text)
            elif language == "text":
                assert all(part in runner.last_output for part in text.split("...")), (
                    runner.last_output
                )
            else:
                (directory / file).write_text(text)
    return runner.outputs


def find_code_block(marker):
    return next(text for _, text, _ in iter_code_blocks("plugins.md") if marker in text)


def test_the_tutorial(tmp_path):
    outputs = run_page("tutorial.md", tmp_path)
    assert "./lower_bound.py:LowerBound" in outputs["compare"]
    assert "lower-bound passes." in outputs["check"]
    assert re.search(r"porch .*night.* ok +1,000 ", outputs["status"])


def test_the_first_policy_in_the_reference(tmp_path):
    (tmp_path / "buyer.py").write_text(find_code_block("class Buyer"))
    assert_passes(f"{tmp_path}/buyer.py:Buyer")


def test_the_fleet_policy_passes_the_checks_and_migrates(tmp_path):
    def is_about_pooled(language, text):
        return language == "diff" or "class Pooled" in text or "pooled.py:" in text

    assert "pass  migrates" in run_page("plugins.md", tmp_path, is_about_pooled)["check"]


def test_the_fleet_policy_gains_from_contexts_and_from_the_fleet(tmp_path):
    (tmp_path / "pooled.py").write_text(find_code_block("class Pooled"))
    policy, rng = find_policy(f"{tmp_path}/pooled.py:Pooled"), np.random.default_rng(0)
    means, arms = np.full((3, 8), 0.6), tuple("abcdefgh")
    means[1, 5] = means[2, 7] = 0.1
    traces = {}
    for device in range(5):
        contexts = rng.integers(1, 3, size=1000)
        losses = 1.0 * (rng.random((1000, 8)) < means[contexts])
        names = ("", "day", "night")
        traces[f"d{device}"] = Trace(arms, losses, contexts, names, start_step=1000 * device)
    first, *_, last = replay_fleet(traces, HostingApp(arms=arms), policy).ledgers.values()
    # The best single arm loses 350 in 1,000 steps, and the best arm per context 100.
    assert last.loss < 150 < first.loss < 350


def test_the_loss_function_scores_a_prediction_table(tmp_path):
    site = Site(tmp_path)
    site.install("overlap", find_code_block("def compute_iou_loss"))
    row = {"label": ["car", "bus"], "small": ["car"], "large": ["car", "bus", "van", "cab", "tram"]}
    (tmp_path / "predictions.jsonl").write_text(f"{json.dumps(row)}\n" * 10)
    options = ["--label-column", "label", "--loss", "iou", "--policy", "fixed", "--json"]
    process = run_armful("replay", tmp_path / "predictions.jsonl", *options, env=site.env)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["loss"] == 5
    assert "Losses from plugins: iou" in run_armful("policies", env=site.env).stdout
