"""One device: its decision and the reason for it, its faults, and its timeline."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from fastapi import Query, Response

from armful.adapters.dashboard.charts import assign_colors
from armful.adapters.dashboard.plans import read_plan
from armful.adapters.dashboard.routing import CurrentPage, create_router
from armful.adapters.dashboard.scales import LinearScale
from armful.adapters.operations.records import TimelineSpan

MAX_LANE_COUNT = 30

router = create_router()


class Bar(NamedTuple):
    """An interval in which an arm was hosted. `served_share` is None without counted picks."""

    start: float
    end: float
    is_shadow: bool
    served_count: int
    served_share: float | None


@router.get("/device")
async def show_device(page: CurrentPage, device_id: Annotated[str, Query(alias="id")]) -> Response:
    app, now = page.require_app(), time.time()
    device = await page.service.get_device(app.app, device_id)
    timeline = await page.service.get_timeline(app.app, device_id)
    served_counts: Counter[str] = Counter()
    for span in timeline.spans:
        served_counts.update(span.served_by_arm)
    return page.render(
        "device.html",
        device=device,
        timeline=timeline,
        lanes=_build_lanes(timeline.spans, now),
        served_counts=served_counts,
        time_scale=LinearScale([now, *(span.start for span in timeline.spans[:1])]),
        plan=read_plan(device),
        colors=assign_colors(await page.list_arms()),
    )


def _build_lanes(spans: Sequence[TimelineSpan], now: float) -> dict[str, list[Bar]]:
    """Return the bars of the most recently hosted arms, in the order of their first use."""
    lanes: dict[str, list[Bar]] = {}
    for span in spans:
        total = sum(span.served_by_arm.values())
        for arm in dict.fromkeys([*span.arms, *span.served_by_arm]):
            count = span.served_by_arm.get(arm, 0)
            share = count / total if total else None
            is_shadow = arm in span.shadow and not count
            bar = Bar(span.start, span.end or now, is_shadow, count, share)
            lanes.setdefault(arm, []).append(bar)
    recent_arms = sorted(lanes, key=lambda arm: lanes[arm][-1].end)[-MAX_LANE_COUNT:]
    return {arm: bars for arm, bars in lanes.items() if arm in recent_arms}
