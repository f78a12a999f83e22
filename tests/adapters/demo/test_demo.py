import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from armful.adapters.demo import TRACE
from armful.adapters.demo.images import CONTEXTS, load_digits, simulate_photos
from armful.adapters.demo.models import train_models
from tests.harness.live import Engine, Process
from tests.harness.operations import create_client, run_command
from tests.harness.processes import ARMFUL, run_armful, wait_until

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_each_context_has_another_best_model_and_pruning_does_harm():
    rng = np.random.default_rng(0)
    training_digits, serving_digits = load_digits(rng)
    models, best_arms = train_models(training_digits, rng), []
    for context in CONTEXTS:
        images, labels = simulate_photos(serving_digits, context, 1, rng)
        errors = {
            arm: np.mean([*map(model.predict, images)] != labels) for arm, model in models.items()
        }
        assert errors["general-v2"] < errors["general-v1"] < errors["pruned"]
        best_arms.append(min(errors, key=errors.get))
    assert best_arms == ["general-v2", "night", "rain"]


def test_the_demo_ends_with_the_savings_and_leaves_nothing_behind(tmp_path):
    result = run_armful("demo", cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    # The figures depend on how many picks this machine serves in the time.
    assert "cameras: 36 devices" in result.stdout
    assert "savings against serving general-v1 everywhere" in result.stdout
    assert re.search(r"^general-v2 .*\npruned ", result.stdout, re.MULTILINE)
    assert not list(tmp_path.iterdir())


def test_the_dashboard_link_signs_in_and_an_interrupt_cleans_up(tmp_path):
    (directory := tmp_path / "temporary").mkdir()
    environment = {**os.environ, "TMPDIR": str(directory)}
    with Process([*ARMFUL, "demo", "--dashboard"], tmp_path / "log", env=environment) as demo:
        demo.wait_for_output("#token=")
        url, token = re.search(r"(http\S+)/sign-in#token=(\S+)", demo.read_output()).groups()
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as browser:
            browser.post("/sign-in", data={"token": token})
            api = create_client(url, token)
            wait_until(lambda: api.get("/apps").json()["apps"][0]["steps"], pause=0.2)
            assert "street-01" in browser.get("/devices").text
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(60) == 0 and "Traceback" not in demo.read_output()
    assert not list(directory.iterdir())


def test_a_port_that_is_in_use_gets_a_message():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_armful("demo", "--dashboard", "--port", listener.getsockname()[1])
    assert result.returncode == 1 and "Give a free PORT" in result.stderr


def test_save_trace_writes_the_sample_and_overwrites_nothing(tmp_path, capsys):
    path = tmp_path / "losses.csv"
    assert not run_command(capsys, "demo", "--save-trace", path).code
    assert path.read_bytes() == TRACE.read_bytes()
    assert "exists already" in run_command(capsys, "demo", "--save-trace", path).code
    assert "--dashboard" in run_command(capsys, "demo", "--port", 8080).code


def test_the_camera_example_serves_real_models_and_makes_the_shipped_trace(mosquitto, tmp_path):
    example = [sys.executable, EXAMPLES / "cameras.py"]
    with Engine(tmp_path, mosquitto.url, (EXAMPLES / "cameras.toml").read_text()) as engine:
        subprocess.run([*example, "--broker", mosquitto.url, "--steps", "800"], check=True)
        status = engine.read_devices()["camera-1"]
    assert status["steps"] == 800 and status["loss"] < 400
    subprocess.run([*example, "--trace", tmp_path / "digits.csv"], check=True)
    generated, shipped = (
        np.loadtxt(path, delimiter=",", skiprows=1) for path in (tmp_path / "digits.csv", TRACE)
    )
    assert generated.mean(axis=0) == pytest.approx(shipped.mean(axis=0), abs=0.02)
