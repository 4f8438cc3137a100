"""Headless Chromium. A test module imports the fixtures with `from browser import chromium, page  # noqa: F401`."""

import shutil
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest

import peers

LAPTOP, TABLET = {"width": 1366, "height": 768}, {"width": 768, "height": 1024}


@pytest.fixture(scope="module")
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    peers.require_dependency(executable and find_spec("playwright"), "Chromium, and playwright from pip")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """A laptop-sized window. A script error, a dialog, or a request to another host fails the test."""
    context = chromium.new_context(viewport=LAPTOP)
    context.set_default_timeout(15_000)
    page, errors = context.new_page(), []

    def check_request(request):
        if urlsplit(request.url).hostname not in (None, "127.0.0.1", "localhost") and request.url[:5] != "blob:":
            errors.append(f"request to {request.url}")

    page.on("request", check_request)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: (errors.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    yield page
    context.close()
    assert not errors
