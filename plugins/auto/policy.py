"""The default hosting policy. This module connects the engine's types to the kernels.

learning             updates the state from labels (kalman_filter, loss_moments)
contribution         derives the statistics that the device shares with its fleet (credibility)
planning             makes a decision, from these parts:
  posterior            each arm's loss (fleet_prior, context_posterior)
  arm_selection        the set to host (value_of_information)
  scheduling           lease lengths, trials of new arms, and audits
  serve_scores         which arm serves, in each context (serve_rule_selector)
"""

from collections.abc import Mapping
from math import inf, isnan, sqrt
from typing import Any

import numpy as np

from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.policy import Now
from armful.engine.hosting.decision import Decision, Observation, ServeRule
from armful.engine.hosting.policy import Policy
from armful.plugins.auto import layout as at
from armful.plugins.auto.baseline_test import BaselineTest
from armful.plugins.auto.credibility import NO_LIMITS, PeerLimits
from armful.plugins.auto.device_state import DeviceState
from armful.plugins.auto.explanation import Explanation
from armful.plugins.auto.fleet_keys import build_statistics, read_statistics
from armful.plugins.auto.learning import learn_labels
from armful.plugins.auto.migration import migrate_version_1
from armful.plugins.auto.planning import plan_lease
from armful.plugins.auto.scheduling import MAX_LEASE_STEPS
from armful.plugins.auto.serve_rule_selector import DECAYS, HEDGE, evaluate_rules
from armful.plugins.auto.value_of_information import MIN_EXPLORATION_LABELS

_RULES_BY_DECAY = {decay: rule for rule, decay in enumerate(DECAYS[:HEDGE])}
_SUMMARY_OUTPUTS = (0.0,) * (at.SUMMARY_FIELD_COUNT - at.LOSS_SCALE)


