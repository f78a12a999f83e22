import html
import re

import httpx
import pytest

from armful.adapters.dashboard.extension import add_dashboard
from tests.harness.operations import create_client, fleet, serve_fleet  # noqa: F401


class DashboardClient(httpx.Client):
    """Acts as a browser without scripts. `api` is an API client with the same `token`."""

    def __init__(self, url, token):
        super().__init__(base_url=url, trust_env=False, timeout=60)
        self.url, self.token, self.api = url, token, create_client(url, token)

    def sign_in(self, **options):
        return self.post("/sign-in", data={"token": self.token}, **options)

    def create_user(self, role):
        token = self.api.post("/tokens", json={"name": role, "role": role}).json()["token"]
        return DashboardClient(self.url, token)

    def read_text(self, path, status_code=200):
        """Return the text of the page at `path`, without markup."""
        response = self.get(path)
        assert response.status_code == status_code, response.text
        text = re.sub(r"</?(?:bdi|b|a)\b[^>]*>", "", response.text)
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())

    def read_hidden_fields(self, path):
        return dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', self.get(path).text))


@pytest.fixture
def client(fleet):  # noqa: F811
    """An admin who is signed in to the dashboard of a stored fleet."""
    with (
        serve_fleet(fleet, extensions=[add_dashboard]) as server,
        DashboardClient(*server) as admin,
    ):
        assert admin.sign_in().status_code == 303
        yield admin
