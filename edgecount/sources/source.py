"""What frame sources share: their interface to the pipeline, keyframe selection, camera data and stored frames."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from edgecount import geometry, media  # qualified, so that GDAL and PyAV are imported on first use
from edgecount.options import CensusOptions
from edgecount.storage import FrameRow
from edgecount.structures import Frame, RgbImage
from edgecount.utils import InputError

_MIN_KEYFRAME_INTERVAL_S = 0.25  # closer frames show the same pixels, and the same false positives
_MAX_KEYFRAME_INTERVAL_S = 0.75  # so that walking animals can be tracked, and a wrong height leaves no gap
# The image motion since the last keyframe, as a fraction of the frame's shorter side:
_TARGET_KEYFRAME_SHIFT = 0.12  # each animal is in eight keyframes
MAX_KEYFRAME_SHIFT = 0.3  # each animal is in three, at any speed

_TIME_TOLERANCE_S = 1e-3


class FrameAction(Enum):
    """What the pipeline does with a frame. Every frame gets a row in the database."""

    KEYFRAME = auto()  # detect, and register the frame and associate its detections in the census
    DETECT = auto()  # detect only
    SKIP = auto()  # the frame is not needed
    DROP = auto()  # the frame was needed, but processing has fallen behind the camera


@dataclass(frozen=True)
class FrameTask:
    index: int  # within the run
    frame: Frame
    action: FrameAction
    window: media.OrthomosaicWindow | None = None  # if the frame is a part of an orthomosaic

    @property
    def should_decode(self) -> bool:
        return self.action in (FrameAction.KEYFRAME, FrameAction.DETECT)

    @property
    def pixel_count(self) -> int:
        """The number of pixels that the task holds in memory."""
        return prod(self.frame.size_wh) if self.should_decode else 0


@dataclass(frozen=True)
class ScaleSample:
    """A frame from which the animals' size may be estimated."""

    frame: Frame
    gsd_m: float | None


class FrameSource(Protocol):
    """A finite sequence of frames that is the same on every reading, so that a run can be resumed."""

    camera_config: geometry.CameraConfig
    frame_count: int | None  # None if a video's header does not state it
    input_paths: list[Path]  # the images, videos, logs and labels that are read
    notes: list[str]  # on the files that were skipped, and on the time synchronization

    def iter_tasks(self, start_index: int) -> Iterator[FrameTask]:
        """Yield the tasks from `start_index` on."""

    def iter_scale_samples(self, group_path: Path) -> Iterator[ScaleSample]:
        """Yield the frames whose `get_group_path` is `group_path`, in a fixed order that is spread over them."""


def get_group_path(path: Path) -> Path:
    """Return the video or the directory whose frames are sampled together with the frame at `path`."""
    return path if media.is_video(path) else path.parent


def create_scale_sample(frame: Frame, camera_config: geometry.CameraConfig) -> ScaleSample:
    with suppress(InputError):  # the error is reported when the frame is counted
        return ScaleSample(frame, get_recorded_gsd_m(frame, camera_config))
    return ScaleSample(frame, None)


def get_orthomosaic_gsd_m(frame: Frame) -> float | None:
    """Return the GSD of a georeferenced image, in metres per pixel, and None for any other frame."""
    if not frame.is_georeferenced:
        return None
    orthomosaic = media.open_orthomosaic(frame.path)
    return orthomosaic.gsd_m if orthomosaic else None


def get_recorded_gsd_m(frame: Frame, camera_config: geometry.CameraConfig | None = None) -> float | None:
    """Return the GSD in metres per pixel by the image's georeference or its pose, or None if neither gives it."""
    if (gsd_m := get_orthomosaic_gsd_m(frame)) or not frame.pose:
        return gsd_m
    return geometry.georeference_from_telemetry(frame, camera_config or geometry.CameraConfig()).gsd_m


def build_camera_config(options: CensusOptions) -> geometry.CameraConfig:
    """Return the camera's field of view or calibration, and its mounting."""
    calibration = geometry.read_calibration(options.calibration) if options.calibration else None
    mount_deg = options.mount_roll, options.mount_pitch, options.mount_yaw
    return geometry.CameraConfig(options.hfov, calibration, mount_deg, options.gimbal)


