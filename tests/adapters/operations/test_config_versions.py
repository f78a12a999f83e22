"""Applying and rolling back configs, and how they relate to the config file."""

import pytest

from armful import ArmfulError
from armful.adapters.config.file import parse_config, resolve_policy_paths
from armful.adapters.operations.config_diff import format_difference
from armful.adapters.operations.config_versions import ConfigTracker
from tests.harness.operations import FLEET_CONFIG


def edit_config(lines):
    return FLEET_CONFIG.replace("[apps.cams]", f"[apps.cams]\n{lines}").encode()


async def start_engine(fleet, lines=""):
    """Return the tracker and the apps of an engine whose file has `lines` added."""
    tracker = ConfigTracker(fleet.store)
    apps = resolve_policy_paths(parse_config(edit_config(lines)).apps, fleet.directory)
    return tracker, await tracker.register_file(apps, fleet.directory)


async def test_the_latest_change_wins(fleet):
    tracker, _ = await start_engine(fleet)
    assert await tracker.poll() is None
    await fleet.service.apply_config(edit_config("capacity = 3"))
    assert (await tracker.poll())["cams"].capacity == 3
    assert (await start_engine(fleet, "# a comment\ncapacity = 2"))[1]["cams"].capacity == 3
    assert (await start_engine(fleet, "capacity = 4"))[1]["cams"].capacity == 4
    assert await tracker.poll() is None, "a worker with another file keeps its apps"
    assert (await start_engine(fleet))[1]["cams"].capacity == 2
    versions = (await fleet.service.get_config()).versions
    assert [each.source for each in versions] == ["file", "file", "apply", "file"]


async def test_a_dry_run_lists_the_differences_and_changes_nothing(fleet):
    config = edit_config("seed = 1").replace(b'"spare"', b'"new"').replace(b"broken-1", b"b2")
    config = config[: config.index(b"[apps.cascade]")]
    change = await fleet.service.apply_config(config, dry_run=True)
    assert [format_difference(each).partition(" (")[0] for each in change.differences] == [
        "~ cams seed: 0 -> 1",
        '~ cams arms.broken.uri: "file:///models/broken-1" -> "file:///models/b2"',
        "- cams arms.spare",
        "+ cams arms.new",
        "- cascade",
    ]
    assert "restarts its learning" in change.differences[0].consequence
    assert not (await fleet.service.apply_config(edit_config(""))).applied
    assert (await fleet.service.get_config()).version == 1


async def test_a_rollback_is_a_new_version(fleet):
    with pytest.raises(ArmfulError, match="no earlier version"):
        await fleet.service.roll_back_config()
    await fleet.service.apply_config(edit_config("label_timeout = inf"))
    await fleet.service.apply_config(edit_config("capacity = 3"))
    assert (await fleet.service.roll_back_config()).version == 4
    assert (await start_engine(fleet))[1]["cams"].label_timeout == float("inf")
    await fleet.service.roll_back_config(1)
    assert (await start_engine(fleet))[1] == parse_config(edit_config("")).apps
    with pytest.raises(ArmfulError, match="versions 1 to 5"):
        await fleet.service.roll_back_config(9)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (edit_config('policy = "atuo"'), "Did you mean 'auto'"),
        (edit_config('policy = "os:system"'), "no policy"),
        (edit_config("").replace(b'"zero_one"', b'"zero_on"'), "Did you mean 'zero_one'"),
        (b'[apps.cascade]\narms = ["a"]', "not hosting ones"),
        (b"", "no app"),
    ],
    ids=range(5),
)
async def test_an_invalid_config_is_not_stored(fleet, config, message):
    with pytest.raises(ArmfulError, match=message):
        await fleet.service.apply_config(config)
    assert (await fleet.service.get_config()).version == 1


async def test_a_request_cannot_name_code_that_the_config_file_does_not(fleet):
    marker, policy = fleet.directory / "imported", fleet.directory / "mine.py"
    policy.write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from armful import Decision, Policy\n"
        "class Mine(Policy):\n"
        "    def decide(self, now): return Decision([0], 1)\n"
    )
    for name in (f"{policy}:Mine", "./mine.py:Mine", "~nobody-at-all/mine.py:Mine"):
        with pytest.raises(ArmfulError, match="cannot name a policy file"):
            await fleet.service.apply_config(edit_config(f'policy = "{name}"'), dry_run=True)
    with pytest.raises(ArmfulError, match="loss"):
        await fleet.service.apply_config(
            FLEET_CONFIG.replace("zero_one", f"{policy}:Mine").encode()
        )
    assert not marker.exists()
    await start_engine(fleet, 'policy = "./mine.py:Mine"')
    assert (
        await fleet.service.apply_config(edit_config('policy = "mine.py:Mine"\nseed=1'))
    ).applied
    await start_engine(fleet)
    with pytest.raises(ArmfulError, match="cannot name a policy file"):
        await fleet.service.roll_back_config()
