"""A real browser."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.servers import need

BROWSER = "chromium-headless-shell"
expect.set_options(timeout=60_000)


@contextmanager
def browser_page():
    need(BROWSER)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(BROWSER))
        yield browser.new_page(viewport={"width": 1280, "height": 720})
        browser.close()
