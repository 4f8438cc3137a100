"""Status output of a flight: the live page's state, MAVLink status messages and progress lines."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edgecount.onboard.health.system import read_temperature_c
from edgecount.onboard.mavlink.connection import MavlinkConnection
from edgecount.onboard.mavlink.vehicle import VehicleState
from edgecount.results import Validation
from edgecount.structures import Detections, RgbImage
from edgecount.utils import Progress


@dataclass(frozen=True)
class LiveFrame:
    """The most recently committed frame on which detection ran."""

    index: int
    pixels: RgbImage
    detections: Detections
    animal_px: float
    latency_s: float  # from exposure to commit
    published_s: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class LiveSnapshot:
    """The state of the current flight. The defaults apply before the first flight starts."""

    flight_name: str | None = None
    footprints: Sequence[list[float]] = ()  # `CoverageMonitor.footprints`, which only grows
    has_landed: bool = False
    totals: Mapping[str, int] = field(default_factory=dict)  # animals by species
    validation: Validation | None = None  # of the totals; None until a frame is in the census
    conditions: Sequence[str] = ()  # the kinds of the active events
    frame_counts: Mapping[str, int] = field(default_factory=dict)  # by status
    pending_count: int = 0  # queued photos
    free_bytes: int | None = None
    latest_frame: LiveFrame | None = None
    is_link_up: bool = False
    height_m: float | None = None  # above the take-off point; None without a GPS fix
    temperature_c: float | None = None


class LiveStatus:
    """The flight loop replaces `snapshot`, which holds only references. The web server calls `get_snapshot`."""

    def __init__(self, vehicle: VehicleState) -> None:
        self.snapshot = LiveSnapshot()
        self._vehicle = vehicle

    def get_snapshot(self) -> LiveSnapshot:
        """Return `snapshot` with the current link state, height and temperature."""
        is_link_up = self._vehicle.is_connected(now_s := time.monotonic())
        height_m = self._vehicle.relative_alt_m if self._vehicle.has_fix(now_s) else None
        return replace(self.snapshot, is_link_up=is_link_up, height_m=height_m, temperature_c=read_temperature_c())


class StatusPublisher:
    """Publishes to the ground station, the live page and the terminal, for all flights of one `run`."""

    def __init__(self, link: MavlinkConnection, progress: Progress) -> None:
        self.link = link
        self.progress = progress
        self.live_status = LiveStatus(link.vehicle)

    def update_page(self, **changes: Any) -> None:
        """Replace fields of the `LiveSnapshot`."""
        self.live_status.snapshot = replace(self.live_status.snapshot, **changes)

    def publish_totals(
        self, totals: Mapping[str, int] | None, frame_count: int, validation: Validation | None = None
    ) -> None:
        """Publish the animals by species, or None with `--record-only`, and whether the model's validation applies.

        Call it only after a commit, so that a power cut cannot lose a total that the pilot has received.
        """
        if totals is None:
            status = f"recording, {len(self.live_status.snapshot.footprints):,} placed"
        else:
            self.update_page(totals=totals, validation=validation)
            self.link.animal_count = sum(totals.values())
            status = f"{self.link.animal_count} animals"
            if validation and validation.status != "validated":
                status += f", {validation.status}"
        self.link.status_text = f"edgecount: {status}"
        self.progress.advance(frame_count, None, status)

    def publish_warning(self, event_kind: str) -> None:
        self.link.queue_warning(f"edgecount: {event_kind}")
        self.progress.note(f"Warning: {event_kind}")

    def publish_landing(self) -> None:
        self.link.status_text = f"{self.link.status_text}, landed"
        self.update_page(has_landed=True)
