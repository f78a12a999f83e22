import asyncio

import pytest

from armful.adapters.dashboard import sessions
from armful.adapters.dashboard.extension import add_dashboard
from armful.adapters.dashboard.security import MAX_FORM_BYTES
from armful.adapters.dashboard.sessions import SessionRegistry
from armful.adapters.operations.service import FleetService
from tests.harness.operations import serve_fleet

RESET = "/command?command=reset&device=yard"
PAGES = ["/", "/models", "/devices", "/device?id=yard", "/changes", RESET, "/rollback?version=1"]


def list_commands(fleet):
    return asyncio.run(fleet.store.list_commands())


def test_every_page_needs_a_session_and_has_a_strict_policy(client):
    for path in [*PAGES, "/sign-in", "/static/main.js", "/device?id=unknown"]:
        policy = client.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
    client.cookies.clear()
    for response in [*map(client.get, PAGES), client.post(RESET), client.post(PAGES[-1])]:
        assert response.status_code == 303 and not response.text
        assert response.headers["location"].startswith("./sign-in")


def test_the_cookie_holds_no_token_and_does_not_open_the_api(client):
    cookie = client.sign_in().headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and client.token not in cookie
    assert client.get("/api/v1/status").status_code == 401
    assert "Secure" in client.sign_in(headers={"X-Forwarded-Proto": "https"}).headers["set-cookie"]


def test_a_session_is_valid_only_for_the_host_that_signed_in(client):
    [(name, secret)] = client.cookies.items()
    headers = {"Cookie": f"{name}={secret}", "Host": f"rebound.test:{client.base_url.port}"}
    assert client.get("/", headers=headers).status_code == 303
    assert client.get("/").status_code == 200


def test_a_form_needs_the_same_origin_and_this_sessions_csrf_token(client, fleet):
    earlier_fields = client.read_hidden_fields(RESET)
    client.sign_in()
    fields = client.read_hidden_fields(RESET)
    for data, headers in [
        (fields | {"csrf_token": ""}, {}),
        (fields | {"csrf_token": "é"}, {}),
        (earlier_fields, {}),
        (fields, {"Origin": "http://other.test"}),
        (fields, {"Origin": "null"}),
        (fields, {"Sec-Fetch-Site": "same-site"}),
    ]:
        for path in (RESET, "/rollback?version=1", "/sign-out"):
            assert client.post(path, data=data, headers=headers).status_code == 403
    assert client.sign_in(headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert not list_commands(fleet)
    assert client.post(RESET, data=fields, headers={"Origin": client.url}).status_code == 200
    assert len(list_commands(fleet)) == 1


def test_roles_limit_what_a_session_can_do(client, fleet):
    response = client.create_user("label").sign_in()
    assert response.status_code == 403 and "needs read or admin" in response.text
    (reader := client.create_user("read")).sign_in()
    assert "Reset" not in reader.read_text("/device?id=yard")
    fields = reader.read_hidden_fields("/")
    for path in (RESET, "/rollback?version=1"):
        assert "needs admin" in reader.read_text(path, 403)
        assert reader.post(path, data=fields).status_code == 403
    assert not list_commands(fleet)


def test_revoking_the_token_or_signing_out_ends_a_session(client):
    (reader := client.create_user("read")).sign_in()
    client.api.delete("/tokens/read").raise_for_status()
    client.create_user("read")
    assert reader.get("/").status_code == 303
    cookies = dict(client.cookies)
    client.post("/sign-out", data=client.read_hidden_fields("/"))
    assert not client.cookies
    client.cookies.update(cookies)
    assert client.get("/").status_code == 303


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("devices?search=a%20b", "./devices?search=a%20b"),
        ("//other.test/", "./"),
        ("https://other.test", "./"),
        ("a?\r\nSet-Cookie: a=b", "./"),
    ],
)
def test_sign_in_returns_only_to_a_page_of_the_dashboard(client, target, expected):
    assert client.sign_in(params={"next": target}).headers["location"] == expected


def test_bad_sign_in_forms_get_a_message(client):
    for content in (b"", b"token=wrong", b"\xff\xfe=%ff"):
        assert "unknown or revoked" in client.post("/sign-in", content=content).text
    assert client.post("/sign-in", content=b"a" * (MAX_FORM_BYTES + 1)).status_code == 413
    assert client.post("/sign-in", data={"token": f" {client.token}\n"}).status_code == 303


def test_another_worker_accepts_the_session(client, fleet):
    with serve_fleet(fleet, extensions=[add_dashboard]) as (url, _):
        assert client.get(url, headers={"Host": client.base_url.netloc}).status_code == 200


def test_sessions_expire_and_their_number_is_bounded(fleet, monkeypatch):
    def create_registry(token):
        return SessionRegistry(FleetService(fleet.store, fleet.location, environment_token=token))

    async def check_sessions():
        registry = create_registry("old")
        secrets = [await registry.create_session("old", "host") for _ in range(3)]
        records = [await registry.authenticate(secret, "host") for secret in secrets]
        assert list(map(bool, records)) == [False, True, True]
        assert not await create_registry("rotated").authenticate(secrets[-1], "host")
        monkeypatch.setattr(sessions, "SESSION_LIFETIME_SECONDS", 0)
        assert not await registry.authenticate(await registry.create_session("old", "host"), "host")

    monkeypatch.setattr(sessions, "MAX_SESSIONS_PER_TOKEN", 2)
    asyncio.run(check_sessions())
