"""A stored fleet that no engine serves, for tests of the service, the API and the commands."""

import asyncio
import json
import random
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import CollectorRegistry

from armful.adapters.cli.main import main
from armful.adapters.config.file import parse_config
from armful.adapters.http.server import serve_http
from armful.adapters.operations.config_versions import ConfigTracker
from armful.adapters.operations.service import FleetService
from armful.adapters.operations.state_location import StateLocation
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.core.ledger import Ledger
from armful.engine.metrics import MetricsRecorder, Sampling, Stratum
from armful.engine.ports import Change, Entry, Summary

FLEET_CONFIG = """
[apps.cams]
arms = [
    { name = "general", size_mb = 9 },
    { name = "night", size_mb = 14, requires = ["gpu"] },
    { name = "day", size_mb = 8 },
    { name = "broken", size_mb = 1, uri = "file:///models/broken-1" },
    "spare",
]
default_arm = "general"
loss = "zero_one"

[apps.cascade]
kind = "staged"
actions = { small = 1, large = 4 }
"""
ERROR_RATES = {
    "day": {"general": 0.3, "night": 0.9, "day": 0.1, "broken": 0.9},
    "night": {"general": 0.3, "night": 0.1, "day": 0.4, "broken": 0.9},
}
"""By context and arm."""


def make_change(device, app="cams", entries=(), predictions=(), metrics=None, **fields):
    """Return a commit of one device whose summary has `fields`."""
    defaults = {
        "kind": "hosting",
        "policy": "auto",
        "config_digest": 0,
        "ledger": Ledger(steps=10, loss=2.0),
        "decision": json.dumps({"id": 1, "steps": 16}).encode(),
        "last_seen": time.time(),
        "arms": ["general", "day"],
        "pick_count": 100,
    }
    summary = Summary(app=app, device=device, **defaults | fields)
    entries = [Entry(time.time(), "checkpoint"), *entries]
    return Change(summary, entries, b"", predictions, metrics=metrics or {})


def record_labels(timestamp, label_count=2000, error_rates=ERROR_RATES):
    """Return buckets in which `day` serves, and every arm of `error_rates` is scored."""
    recorder, rng, ledger = MetricsRecorder(), random.Random(0), Ledger()
    stratum = Stratum("general", Sampling.DIRECT, 0, 0)
    recorder.record_picks(timestamp, stratum, 2 * label_count)
    for offset in range(label_count):
        context = rng.choice(list(error_rates))
        losses = {arm: float(rng.random() < rate) for arm, rate in error_rates[context].items()}
        recorder.record_labels(timestamp, stratum, [(offset, "day", losses, context)], "outdoor")
        ledger.charge_steps(losses["day"])
    recorder.record_ledger(timestamp, Ledger(), ledger, True)
    return recorder.take_buckets()


@contextmanager
def open_fleet(directory, config=FLEET_CONFIG):
    """Yield a state with five devices of `cams` and one of `cascade`, and a service on it."""
    changes = [
        make_change("porch-1", group="outdoor", tags=["gpu"], metrics=record_labels(time.time())),
        make_change("porch-2", group="outdoor", memory_mb=16, hosted=["general"], shadow=["day"]),
        make_change("yard", group="outdoor", unloadable=["broken"], ledger=Ledger(10, 9.0)),
        make_change("..", group="indoor", ledger=Ledger(), prediction_count=100),
        make_change("attic", retired=True, arms=[], decision=b""),
        make_change("line-1", "cascade", kind="staged", policy="lookahead", arms=[]),
    ]
    with SqliteStore(directory, serve=True) as store:
        asyncio.run(store.commit(changes))
        apps = parse_config(config.encode()).apps
        asyncio.run(ConfigTracker(store).register_file(apps, directory))
        location = StateLocation(directory)
        service = FleetService(store, location, "tester")
        yield SimpleNamespace(store=store, location=location, directory=directory, service=service)


@contextmanager
def serve_fleet(fleet, problems=(), **options):
    """Serve the API of `fleet` on loopback. Yield its URL and the initial admin token."""
    health = SimpleNamespace(problems=problems)
    with serve_http(0, fleet.location, lambda: health, CollectorRegistry(), **options) as url:
        yield url, (fleet.directory / "api-token").read_text().strip()


def create_client(url, token=None, verify=False):
    """Return an HTTP client for the API at `url`."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(
        base_url=f"{url}/api/v1", headers=headers, trust_env=False, verify=verify, timeout=60
    )


def run_command(capsys, *arguments):
    """Run `armful` in this process. Return its exit code or message, and its output."""
    try:
        main(list(map(str, arguments)))
    except SystemExit as exit_:
        code = exit_.code
    output = capsys.readouterr()
    return SimpleNamespace(code=code, stdout=output.out, stderr=output.err)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.delenv("ARMFUL_API_TOKEN", raising=False)
    with open_fleet(tmp_path / "state") as opened:
        yield opened
