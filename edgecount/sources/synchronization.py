"""Assigning each recording segment its trajectory and its true start time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from edgecount.geometry import CameraConfig
from edgecount.media import Photo
from edgecount.sources import motion
from edgecount.sources.segments import RecordingSegment, to_unix_time_s
from edgecount.sources.selection import find_capture_subtitle_file
from edgecount.sources.video_telemetry import compute_zoom_ratios, read_video_telemetry
from edgecount.telemetry import Trajectory, read_log
from edgecount.utils import InputError, format_iso_utc

logger = logging.getLogger(__name__)

_ZONE_OFFSETS_H = (*range(-12, 15), -9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5, 12.75, 13.75)
_MAX_OFFSET_SPREAD_S = 6.0  # offsets that fit, and lie within this interval, are one solution
_MAX_CLOCK_ERROR_S = 30.0  # an offset this near the stated time, in some zone, is preferred to others that fit
_MAX_START_ERROR_S = 120.0
_MAX_MINOR_FRACTION = 0.25  # of the longest segment in its directory


def synchronize_segments(
    segments: list[RecordingSegment],
    trajectories: Sequence[Trajectory],
    start_times: Sequence[datetime],
    camera_config: CameraConfig,
    notes: list[str],
) -> list[RecordingSegment]:
    """Return the segments in chronological order, each with its trajectory and its files' Unix start times.

    Args:
        segments: From `find_segments`.
        trajectories: Logs in UTC, or one log for each video that is timed from the video's start.
        start_times: The stated time of the first frame of each segment, of each input path, or of all; or empty.
        camera_config: For the comparison of image motion with the trajectory, which overrides a stated time.
        notes: Receives each assumption and correction.

    Raises:
        InputError: A segment cannot be placed in time, or lies outside the log.
    """
    segments = _attach_trajectories(segments, trajectories, notes)
    synchronized = []
    for segment, start_s in zip(segments, _assign_start_times_s(segments, start_times), strict=True):
        try:
            zoned_segment = _resolve_log_zone(segment, start_s, notes)
            synchronized.append(_synchronize_segment(zoned_segment, start_s, camera_config, notes))
        except InputError as error:
            if not _is_minor(segment, segments):
                raise
            notes.append(f"Not placed by the log, but by its own tags or its overlap with other frames: {error}")
            synchronized.append(replace(segment, trajectory=None))
    if not all(_get_start_s(segment) or _is_minor(segment, segments) for segment in synchronized):
        return sorted(synchronized, key=lambda segment: _is_minor(segment, segments))
    return sorted(synchronized, key=lambda segment: _get_start_s(segment) or np.inf)


def _get_start_s(segment: RecordingSegment) -> float | None:
    return (segment.start_times_s or segment.camera_times_s)[0]


def _is_mixed_pair(segment: RecordingSegment, other: RecordingSegment) -> bool:
    """Return True if one has the photos, and the other a video, of the same directory."""
    return segment.path_index == other.path_index and segment.is_video != other.is_video


def _is_minor(segment: RecordingSegment, segments: Sequence[RecordingSegment]) -> bool:
    """Return True for a few photos in the directory of a survey video, or a short video among survey photos."""
    return segment.duration_s > 0 and any(
        segment.duration_s <= _MAX_MINOR_FRACTION * other.duration_s or segment.frame_count == 1
        for other in segments
        if _is_mixed_pair(segment, other)
    )


def _assign_start_times_s(segments: Sequence[RecordingSegment], start_times: Sequence[datetime]) -> list[float | None]:
    """Return the stated Unix time of each segment's first frame. Segments that share one keep their clock distance."""
    if not start_times:
        return [None] * len(segments)
    if len(start_times) == len(segments):
        return [to_unix_time_s(start_time) for start_time in start_times]
    path_indices = sorted({segment.path_index for segment in segments})
    is_shared = len(start_times) == 1
    if not is_shared and len(start_times) != len(path_indices):
        raise InputError(f"there are {len(segments)} videos or directories, but {len(start_times)} values of --start")
    start_times_s: list[float | None] = []
    for segment in segments:
        start_s = to_unix_time_s(start_times[0 if is_shared else path_indices.index(segment.path_index)])
        group = [other for other in segments if is_shared or other.path_index == segment.path_index]
        group = [other for other in group if not _is_minor(other, segments)] or group
        timed = [other for other in group if other.files[0].capture_time]
        untimed = [other for other in group if not other.files[0].capture_time]
        if timed and all(any(_is_mixed_pair(other, reference) for reference in timed) for other in untimed):
            group = timed
            untimed = []  # these are synchronized by their image motion
        if not any(other is segment for other in group):
            start_times_s.append(None)
        elif len(group) == 1:
            start_times_s.append(start_s)
        elif untimed:
            raise InputError(f"{untimed[0].first_path}: has no capture time; give each path its own --start")
        else:
            earliest_s = min(other.camera_times_s[0] or 0 for other in group)
            start_times_s.append(start_s + (segment.camera_times_s[0] or 0) - earliest_s)
    return start_times_s


