"""Driving the review page in Chromium, and its API over HTTP."""

import json
import urllib.error
import urllib.request

# The page's clock advances only when a test advances it.
_MANUAL_CLOCK = "window.clockMs = 0; performance.now = () => window.clockMs;"


def post_command(url, command, body, **headers):
    """Returns the HTTP status."""
    headers = {"Content-Type": "application/json", **headers}
    request = urllib.request.Request(f"{url}api/{command}", json.dumps(body).encode(), headers)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status


class ReviewPageDriver:
    def __init__(self, page, url):
        self.page = page
        page.add_init_script(_MANUAL_CLOCK)
        page.goto(url)
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def advance_clock(self, duration_ms):
        self.page.evaluate("durationMs => window.clockMs += durationMs", duration_ms)

    def press(self, *keys, delay_ms=1000):
        for key in keys:
            self.advance_clock(delay_ms)
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def click(self, selector, delay_ms=1000):
        self.advance_clock(delay_ms)
        self.page.click(selector)
        self.wait_until_idle()

    def move_mouse(self, *xy):
        """Moves the mouse to a position in the frame's pixels."""
        canvas_box = self.page.locator("#frame").bounding_box()
        x, y = self.page.evaluate("xy => viewport.toScreen(...xy)", xy)
        self.page.mouse.move(canvas_box["x"] + x, canvas_box["y"] + y)

    def drag(self, start_xy, end_xy=None):
        """Without `end_xy`, this is a click."""
        self.move_mouse(*start_xy)
        self.page.mouse.down()
        self.move_mouse(*end_xy or start_xy)
        self.page.mouse.up()
        self.wait_until_idle()

    def get_annotations(self):
        return self.page.evaluate("frameView.page.annotations")
