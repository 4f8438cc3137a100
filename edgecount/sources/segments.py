"""The files of a replay, grouped into segments that each have one camera clock."""

from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgecount.media import Photo, VideoFile, find_images, is_video, open_video, read_photo
from edgecount.structures import Frame, Pose
from edgecount.telemetry import TelemetrySeries, Trajectory
from edgecount.utils import InputError

RecordedFile = Photo | VideoFile
_FileT = TypeVar("_FileT", bound=RecordedFile)

# A group is missing if its first field is.
_POSE_FIELD_GROUPS = (
    ("height_m", "height_source", "relative_alt_m"),
    ("altitude_m",),
    ("yaw_deg", "roll_deg", "pitch_deg"),
    ("gimbal_deg",),
)
_SAMPLE_INTERVAL_S = 0.7
_CUE_TOLERANCE_S = 0.002
_MIN_SURVEY_PHOTO_COUNT = 10  # with fewer, an unreadable video in their directory is assumed to be the survey
_UNTIMED_PHOTO_INTERVAL_S = 2.0


def to_unix_time_s(timestamp: datetime) -> float:
    """Return the Unix time. A timestamp with no zone is read as UTC, never as this computer's local time."""
    return timestamp.replace(tzinfo=timestamp.tzinfo or timezone.utc).timestamp()


def get_file_path(file: RecordedFile) -> Path:
    return file.path if isinstance(file, VideoFile) else file.frame.path


def attach_pose(frame: Frame, pose: Pose | None) -> Frame:
    """Return `frame` with `pose`, completed from the photo's tags."""
    return replace(frame, pose=pose and merge_poses(pose, frame.pose))


def merge_poses(pose: Pose, tagged_pose: Pose | None) -> Pose:
    """Return `pose`, with the heights and angles that it lacks from `tagged_pose`."""
    if not tagged_pose:
        return pose
    names = [name for group in _POSE_FIELD_GROUPS if getattr(pose, group[0]) is None for name in group]
    return replace(pose, **{name: getattr(tagged_pose, name) for name in names})


def sort_by_capture_time(files: Sequence[_FileT]) -> list[_FileT]:
    """Camera file numbers wrap around, so names do not give the order. Files with no time are last."""
    return sorted(files, key=lambda file: to_unix_time_s(file.capture_time) if file.capture_time else np.inf)