def _attach_trajectories(
    segments: list[RecordingSegment], trajectories: Sequence[Trajectory], notes: list[str]
) -> list[RecordingSegment]:
    videos = [segment.first_path for segment in segments if segment.is_video]
    shared_trajectory = None
    if trajectories and all(trajectory.is_utc for trajectory in trajectories):
        if len({trajectory.is_zone_known for trajectory in trajectories}) > 1:
            raise InputError("--telemetry has logs in UTC and logs in local time; export them all in UTC")
        shared_trajectory = Trajectory.concatenate(trajectories)
    elif trajectories and len(trajectories) != len(videos):
        raise InputError("a log that is timed from the start of a video needs that video, one for each log")
    by_video = dict(zip(videos, trajectories, strict=False)) if not shared_trajectory else {}
    # With another log, the subtitles supply only the zoom, so their notes do not apply.
    subtitle_logs = {
        video: log for video in videos if (log := _read_subtitle_log(video, [] if trajectories else notes))
    }
    zoom_ratios = compute_zoom_ratios(
        subtitle_logs | {video: log for video, log in by_video.items() if len(log.zooms)}, notes
    )
    by_video = subtitle_logs | by_video
    return [
        replace(segment, trajectory=shared_trajectory or by_video.get(path), zoom_ratios=zoom_ratios.get(path))
        for segment in segments
        for path in [segment.first_path]
    ]


def _read_subtitle_log(video: Path, notes: list[str]) -> Trajectory | None:
    try:
        trajectory = read_video_telemetry(video)
        if not trajectory and (path := find_capture_subtitle_file(video)):
            trajectory = replace(read_log(path), zooms=np.empty((0, 3)))  # the zoom is another sensor's
    except InputError as error:
        notes.append(str(error))
        return None
    notes += trajectory.notes if trajectory else ()
    return trajectory


def _resolve_log_zone(segment: RecordingSegment, start_s: float | None, notes: list[str]) -> RecordingSegment:
    """Convert a log's local clock to UTC, if `start_s` or the photos' tags give the segment's true time."""
    if not (trajectory := segment.trajectory) or trajectory.is_zone_known:
        return segment
    capture_time = segment.files[0].capture_time
    times_s = np.array(segment.list_frame_times_s(segment.camera_times_s))
    if len(times_s) and (start_s is not None or (capture_time and capture_time.tzinfo)):
        times_s += 0 if start_s is None else start_s - times_s[0]
        coverage = {zone_h: trajectory.contains_times(times_s + 3600 * zone_h).sum() for zone_h in _ZONE_OFFSETS_H}
        if coverage[zone_h := max(coverage, key=coverage.__getitem__)]:
            notes.append(f"The log's clock has no time zone, and fits {segment.first_path.name} as UTC{zone_h:+g} h")
            return replace(segment, trajectory=trajectory.convert_to_utc(zone_h))
    notes.append(
        f"The log's clock has no time zone, so the times of {segment.first_path.name} in these notes are local, "
        "and its frames have no time_utc; --start supplies the zone"
    )
    return segment


