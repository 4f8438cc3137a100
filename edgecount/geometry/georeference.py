"""Direct georeferencing: the mapping between a frame's pixels and flat ground."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from math import radians, tan

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.geometry.camera import Camera, CameraConfig, Points
from edgecount.geometry.projection import GroundPoints, LocalProjection, complex_to_xy
from edgecount.structures import Frame

MIN_FLIGHT_HEIGHT_M = 3.0  # below this the aircraft is on the ground, and its height does not determine the scale
TILT_ERROR_RAD = radians(1.0)
_RELATIVE_HEIGHT_ERRORS = {"rangefinder": 0.03, "dem": 0.05, "terrain": 0.08, "home": 0.15}
_HEADING_ERROR_RAD = radians(2.0)
_MAX_OFF_NADIR_TANGENT = tan(radians(75))  # nearer the horizon, one degree of tilt error is tens of metres
_DEFAULT_HEIGHT_M = 50.0


@dataclass(frozen=True)
class Georeference:
    """The mapping `ground = nadir + scale_rotation * image_to_normalized(undistorted_xy)`.

    Attributes:
        camera: The intrinsics.
        ned_from_camera: (3, 3) transform from the camera frame to north-east-down.
        projection: The origin of the ground coordinates. None if the position, scale or heading is unknown.
        nadir: The ground point below the camera.
        scale_rotation: Its magnitude is the height above the ground in metres, and its phase corrects the heading.
        position_error_m: The RMS horizontal error of `nadir`.
        relative_height_error: The RMS error of the height, as a fraction.
    """

    camera: Camera
    ned_from_camera: NDArray[np.float64]
    projection: LocalProjection | None
    nadir: complex
    scale_rotation: complex
    position_error_m: float
    relative_height_error: float

    def image_to_normalized(self, undistorted_xy: Points) -> GroundPoints:
        """Map (N, 2) pixels to normalized ground coordinates: the offset from the nadir per metre of height.

        The result is NaN for a ray near or above the horizon.
        """
        north, east, down = self.ned_from_camera @ self.camera.backproject_points(undistorted_xy).T
        valid_down = np.where(np.hypot(north, east) <= _MAX_OFF_NADIR_TANGENT * down, down, np.nan)
        return np.asarray((east + 1j * north) * (1 / valid_down))

    def image_to_ground(self, undistorted_xy: Points) -> GroundPoints:
        """Map (N, 2) undistorted pixels to (N,) ground points. NaN for a ray near or above the horizon."""
        return self.nadir + self.scale_rotation * self.image_to_normalized(undistorted_xy)

    def ground_to_image(self, ground_points: GroundPoints) -> Points:
        """Map (N,) ground points to (N, 2) undistorted pixels. NaN for a point behind the camera."""
        normalized = (ground_points - self.nadir) / self.scale_rotation
        rays = np.column_stack([normalized.imag, normalized.real, np.ones(len(normalized))]) @ self._camera_from_ned.T
        depth = np.where(rays[:, 2:] > 1e-6, rays[:, 2:], np.nan)
        return np.asarray(rays[:, :2] / depth * self.camera.focal_length_xy + self.camera.principal_point)

    def contains_ground_points(self, ground_points: GroundPoints, margin_px: float = 0) -> NDArray[np.bool_]:
        """Test which of (N,) ground points project at least `margin_px` inside the image."""
        return self.camera.contains_points(self.ground_to_image(ground_points), margin_px)

    def estimate_errors_m(self, undistorted_xy: Points) -> NDArray[np.float64]:
        """Return the (N,) 95% error radii of `image_to_ground`, given the assumed sensor errors."""
        offset = np.abs(self.image_to_normalized(undistorted_xy))
        heading_height_error = offset * np.hypot(_HEADING_ERROR_RAD, self.relative_height_error)
        normalized_error = np.hypot(TILT_ERROR_RAD * (1 + offset**2), heading_height_error)
        return np.asarray(1.73 * np.hypot(self.position_error_m, abs(self.scale_rotation) * normalized_error))

    def rescale(self, factor: complex) -> "Georeference":
        """Return a copy whose `scale_rotation` is multiplied by `factor`."""
        return replace(self, scale_rotation=self.scale_rotation * factor)

    @cached_property
    def _camera_from_ned(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.inv(self.ned_from_camera), np.float64)  # not orthogonal for an orthomosaic

    @cached_property
    def centre(self) -> complex:
        """The ground point on the optical axis, or the nadir if that is near or above the horizon."""
        centre = complex(self.image_to_ground(np.array([self.camera.principal_point]))[0])
        return centre if np.isfinite(centre) else self.nadir

    @property
    def footprint(self) -> GroundPoints:
        """The ground polygon of the part of the image that can be georeferenced; empty if there is none."""
        outline = self.image_to_ground(self.camera.outline_xy)
        if np.isfinite(outline).all():
            return outline
        samples = self.image_to_ground(np.mgrid[0:1:33j, 0:1:33j].reshape(2, -1).T * self.camera.size_wh)
        samples = samples[np.isfinite(samples)]
        if len(samples) < 3:
            return samples[:0]
        hull_indices = cv2.convexHull(complex_to_xy(samples - self.nadir).astype(np.float32), returnPoints=False)
        return np.asarray(samples[hull_indices.ravel().astype(int)])

    @property
    def gsd_m(self) -> float | None:
        """The ground sample distance at the principal point; None if that is near or above the horizon."""
        centre, right, below = self.image_to_ground(np.add(self.camera.principal_point, [[0, 0], [1, 0], [0, 1]]))
        area_m2 = abs(((right - centre).conjugate() * (below - centre)).imag)
        return float(np.sqrt(area_m2)) if np.isfinite(area_m2) else None

    @property
    def search_radius_px(self) -> float:
        """The largest expected error of an image position that is predicted from this pose."""
        return 0.15 * max(self.camera.size_wh) + 3 * self.position_error_m / (self.gsd_m or np.inf)

    def to_json(self) -> str:
        """Serialize as a JSON array. The order is part of the `flight.db` format."""
        origin = self.projection and [self.projection.lat_deg, self.projection.lon_deg]
        numbers = [self.nadir.real, self.nadir.imag, self.scale_rotation.real, self.scale_rotation.imag]
        numbers += [self.position_error_m, self.relative_height_error]
        return json.dumps([self.camera.to_list(), self.ned_from_camera.tolist(), origin, numbers])

    @classmethod
    def from_json(cls, text: str | bytes) -> "Georeference":
        """Deserialize the result of `to_json`."""
        camera, ned_from_camera, origin, numbers = json.loads(text)
        projection = origin and LocalProjection(*origin)
        pose = complex(*numbers[:2]), complex(*numbers[2:4])
        return cls(Camera.from_list(camera), np.array(ned_from_camera), projection, *pose, *numbers[4:])


@dataclass(frozen=True)
class TelemetryGeoreference:
    """A georeference from telemetry alone, with flags for the parts that were recorded and not assumed."""

    georeference: Georeference
    has_position: bool
    has_scale: bool
    has_tilt: bool
    has_heading: bool

    @property
    def gsd_m(self) -> float | None:
        return self.georeference.gsd_m if self.has_scale else None


def georeference_from_telemetry(
    frame: Frame, camera_config: CameraConfig, projection: LocalProjection | None = None
) -> TelemetryGeoreference:
    """Georeference a frame from its pose, with defaults for the values that were not recorded.

    Args:
        frame: Only its size, metadata and pose are used.
        camera_config: The lens and its mounting.
        projection: The ground coordinates. By default their origin is the aircraft's position.

    Raises:
        InputError: The frame's aspect ratio differs from the calibration's.
    """
    camera = camera_config.build_camera(frame)
    ned_from_camera, has_tilt, has_heading = camera_config.compute_attitude(frame.pose)
    if (pose := frame.pose) is None:
        georeference = Georeference(camera, ned_from_camera, None, 0j, _DEFAULT_HEIGHT_M, 0, 0)
        return TelemetryGeoreference(georeference, False, False, has_tilt, has_heading)
    projection = projection or LocalProjection(pose.lat_deg, pose.lon_deg)
    nadir, convergence = map(complex, projection.project_with_convergence(pose.lat_deg, pose.lon_deg))
    height_m = pose.height_m if pose.height_m and pose.height_m >= MIN_FLIGHT_HEIGHT_M else None
    has_scale = bool(camera.is_focal_length_known and height_m)
    projection = projection if has_scale and has_heading else None
    scale_rotation = convergence * (height_m or _DEFAULT_HEIGHT_M)
    errors = pose.error_m, _RELATIVE_HEIGHT_ERRORS[pose.height_source]
    georeference = Georeference(camera, ned_from_camera, projection, nadir, scale_rotation, *errors)
    return TelemetryGeoreference(georeference, True, has_scale, has_tilt, has_heading)
