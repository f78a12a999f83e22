"""The docs' code and the examples, run as they are written."""

import os
import random
import re
import subprocess
from math import inf
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from armful.adapters.config.file import read_config
from armful.engine.protocol import serve_rule
from tests.harness.live import Engine
from tests.harness.processes import require_program, run_armful, wait_until

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_a_device_made_of_mosquitto_pub_and_sub(mosquitto, tmp_path):
    require_program("mosquitto_pub")
    [config], [script] = (
        list_code_blocks("docs/protocol.md", "toml"),
        list_code_blocks("docs/protocol.md", "bash"),
    )
    with Engine(tmp_path, mosquitto.url, config) as engine:
        environment = {**os.environ, "MQTT_PORT": str(mosquitto.port)}
        printed = subprocess.check_output(["bash", "-e", "-c", script], env=environment, text=True)
        assert printed.endswith('{"seq":0}\n')
        status = engine.read_devices()["porch"]
    assert (status["steps"], status["cost"]) == (1, 2.25)


def test_the_serve_rule_and_its_vectors_match_the_implementation():
    rule, rng = {}, random.Random(0)
    exec(list_code_blocks("docs/protocol.md", "python")[0], rule)
    page = (ROOT / "docs/protocol.md").read_text()
    vectors = [map(int, row) for row in re.findall(r"\| (\d+) \| (\d+) \| (\d+) \|", page)]
    assert len(vectors) == 4
    for seed, offset, expected in vectors:
        assert rule["mix"](seed, offset) == serve_rule.hash_offset(seed, offset) == expected
    scores = [0.0, inf, 0.0, 1.0]
    for offset in range(500):
        rate, losses = rng.choice([None, 0.0, 0.5, 900.0]), [rng.random() for _ in scores]
        expected_slot = serve_rule.choose_slot(scores, inf if rate is None else rate, 7, offset)
        assert rule["choose_slot"](scores, rate, 7, offset) == expected_slot
        documented_scores = rule["update_scores"](scores, losses, 0.9, 0, 1)
        serve_rule.update_scores(scores, losses, 0.9)
        assert scores == documented_scores


def test_draws_follow_the_weights():
    picks = [
        serve_rule.choose_slot([0.0, 1.0, 2.0], np.log(2), 1, offset) for offset in range(70_000)
    ]
    assert np.bincount(picks) == pytest.approx([40_000, 20_000, 10_000], abs=400)


def test_the_readmes_fleet_example(mosquitto, tmp_path):
    [config], [code] = (list_code_blocks("README.md", name) for name in ("toml", "python"))
    predictions = []
    names = {
        "BROKER": mosquitto.url,
        "load_model": lambda name: SimpleNamespace(predict=lambda image: name),
        "camera": [(f"frame-{index}", None, "night") for index in range(20)],
        "show": predictions.append,
    }
    labels = tmp_path / "labels.csv"
    labels.write_text("prediction_id,label\nframe-0,day\nframe-1,rain\n")
    with Engine(tmp_path, mosquitto.url, config) as engine:
        exec(code, names)
        run_armful("labels", "import", labels, "--state", engine.state, check=True)
        wait_until(lambda: engine.read_devices()["porch"]["steps"] == 2)
        assert engine.read_devices()["porch"]["loss"] == 1
    assert set(predictions) == {"day"}


def test_the_client_pages_example(mosquitto, engine):
    predictions = []
    names = {
        "BROKER": mosquitto.url,
        "load_model": lambda name: SimpleNamespace(predict=lambda image: name),
        "camera": [(None, None)] * 20,
        "show": predictions.append,
        "loss": lambda model, image, label: 0.5,
    }
    exec(
        next(code for code in list_code_blocks("docs/client.md", "python") if "Device(" in code),
        names,
    )
    assert predictions and engine.read_devices()["porch"]["loss"] == len(predictions) / 2


def test_the_config_pages_example(tmp_path):
    (path := tmp_path / "armful.toml").write_text(list_code_blocks("docs/config.md", "toml")[0])
    config = read_config(path)
    assert config.app("cams").build_problem().switch_costs == (1, 1, 4)
    assert config.broker.password_file == str(tmp_path / "broker-password")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_exists(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{target}#{anchor}"
