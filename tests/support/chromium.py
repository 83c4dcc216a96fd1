"""Fixtures that drive Chromium. A folder of tests imports them in its conftest."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    paths = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=next(filter(None, paths), None), args=offline)


@pytest.fixture
def page(browser):
    "A page that must raise no error, run none of a log's text, and fetch nothing."
    page = browser.new_page()
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request.url))
    yield page
    assert not trouble and page.title() != "run"
    page.close()
