"""Model delivery from local HTTP servers and files."""

import hashlib
import os
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from armful import ArmfulError, Model
from armful.adapters.client.model_cache import ModelCache
from armful.adapters.client.model_download import Downloader, TransientDownloadError
from tests.harness.devices import wait_for_decision
from tests.harness.processes import wait_until

CONTENT = bytes(range(256)) * 400
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class ModelHandler(BaseHTTPRequestHandler):
    """Serves `server.content`. Each item of `server.script` overrides one response."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.headers)
        action = server.script.pop(0) if server.script else None
        if isinstance(action, threading.Event):
            action.wait(60)
        content, etag = server.content, f'"{hashlib.sha256(server.content).hexdigest()}"'
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if action == "ignore range" or self.headers.get("If-Range", etag) != etag:
            start = 0
        if isinstance(action, int) or start >= len(content):
            return self.send_error(action or 416)
        is_redirect = isinstance(action, str) and action.startswith(("/", "http", "file"))
        self.send_response(302 if is_redirect else 206 if start else 200)
        headers = {"ETag": etag, "Content-Length": len(content) - start}
        headers |= {"Location": action} if is_redirect else {}
        headers |= (
            {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        )
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if not is_redirect:
            self.wfile.write(content[start : start + 30_000 if action == "cut" else None])
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start(*script):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ModelHandler))
            server.script, server.requests, server.content = list(script), [], CONTENT
            server.url = f"http://127.0.0.1:{server.server_port}"
            server.handle_error = lambda *_: None  # a client may disconnect
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def create_cache(tmp_path, max_bytes=1 << 20, headers=None, timeout=60, model_directory=None):
    downloader = Downloader(headers or {}, timeout)
    return ModelCache(tmp_path / "cache", max_bytes, downloader, model_directory)


def fetch(cache, uri, sha256=SHA256, name="a"):
    return cache.fetch_model(Model(name, uri, sha256), threading.Event())


def get_ranges(server):
    return [request["Range"] for request in server.requests]


def test_a_file_is_downloaded_once_and_again_if_it_is_corrupted(tmp_path, start_server):
    server = start_server()
    path = fetch(create_cache(tmp_path), f"{server.url}/a.onnx?token=1", SHA256.upper())
    assert (path.read_bytes(), path.suffix) == (CONTENT, ".onnx")
    assert fetch(create_cache(tmp_path), f"{server.url}/moved.onnx") == path
    assert len(server.requests) == 1
    path.write_bytes(b"corrupt")
    assert fetch(create_cache(tmp_path), f"{server.url}/a.onnx").read_bytes() == CONTENT


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_a_download_resumes_after_a_disconnect_and_a_restart(tmp_path, start_server, sha256):
    server = start_server("cut", "cut", 503)
    with pytest.raises(TransientDownloadError, match="HTTP 503"):
        fetch(create_cache(tmp_path), server.url, sha256)
    assert fetch(create_cache(tmp_path), server.url, sha256).read_bytes() == CONTENT
    assert get_ranges(server) == [None, "bytes=30000-", "bytes=60000-", "bytes=60000-"]
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize("change", ["ignore range", "new content", "torn", "complete"])
def test_a_partial_file_that_cannot_be_resumed_is_replaced(tmp_path, start_server, change):
    server = start_server("cut", 503, *([change] if change == "ignore range" else []))
    sha256 = None if change == "new content" else SHA256
    with pytest.raises(TransientDownloadError):
        fetch(create_cache(tmp_path), server.url, sha256)
    if change == "new content":
        server.content = CONTENT[::-1]
    elif change != "ignore range":
        partial = next((tmp_path / "cache").glob("*.partial"))
        partial.write_bytes(bytes(30_000) if change == "torn" else CONTENT)
    assert fetch(create_cache(tmp_path), server.url, sha256).read_bytes() == server.content


def test_a_file_that_fails_its_sha256_is_rejected_and_deleted(tmp_path, start_server):
    with pytest.raises(ArmfulError, match="does not match its sha256") as error:
        fetch(create_cache(tmp_path), start_server().url, "0" * 64)
    assert not isinstance(error.value, OSError) and not list((tmp_path / "cache").iterdir())


def test_a_stalled_server_times_out(tmp_path, start_server):
    may_respond = threading.Event()
    with pytest.raises(TransientDownloadError, match="Timeout"):
        fetch(create_cache(tmp_path, timeout=0.1), start_server(may_respond).url)
    may_respond.set()


def test_headers_go_only_to_their_own_origin(tmp_path, start_server):
    other = start_server()
    own = start_server("/same-origin", f"{other.url}/a")
    headers = {own.url: {"Authorization": "Bearer secret\n", "X-Api-Key": "secret"}}
    cache = create_cache(tmp_path, headers=headers)
    assert fetch(cache, own.url).read_bytes() == CONTENT
    fetch(cache, f"{other.url}/direct", None)
    assert [request["Authorization"] for request in own.requests] == ["Bearer secret"] * 2
    assert len(other.requests) == 2 and "secret" not in "".join(map(str, other.requests))


def test_the_cache_evicts_the_least_recently_used_unprotected_file(tmp_path, start_server):
    url, cache = start_server().url, create_cache(tmp_path, max_bytes=int(3.5 * len(CONTENT)))
    cache.protect_models([Model("a", f"{url}/0")])
    paths = []
    for index in range(4):
        paths.append(fetch(cache, f"{url}/{index}", None))
        os.utime(paths[-1], (index, index))
    assert [path.exists() for path in paths] == [True, False, True, True]
    cache.protect_models(Model("a", f"{url}/{index}") for index in range(4))
    with pytest.raises(ArmfulError, match="cache_megabytes"):
        fetch(cache, f"{url}/4", None)


def test_a_file_uri_needs_its_sha256_or_the_model_directory(tmp_path, start_server):
    models, private = tmp_path / "my models", tmp_path / "private.key"
    models.mkdir()
    for path in (models / "a.bin", private):
        path.write_bytes(CONTENT)
    (models / "link").symlink_to(private)
    default, restricted = create_cache(tmp_path), create_cache(tmp_path, model_directory=models)
    for cache, uri, sha256, message in [
        (default, private.as_uri(), None, "needs a sha256"),
        (default, private.as_uri(), "0" * 64, "does not match"),
        (default, models.as_uri(), SHA256, "regular file"),
        (default, start_server(private.as_uri()).url, None, "download failed"),
        (default, "s3://bucket/a", None, "http, https or file"),
        (restricted, private.as_uri(), SHA256, "outside model_directory"),
        (restricted, f"{models.as_uri()}/../private.key", None, "outside model_directory"),
        (restricted, f"{models.as_uri()}/link", None, "outside model_directory"),
    ]:
        with pytest.raises(ArmfulError, match=message):
            fetch(cache, uri, sha256)
    assert not list((tmp_path / "cache").iterdir())
    assert fetch(default, (models / "a.bin").as_uri()).read_bytes() == CONTENT
    assert fetch(restricted, (models / "a.bin").as_uri(), None).read_bytes() == CONTENT


@pytest.mark.parametrize("tail", ["a.%2F..%2F..%2Fx", "a.partial", "..", "a.b/../../x.tar.gz"])
def test_no_text_from_a_decision_becomes_a_path(tmp_path, start_server, tail):
    path = fetch(create_cache(tmp_path), f"{start_server().url}/{tail}", name="../../x")
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]
    assert path.parent == tmp_path / "cache" and path.read_bytes() == CONTENT


def test_the_old_model_serves_until_the_new_one_is_downloaded(
    scripted, create_device, start_server
):
    may_respond = threading.Event()
    server = start_server(None, may_respond)
    scripted.decide("a", models=[{"name": "a", "uri": f"{server.url}/a"}])
    with create_device(load=lambda arm: arm.path.read_bytes()) as device:
        assert device.fresh(60)
        decision = scripted.decide("b", models=[{"name": "b", "uri": server.url, "sha256": SHA256}])
        wait_until(lambda: len(server.requests) == 2)
        assert device.pick().arm == "a"
        may_respond.set()
        wait_for_decision(device, decision)
        assert device.pick().models == {"b": CONTENT}


def test_a_load_that_never_reads_the_path_causes_no_download(scripted, create_device, start_server):
    server = start_server()
    with create_device() as device:
        for arm in "ab":
            models = [{"name": arm, "uri": server.url, "sha256": SHA256}]
            wait_for_decision(device, scripted.decide(arm, models=models))
    assert not server.requests


def test_a_corrupt_local_file_is_not_loaded_even_without_the_path(
    scripted, create_device, tmp_path
):
    (tmp_path / "a.bin").write_bytes(b"corrupt")
    scripted.decide(
        "a", models=[{"name": "a", "uri": (tmp_path / "a.bin").as_uri(), "sha256": SHA256}]
    )
    with create_device() as device:
        assert wait_until(lambda: scripted.get_values("failed"))[0] == ["a"]
        assert device.pick() is None
