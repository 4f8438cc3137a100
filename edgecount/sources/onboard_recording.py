"""A flight directory that `run` wrote, as a segment to replay: the saved frames with the poses that they had."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from edgecount import storage
from edgecount.geometry import Camera, CameraConfig
from edgecount.media import Photo, iter_input_files, read_photo
from edgecount.options import ReplayOptions
from edgecount.sources.segments import RecordingSegment, attach_pose, sort_by_capture_time, to_unix_time_s
from edgecount.sources.source import build_camera_config, load_stored_frame
from edgecount.structures import Frame, Pose
from edgecount.telemetry import read_log
from edgecount.utils import InputError

_INHERITED_OPTIONS = (
    "hfov",
    "mount_roll",
    "mount_pitch",
    "mount_yaw",
    "gimbal",
    "marine",
    "animal_px",
    "animal_m",
    "gsd_cm",
)


@dataclass(frozen=True)
class OnboardRecording(RecordingSegment):
    metadata: storage.RunMetadata = field(kw_only=True)

    def iter_frames(self, fallback_start_s: float) -> Iterator[Frame]:
        frames = (file.frame for file in self.files if isinstance(file, Photo))
        return (replace(frame, clock_s=frame.clock_s + fallback_start_s) for frame in frames)


def read_onboard_recording(directory: Path) -> OnboardRecording | None:
    """Return None if `run` did not write `directory`."""
    if not (directory / storage.DATABASE_NAME).is_file():
        if databases := sorted(directory.glob(f"flight-*/{storage.DATABASE_NAME}")) if directory.is_dir() else []:
            raise InputError(f"{directory}: holds flights; name those to replay, such as {databases[-1].parent}")
        return None
    with storage.FlightDatabase.open(directory / storage.DATABASE_NAME) as database:
        metadata = database.read_metadata()
        if metadata.command != "run":
            return None
        rows = list(database.iter_frame_rows())
    directory = directory.absolute()
    frames = [_restore_frame(directory, row) for row in rows if _should_replay_frame(row, metadata.settings)]
    frames += _read_unprocessed_photos(directory, rows, metadata.settings["system_id"])
    if not any(frame.path.is_file() for frame in frames):
        raise InputError(
            f"{directory}: holds no frames to replay: "
            "it was flown with --no-save-frames, or the disk was below --keep-free-mb"
        )
    return OnboardRecording([Photo(frame) for frame in frames], metadata=metadata)


def apply_flight_settings(
    options: ReplayOptions, recordings: Sequence[OnboardRecording]
) -> tuple[ReplayOptions, CameraConfig]:
    """Return `options` with the flights' settings in place of the omitted ones, and the resulting camera."""
    if len(recordings) < len(options.paths) or options.telemetry or options.start:
        raise InputError(
            "a directory that `run` wrote has its own poses, so it takes no other files, --telemetry or --start; "
            f"to synchronize its photos again, name its {storage.PHOTO_DIRECTORY}/ and {storage.TELEMETRY_LOG_NAME}"
        )
    metadata = recordings[0].metadata
    has_lens = options.hfov or options.calibration
    overrides = {
        "hfov": has_lens,
        "animal_px": options.gsd_cm or options.animal_m,
        "animal_m": options.animal_px,
        "gsd_cm": options.animal_px,
    }
    names = [name for name in _INHERITED_OPTIONS if name not in options.explicit_names and not overrides.get(name)]
    for name in names:
        if any(recording.metadata.settings.get(name) != metadata.settings.get(name) for recording in recordings):
            raise InputError(f"the flights were flown with different --{name.replace('_', '-')}; give it")
    options = options.replace(**{name: metadata.settings.get(name) for name in names})
    camera_config = build_camera_config(options)
    if metadata.lens and not has_lens:
        camera_config = replace(camera_config, calibration=Camera.from_list(metadata.lens))
    return options, camera_config


def compute_camera_clock_offset_s(directory: Path, rows: Sequence[storage.FrameRow]) -> float | None:
    """Return UTC minus the still camera's clock, by the last of `rows` that has a time and a position."""
    row = next((row for row in reversed(rows) if row.time_s is not None and row.lat is not None), None)
    capture_time = row and read_photo(directory / row.image).capture_time
    return row.time_s - to_unix_time_s(capture_time) if row and row.time_s and capture_time else None


def _should_replay_frame(row: storage.FrameRow, settings: Mapping[str, Any]) -> bool:
    subdirectory = Path(row.image).parts[0]
    if subdirectory != storage.PHOTO_DIRECTORY:
        return subdirectory == storage.FRAME_DIRECTORY or row.census_status is not None
    min_height_m = settings["min_height"]
    is_too_low = min_height_m is not None and row.relative_alt_m is not None and row.relative_alt_m < min_height_m
    return row.status != "skipped" or (settings["record_only"] and not is_too_low)


def _restore_frame(directory: Path, row: storage.FrameRow) -> Frame:
    subdirectory = Path(row.image).parts[0]
    path = directory / row.image
    if subdirectory in (storage.PHOTO_DIRECTORY, storage.FRAME_DIRECTORY):
        frame = read_photo(path).frame
    else:  # a frame of a video file, or one that was not saved and fails when it is decoded
        frame = Frame(path, partial(load_stored_frame, directory, row), (row.width_px or 0, row.height_px or 0))
    if subdirectory != storage.PHOTO_DIRECTORY:
        frame = replace(frame, video_index=row.frame_index, video_s=row.video_s, is_preselected=True)
    pose = None
    if frame.pose and (frame.pose.lat_deg, frame.pose.lon_deg) == (row.lat, row.lon):
        pose = frame.pose  # from the photo's tags, which also give the position error
    elif row.lat is not None and row.lon is not None:
        gimbal_deg = row.gimbal_roll_deg, row.gimbal_pitch_deg, row.gimbal_yaw_deg
        values = {name: getattr(row, name) for name in storage.POSE_COLUMNS}
        values.update(height_source=row.height_source or "home", gimbal_deg=None if None in gimbal_deg else gimbal_deg)
        pose = Pose(row.lat, row.lon, **values)
    return replace(frame, time_s=row.time_s, clock_s=row.clock_s or 0.0, pose=pose)


def _read_unprocessed_photos(directory: Path, rows: Sequence[storage.FrameRow], system_id: int | None) -> list[Frame]:
    """Return the photos that were still queued when the power was cut."""
    stored_names = {Path(row.image).name for row in rows}
    photo_directory = directory / storage.PHOTO_DIRECTORY
    paths = iter_input_files(photo_directory) if photo_directory.is_dir() else ()
    if not (photos := [read_photo(path) for path in paths if path.name not in stored_names]):
        return []
    trajectory = None
    with suppress(InputError):
        trajectory = read_log(directory / storage.TELEMETRY_LOG_NAME, system_id)
    camera_to_utc_s = compute_camera_clock_offset_s(directory, rows)
    utc_to_clock_s = next(((row.clock_s or 0) - row.time_s for row in reversed(rows) if row.time_s), None)
    clock_s = max((row.clock_s or 0 for row in rows), default=0)
    frames = []
    for photo in sort_by_capture_time(photos):
        clock_s += 1
        frame = replace(photo.frame, clock_s=clock_s)
        if photo.capture_time and camera_to_utc_s is not None and utc_to_clock_s is not None:
            time_s = to_unix_time_s(photo.capture_time) + camera_to_utc_s
            frame = replace(frame, time_s=time_s, clock_s=time_s + utc_to_clock_s)
            frame = attach_pose(frame, (trajectory and trajectory.interpolate_pose(time_s)) or frame.pose)
        frames.append(frame)
    return frames
