import html
import json
import os
import re
import subprocess

import numpy as np
import pandas as pd
import pytest

import armful
from armful.adapters.experiments.time_series import BIN_COUNT, MAX_TIMELINE_ARMS
from armful.adapters.traces import trace as trace_module
from tests.harness.experiments import UNSAFE_NAMES, generate_losses, run_command, write_table
from tests.harness.processes import require_program

# Run by the test in a page of its own, which holds the report in a frame.
INSPECT = """<!doctype html><iframe src="report.html" width="1000" height="800"></iframe><pre></pre>
<script>onload = () => {
  const page = frames[0].document, box = node => node.getBoundingClientRect();
  const figures = [...page.querySelectorAll("svg")].map(svg => {
    const frame = box(svg), texts = [...svg.querySelectorAll("text")], boxes = texts.map(box);
    const touch = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
      && a.top < b.bottom - 3 && b.top < a.bottom - 3;
    return {
      height: frame.height,
      texts: texts.map(text => text.textContent),
      smallest: Math.min(...boxes.map(b => Math.max(b.height, b.width))),
      overlaps: boxes.filter(a => boxes.some(b => a !== b && touch(a, b))).length,
      clipped: boxes.filter(b => b.left < frame.left - 1 || b.right > frame.right + 1).length,
    };
  });
  document.querySelector("pre").textContent = JSON.stringify({
    figures,
    title: page.title,
    text: page.body.innerText,
    active: page.querySelectorAll("script, img, link, iframe").length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
}</script>"""


def inspect_in_chromium(directory):
    (directory / "inspect.html").write_text(INSPECT)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [
        require_program("chromium"),
        *flags.split(),
        f"--user-data-dir={directory / 'profile'}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root without it
    command.append((directory / "inspect.html").as_uri())
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    page = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    assert (page["active"], page["fetched"], page["overflows"]) == (0, 0, False)
    for figure in page["figures"]:
        assert (figure["overlaps"], figure["clipped"]) == (0, 0), figure["texts"]
        assert figure["smallest"] >= 10
        assert 100 < figure["height"] < 900
    return page


def test_names_stay_text_in_a_browser(tmp_path, capsys):
    names = UNSAFE_NAMES[::-1]
    trace = write_table(tmp_path / "<b>&.csv", names, generate_losses(arms=len(names)))
    options = ["--policy", "exp3,row", "--seeds", 2, "--switch-cost", "1,5"]
    assert (
        run_command(capsys, "compare", trace, *options, "--report", tmp_path / "report.html")[0]
        == 0
    )
    page = inspect_in_chromium(tmp_path)
    assert page["title"].endswith("<b>&.csv")
    for expected in ("Regret over time", "Cost split", "Sweep", "second slot", UNSAFE_NAMES[0]):
        assert expected in page["text"]
    assert set(UNSAFE_NAMES[1:]) <= set(page["figures"][-1]["texts"])


def test_a_million_steps_of_100_arms_stay_readable(tmp_path):
    means = np.random.default_rng(0).uniform(0.2, 0.8, 100)
    armful.replay(np.broadcast_to(means, (1_000_000, 100)), "exp3", report=tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 500_000
    texts = inspect_in_chromium(tmp_path)["figures"][-1]["texts"]
    assert {"1,000,000", f"{100 - MAX_TIMELINE_ARMS} other arms"} <= set(texts)


@pytest.mark.parametrize("policy", ["rocf", "row"])
def test_the_time_series_matches_the_log(policy, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_module, "BLOCK_CELLS", 300)
    values = generate_losses(steps=1000)
    result = armful.replay(values, policy, feedback_cost=0.5, log=tmp_path / "log")
    series = result.study.record_time_series(result.outcomes)[0].time_series
    log = pd.read_json(tmp_path / "log", lines=True)
    hosted = np.array([[str(arm) in arms for arm in range(4)] for arms in log.arms])
    loads = (np.diff(hosted.astype(int), axis=0, prepend=0) > 0).sum(axis=1)
    paid = values[log.step, log.served] + loads + 0.5 * log.full_feedback.to_numpy()
    regret = np.cumsum(paid - values[:, 3]) - 1
    assert len(series.edges) == BIN_COUNT + 1
    assert series.regret[0, 1:] == pytest.approx(regret[series.edges[1:] - 1])
    steps = np.diff(series.edges)
    assert series.timeline.hosted @ steps == pytest.approx(hosted.sum(axis=0))
    assert series.timeline.served @ steps == pytest.approx(np.bincount(log.served, minlength=4))


def test_a_fleets_curve_ends_at_its_regret():
    frame = pd.DataFrame(generate_losses()).assign(device=["x", "y", "x"] * 200)
    result = armful.replay(frame, "exp3", seeds=2)
    assert result.plot().axes[0].lines[0].get_ydata()[-1] == pytest.approx(result.regret)


def test_results_show_in_a_notebook():
    result = armful.replay(pd.DataFrame({"a": [1.0], UNSAFE_NAMES[0]: [0.0]}))
    assert UNSAFE_NAMES[0] in repr(result)
    assert UNSAFE_NAMES[0] in html.unescape(result._repr_html_())
    assert "<script" not in result._repr_html_()
    assert result.plot("timeline")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(armful.ArmfulError, match="Nothing was swept"):
        result.plot("sweep")
