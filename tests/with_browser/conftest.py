import os
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

from smhook.report.live import app
from smhook.storage import open_store

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def tab():
    """One for all tests: a new one costs seconds."""
    with sync_playwright() as playwright:
        path = os.environ.get("SMHOOK_TEST_CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        page, complaints = browser.new_page(color_scheme="dark"), []
        page.set_default_timeout(60_000)
        own = ("file:", "data:", "http://127.0.0.1:")
        page.on("console", lambda entry: entry.type == "error" and complaints.append(entry.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda x: x.url.startswith(own) or complaints.append(x.url))
        yield page, complaints


@pytest.fixture
def page(tab):
    """Afterwards, no error may have occurred, and no request but to the page's own server."""
    page, complaints = tab
    page.set_viewport_size({"width": 1300, "height": 500})
    page.context.set_offline(False)
    complaints.clear()
    yield page
    assert [x for x in complaints if "ERR_CONNECTION" not in str(x)] == []


@pytest.fixture
def server(tmp_path):
    server = app.make(open_store(tmp_path), 0)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    server.shutdown()
