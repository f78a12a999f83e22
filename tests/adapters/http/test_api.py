"""The API over real HTTP on loopback: roles, tokens, limits, TLS, metrics and the schema."""

import asyncio
import http.client
import re
import ssl
import stat
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from armful import ArmfulError
from armful.adapters.http import MAX_BODY_BYTES, fleet_metrics
from armful.adapters.http.server import serve_http, serve_metrics
from tests.harness.operations import FLEET_CONFIG, create_client, run_command, serve_fleet
from tests.harness.processes import find_free_port, require_program

READ, LABEL, ADMIN = {"read", "admin"}, {"label", "admin"}, {"admin"}
ROUTES = {
    "GET /openapi.json": (READ | LABEL, {}),
    "GET /engine": (READ, {}),
    "GET /apps": (READ, {}),
    "GET /devices": (READ, {}),
    "GET /apps/{app}/devices": (READ, {}),
    "GET /apps/{app}/devices/{device}": (READ, {}),
    "GET /apps/{app}/devices/{device}/timeline": (READ, {}),
    "GET /apps/{app}/arms": (READ, {}),
    "GET /apps/{app}/savings": (READ, {}),
    "GET /apps/{app}/series": (READ, {}),
    "POST /apps/{app}/labels": (LABEL, {"json": [{"prediction_id": "p", "label": 1}]}),
    "POST /apps/{app}/commands": (ADMIN, {"json": {"command": "reset", "device": "yard"}}),
    "GET /config": (READ, {}),
    "PUT /config": (ADMIN, {"content": FLEET_CONFIG + "budget = 9"}),
    "POST /config/rollback": (ADMIN, {"json": {}}),
    "GET /changes": (READ, {}),
    "GET /tokens": (ADMIN, {}),
    "POST /tokens": (ADMIN, {"json": {"name": "new", "role": "read"}}),
    "DELETE /tokens/{name}": (ADMIN, {}),
    "GET /history": (ADMIN, {}),
    "GET /backup": (ADMIN, {}),
}


@pytest.fixture
def server(fleet):
    with serve_fleet(fleet) as (url, token):
        yield url, token


@pytest.fixture
def admin(server):
    with create_client(*server) as client:
        yield client


def create_token(admin, name, role):
    return admin.post("/tokens", json={"name": name, "role": role}).json()["token"]


def test_every_route_needs_a_token_of_the_right_role(server, admin):
    paths = admin.get("/openapi.json").json()["paths"]
    documented = {f"{method.upper()} {path[7:]}" for path in paths for method in paths[path]}
    assert documented == set(ROUTES)
    docs = (Path(__file__).parents[3] / "docs/api.md").read_text()
    assert set(re.findall(r"`((?:GET|PUT|POST|DELETE) /\S+)`", docs)) == set(ROUTES)
    tokens = {role: create_token(admin, f"{role}-token", role) for role in sorted(READ | LABEL)}
    for role, token in {"none": None, "unknown": "armful_unknown", **tokens}.items():
        with create_client(server[0], token) as client:
            for route, (allowed_roles, body) in ROUTES.items():
                method, path = route.format(app="cams", device="yard", name="new").split()
                expected = 200 if role in allowed_roles else 403 if role in tokens else 401
                assert client.request(method, path, **body).status_code == expected, (role, route)
    changes = admin.get("/changes", params={"limit": 5}).json()
    assert {change["actor"] for change in changes} == {"admin-token"}


def test_an_unauthenticated_request_learns_nothing_from_errors(server):
    with create_client(server[0]) as client:
        for method, path in (("GET", "/no"), ("PUT", "/apps"), ("GET", "/apps/no/arms?since=x")):
            response = client.request(method, path, content=b"{")
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_tokens_are_stored_as_hashes_and_revoked_at_once(fleet, server, admin, capfd):
    token = create_token(admin, "grafana", "read")
    assert admin.post("/tokens", json={"name": "grafana", "role": "read"}).status_code == 409
    assert [each["name"] for each in admin.get("/tokens").json()] == ["initial", "grafana"]
    with create_client(server[0], token) as client:
        assert client.get("/apps", params={"token": token}).status_code == 200
        admin.delete("/tokens/grafana")
        assert client.get("/apps").status_code == 401
    documents = asyncio.run(fleet.store.list_documents(""))
    stored = "".join(zlib.decompress(each.body).decode() for each in documents)
    assert "initial" in stored
    for secret in (token, server[1]):
        assert secret not in stored + "".join(capfd.readouterr())
    assert stat.S_IMODE((fleet.directory / "api-token").stat().st_mode) == 0o600


def test_a_revoked_initial_token_is_not_recreated(fleet):
    with serve_fleet(fleet) as (url, token), create_client(url, token) as client:
        assert url.startswith("http://127.0.0.1:")
        client.delete("/tokens/initial")
    with serve_fleet(fleet) as (url, token), create_client(url, token) as client:
        assert client.get("/apps").status_code == 401


