"""Failing plugins under a real `armful serve`, on Mosquitto."""

import asyncio
import json
import threading
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler

import psutil
import pytest

from armful.adapters.common.health import read_health
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.runtime.snapshots import restore_session
from tests.harness.live import Engine, RawMqttDevice, make_loss_event
from tests.harness.plugin_site import COUNTING_POLICY, ROOT, Site, make_plugin_source
from tests.harness.processes import run_armful, wait_until

# It fails on a device whose latest loss is 1, so a test controls when and on which device.
FAULTY_POLICY = (
    COUNTING_POLICY
    + """
import os, threading, time

class Faulty(Mine):
    fault_kind: str = ""

    def observe(self, observation):
        self.should_fail = bool(observation.losses.size and observation.losses.max() == 1)
        self.total_loss = getattr(self, "total_loss", 0) + observation.losses.sum()

    def decide(self, now):
        decision = super().decide(now)
        if not getattr(self, "should_fail", False):
            return decision
        match self.fault_kind:
            case "raises":
                raise RuntimeError("requested")
            case "exits":
                raise SystemExit("requested")
            case "invalid":
                return Decision([9], 1)
            case "unsavable":
                self.lock = threading.Lock()
            case "hangs":
                open(__file__ + ".entered", "w").close()
                while not os.path.exists(__file__ + ".released"):
                    time.sleep(0.05)
            case "allocates" if not os.path.exists(__file__ + ".released"):
                bytes(2**30)
            case "crashes":
                os._exit(1)
        return decision

    def explain(self):
        return f"total loss {getattr(self, 'total_loss', 0):g}"
"""
)
FAULTS = {
    "raises": "RuntimeError: requested",
    "exits": "SystemExit: requested",
    "invalid": "arms must be from 0 to 2",
    "unsavable": "lock cannot be saved",
}


def format_app(policy, name="cams", params="first = 1"):
    return f'[apps.{name}]\narms = ["a", "b", "c"]\npolicy = "{policy}"\nparams = {{ {params} }}\n'


class Camera(RawMqttDevice):
    sent_count = 0

    def connect(self):
        self.decision = self.send_hello()
        return self

    def send_lease(self, loss):
        events = [
            make_loss_event(self.sent_count + offset, self.decision, loss)
            for offset in range(self.decision["steps"])
        ]
        self.sent_count += len(events)
        self.send("loss", events)

    def await_decision(self):
        self.decision = self.receive("decision", lambda each: each["id"] > self.decision["id"])
        return self.decision["steps"]

    def run_lease(self, loss=0.25):
        """Report every step of the lease, and return the length of the next."""
        self.send_lease(loss)
        return self.await_decision()


def read_saved_state(engine):
    async def read():
        with SqliteStore(engine.state) as store:
            return restore_session((await store.load(("cams", "d1"))).snapshot).policy_state

    return asyncio.run(read())


def test_a_fault_affects_one_device_and_is_rolled_back(tmp_path, mosquitto):
    (tmp_path / "faulty.py").write_text(FAULTY_POLICY)
    config = "".join(
        format_app("faulty.py:Faulty", fault_kind, f'first = 1, fault_kind = "{fault_kind}"')
        for fault_kind in FAULTS
    )
    with Engine(tmp_path, mosquitto.url, config) as engine:
        for fault_kind, fault in FAULTS.items():
            with (
                Camera(mosquitto.port, fault_kind, fault_kind) as failing,
                Camera(mosquitto.port, "ok", fault_kind) as healthy,
            ):
                failing.connect(), healthy.connect()
                failing.run_lease(loss=1)
                assert failing.decision["arms"] == ["b"]
                device = engine.read_devices()[fault_kind]
                assert fault in device["fault"]
                assert (device["steps"], device["loss"]) == (1, 1)
                assert [healthy.run_lease(), healthy.run_lease()] == [2, 3]
                if fault_kind == "raises":
                    output = run_armful("status", "--state", engine.state).stdout
                    assert fault in output
                # The decision that failed had counted itself, and that is undone.
                assert failing.run_lease() == 2
                device = engine.read_devices()[fault_kind]
                assert (device["fault"], device["steps"]) == ("", failing.sent_count)
        assert engine.read_output().count("policy failed") == len(FAULTS)


