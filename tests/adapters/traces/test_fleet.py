"""Devices, groups, contexts and simultaneous steps of a fleet table."""

import numpy as np
import pandas as pd
import pytest

from armful import ArmfulError
from armful.adapters.traces.read import read_recording
from armful.adapters.traces.staged import read_staged_traces
from armful.engine.protocol.messages import MAX_CONTEXTS
from armful.engine.staged.app import StagedApp

STEPS = {"early": [0, 1, 2, 3], "late": [2, 3, 4, 5], "sparse": [1, 4, 5]}
FLEET = pd.DataFrame(
    {"step": step, "device": device, "group": device[-1], "context": ["day", "night", ""][step % 3]}
    | {"a": step / 10, "b": len(device) / 10}
    for device, steps in STEPS.items()
    for step in steps
)
ROLES = ["step", "device", "group", "context"]
TIMES = pd.Timestamp("2026-03-01") + pd.to_timedelta(FLEET.step, "h")


@pytest.mark.parametrize("is_spilled", [False, True])
@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (FLEET, {}),
        (FLEET.sort_values("step", kind="stable").assign(step=lambda f: f.step * 10 + 7), {}),
        (FLEET.drop(columns="step").assign(timestamp=TIMES), {}),
        (FLEET.drop(columns="step").assign(time=TIMES.dt.strftime("%d/%m/%Y %H:%M")), {}),
        (FLEET.melt(ROLES, var_name="arm", value_name="loss"), {}),
        (
            FLEET.set_axis([*"pqrsab"], axis=1),
            {f"{r}_column": c for r, c in zip(ROLES, "pqrs", strict=True)},
        ),
    ],
)
def test_devices_have_their_steps_groups_and_contexts(
    frame, options, is_spilled, write_file, request
):
    if is_spilled:
        request.getfixturevalue("small_memory_limit")
    traces = read_recording(write_file(frame.to_csv(index=False)), **options).traces
    assert set(traces) == set(STEPS)
    for device, trace in traces.items():
        rows = FLEET[FLEET.device == device]
        assert (trace.start_step, trace.group) == (STEPS[device][0], device[-1])
        assert trace.get_fleet_steps(1, 99).tolist() == STEPS[device][1:]
        assert [trace.context_names[code] for code in trace.get_contexts(0, 99)] == [*rows.context]
        assert np.array_equal(trace.losses[:], rows[["a", "b"]])


def test_repeated_times_keep_devices_aligned():
    days = ["2026-01-01"] * 3 + ["2026-01-02"] * 3
    frame = pd.DataFrame({"date": days, "device": list("aaaabb"), "x": 0.1, "z": 0.2})
    traces = read_recording(frame).traces
    assert [trace.get_fleet_steps(0, 9).tolist() for trace in traces.values()] == [
        [0, 1, 2, 3],
        [3, 4],
    ]


def test_contexts_beyond_the_limit_count_as_none():
    recording = read_recording({"context": [f"c{i}" for i in range(99)], "a": [0.5] * 99})
    contexts = recording.traces[""].get_contexts(0, 99).tolist()
    assert contexts == [*range(1, MAX_CONTEXTS + 1), *[0] * (99 - MAX_CONTEXTS)]
    assert str(MAX_CONTEXTS) in recording.notes[-1]


@pytest.mark.parametrize(
    ("frame", "column", "device_count"),
    [
        (FLEET[["a", "b"]].assign(timestamp=TIMES, where=FLEET.device), "where", 3),
        (FLEET[["a", "b"]].assign(camera_id=FLEET.device.str.len()), "camera_id", 3),
        (FLEET[["a", "b"]].assign(timestamp=TIMES, unit=FLEET.device.str.len()), "unit", 3),
        (FLEET[["a", "b"]].assign(camera=FLEET.index % 2), "camera", 2),
        (FLEET.assign(device=["Early", *FLEET.device[1:]]), "device", 4),
    ],
)
def test_doubtful_device_ids_need_the_device_column(frame, column, device_count):
    with pytest.raises(ArmfulError, match=f"device_column='{column}'"):
        read_recording(frame)
    assert len(read_recording(frame, device_column=column).traces) == device_count


def test_device_in_two_groups_is_rejected():
    with pytest.raises(ArmfulError, match=r"row 1, column 'group'.*context_column='group'"):
        read_recording(FLEET.assign(group=FLEET.context))


def test_staged_fleet_is_split_by_device():
    frame = FLEET.assign(**{"m.feedback": FLEET.context, "m.loss": FLEET.a}).sort_values("step")
    traces = read_staged_traces(frame, StagedApp(actions={"m": 1}, stages=1))
    assert {
        device: trace.get_fleet_steps(0, 9).tolist() for device, trace in traces.items()
    } == STEPS
    assert traces["sparse"].losses[:, 0].tolist() == [0.1, 0.4, 0.5]
    assert traces["early"].group == "y"
