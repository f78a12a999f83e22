"""Device lists, reports, time series and timelines."""

import asyncio
import json
import time

import pytest

from armful import ArmfulError
from armful.adapters.operations.errors import ConflictError, NotFoundError
from armful.adapters.operations.periods import Period, parse_period
from armful.adapters.operations.query_cache import QueryCache
from armful.adapters.operations.records import DeviceQuery
from armful.engine.ports import Entry
from tests.harness.operations import FLEET_CONFIG, make_change, record_labels


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, ["..", "attic", "porch-1", "porch-2", "yard"]),
        ({"sort": "trouble"}, ["yard", "..", "porch-1", "porch-2", "attic"]),
        ({"sort": "mean_loss", "descending": True, "limit": 1}, ["yard"]),
        ({"device": "porch-*"}, ["porch-1", "porch-2"]),
        ({"device": "porch-1", "group": "outdoor"}, ["porch-1"]),
        ({"group": "outdoor", "offset": 2}, ["yard"]),
        ({"search": " GPU"}, ["porch-1"]),
        ({"search": "load_failed"}, ["yard"]),
        ({"state": "retired"}, ["attic"]),
        ({"arm": "day", "group": "outdoor"}, ["porch-1", "yard"]),
    ],
)
async def test_devices_are_filtered_sorted_and_paged(fleet, query, expected):
    page = await fleet.service.list_devices(DeviceQuery(app="cams", **query))
    assert [device.device for device in page.devices] == expected


async def test_an_id_that_looks_like_a_glob_selects_only_itself(fleet):
    await fleet.store.commit([make_change("porch-[12]")])
    page = await fleet.service.list_devices(DeviceQuery(device="porch-[12]"))
    assert [device.device for device in page.devices] == ["porch-[12]"]


@pytest.mark.parametrize(
    ("query", "suggestion"),
    [({"app": "cam"}, "cams"), ({"device": "yrad"}, "yard"), ({"group": "outdor"}, "outdoor")],
)
async def test_an_unknown_name_gets_a_suggestion(fleet, query, suggestion):
    with pytest.raises(NotFoundError, match=f"Did you mean '{suggestion}'"):
        await fleet.service.list_devices(DeviceQuery(**query))


async def test_status_counts_unlabelled_traffic(fleet):
    cams, cascade = (await fleet.service.get_status()).apps
    assert (cams.pick_count, cams.steps, cams.label_coverage) == (500, 40, 0.08)
    assert (cams.fault_counts, cascade.kind) == ({"load_failed": 1}, "staged")
    device = await fleet.service.get_device("cams", "..")
    assert (device.pick_count, device.label_coverage, device.mean_loss) == (100, 0, None)


@pytest.mark.parametrize(
    ("fields", "expected_codes"),
    [
        ({"fault": "ValueError"}, ["policy_fault"]),
        ({"pinned": ["night"], "unloadable": ["night"]}, ["load_failed", "pin_not_met"]),
        ({"pinned": ["day"], "hosted": ["general"]}, []),
        ({"hosted": [], "unserved_count": 3}, ["no_model"]),
        ({"device_fault": "disk full", "shed": 2}, ["device_fault", "events_dropped"]),
        ({"label_error": "the loss was clipped"}, ["label_error"]),
        ({"duplicate_id_time": time.time()}, ["duplicate_id"]),
        ({"duplicate_id_time": time.time() - 7200}, []),
        ({"shed": 2, "retired": True}, []),
    ],
)
async def test_faults_are_named(fleet, fields, expected_codes):
    await fleet.store.commit([make_change("d", **fields)])
    faults = (await fleet.service.get_device("cams", "d")).faults
    assert [fault.code for fault in faults] == expected_codes


async def test_savings_cover_the_true_value_and_need_evidence(fleet):
    savings = (await fleet.service.get_savings("cams")).savings
    assert abs(savings.estimate - 4000 * (0.3 - 0.25)) < savings.ci95 < 200
    earlier = await fleet.service.get_savings("cams", parse_period("2d", "1d"))
    assert earlier.savings.estimate is None and "No step" in earlier.savings.reason
    assert "staged" in (await fleet.service.get_savings("cascade")).savings.reason


