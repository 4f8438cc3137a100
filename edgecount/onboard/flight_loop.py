"""The main loop of one flight, from its first frame to its finalized census."""

import threading
import time
from dataclasses import replace

from edgecount import pipeline
from edgecount.onboard.cameras.source import CameraSource
from edgecount.onboard.flight_directory import FlightDirectory
from edgecount.onboard.flight_writer import FlightWriter
from edgecount.onboard.health.monitor import CoverageMonitor, HealthMonitor
from edgecount.onboard.health.system import notify_systemd
from edgecount.onboard.live_status import LiveFrame, LiveSnapshot, StatusPublisher
from edgecount.pipeline import FrameDetector, FrameObserver, FramePipeline, ProcessedFrame
from edgecount.results import Validation, ValidationTally
from edgecount.sources import FrameAction, FrameTask
from edgecount.storage import TELEMETRY_LOG_NAME, FrameRow

_POLL_TIMEOUT_S = 0.02
_HEALTH_INTERVAL_S = 0.5
_MIN_WARNING_FRAMES = 3  # with fewer, one outlier makes the total unvalidated


class FlightLoop(FrameObserver):
    """Feeds the frames of `camera` to one `FramePipeline`, and observes that pipeline's results."""

    def __init__(
        self, flight: FlightDirectory, camera: CameraSource, publisher: StatusPublisher, stop_event: threading.Event
    ) -> None:
        self._flight = flight
        self._camera = camera
        self._options = camera.options
        self._publisher = publisher
        self._stop_event = stop_event
        self._monitor = HealthMonitor(flight, camera, publisher)
        self._event_log = self._monitor.event_log
        self._writer = FlightWriter(flight, self._monitor, stop_event)
        self._coverage = CoverageMonitor()
        self._frame_counts = flight.database.count_frames_by_status()
        self._totals: dict[str, int] | None = None  # a cache, which is cleared when the census may have changed
        self._tally = ValidationTally(flight.database.read_metadata().model or {})
        self._warned_reasons: set[str] = set()
        for row in flight.database.iter_frame_rows("used"):
            self._tally_frame(row)

    def run(self, detector: FrameDetector | None) -> None:
        """Process frames until `stop_event` is set, a video file ends or the aircraft lands, then finalize the census.

        Args:
            detector: None for `--record-only`.
        """
        self._species_names = detector.species if detector else ()
        self._publisher.link.set_log_path(self._flight.path / TELEMETRY_LOG_NAME)
        observers = [pipeline.TrackThumbnailObserver(self._monitor.has_free_space), self]
        if self._options.overlay and detector:
            observers.append(pipeline.OverlayObserver(self._flight.path, detector.species))
        with FramePipeline(self._writer, detector, self._options, self._camera.config, observers) as self._pipeline:
            with self._writer.reserve_disk_space():
                self._process_frames()
            notify_systemd("WATCHDOG_USEC=600000000")  # pose graph optimization of a long flight takes minutes
            self._publisher.link.set_log_path(None)
            self._pipeline.finish()

    def _process_frames(self) -> None:
        self._camera.start(self._flight.read_camera_state())
        try:
            self._start_flight()
            while not (self._stop_event.is_set() or self._camera.has_ended or self._monitor.has_landed()):
                if self._pipeline.pending_count <= self._camera.max_pipeline_backlog:
                    for task in self._camera.poll(time.monotonic()):
                        self._pipeline.submit(self._convert_to_flight_clock(task))
                self._pipeline.poll(_POLL_TIMEOUT_S)
                if not self._pipeline.pending_count:  # else `after_write` does it, so a hung stage trips the watchdog
                    self._update_status_if_due()
                    self._camera.frame_event.wait(_POLL_TIMEOUT_S)
        finally:
            self._camera.stop()
        self._pipeline.process(map(self._convert_to_flight_clock, self._camera.poll(time.monotonic(), is_last=True)))
        utc_clock = self._camera.vehicle.utc_clock
        if utc_clock.autopilot_offset_s is None and utc_clock.offset_s:
            self._event_log.add_event("system time", time.monotonic())
        self._update_status()

    def _start_flight(self) -> None:
        if self._camera.ignored_photos is not None:
            self._writer.commit(ignored_camera_files=self._camera.ignored_photos)
        if self._flight.downtime_s is not None:
            self._event_log.add_event("restart", self._monitor.start_s, duration_s=round(self._flight.downtime_s, 2))
            for *_, georeference in self._flight.database.iter_online_georeferences():
                self._coverage.add_keyframe(georeference)
        self._publisher.live_status.snapshot = LiveSnapshot(self._flight.path.name, self._coverage.footprints)
        self._update_status()

    def _convert_to_flight_clock(self, task: FrameTask) -> FrameTask:
        return replace(task, frame=replace(task.frame, clock_s=task.frame.clock_s + self._flight.clock_offset_s))

    def before_write(self, frame: ProcessedFrame) -> ProcessedFrame:
        """Log the frame's events, and save it if it is a video keyframe."""
        now_s = time.monotonic()
        task = frame.task
        row = frame.result.row
        exposure_s = task.frame.clock_s - self._flight.clock_offset_s
        if is_paused := self._camera.is_paused(replace(task.frame, clock_s=exposure_s)):
            self._coverage.previous_polygon = None
        self._event_log.update_condition("paused", exposure_s if is_paused else None, exposure_s)
        is_video_keyframe = task.action is FrameAction.KEYFRAME and task.frame.video_index is not None
        is_blank = is_video_keyframe and frame.pixels is None  # a frame on which the detector fails has its pixels
        if is_video_keyframe:
            detail = row.error if is_blank else None
            self._event_log.update_condition("camera blank", now_s if is_blank else None, now_s, detail)
        if row.error and not is_blank:
            self._publisher.progress.note(f"Failed: {row.error}")
        if task.action is not FrameAction.KEYFRAME or frame.pixels is None:
            return frame
        if frame.result.georeference and (gap_m := self._coverage.add_keyframe(frame.result.georeference)):
            self._event_log.add_event("ground uncovered", now_s, f"{gap_m:.1f} m")
        # Frames from the ground are not in the census, and would fill the disk before take-off.
        should_save = self._options.record_only or (self._options.save_frames and row.census_status is not None)
        if is_video_keyframe and should_save and (name := self._writer.save_keyframe(task.index, frame.pixels)):
            return replace(frame, result=replace(frame.result, row=replace(row, image=name)))
        return frame

    def after_write(self, frame: ProcessedFrame) -> None:
        """Commit the frame immediately if it was decoded, and show it on the live page."""
        self._event_log.next_frame_index = frame.task.index + 1
        self._frame_counts[frame.result.row.status] += 1
        self._tally_frame(frame.result.row)
        if frame.task.action not in (FrameAction.KEYFRAME, FrameAction.DETECT):
            return
        self._writer.commit()
        self._totals = None
        if frame.pixels is not None:
            latency_s = time.monotonic() + self._flight.clock_offset_s - frame.task.frame.clock_s
            live_frame = LiveFrame(frame.task.index, frame.pixels, frame.result.detections, frame.animal_px, latency_s)
            self._publisher.update_page(latest_frame=live_frame)
        self._update_status_if_due()

    def _update_status_if_due(self) -> None:
        if time.monotonic() - self._monitor.last_check_s > _HEALTH_INTERVAL_S:
            self._update_status()

    def _update_status(self) -> None:
        self._monitor.check_health(time.monotonic())
        self._writer.commit()
        self._publisher.update_page(frame_counts=dict(self._frame_counts), pending_count=self._camera.pending_count)
        if self._totals is None and (census := self._pipeline.census):
            self._totals = dict(zip(self._species_names, census.count_by_species().tolist(), strict=True))
        validation = self._tally.build_validation() if self._tally.frame_count else None
        self._publisher.publish_totals(self._totals, self._event_log.next_frame_index, validation)
        if validation and self._tally.frame_count >= _MIN_WARNING_FRAMES:
            self._warn_once(validation)

    def _tally_frame(self, row: FrameRow) -> None:
        if row.census_status is not None:
            self._tally.add_frame(row)

    def _warn_once(self, validation: Validation) -> None:
        for reason in validation.reasons:
            # The scale of every flight is unknown until it reaches its first animals.
            if reason not in self._warned_reasons and (reason != "unknown_scale" or any((self._totals or {}).values())):
                self._warned_reasons.add(reason)
                self._publisher.publish_warning(f"unvalidated, {reason.replace('_', ' ')}")
