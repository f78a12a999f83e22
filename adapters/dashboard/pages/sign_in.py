"""Signing in with a token, and signing out."""

import re
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse

from armful.adapters.dashboard.rendering import render_template
from armful.adapters.dashboard.routing import CurrentUser, VerifiedForm, create_router
from armful.adapters.dashboard.security import (
    get_cookie_name,
    get_cookie_options,
    get_host,
    read_form,
)
from armful.adapters.dashboard.sessions import SESSION_LIFETIME_SECONDS, SessionRegistry
from armful.adapters.operations.errors import ForbiddenError

_PAGE_PATTERN = re.compile(r"[a-z]*(\?[!-~]*)?")

router = create_router()


@router.get("/sign-in")
async def show_sign_in() -> Response:
    return render_template("sign_in.html", page=None, error=None)


@router.post("/sign-in")
async def sign_in(request: Request, target: Annotated[str, Query(alias="next")] = "") -> Response:
    sessions: SessionRegistry = request.app.state.sessions
    try:
        token = (await read_form(request)).get("token", "").strip()
        secret = await sessions.create_session(token, get_host(request))
    except ForbiddenError as error:
        return render_template("sign_in.html", 403, page=None, error=error)
    response = RedirectResponse(f"./{target if _PAGE_PATTERN.fullmatch(target) else ''}", 303)
    options = get_cookie_options(request)
    response.set_cookie(get_cookie_name(request), secret, SESSION_LIFETIME_SECONDS, **options)
    return response


@router.post("/sign-out")
async def sign_out(request: Request, user: CurrentUser, _: VerifiedForm) -> Response:
    await request.app.state.sessions.delete_session(user.session_secret)
    response = RedirectResponse("./sign-in", 303)
    response.delete_cookie(get_cookie_name(request), **get_cookie_options(request))
    return response