def read_option_boundaries(options: CensusOptions) -> list[dict[str, Any]]:
    """Return the named polygons of `options.boundary`, if it is given."""
    return geometry.read_boundaries(options.boundary) if options.boundary else []


def open_elevation(options: CensusOptions) -> AbstractContextManager[geometry.ElevationModel | None]:
    """Open `options.dem`, if it is given."""
    return closing(geometry.ElevationModel(options.dem)) if options.dem else nullcontext()


class KeyframeSelector:
    """Selects the video frames that show new ground. Every photo is a keyframe.

    It uses only times and poses, so that a replay selects the same frames as a flight.

    Args:
        camera_config: The camera, for the image motion that the poses predict.
        should_use_motion: If False, only the elapsed time decides.
    """

    def __init__(self, camera_config: geometry.CameraConfig, should_use_motion: bool = True) -> None:
        self._camera_config = camera_config
        self._should_use_motion = should_use_motion
        self._last_clock_s = -np.inf
        self._last_georeference: geometry.Georeference | None = None

    def should_select_frame(self, frame: Frame) -> bool:
        if frame.video_index is None or frame.is_preselected:
            return True
        elapsed_s = abs(frame.clock_s - self._last_clock_s) + 1e-3
        if elapsed_s >= _MAX_KEYFRAME_INTERVAL_S:
            return True
        if not self._last_georeference or not (georeference := self._georeference_frame(frame)):
            return elapsed_s >= _MIN_KEYFRAME_INTERVAL_S
        size_wh = georeference.camera.size_wh
        edge_xy = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]]) * size_wh
        moved_xy = georeference.ground_to_image(self._last_georeference.image_to_ground(edge_xy))
        shift_px = np.linalg.norm(moved_xy - edge_xy, axis=1).max()
        min_shift = _TARGET_KEYFRAME_SHIFT if elapsed_s >= _MIN_KEYFRAME_INTERVAL_S else MAX_KEYFRAME_SHIFT
        return not shift_px < min(size_wh) * min_shift  # True for NaN

    def add_keyframe(self, frame: Frame) -> None:
        if frame.video_index is not None:
            self._last_clock_s = frame.clock_s
            self._last_georeference = self._georeference_frame(frame)

    def _georeference_frame(self, frame: Frame) -> geometry.Georeference | None:
        if not (self._should_use_motion and frame.pose):
            return None
        projection = self._last_georeference.projection if self._last_georeference else None
        try:
            georeference = geometry.georeference_from_telemetry(frame, self._camera_config, projection).georeference
        except InputError:  # the error is reported when the frame is decoded
            return None
        return georeference if georeference.projection else None


def load_stored_frame(directory: Path, row: FrameRow) -> RgbImage:
    """Return the (H, W, 3) pixels of `row`. `directory` is the base of the relative paths that `run` stores.

    Raises:
        InputError: The file is missing, or has been replaced since it was counted.
    """
    path = directory / row.image
    if not path.is_file():
        raise InputError(f"{path}: is gone, or was never saved")
    if row.left_px is not None and row.top_px is not None and row.width_px and row.height_px:
        xyxy = row.left_px, row.top_px, row.left_px + row.width_px, row.top_px + row.height_px
        return media.read_window(path, xyxy)
    pixels = _decode_video_frame(path, row.video_s or 0) if media.is_video(path) else media.read_image(path)
    if row.width_px and pixels.shape[:2] != (row.height_px, row.width_px):
        raise InputError(f"{path}: was {row.width_px}×{row.height_px} px when it was counted, so it has been replaced")
    return pixels


def _decode_video_frame(path: Path, video_s: float) -> RgbImage:
    video = media.open_video(path)
    for start_s in (video_s, 0):  # some containers seek past the requested time
        with closing(video.iter_frames(start_s)) as frames:
            for frame in frames:
                if frame.video_s is not None and frame.video_s > video_s - _TIME_TOLERANCE_S:
                    if frame.video_s < video_s + _TIME_TOLERANCE_S:
                        return frame.load()
                    break
    raise InputError(f"{path}: has no frame at {video_s:.3f} s, so it has been replaced")
