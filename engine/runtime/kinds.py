"""The kinds of app that one engine serves."""

from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.session import HostingSession
from armful.engine.sessions.session import AnySession
from armful.engine.staged.app import StagedApp
from armful.engine.staged.session import StagedSession

AnyApp = HostingApp | StagedApp

APP_KINDS: dict[str, type[AnyApp]] = {"hosting": HostingApp, "staged": StagedApp}
SESSION_KINDS: dict[str, type[AnySession]] = {"hosting": HostingSession, "staged": StagedSession}
