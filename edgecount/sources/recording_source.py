"""The frames of `replay`: recorded videos and photos, with their times, poses and keyframe selection."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

from edgecount import geometry
from edgecount.datasets import FlightLabels
from edgecount.detection import iter_evenly_spread
from edgecount.media import Photo, VideoFile, collect_photo_notes
from edgecount.options import ReplayOptions
from edgecount.sources import source
from edgecount.sources.copies import find_copies
from edgecount.sources.geotags import apply_geotags
from edgecount.sources.onboard_recording import apply_flight_settings, read_onboard_recording
from edgecount.sources.segments import RecordingSegment, filter_segments, find_segments, get_file_path
from edgecount.sources.selection import select_files
from edgecount.sources.synchronization import synchronize_segments
from edgecount.sources.video_telemetry import read_log_or_video
from edgecount.structures import Frame
from edgecount.telemetry import ROW_CLOCK_NAME, Trajectory
from edgecount.utils import InputError

_ItemT = TypeVar("_ItemT")

_UNTIMED_SEGMENT_SPACING_S = 1e6
_VIDEO_SAMPLE_COUNT = 16


@dataclass
class RecordingSource:
    """A `FrameSource` of one or more recorded flights."""

    segments: list[RecordingSegment]
    options: ReplayOptions  # with the settings of an onboard recording in place of those that were omitted
    camera_config: geometry.CameraConfig
    boundaries: Sequence[dict[str, Any]]
    elevation: geometry.ElevationModel | None
    labels: FlightLabels | None
    notes: list[str]

    def __post_init__(self) -> None:
        counts = [segment.frame_count for segment in self.segments]
        self.frame_count = None if None in counts else sum(filter(None, counts))
        media_paths = [get_file_path(file) for segment in self.segments for file in segment.files]
        self.input_paths = [*media_paths, *self.options.telemetry, *filter(None, [self.options.labels])]
        self._datum_offsets_m = [self._estimate_datum_offset_m(segment) for segment in self.segments]

    def _estimate_datum_offset_m(self, segment: RecordingSegment) -> float:
        if self.elevation and (pose := segment.select_middle_pose()):
            return self.elevation.estimate_datum_offset_m(pose, segment.trajectory, self.notes)
        return 0

    def iter_tasks(self, start_index: int) -> Iterator[source.FrameTask]:
        return islice(self._select_keyframes(), start_index, None)  # the selection depends on the earlier frames

    def iter_scale_samples(self, group_path: Path) -> Iterator[source.ScaleSample]:
        """The first sample is from the middle of the flight, since its ends may be the climb and the descent."""
        for segment in self.segments:
            if isinstance(video := segment.files[0], VideoFile) and video.path == group_path:
                for frame in replace(segment, files=[_SampledVideo(**vars(video))]).iter_frames(0):
                    yield source.create_scale_sample(frame, self.camera_config)
        for frame in _spread_from_middle(self._photos_by_group.get(group_path, [])):
            yield source.create_scale_sample(frame, self.camera_config)

    @cached_property
    def _photos_by_group(self) -> dict[Path, list[Frame]]:
        frames_by_group = defaultdict(list)
        for frame in chain.from_iterable(segment.iter_frames(0) for segment in self.segments if not segment.is_video):
            frames_by_group[source.get_group_path(frame.path)].append(frame)
        return frames_by_group

    def _iter_frames(self) -> Iterator[Frame]:
        for index, segment in enumerate(self.segments):
            for frame in segment.iter_frames(index * _UNTIMED_SEGMENT_SPACING_S):
                if self.elevation and frame.pose:
                    offset_m = self._datum_offsets_m[index]
                    pose = self.elevation.correct_pose_height(frame.pose, segment.trajectory, frame.time_s, offset_m)
                    frame = replace(frame, pose=pose)
                yield frame

    def _select_keyframes(self) -> Iterator[source.FrameTask]:
        selector = source.KeyframeSelector(self.camera_config, not (self.options.every_frame or self.options.marine))
        for index, (frame, next_frame) in enumerate(pairwise(chain(self._iter_frames(), [None]))):
            assert frame
            is_last = next_frame is None or not next_frame.video_index  # no later frame shows its ground
            is_labelled = self.labels is not None and self.labels.is_labelled(frame)
            if is_last or is_labelled or selector.should_select_frame(frame):
                selector.add_keyframe(frame)
                yield source.FrameTask(index, frame, source.FrameAction.KEYFRAME)
            elif self.options.every_frame:
                yield source.FrameTask(index, frame, source.FrameAction.DETECT)
            else:
                yield source.FrameTask(index, frame.drop_pixels(), source.FrameAction.SKIP)


@contextmanager
def open_recording(options: ReplayOptions) -> Iterator[RecordingSource]:
    """Find the files that `options` name, skip the redundant ones, and synchronize the rest with their logs.

    Raises:
        InputError: A file cannot be read, or a recording cannot be placed in time.
    """
    notes: list[str] = []
    if recordings := list(filter(None, map(read_onboard_recording, options.paths))):
        options, camera_config = apply_flight_settings(options, recordings)
        boundaries = source.read_option_boundaries(options) or recordings[0].metadata.boundaries
        segments, labels = _select_inputs([*recordings], options, notes)
    else:
        camera_config = source.build_camera_config(options)
        boundaries = source.read_option_boundaries(options)
        trajectories = [read_log_or_video(path, options.system_id) for path in options.telemetry]
        all_segments = find_segments(options.paths, notes)
        segments, labels = _select_inputs(all_segments, options, notes)
        notes += [note for trajectory in trajectories for note in trajectory.notes]
        if not trajectories:
            notes += collect_photo_notes(
                file for segment in segments for file in segment.files if isinstance(file, Photo)
            )
        segments, trajectories = _apply_geotag_files(segments, trajectories, options.telemetry, notes)
        if not all(trajectory.is_utc for trajectory in trajectories):
            trajectories = _filter_segment_values(trajectories, all_segments, segments)
        start_times = _filter_segment_values(options.start, all_segments, segments)
        segments = synchronize_segments(segments, trajectories, start_times, camera_config, notes)
    with source.open_elevation(options) as elevation:
        yield RecordingSource(segments, options, camera_config, boundaries, elevation, labels, notes)


def _apply_geotag_files(
    segments: list[RecordingSegment], trajectories: list[Trajectory], paths: Sequence[Path], notes: list[str]
) -> tuple[list[RecordingSegment], list[Trajectory]]:
    """Return the segments with their photos' geotags, and the trajectories that remain to be synchronized."""
    geotag_paths = [path for path, trajectory in zip(paths, trajectories, strict=True) if trajectory.geotag_times_s]
    if not geotag_paths:
        return segments, trajectories
    if tagged_segments := apply_geotags(segments, trajectories, notes):
        if len(geotag_paths) < len(paths):
            raise InputError(f"--telemetry has both geotags ({geotag_paths[0]}) and a flight log; give only one kind")
        return tagged_segments, []
    if all(trajectory.clock_name != ROW_CLOCK_NAME for trajectory in trajectories):  # it can be used as a timed log
        return segments, trajectories
    raise InputError(
        f"{geotag_paths[0]}: no geotag matches a photo by its name or time, and lies near the photo's own GPS tag"
    )


