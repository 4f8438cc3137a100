"""The routes of the live page. Images are encoded per request, so a flight with no viewer pays nothing for them."""

import base64
import time
from typing import Any

from flask import Flask, request

from edgecount.media import encode_jpeg
from edgecount.onboard import LiveStatus
from edgecount.structures import resize_image
from edgecount.web.server import create_page_app

_MAX_IMAGE_SIDE_PX = 1280


def create_live_app(status: LiveStatus, token: str | None) -> Flask:
    """Creates the app that shows a flight in progress.

    Args:
        status: Read on every request.
        token: The secret that each request must carry, or None to serve loopback host names only.

    Returns:
        An app for `serve_app`.
    """
    app = create_page_app("live.html", token)

    @app.get("/state")
    def get_state() -> dict[str, Any]:
        """Omits the footprints and the image that the page has already received."""
        snapshot = status.get_snapshot()
        is_same_flight = request.args.get("flight_name") == snapshot.flight_name
        received_count = request.args.get("footprint_count", 0, int) if is_same_flight else 0
        state = {
            **vars(snapshot),
            "totals": [*snapshot.totals.items()],
            "validation": snapshot.validation and snapshot.validation.model_dump(),
            "footprints": snapshot.footprints[received_count:],
        }
        if frame := state.pop("latest_frame"):
            age_s = time.monotonic() - frame.published_s
            state["frame"] = {"index": frame.index, "latency_s": frame.latency_s, "age_s": age_s}
            if not is_same_flight or request.args.get("frame_index", type=int) != frame.index:
                scale = min(1, _MAX_IMAGE_SIDE_PX / max(frame.pixels.shape))
                jpeg = encode_jpeg(resize_image(frame.pixels, scale), 80)
                state["frame"]["image_url"] = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
                state["frame"]["detections_xy"] = (frame.detections.xy * scale).round(1).tolist()
                state["frame"]["animal_px"] = frame.animal_px * scale
        return state

    return app
