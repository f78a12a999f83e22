"""The system's Chromium, driven by Playwright, for the dashboard's tests and benchmark."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.harness.processes import require_program

TIMEOUT_MS = 60_000


@contextmanager
def launch_browser():
    """Yield a headless browser. Meanwhile this thread cannot call `asyncio.run`."""
    path = require_program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=["--disable-gpu"]) as browser,
    ):
        yield browser


def sign_in(browser, url, token, **context_options):
    """Return a page of a new browser profile that has followed a sign-in link."""
    page = browser.new_context(base_url=url, **context_options).new_page()
    page.context.set_default_timeout(TIMEOUT_MS)
    page.goto(f"/sign-in#token={token}", wait_until="commit")
    page.wait_for_selector("#header")
    return page
