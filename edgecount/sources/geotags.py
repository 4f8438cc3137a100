"""Assigning the rows of geotag files to photos: by file name, by DJI's sequence number, or by exposure time."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from edgecount.geometry import LocalProjection
from edgecount.media import Photo
from edgecount.sources.segments import RecordingSegment, merge_poses, to_unix_time_s
from edgecount.structures import Pose
from edgecount.telemetry import Trajectory
from edgecount.utils import InputError

_Geotag = tuple[Pose, float | None]  # and its Unix time

_SEQUENCE_NUMBER = re.compile(r".*_(\d{4})(?:_\D.*)?")
# Distances from the photo's own GPS tag, which may lag by seconds. Beyond the limit, the row belongs to another photo.
_MAX_DISTANCE_M = 50.0
_MAX_NAMED_DISTANCE_M = 1000.0
_MAX_TIME_ERROR_S = 1.0  # camera clocks count whole seconds
_MIN_TIMED_FRACTION = 0.8
_ANCHOR_PHOTO_COUNT = 3


def apply_geotags(
    segments: Sequence[RecordingSegment], trajectories: Sequence[Trajectory], notes: list[str]
) -> list[RecordingSegment] | None:
    """Return the segments with each photo's geotag as its pose, or None if no photo has a geotag.

    A photo retains the values of its own tags that the geotag lacks.

    Raises:
        InputError: Several rows match a photo equally well.
    """
    geotags_by_key = defaultdict(list)
    events = []
    for trajectory in trajectories:
        for name, time_s in trajectory.geotag_times_s.items():
            if pose := trajectory.interpolate_pose(time_s):
                geotag = pose, time_s if trajectory.is_utc and trajectory.is_zone_known else None
                geotags_by_key[PureWindowsPath(name).name.casefold()].append(geotag)
                if name.startswith(("#", "event ")):
                    events.append(geotag)
    for key in list(geotags_by_key):  # a list may name the raw files, and the photos be their JPEGs
        geotags_by_key[Path(key).stem] += geotags_by_key[key] if Path(key).suffix else []

    geotags: dict[Path, _Geotag] = {}
    all_photos = []
    for segment in segments:
        photos = [file for file in segment.files if isinstance(file, Photo)]
        named = {photo.frame.path: match for photo in photos if (match := _match_name(photo, geotags_by_key))}
        geotags |= named or _match_times(photos, events)
        all_photos += photos
    if not geotags:
        return None
    if missing_names := [photo.frame.path.name for photo in all_photos if photo.frame.path not in geotags]:
        notes.append(
            f"{len(missing_names):,} photos have no geotag, and keep their own tags, such as {missing_names[0]}"
        )
    tagged_photos = [photo for photo in all_photos if photo.frame.path in geotags]
    distances_m = [_measure_distances_m(photo, [geotags[photo.frame.path]])[0] for photo in tagged_photos]
    if (distance_m := np.median(distances_m)) > _MAX_DISTANCE_M:
        notes.append(
            f"The geotags are typically {distance_m:.0f} m from the photos' GPS tags; are they of this flight?"
        )

    def tag_photo(photo: Photo) -> Photo:
        pose, time_s = geotags[photo.frame.path]
        frame = replace(photo.frame, pose=merge_poses(pose, photo.frame.pose), time_s=time_s or photo.frame.time_s)
        return replace(photo, frame=frame)

    return [
        replace(
            segment,
            files=[
                tag_photo(file) if isinstance(file, Photo) and file.frame.path in geotags else file
                for file in segment.files
            ],
        )
        for segment in segments
    ]


def _measure_distances_m(photo: Photo, geotags: Sequence[_Geotag]) -> list[float]:
    """Return the distance of each geotag from the photo's own position, or zeros if it has none."""
    if not (pose := photo.frame.pose):
        return [0.0] * len(geotags)
    lats_deg, lons_deg = np.reshape([(other.lat_deg, other.lon_deg) for other, _ in geotags], (-1, 2)).T
    return list(np.abs(LocalProjection(pose.lat_deg, pose.lon_deg).lat_lon_to_ground(lats_deg, lons_deg)))


def _match_name(photo: Photo, geotags_by_key: dict[str, list[_Geotag]]) -> _Geotag | None:
    path = photo.frame.path
    number = _SEQUENCE_NUMBER.fullmatch(path.stem)
    keys = [path.name.casefold(), path.stem.casefold(), *([f"#{int(number[1])}"] if number else [])]
    if not (key := next(filter(geotags_by_key.get, keys), None)):
        return None
    candidates = geotags_by_key[key]
    if len(set(candidates)) > 1 and not photo.frame.pose:
        raise InputError(
            f"{path}: matches {len(candidates)} geotags, and has no GPS tag; replay each flight separately"
        )
    distances_m = _measure_distances_m(photo, candidates)
    max_distance_m = _MAX_DISTANCE_M if key.startswith("#") else _MAX_NAMED_DISTANCE_M
    return candidates[int(np.argmin(distances_m))] if min(distances_m) <= max_distance_m else None


def _match_times(photos: Sequence[Photo], events: Sequence[_Geotag]) -> dict[Path, _Geotag]:
    """Find the camera clock's offset at which the most photos coincide with an event."""
    timed_photos = [photo for photo in photos if photo.capture_time]
    if not (timed_photos and events):
        return {}
    photo_times_s = np.array([to_unix_time_s(photo.capture_time) for photo in photos if photo.capture_time])
    events = sorted(events, key=lambda event: event[1] or 0)
    event_times_s = np.array([time_s for _, time_s in events], float)
    midpoints_s = (event_times_s[1:] + event_times_s[:-1]) / 2
    anchors_s = photo_times_s[:: max(1, len(photo_times_s) // _ANCHOR_PHOTO_COUNT)]
    best_count = 0
    assignments: set[tuple[int, ...]] = set()
    for offset_s in np.subtract.outer(event_times_s, anchors_s).ravel():
        indices = np.searchsorted(midpoints_s, photo_times_s + offset_s)
        indices[np.abs(event_times_s[indices] - photo_times_s - offset_s) >= _MAX_TIME_ERROR_S] = -1
        if (match_count := int(np.count_nonzero(np.bincount(indices + 1)[1:]))) > best_count:
            best_count, assignments = match_count, set()
        if match_count == best_count:
            assignments.add(tuple(indices.tolist()))
    if best_count < _MIN_TIMED_FRACTION * len(timed_photos):
        return {}

    def measure_error_m(indices: tuple[int, ...]) -> float:
        pairs = [(photo, events[index]) for photo, index in zip(timed_photos, indices, strict=True) if index >= 0]
        return float(
            np.median([_measure_distances_m(photo, [event])[0] for photo, event in pairs[:: 1 + len(pairs) // 20]])
        )

    if len(assignments) > 1 and not any(photo.frame.pose for photo in timed_photos):
        raise InputError(
            f"{timed_photos[0].frame.path.parent}: the times of {len(timed_photos):,} photos fit the {len(events):,} "
            "events at several clock offsets; give a geotag file that names each photo"
        )
    if measure_error_m(best_indices := min(sorted(assignments), key=measure_error_m)) > _MAX_DISTANCE_M:
        return {}
    return {
        photo.frame.path: events[index] for photo, index in zip(timed_photos, best_indices, strict=True) if index >= 0
    }
