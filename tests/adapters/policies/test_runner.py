"""`SubprocessRunner` and `validate_policy`, with real worker processes."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from armful import ArmfulError, Now
from armful.adapters.policies import circuit_breaker
from armful.adapters.policies.circuit_breaker import CircuitBreaker
from armful.adapters.policies.runner import SubprocessRunner
from armful.adapters.policies.validation import validate_policy
from armful.adapters.policies.worker_process import WorkerLimits
from armful.engine.hosting.app import HostingApp
from armful.engine.ports import LossRequest, PolicyFailure, PolicyRequest
from tests.harness.plugin_site import Site
from tests.harness.processes import wait_until

LIMITS = WorkerLimits(timeout=1, memory_mb=512)
LONG_TIMEOUT = WorkerLimits(timeout=60)

# The device's group selects the fault, and the explanation is the worker's process id.
FAULTY_POLICY = """
import ctypes, os, re, time
from armful import Decision, Policy

STEPS = 5
LEAK = []

class Faulty(Policy):
    def decide(self, now):
        print("output of a policy")
        match now.group:
            case "sleep":
                time.sleep(3600)
            case "hold the GIL":
                re.match("(a+)+$", "a" * 100 + "b")
            case "leak":
                while True:
                    LEAK.append(bytes(2**26))
            case "exit":
                os._exit(3)
            case "segfault":
                ctypes.string_at(0)
            case "raise":
                raise RuntimeError("requested")
        return Decision([0], STEPS)

    def explain(self):
        return str(os.getpid())
"""

LOSS_PLUGIN = """
import time
from armful import hookimpl

def compute_hinge_loss(prediction, label):
    if label == "hang":
        time.sleep(3600)
    if label not in (-1, 1):
        raise ValueError("the label must be -1 or 1")
    return max(1 - label * prediction, 0)

@hookimpl
def armful_losses():
    return {"hinge": compute_hinge_loss}
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_POLICY)
    return HostingApp(arms=("a", "b"), policy=f"{tmp_path}/faulty.py:Faulty")


@pytest.fixture
async def runner():
    children_before = set(psutil.Process().children())
    async with SubprocessRunner() as runner:
        yield runner
    assert set(psutil.Process().children()) <= children_before


async def configure_runner(runner, app, names=("cams",), limits=LIMITS, **options):
    validated = await validate_policy("cams", app, **options)
    runner.configure(dict.fromkeys(names, validated), limits)


async def request_decision(runner, app, fault="", app_name="cams"):
    now = Now(0, group=fault)
    return await runner.run(
        PolicyRequest(app, "d1", None, None, [], None, app.build_problem(), now, app_name)
    )


def test_only_third_party_policies_are_isolated():
    names = ["row", "armful:row", "other:row", "mine", "./row.py:Row"]
    assert list(map(SubprocessRunner().is_isolated, names)) == [False, False, True, True, True]


async def test_each_fault_is_reported_with_its_cause_and_the_next_call_succeeds(runner, app):
    await configure_runner(runner, app)
    for fault, message in {
        "sleep": "timed out after 1 s (" + app.policy.replace(":Faulty", ", line 13, in decide)"),
        "hold the GIL": "timed out after 1 s",
        "leak": "exceeded policy_memory_mb = 512",
        "exit": "exit status 3",
        "segfault": "Segmentation fault",
        "raise": "RuntimeError: requested",
    }.items():
        failure = await request_decision(runner, app, fault)
        assert message in failure.message
        assert not failure.discard_observations
        assert (await request_decision(runner, app)).decision.steps == 5
    assert not runner.list_problems()


async def test_a_hanging_app_delays_no_other_and_cancellation_kills_its_worker(runner, app):
    await configure_runner(runner, app, ("cams", "doors"), LONG_TIMEOUT)
    worker_pid = int((await request_decision(runner, app)).explanation)
    hanging_call = asyncio.create_task(request_decision(runner, app, "sleep"))
    results = await asyncio.gather(*(request_decision(runner, app, "", "doors") for _ in range(20)))
    assert {result.decision.steps for result in results} == {5}
    assert not hanging_call.done()
    hanging_call.cancel()
    await asyncio.wait([hanging_call])
    assert not psutil.pid_exists(worker_pid)


async def test_closing_the_runner_ends_a_hanging_call_and_those_behind_it(app):
    async with SubprocessRunner() as runner:
        await configure_runner(runner, app, limits=LONG_TIMEOUT)
        worker_pid = int((await request_decision(runner, app)).explanation)
        calls = [asyncio.create_task(request_decision(runner, app, "sleep")) for _ in range(3)]
        await asyncio.sleep(0.05)
    results = await asyncio.wait_for(asyncio.gather(*calls), 20)
    assert all(isinstance(result, PolicyFailure) for result in results)
    assert not psutil.pid_exists(worker_pid)


