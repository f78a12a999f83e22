"""The list of devices, with search, filters and sorting."""

from typing import Annotated, Literal

from fastapi import Query, Response

from armful.adapters.dashboard.charts import assign_colors
from armful.adapters.dashboard.routing import CurrentPage, create_router
from armful.adapters.operations.records import DeviceQuery, DeviceSortKey, DeviceState

DEVICES_PER_PAGE = 50

router = create_router()


@router.get("/devices")
async def show_devices(
    page: CurrentPage,
    search: str = "",
    group: str = "",
    arm: str = "",
    state: DeviceState | Literal[""] = "",
    sort: DeviceSortKey = "trouble",
    order: Literal["asc", "desc"] = "asc",
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    if page.app is None or not page.app.device_count:
        return page.render("first_device.html")
    query = DeviceQuery(
        app=page.app.app,
        search=search or None,
        group=group or None,
        arm=arm or None,
        state=state or None,
        sort=sort,
        descending=order == "desc",
        offset=offset,
        limit=DEVICES_PER_PAGE,
    )
    return page.render(
        "devices.html",
        query=query,
        result=await page.service.list_devices(query),
        colors=assign_colors(await page.list_arms()),
    )
