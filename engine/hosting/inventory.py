"""Which arms a live device holds, what it owes for loading them, and which failed to load."""

from collections.abc import Callable, Iterable

from msgspec import Struct, field

MIN_RETRY_SECONDS = 15.0
MAX_RETRY_SECONDS = 1800.0
_MAX_UNCHARGED_DECISIONS = 16


class ArmInventory(Struct, omit_defaults=True):
    """The engine's view of one device's models, by arm name."""

    reports_loads: bool = False
    requested: list[str] = field(default_factory=list)
    """The arms of the latest decision or, before there is one, those of the hello."""
    hosted: list[str] | None = None
    """The arms that the device last reported as loaded."""
    charged: list[str] = field(default_factory=list)
    """The arms that a device that reports no loads is assumed to hold."""
    uncharged: dict[int, list[str]] = field(default_factory=dict)
    """The arms of each decision that no event has named yet."""
    retry_times: dict[str, float] = field(default_factory=dict)
    """For each arm that failed to load, when its exclusion ends."""
    retry_delays: dict[str, float] = field(default_factory=dict)
    """The length in seconds of each such arm's latest exclusion."""

    def request_arms(self, decision_id: int, arms: list[str]) -> None:
        """Record that decision `decision_id` asks the device to host `arms`."""
        self.requested = self.uncharged[decision_id] = arms
        self.uncharged.pop(decision_id - _MAX_UNCHARGED_DECISIONS, None)

    def confirm_decision(self, decision_id: int, charge_switch: Callable[[str], None]) -> None:
        """Record a decision's first event. Charge its new arms, unless loads are reported."""
        arms = self.uncharged[decision_id]
        self.uncharged = {i: later for i, later in self.uncharged.items() if i > decision_id}
        if not self.reports_loads:
            for arm in arms:
                if arm not in self.charged:
                    charge_switch(arm)
        self.charged = arms

    def record_loaded(self, arms: Iterable[str]) -> None:
        """End the exclusion of `arms`."""
        for arm in arms:
            self.retry_times.pop(arm, None)
            self.retry_delays.pop(arm, None)

    def record_failed(self, arm: str, now: float) -> None:
        """Exclude `arm`, for twice as long as after its previous failure."""
        if self.retry_times.get(arm, now) <= now:
            delay = min(
                max(2 * self.retry_delays.get(arm, 0), MIN_RETRY_SECONDS), MAX_RETRY_SECONDS
            )
            self.retry_times[arm], self.retry_delays[arm] = now + delay, delay
        self.uncharged = {i: [a for a in arms if a != arm] for i, arms in self.uncharged.items()}

    def remove_expired_exclusions(self, now: float) -> None:
        """Delete the retry times that have passed."""
        self.retry_times = {arm: time for arm, time in self.retry_times.items() if time > now}

    def get_excluded_arms(self, now: float) -> frozenset[str]:
        """Return the arms that are excluded from decisions at time `now`."""
        return frozenset(arm for arm, time in self.retry_times.items() if time > now)