def _synchronize_segment(
    segment: RecordingSegment, start_s: float | None, camera_config: CameraConfig, notes: list[str]
) -> RecordingSegment:
    trajectory = segment.trajectory if segment.trajectory and segment.trajectory.is_utc else None
    if start_s is None and trajectory is None:
        return segment
    name = segment.first_path.name
    first_s, *later_times_s = segment.camera_times_s
    if first_s is None and (later_times_s or start_s is None):
        raise InputError(
            f"{name}: neither it nor another photo of its folder has an EXIF time, so none can be placed in time"
        )
    first_s = first_s or 0.0
    offset_s = (start_s or 0) - first_s
    if trajectory:
        estimator = _OffsetEstimator(segment, trajectory, camera_config, notes)
        offset_s = estimator.estimate_offset_s() if start_s is None else estimator.verify_offset_s(offset_s)
    logger.info("%s starts at %s, %+.2f s from its clock", name, format_iso_utc(first_s + offset_s), offset_s)
    start_times_s = [None if time_s is None else time_s + offset_s for time_s in (first_s, *later_times_s)]
    if trajectory and not trajectory.contains_times(segment.list_frame_times_s(start_times_s)).any():
        start = format_iso_utc(first_s + offset_s)
        raise InputError(f"{name} is at {start}, but {_format_time_range(trajectory)}; check --start and its zone")
    if trajectory and not segment.is_video:
        photo_times_s = [time_s for time_s in start_times_s if time_s is not None]
        if trigger_times_s := motion.snap_to_triggers(photo_times_s, trajectory.triggers[:, 0]):
            notes.append("Photos are timed by the log's camera triggers")
            start_times_s[: len(trigger_times_s)] = trigger_times_s
    return replace(segment, start_times_s=start_times_s)


