"""What every route shares: authentication, the selected app and period, and error pages."""

import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from starlette.datastructures import QueryParams

from armful.adapters.dashboard.rendering import build_url, render_template
from armful.adapters.dashboard.security import (
    SECURITY_HEADERS,
    get_cookie_name,
    get_host,
    read_form,
)
from armful.adapters.dashboard.sessions import SessionRegistry, derive_csrf_token
from armful.adapters.http.messages import ERROR_STATUSES
from armful.adapters.operations.errors import ForbiddenError, NotFoundError
from armful.adapters.operations.periods import Period, parse_period
from armful.adapters.operations.records import AppRecord, FleetStatus, TokenRecord
from armful.adapters.operations.service import FleetService
from armful.engine.protocol.errors import ArmfulError, format_suggestion


class _SignInRequiredError(Exception):
    pass


@dataclass
class User:
    """A signed-in browser. `service` records changes under the name of its token."""

    token: TokenRecord
    service: FleetService
    session_secret: str

    @property
    def is_admin(self) -> bool:
        return self.token.role == "admin"

    @property
    def csrf_token(self) -> str:
        return derive_csrf_token(self.session_secret)


@dataclass
class Page:
    """A page's request. `app` is the one that the URL names, or else the largest, if any."""

    request: Request
    user: User
    status: FleetStatus
    app: AppRecord | None

    @property
    def service(self) -> FleetService:
        return self.user.service

    def get_period(self) -> Period:
        """Return the period of the URL's `since` and `until`."""
        query = self.request.query_params
        return parse_period(query.get("since") or None, query.get("until") or None)

    def require_app(self) -> AppRecord:
        """Return `app`, or raise `NotFoundError` if the engine has no app."""
        if self.app is None:
            raise NotFoundError("The engine has no app. Add one to its config.")
        return self.app

    async def list_arms(self) -> list[str]:
        """Return the names of the app's configured arms, in order. A staged app has none."""
        settings = (await self.service.get_config()).apps.get(self.require_app().app, {})
        return [arm if isinstance(arm, str) else arm["name"] for arm in settings.get("arms", ())]

    def build_link(self, path: str, **parameters: object) -> str:
        """Return the URL of the page `path` with `parameters`, for this app and period."""
        query = self.request.query_params
        period = {name: query.get(name) for name in ("since", "until")}
        return build_url(path, **{"app": self.app and self.app.app, **period, **parameters})

    def build_self_link(self, **changes: object) -> str:
        """Return this page's URL with `changes` to its query. None removes a parameter."""
        parameters = {"app": self.app and self.app.app, **self.request.query_params, **changes}
        return build_url(self.request.scope["path"][1:], **parameters)

    def render(self, template: str, status_code: int = 200, /, **values: Any) -> Response:
        """Return `template`, rendered with `values` inside the navigation."""
        return render_template(template, status_code, page=self, app=self.app, **values)


async def _authenticate_user(request: Request) -> User:
    sessions: SessionRegistry = request.app.state.sessions
    secret = request.cookies.get(get_cookie_name(request), "")
    if not secret or not (token := await sessions.authenticate(secret, get_host(request))):
        raise _SignInRequiredError
    return User(token, request.app.state.service.for_actor(token.name), secret)


CurrentUser = Annotated[User, Depends(_authenticate_user)]


async def _load_page(request: Request, user: CurrentUser, app: str = "") -> Page:
    status = await user.service.get_status()
    largest = max(status.apps, key=lambda each: (each.configured, each.device_count), default=None)
    request.state.page = page = Page(request, user, status, largest)
    if app:
        apps = {each.app: each for each in status.apps}
        if app not in apps:
            raise NotFoundError(f"The state has no app {app!r}. {format_suggestion(app, apps)}")
        page.app = apps[app]
    return page


CurrentPage = Annotated[Page, Depends(_load_page)]


async def _load_admin_page(page: CurrentPage) -> Page:
    if not page.user.is_admin:
        token = page.user.token
        raise ForbiddenError(
            f"The token {token.name!r} has the role {token.role}, and this action needs admin."
        )
    return page


async def _read_verified_form(request: Request, user: CurrentUser) -> QueryParams:
    form = await read_form(request)
    if not secrets.compare_digest(form.get("csrf_token", "").encode(), user.csrf_token.encode()):
        raise ForbiddenError("The form is not from this session. Reload the page, and try again.")
    return form


AdminPage = Annotated[Page, Depends(_load_admin_page)]
VerifiedForm = Annotated[QueryParams, Depends(_read_verified_form)]


def get_status_code(error: ArmfulError) -> int:
    """Return the HTTP status that the API gives `error`."""
    return next(code for kind, code in ERROR_STATUSES.items() if isinstance(error, kind))


class _PageRoute(APIRoute):
    """Answers errors with pages instead of JSON, and adds the security headers."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_page_request(request: Request) -> Response:
            response: Response
            try:
                response = await handle_request(request)
            except _SignInRequiredError:
                response = _redirect_to_sign_in(request)
            except RequestValidationError as error:
                reasons = [f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()]
                response = _render_error(request, 422, " ".join(reasons))
            except ArmfulError as error:
                response = _render_error(request, get_status_code(error), str(error))
            response.headers.update(SECURITY_HEADERS)
            return response

        return handle_page_request


def create_router() -> APIRouter:
    """Return a router for pages."""
    return APIRouter(route_class=_PageRoute)


def _redirect_to_sign_in(request: Request) -> Response:
    path, query = request.scope["path"][1:], request.query_params
    target = None if path == "sign-out" else f"{path}?{query}".removesuffix("?")
    return RedirectResponse(build_url("sign-in", next=target), 303)


def _render_error(request: Request, status_code: int, message: str) -> Response:
    page = getattr(request.state, "page", None)
    values = {"page": page, "app": page and page.app, "message": message}
    return render_template("error.html", status_code, is_transient=status_code == 503, **values)
