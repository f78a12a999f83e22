"""A short fault run on three nodes. benchmarks/cluster_faults.py measures the recovery times."""

import pytest

from tests.harness.cluster_fault_run import FaultRun

pytestmark = pytest.mark.cluster


def test_ledgers_stay_exact_and_decisions_resume(tmp_path):
    with FaultRun(tmp_path, device_count=6, worker_count=2, partition_count=4) as run:
        first, second = run.workers
        run.inject_fault(second.suspend, [first])
        run.inject_fault(second.resume)
        assert "partition lost" in second.read_output()
        run.inject_fault(run.nats.find_leader().kill)
        run.inject_fault(first.kill, [second])
        assert run.list_inexact_ledgers() == []