def test_a_plugin_that_is_missing_at_restart_keeps_its_state_and_resumes(tmp_path, mosquitto):
    site = Site(tmp_path)
    site.install("mine", make_plugin_source("mine"))
    config = format_app("mine") + format_app("fixed", "doors", "")
    engine = Engine(tmp_path, mosquitto.url, config, env=site.env)
    with engine, Camera(mosquitto.port) as camera, Camera(mosquitto.port, "d2", "doors") as door:
        assert [camera.connect().run_lease(), camera.run_lease()] == [2, 3]
        engine.stop()
        saved = read_saved_state(engine)

        site.install("mine", "import absent_library")
        engine.start()
        camera.run_lease(), camera.run_lease()
        assert camera.decision["arms"] == ["b"]
        assert door.send_hello()["arms"] == ["a"]
        device = engine.read_devices()["d1"]
        assert "absent_library" in device["fault"]
        assert device["steps"] == camera.sent_count
        engine.stop()
        assert read_saved_state(engine) == saved

        site.install("mine", make_plugin_source("mine"))
        engine.start()
        assert camera.run_lease() == 4
        assert engine.read_devices()["d1"]["fault"] == ""


def test_a_policy_file_survives_a_restart_and_changes_only_at_a_valid_reload(tmp_path, mosquitto):
    file, config = tmp_path / "mine.py", format_app("./mine.py:Mine")
    file.write_text(COUNTING_POLICY)
    with Engine(tmp_path, mosquitto.url, config) as engine, Camera(mosquitto.port) as camera:
        assert camera.connect().run_lease() == 2
        engine.kill()
        engine.start()
        assert camera.run_lease() == 3
        file.write_text("def f(:")
        assert camera.run_lease() == 4
        engine.reload(config)
        assert "SyntaxError" in engine.read_output()
        file.write_text(COUNTING_POLICY.replace("+= 1", "+= 10"))
        assert camera.run_lease() == 5
        engine.reload(config)
        assert camera.run_lease() == 15

        (tmp_path / "next.py").write_text("undefined_name")
        engine.reload(format_app("next.py:Mine", params="first = 2"))
        assert "next.py, line 1" in engine.read_output()
        assert camera.run_lease() == 25
        (tmp_path / "next.py").write_text(COUNTING_POLICY)
        engine.reload(format_app("next.py:Mine", params="first = 2"))
        assert camera.await_decision() == 1
        assert camera.decision["arms"] == ["c"]


def test_no_message_can_name_code(tmp_path, mosquitto):
    (tmp_path / "injected.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\n{COUNTING_POLICY}"
    )
    injected = "injected.py:Mine"
    with Engine(tmp_path, mosquitto.url, format_app("fixed", params=""), cwd=tmp_path) as engine:
        with RawMqttDevice(mosquitto.port, injected) as device:
            decision = device.send_hello(policy=injected, arms=[injected])
            device.send("loss", make_loss_event(0, decision, policy=injected))
            device.receive("ack")
        with RawMqttDevice(mosquitto.port, app=injected) as unknown_app_device:
            unknown_app_device.send("hello", {})
            assert unknown_app_device.receive("error")["code"] == "unknown_app"
        assert engine.read_devices()[injected]["policy"] == "fixed"
    assert not (tmp_path / "ran").exists()


def test_a_hanging_policy_delays_no_other_app_and_does_not_block_sigterm(tmp_path, mosquitto):
    (tmp_path / "faulty.py").write_text(FAULTY_POLICY)
    config = "[service]\npolicy_timeout = 3600\n" + format_app("faulty.py:Faulty", "doors")
    config += format_app("faulty.py:Faulty", params='fault_kind = "hangs"')
    engine = Engine(tmp_path, mosquitto.url, config)
    with engine, Camera(mosquitto.port) as camera, Camera(mosquitto.port, "d2", "doors") as door:
        camera.connect().send_lease(loss=1)
        wait_until((tmp_path / "faulty.py.entered").exists)
        assert [door.connect().run_lease(), door.run_lease()] == [2, 3]
        workers = psutil.Process(engine.process.pid).children()
        assert len(workers) == 2
        engine.process.terminate()
        assert engine.process.wait(30) == 0
        assert not any(worker.is_running() for worker in workers)

        # The event was not acknowledged, so it is delivered again and counted once.
        (tmp_path / "faulty.py.released").touch()
        engine.start()
        assert camera.await_decision() == 2
        assert engine.read_devices()["d1"]["loss"] == 1


