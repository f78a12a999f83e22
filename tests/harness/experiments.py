"""Helpers for the tests of trace reading, `replay`, `compare` and the report."""

import csv
from io import BytesIO

import numpy as np
import pandas as pd

from armful.adapters.cli.main import main

ARMS = ["a", "b", "c", "d"]
UNSAFE_NAMES = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror=alert(1)>',
    "=1+1",
    "[bold]x[/red]",
    r"$\frac{$",
    "_hidden",
    "夜间",
]

CUSTOM_POLICY_SOURCE = """
from armful import Decision, Policy

class Mine(Policy):
    steps: int = 50

    def decide(self, now):
        return Decision([self.rng.integers(len(self.problem.arms))], self.steps)
"""


def generate_losses(steps=600, arms=4, seed=0):
    """Return random losses, of which the last arm has the lowest mean."""
    return (np.random.default_rng(seed).random((steps, arms)) * np.linspace(1, 0.4, arms)).round(3)


def write_table(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def to_workbook(frames_by_sheet):
    """Return the bytes of an .xlsx file."""
    file = BytesIO()
    with pd.ExcelWriter(file) as writer:
        for sheet, frame in frames_by_sheet.items():
            frame.to_excel(writer, sheet_name=sheet, index=False)
    return file.getvalue()


def run_command(capsys, *arguments):
    """Run the command in this process. Returns its exit code or message, and both streams."""
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code, *capsys.readouterr()
    raise AssertionError("the command did not exit")
