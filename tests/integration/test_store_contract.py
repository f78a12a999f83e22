"""The contract of the `Store` port, checked on SQLite and on JetStream."""

import random
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from armful.adapters.sqlite.store import SqliteStore
from armful.engine.ports import (
    Label,
    MatchedLabel,
    OperatorCommand,
    PendingPrediction,
    iter_summaries,
)
from tests.harness.cluster import Nats, open_partition_store
from tests.harness.stores import ScriptedDevice, read_device_history

KEY, OTHER_KEY = ("cams", "d1"), ("cams", "d2")
NO_AGE_LIMIT, NO_SIZE_LIMIT = 0.0, 1 << 40


@pytest.fixture(params=["sqlite", pytest.param("jetstream", marks=pytest.mark.cluster)])
async def reopen_store(request, tmp_path):
    """Returns a function that reopens the store with no cached state, as a new engine does."""
    async with AsyncExitStack() as servers, AsyncExitStack() as opened:
        nats = request.param == "jetstream" and servers.enter_context(Nats(tmp_path, partitions=1))

        async def reopen():
            await opened.aclose()
            if not nats:
                return opened.enter_context(SqliteStore(tmp_path / "state", serve=True))
            cluster = await opened.enter_async_context(nats.open(create=True))
            store = await open_partition_store(cluster)
            async for summary in iter_summaries(store):  # an engine loads before it commits
                await store.load((summary.app, summary.device))
            return store

        yield reopen


@pytest.fixture
async def store(reopen_store):
    return await reopen_store()


async def test_an_empty_store(store):
    await store.commit([])
    await store.prune(1e12, 0)
    assert await store.count_devices() == 0
    assert await store.load(KEY) is None and await store.get_summary(KEY) is None
    assert await store.list_summaries(None, 10) == await store.list_commands() == []
    assert await read_device_history(store, KEY) == []


async def test_load_returns_the_last_snapshot_and_only_later_entries(reopen_store):
    device = ScriptedDevice(KEY)
    store = await reopen_store()
    for snapshot in (True, False, False, True, False, False):
        await store.commit([device.build_change(snapshot=snapshot)])
        store = await reopen_store()
        await device.check(store)
    assert len((await store.load(KEY)).tail) == 2
    assert await read_device_history(store, KEY) == device.entries
    assert await store.count_devices() == 1


async def test_names_stay_text_and_pages_cover_each_device_once(store):
    names = ["a", "A", "a.b", "a b", "*", ">", "%", "_", "';--", "é", "e\u0301", "1", "01"]
    keys = [(app, name) for app in ("x", "x.y") for name in names] + [("😀" * 256, "😀" * 256)]
    devices = [ScriptedDevice(key) for key in keys]
    await store.commit([device.build_change() for device in devices])
    for device in devices:
        await device.check(store)
    paged, after = [], None
    while page := await store.list_summaries(after, 4):
        assert len(page) <= 4
        paged += [(each.app, each.device) for each in page]
        after = paged[-1]
        await store.commit([devices[len(paged) % len(devices)].build_change()])
    assert sorted(paged) == sorted(keys) and await store.count_devices() == len(keys)
    assert paged == [(each.app, each.device) async for each in iter_summaries(store)]


async def test_a_change_may_be_far_larger_than_a_message(reopen_store):
    device, store = ScriptedDevice(KEY), await reopen_store()
    await store.commit([device.build_change()])
    await store.commit([device.build_change(size=2_500_000, snapshot=True)])
    await store.commit([device.build_change(size=1_200_000)])
    store = await reopen_store()
    await device.check(store)
    assert await read_device_history(store, KEY) == device.entries
    await store.prune(1e12, 0)
    await device.check(store)


async def test_commands_wait_in_order_until_a_commit_marks_them_done(reopen_store):
    store, device = await reopen_store(), ScriptedDevice(KEY)
    commands = [
        OperatorCommand(*KEY, "pin", ["day"]),
        OperatorCommand(*OTHER_KEY, "reset"),
        OperatorCommand(*KEY, "release"),
    ]
    ids = [await store.submit_command(command) for command in commands]
    store = await reopen_store()
    pin, reset, release = await store.list_commands()
    assert [pin.id, reset.id, release.id] == ids == sorted(set(ids))
    assert (pin.command_type, list(pin.arms), reset.device) == ("pin", ["day"], "d2")
    await store.commit([device.build_change()], [pin])
    assert await store.list_commands() == [reset, release]
    await store.commit([device.build_change()], [reset, release])
    store = await reopen_store()
    assert await store.list_commands() == []
    assert await store.submit_command(commands[0]) > ids[-1]