async def test_consecutive_failures_suspend_the_policy_until_a_reload(runner, app):
    await configure_runner(runner, app)
    failures = await asyncio.gather(*(request_decision(runner, app, "exit") for _ in range(50)))
    is_suspended = ["is suspended after 3" in failure.message for failure in failures]
    assert is_suspended == [False] * 3 + [True] * 47
    (problem,) = runner.list_problems()
    assert "of app 'cams' is suspended" in problem
    await configure_runner(runner, app)
    assert (await request_decision(runner, app)).decision.steps == 5
    assert not runner.list_problems()


def test_the_circuit_breaker_allows_a_call_after_a_delay_that_doubles():
    now = 0.0
    breaker = CircuitBreaker(lambda: now)
    for _ in range(circuit_breaker.FAILURE_THRESHOLD - 1):
        breaker.record_failure("timed out")
    for delay in (30, 60, 120, 240, 480, 600, 600):
        assert not breaker.is_open
        breaker.record_failure("timed out")
        now += delay - 1
        assert breaker.is_open
        now += 1
    breaker.record_success()
    breaker.record_failure("timed out")
    assert not breaker.is_tripped


async def test_an_edit_takes_effect_only_after_validation_even_if_the_worker_restarts(
    runner, app, tmp_path
):
    policy_file, constants_file = tmp_path / "faulty.py", tmp_path / "settings" / "constants.py"
    constants_file.parent.mkdir()
    constants_file.write_text("STEPS = 5")
    policy_file.write_text(FAULTY_POLICY.replace("STEPS = 5", "from settings.constants import *"))
    source = policy_file.read_text()
    await configure_runner(runner, app)

    constants_file.write_text("STEPS = 70")
    policy_file.write_text("def f(:")
    with pytest.raises(ArmfulError, match=r"SyntaxError.*line 1"):
        await configure_runner(runner, app)
    policy_file.unlink()
    assert isinstance(await request_decision(runner, app, "exit"), PolicyFailure)
    assert (await request_decision(runner, app)).decision.steps == 5

    policy_file.write_text(source)
    await configure_runner(runner, app)
    assert (await request_decision(runner, app)).decision.steps == 70


async def test_a_missing_policy_stays_unavailable_until_it_is_validated(runner, app, tmp_path):
    (tmp_path / "faulty.py").unlink()
    await configure_runner(runner, app, allow_missing=True)
    (tmp_path / "faulty.py").write_text(FAULTY_POLICY)
    assert "No such file" in (await request_decision(runner, app)).message


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os._exit(7)", "ended its worker process with exit status 7"),
        ("time.sleep(3600)", r"timed out after 1.5 s \(.*faulty.py, line 29\)"),
        ("Faulty.start = lambda self: 1 / 0", r"cannot start: ZeroDivisionError.*line 29"),
    ],
)
async def test_validation_runs_outside_this_process(app, tmp_path, monkeypatch, code, message):
    monkeypatch.setattr(WorkerLimits, "load_timeout", 1.5 if "sleep" in code else 60)
    (tmp_path / "faulty.py").write_text(FAULTY_POLICY + code)
    with pytest.raises(ArmfulError, match=message):
        await validate_policy("cams", app)


async def test_a_plugin_loss_reports_each_pair_separately(runner, tmp_path, monkeypatch):
    site = Site(tmp_path)
    site.install("hinge-loss", LOSS_PLUGIN)
    monkeypatch.syspath_prepend(site.directory)
    with pytest.raises(ArmfulError, match="Did you mean 'hinge'"):
        await validate_policy("cams", HostingApp(arms=("a",), policy="fixed", loss="hing"))
    await configure_runner(runner, HostingApp(arms=("a",), policy="fixed", loss="hinge"))
    site.install("hinge-loss", "raise SystemExit")

    failure = await runner.compute_losses(LossRequest("hinge", [(1, "hang")], "cams"))
    assert "the loss timed out" in failure.message
    pairs = [(0.25, 1), (0.5, 0), ("text", 1), (float("-inf"), 1)]
    loss, bad_label, bad_prediction, infinite = await runner.compute_losses(
        LossRequest("hinge", pairs, "cams")
    )
    assert (loss, bad_label) == (0.75, "the label must be -1 or 1")
    assert "TypeError" in bad_prediction and "line 10" in bad_prediction
    assert "finite number, not inf" in infinite
    assert "hinge_loss" not in sys.modules


def test_a_hanging_worker_exits_after_its_parent_is_killed():
    code = """
import asyncio, os, time
from armful.adapters.policies.worker_process import WorkerProcess

async def main():
    worker = WorkerProcess(512)
    print(await worker.call(os.getpid, timeout=30), flush=True)
    asyncio.get_running_loop().call_later(0.2, os.kill, os.getpid(), 9)
    await worker.call(time.sleep, 3600, timeout=1)

asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        assert parent.wait() == -signal.SIGKILL
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