@pytest.mark.parametrize(
    ("fault_kind", "message"),
    [("hangs", "timed out after 2 s"), ("allocates", "exceeded policy_memory_mb = 512")],
)
def test_the_labels_of_a_call_that_was_stopped_are_delivered_again(
    tmp_path, mosquitto, fault_kind, message
):
    (tmp_path / "faulty.py").write_text(FAULTY_POLICY)
    config = "[service]\npolicy_timeout = 2\npolicy_memory_mb = 512\n"
    config += format_app("faulty.py:Faulty", params=f'fault_kind = "{fault_kind}"')
    with Engine(tmp_path, mosquitto.url, config) as engine, Camera(mosquitto.port) as camera:
        camera.connect().run_lease(loss=1)
        assert message in engine.read_devices()["d1"]["fault"]
        (tmp_path / "faulty.py.released").touch()
        assert camera.run_lease(loss=0) == 2
        device = engine.read_devices()["d1"]
        assert (device["fault"], device["why"]) == ("", "total loss 1")


def test_a_suspended_policy_is_reported_in_status(tmp_path, mosquitto):
    (tmp_path / "faulty.py").write_text(FAULTY_POLICY)
    config = format_app("faulty.py:Faulty", params='fault_kind = "crashes"')
    with Engine(tmp_path, mosquitto.url, config) as engine, ExitStack() as stack:
        cameras = [stack.enter_context(Camera(mosquitto.port, name)).connect() for name in "xyz"]
        for camera in cameras:
            camera.run_lease(loss=1)
        wait_until(lambda: (health := read_health(engine.state)) and health.problems)
        output = run_armful("status", "--state", engine.state).stdout
        assert "of app 'cams' is suspended after 3 consecutive failures" in output


OBSERVERS = """
import json, threading
from armful import hookimpl

def record(committed):
    line = [[event.seq for event in committed.events], len(committed.decisions), committed.cost]
    with open(__file__ + ".log", "a") as log:
        print(json.dumps(line), file=log)

@hookimpl
def armful_observers():
    return [lambda committed: 1 / 0, lambda committed: threading.Event().wait(), record]
"""


@pytest.fixture
def model_server(tmp_path):
    (directory := tmp_path / "published").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield directory, f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def test_observers_receive_each_commit_and_none_can_stop_another(tmp_path, mosquitto):
    site = Site(tmp_path)
    site.install("observers", OBSERVERS)
    site.install("raising", OBSERVERS.replace("return [", "return 1 / 0, ["))
    site.install("not-a-list", OBSERVERS.replace("return [", "return record  # ["))
    site.install("mine", make_plugin_source("mine"))
    log = site.directory / "observers.py.log"
    engine = Engine(tmp_path, mosquitto.url, format_app("mine"), env=site.env)
    with engine, Camera(mosquitto.port) as camera:
        assert [camera.connect().run_lease(), camera.run_lease()] == [2, 3]
        wait_until(lambda: log.exists() and log.read_text().count("\n") == 3)
        commits = list(map(json.loads, log.read_text().splitlines()))
        assert commits == [[[], 1, 0], [[0], 1, 1.25], [[1, 2], 1, 0.5]]
        engine.wait_for_output("an observer failed", 3)
        assert engine.read_output().count("a plugin failed") == 2


def test_the_example_observer_downloads_what_is_decided_on(tmp_path, mosquitto, model_server):
    published, url = model_server
    digests = {name: sha256(name.encode()).hexdigest() for name in ("day", "night", "rain")}
    for name in digests:
        (published / name).write_text("tampered" if name == "night" else name)
    arms = [f'{{name = "{n}", uri = "{url}/{n}", sha256 = "{d}"}}' for n, d in digests.items()]
    config = f'[apps.cams]\narms = [{", ".join(arms)}]\npolicy = "fixed"\nparams.arms = "day,night"'
    site, cache = Site(tmp_path), tmp_path / "cache"
    site.install("downloads", (ROOT / "examples" / "download_observer.py").read_text())
    env = {**site.env, "MODEL_CACHE": str(cache), "no_proxy": "*"}
    with (
        Engine(tmp_path, mosquitto.url, config, env=env) as engine,
        RawMqttDevice(mosquitto.port) as device,
    ):
        device.send_hello()
        engine.wait_for_output(f"{url}/night has the SHA-256")
    assert {file.name: file.read_text() for file in cache.iterdir()} == {digests["day"]: "day"}