@dataclass(frozen=True)
class RecordingSegment:
    """One video, or a sequence of photos."""

    files: list[RecordedFile]
    trajectory: Trajectory | None = None
    start_times_s: list[float | None] | None = None  # Unix time of each file's first frame, after synchronization
    path_index: int = 0  # of the input path that contains it
    zoom_ratios: TelemetrySeries | None = None  # (N, 2) seconds from the start of the video, and `Frame.zoom_ratio`

    @property
    def is_video(self) -> bool:
        return isinstance(self.files[0], VideoFile)

    @property
    def first_path(self) -> Path:
        return get_file_path(self.files[0])

    @property
    def camera_times_s(self) -> list[float | None]:
        """Each file's start by the camera's clock. A video with no creation time starts at 0."""
        default_s = 0.0 if self.is_video else None
        return [to_unix_time_s(file.capture_time) if file.capture_time else default_s for file in self.files]

    @property
    def frame_count(self) -> int | None:
        return video.frame_count if isinstance(video := self.files[0], VideoFile) else len(self.files)

    @property
    def duration_s(self) -> float:
        """The approximate length of the recording."""
        if isinstance(video := self.files[0], VideoFile):
            return video.duration_s or 0
        return _UNTIMED_PHOTO_INTERVAL_S * len(self.files)

    def list_frame_times_s(self, start_times_s: Sequence[float | None]) -> list[float]:
        """Return the time of each photo, or of each half second of video, given each file's start."""
        return [
            start_s + offset_s
            for file, start_s in zip(self.files, start_times_s, strict=True)
            if start_s is not None
            for offset_s in (np.arange(0, file.duration_s or 600, 0.5).tolist() if isinstance(file, VideoFile) else [0])
        ]

    def iter_frames(self, fallback_start_s: float) -> Iterator[Frame]:
        """Yield the frames with their times and poses. Files with no time get a clock from `fallback_start_s` on."""
        start_times_s = self.start_times_s or [
            file.frame.time_s if isinstance(file, Photo) else None for file in self.files
        ]
        for index, (file, start_s) in enumerate(zip(self.files, start_times_s, strict=True)):
            untimed_s = fallback_start_s + _UNTIMED_PHOTO_INTERVAL_S * index
            clock_s = start_s or (to_unix_time_s(file.capture_time) if file.capture_time else untimed_s)
            for frame in file.iter_frames() if isinstance(file, VideoFile) else [file.frame]:
                offset_s = frame.video_s if isinstance(file, VideoFile) else 0.0
                time_s = None if start_s is None or offset_s is None else start_s + offset_s
                pose = frame.pose
                if self.trajectory:
                    log_time_s = time_s if self.trajectory.is_utc else offset_s
                    pose = None if log_time_s is None else self.trajectory.interpolate_pose(log_time_s)
                    time_s = time_s if self.trajectory.is_zone_known else None
                timing: dict[str, Any] = {"time_s": time_s, "clock_s": clock_s + (offset_s or 0)}
                yield attach_pose(replace(frame, **timing, zoom_ratio=self._get_zoom_ratio(offset_s)), pose)

    def _get_zoom_ratio(self, video_s: float | None) -> float:
        if self.zoom_ratios is None or video_s is None:
            return 1.0
        cue_index = bisect_right(self.zoom_ratios, video_s + _CUE_TOLERANCE_S, key=lambda row: row[0]) - 1
        return float(self.zoom_ratios[max(cue_index, 0), 1])

    def select_middle_pose(self) -> Pose | None:
        """Return a pose from the middle of the log or of the tagged photos, without decoding a frame."""
        poses = [file.frame.pose for file in self.files if isinstance(file, Photo) and file.frame.pose]
        tagged_pose = poses[len(poses) // 2] if poses else None
        if not self.trajectory:
            return tagged_pose
        pose = self.trajectory.interpolate_pose(self.trajectory.fixes[len(self.trajectory.fixes) // 2, 0])
        return pose and merge_poses(pose, tagged_pose)

    def get_sample_times_s(self) -> NDArray[np.float64]:
        """Return the camera-clock times at which `read_samples` can read a frame, in increasing order."""
        times_s = np.array([time_s for time_s in self.camera_times_s if time_s is not None])
        if isinstance(video := self.files[0], VideoFile):
            sample_count = (video.duration_s or 60) // _SAMPLE_INTERVAL_S + 1
            return np.asarray(times_s[0] + _SAMPLE_INTERVAL_S * np.arange(sample_count))
        return times_s

    def read_samples(self, index_ranges: Sequence[range]) -> Iterator[Frame]:
        """Yield the frames at `index_ranges` of `get_sample_times_s`, with `clock_s` on the camera's clock."""
        times_s = self.get_sample_times_s().tolist()
        for indices in index_ranges:
            if not isinstance(video := self.files[0], VideoFile):
                for index in indices:
                    if isinstance(photo := self.files[index], Photo):
                        yield replace(photo.frame, clock_s=times_s[index])
                continue
            next_sample_s = indices[0] * _SAMPLE_INTERVAL_S
            with closing(video.iter_frames(next_sample_s)) as frames:
                for frame in frames:
                    if frame.video_s is not None and frame.video_s >= next_sample_s:
                        zoom_ratio = self._get_zoom_ratio(frame.video_s)
                        yield replace(frame, clock_s=times_s[0] + frame.video_s, zoom_ratio=zoom_ratio)
                        next_sample_s = frame.video_s + _SAMPLE_INTERVAL_S - 1e-3
                        if next_sample_s > (indices[-1] + 0.5) * _SAMPLE_INTERVAL_S:
                            break


def find_segments(paths: Sequence[Path], notes: list[str]) -> list[RecordingSegment]:
    """Return a segment for each video, one for each directory's photos, and one for all photos that are named singly.

    Raises:
        InputError: A path has no images, or the survey's video cannot be read. Other unreadable videos go in `notes`.
    """
    segments: list[RecordingSegment] = []
    visited_paths: set[Path] = set()
    single_photos: list[RecordedFile] = []
    for path_index, path in enumerate(paths):
        files = [file for file in find_images([path], include_videos=True) if file.resolve() not in visited_paths]
        visited_paths.update(file.resolve() for file in files)
        photos: list[RecordedFile] = [read_photo(file) for file in files if not is_video(file)]
        if photos and (path.is_dir() or not single_photos):
            segments.append(RecordingSegment(photos if path.is_dir() else single_photos, path_index=path_index))
        if not path.is_dir():
            single_photos += photos
        for file in filter(is_video, files):
            try:
                segments.append(RecordingSegment([open_video(file)], path_index=path_index))
            except InputError as error:
                if len(photos) < _MIN_SURVEY_PHOTO_COUNT:
                    raise
                notes.append(f"A video beside the photos is not counted: {error}")
    return [replace(segment, files=sort_by_capture_time(segment.files)) for segment in segments]


def filter_segments(segments: Sequence[RecordingSegment], paths: Container[Path]) -> list[RecordingSegment]:
    """Return the segments with only the files in `paths`, and without the segments that have none."""
    return [
        replace(segment, files=files)
        for segment in segments
        if (files := [file for file in segment.files if get_file_path(file) in paths])
    ]
