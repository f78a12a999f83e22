"""ROW: Algorithm 4 of Shi, Lin and Jiao, "Power-of-2-Arms for Bandit Learning With Switching
Costs". Steps and equations have the paper's numbers."""

from math import ceil, floor, log, sqrt
from typing import Annotated

from msgspec import Meta

from armful import Decision, Floats, Needs, Observation, ServeRule
from armful.plugins.episodic.base import EpisodeSchedule, EpisodicPolicy, LeaseNote, Rate
from armful.plugins.episodic.importance_sampling import (
    get_losses_before,
    sample_arm,
    sum_scored_losses,
)

SubEpisodeSteps = Annotated[int, Meta(ge=2, le=2**62)]

# Up to this many times Theorem 4.1's horizon, (46) gives sub-episodes of about seven steps or less.
_WARNING_HORIZON_FACTOR = 4


class Row(EpisodicPolicy):
    """Keeps a primary arm for an episode and hosts the others in rotation (the paper's ROW)."""

    needs = Needs(capacity=2)

    eta1: Annotated[
        Rate | None, Meta(description="Learning rate across episodes. If unset, the paper's (46).")
    ] = None
    eta2: Annotated[
        Rate | None, Meta(description="Learning rate in a sub-episode. If unset, the paper's (46).")
    ] = None
    tau2: Annotated[
        SubEpisodeSteps | None, Meta(description="Steps per sub-episode. If unset, ln 2 / eta2.")
    ] = None

    def compute_schedule(self) -> EpisodeSchedule:
        """(46). A part is the paper's sub-episode."""
        k, m = len(self.problem.arms), self.problem.capacity
        c1 = sqrt(log(k) / (5 / 2 + min(m, k - m) * 2 * self.problem.switch_cost))
        c2 = 4 * (k - 1) / (m - 1)
        if (k - 1) % (m - 1):
            c2 *= sqrt(2)  # Remark 3: an arm may be a secondary arm twice in an episode
        eta1 = self.eta1 or c1 / (c2 * sqrt(self.horizon))
        self.inner_rate = self.eta2 or c1 * c2 / sqrt(self.horizon)
        # Departure: (46) prints a ceiling, but Lemma 4.3 needs η₂τ₂ ≤ ln 2. And since (28)
        # leaves out each sub-episode's last step, a sub-episode of one step would give no estimate.
        tau2 = self.tau2 or max(2, floor(log(2) / self.inner_rate))
        self.secondary_probability = (m - 1) / (k - 1)
        return EpisodeSchedule(eta1, tau2, parts=ceil((k - 1) / (m - 1)))

    def begin_episode(self, *, is_first: bool) -> None:
        # Step 1: the primary arm, by (24).
        self.primary, self.probability = sample_arm(self.compute_weights(), self.rng)
        # Step 2, for all the sub-episodes at once: the other arms, in a random order.
        self.rotation = [arm for arm in range(len(self.problem.arms)) if arm != self.primary]
        self.rng.shuffle(self.rotation)
        # Footnote 4: pad the last group from the arms of the earlier ones.
        group_size = self.problem.capacity - 1
        if padding_count := self.schedule.parts * group_size - len(self.rotation):
            earlier_arms = self.rotation[: (self.schedule.parts - 1) * group_size]
            self.rng.shuffle(earlier_arms)
            self.rotation += earlier_arms[:padding_count]

    def build_decision(self, part: int, offset: int, steps: int) -> Decision:
        # Step 2: the working group.
        group_size = self.problem.capacity - 1
        arms = [self.primary, *self.rotation[part * group_size : (part + 1) * group_size]]
        # Step 3: (25), written as scores for which exp(-η₂ × score) is the weight.
        # Departure: late labels may have updated the weights since this episode began.
        log_weight = self.log_weights.item
        scores = [(log_weight(self.primary) - log_weight(arm)) / self.inner_rate for arm in arms]
        # Steps 4 and 5: (26) and (27) are the serve rule, so they run on the device.
        serve = ServeRule(self.inner_rate, 1.0, scores, carry=offset > 0)
        counted_steps = min(steps, self.schedule.part_steps - 1 - offset)
        note = LeaseNote(self.episode, counted_steps, self.secondary_probability)
        return Decision(arms, steps, serve, note=note)

    def add_estimate(self, observation: Observation, note: LeaseNote, losses: Floats) -> None:
        # Step 6: (28). `EpisodicPolicy` applies (29) once the episode's labels are complete.
        rows = get_losses_before(observation, note.counted_steps)
        for slot, arm in enumerate(observation.decision.arms[1:], 1):
            losses[arm] += sum_scored_losses(rows[:, slot] - rows[:, 0]) / note.probability

    def explain(self) -> str:
        if self.episode < self.first_episode:
            return ""
        return (
            f"episode {self.episode}: {self.problem.arms[self.primary]} is the primary arm, "
            f"drawn with probability {self.probability:.2f}; the others change every "
            f"{self.schedule.part_steps} steps"
        )

    def caveat(self) -> str:
        k = len(self.problem.arms)
        min_horizon = ceil(448 * (k - 1) ** 2 * log(k) / (5 / 2 + 2 * self.problem.switch_cost))
        is_short = self.horizon < min_horizon
        has_default_schedule = not (self.tau2 or self.eta2)
        is_near = has_default_schedule and self.horizon < _WARNING_HORIZON_FACTOR * min_horizon
        if self.problem.capacity == k or not (is_short or is_near):
            return ""
        return (
            f"ROW's guarantee (Theorem 4.1) needs a horizon of {min_horizon:,} steps for {k} arms, "
            f"and {self.horizon:,} is {'below' if is_short else 'near'} that. It switches every "
            f"{self.schedule.part_steps} steps, which can cost far more than keeping one arm. "
            "Use the policy auto, or raise tau2."
        )
