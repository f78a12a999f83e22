"""One call of a live device's policy, as a pure function that any process can run."""

from contextlib import suppress
from traceback import format_exception_only
from typing import Any

from msgspec.structs import replace

from armful.engine.core.app import App
from armful.engine.core.fleet_encoding import encode_contribution
from armful.engine.ports import PolicyFailure, PolicyRequest, PolicyResult
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import FindPolicy, Learner, find_unmet_requirement
from armful.engine.sessions.session import PolicyCalls

_MAX_TEXT_LENGTH = 500
_MAX_OPEN_LEASES = 4096
_MAX_CACHED_BYTES = 16 << 20
_LEARNER_OVERHEAD_BYTES = 8192


class LearnerCache:
    """The most recently saved learners, so that their next call need not restore them."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[bytes, App, Learner[Any, Any]]] = {}
        self._byte_count = 0

    def take_learner(self, request: PolicyRequest) -> Learner[Any, Any] | None:
        """Remove the device's learner, and return it if it is in the state that `request` has."""
        if (entry := self._entries.pop((request.app_name, request.device), None)) is None:
            return None
        saved_state, app, learner = entry
        self._byte_count -= len(saved_state) + _LEARNER_OVERHEAD_BYTES
        return learner if saved_state is request.saved_state and app is request.app else None

    def add_learner(self, request: PolicyRequest, saved: bytes, learner: Learner[Any, Any]) -> None:
        """Keep `learner`, whose present state is `saved`, for the device of `request`."""
        self._entries[request.app_name, request.device] = saved, request.app, learner
        self._byte_count += len(saved) + _LEARNER_OVERHEAD_BYTES
        while self._byte_count > _MAX_CACHED_BYTES:
            evicted_state = self._entries.pop(next(iter(self._entries)))[0]
            self._byte_count -= len(evicted_state) + _LEARNER_OVERHEAD_BYTES


def run_policy(
    request: PolicyRequest, find_policy: FindPolicy, cache: LearnerCache | None = None
) -> PolicyResult | PolicyFailure:
    """Run `request` on the policy class that `find_policy` returns for the app's policy name."""
    is_observing = False
    try:
        policy_type = find_policy(request.app.policy)
        observations, observed_problem = request.observations, request.observed_problem
        if find_unmet_requirement(policy_type, observed_problem):
            # The policy could not run on that problem, for example while an arm failed to load.
            observations, observed_problem = [], None
        initial_problem = request.saved_problem or observed_problem or request.problem
        learner: Learner[Any, Any] = (cache and cache.take_learner(request)) or Learner(
            policy_type, request.app, initial_problem, request.device, request.saved_state
        )
        if observations:
            _adapt_learner(learner, observed_problem)
        is_observing = True
        for observation in observations:
            decision = observed_problem.restore_decision(observation.decision)
            if decision.note is not None:
                decision = replace(decision, note=learner.decode_note(decision.note))
            learner.observe(replace(observation, decision=decision))
        is_observing = False
        _adapt_learner(learner, request.problem)
        result = _build_result(learner, request)
        if cache:
            cache.add_learner(request, result.saved_state, learner)
        return result
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a plugin may raise SystemExit
        discard_observations = is_observing and not isinstance(error, MemoryError)
        return PolicyFailure(_truncate_text(_format_error(error)), discard_observations)


def run_policy_calls(calls: PolicyCalls, find_policy: FindPolicy) -> None:
    """Drive the result of `Session.apply` to its end, running each call in this process."""
    with suppress(StopIteration):
        request = next(calls)
        while True:
            request = calls.send(run_policy(request, find_policy))


def _build_result(learner: Learner[Any, Any], request: PolicyRequest) -> PolicyResult:
    decision = None if request.now is None else learner.decide(request.now)
    if decision is not None and decision.note is not None:
        decision = replace(decision, note=learner.encode_note(decision.note))
    policy = learner.policy
    explanation = "" if decision is None else _truncate_text(policy.explain())
    warning = _truncate_text(policy.caveat())
    contribution = learner.get_contribution() if request.app.fleet_learning else None
    return PolicyResult(
        decision,
        learner.save(),
        encode_contribution(contribution),
        explanation,
        warning,
        min(max(int(policy.max_open_leases), 1), _MAX_OPEN_LEASES),
        bool(policy.allows_holdout),
    )


def _adapt_learner(learner: Learner[Any, Any], problem: Any) -> None:
    if learner.problem != problem:
        learner.adapt(problem, problem.get_arm_change(learner.problem))


def _format_error(error: BaseException) -> str:
    if isinstance(error, ArmfulError):
        return str(error)
    return "".join(format_exception_only(error)).strip()


def _truncate_text(text: object) -> str:
    return str(text)[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()
