"""Writes the sample for a new state format: `python -m tests.harness.format_sample`."""

import gzip
import random
import shutil
import tempfile
from pathlib import Path

from armful import Device, StagedDevice
from armful.adapters.sqlite.store import DATABASE, FORMAT
from tests.harness.live import Engine, Mosquitto
from tests.harness.processes import run_armful

HOSTING_POLICIES = "auto row rocf exp3 thompson ucb epsilon-greedy tsallis-switch fixed".split()  # noqa: SIM905
STAGED_POLICIES = ["lookahead", "fal"]
ERROR_RATES = {"tiny": 0.5, "day": 0.2, "night": 0.4, "rain": 0.6}


def build_config():
    hosting = 'arms = ["tiny", "day", "night", "rain"]\nfeedback_cost = 1.0'
    staged = 'kind = "staged"\nactions = { tiny = 1, day = 3 }\ncost_weight = 0.02\nbins = 2'
    return "\n".join(
        f'[apps.{name}]\n{hosting if name in HOSTING_POLICIES else staged}\npolicy = "{name}"\n'
        for name in HOSTING_POLICIES + STAGED_POLICIES
    )


def draw_losses(rng, arms):
    return {arm: float(rng.random() < ERROR_RATES[arm]) for arm in arms}


def run_hosting_device(name, url, spool, rng, step_count, wait_for_decision):
    options = {"load": str, "score_all": lambda _: draw_losses(rng, ERROR_RATES)}
    with Device(name, name, broker=url, spool=spool, **options) as device:
        for _ in range(step_count):
            assert wait_for_decision(device)
            pick = device.pick("an input")
            device.report(pick, draw_losses(rng, pick.models))


def run_staged_device(name, url, spool, rng):
    with StagedDevice(name, name, broker=url, spool=spool) as device:
        for _ in range(60):
            assert device.fresh(60)
            round_ = device.begin()
            for _ in round_:
                round_.saw(rng.random())
            device.report(round_, draw_losses(rng, round_.ran))


def write_sample(sample, work_directory):
    rng = random.Random(0)
    with (
        Mosquitto(work_directory) as broker,
        Engine(work_directory, broker.url, build_config()) as engine,
    ):
        for name in HOSTING_POLICIES:
            run_hosting_device(
                name, broker.url, work_directory / name, rng, 60, lambda device: device.fresh(60)
            )
        for name in STAGED_POLICIES:
            run_staged_device(name, broker.url, work_directory / name, rng)
        engine.stop()
    # With the broker gone, these steps stay in the spool.
    run_hosting_device(
        "auto", broker.url, work_directory / "auto", rng, 5, lambda device: device.ready(60)
    )

    sample.mkdir(parents=True)
    shutil.copy(engine.config, sample)
    shutil.copytree(work_directory / "auto", sample / "spool")
    state = "--state", engine.state
    (sample / "status.json").write_text(run_armful("status", "--json", *state, check=True).stdout)
    run_armful("export", "--history", "--out", sample / "history.jsonl.gz", *state, check=True)
    run_armful("backup", work_directory / "backup", *state, check=True)
    database = (work_directory / "backup" / DATABASE).read_bytes()
    (sample / f"{DATABASE}.gz").write_bytes(gzip.compress(database, mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_sample(Path(__file__).parents[1] / "formats" / str(FORMAT), Path(directory))
