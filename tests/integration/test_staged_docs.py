"""The code in the staged pages runs, and agrees with the product."""

import json
import re
from pathlib import Path

import msgspec
import numpy as np
import pytest

from armful import replay_staged
from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.staged import replay_rounds
from armful.adapters.traces.synthetic_staged import generate_staged_source
from armful.engine.protocol.plan_executor import PlanExecutor
from armful.engine.protocol.serve_rule import hash_offset
from armful.engine.protocol.staged_messages import StagedDecisionMessage, StagedEvent
from armful.engine.sessions.learner import derive_device_seed, derive_lease_seed

DOCS = Path(__file__).parents[2] / "docs"


def find_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("policy", ["fal", "lookahead"])
def test_the_firmware_sketch_follows_plans_as_replay_does(policy):
    exec(find_code_blocks("protocol-staged.md", "python")[0], sketch := {"mix": hash_offset})
    source, leases = generate_staged_source(2), []
    trace, actions = source.draw(1500, 0), source.app.build_problem().actions
    replay_rounds(trace, source.app, find_policy(policy), device="d1", on_lease=leases.append)
    for decision_id, lease in enumerate(leases, 1):
        decision, exploration_counts = (
            {
                "actions": actions,
                "seed": derive_lease_seed(derive_device_seed(0, "d1"), decision_id),
            },
            {},
        )
        decision["plan"] = json.loads(msgspec.json.encode(lease.decision.rules))
        decision["stop_after_exploring"] = lease.decision.stop_after_exploring
        for offset, replayed in enumerate(lease.actions.tolist()):
            start, *feedbacks = (f"f{code}" for code in trace.feedbacks[lease.start + offset])
            run = dict(zip(actions, feedbacks, strict=True)).get
            ran = sketch["follow"](decision, exploration_counts, offset, start, run)
            assert ran == tuple(actions[index] for index in replayed if index >= 0)


def test_the_sample_messages_and_hashes_match_the_code():
    decision, event = find_code_blocks("protocol-staged.md", "json")
    plan = msgspec.json.decode(decision, type=StagedDecisionMessage)
    ran = tuple(stage.action for stage in msgspec.json.decode(event, type=StagedEvent).stages)
    assert not PlanExecutor(plan.plan, False, plan.actions, 0).find_violation(
        ran, ["night", "bin0", ""]
    )
    page = (DOCS / "protocol-staged.md").read_text("utf-8")
    vectors = np.array(re.findall(r"\| (\d+) " * 4, page), np.int64).tolist()
    assert len(vectors) == 3
    assert all(
        hash_offset(hash_offset(seed, offset), stage) == hashed
        for seed, offset, stage, hashed in vectors
    )


def test_the_sample_policy_learns_on_the_sample_trace(tmp_path):
    exec(find_code_blocks("staged.md", "python")[-1], page := {})
    header, *rows = find_code_blocks("staged.md", "csv")[0].splitlines(keepends=True)
    (tmp_path / "t.csv").write_text(header + "".join(rows) * 500)
    app = {"actions": {"tiny": 1, "cloud": 8}, "cost_weight": 0.02, "bins": 2}
    result = replay_staged(tmp_path / "t.csv", app, page["Escalate"])
    assert (result.loss, result.runs) == (50, {"tiny": 1000, "cloud": 450})
