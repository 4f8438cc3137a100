"""Estimation of tethered photos' exposure times from triggers, arrival times and image motion."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgecount.geometry import CameraConfig
from edgecount.media import Photo
from edgecount.onboard.cameras import trigger_matching
from edgecount.onboard.cameras.source import CameraSource
from edgecount.onboard.cameras.trigger_matching import MAX_DOWNLOAD_S, TimeArray, TriggerMatch
from edgecount.onboard.mavlink.clocks import get_system_clock_offset_s
from edgecount.sources import ImageMotion, find_clock_offsets_s, measure_image_motion, to_unix_time_s
from edgecount.structures import Frame
from edgecount.telemetry import Trajectory

_MIN_DECISIVE_PHOTOS = 4
_MAX_OFFSET_CHANGE_S = 0.6  # a camera clock with 1 s resolution explains a change of up to this
_TYPICAL_DOWNLOAD_S = 5.0  # a camera clock that implies a longer download may be slow
_MAX_MOTION_PHOTOS = 400
_MAX_UNREGISTERED_PHOTOS = 12  # if none of these registers, the ground is featureless or the photos do not overlap
_MOTION_BATCH_SIZE = 8  # the flight loop blocks on each batch


class PhotoMotion:
    """The image motion between consecutive photos. A wrong time predicts it on a straight line, but not in a turn."""

    def __init__(self, camera_config: CameraConfig) -> None:
        self._camera_config = camera_config
        self._motion = ImageMotion(np.empty((0, 2)), np.empty(0, complex), np.empty(0))  # its times are photo indices
        self._measured_count = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether further photos will not be measured."""
        max_count = _MAX_MOTION_PHOTOS if len(self._motion.rotation_rad) else _MAX_UNREGISTERED_PHOTOS
        return self._measured_count >= max_count

    def measure_photos(self, frames: Sequence[Frame]) -> None:
        """Register the next batch of `frames`, which are all the photos so far."""
        indices = range(max(self._measured_count - 1, 0), min(len(frames), self._measured_count + _MOTION_BATCH_SIZE))
        if len(indices) > 1 and not self.is_exhausted:
            batch = [replace(frames[index], clock_s=index) for index in indices]
            columns = vars(self._motion).values(), vars(measure_image_motion(batch, self._camera_config)).values()
            self._motion = ImageMotion(*map(np.concatenate, zip(*columns, strict=True)))
        self._measured_count = indices.stop

    def find_offsets_s(self, times_s: TimeArray, trajectory: Trajectory, hint_s: float | None) -> list[float]:
        """Return the offsets to the photos' `times_s` at which `trajectory` explains the motion.

        The result is `[hint_s]` if that offset explains it.
        """
        if len(trajectory.fixes) < 2:
            return []
        motion = replace(self._motion, times_s=times_s[self._motion.times_s.astype(int)])
        return find_clock_offsets_s(motion, trajectory, self._camera_config, hint_s)


