"""Helpers for tests of the device client."""

from tests.harness.processes import wait_until


def get_arm_name(arm):
    """A `load` callback whose model is the arm's name."""
    return arm.name


def serve_steps(device, step_count, loss=0.25):
    for _ in range(step_count):
        pick = wait_until(device.pick, pause=0.001)
        assert device.report(pick, dict.fromkeys(pick.models, loss))


def wait_for_decision(device, decision):
    """Wait until `decision`, as JSON values, is fully in effect."""
    wait_until(lambda: device.decision and device.decision.id == decision["id"], pause=0.002)
    assert device.fresh(60)
