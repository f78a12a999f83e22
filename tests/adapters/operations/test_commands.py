"""Device commands, label intake and the change log."""

import time
from math import nan

import pytest

from armful import ArmfulError
from armful.adapters.operations.change_log import append_change
from armful.adapters.operations.errors import TooLargeError
from armful.adapters.operations.records import CommandRequest
from armful.engine.ports import PendingPrediction
from tests.harness.operations import FLEET_CONFIG, make_change


async def submit_command(fleet, command, device, *arms, app="cams", **options):
    request = CommandRequest(command=command, device=device, arms=list(arms), **options)
    result = await fleet.service.submit_command(app, request)
    return {outcome.device: outcome.status for outcome in result.outcomes}


async def test_a_glob_and_a_group_select_active_devices(fleet):
    assert "attic" not in await submit_command(fleet, "reset", "*", dry_run=True)
    assert not await fleet.store.list_commands()
    await submit_command(fleet, "release", "p*", group="outdoor")
    assert [each.device for each in await fleet.store.list_commands()] == ["porch-1", "porch-2"]
    change = (await fleet.service.list_changes())[0]
    assert (change.actor, change.action, change.app) == ("tester", "release", "cams")
    assert change.description == "2 matching p* in group outdoor"


async def test_a_pin_skips_the_devices_that_cannot_host_it(fleet):
    statuses = await submit_command(fleet, "pin", "porch-*", "night")
    assert statuses == {"porch-1": "queued", "porch-2": "rejected"}
    assert [each.device for each in await fleet.store.list_commands()] == ["porch-1"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("porch-2", "general", "day"), {}, "need 17 MB, and its memory_mb is 16"),
        (("yard", "night"), {}, r"requires \['gpu'\]"),
        (("yard", "nihgt"), {}, "Did you mean 'night'"),
        (("yard", "day", "spare", "general"), {}, "capacity is 2"),
        (("yard",), {}, "at least one arm"),
        (("new", "day"), {}, "no device 'new'.*allow-new"),
        (("new-*", "day"), {"allow_new": True}, "exact id"),
        (("a/b", "day"), {"allow_new": True}, "device's id"),
        (("none-*", "day"), {}, "No active device"),
        (("line-1", "small"), {"app": "cascade"}, "staged app"),
    ],
)
async def test_an_invalid_pin_stores_nothing(fleet, arguments, options, message):
    with pytest.raises(ArmfulError, match=message):
        await submit_command(fleet, "pin", *arguments, **options)
    assert not await fleet.store.list_commands()


async def test_each_label_gets_its_own_status_and_the_rest_apply(fleet):
    predictions = [PendingPrediction(id_, time.time() + 3600, b"x") for id_ in ("a", "7")]
    predictions.append(PendingPrediction("old", time.time() - 1, b"x"))
    await fleet.store.commit([make_change("d", predictions=predictions)])
    cases = [
        ({"prediction_id": "a", "label": 1, "reviewer": "ignored"}, "accepted", ""),
        ({"prediction_id": "a", "label": "1"}, "duplicate", ""),
        ({"prediction_id": "a", "label": 2}, "conflict", "different label"),
        ({"prediction_id": 7, "label": None, "losses": {"day": "0.5"}}, "accepted", ""),
        ({"prediction_id": "early", "loss": 0}, "pending", ""),
        ({"prediction_id": "old", "label": 1}, "expired", "label_timeout"),
        ({"prediction_id": "b", "label": nan}, "invalid", "finite"),
        ({"prediction_id": "b", "label": 10**30}, "invalid", "cannot be stored"),
        ({"prediction_id": "b", "label": "x" * 70_000}, "invalid", "at most 65,536 bytes"),
        ({"prediction_id": "b", "label": "\ud800"}, "invalid", "surrogate"),
        ({"prediction_id": "b", "loss": 1.5}, "invalid", "outside loss_range [0, 1]"),
        ({"prediction_id": "b", "losses": {"dya": 0}}, "invalid", "Did you mean 'day'?"),
        ({"prediction_id": "b", "losses": [0]}, "invalid", "must be an object"),
        ({"prediction_id": "b", "label": 1, "loss": 0}, "invalid", "exactly one"),
        ({"prediction_id": "\ud800", "label": 1}, "invalid", "surrogate"),
        ({"label": 1}, "invalid", "prediction_id"),
        ("a,1", "invalid", "must be an object"),
    ]
    answer = await fleet.service.submit_labels("cams", [item for item, _, _ in cases])
    for (item, status, reason), result in zip(cases, answer.results, strict=True):
        assert result.status == status and reason in result.reason, item
    matched = await fleet.store.list_matched_labels(10)
    assert {each.label.prediction_id for each in matched} == {"a", "7"}
    with pytest.raises(TooLargeError, match="10,000"):
        await fleet.service.submit_labels("cams", [{}] * 10_001)


async def test_late_losses_may_name_a_removed_arm_and_a_label_needs_a_loss_function(fleet):
    config = FLEET_CONFIG.replace('"spare",', "").replace('loss = "zero_one"', "")
    await fleet.service.apply_config(config.encode())
    items = [{"prediction_id": "a", "losses": {"spare": 0}}, {"prediction_id": "b", "label": 1}]
    first, second = (await fleet.service.submit_labels("cams", items)).results
    assert first.status == "pending" and "no loss function" in second.reason


async def test_the_change_log_pages_across_documents(fleet):
    for index in range(2, 251):
        await append_change(fleet.store, "tester", "pin", str(index))
    for limit, before, newest, oldest in (
        (1000, None, 250, 1),
        (5, 103, 102, 98),
        (9, 101, 100, 92),
    ):
        changes = await fleet.service.list_changes(limit, before)
        assert [change.id for change in changes] == list(range(newest, oldest - 1, -1))
    assert await fleet.service.list_changes(10, 1) == []
