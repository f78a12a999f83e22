"""The overview: savings, cost, traffic, labels and current problems."""

from fastapi import Response

from armful.adapters.dashboard.charts import (
    MAX_POINT_COUNT,
    build_overview_charts,
    mark_config_changes,
)
from armful.adapters.dashboard.problems import find_problems
from armful.adapters.dashboard.routing import CurrentPage, create_router
from armful.adapters.dashboard.scales import LinearScale
from armful.adapters.operations.records import DeviceQuery

router = create_router()


@router.get("/")
async def show_overview(page: CurrentPage) -> Response:
    app, period = page.app, page.get_period()
    if app is None or not app.device_count:
        return page.render("first_device.html")
    report = await page.service.get_savings(app.app, period)
    series = await page.service.get_time_series(app.app, period, MAX_POINT_COUNT)
    devices = (await page.service.list_devices(DeviceQuery(app=app.app))).devices
    charts = build_overview_charts(series, app.kind == "staged")
    charts["cost"] = mark_config_changes(charts["cost"], await page.service.get_config())
    estimate, half_width = report.savings.estimate or 0.0, report.savings.ci95 or 0.0
    return page.render(
        "overview.html",
        report=report,
        savings_scale=LinearScale([0.0, estimate - half_width, estimate + half_width], margin=4),
        retired_count=sum(device.retired for device in devices),
        problems=list(find_problems(page, report, devices)),
        charts=charts,
    )
