"""The dashboard in Chromium, against `armful serve`, Mosquitto and the real client."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from armful import Device, StagedDevice
from tests.harness.browser import TIMEOUT_MS, launch_browser, sign_in
from tests.harness.live import Engine, Mosquitto
from tests.harness.operations import create_client
from tests.harness.processes import find_free_port

MARKUP = "'\"><img src=x onerror=alert(1)>{{7*7}}&amp;"
CONFIG = f"""
[apps.cams]
arms = ["general", "night", {json.dumps(MARKUP)}]
default_arm = "general"
capacity = 3

[apps.cascade]
kind = "staged"
actions = {{ small = 1, large = 4 }}
cost_weight = 0.02

[apps.unused]
arms = ["a", "b"]
"""

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("dashboard"), find_free_port()
    with (
        Mosquitto(directory) as broker,
        Engine(directory, broker.url, CONFIG, "--http", port) as engine,
    ):
        token = (engine.state / "api-token").read_text().strip()
        url = f"http://127.0.0.1:{port}"
        server = SimpleNamespace(engine=engine, broker=broker, directory=directory, url=url)
        server.token, server.api = token, create_client(url, token)
        for name, group in (("porch", "outdoor"), ("hall", "indoor"), (MARKUP, MARKUP)):
            with open_camera(server, name, group=group) as camera:
                serve_steps(camera, 200)
        serve_rounds(server, 300)
        yield server


@pytest.fixture(scope="module")
def shared_page(server):
    """One tab for all tests, because a new one takes Chromium seconds of CPU time."""
    with launch_browser() as browser:
        page, errors = sign_in(browser, server.url, server.token), []
        assert server.token not in page.url
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda each: "Security Policy" in each.text and errors.append(each.text))
        page.on("request", lambda each: each.url.startswith(server.url) or errors.append(each.url))
        yield page, errors


@pytest.fixture
def page(shared_page):
    """A tab that is signed in. A script error, CSP violation or outside request fails the test."""
    page, errors = shared_page
    errors.clear()
    page.set_viewport_size({"width": 1280, "height": 800})
    yield page
    assert not errors


@contextmanager
def open_camera(server, name, app="cams", **options):
    spool = server.directory / "spools" / name.encode().hex()
    with Device(app, name, broker=server.broker.url, spool=spool, load=str, **options) as camera:
        assert camera.ready(60)
        yield camera


def serve_steps(camera, step_count):
    for step in range(step_count):
        assert camera.fresh(60)
        pick = camera.pick(context=("night", MARKUP)[step % 2])
        camera.report(pick, {arm: 0.6 if arm == "general" else 0.1 for arm in pick.models})
    assert camera.flush(60)


def serve_rounds(server, round_count):
    options = {"broker": server.broker.url, "spool": server.directory / "spools" / "reader"}
    with StagedDevice("cascade", "reader", **options) as device:
        for index in range(round_count):
            assert device.fresh(60)
            round_, is_hard = device.begin(), index % 3 == 0
            for _ in round_:
                round_.saw("hard" if is_hard else "easy")
            device.report(round_, {each: is_hard and each == "small" for each in round_.ran})
        assert device.flush(60)


def test_a_shared_url_opens_after_signing_in_by_keyboard(page, server):
    page.locator("#account-menu summary").press("Enter")
    page.get_by_role("button", name="Sign out").press("Enter")
    expect(page.locator("#sign-in")).to_be_visible()
    page.goto(url := f"{server.url}/devices?app=cams&search=porch")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("form [role=alert]")).to_have_text("The token is unknown or revoked.")
    page.get_by_label("Token").fill(server.token)
    page.keyboard.press("Enter")
    expect(page.locator("#devices tbody th")).to_have_text(["porch"])
    assert page.url == url


def test_names_stay_text_and_every_page_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    device, command = {"id": MARKUP}, {"command": "pin", "device": MARKUP}
    paths = [
        "/models",
        "/devices",
        f"/device?{urlencode(device)}",
        f"/command?{urlencode(command)}",
    ]
    for path in [*paths, "/", "/changes", "/models?app=cascade", "/?app=unused"]:
        assert page.goto(path).ok
        assert path not in paths or MARKUP in page.inner_text("main")
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_charts_work_by_keyboard_and_dragging_selects_a_period(page):
    page.goto("/")
    expect(page.locator("#savings")).to_contain_text("Armful is helping")
    expect(page.locator("canvas")).to_have_count(3)  # no cloud label, so no delay
    chart = page.locator("#traffic-chart")
    chart.press("Home")
    first_count = json.loads(chart.get_attribute("data-chart"))["series"][0]["values"][0]
    expect(chart.locator(".tooltip b")).to_have_text(f"{first_count:,}")
    box = page.locator("#cost-chart .u-over").bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile("since=20.*until=20"))
    page.get_by_role("link", name="Models").click()
    expect(page).to_have_url(re.compile("models.*since=20.*until=20"))


def test_filters_apply_while_typing_and_are_kept_in_the_url(page):
    page.goto("/devices")
    page.keyboard.press("/")
    page.keyboard.type("door")
    expect(page.locator("#devices tbody th")).to_have_text(["hall", "porch"])
    expect(page.locator("#search")).to_be_focused()
    page.get_by_label("Group", exact=True).select_option("indoor")
    expect(page.locator("#devices tbody th")).to_have_text(["hall"])
    page.reload()
    expect(page.locator("#search")).to_have_value("door")
    expect(page.locator("#devices tbody th")).to_have_text(["hall"])


def test_an_admin_pins_releases_resets_and_retires_a_device(page, server):
    def run_command(command, *arms):
        page.locator(f"#{command}").press("Enter")
        for arm in arms:
            page.get_by_label(arm).press("Space")
        page.locator("#confirm").press("Enter")
        page.get_by_role("link", name="Done").press("Enter")

    with open_camera(server, "gate") as camera:
        serve_steps(camera, 20)
        page.goto("/device?id=gate")
        expect(page.locator("#timeline")).to_contain_text(re.compile(r"[1-9]\d* served"))
        run_command("pin", "night")
        expect(page.locator("#reason")).to_have_text("An operator pinned it to night.")
        assert camera.fresh(60) and camera.pick().arm == "night"
        run_command("release")
        expect(page.locator("h1")).to_have_text("gate ok")
    run_command("reset")
    expect(page.locator("#events")).to_contain_text("learning reset")
    run_command("retire")
    expect(page.locator("h1")).to_have_text("gate retired")
    page.get_by_role("link", name="Changes").click()
    actions = page.locator("#change-log .badge")
    expect(actions).to_contain_text(["retire", "reset", "release", "pin"])


def test_an_admin_rolls_back_a_config(page, server):
    config = CONFIG.replace('["a", "b"]', '["a", "b", "c"]')
    assert server.api.put("/config", content=config).json()["applied"]
    page.goto("/changes")
    page.get_by_role("link", name="Roll back to version 1").click()
    expect(page.locator("#differences")).to_contain_text("arms.c")
    page.locator("#confirm").click()
    expect(page.locator("#version-3")).to_contain_text("in effect")
    assert server.api.get("/config").json()["apps"]["unused"]["arms"] == ["a", "b"]


def test_a_staged_app_shows_its_cost_and_plan(page):
    page.goto("/")
    page.locator("#app-menu summary").click()
    page.get_by_role("link", name="cascade staged").click()
    expect(page.locator("#cost-card .legend li")).to_have_text(["Loss", "Spending"])
    page.get_by_role("link", name="Plans", exact=True).click()
    expect(page.locator("main")).to_contain_text("run small")
    page.get_by_role("link", name="reader").click()
    expect(page.locator("#plan")).to_contain_text("run large")


def test_an_empty_app_shows_code_that_connects_its_first_device(page, server):
    page.goto("/?app=unused")
    model = SimpleNamespace(predict=lambda item: item)
    names = {"BROKER": server.broker.url, "load_model": lambda arm: model, "inputs": [(1, 1)] * 5}
    exec(page.inner_text("#first-device pre"), names)
    expect(page.locator("h1")).to_have_text("Overview")
    expect(page.locator("#traffic-chart canvas")).to_be_visible()


def test_an_open_page_reports_an_outage_and_recovers_after_a_restart(page, server):
    page.goto("/")
    traffic = page.locator(".statistic", has_text="Picks").locator("strong")
    pick_count = int(traffic.inner_text())
    server.engine.kill()
    expect(page.locator("#connection")).to_contain_text("The engine is unreachable")
    expect(traffic).to_have_text(str(pick_count))
    server.engine.start()
    with open_camera(server, "yard") as camera:
        serve_steps(camera, 10)
    expect(traffic).to_have_text(str(pick_count + 10))
    expect(page.locator("#connection")).to_be_hidden()
    expect(page.locator("#traffic-chart canvas")).to_have_count(1)