async def test_pruning_retains_history_within_the_limits(store):
    device = ScriptedDevice(KEY)
    for at in range(100, 110):
        await store.commit([device.build_change(at, checkpoint=at % 3 == 0)])
    await store.prune(100, NO_SIZE_LIMIT)
    assert await read_device_history(store, KEY) == device.entries


async def test_pruning_by_age_cuts_near_the_limit_and_retains_recent_devices(store):
    old, recent = ScriptedDevice(KEY), ScriptedDevice(OTHER_KEY)
    for at in range(100):
        changes = [old.build_change(at, checkpoint=at % 10 == 0)]
        await store.commit(changes + ([recent.build_change(at)] if at >= 60 else []))
    for before in (25, 55):
        await store.prune(before, NO_SIZE_LIMIT)
        assert abs((await old.check(store))[0].timestamp - before) <= 10
        assert await recent.check(store) == recent.entries


async def test_pruning_by_size_drops_the_oldest(store):
    devices = [ScriptedDevice(("cams", f"d{index}")) for index in range(3)]
    for at in range(100):
        await store.commit(
            [each.build_change(at, size=2000, checkpoint=at % 5 == 0) for each in devices]
        )
    await store.prune(NO_AGE_LIMIT, 200_000)
    retained = [entry for each in devices for entry in await each.check(store)]
    assert 100_000 < sum(len(entry.payload) for entry in retained) < 250_000


async def test_a_device_survives_the_pruning_of_all_its_history(reopen_store):
    store, device = await reopen_store(), ScriptedDevice(KEY)
    for snapshot in (True, False, True, False):
        await store.commit([device.build_change(snapshot=snapshot)])
    for _ in range(2):
        await store.prune(1e12, 0)
        assert [entry.kind for entry in await device.check(store)] == ["checkpoint", "loss"]
        store = await reopen_store()
    await device.check(store)
    await store.commit([device.build_change(snapshot=True)])
    await store.prune(1e12, 0)
    assert len(await device.check(store)) == 1


@pytest.mark.parametrize("seed", range(2))
async def test_any_mix_of_commits_prunes_and_restarts(reopen_store, seed):
    rng, store = random.Random(seed), await reopen_store()
    devices = [ScriptedDevice(("cams", f"d{index}")) for index in range(4)]
    for at in range(120):
        changes = [
            each.build_change(at, rng.randrange(500), rng.random() < 0.3, rng.random() < 0.1)
            for each in rng.sample(devices, rng.randint(1, 4))
        ]
        await store.commit(changes)
        if rng.random() < 0.15:
            await store.prune(at - rng.randrange(60), rng.choice([0, 5000, 30_000, NO_SIZE_LIMIT]))
        if rng.random() < 0.08:
            store = await reopen_store()
            for each in devices:
                if each.entries:
                    await each.check(store)
    for each in devices:
        await each.check(store)


def build_predictions(*prediction_ids, expires_at=100.0):
    return [PendingPrediction(each, expires_at, each.encode()) for each in prediction_ids]


async def list_matched_ids(store):
    return sorted(each.label.prediction_id for each in await store.list_matched_labels(100))


async def test_summaries_can_be_listed_by_app(store):
    keys = [(app, device) for app in ("a", "b", "b.c") for device in ("1", "2", "3")]
    await store.commit([ScriptedDevice(key).build_change() for key in keys])
    assert sorted([each.device async for each in iter_summaries(store, "b")]) == ["1", "2", "3"]
    first_page = await store.list_summaries(None, 2, "b")
    second_page = await store.list_summaries(("b", first_page[-1].device), 2, "b")
    assert [each.app for each in first_page + second_page] == ["b"] * 3


