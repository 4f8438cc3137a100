"""The event log of a flight, and the monitors of its camera, link, clocks, disk, landing and ground coverage."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf

import numpy as np
import shapely

from edgecount.geometry import Georeference, LocalProjection, complex_to_xy
from edgecount.onboard.cameras.source import CameraSource
from edgecount.onboard.flight_directory import FlightDirectory
from edgecount.onboard.health.system import notify_systemd, trim_heap
from edgecount.onboard.live_status import StatusPublisher
from edgecount.onboard.mavlink.clocks import get_system_clock_offset_s
from edgecount.options import redact_secrets
from edgecount.storage import PILOT_WARNING_KINDS, FlightEvent
from edgecount.telemetry import MAX_TELEMETRY_GAP_S

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_S = 20.0
_MIN_CLOCK_STEP_S = 1.0
_TAKE_OFF_HEIGHT_M = 3.0
_LANDING_DELAY_S = 10.0  # after disarming
_HEAP_TRIM_INTERVAL_S = 20


class EventLog:
    """Times are on the monotonic clock. `warn` is called with the kind of each event that the pilot must know of."""

    def __init__(self, events: Sequence[FlightEvent], next_frame_index: int, warn: Callable[[str], None]) -> None:
        self.events = list(events)
        self.unsaved_indices: set[int] = set()
        self.next_frame_index = next_frame_index
        self.utc_offset_s: float | None = None
        self.active_conditions: dict[str, tuple[int, float]] = {}  # by kind: (event index, start time)
        self._warn = warn
        self._warning_times_s: dict[str, float] = {}

    def add_event(self, kind: str, now_s: float, detail: str | None = None, duration_s: float | None = None) -> None:
        logger.info("Event at frame %d: %s (%s)", self.next_frame_index, kind, detail)
        self.unsaved_indices.add(len(self.events))
        time_s = self.utc_offset_s and now_s + self.utc_offset_s
        self.events.append(FlightEvent(self.next_frame_index, time_s, kind, duration_s, detail))
        self._warn_if_due(kind, now_s)

    def update_condition(self, kind: str, start_s: float | None, now_s: float, detail: str | None = None) -> None:
        """Start, extend or end an event that has a duration. `start_s` is None while the condition is false."""
        if start_s is not None and kind not in self.active_conditions:
            self.active_conditions[kind] = len(self.events), start_s
            self.add_event(kind, start_s, detail, 0.0)
        if kind not in self.active_conditions:
            return
        index, event_start_s = self.active_conditions[kind]
        event = self.events[index]
        self.events[index] = replace(event, duration_s=round(now_s - event_start_s, 2), detail=detail or event.detail)
        self.unsaved_indices.add(index)
        if start_s is None:
            del self.active_conditions[kind]
        else:
            self._warn_if_due(kind, now_s)

    def _warn_if_due(self, kind: str, now_s: float) -> None:
        if kind in PILOT_WARNING_KINDS and now_s - self._warning_times_s.get(kind, -inf) > _WARNING_INTERVAL_S:
            self._warning_times_s[kind] = now_s
            self._warn(kind)


class HealthMonitor:
    """Records the faults of one flight in `event_log`, and shows the active ones on the live page."""

    def __init__(self, flight: FlightDirectory, camera: CameraSource, publisher: StatusPublisher) -> None:
        database = flight.database
        self.event_log = EventLog(database.read_events(), database.get_next_frame_index(), publisher.publish_warning)
        self.has_taken_off = flight.has_taken_off
        self.free_bytes = shutil.disk_usage(flight.path).free
        self.start_s = self.last_check_s = self._last_trim_s = time.monotonic()
        self.vehicle = camera.vehicle
        self._directory = flight.path
        self._camera = camera
        self._link = publisher.link
        self._publisher = publisher
        self._reboot_count = self.vehicle.boot_clock.reboot_count
        self._utc_offsets_s: dict[str, float | None] = {}  # by clock, at the last check
        self._last_outage_s = -inf

    def check_health(self, now_s: float) -> None:
        """Update the event log, reset systemd's watchdog timer and sync the telemetry log."""
        self.last_check_s = now_s
        notify_systemd("WATCHDOG=1")
        self.event_log.utc_offset_s = self.vehicle.utc_clock.offset_s
        camera_error = self._camera.error and redact_secrets(self._camera.error)
        self.event_log.update_condition("camera lost", self._camera.lost_since_s, now_s, camera_error)
        while self._camera.events:
            kind, detail = self._camera.events.pop(0)
            self.event_log.add_event(kind, now_s, detail)
        if self._camera.options.mavlink:
            self._check_link(now_s)
        self._check_clocks(now_s)
        is_airborne = self.vehicle.has_fix(now_s) and self.vehicle.relative_alt_m > _TAKE_OFF_HEIGHT_M
        self.has_taken_off |= is_airborne and bool(self.vehicle.is_armed())
        self.free_bytes = shutil.disk_usage(self._directory).free
        self.event_log.update_condition("disk filling", None if self.has_free_space() else now_s, now_s)
        self._publisher.update_page(conditions=list(self.event_log.active_conditions), free_bytes=self.free_bytes)
        self._link.sync_log()
        if now_s - self._last_trim_s > _HEAP_TRIM_INTERVAL_S:
            self._last_trim_s = now_s
            trim_heap()

    def has_free_space(self) -> bool:
        """Return whether images may be stored."""
        return self.free_bytes > 1e6 * self._camera.options.keep_free_mb

    def has_landed(self) -> bool:
        """Return whether the aircraft has flown and disarmed, and no photo is pending."""
        if not self.has_taken_off or self._camera.pending_count or self.vehicle.is_armed() is not False:
            return False
        return time.monotonic() - self.vehicle.arming_changes[-1][0] > _LANDING_DELAY_S

    def _check_link(self, now_s: float) -> None:
        message_s = max(self.vehicle.last_message_s, self.start_s)
        fix_s = max(self.vehicle.last_fix_s, self.start_s, self._last_outage_s)
        is_link_lost = now_s - message_s > MAX_TELEMETRY_GAP_S
        is_gps_lost = self.vehicle.is_connected(now_s) and message_s - fix_s > MAX_TELEMETRY_GAP_S
        self.event_log.update_condition("link lost", message_s if is_link_lost else None, now_s, self._link.error)
        self.event_log.update_condition("GPS lost", fix_s if is_gps_lost else None, now_s)
        self._last_outage_s = now_s if is_link_lost else self._last_outage_s

    def _check_clocks(self, now_s: float) -> None:
        if self.vehicle.boot_clock.reboot_count != self._reboot_count:
            self._reboot_count = self.vehicle.boot_clock.reboot_count
            self.has_taken_off = False
            self.event_log.add_event("autopilot reboot", now_s)
        autopilot_offset_s = self.vehicle.utc_clock.autopilot_offset_s
        offsets_s = {"this computer's": get_system_clock_offset_s(), "the autopilot's": autopilot_offset_s}
        for clock_name, offset_s in offsets_s.items():
            step_s = 0 if offset_s is None else offset_s - (self._utc_offsets_s.get(clock_name) or offset_s)
            if abs(step_s) > _MIN_CLOCK_STEP_S:
                self.event_log.add_event("clock step", now_s, f"{clock_name}, by {step_s:+,.1f} s")
        self._utc_offsets_s = offsets_s


class CoverageMonitor:
    """The ground footprints of the keyframes, for the live map and for gap warnings."""

    def __init__(self) -> None:
        self.footprints: list[list[float]] = []  # metres east and north of the nadir point and of the four corners
        self.previous_polygon: shapely.Polygon | None = None  # set it to None to ignore the next gap
        self._projection: LocalProjection | None = None

    def add_keyframe(self, georeference: Georeference) -> float:
        """Return the gap in metres between this footprint and the previous one."""
        if not georeference.projection or len(outline := georeference.footprint) < 4:
            return 0.0
        self._projection = self._projection or georeference.projection
        points = np.r_[georeference.nadir, outline[:: len(outline) // 4][:4]]
        if georeference.projection != self._projection:
            points = self._projection.lat_lon_to_ground(*georeference.projection.ground_to_lat_lon(points).T)
        self.footprints.append(complex_to_xy(points).round(1).ravel().tolist())
        polygon = shapely.Polygon(complex_to_xy(points[1:]))
        gap_m = float(self.previous_polygon.distance(polygon)) if self.previous_polygon else 0.0
        self.previous_polygon = polygon
        return gap_m