def test_the_environment_token_is_an_admin_and_is_not_stored(fleet, monkeypatch):
    monkeypatch.setenv("ARMFUL_API_TOKEN", "from-the-environment\n")
    with (
        serve_http(0, fleet.location, None, CollectorRegistry()) as url,
        create_client(url, "from-the-environment") as client,
    ):
        assert client.get("/tokens").json() == []
    assert not (fleet.directory / "api-token").exists()


def test_limits_and_malformed_requests_get_a_reason(server, admin):
    chunks = (b" " * (1 << 20) for _ in range(17))
    for response, status, reason in (
        (admin.post("/apps/cams/labels", json=[{}] * 10_001), 413, "10,000 labels"),
        (admin.post("/apps/cams/labels", content=chunks), 413, "16 MiB"),
        (admin.post("/apps/cams/labels", content=b"[" * 100_000), 422, "not valid JSON"),
        (admin.post("/apps/cams/labels", json={}), 422, "must be an array"),
        (admin.post("/apps/cam/labels", json=[]), 404, "Did you mean 'cams'"),
        (admin.post("/apps/cams/commands", json={"command": "pn"}), 422, "command"),
        (admin.get("/devices", params={"limit": 1001}), 422, "1000"),
    ):
        assert response.status_code == status and reason in response.json()["detail"]
    connection = http.client.HTTPConnection(server[0].removeprefix("http://"), timeout=60)
    headers = {"Authorization": f"Bearer {server[1]}", "Content-Length": str(MAX_BODY_BYTES + 1)}
    connection.request("PUT", "/api/v1/config", headers=headers)
    assert connection.getresponse().status == 413, "refused before any of the body is sent"
    connection.close()


def test_a_nan_spoils_only_its_own_item(admin):
    body = b'[{"prediction_id": "a", "loss": NaN}, {"prediction_id": "b", "loss": 0}]'
    answer = admin.post("/apps/cams/labels", content=body).json()
    assert answer["counts"] == {"invalid": 1, "pending": 1}


def test_tls_is_verified(fleet, tmp_path, monkeypatch, capsys):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = [require_program("openssl"), "req", "-x509", "-newkey", "ec", "-nodes", "-days", "2"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-subj", "/CN=armful", "-out", cert]
    command += ["-keyout", key, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, check=True, capture_output=True)
    with serve_fleet(fleet, tls_cert_file=cert, tls_key_file=key) as (url, token):
        with create_client(url, token, ssl.create_default_context(cafile=cert)) as client:
            assert url.startswith("https") and client.get("/apps").status_code == 200
        monkeypatch.setenv("ARMFUL_API_TOKEN", token)
        assert "ARMFUL_API_CA_FILE" in run_command(capsys, "status", "--server", url).code
        monkeypatch.setenv("ARMFUL_API_CA_FILE", str(cert))
        assert "porch-1" in run_command(capsys, "status", "--server", url).stdout
    with pytest.raises(ArmfulError, match="PEM"), serve_fleet(fleet, tls_cert_file=key):
        pass


def test_the_metrics_listener_has_bounded_metrics_and_no_api(fleet, monkeypatch):
    monkeypatch.setattr(fleet_metrics, "MAX_ARM_COUNT", 2)
    monkeypatch.setattr(fleet_metrics, "MAX_SEGMENT_COUNT", 1)
    port, health = find_free_port(), SimpleNamespace(problems=["no broker"])
    with (
        serve_metrics(port, fleet.location, lambda: health, CollectorRegistry()),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        response = client.get("/health")
        assert (response.status_code, response.text) == (503, "no broker\n")
        assert client.get("/api/v1/apps").status_code == 404
        families = text_string_to_metric_families(client.get("/metrics").text)
        with pytest.raises(ArmfulError, match="free PORT"):
            serve_metrics(port, fleet.location, None, None).__enter__()
    samples = {family.name: family.samples for family in families}
    savings = asyncio.run(fleet.service.get_savings("cams")).savings
    assert [each.value for each in samples["armful_savings"]] == [savings.estimate]
    assert {each.labels["arm"] for each in samples["armful_arm_devices"]} == {"general", "day"}
    assert len(samples["armful_arm_loss_difference"]) == 3  # overall, one context, one group


def test_an_extension_is_mounted_beside_the_api(fleet):
    def mount_page(application, service):
        @application.get("/page")
        async def get_page(token: str):
            return (await service.authenticate(token)).role

    with serve_fleet(fleet, extensions=[mount_page]) as (url, token), create_client(url) as client:
        assert client.get(f"{url}/page", params={"token": token}).json() == "admin"


def test_schemathesis_finds_no_departure_from_the_openapi_document(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.app" = "cams"\n"path.device" = "yard"\n"path.name" = "absent"\n'
    )
    # A schema cannot say which TOML is valid, and a bad label gets a reason within a 200.
    excluded = "positive_data_acceptance,negative_data_rejection"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server[0]}/api/v1/openapi.json"]
    command += ["--header", f"Authorization: Bearer {server[1]}", "--exclude-checks", excluded]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "8", "--seed", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