class PhotoTimer:
    """Times all photos of one flight of `camera`, and adds an event to it when earlier times are revised."""

    def __init__(self, camera: CameraSource) -> None:
        self.resumed_utc_offset_s: float | None = None  # from the camera's clock to UTC, as used before a restart
        self.is_ambiguous = False  # whether the latest times are only the most likely of several hypotheses
        self._camera = camera
        self._motion = PhotoMotion(camera.config)
        self._frames: list[Frame] = []
        self._capture_s: TimeArray = np.empty(0)
        self._arrived_s: TimeArray = np.empty(0)
        self._has_time_zone = False
        self._known_offset_s: float | None = None  # from the camera's clock to the monotonic clock
        self._applied_offset_s: float | None = None  # likewise

    def add_photo(self, photo: Photo) -> None:
        """Add a photo whose `clock_s` is its arrival time. One without a capture time is ignored."""
        if photo.capture_time:
            self._frames.append(photo.frame)
            self._capture_s = np.append(self._capture_s, to_unix_time_s(photo.capture_time))
            self._arrived_s = np.append(self._arrived_s, photo.frame.clock_s)
            self._has_time_zone = bool(photo.capture_time.tzinfo)

    def compute_exposures_s(self, triggers_s: TimeArray, now_s: float, can_wait: bool) -> list[float | None] | None:
        """Return the exposures of all added photos on the monotonic clock, or None to wait for more evidence."""
        utc_offset_s = self._camera.vehicle.utc_clock.offset_s or get_system_clock_offset_s()
        if (to_utc_s := self.resumed_utc_offset_s) is None:
            arrived_s = self._arrived_s + utc_offset_s
            to_utc_s = trigger_matching.estimate_time_zone_offset_s(self._capture_s, arrived_s, self._has_time_zone)
        elif self._known_offset_s is None:
            self._known_offset_s = to_utc_s - utc_offset_s
        clock_offset_s = None if to_utc_s is None else to_utc_s - utc_offset_s

        if matches := self._match_triggers(triggers_s, clock_offset_s, now_s):
            offset_s: float | None = matches[0].offset_s
            is_ambiguous = len(matches) > 1
        else:
            offset_s, is_ambiguous = self._verify_camera_clock(clock_offset_s, now_s)
        if is_ambiguous and can_wait and not self._motion.is_exhausted:
            return None
        self.is_ambiguous = is_ambiguous and offset_s is not None
        if offset_s is None:
            return [None] * len(self._frames)
        if self._applied_offset_s is not None and abs(offset_s - self._applied_offset_s) > _MAX_OFFSET_CHANGE_S:
            self._camera.events.append(("photo timing revised", f"by {offset_s - self._applied_offset_s:+.1f} s"))
        self._applied_offset_s = offset_s
        return list((matches[0].exposures_s if matches else self._capture_s + offset_s).tolist())

    def _match_triggers(self, triggers_s: TimeArray, clock_offset_s: float | None, now_s: float) -> list[TriggerMatch]:
        """Return the pairings that remain plausible, the most likely first, with the exposures of all photos."""
        if not len(triggers_s) or self._arrived_s.max() < triggers_s[0]:
            return []
        first = int(np.argmax(self._arrived_s >= triggers_s[0]))  # earlier photos cannot have a trigger
        idle_s = now_s - self._arrived_s.max()
        matches = trigger_matching.match_triggers(
            self._capture_s[first:], self._arrived_s[first:], triggers_s, clock_offset_s, idle_s, self._known_offset_s
        )
        for index, match in enumerate(matches):
            exposures_s = np.r_[self._capture_s[:first] + match.offset_s, match.exposures_s]
            matches[index] = replace(match, exposures_s=exposures_s + self._camera.options.latency_s)
        if len(matches) > 1:
            self._motion.measure_photos(self._frames)
            trajectory = self._camera.vehicle.get_trajectory(min(match.exposures_s[0] for match in matches), now_s)
            matches = [
                match for match in matches if self._motion.find_offsets_s(match.exposures_s, trajectory, 0.0) == [0.0]
            ] or matches
        if len(matches) == 1 and len(self._frames) - first >= _MIN_DECISIVE_PHOTOS:
            self._known_offset_s = matches[0].offset_s
        # A pairing that needs an extra photo is too unlikely to wait for, though later motion may still select it.
        return [match for match in matches if match.paired_count == matches[0].paired_count]

    def _verify_camera_clock(self, clock_offset_s: float | None, now_s: float) -> tuple[float | None, bool]:
        """Without triggers, return the offset that the motion confirms or corrects, and whether it is ambiguous."""
        if self._known_offset_s is not None:
            return self._known_offset_s, False
        if not self._camera.options.mavlink:
            return clock_offset_s, False
        max_offset_s = float((self._arrived_s - self._capture_s).min())
        self._motion.measure_photos(self._frames)
        trajectory = self._camera.vehicle.get_trajectory(self._arrived_s.min() - MAX_DOWNLOAD_S, now_s)
        offsets_s = self._motion.find_offsets_s(self._capture_s, trajectory, None)
        offsets_s = [offset_s for offset_s in offsets_s if offset_s <= max_offset_s + _MAX_OFFSET_CHANGE_S]
        if len(offsets_s) == 1:
            hinted_offsets_s = self._motion.find_offsets_s(self._capture_s, trajectory, clock_offset_s)
            self._known_offset_s = clock_offset_s if hinted_offsets_s == [clock_offset_s] else offsets_s[0]
            return self._known_offset_s, False
        return clock_offset_s, clock_offset_s is None or max_offset_s - clock_offset_s > _TYPICAL_DOWNLOAD_S
