"""The pinhole camera model with lens distortion, and the camera's mounting on the aircraft."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import radians, tan
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.structures import Frame, Pose
from edgecount.utils import InputError, read_text

Points = NDArray[np.float64]  # (N, 2)

_NOMINAL_HFOV_DEG = 60.0
_MAX_ASPECT_RATIO_ERROR = 0.01
_FORWARD_RIGHT_DOWN_FROM_CAMERA = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
# Iterations, and reprojection error in pixels. OpenCV's default of 5 iterations leaves pixels of error on a wide lens.
_UNDISTORTION_CRITERIA = (cv2.TERM_CRITERIA_MAX_ITER | cv2.TERM_CRITERIA_EPS, 100, 1e-6)


@dataclass(frozen=True)
class Camera:
    """Camera intrinsics. All geometry uses undistorted pixel coordinates in the sensor's orientation.

    Attributes:
        size_wh: The image size in the sensor's orientation.
        focal_length_xy: In pixels.
        principal_point: In pixels. Pixel (0, 0) covers the square from (0, 0) to (1, 1).
        distortion: OpenCV's distortion coefficients.
        orientation: The EXIF orientation, from 1 to 8.
        is_focal_length_known: False if the focal length is a nominal value.
    """

    size_wh: tuple[int, int]
    focal_length_xy: tuple[float, float]
    principal_point: tuple[float, float]
    distortion: tuple[float, ...] = ()
    orientation: int = 1
    is_focal_length_known: bool = True

    @classmethod
    def from_list(cls, values: Sequence[Any]) -> "Camera":
        """Deserialize the result of `to_list`."""
        size_wh, focal_length_xy, principal_point, distortion, orientation, is_focal_length_known = values
        intrinsics = tuple(size_wh), tuple(focal_length_xy), tuple(principal_point), tuple(distortion)
        return cls(*intrinsics, orientation, is_focal_length_known)

    def to_list(self) -> list[Any]:
        """Serialize for JSON. The order is part of the `flight.db` format."""
        intrinsics = self.size_wh, self.focal_length_xy, self.principal_point, self.distortion
        return [*intrinsics, self.orientation, self.is_focal_length_known]

    @property
    def intrinsic_matrix(self) -> NDArray[np.float64]:
        (fx, fy), (cx, cy) = self.focal_length_xy, self.principal_point
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)

    @cached_property
    def outline_xy(self) -> Points:
        """(32, 2) points along the image border, clockwise, in undistorted pixels."""
        ramp = np.arange(8) / 8
        unit_x = np.r_[ramp, np.ones(8), 1 - ramp, np.zeros(8)]
        return self._remove_distortion(np.column_stack([unit_x, np.roll(unit_x, 8)]) * self.size_wh)

    def undistort_points(self, image_xy: Points) -> Points:
        """Undo the EXIF orientation and the lens distortion.

        Args:
            image_xy: (N, 2) pixel coordinates in the EXIF-oriented image.

        Returns:
            (N, 2) undistorted pixel coordinates in the sensor's orientation.
        """
        xy = np.array(image_xy[:, ::-1] if self.orientation >= 5 else image_xy, np.float64)
        return self._remove_distortion(self._flip_points(xy))

    def distort_points(self, undistorted_xy: Points) -> Points:
        """Apply the lens distortion and the EXIF orientation: the inverse of `undistort_points`.

        Args:
            undistorted_xy: (N, 2) undistorted pixel coordinates in the sensor's orientation. The distortion
                polynomial can map points far outside the image into it, so select them with `contains_points`.

        Returns:
            (N, 2) pixel coordinates in the EXIF-oriented image.
        """
        xy = self._flip_points(self._apply_distortion(undistorted_xy))
        return xy[:, ::-1] if self.orientation >= 5 else xy

    def contains_points(self, undistorted_xy: Points, margin_px: float = 0) -> NDArray[np.bool_]:
        """Test which of (N, 2) points are at least `margin_px` inside the image. A negative margin enlarges it."""
        # Outside the outline's bounding box, the distortion polynomial can map points back into the image.
        min_xy = self.outline_xy.min(axis=0) + min(margin_px, 0)
        max_xy = self.outline_xy.max(axis=0) - min(margin_px, 0)
        is_in_box = ((undistorted_xy >= min_xy) & (undistorted_xy < max_xy)).all(axis=1)
        xy = self._apply_distortion(undistorted_xy)
        return np.asarray(is_in_box & ((xy >= margin_px) & (xy < np.subtract(self.size_wh, margin_px))).all(axis=1))

    def backproject_points(self, undistorted_xy: Points) -> NDArray[np.float64]:
        """Return the (N, 3) rays through (N, 2) points, in the camera frame with z = 1."""
        normalized_xy = (undistorted_xy - self.principal_point) / self.focal_length_xy
        return np.column_stack([normalized_xy, np.ones(len(undistorted_xy))])

    @cached_property
    def _max_invertible_radius(self) -> float:
        """The distorted normalized radius up to which the radial polynomial increases, less a margin."""
        if len(self.distortion) > 5:
            return np.inf
        k1, k2, _, _, k3 = (*self.distortion, 0)[:5]
        squares = [root.real for root in np.roots([7 * k3, 5 * k2, 3 * k1, 1]) if not root.imag and root.real > 0]
        return float(0.99 * min(squares) ** 0.5 * np.polyval([k3, k2, k1, 1], min(squares))) if squares else np.inf

    def _flip_points(self, xy: Points) -> Points:
        is_flipped = [self.orientation in (2, 3, 7, 8), self.orientation in (3, 4, 6, 7)]
        return np.where(is_flipped, self.size_wh - xy, xy)

    def _remove_distortion(self, xy: Points) -> Points:
        if not self.distortion or not len(xy):
            return xy
        # A barrel polynomial that was fitted to the inner image may have no inverse in the corners.
        offsets_xy = xy - self.principal_point
        radii = np.linalg.norm(offsets_xy / self.focal_length_xy, axis=1, keepdims=True)
        xy = xy - offsets_xy * np.maximum(0, 1 - self._max_invertible_radius / np.maximum(radii, 1e-9))
        lens = self.intrinsic_matrix, np.array(self.distortion)
        return np.asarray(cv2.undistortImagePoints(xy[:, None], *lens, None, _UNDISTORTION_CRITERIA)[:, 0], np.float64)

    def _apply_distortion(self, xy: Points) -> Points:
        if not self.distortion or not len(xy):
            return xy
        rays = self.backproject_points(xy)
        lens = self.intrinsic_matrix, np.array(self.distortion)
        return np.asarray(cv2.projectPoints(rays, np.zeros(3), np.zeros(3), *lens)[0][:, 0], np.float64)


@dataclass(frozen=True)
class CameraConfig:
    """The user's camera settings, which override the image metadata.

    Attributes:
        hfov_deg: The field of view across the image's longer side, without zoom.
        calibration: Calibrated intrinsics, at any resolution with the frames' aspect ratio.
        mount_deg: The camera's roll, pitch and yaw on the airframe.
        has_gimbal: Whether the recorded gimbal angles apply to this camera.
    """

    hfov_deg: float | None = None
    calibration: Camera | None = None
    mount_deg: tuple[float, float, float] = (0.0, -90.0, 0.0)
    has_gimbal: bool = True

    def build_camera(self, frame: Frame) -> Camera:
        """Return the intrinsics for `frame`.

        Raises:
            InputError: The frame's aspect ratio differs from the calibration's.
        """
        width, height = frame.size_wh[::-1] if frame.orientation >= 5 else frame.size_wh
        if lens := self.calibration:
            scale = width / lens.size_wh[0]
            if abs(height / lens.size_wh[1] / scale - 1) > _MAX_ASPECT_RATIO_ERROR:
                raise InputError(f"{frame.path}: is {width}×{height}, but the calibration is for {lens.size_wh}")
            focal_xy = (
                scale * frame.zoom_ratio * lens.focal_length_xy[0],
                scale * frame.zoom_ratio * lens.focal_length_xy[1],
            )
            centre_xy = scale * lens.principal_point[0], scale * lens.principal_point[1]
            return Camera((width, height), focal_xy, centre_xy, lens.distortion, frame.orientation)
        if (tags := frame.lens) and not self.hfov_deg:
            return Camera(
                (width, height), tags.focal_length_xy, tags.principal_point, tags.distortion, frame.orientation
            )
        hfov_deg = self.hfov_deg or frame.hfov_deg
        focal_px = frame.zoom_ratio * max(width, height) / 2 / tan(radians(hfov_deg or _NOMINAL_HFOV_DEG) / 2)
        centre_xy = width / 2, height / 2
        return Camera((width, height), (focal_px, focal_px), centre_xy, (), frame.orientation, bool(hfov_deg))

    def compute_attitude(self, pose: Pose | None) -> tuple[NDArray[np.float64], bool, bool]:
        """Return the (3, 3) `ned_from_camera`, `has_tilt` and `has_heading`. Unrecorded angles are taken as 0."""
        if pose and pose.gimbal_deg and self.has_gimbal:
            return euler_to_rotation(*np.radians(pose.gimbal_deg)) @ _FORWARD_RIGHT_DOWN_FROM_CAMERA, True, True
        roll, pitch, yaw = (pose.roll_deg, pose.pitch_deg, pose.yaw_deg) if pose else (None, None, None)
        ned_from_body = euler_to_rotation(*np.radians([roll or 0, pitch or 0, yaw or 0]))
        return ned_from_body @ self.body_from_camera, pitch is not None, yaw is not None

    @cached_property
    def body_from_camera(self) -> NDArray[np.float64]:
        return np.asarray(euler_to_rotation(*np.radians(self.mount_deg)) @ _FORWARD_RIGHT_DOWN_FROM_CAMERA, np.float64)


def euler_to_rotation(roll: float, pitch: float, yaw: float) -> NDArray[np.float64]:
    """Return the (3, 3) rotation for intrinsic yaw-pitch-roll angles in radians. Uses OpenCV: SciPy imports slowly."""
    about_x, about_y, about_z = (cv2.Rodrigues(axis)[0] for axis in np.diag([roll, pitch, yaw]).astype(np.float64))
    return np.asarray(about_z @ about_y @ about_x, np.float64)


def read_calibration(path: Path) -> Camera:
    """Read an OpenCV calibration file in YAML, XML or JSON.

    Raises:
        InputError: The file is missing, or one of the four required nodes is missing or invalid.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        storage = cv2.FileStorage(read_text(path), cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        (fx, _, cx), (_, fy, cy), _ = np.array(storage.getNode("camera_matrix").mat()).tolist()
        distortion = tuple(np.ravel(storage.getNode("distortion_coefficients").mat()).astype(float).tolist())
        width, height = (int(storage.getNode(f"image_{side}").real()) for side in ("width", "height"))
        if min(fx, fy, width, height) > 0 and len(distortion) in (4, 5, 8, 12, 14) and np.isfinite(distortion).all():
            # OpenCV's pixel centres are at integer coordinates.
            return Camera((width, height), (fx, fy), (cx + 0.5, cy + 0.5), distortion)
    except (cv2.error, SystemError, TypeError, ValueError):
        pass
    raise InputError(
        f"{path}: not an OpenCV calibration with camera_matrix, distortion_coefficients, image_width and image_height"
    )