class Auto(Policy):
    """Learns with its fleet and by context, follows drift, and explores only when it pays."""

    state_version = 2
    max_open_leases = 8
    peer_limits = NO_LIMITS

    def start(self) -> None:
        self.state = DeviceState.create(len(self.problem.arms), self.rng)
        self.state.set_problem(self.problem)
        self.baseline_test = BaselineTest(np.zeros((len(self.problem.arms), 2)))
        self.group = ""
        self.has_new_labels = True  # since the latest decision
        self.label_lag = 0.0  # in steps, at the latest decision
        self.explanation: Explanation | None = None

    def decide(self, now: Now) -> Decision:
        state, problem = self.state, self.problem
        if not state.arm_names:  # state version 1 did not store them
            state.set_problem(problem)
        context_names, fleet_arrays = read_statistics(state, now.fleet, now.group)
        summary_array = np.array(
            (
                now.step,
                problem.max_capacity,
                inf if problem.memory_mb is None else problem.memory_mb * (1 + 1e-13),
                -1 if problem.default_arm is None else problem.default_arm,
                -1 if problem.fallback_arm is None else problem.fallback_arm,
                -1 if problem.feedback_cost is None else problem.feedback_cost,
                now.fleet.device_count if now.fleet else 0,
                self.has_new_labels,
                self.rng.random(),
                *_SUMMARY_OUTPUTS,
            )
        )
        selected, score_rows, posterior = plan_lease.run(
            state.device,
            state.arms,
            state.filters,
            state.estimates,
            state.contexts,
            np.array(now.hosted, np.int64),
            *fleet_arrays,
            summary_array,
        )
        summary, arms = summary_array.tolist(), selected.tolist()
        if problem.max_capacity == len(arms) == 1 and problem.default_arm is None:
            self._apply_baseline_test(now, arms, summary)
        if now.fleet:
            self.peer_limits = PeerLimits(summary[at.MAX_PEER_WEIGHT], summary[at.MAX_PEER_LOSS])
        self.group, self.has_new_labels = now.group, False
        self.label_lag = max(0.0, now.step - state.device.item(at.LABELLED_UNTIL))

        rate, decay = summary[at.SERVE_RATE], summary[at.SERVE_DECAY]
        scores, *context_scores = score_rows.tolist()
        context_rules = {
            name: ServeRule(rate, decay, row)
            for name, row in zip(context_names, context_scores, strict=True)
            if not isnan(row[0])
        }
        steps, feedback_count = int(summary[at.LEASE_STEPS]), int(summary[at.FEEDBACK_COUNT])
        spacing = steps // max(1, feedback_count)
        offsets = [int(spacing * (index + self.rng.random())) for index in range(feedback_count)]
        label_limit = MIN_EXPLORATION_LABELS if summary[at.PURPOSE] == at.WAIT else None
        decision = Decision(
            arms, steps, ServeRule(rate, decay, scores), offsets, None, context_rules, label_limit
        )
        self.explanation = self._build_explanation(decision, summary, posterior, fleet_arrays[0])
        return decision

    def _apply_baseline_test(self, now: Now, arms: list[int], summary: list[float]) -> None:
        """Replace the one arm of `arms` while the baseline test holds another."""
        test, state = self.baseline_test, self.state
        loss_unit = state.device.item(at.LOSS_UNIT)
        is_forced = summary[at.PURPOSE] in (at.WAIT, at.AUDIT, at.TRIAL)
        if not is_forced and test.should_hold(
            now.step, int(summary[at.LEADER]), loss_unit, self.rng
        ):
            arms[0] = summary[at.EXPLORED_ARM] = test.held_arm
            summary[at.PURPOSE], summary[at.FEEDBACK_COUNT] = at.HOLD, 0
            remaining_steps = test.held_until - now.step + MIN_EXPLORATION_LABELS
            summary[at.LEASE_STEPS] = min(MAX_LEASE_STEPS, remaining_steps)
            state.arms[arms[0], at.HOSTED_UNTIL] = now.step + summary[at.LEASE_STEPS]
        elif test.held_steps:
            switch_cost = 0.0 if arms[0] in now.hosted else self.problem.switch_costs[arms[0]]
            feedback_cost = summary[at.FEEDBACK_COUNT] * (self.problem.feedback_cost or 0.0)
            test.add_following_cost(switch_cost + feedback_cost)

    def _build_explanation(
        self, decision: Decision, summary: list[float], posterior: Floats, shared_device: Floats
    ) -> Explanation:
        leader, means = int(summary[at.LEADER]), posterior[at.LOSS_MEAN]
        loss = min(1.0, max(0.0, means.item(leader) + summary[at.LOSS_OFFSET]))
        context_leaders = {
            name: decision.arms[rule.scores.index(0.0)]
            for name, rule in decision.serve_by_context.items()
        }
        return Explanation(
            int(summary[at.PURPOSE]),
            leader,
            int(summary[at.EXPLORED_ARM]),
            list(decision.arms),
            list(decision.serve.scores),
            context_leaders,
            bool(summary[at.HAS_FIXED_SHARES]),
            len(decision.full_feedback_at),
            decision.steps,
            loss if posterior.item(at.EVIDENCE_COUNT, leader) else -1.0,
            sqrt(summary[at.LOSS_OFFSET_VARIANCE]),
            means.item(leader) <= means.item(means.argmin()),
            round(shared_device.item(at.SHARED_DEVICE_COUNT)) * (summary[at.FLEET_WEIGHT] > 0.1),
        )

    def observe(self, observation: Observation) -> None:
        decision, offsets, losses = observation.decision, observation.offsets, observation.losses
        if len(offsets) and len(decision.arms):
            arms = np.array(decision.arms, np.int64)
            # Copies have the layout and the flags that the kernels were compiled for.
            losses = losses.copy()
            self._learn(observation, arms, losses, offsets, observation.contexts, False)
            if len(arms) == 1:
                total_loss = self.state.device.item(at.LATEST_MEAN) * len(losses)
                self.baseline_test.add_losses(arms[0], total_loss, len(losses), observation.start)
            elif decision.serve.scores:
                self._evaluate_serve_rules(observation, arms, losses)
        if len(observation.feedback_offsets):
            first = decision.arms[0] if decision.arms else 0
            arms = np.arange(first, first + len(self.problem.arms)) % len(self.problem.arms)
            feedback, contexts = (
                observation.feedback.take(arms, axis=1),
                observation.feedback_contexts,
            )
            self._learn(observation, arms, feedback, observation.feedback_offsets, contexts, True)

    def _learn(
        self,
        observation: Observation,
        arms: Ints,
        losses: Floats,
        offsets: Ints,
        contexts: Ints,
        is_feedback: bool,
    ) -> None:
        state, self.has_new_labels = self.state, True
        if len(observation.context_names) > 1:
            contexts = state.index_contexts(observation.context_names, contexts)
        else:
            contexts = np.zeros(len(losses), np.int64)
        learn_labels.run(
            state.device,
            state.arms,
            state.filters,
            state.estimates,
            state.contexts,
            observation.start + int(offsets.max() if is_feedback else offsets[-1]) + 1,
            arms,
            losses,
            contexts,
            is_feedback,
        )

    def _evaluate_serve_rules(self, observation: Observation, arms: Ints, losses: Floats) -> None:
        rule, context_rules = observation.decision.serve, observation.decision.serve_by_context
        scores, score_rows = [rule.scores], np.zeros(len(losses), np.int64)
        if context_rules:
            rows = {name: row for row, name in enumerate(context_rules, 1)}
            scores += [context_rule.scores for context_rule in context_rules.values()]
            name_rows = [rows.get(name, 0) for name in observation.context_names]
            score_rows = np.array(name_rows).take(observation.contexts)
        evaluate_rules.run(
            self.state.device,
            self.state.arms,
            arms,
            losses,
            observation.offsets.astype(np.int64),
            score_rows,
            np.array(scores, np.float64),
            _RULES_BY_DECAY.get(rule.decay, HEDGE) if rule.rate == inf else HEDGE,
            observation.start,
            self.label_lag,
        )

    def get_fleet_statistics(self) -> Mapping[str, Floats]:
        return build_statistics(self.state, self.group, self.peer_limits)

    def adapt(self, change: ArmChange) -> None:
        self.state.change_arms(self.problem.arm_keys, change, self.rng)
        self.state.set_problem(self.problem)
        self.baseline_test.adapt(change)
        self.has_new_labels, self.explanation = True, None

    @classmethod
    def migrate_state(cls, version: int, attributes: dict[str, Any]) -> dict[str, Any]:
        return migrate_version_1(attributes)

    @classmethod
    def migrate_note(cls, version: int, note: Any) -> None:
        return None

    def explain(self) -> str:
        return self.explanation.format(self.problem) if self.explanation else "no decision yet"
