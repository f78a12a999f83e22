"""Episodic Exp3, the baseline of the Power-of-2-Arms paper."""

from armful.plugins.episodic.rocf import Rocf


class Exp3(Rocf):
    """Hosts one arm per episode, and learns only from that arm's losses (episodic Exp3)."""

    def get_feedback_cost(self) -> None:
        """Return None, which selects ROCF's branch without full feedback."""