async def test_only_an_arm_that_is_best_nowhere_can_be_retired(fleet):
    arms = {arm.name: arm for arm in (await fleet.service.get_arms("cams")).arms}
    assert {name: (arm.state, arm.can_retire) for name, arm in arms.items()} == {
        "general": ("default", False),
        "night": ("rejected", False),
        "day": ("serving", False),
        "broken": ("rejected", True),
        "spare": ("untested", False),
    }
    assert arms["night"].retirement_reason == "it has the lowest loss in context night"
    assert arms["night"].by_context["night"].difference == pytest.approx(-0.2, abs=0.06)
    assert arms["night"].supported_device_count == 1
    day = arms["day"]
    assert (day.device_count, day.shadow_device_count, day.traffic_share) == (3, 1, 1)
    with pytest.raises(ConflictError, match="staged"):
        await fleet.service.get_arms("cascade")


async def test_an_arm_that_is_untested_in_a_major_context_is_kept(fleet):
    error_rates = {"day": {"general": 0.3, "day": 0.1, "spare": 0.9}}
    await fleet.store.commit(
        [make_change("d", metrics=record_labels(time.time(), 900, error_rates))]
    )
    spare = (await fleet.service.get_arms("cams")).arms[-1]
    assert (spare.state, spare.can_retire) == ("rejected", False)
    assert spare.retirement_reason == "too few labels evaluate it in context night"


async def test_a_new_version_does_not_inherit_the_previous_losses(fleet):
    await fleet.service.apply_config(FLEET_CONFIG.replace("broken-1", "broken-2").encode())
    arms = {arm.name: arm for arm in (await fleet.service.get_arms("cams")).arms}
    assert (arms["broken"].state, arms["broken"].can_retire) == ("untested", False)
    assert arms["night"].comparison.label_count == 2000


@pytest.mark.parametrize("period", [Period(), parse_period("30d"), parse_period("1000w")])
async def test_a_time_series_is_regular_and_sums_to_the_totals(fleet, period):
    await fleet.store.commit([make_change("d", metrics=record_labels(time.time() - 9e5, 100))])
    await fleet.store.expire_predictions(time.time())
    series = await fleet.service.get_time_series("cams", period, 50)
    starts = [point.start for point in series.points]
    assert starts == list(range(starts[0], starts[-1] + 1, series.resolution))
    assert len(starts) <= 51
    assert sum(point.totals.label_count for point in series.points) == 2100


def test_periods_accept_ages_dates_and_unix_seconds():
    assert parse_period("2027-01-01", "2027-01-01T02:00+01:00") == (1798761600, 1798765200)
    assert parse_period("1798761600").since == 1798761600
    assert parse_period("1.5h").since == pytest.approx(time.time() - 5400, abs=60)
    for since, until in (("7", None), ("01/02/2027", None), ("1d", "2d")):
        with pytest.raises(ArmfulError, match="since"):
            parse_period(since, until)


async def test_a_timeline_merges_decisions_and_counts_a_resent_event_once(fleet):
    def make_entry(at, kind, body):
        return Entry(at, kind, json.dumps(body).encode())

    step = {"seq": 0, "decision": 2, "served": "general"}
    entries = [
        make_entry(1, "decision", {"id": 1, "arms": ["general"]}),
        make_entry(2, "decision", {"id": 2, "arms": ["general"]}),
        make_entry(3, "pin", ["day"]),
        make_entry(3, "decision", {"id": 3, "arms": ["day", "x"], "serve": {"shadow": ["x"]}}),
        make_entry(4, "loss", step),
        make_entry(5, "loss", [step, {"seq": 1, "decision": 3, "failed": ["day"]}]),
    ]
    await fleet.store.commit([make_change("d", entries=entries)])
    timeline = await fleet.service.get_timeline("cams", "d")
    assert [(s.start, s.end, s.shadow, s.served_by_arm) for s in timeline.spans] == [
        (1, 3, [], {"general": 1}),
        (3, None, ["x"], {}),
    ]
    assert [event.description for event in timeline.events] == [
        "pinned to day",
        "failed to load day",
    ]


async def test_a_slow_query_runs_once_until_the_cache_is_cleared():
    cache, calls = QueryCache(), []

    async def compute():
        calls.append(None)
        await asyncio.sleep(0.2)
        return len(calls)

    assert await asyncio.gather(cache.get("k", compute), cache.get("k", compute)) == [1, 1]
    assert await cache.get("k", compute) == 1
    cache.clear()
    assert await cache.get("k", compute) == 2