async def test_a_label_is_matched_once_in_either_order(reopen_store):
    store, device = await reopen_store(), ScriptedDevice(KEY)
    await store.commit([replace(device.build_change(), predictions=build_predictions("p1", "p2"))])
    labels = [Label("p1", "cat"), Label("p3", loss=0.5), Label("p1", "cat"), Label("p1", "dog")]
    outcomes = await store.submit_labels("cams", labels, 1.0, 100.0)
    assert outcomes == ["accepted", "pending", "duplicate", "conflict"]
    assert await store.submit_labels("other", [Label("p2", 1)], 1.0, 100.0) == ["pending"]
    store = await reopen_store()
    assert await store.list_matched_labels(10) == [MatchedLabel(*KEY, b"p1", labels[0])]

    change = replace(
        device.build_change(), predictions=build_predictions("p3"), applied_labels=["p1"]
    )
    await store.commit([change])
    store = await reopen_store()
    assert await store.list_matched_labels(10) == [MatchedLabel(*KEY, b"p3", labels[1])]

    await store.commit([replace(device.build_change(), predictions=build_predictions("p1"))])
    outcomes = await store.submit_labels("cams", [labels[0], labels[3]], 2.0, 100.0)
    assert outcomes == ["duplicate", "conflict"]
    assert await list_matched_ids(store) == ["p3"]


async def test_one_apps_unapplied_labels_do_not_hide_another_apps(store):
    for app in ("a", "b"):
        predictions = build_predictions("p1", "p2", "p3")
        await store.commit(
            [replace(ScriptedDevice((app, "d1")).build_change(), predictions=predictions)]
        )
        await store.submit_labels(app, [Label(each, 1) for each in ("p1", "p2", "p3")], 1.0, 100.0)
    assert sorted(each.app for each in await store.list_matched_labels(2)) == ["a", "a", "b", "b"]


async def test_equal_labels_of_different_types_are_duplicates(store):
    labels = [Label("p", 1), Label("p", "1"), Label("p", 1.0), Label("p", loss=1.0)]
    outcomes = await store.submit_labels("cams", labels, 1.0, 100.0)
    assert outcomes == ["pending", "duplicate", "duplicate", "conflict"]


async def test_only_unmatched_predictions_and_labels_expire(store):
    device = ScriptedDevice(KEY)
    await store.commit([replace(device.build_change(), predictions=build_predictions("p1", "p2"))])
    await store.submit_labels("cams", [Label("p1", 0), Label("p3", 0)], 1.0, 100.0)
    assert await store.submit_labels("cams", [Label("p2", 0)], 101.0, 200.0) == ["expired"]
    await store.expire_predictions(101.0)
    assert await store.submit_labels("cams", [Label("p2", 0)], 102.0, 200.0) == ["expired"]
    predictions = build_predictions("p3", expires_at=200.0)
    await store.commit([replace(device.build_change(), predictions=predictions)])
    assert await list_matched_ids(store) == ["p1"]


async def test_metric_totals_survive_restarts_and_coarsening(reopen_store):
    store, devices = await reopen_store(), [ScriptedDevice(KEY), ScriptedDevice(OTHER_KEY)]
    start = 1000 * 86400
    for index in range(20):
        buckets = {start + 500 * index: {"cost": [1.0, index]}}
        await store.commit([replace(each.build_change(), metrics=buckets) for each in devices])
    assert await store.list_metrics("cams", start + 500, start + 1500, 5) == {
        start + 500: {"cost": [2.0, 2.0]},
        start + 1000: {"cost": [2.0, 4.0]},
    }
    for age in (10_000, 20_000, 2 * 86400, 100 * 86400):
        await store.expire_predictions(start + age)
        store = await reopen_store()
        assert await store.list_metrics("cams", 0, 2 * start, 86400) == {start: {"cost": [40, 380]}}
    assert await store.list_metrics("other", 0, 2 * start, 5) == {}


async def test_documents_support_compare_and_swap(reopen_store):
    store = await reopen_store()
    assert await store.get_document("tokens/a") is None
    assert await store.put_document("tokens/a", b"1", 0)
    assert not await store.put_document("tokens/a", b"2", 0)
    first = await store.get_document("tokens/a")
    assert await store.put_document("tokens/a", b"3", first.revision)
    assert not await store.put_document("tokens/a", None, first.revision)
    for name in ("tokens/é *.%", "tokens/b", "tokensb", "config"):
        assert await store.put_document(name, b"")
    assert await store.put_document("tokens/b", None)
    store = await reopen_store()
    documents = await store.list_documents("tokens/")
    assert [(each.name, each.body) for each in documents] == [
        ("tokens/a", b"3"),
        ("tokens/é *.%", b""),
    ]
    assert documents[0].revision > first.revision
