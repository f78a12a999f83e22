"""A staged app's settings."""

from functools import cached_property
from itertools import pairwise
from typing import Annotated

from msgspec import Meta

from armful.engine.core.app import App, Bound, Cost, Name, Positive
from armful.engine.protocol.errors import format_suggestion
from armful.engine.protocol.feedback import MAX_FEEDBACKS, START
from armful.engine.protocol.staged_messages import MAX_ACTIONS
from armful.engine.staged.problem import StagedProblem, fits_budget

Bins = (
    Annotated[int, Meta(ge=2, le=MAX_FEEDBACKS)]
    | Annotated[tuple[Bound, ...], Meta(min_length=1, max_length=MAX_FEEDBACKS - 1)]
)
"""The number of equal bins from 0 to 1, or the edges between bins."""


class StagedApp(App, frozen=True, kw_only=True, tag="staged", dict=True):
    """An app whose devices run rounds of `actions` under a budget."""

    actions: Annotated[dict[Name, Cost], Meta(min_length=1, max_length=MAX_ACTIONS)]
    """The budget that each action spends."""
    policy: str = "lookahead"
    stages: Positive | None = None
    budget: Cost | None = None
    cost_weight: Cost = 0.0
    bins: Bins | dict[Name, Bins] | None = None
    """For every action, or by name for some actions and the start."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if START in self.actions:
            raise ValueError(f"{START!r} names a round's first feedback; rename that action")
        cheapest = min(self.actions, key=self.actions.__getitem__)
        if not fits_budget([self.actions[cheapest]], self.budget):
            raise ValueError(
                f"no action fits the budget of {self.budget:g}: the cheapest, {cheapest!r}, "
                f"spends {self.actions[cheapest]:g}. Raise the budget"
            )
        self.build_problem().offers(())  # raises for a problem that is too large

    def build_problem(self) -> StagedProblem:
        return self._problem

    @cached_property
    def _problem(self) -> StagedProblem:
        # A table's order is lost when a config is stored, so it must not matter.
        sorted_spends = sorted((float(spend), action) for action, spend in self.actions.items())
        spends = {
            action: spend for spend, action in sorted_spends if fits_budget([spend], self.budget)
        }
        stages = min(self.stages or len(spends), len(spends))
        while not fits_budget(list(spends.values())[:stages], self.budget):
            stages -= 1
        return StagedProblem(
            tuple(spends), spends, stages, self.budget, self.cost_weight, self._build_bin_edges()
        )

    def _build_bin_edges(self) -> dict[str, tuple[float, ...]]:
        if self.bins is None:
            return {}
        bins_by_source = (
            self.bins if isinstance(self.bins, dict) else dict.fromkeys(self.actions, self.bins)
        )
        edges = {}
        for source, bins in sorted(bins_by_source.items()):
            if source != START and source not in self.actions:
                hint = format_suggestion(source, [*self.actions, START])
                raise ValueError(f"bins names {source!r}, which is not an action. {hint}")
            if isinstance(bins, int):
                bins = tuple(edge / bins for edge in range(1, bins))
            if any(low >= high for low, high in pairwise(bins)):
                raise ValueError(
                    f"bins must be ascending, such as [0.5, 0.8, 0.95], not {list(bins)}"
                )
            edges[source] = tuple(map(float, bins))
        return edges