@dataclass(frozen=True)
class _OffsetEstimator:
    """Estimates the offset from a segment's camera clock to UTC, which is the trajectory's clock."""

    segment: RecordingSegment
    trajectory: Trajectory
    camera_config: CameraConfig
    notes: list[str]

    def verify_offset_s(self, stated_offset_s: float) -> float:
        """Return the offset of --start, unless the images contradict it. A few frames at turns can confirm it."""
        times_s = self.segment.get_sample_times_s() + stated_offset_s
        turn_motion = self._measure_motion(motion.select_turn_ranges(times_s, self.trajectory))
        if motion.is_offset_confirmed(turn_motion, self.trajectory, self.camera_config, stated_offset_s):
            return stated_offset_s
        offset_s, evidence = self._match_images_s(stated_offset_s)
        if offset_s is None or offset_s == stated_offset_s:
            return stated_offset_s
        error_s = offset_s - stated_offset_s
        start = format_iso_utc((self.segment.camera_times_s[0] or 0) + offset_s)
        message = f"By {evidence}, {self.segment.first_path.name} starts at {start}, {error_s:+,.2f} s from --start"
        is_in_log = self.trajectory.contains_times(times_s).any()
        if not (is_in_log or abs(error_s) <= _MAX_START_ERROR_S or _is_zone_error(error_s)):
            raise InputError(f"{message}, which is outside the log; correct --start, or give this flight's --telemetry")
        self.notes.append(f"{message}; that time is used")
        return offset_s

    def estimate_offset_s(self) -> float:
        """The camera's clock gives a first estimate, and the images override it."""
        name = self.segment.first_path.name
        capture_time = self.segment.files[0].capture_time
        times_s = np.array(self.segment.list_frame_times_s(self.segment.camera_times_s))
        zones_h = (0,) if capture_time and capture_time.tzinfo else _ZONE_OFFSETS_H if capture_time else ()
        coverage = {zone_h: int(self.trajectory.contains_times(times_s - 3600 * zone_h).sum()) for zone_h in zones_h}
        zones_h = tuple(zone_h for zone_h, count in coverage.items() if count > 0.9 * max(coverage.values()))
        zones_h = (0,) if 0 in zones_h and not self.trajectory.is_zone_known else zones_h  # both clocks are local
        hint_s = -3600.0 * zones_h[0] if len(zones_h) == 1 else None

        offset_s, evidence = self._match_images_s(hint_s)
        if offset_s is None:
            zone_count = "several" if zones_h else "no"
            clock = f"reads {format_iso_utc(times_s[0])[:-1]}, which fits in {zone_count} time zones"
            raise InputError(
                f"{name}: its motion fits the track at no one time, and its clock "
                f"{clock if capture_time else 'is not recorded'}; {_format_time_range(self.trajectory)}; give --start"
            )
        if offset_s != hint_s:
            correction = f", {offset_s:+,.2f} s from its clock" if capture_time else ""
            self.notes.append(f"By {evidence}, {name} starts at {format_iso_utc(times_s[0] + offset_s)}{correction}")
        elif capture_time and not capture_time.tzinfo and self.trajectory.is_zone_known:
            self.notes.append(
                f"{name} is timed by the camera's clock, taken as UTC{zones_h[0]:+g} h; if it is off, give --start"
            )
        return offset_s

    def _measure_motion(self, index_ranges: Sequence[range]) -> motion.ImageMotion:
        return motion.measure_image_motion(self.segment.read_samples(index_ranges), self.camera_config)

    def _match_images_s(self, hint_s: float | None) -> tuple[float | None, str]:
        """Return the offset, or `hint_s` if nothing contradicts it, and the evidence for it.

        Raises:
            InputError: The image motion contradicts `hint_s`, and fits several other offsets.
        """
        times_s = self.segment.get_sample_times_s()
        turn_ranges = [] if hint_s is None else motion.select_turn_ranges(times_s + hint_s, self.trajectory)
        image_motion = self._measure_motion(motion.select_search_ranges(len(times_s), turn_ranges))
        offsets_s = motion.find_clock_offsets_s(image_motion, self.trajectory, self.camera_config, hint_s)
        if len(offsets_s) == 1:
            return offsets_s[0], "the motion in the images"

        tags = [
            (time_s, file.frame.pose)
            for file, time_s in zip(self.segment.files, self.segment.camera_times_s, strict=True)
            if isinstance(file, Photo) and file.frame.pose and time_s is not None
        ]
        tag_offset_s = motion.match_geotags_s([tag[0] for tag in tags], [tag[1] for tag in tags], self.trajectory)
        if tag_offset_s is not None:
            if not offsets_s and hint_s is not None and abs(tag_offset_s - hint_s) <= motion.GEOTAG_TOLERANCE_S:
                return hint_s, ""
            if not offsets_s or np.abs(np.subtract(offsets_s, tag_offset_s)).min() <= 2 * motion.GEOTAG_TOLERANCE_S:
                return tag_offset_s, "the photos' GPS tags"
        if hint_s is None or not offsets_s or not self.trajectory.contains_times(times_s + hint_s).any():
            return hint_s, ""

        # Survey lines repeat, and so does their motion. Of the offsets near the hint, the first fits best.
        nearby_s = [offset_s for offset_s in offsets_s if abs(offset_s - hint_s) <= _MAX_OFFSET_SPREAD_S / 2]
        nearby_s = nearby_s or [offset_s for offset_s in offsets_s if _is_zone_error(offset_s - hint_s)]
        if nearby_s and np.ptp(nearby_s) <= _MAX_OFFSET_SPREAD_S:
            return nearby_s[0], "the motion in the images"
        stated, *candidates = (format_iso_utc(times_s[0] + offset_s) for offset_s in (hint_s, *offsets_s[:3]))
        raise InputError(
            f"{self.segment.first_path.name}: the image motion contradicts a start at {stated}, "
            f"and fits several other times, such as {', '.join(candidates)}; give the true time as --start"
        )


def _is_zone_error(error_s: float) -> bool:
    """Return True if `error_s` is near zero or near the offset of a time zone."""
    return any(abs(abs(error_s) - 3600 * abs(zone_h)) <= _MAX_CLOCK_ERROR_S for zone_h in _ZONE_OFFSETS_H)


def _format_time_range(trajectory: Trajectory) -> str:
    start, end = map(format_iso_utc, trajectory.time_range_s)
    return f"the log has positions from {start} to {end}, by {trajectory.clock_name}"
