"""The live page: its access control, its content, and its response to a lost connection."""

import urllib.request

from browser import chromium, page  # noqa: F401
from edgecount.onboard import LiveFrame, LiveSnapshot, LiveStatus, VehicleState
from edgecount.results import Validation
from edgecount.structures import Detections
from edgecount.web import create_live_app, serve_app


def test_page_requires_token_or_loopback_host():
    with_token = create_live_app(LiveStatus(VehicleState()), "twelve-chars").test_client()
    assert [with_token.get(path).status_code for path in ("/state", "/static/live.js", "/state?token=é")] == [403] * 3
    assert [with_token.get(path).status_code for path in ("/?token=twelve-chars", "/state")] == [200] * 2
    local = create_live_app(LiveStatus(VehicleState()), None).test_client()
    header_sets = {"Host": "rebound.example"}, {"Origin": "http://other.example"}, {}
    assert [local.get("/state", headers=headers).status_code for headers in header_sets] == [403, 403, 200]


def test_page_shows_flight_and_reports_lost_connection(page, colony):  # noqa: F811
    status = LiveStatus(VehicleState())
    with serve_app(create_live_app(status, None), "127.0.0.1", 0) as url:
        page.goto(url)
        page.get_by_text("Starting").wait_for()
        status.snapshot = LiveSnapshot(
            flight_name="flight-0003",
            totals={"<script>": 1200, "seal": 34},
            footprints=[[0, 0, -30, 20, 30, 20, 30, -20, -30, -20]],
            conditions=["GPS lost"],
            validation=Validation(status="unvalidated", reasons=["unfamiliar_imagery"], unfamiliar_frame_fraction=0.6),
            frame_counts={"used": 5, "dropped": 2},
            free_bytes=9 * 10**9,
            latest_frame=LiveFrame(17, colony[0], Detections.from_arrays(colony[1]), 6, 0.1),
        )
        page.get_by_text("GPS lost").wait_for()
        assert page.inner_text("header > div >> nth=0") == "1,234 <script> 1,200 · seal 34"
        assert page.inner_text("#validation").startswith("Unvalidated: unfamiliar imagery (60% of frames).")
        assert page.evaluate("document.getElementById('frame').width") == 1000
        page.locator("#scale-bar", has_text="20 m").wait_for()
        query = "flight_name=flight-0003&footprint_count=1&frame_index=17"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}state?{query}") as response:
            assert len(response.read()) < 700
        page.route("**/state?*", lambda route: route.abort())
        page.get_by_text("out of date").wait_for()
