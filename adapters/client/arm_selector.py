"""The serve rule's state on a device: one score vector per context. No I/O and no locking."""

from collections.abc import Collection, Mapping, Sequence
from math import inf, nan
from operator import itemgetter

from armful.engine.protocol.messages import HostingDecisionMessage, ServeRuleMessage
from armful.engine.protocol.serve_rule import SHADOW, choose_slot, initialize_scores, update_scores

SavedScores = Sequence[float | None]
"""Scores by slot, with None for a shadow arm."""


class _Rule:
    __slots__ = ("decay", "rate", "scores", "seed")

    def __init__(
        self, message: ServeRuleMessage, arms: Sequence[str], previous_scores: Mapping[str, float]
    ) -> None:
        if not message.scores.keys() >= set(arms) or set(message.shadow) >= set(arms):
            raise ValueError("a serve rule needs a score for every arm, and an arm to serve")
        self.scores = [SHADOW if arm in message.shadow else message.scores[arm] for arm in arms]
        carried = [previous_scores.get(arm, nan) for arm in arms]
        initialize_scores(self.scores, carried, message.carry)
        self.rate = inf if message.rate is None else message.rate
        self.decay, self.seed = message.decay, message.seed


class ArmSelector:
    """Follows one decision. A context that the decision does not list uses the default rule.

    `previous` is the selector of the preceding decision, whose scores `carry` keeps: for each
    context, those of the rule that the context used. Raises `ValueError` for an invalid decision.
    """

    def __init__(
        self, decision: HostingDecisionMessage, previous: "ArmSelector | None" = None
    ) -> None:
        self.arms = decision.arms
        self._low, high = decision.loss_range
        self._width = high - self._low
        if not (self.arms and self._width > 0):
            raise ValueError("it has no arms, or an empty loss_range")
        self._needs_scaling = decision.loss_range != (0, 1)
        # With a single key, itemgetter would return no tuple.
        self._get_by_slot = itemgetter(*self.arms, self.arms[0])

        def create_rule(context: str | None, message: ServeRuleMessage) -> _Rule:
            return _Rule(message, self.arms, previous.get_scores(context) if previous else {})

        self._default_rule = create_rule(None, decision.serve)
        self._rules: dict[str | None, _Rule] = {
            context or None: create_rule(context, message)
            for context, message in decision.serve_by_context.items()
        }

    def choose_arm(self, offset: int, context: str | None = None) -> str:
        """Return the arm that serves the pick at `offset`."""
        rule = self._rules.get(context, self._default_rule)
        return self.arms[choose_slot(rule.scores, rule.rate, rule.seed, offset)]

    def choose_among(self, arms: Collection[str], context: str | None = None) -> str | None:
        """Return the one of `arms` with the lowest score, or None if the rule serves none."""
        scores = self.get_scores(context)
        servable = (arm for arm in scores if arm in arms and scores[arm] < SHADOW)
        return min(servable, key=scores.__getitem__, default=None)

    def apply_losses(self, losses: Mapping[str, float], context: str | None = None) -> None:
        """Update the scores with one step's losses, which are in units of `loss_range`."""
        rule = self._rules.get(context, self._default_rule)
        try:
            by_slot = self._get_by_slot(losses)
        except KeyError:  # a label that lacks a hosted arm changes nothing
            return
        if self._needs_scaling:
            by_slot = [(loss - self._low) / self._width for loss in by_slot]
        update_scores(rule.scores, by_slot, rule.decay)

    def get_scores(self, context: str | None = None) -> dict[str, float]:
        """Return each hosted arm's score. A shadow arm's is infinite."""
        rule = self._rules.get(context, self._default_rule)
        return dict(zip(self.arms, rule.scores, strict=True))

    def dump_scores(self) -> tuple[list[float], dict[str, list[float]]]:
        """Return the default rule's scores and each context's, by slot."""
        by_context = {context or "": rule.scores for context, rule in self._rules.items()}
        return self._default_rule.scores, by_context

    def restore_scores(self, scores: SavedScores, by_context: Mapping[str, SavedScores]) -> None:
        """Restore the result of `dump_scores` after a round trip through JSON."""
        pairs = [(rule, by_context.get(context or "", ())) for context, rule in self._rules.items()]
        for rule, saved in [(self._default_rule, scores), *pairs]:
            if len(saved) == len(rule.scores):
                rule.scores = [SHADOW if score is None else score for score in saved]
