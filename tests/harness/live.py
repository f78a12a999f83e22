"""Real brokers, engines and raw MQTT devices on loopback, for tests and benchmarks."""

import asyncio
import getpass
import json
import queue
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from collections import defaultdict
from pathlib import Path

from paho.mqtt import client as paho

from armful.adapters.operations.device_records import build_device_record
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.ports import iter_summaries
from tests.harness.processes import (
    ARMFUL,
    find_free_port,
    is_listening,
    require_program,
    wait_until,
)

CAMERA_CONFIG = """
[apps.cams]
arms = ["tiny", "day", "night", "rain"]
feedback_cost = 1.0
policy = "row"
horizon = 20000
"""


class Process:
    """A program that a test can kill and restart. Its output is appended to the file `log`."""

    def __init__(self, command, log, **options):
        self.command, self.log, self.options = list(map(str, command)), Path(log), options
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def read_output(self):
        return self.log.read_text()

    def wait_for_output(self, text, count=1):
        def has_output():
            assert self.process.poll() is None, self.read_output()
            return self.read_output().count(text) >= count

        wait_until(has_output)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Mosquitto(Process):
    """Mosquitto on a free loopback port, with default settings apart from `settings`."""

    def __init__(self, directory, settings="allow_anonymous true\nset_tcp_nodelay true"):
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        config = directory / f"mosquitto-{self.port}.conf"
        config.write_text(f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n{settings}\n")
        super().__init__([require_program("mosquitto"), "-c", config], config.with_suffix(".log"))

    def start(self):
        super().start()
        wait_until(lambda: is_listening(self.port))
        return self


class Engine(Process):
    """`armful serve` on the broker `url`, or on the embedded broker if `url` is None."""

    def __init__(self, directory, url, config=CAMERA_CONFIG, *arguments, **options):
        self.config, self.state = directory / "armful.toml", directory / "state"
        self.config.write_text(config)
        command = [*ARMFUL, "serve", "--config", self.config, "--state", self.state, *arguments]
        super().__init__(
            command + ["--broker", url] * bool(url), directory / "engine.log", **options
        )

    def start(self, wait=True):
        start_count = self.read_output().count("serving") if self.log.exists() else 0
        super().start()
        if wait:
            self.wait_for_output("serving", start_count + 1)
        return self

    def reload(self, config):
        self.config.write_text(config)
        reload_count = self.read_output().count("] config re")  # "reloaded" or "refused"
        self.process.send_signal(signal.SIGHUP)
        self.wait_for_output("] config re", reload_count + 1)

    def read_summaries(self):
        """Return the stored summary of each device."""

        async def read():
            with SqliteStore(self.state) as store:
                return [summary async for summary in iter_summaries(store)]

        return asyncio.run(read())

    def read_devices(self):
        """Return the records that `status --json` lists, by device id."""
        return {each.device: build_device_record(each) for each in self.read_summaries()}


class RawMqttDevice:
    """A bare MQTT client with no retries. With the id "+", it acts for any number of devices."""

    def __init__(self, port, device="d1", app="cams", prepare=None):
        self.root, self.device = f"armful/{app}", device
        self.received = defaultdict(queue.SimpleQueue)
        for leaf in ("decision", "ack", "error", "subscribed"):
            self.received[leaf]
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self.client.on_connect = self._subscribe
        self.client.on_subscribe = lambda *_: self.received["subscribed"].put(True)
        self.client.on_message = self._on_message
        self.client.reconnect_delay_set(1, 1)
        if prepare:
            prepare(self.client)
        self.client.connect("127.0.0.1", port)
        self.client.loop_start()
        self.receive("subscribed")

    def _subscribe(self, client, *_):
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        leaves = ("decision", "ack", "error")
        client.subscribe([(f"{self.root}/{self.device}/{leaf}", 1) for leaf in leaves])

    def _on_message(self, _client, _data, message):
        *_, device, leaf = message.topic.split("/")
        body = json.loads(message.payload or "null")
        self.received[leaf].put((device, body) if self.device == "+" else body)

    def send(self, leaf, body, device=None):
        payload = body if isinstance(body, bytes) else json.dumps(body)
        return self.client.publish(f"{self.root}/{device or self.device}/{leaf}", payload, qos=1)

    def receive(self, leaf, where=lambda body: True, timeout=60):
        while not where(body := self.received[leaf].get(timeout=timeout)):
            pass
        return body

    def send_hello(self, **fields):
        self.send("hello", fields)
        return self.receive("decision")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()


def make_loss_event(seq, decision, loss=0.25, **fields):
    """Return a loss event for `decision`, which is a decoded decision message."""
    losses = dict.fromkeys(decision["arms"], loss)
    served = decision["active"]
    return {"seq": seq, "decision": decision["id"], "served": served, "losses": losses, **fields}


def fetch_text(port, path):
    """Return the status code and body of an HTTP GET on loopback."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
