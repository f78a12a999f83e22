"""Label intake against a bare FastAPI endpoint that only inserts labels into SQLite.

    python -m benchmarks.speed_labels

Both servers run in their own process, commit each batch with synchronous = FULL, and get the same
batches in alternating rounds. Meanwhile a device measures how long the engine takes to decide.
"""

import json
import os
import sqlite3
import sys
import threading
import time
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import uvicorn
from fastapi import FastAPI, Request

from benchmarks.ratios import HEADER, Ratio
from tests.harness.live import Engine, Mosquitto, Process, RawMqttDevice
from tests.harness.operations import create_client
from tests.harness.processes import find_free_port, is_listening, wait_until

BATCH_SIZE = 1000
BATCHES_PER_ROUND = 20
ROUND_COUNT = 5
DEVICE_COUNT = 20
TOKEN = "benchmark-token"
CONFIG = '[apps.cams]\narms = ["a", "b", "c", "d"]\nloss = "zero_one"\ndefault_arm = "a"\n'


def serve_bare_endpoint(path, port):
    """The peer: no authentication, no validation, and one table keyed by prediction id."""
    database = sqlite3.connect(path)
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE labels (id TEXT PRIMARY KEY, label) WITHOUT ROWID"
    )
    application = FastAPI()

    @application.post("/api/v1/apps/cams/labels")
    async def insert_labels(request: Request):
        rows = [(item["prediction_id"], item["label"]) for item in await request.json()]
        with database:
            database.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", rows)
        return {"counts": {"stored": len(rows)}}

    uvicorn.run(application, port=int(port), log_level="error")


def record_predictions(broker, prediction_ids):
    """Have DEVICE_COUNT devices record `prediction_ids`, and wait until all are stored."""
    boot = uuid.uuid4().hex
    for index in range(DEVICE_COUNT):
        with RawMqttDevice(broker.port, f"d{index}") as device:
            decision = device.send_hello()
            step = {"boot": boot, "decision": decision["id"], "served": decision["active"]}
            step["predictions"] = dict.fromkeys(decision["arms"], 1)
            own_ids = prediction_ids[index::DEVICE_COUNT]
            events = [step | {"seq": i, "prediction_id": each} for i, each in enumerate(own_ids)]
            device.send("loss", events)
            device.receive("ack", lambda ack, last=events[-1]["seq"]: ack["seq"] == last)


def measure_rate(client, prediction_ids, expected_status):
    """Return labels per second of wall time, with one request in flight."""
    items = [{"prediction_id": each, "label": i % 2} for i, each in enumerate(prediction_ids)]
    bodies = [json.dumps(items[i : i + BATCH_SIZE]) for i in range(0, len(items), BATCH_SIZE)]
    started_at = time.perf_counter()
    responses = [client.post("/apps/cams/labels", content=body) for body in bodies]
    rate = len(items) / (time.perf_counter() - started_at)
    assert all(each.json()["counts"] == {expected_status: BATCH_SIZE} for each in responses)
    return rate


class DecisionTimer(threading.Thread):
    """Ends a lease 20 times a second, and records the seconds until the next decision by phase."""

    def __init__(self, broker):
        super().__init__(daemon=True)
        self.broker, self.phase, self.latencies = broker, None, {}
        self.is_ready, self.should_stop = threading.Event(), threading.Event()

    def run(self):
        with RawMqttDevice(self.broker.port, "timer") as device:
            decision, seq = device.send_hello(), 0
            while not self.should_stop.wait(0.05):
                phase, started_at, last_id = self.phase, time.perf_counter(), decision["id"]
                device.send(
                    "loss", {"seq": seq, "decision": last_id, "picks": decision["steps"] + 1}
                )
                decision = device.receive("decision", lambda each, id_=last_id: each["id"] > id_)
                self.latencies.setdefault(phase, []).append(time.perf_counter() - started_at)
                seq += 1
                self.is_ready.set()


def measure_rounds(broker, ours, bare, timer):
    """Return the rates of each round, by case."""
    rates = {"pending": [], "accepted": [], "bare": []}
    applied_count = 0
    for _ in range(ROUND_COUNT):
        for case in ("pending", "accepted"):
            ids = [uuid.uuid4().hex for _ in range(BATCH_SIZE * BATCHES_PER_ROUND)]
            if case == "accepted":
                record_predictions(broker, ids)
                applied_count += len(ids)
            timer.phase = "during label intake"
            rates[case].append(measure_rate(ours, ids, case))
            wait_until(
                lambda count=applied_count: ours.get("/apps").json()["apps"][0]["steps"] == count,
                pause=0.1,
            )
            timer.phase = "without label intake"
            rates["bare"].append(measure_rate(bare, ids, "stored"))
            timer.phase = None
    return rates


def measure_label_intake():
    """Yield the lines of the speed table, then the decision latencies."""
    port, bare_port = find_free_port(), find_free_port()
    environment = os.environ | {"ARMFUL_API_TOKEN": TOKEN}
    with TemporaryDirectory() as name:
        directory = Path(name)
        bare_command = [sys.executable, "-m", __spec__.name, directory / "bare.db", bare_port]
        with (
            Mosquitto(directory) as broker,
            Engine(directory, broker.url, CONFIG, "--http", port, env=environment),
            Process(bare_command, directory / "bare.log"),
            create_client(f"http://127.0.0.1:{port}", TOKEN) as ours,
            create_client(f"http://127.0.0.1:{bare_port}") as bare,
        ):
            wait_until(lambda: is_listening(bare_port))
            (timer := DecisionTimer(broker)).start()
            timer.is_ready.wait()
            rates = measure_rounds(broker, ours, bare, timer)
            timer.should_stop.set()
            timer.join()
    for case, description in (("pending", "before"), ("accepted", "after")):
        rate, bare_rate = np.median(rates[case]), np.median(rates["bare"])
        case_name = f"Labels {description} their predictions"
        yield Ratio(case_name, "labels/s", rate, "bare endpoint", bare_rate, 0.5)
    for phase, latencies in timer.latencies.items():
        if phase:
            median, p99 = np.percentile(latencies, [50, 99]) * 1000
            yield f"Decision latency {phase}: median {median:.0f} ms, p99 {p99:.0f} ms"


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_bare_endpoint(*sys.argv[1:])
    else:
        print(HEADER, *measure_label_intake(), sep="\n")
