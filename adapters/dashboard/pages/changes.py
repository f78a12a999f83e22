"""The change log, the config's versions, and rolling back to one."""

from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import RedirectResponse

from armful.adapters.dashboard.routing import (
    AdminPage,
    CurrentPage,
    Page,
    VerifiedForm,
    create_router,
)

CHANGES_PER_PAGE = 50

router = create_router()


@router.get("/changes")
async def show_changes(
    page: CurrentPage, before: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    return page.render(
        "changes.html",
        changes=await page.service.list_changes(CHANGES_PER_PAGE, before),
        config=await page.service.get_config(),
        before=before,
    )


@router.get("/rollback")
async def show_rollback(page: AdminPage, version: int) -> Response:
    return await _render_rollback(page, version)


@router.post("/rollback")
async def roll_back_config(page: AdminPage, version: int, form: VerifiedForm) -> Response:
    if form.get("current_version") != str((await page.service.get_config()).version):
        return await _render_rollback(page, version, is_outdated=True)
    await page.service.roll_back_config(version)
    return RedirectResponse(page.build_link("changes", app=None), 303)  # the app may be gone


async def _render_rollback(page: Page, version: int, *, is_outdated: bool = False) -> Response:
    return page.render(
        "rollback.html",
        409 if is_outdated else 200,
        version=version,
        change=await page.service.roll_back_config(version, dry_run=True),
        is_outdated=is_outdated,
    )
