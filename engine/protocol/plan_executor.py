"""How a device follows a plan.

The client runs `select_rule` and `choose_action` in Python and replay compiles them, so the two
agree exactly. In those, use only what Numba can compile.
"""

from collections.abc import MutableSequence, Sequence

from armful.engine.protocol.feedback import START
from armful.engine.protocol.serve_rule import hash_offset
from armful.engine.protocol.staged_messages import Path, Rule

STOP = -1
"""The action index that ends a round."""
NO_RULE = -1

_STOP_RULE = Rule((), None, None)


def select_rule(exact_rule: int, wildcard_rule: int) -> int:
    """Return the rule for a path's last feedback if there is one, or else its wildcard rule."""
    return wildcard_rule if exact_rule == NO_RULE else exact_rule


def choose_action(
    planned_action: int,
    quotas: Sequence[int],
    exploration_counts: MutableSequence[int],
    stop_after_exploring: bool,
    seed: int,
    offset: int,
    stage: int,
) -> tuple[int, bool]:
    """Return the index of the action to run, and whether the round must end with it.

    It is a random action whose entry in `exploration_counts` is below its entry in `quotas`, and
    that count is incremented. If there is none, it is `planned_action`.
    """
    candidate_count = 0
    for action in range(len(quotas)):
        candidate_count += exploration_counts[action] < quotas[action]
    if candidate_count:
        rank = hash_offset(hash_offset(seed, offset), stage) % candidate_count
        for action in range(len(quotas)):
            if exploration_counts[action] < quotas[action]:
                if rank == 0:
                    exploration_counts[action] += 1
                    return action, stop_after_exploring
                rank -= 1
    return planned_action, False


class PlanExecutor:
    """The current plan, and how much of its exploration quotas has been used."""

    def __init__(
        self, rules: Sequence[Rule], stop_after_exploring: bool, actions: Sequence[str], seed: int
    ) -> None:
        self._rules = (*rules, _STOP_RULE)  # so that NO_RULE indexes the stop rule
        self._rule_indices = {(rule.ran, rule.feedback): index for index, rule in enumerate(rules)}
        self._stop_after_exploring, self._actions, self._seed = stop_after_exploring, actions, seed
        self.exploration_counts: dict[tuple[int, str, str], list[int]] = {}
        """Explorations of each action, by the stage, the last action and its feedback."""

    def find_rule(self, path: Path, feedback: str) -> Rule:
        """Return the rule that applies after the actions `path` and the last one's `feedback`."""
        get_index = self._rule_indices.get
        index = select_rule(get_index((path, feedback), NO_RULE), get_index((path, None), NO_RULE))
        return self._rules[index]

    def advance(self, path: Path, feedback: str, offset: int) -> tuple[str | None, bool]:
        """Return the next action of the round at `offset`, or None, and whether it is the last."""
        rule = self.find_rule(path, feedback)
        if rule.explore:
            quotas = [rule.explore.get(action, 0) for action in self._actions]
            state = (len(path), path[-1] if path else START, feedback)
            counts = self.exploration_counts.setdefault(state, [0] * len(quotas))
            action, is_last = choose_action(
                STOP, quotas, counts, self._stop_after_exploring, self._seed, offset, len(path)
            )
            if action != STOP:
                return self._actions[action], is_last
        return rule.next, False

    def find_violation(self, actions: Path, feedbacks: Sequence[str]) -> str:
        """Return why a round of `actions` contradicts the plan, or "".

        `feedbacks` begins with the start feedback. Quotas are not counted, since a device that
        loses power may repeat a few explorations.
        """
        for stage, action in enumerate((*actions, None)):
            rule = self.find_rule(actions[:stage], feedbacks[stage])
            if action in rule.explore:
                if self._stop_after_exploring and stage == len(actions) - 1:
                    return ""
                if not self._stop_after_exploring:
                    continue
            if action != rule.next:
                source = f"{actions[stage - 1]!r} gave" if stage else "the start was"
                state = f"after {source} {feedbacks[stage]!r}"
                if action in rule.explore:
                    return f"{state}, it stops once {action!r} has run"
                allowed = map(_format_action, dict.fromkeys([rule.next, *rule.explore]))
                return f"{state}, it would {' or '.join(allowed)}, not {_format_action(action)}"
        return ""


def _format_action(action: str | None) -> str:
    return "stop" if action is None else f"run {action!r}"
