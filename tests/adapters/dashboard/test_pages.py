import asyncio
import json
import re
from urllib.parse import unquote

import pytest

from armful.adapters.dashboard.formatting import format_amount, format_loss
from armful.adapters.operations.service import FleetService
from armful.engine.ports import StoreUnavailableError
from tests.harness.operations import FLEET_CONFIG, make_change


def read_chart(client, path, name):
    return json.loads(
        re.search(f"id=\"{name}-chart\".*?data-chart='(.*?)'", client.get(path).text)[1]
    )


def list_device_ids(client, query):
    page = client.get(f"/devices?{query}").text
    return [unquote(each) for each in re.findall(r'href="\./device\?[^"]*id=([^"]*)"', page)]


def apply_config(fleet, config):
    asyncio.run(fleet.service.apply_config(config.encode()))


def test_the_overview_agrees_with_the_api(client):
    report = client.api.get("/apps/cams/savings").json()
    estimate, half_width = report["savings"]["estimate"], report["savings"]["ci95"]
    text = client.read_text("/")
    low, high = format_amount(estimate - half_width), format_amount(estimate + half_width)
    assert f"95% interval: {low} to {high}" in text
    assert "A model failed to load on 1 device" in text and "No engine is serving" in text
    series = read_chart(client, "/", "cost")["series"]
    assert [each["name"] for each in series] == ["Loss", "Downloads", "Feedback"]
    assert sum(sum(each["values"]) for each in series) == pytest.approx(report["totals"]["cost"])
    assert "No estimate" in client.read_text("/?since=3d&until=2d")


def test_the_models_page_shows_which_arm_is_best_where(client):
    arms = {arm["name"]: arm for arm in client.api.get("/apps/cams/arms").json()["arms"]}
    text = client.read_text("/models")
    for name in ("day", "night"):
        assert f"{format_loss(arms[name]['by_context'][name]['difference'], True)} ★" in text
    assert f"Candidates for retirement broken : {arms['broken']['retirement_reason']}" in text
    assert "failed on 1" in text
    [series] = read_chart(client, "/models", "share")["series"]
    assert series["name"] == "day" and 1 in series["values"]


def test_devices_are_filtered_sorted_and_paged(client, fleet):
    assert list_device_ids(client, "") == ["yard", "..", "porch-1", "porch-2", "attic"]
    assert list_device_ids(client, "search=+PORCH&sort=device&order=desc") == ["porch-2", "porch-1"]
    assert list_device_ids(client, "group=indoor&state=&arm=") == [".."]
    assert list_device_ids(client, "state=retired") == ["attic"]
    assert "No device matches" in client.read_text("/devices?arm=spare")
    asyncio.run(fleet.store.commit([make_change(f"unit-{index:02}") for index in range(60)]))
    assert "1–50 of 60" in client.read_text("/devices?search=unit")
    assert list_device_ids(client, "search=unit&offset=50") == [f"unit-{i}" for i in range(50, 60)]


def test_a_device_page_opens_in_every_state(client):
    assert "cannot load broken" in client.read_text("/device?id=yard")
    assert "An operator retired this device" in client.read_text("/device?id=attic")
    assert "group indoor" in client.read_text("/device?id=..")


@pytest.mark.parametrize(
    ("path", "status_code", "message"),
    [
        ("/?since=yesterday", 422, "since must be an age"),
        ("/models?app=cam", 404, "no app 'cam'"),
        ("/devices?sort=size", 422, "sort:"),
        ("/device?id=yar", 404, "no device 'yar'"),
        ("/command?command=pin&device=line-1&app=cascade", 409, "has no arms to pin"),
        ("/rollback?version=9", 404, "no config version 9"),
    ],
)
def test_a_bad_url_gets_a_page_that_names_the_cause(client, path, status_code, message):
    assert message in client.read_text(path, status_code)


def test_an_unavailable_store_gives_a_page_that_retries(client, monkeypatch):
    async def fail(_):
        raise StoreUnavailableError("The store is offline.")

    monkeypatch.setattr(FleetService, "get_status", fail)
    response = client.get("/")
    assert response.status_code == 503
    assert "The store is offline." in response.text and "data-live" in response.text


def test_a_reset_reaches_only_the_devices_that_were_confirmed(client, fleet):
    path = "/command?command=reset&device=porch-*"
    assert "Reset 2 devices? This erases" in client.read_text(path)
    fields = client.read_hidden_fields(path)
    asyncio.run(fleet.store.commit([make_change("porch-3")]))
    assert "matching devices have changed" in client.post(path, data=fields).text
    assert not asyncio.run(fleet.store.list_commands())
    assert "3 queued" in client.post(path, data=client.read_hidden_fields(path)).text
    assert "initial reset cams 3 matching porch-*" in client.read_text("/changes")


def test_a_pin_reports_devices_that_cannot_host_it(client):
    path = "/command?command=pin&device=*&group=outdoor"
    fields = client.read_hidden_fields(path)
    response = client.post(path, data=fields | {"arm": ["general", "night", "day"]})
    assert response.status_code == 422 and response.text.count("checked") == 3
    assert "1 queued, 2 rejected" in client.post(path, data=fields | {"arm": "night"}).text


def test_a_rollback_is_refused_if_the_config_changed_after_its_preview(client, fleet):
    apply_config(fleet, FLEET_CONFIG.replace('"spare"', '"second"'))
    path = "/rollback?version=1"
    assert "removed cams arms.second" in client.read_text(path)
    fields = client.read_hidden_fields(path)
    apply_config(fleet, FLEET_CONFIG.replace('"spare"', '"third"'))
    assert client.post(path, data=fields).status_code == 409
    assert client.post(path, data=client.read_hidden_fields(path)).status_code == 303
    assert "Version 4" in client.read_text("/changes") and "spare" in client.read_text("/models")
    markers = read_chart(client, "/", "cost")["markers"]
    assert [label for _, label in markers] == ["config 2", "config 3", "config 4"]


def test_an_app_that_left_the_config_is_still_listed(client, fleet):
    apply_config(fleet, '[apps.other]\narms = ["a", "b"]')
    assert "Connect your first device" in client.read_text("/")
    assert "porch-1" in client.read_text("/devices?app=cams")
