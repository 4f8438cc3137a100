"""A tethered stills camera: its photos are copied, timed, and queued on disk until they are counted."""

import shutil
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import zip_longest
from math import prod
from pathlib import Path

import numpy as np

from edgecount.media import Photo, iter_input_files, read_photo
from edgecount.onboard.cameras.directory_watcher import DirectoryWatcher, SensorFilter, compute_stored_name, store_photo
from edgecount.onboard.cameras.photo_timer import PhotoTimer
from edgecount.onboard.cameras.source import CameraSource
from edgecount.onboard.flight_directory import CameraResumeState
from edgecount.onboard.mavlink.vehicle import compute_pose_watermark_s
from edgecount.sources import FrameAction, FrameTask, attach_pose, compute_camera_clock_offset_s, to_unix_time_s
from edgecount.storage import PHOTO_DIRECTORY, TELEMETRY_LOG_NAME
from edgecount.telemetry import Trajectory, read_tlog
from edgecount.utils import InputError

_POLL_INTERVAL_S = 0.2
_MAX_BATCH_SIZE = 4
_MAX_BATCH_PX = 100_000_000  # the pipeline holds up to two batches
_MAX_INITIAL_AGE_S = 60.0  # the program that downloads the photos may start before edgecount
_IDLE_TIMEOUT_S = 8.0  # without a new photo, no more timing evidence is expected
_TIMING_TIMEOUT_S = 600.0  # shorter than the span of VehicleState's sample buffer
_PHOTO_TIMEOUT_S = 20.0  # the camera is reported as lost if triggers produce no photo for this long


