"""One interface to Chromium and to Firefox. Playwright drives only its own build of Firefox, so that has Marionette."""

import os
import shutil

import pytest


def find_browser(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        assert not os.getenv("CI"), f"CI must have {names[0]}"
        pytest.skip(f"needs {' or '.join(names)} on PATH")
    return path


class ChromiumTab:
    def __init__(self, browser):
        self.page = browser.new_page(offline=True)
        self.evaluate, self.reload = self.page.evaluate, self.page.reload

    def go_back(self, expected_url):
        self.page.go_back()  # returns early if the page that it leaves calls `history.replaceState`
        self.page.wait_for_url(expected_url)

    def open(self, url, width=1280):
        self.page.set_viewport_size({"width": width, "height": 800})
        self.page.goto(url)


class FirefoxTab:
    def __init__(self, client):
        self.client = client
        self.reload = client.refresh
        client.navigate("about:blank")

    def go_back(self, expected_url):
        self.client.go_back()
        assert self.client.get_url() == expected_url

    def open(self, url, width=1280):
        self.client.set_window_rect(width=width, height=886)  # with its toolbars
        self.client.navigate(url)
        if self.evaluate("innerWidth") > width:  # a window is at least 500 px wide
            self.evaluate(f"document.documentElement.style.width = '{width}px'")

    def evaluate(self, expression):
        return self.client.execute_script(f"return {expression}", sandbox=None)
