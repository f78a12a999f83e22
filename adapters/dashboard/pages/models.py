"""The models of a hosting app, or the actions and plans of a staged app."""

from operator import attrgetter
from typing import Annotated, get_args

from fastapi import Query, Response

from armful.adapters.dashboard.charts import (
    MAX_POINT_COUNT,
    assign_colors,
    build_traffic_share_chart,
    mark_config_changes,
)
from armful.adapters.dashboard.heat_map import build_heat_map, get_verdict
from armful.adapters.dashboard.plans import Plan, read_plan
from armful.adapters.dashboard.routing import CurrentPage, Page, create_router
from armful.adapters.dashboard.scales import LinearScale
from armful.adapters.operations.records import AppRecord, DeviceQuery, RolloutState

ARMS_PER_PAGE = 50
PLAN_SAMPLE_SIZE = 20

router = create_router()


@router.get("/models")
async def show_models(page: CurrentPage, offset: Annotated[int, Query(ge=0)] = 0) -> Response:
    if (app := page.app) is None:
        return page.render("first_device.html")
    if app.kind == "staged":
        return await _show_plans(page, app)
    period = page.get_period()
    report = await page.service.get_arms(app.app, period)
    series = await page.service.get_time_series(app.app, period, MAX_POINT_COUNT)
    colors = assign_colors(arm.name for arm in report.arms)
    chart = build_traffic_share_chart(series, colors)
    states = get_args(RolloutState)
    arms = sorted(report.arms, key=lambda arm: states.index(arm.state))
    shown_arms = arms[offset : offset + ARMS_PER_PAGE]
    bounds = [
        (arm.comparison.difference or 0.0) + sign * (arm.comparison.ci95 or 0.0)
        for arm in shown_arms
        for sign in (-1, 1)
    ]
    return page.render(
        "models.html",
        report=report,
        arms=shown_arms,
        offset=offset,
        page_size=ARMS_PER_PAGE,
        colors=colors,
        loss_scale=LinearScale([0.0, *bounds], margin=4),
        get_verdict=get_verdict,
        traffic_chart=mark_config_changes(chart, await page.service.get_config()),
        heat_maps={
            dimension: build_heat_map(arms, shown_arms, attrgetter(f"by_{dimension}"))
            for dimension in ("context", "group")
        },
    )


async def _show_plans(page: Page, app: AppRecord) -> Response:
    query = DeviceQuery(app=app.app, sort="picks", descending=True, limit=PLAN_SAMPLE_SIZE)
    devices_by_plan: dict[Plan, list[str]] = {}
    for record in (await page.service.list_devices(query)).devices:
        if plan := read_plan(await page.service.get_device(app.app, record.device)):
            devices_by_plan.setdefault(plan, []).append(record.device)
    return page.render(
        "plans.html",
        settings=(await page.service.get_config()).apps.get(app.app),
        plans=sorted(devices_by_plan.items(), key=lambda item: -len(item[1])),
        sample_size=PLAN_SAMPLE_SIZE,
    )
