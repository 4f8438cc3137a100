"""Live video: reconnection, buffering until poses arrive, and keyframe selection under load."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from math import inf, prod
from pathlib import Path

import numpy as np

from edgecount.media import open_video
from edgecount.onboard.cameras.capture import FrameStream, create_stream_factory, play_video
from edgecount.onboard.cameras.source import CameraSource
from edgecount.onboard.flight_directory import CameraResumeState
from edgecount.onboard.mavlink.vehicle import VehicleState, compute_pose_watermark_s
from edgecount.options import RunOptions, redact_secrets
from edgecount.sources import FrameAction, FrameTask, KeyframeSelector, to_unix_time_s
from edgecount.structures import Frame, RgbImage
from edgecount.utils import InputError

logger = logging.getLogger(__name__)

_MAX_BUFFERED_PX = 100_000_000  # in the frames that wait for their poses
_MAX_LAG_S = 0.12  # beyond the wait for its pose; an older frame is superseded by a newer one
_FIRST_FRAME_TIMEOUT_S = 6.0
_FRAME_TIMEOUT_S = 2.0  # then the camera is reported as lost
_DRIVER_TIMEOUT_S = 12.0  # longer than the drivers' open and read timeouts
_MAX_BLANK_RANGE = 3  # grey levels


class VideoCamera(CameraSource):
    """A CSI, USB, RTSP or GStreamer camera, or a video file that is played in real time."""

    def __init__(self, options: RunOptions, vehicle: VehicleState) -> None:
        super().__init__(options, vehicle)
        self._video = open_video(Path(options.source)) if os.path.isfile(options.source) else None
        self._open_stream = None if self._video else create_stream_factory(options)
        self._lock = threading.Lock()  # guards `_frames` and `_loadable_indices`
        self._playback_s = 0.0  # position in the video file

    def start(self, state: CameraResumeState) -> None:
        self._playback_s = state.last_video_s or self._playback_s
        self._selector = KeyframeSelector(self.config, not (self.options.every_frame or self.options.marine))
        self._frames: list[Frame] = []
        self._loadable_indices: list[int] = []  # `video_index` of the `_frames` that still have their pixels
        self._trailing_frame: Frame | None = None  # the newest unselected frame, a keyframe if no other follows it
        self._size_wh: tuple[int, int] | None = None
        self._video_indices = count(state.next_frame_index)
        self._last_frame_s = self._last_open_s = time.monotonic()
        self._timeout_s = _FIRST_FRAME_TIMEOUT_S
        self._is_exhausted = False
        super().start(state)

    def _capture_frames(self, stop_event: threading.Event) -> None:
        if self._video:
            self._buffer_frames(play_video(self._video, self._wait_for_origin_s(stop_event), stop_event), stop_event)
            self._is_exhausted = not stop_event.is_set()
        while self._open_stream and not stop_event.is_set():
            self._last_open_s = time.monotonic()
            try:
                self._buffer_frames(self._open_stream(), stop_event)
                self.error = "its stream ended"
            except OSError as error:
                self.error = redact_secrets(str(error))
            logger.debug("Camera stream closed: %s", self.error)
            stop_event.wait(0.5)

    def _wait_for_origin_s(self, stop_event: threading.Event) -> float:
        """Return the monotonic time of the file's first frame, from `--start` or from the playback position."""
        if not self.options.start:
            return time.monotonic() - self._playback_s + 0.02
        while not stop_event.wait(0.05):  # decide late, since the clock estimate improves with each message
            if (utc_offset_s := self.vehicle.utc_clock.autopilot_offset_s) is None:
                self.error = "--start waits for the autopilot's clock"
            elif (origin_s := to_unix_time_s(self.options.start) - utc_offset_s) < time.monotonic() + 0.3:
                return origin_s
            else:
                self._last_frame_s = time.monotonic()
        return time.monotonic()

    def _buffer_frames(self, frames: FrameStream, stop_event: threading.Event) -> None:
        with closing(frames):
            for frame in takewhile(lambda _: not stop_event.is_set(), frames):
                if frame.size_wh != self._size_wh and all(frame.size_wh):
                    if self._size_wh:
                        self.events.append(("resolution changed", "{}×{}".format(*frame.size_wh)))
                    self._size_wh = frame.size_wh
                self._playback_s = frame.video_s or self._playback_s
                self.error = None
                load = partial(_load_nonblank_image, frame.load)
                exposure_s = frame.clock_s - self.options.latency_s
                with self._lock:
                    self._loadable_indices.append(index := next(self._video_indices))
                    self._frames.append(replace(frame, video_index=index, clock_s=exposure_s, load=load))
                    self._evict_pixels(prod(frame.size_wh))
                self._last_frame_s = time.monotonic()
                self._timeout_s = _FRAME_TIMEOUT_S
                self.frame_event.set()

    def _evict_pixels(self, frame_px: int) -> None:
        """Enforce `_MAX_BUFFERED_PX`. The retained frames are evenly spaced and include the newest."""
        while len(self._loadable_indices) > max(3, _MAX_BUFFERED_PX // max(frame_px, 1)):
            indices = np.array(self._loadable_indices)
            video_index = self._loadable_indices.pop(1 + int((indices[2:] - indices[:-2]).argmin()))
            buffer_index = video_index - (self._frames[0].video_index or 0)
            self._frames[buffer_index] = self._frames[buffer_index].drop_pixels()

    def _poll(self, now_s: float, is_last: bool) -> list[FrameTask]:
        is_exhausted = self._is_exhausted  # read before the buffer, which the capture thread fills first
        has_timed_out = now_s - self._last_frame_s > self._timeout_s and not is_exhausted
        self.lost_since_s = self._last_frame_s if has_timed_out else None
        if self._open_stream and not is_last and now_s - max(self._last_frame_s, self._last_open_s) > _DRIVER_TIMEOUT_S:
            self._last_open_s = now_s
            self.error = "its driver hangs"
            self._restart_thread()
        frames, loadable_indices = self._pop_posed_frames(now_s, is_last)
        self.has_ended = is_exhausted and not self._frames

        tasks = []
        cutoff_s = now_s - self.options.latency_s - self.vehicle.pose_interval_s - _MAX_LAG_S
        for frame in frames:
            if self._trailing_frame:
                tasks.append(self._create_task(self._trailing_frame, FrameAction.SKIP))
            is_evicted = frame.video_index not in loadable_indices
            is_stale = is_evicted or (frame.clock_s < cutoff_s and frame.video_index != max(loadable_indices))
            action = self._select_action(frame, is_stale)
            self._trailing_frame = frame if action is None else None
            if action is not None:
                tasks.append(self._create_task(frame, action))
        if self._trailing_frame and (is_last or self.has_ended or now_s - self._last_frame_s > _FRAME_TIMEOUT_S / 4):
            self._selector.add_keyframe(self._trailing_frame)
            tasks.append(self._create_task(self._trailing_frame, FrameAction.KEYFRAME))
            self._trailing_frame = None
        return tasks

    def _select_action(self, frame: Frame, is_stale: bool) -> FrameAction | None:
        """Return None to defer the decision until the next frame arrives."""
        if self.is_paused(frame):
            return FrameAction.SKIP
        is_selected = self._selector.should_select_frame(frame)
        if is_stale:
            return FrameAction.DROP if is_selected or self.options.every_frame else FrameAction.SKIP
        if is_selected:
            self._selector.add_keyframe(frame)
            return FrameAction.KEYFRAME
        return FrameAction.DETECT if self.options.every_frame else None

    def _pop_posed_frames(self, now_s: float, is_last: bool) -> tuple[list[Frame], set[int]]:
        """Return the frames whose poses are final, and the `video_index` of those that still have their pixels."""
        if not self._frames:
            return [], set()
        trajectory = self.vehicle.get_trajectory(self._frames[0].clock_s, now_s)
        watermark_s = inf if is_last else compute_pose_watermark_s(trajectory, now_s)
        with self._lock:
            frames = list(takewhile(lambda frame: frame.clock_s <= watermark_s, self._frames))
            del self._frames[: len(frames)]
            loadable_indices = {frame.video_index or 0 for frame in frames}.intersection(self._loadable_indices)
            self._loadable_indices = [index for index in self._loadable_indices if index not in loadable_indices]
        offset_s = self.vehicle.utc_clock.offset_s
        for index, frame in enumerate(frames):
            timed_frame = replace(frame, time_s=offset_s and frame.clock_s + offset_s)
            frames[index] = self.apply_elevation(replace(timed_frame, pose=trajectory.interpolate_pose(frame.clock_s)))
        return frames, loadable_indices


def _load_nonblank_image(load: Callable[[], RgbImage]) -> RgbImage:
    """A capture card continues to send uniform frames after its camera is disconnected."""
    pixels = load()
    if np.ptp(pixels[::8, ::8], axis=(0, 1)).max() <= _MAX_BLANK_RANGE:
        raise InputError("the frame is blank")
    return pixels
