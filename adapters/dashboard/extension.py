"""Adding the dashboard's routes to the HTTP application."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles

from armful.adapters.dashboard.pages import (
    changes,
    commands,
    device,
    devices,
    models,
    overview,
    sign_in,
)
from armful.adapters.dashboard.security import SECURITY_HEADERS
from armful.adapters.dashboard.sessions import SessionRegistry
from armful.adapters.operations.service import FleetService


class _RevalidatedFiles(StaticFiles):
    """Browsers revalidate each file, so an upgrade never pairs new pages with old scripts."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update({**SECURITY_HEADERS, "Cache-Control": "no-cache"})
        return response


def add_dashboard(application: FastAPI, service: FleetService) -> None:
    """Serve the dashboard at the root of `application`. This is an `http.Extension`."""
    application.state.sessions = SessionRegistry(service)
    for page in (overview, models, devices, device, commands, changes, sign_in):
        application.include_router(page.router, include_in_schema=False)
    application.mount("/static", _RevalidatedFiles(directory=Path(__file__).with_name("static")))