def _select_inputs(
    segments: list[RecordingSegment], options: ReplayOptions, notes: list[str]
) -> tuple[list[RecordingSegment], FlightLabels | None]:
    """Return the segments without redundant files, and the labels, which decide among equivalent files."""
    files = [file for segment in segments for file in segment.files]
    # The video frames that `run` saved are keyframes of one stream, so none is redundant.
    paths = [get_file_path(file) for file in files if isinstance(file, VideoFile) or not file.frame.is_preselected]
    originals = find_copies(paths)
    labels = None
    if options.labels:
        photos = [file.frame for file in files if isinstance(file, Photo)]
        videos = [file.path for file in files if isinstance(file, VideoFile)]
        labels = FlightLabels(options.labels, photos, videos, originals, options.animal_px)
        notes += labels.notes
    selection = select_files(paths, originals, options.sensor, labels.label_counts if labels else None)
    notes += selection.notes
    skipped_paths = set(paths) - {*selection.photos, *selection.videos}
    segments = filter_segments(segments, set(map(get_file_path, files)) - skipped_paths)
    return _drop_unlabelled_segments(segments, labels, notes) if labels else segments, labels


def _filter_segment_values(
    values: list[_ItemT], all_segments: Sequence[RecordingSegment], selected_segments: Sequence[RecordingSegment]
) -> list[_ItemT]:
    """If there is one value for each of `all_segments`, return those of `selected_segments`; otherwise `values`."""
    if len(values) != len(all_segments):
        return values
    paths = {segment.first_path for segment in selected_segments}
    return [value for value, segment in zip(values, all_segments, strict=True) if filter_segments([segment], paths)]


def _drop_unlabelled_segments(
    segments: list[RecordingSegment], labels: FlightLabels, notes: list[str]
) -> list[RecordingSegment]:
    """Drop a directory's photos if the labels name only its videos, and its videos if they name only its photos."""

    def get_kind(segment: RecordingSegment) -> tuple[int, bool]:
        return segment.path_index, segment.is_video

    labelled_kinds = set(map(get_kind, filter_segments(segments, labels.label_counts)))
    if not labelled_kinds:
        raise InputError("the labels name only files of another sensor than --sensor")
    unlabelled_kinds = {(path_index, not is_video) for path_index, is_video in labelled_kinds} - labelled_kinds
    if names := [segment.first_path.name for segment in segments if get_kind(segment) in unlabelled_kinds]:
        notes.append(f"Videos or photos that the labels do not cover are skipped, such as {names[0]}")
    return [segment for segment in segments if get_kind(segment) not in unlabelled_kinds]


class _SampledVideo(VideoFile):
    def iter_frames(self, start_s: float = 0) -> Generator[Frame, None, None]:
        """Yield intra-coded frames from all over the video, and decode no others."""
        yielded_times_s = set()
        for index in _spread_from_middle(range(_VIDEO_SAMPLE_COUNT)):
            with closing(super().iter_frames((self.duration_s or 0) * index / _VIDEO_SAMPLE_COUNT)) as frames:
                frame = next(frames, None)
            if frame and frame.video_s not in yielded_times_s:
                yielded_times_s.add(frame.video_s)
                yield frame


def _spread_from_middle(items: Sequence[_ItemT]) -> Iterator[_ItemT]:
    middle = len(items) // 2
    return iter_evenly_spread([*items[middle:], *items[:middle]])
