"""The pipeline's unit of input: an image's metadata, the pose at its exposure, and a function that decodes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from edgecount.structures.image import RgbImage
from edgecount.utils import InputError

HeightSource = Literal["rangefinder", "terrain", "dem", "home"]
GPS_ERROR_M = 2.0  # horizontal RMS error of an uncorrected receiver


@dataclass(frozen=True)
class Pose:
    """Unknown values are None. The Euler angles are in yaw-pitch-roll order, for a forward-right-down body frame."""

    lat_deg: float
    lon_deg: float
    height_m: float | None = None  # above ground level, according to `height_source`
    roll_deg: float | None = None
    pitch_deg: float | None = None
    yaw_deg: float | None = None  # from north, -180 to 180
    height_source: HeightSource = "home"
    relative_alt_m: float | None = None  # above the take-off point
    altitude_m: float | None = None  # above mean sea level
    gimbal_deg: tuple[float, float, float] | None = None  # camera roll, pitch and yaw, from the horizon and north
    error_m: float = GPS_ERROR_M  # horizontal RMS position error


@dataclass(frozen=True)
class LensCalibration:
    """The intrinsics in a photo's tags, in pixels of the image as stored, before the EXIF orientation."""

    focal_length_xy: tuple[float, float]
    principal_point: tuple[float, float]
    distortion: tuple[float, ...] = ()  # OpenCV's coefficients


@dataclass(frozen=True)
class Frame:
    """A photo, video frame or orthomosaic window. Unknown values are None."""

    path: Path
    load: Callable[[], RgbImage]  # decodes, on a worker thread; raises InputError
    size_wh: tuple[int, int] = (0, 0)  # after EXIF orientation; zero if the header is unreadable
    orientation: int = 1  # the EXIF orientation, 1 to 8
    video_index: int | None = None  # the frame's index in its video, from 0
    video_s: float | None = None  # since the video's first frame
    time_s: float | None = None  # Unix time of the exposure
    clock_s: float = 0.0  # on a clock that is continuous over the whole run, and need not be UTC
    pose: Pose | None = None
    hfov_deg: float | None = None  # across the longer side, which is the sensor's width
    is_preselected: bool = False  # a video frame that was already selected as a keyframe in flight
    is_georeferenced: bool = False  # the file has GeoTIFF keys, or a sidecar georeference
    lens: LensCalibration | None = None  # more accurate than `hfov_deg`
    zoom_ratio: float = 1.0  # of a video frame: its focal length divided by that of the camera's widest setting

    def drop_pixels(self) -> Frame:
        """Return a copy that cannot be loaded, so that the pixels of a skipped frame can be freed."""
        return replace(self, load=_raise_pixels_dropped)


def _raise_pixels_dropped() -> RgbImage:
    raise InputError("the frame's pixels were discarded")