class TetheredCamera(CameraSource):
    """Counts the photos that another program writes to the directory `options.source`.

    Until a photo is timed, its frame's `clock_s` is its arrival time.
    """

    def start(self, state: CameraResumeState) -> None:
        self._directory = state.directory
        self._watcher = DirectoryWatcher(Path(self.options.source), self.options.out)
        self._filter = SensorFilter()
        self._timer = PhotoTimer(self)
        self._known_names = {path.name for path in self.options.out.glob(f"*/{PHOTO_DIRECTORY}/*")}  # of all flights
        self._new_batches: deque[list[Photo]] = deque()  # waiting for their poses
        self._untimed: list[Photo] = []  # waiting for timing evidence
        self._tasks: deque[FrameTask] = deque()  # waiting for the pipeline
        self._undroppable_count = 0
        self._start_s = self._last_photo_s = time.monotonic()
        self._triggers_s = np.empty(0)
        self._resumed_trajectory: Trajectory | None = None  # from before a restart, in UTC
        self.ignored_photos = state.ignored_photos
        if self.ignored_photos is None:
            self.ignored_photos = sorted(self._watcher.find_old_photos(_MAX_INITIAL_AGE_S) - self._known_names)
            self.events += [("photo from before", name) for name in self.ignored_photos]
        self._known_names.update(self.ignored_photos)
        if (photo_directory := self._directory / PHOTO_DIRECTORY).is_dir():
            with suppress(InputError):
                self._resumed_trajectory = read_tlog(self._directory / TELEMETRY_LOG_NAME, self.vehicle.system_id)
            self._timer.resumed_utc_offset_s = compute_camera_clock_offset_s(self._directory, state.photo_rows)
            counted_names = {Path(row.image).name for row in state.photo_rows}
            backlog = [path for path in iter_input_files(photo_directory) if path.name not in counted_names]
            self._new_batches.append([self._read_photo(path, self._start_s) for path in backlog])
        super().start(state)

    def _read_photo(self, path: Path, arrived_s: float) -> Photo:
        photo = read_photo(path)
        stored_path = path.relative_to(self._directory) if path.is_relative_to(self._directory) else path
        return replace(photo, frame=replace(photo.frame, path=stored_path, clock_s=arrived_s))

    def _capture_frames(self, stop_event: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = stop_event.wait(_POLL_INTERVAL_S)
            now_s = time.monotonic()
            try:
                paths, duplicates = self._filter.select_paths(self._watcher.poll_new_files(now_s), now_s, is_last)
                self.events += [("photo of another sensor", path.name) for path in duplicates]
                batch = [photo for path in paths if (photo := self._store_if_new(path))]
            except OSError as error:
                self.error = f"{error.filename}: {error.strerror}"
                continue
            self.error = None
            if batch:
                self._new_batches.append(batch)
                self._last_photo_s = time.monotonic()
                self.frame_event.set()

    def _store_if_new(self, path: Path) -> Photo | None:
        if (name := compute_stored_name(path)) in self._known_names:
            return None
        self._known_names.add(name)
        has_free_space = shutil.disk_usage(self._directory).free > 1e6 * self.options.keep_free_mb
        stored_path = store_photo(path, self._directory / PHOTO_DIRECTORY / name, should_copy=has_free_space)
        return self._read_photo(stored_path, self._watcher.write_times_s[path])

    def _poll(self, now_s: float, is_last: bool) -> list[FrameTask]:
        self._update_triggers(now_s)
        if self._untimed:  # the delay of these photos is not due to slow inference, so they are never dropped
            self._undroppable_count = self._count_queued_photos()
        self._tasks += self._release_photos(now_s, is_last)
        if self._tasks:  # successive batches overlap
            photo_px = max(prod(self._tasks[0].frame.size_wh), 1)
            self.max_pipeline_backlog = min(max(_MAX_BATCH_PX // photo_px, 1), _MAX_BATCH_SIZE)
        batch_size = len(self._tasks) if is_last else min(len(self._tasks), self.max_pipeline_backlog)
        tasks = [self._tasks.popleft() for _ in range(batch_size)]
        if is_last:
            self.events += [("photo half written", None)] * self._watcher.incomplete_count
            if self._timer.is_ambiguous:
                self.events.append(("photo timing ambiguous", None))
            for index in range(self._undroppable_count, len(tasks)):  # their files remain, for `replay`
                if tasks[index].action is FrameAction.KEYFRAME:
                    tasks[index] = replace(tasks[index], action=FrameAction.DROP)
        self._undroppable_count -= min(len(tasks), self._undroppable_count)
        unread_count = self._watcher.incomplete_count + len(self._filter.deadlines_s)
        self.pending_count = self._count_queued_photos() + unread_count
        if self._tasks:
            self.frame_event.set()
        return tasks

    def _count_queued_photos(self) -> int:
        return len(self._tasks) + len(self._untimed) + sum(map(len, self._new_batches))

    def _update_triggers(self, now_s: float) -> None:
        latest_s = self._triggers_s[-1] if len(self._triggers_s) else self._start_s
        recent_s = self.vehicle.get_trajectory(max(latest_s, now_s - 30), now_s).triggers[:, 0]
        self._triggers_s = np.union1d(self._triggers_s, recent_s[recent_s > latest_s + 0.01])
        unanswered_s = self._triggers_s[self._triggers_s > self._last_photo_s]
        is_overdue = len(unanswered_s) > 2 and now_s - unanswered_s[0] > _PHOTO_TIMEOUT_S
        self.lost_since_s = (self.lost_since_s or now_s) if self.error else unanswered_s[0] if is_overdue else None

    def _has_final_poses(self, batch: list[Photo], now_s: float) -> bool:
        arrived_s = max((photo.frame.clock_s for photo in batch), default=0)
        return compute_pose_watermark_s(self.vehicle.get_trajectory(arrived_s, now_s), now_s) >= arrived_s

    def _release_photos(self, now_s: float, is_last: bool) -> list[FrameTask]:
        """Time the new photos. They are withheld while more than one pairing with the triggers is plausible."""
        previous_count = len(self._untimed)
        while self._new_batches and (is_last or self._has_final_poses(self._new_batches[0], now_s)):
            batch = self._new_batches.popleft()
            for photo in sorted(batch, key=lambda photo: to_unix_time_s(photo.capture_time or datetime.max)):
                self._untimed.append(photo)
                self._timer.add_photo(photo)
        if not self._untimed:
            return []
        is_idle = now_s - self._last_photo_s > _IDLE_TIMEOUT_S
        can_wait = not (is_last or is_idle or now_s - self._untimed[0].frame.clock_s > _TIMING_TIMEOUT_S)
        if can_wait and len(self._untimed) == previous_count:
            return []
        dated_count = sum(bool(photo.capture_time) for photo in self._untimed)
        exposures_s = self._timer.compute_exposures_s(self._triggers_s, now_s, can_wait) if dated_count else []
        if exposures_s is None:
            return []
        photos = sorted(self._untimed, key=lambda photo: not photo.capture_time)
        self._untimed = []
        return self._create_tasks(photos, exposures_s[len(exposures_s) - dated_count :], now_s)

    def _create_tasks(self, batch: list[Photo], exposures_s: list[float | None], now_s: float) -> list[FrameTask]:
        utc_offset_s = self.vehicle.utc_clock.offset_s
        trajectory = self.vehicle.get_trajectory(min(filter(None, exposures_s), default=now_s), now_s)
        tasks = []
        for frame, exposure_s in zip_longest([photo.frame for photo in batch], exposures_s):
            if exposure_s is not None:
                frame = replace(frame, clock_s=exposure_s, time_s=utc_offset_s and exposure_s + utc_offset_s)
                pose = trajectory.interpolate_pose(exposure_s)
                if not pose and self._resumed_trajectory and frame.time_s:
                    pose = self._resumed_trajectory.interpolate_pose(frame.time_s)
                frame = attach_pose(frame, pose or frame.pose)
            elif self.options.mavlink and not frame.pose:
                self.events.append(("photo untimed", str(frame.path)))
            action = FrameAction.SKIP if self.is_paused(frame) else FrameAction.KEYFRAME
            tasks.append(self._create_task(self.apply_elevation(frame), action))
        return tasks
