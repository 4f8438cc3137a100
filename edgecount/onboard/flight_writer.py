"""Durable storage of a flight. When the disk fills, counts take priority over images."""

import os
import sqlite3
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

from edgecount.media import encode_jpeg
from edgecount.onboard.flight_directory import FlightDirectory, ResumeState
from edgecount.onboard.health.monitor import HealthMonitor
from edgecount.pipeline import RunWriter
from edgecount.storage import FRAME_DIRECTORY, FrameResult, sum_events_by_kind
from edgecount.structures import RgbImage
from edgecount.utils import replace_file

_COMMIT_INTERVAL_S = 0.25  # for skipped and dropped frames; FlightLoop commits the others immediately
_RESERVE_BYTES = 128_000_000
_RETRY_INTERVAL_S = 0.3
_JPEG_QUALITY = 95


class FlightWriter(RunWriter):
    """Also stores the event log and the keyframes. On a full disk, it retries a write until `stop_event` is set."""

    def __init__(self, flight: FlightDirectory, monitor: HealthMonitor, stop_event: threading.Event) -> None:
        super().__init__(flight.database, _COMMIT_INTERVAL_S, flight.downtime_s or 0)
        self._flight = flight
        self._monitor = monitor
        self._event_log = monitor.event_log
        self._stop_event = stop_event
        self._uncommitted_results: list[FrameResult] = []
        self.database.enable_write_ahead_log()  # one fsync per commit, and no reader can block it

    def reserve_disk_space(self) -> IO[bytes]:
        """Allocate space that other programs cannot take. Call it before the first write.

        Returns:
            An unlinked file, which a crash cannot leak. Closing it releases the space.
        """
        self._reserve_file = tempfile.TemporaryFile(dir=self._flight.path)  # noqa: SIM115
        self._reserved_bytes = min(_RESERVE_BYTES, self._monitor.free_bytes // 4)
        with suppress(OSError, AttributeError):  # unsupported by the file system or the platform
            os.posix_fallocate(self._reserve_file.fileno(), 0, self._reserved_bytes)
        self._report_bytes = self._reserved_bytes // 2  # retained until the end, for the tables and the report
        return self._reserve_file

    def save_keyframe(self, frame_index: int, pixels: RgbImage) -> str | None:
        """Return the JPEG's path relative to the flight directory, or None if there is no space for it."""
        name = f"{FRAME_DIRECTORY}/{frame_index:07d}.jpg"
        with suppress(OSError):
            if self._monitor.has_free_space():
                with replace_file(self._flight.path / name) as file:
                    file.write(encode_jpeg(pixels, _JPEG_QUALITY))
                return name
        return None

    def add(self, result: FrameResult) -> None:
        self._uncommitted_results.append(result)
        try:
            self.database.add_frame(result)
        except sqlite3.OperationalError as error:
            self._retry_transaction(error)

    def commit(self, **metadata_changes: Any) -> None:
        try:
            self._commit_with_events(**metadata_changes)
        except sqlite3.OperationalError as error:
            self._retry_transaction(error, **metadata_changes)

    def _commit_with_events(self, **metadata: Any) -> None:
        monitor = self._monitor
        state = ResumeState.from_vehicle(monitor.vehicle, self._flight.clock_offset_s, monitor.has_taken_off)
        if indices := self._event_log.unsaved_indices:
            self.database.write_events({index: self._event_log.events[index] for index in indices})
            metadata["event_totals"] = sum_events_by_kind(self._event_log.events)
        super().commit(**metadata, resume_state=state.to_json())
        indices.clear()
        self._uncommitted_results.clear()

    def _retry_transaction(self, error: sqlite3.OperationalError, **metadata_changes: Any) -> None:
        """The census already includes the uncommitted results, so they are never discarded; their thumbnails are."""
        start_s = time.monotonic()
        self._uncommitted_results = [replace(result, thumbnails=()) for result in self._uncommitted_results]
        while True:
            self.database.rollback()
            with suppress(OSError):
                self._monitor.check_health(time.monotonic())
            is_running = not self._stop_event.is_set()
            if not is_running and not self._reserved_bytes:
                raise error
            if (retained_bytes := self._report_bytes if is_running else 0) < self._reserved_bytes:
                self._reserve_file.truncate(retained_bytes)
                self._reserved_bytes = retained_bytes
            else:
                self._event_log.update_condition("disk full", start_s, time.monotonic(), str(error))
                time.sleep(_RETRY_INTERVAL_S)
            try:
                for result in self._uncommitted_results:
                    self.database.add_frame(result)
                self._commit_with_events(**metadata_changes)
                return self._event_log.update_condition("disk full", None, time.monotonic())
            except sqlite3.OperationalError as retry_error:
                error = retry_error
