"""The interface between the flight loop and a video or stills camera."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from edgecount import geometry
from edgecount.onboard.flight_directory import CameraResumeState
from edgecount.onboard.mavlink.vehicle import VehicleState
from edgecount.options import RunOptions
from edgecount.sources import FrameAction, FrameTask, build_camera_config
from edgecount.structures import Frame


class CameraSource(ABC):
    """Captures frames on a background thread, so that capture never waits for inference."""

    # The flight loop polls only while the pipeline has at most this many frames. Video uses 0: under overload, any
    # backlog adds latency and selects keyframes in bursts, which leaves longer gaps in the ground coverage.
    max_pipeline_backlog = 0
    has_ended = False  # only a video file ends
    lost_since_s: float | None = None
    error: str | None = None  # the reason that the camera is lost
    pending_count = 0  # queued photos
    ignored_photos: Sequence[str] | None = None  # in the watched directory before the flight; stored for resumption
    elevation: "geometry.ElevationModel | None" = None  # quoted, since GDAL is slow to import

    def __init__(self, options: RunOptions, vehicle: VehicleState) -> None:
        self.options = options
        self.config = build_camera_config(options)
        self.vehicle = vehicle
        self.frame_event = threading.Event()  # set when `poll` may have a result
        self.events: list[tuple[str, str | None]] = []  # (kind, detail), consumed by HealthMonitor
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None
        self._thread_exception: Exception | None = None

    def start(self, state: CameraResumeState) -> None:
        """Start capturing for a new or resumed flight."""
        self._task_indices = count(state.next_frame_index)
        self._restart_thread()

    def stop(self) -> None:
        self._stop_event.set()
        if self._thread:
            self._thread.join(3)

    def poll(self, now_s: float, is_last: bool = False) -> list[FrameTask]:
        """Return, in order, the frames whose poses are final, or all remaining frames if `is_last`.

        Each frame's `clock_s` is its exposure time on the monotonic clock.
        """
        if self._thread_exception:
            raise self._thread_exception
        self.frame_event.clear()
        return self._poll(now_s, is_last)

    def apply_elevation(self, frame: Frame) -> Frame:
        """Return `frame` with its height above the ground from `--dem`, where the DEM has data."""
        if not (self.elevation and frame.pose):
            return frame
        pose = self.elevation.correct_pose_height(frame.pose, self.vehicle.get_home_trajectory(), None)
        return replace(frame, pose=pose)

    def is_paused(self, frame: Frame) -> bool:
        """Return whether `--min-height` excludes `frame`. An unknown height or arming state never excludes it."""
        if (min_height_m := self.options.min_height) is None:
            return False
        height_m = frame.pose.relative_alt_m if frame.pose else None
        return self.vehicle.is_armed(frame.clock_s) is False or (height_m is not None and height_m < min_height_m)

    def _create_task(self, frame: Frame, action: FrameAction) -> FrameTask:
        has_pixels = action in (FrameAction.KEYFRAME, FrameAction.DETECT)
        return FrameTask(next(self._task_indices), frame if has_pixels else frame.drop_pixels(), action)

    def _restart_thread(self) -> None:
        """The previous thread is signalled but not joined, since it may be blocked in a driver."""
        self._stop_event.set()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, args=(self._stop_event,), name="camera", daemon=True)
        self._thread.start()

    def _run_thread(self, stop_event: threading.Event) -> None:
        try:
            self._capture_frames(stop_event)
        except Exception as error:  # `poll` raises it, so that the flight does not continue without frames
            self._thread_exception = error

    @abstractmethod
    def _capture_frames(self, stop_event: threading.Event) -> None: ...

    @abstractmethod
    def _poll(self, now_s: float, is_last: bool) -> list[FrameTask]: ...
