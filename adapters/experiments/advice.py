"""Whether another slot, or more memory, is worth its price."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import inf

from armful.adapters.experiments.formatting import format_amount
from armful.adapters.experiments.intervals import compute_mean_margin
from armful.adapters.experiments.study import Outcome

_NEXT_SLOT = {2: "a second slot", 3: "a third slot", 4: "a fourth slot"}


def build_advice(outcomes: Sequence[Outcome]) -> list[str]:
    """Return an answer for each increase in capacity or memory, among `outcomes` at equal costs."""
    advice = []
    for smaller, larger in _pair_cheapest(outcomes, lambda outcome: outcome.case.app.capacity):
        before, after = smaller.case.app.capacity, larger.case.app.capacity
        change = f"going from {before} to {after} slots"
        subject = _NEXT_SLOT.get(after, change) if after == before + 1 else change
        advice.append(_format_answer(subject, smaller, str(before), larger, f"{after} slots"))
    for smaller, larger in _pair_cheapest(outcomes, lambda outcome: outcome.case.memory_mb or inf):
        low, high = (
            "unlimited memory" if mb is None else f"{mb:g} MB"
            for mb in (smaller.case.memory_mb, larger.case.memory_mb)
        )
        advice.append(_format_answer(f"more memory ({low} to {high})", smaller, low, larger, high))
    return advice


def _pair_cheapest(
    outcomes: Sequence[Outcome], get_size: Callable[[Outcome], float]
) -> list[tuple[Outcome, Outcome]]:
    """Return the cheapest outcomes at each two consecutive sizes."""
    cheapest: dict[float, Outcome] = {}
    for outcome in sorted(outcomes, key=lambda outcome: (get_size(outcome), outcome.cost)):
        cheapest.setdefault(get_size(outcome), outcome)
    return list(pairwise(cheapest.values()))


def _format_answer(
    subject: str, smaller: Outcome, smaller_size: str, larger: Outcome, larger_size: str
) -> str:
    question = f"Is {subject} worth it?"
    savings = smaller.get_totals("cost") - larger.get_totals("cost")
    saving, margin = float(savings.mean()), compute_mean_margin(savings)
    candidate = f"{larger.case.label} with {larger_size}"
    baseline = f"{smaller.case.label} with {smaller_size}"
    if not savings.any():
        return f"{question} No. {candidate} costs the same as {baseline}."
    amount = format_amount(abs(saving), margin)
    if saving <= 0:
        answer = "No." if -saving >= (margin or 0) else "No sign of it."
        return f"{question} {answer} {candidate} costs {amount} more than {baseline}."
    evidence = f"{candidate} costs {amount} ({saving / smaller.cost:.1%}) less than {baseline}"
    if margin is None:
        return f"{question} Perhaps: {evidence}, on one seed. Run more seeds."
    if saving <= margin:
        return f"{question} Unclear: {evidence}, which may be chance. Run more seeds."
    price = f"{saving / smaller.steps:.2g}"
    return f"{question} Yes, if it costs you less than {price} of loss a step: {evidence}."
