"""Online pose estimation: a Kalman filter on scale and yaw that fuses visual odometry, GPS baselines and telemetry."""

import cmath
from dataclasses import replace
from math import radians

import cv2
import numpy as np

from edgecount.geometry import TILT_ERROR_RAD, Georeference, TelemetryGeoreference
from edgecount.registration.features import NamedArrays
from edgecount.registration.homography import ImageTransform
from edgecount.registration.pose_graph import PoseGraph, PoseGraphEdge, PoseGraphNode, ScaleYawEstimate
from edgecount.registration.scale_estimation import ScaleEstimator, ScaleMeasurement

COMPONENT_SPACING_M = 1e5  # separates the coordinates of keyframes that have neither a position nor an edge
_UNINFORMATIVE_VARIANCE = 100.0
_TELEMETRY_YAW_VARIANCE = radians(3) ** 2
_MAX_YAW_INNOVATION_RAD = radians(30)
_MAX_LOG_SCALE_INNOVATION = 0.25
_BASELINE_ERROR_FRACTION = 0.3  # of the position error: GPS errors are correlated over a few seconds
_MIN_TRANSLATION = 0.03  # in normalized ground coordinates, to measure the scale or the tilt


class PoseEstimator(PoseGraph):
    """Builds the pose graph one keyframe at a time.

    Attributes:
        scale: Checks the recorded scale against the images.
        correction: The last keyframe's estimated `scale_rotation` over its recorded one. None without a position.
        yaw_outlier_count: The number of keyframes whose recorded heading the images contradict.
        tilts_deg: Off-nadir angles measured from the images, for keyframes without a recorded attitude.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale = ScaleEstimator()
        self.correction: complex | None = None
        self.yaw_outlier_count = 0
        self.tilts_deg: list[float] = []
        self._baseline: PoseGraphEdge | None = None  # composed over keyframes that are too close for GPS to measure
        self._saved_edge_count = self._saved_tilt_count = 0

    def have_positions(self, *keyframe_ids: int) -> bool:
        return all(self.nodes[keyframe_id].gps is not None for keyframe_id in keyframe_ids)

    def correct_scale(self, raw: TelemetryGeoreference, is_registered: bool = True) -> TelemetryGeoreference:
        """Apply the measured error of the recorded field of view and height."""
        factor = self.scale.get_factor(is_registered) if raw.has_scale else 1.0
        return replace(raw, georeference=raw.georeference.rescale(factor))

    def predict_georeference(self, telemetry: TelemetryGeoreference) -> Georeference | None:
        """Georeference a frame that is not a keyframe, from its telemetry and the last keyframe's correction."""
        return telemetry.georeference.rescale(self.correction) if telemetry.has_position and self.correction else None

    def is_pose_consistent(self, edge: PoseGraphEdge, telemetry: TelemetryGeoreference) -> bool:
        """Test whether the edge's translation matches the GPS baseline. True if either is unknown."""
        source_gps = self.nodes[edge.source_id].gps
        if source_gps is None or not (telemetry.has_position and telemetry.has_scale):
            return True
        target = telemetry.georeference
        tolerance_m = target.position_error_m / 2 + 2 * TILT_ERROR_RAD * abs(target.scale_rotation)
        return abs(abs(edge.translation * target.scale_rotation) - abs(source_gps - target.nadir)) < tolerance_m

    def add_node(
        self, raw: TelemetryGeoreference, telemetry: TelemetryGeoreference, edge: PoseGraphEdge | None
    ) -> Georeference:
        """Append a keyframe's node, and return its estimated georeference.

        Args:
            raw: The keyframe's telemetry as recorded.
            telemetry: The same after `correct_scale`.
            edge: From the previous keyframe, if the two registered. It is not appended to `edges`.
        """
        predicted = self.nodes[-1].estimate.predict(edge) if edge else None
        measured = self._extend_baseline(edge, telemetry)
        if predicted and measured and telemetry.has_scale:
            log_ratio = measured.mean.real - float(np.log(abs(raw.georeference.scale_rotation)))
            was_scale_valid = self.scale.get_factor(is_registered=True) == 1
            self.scale.measurements.append(ScaleMeasurement(len(self.nodes), log_ratio, measured.scale_variance**0.5))
            if was_scale_valid and self.scale.get_factor(is_registered=True) != 1:
                # The predicted scale derives from the telemetry that has just been rejected.
                telemetry = self.correct_scale(raw)
                log_scale = np.log(abs(telemetry.georeference.scale_rotation))
                predicted = replace(predicted, mean=complex(log_scale, predicted.mean.imag))
        estimate = self._fuse_telemetry(telemetry, _fuse_baseline(predicted, measured))
        recorded = telemetry.georeference
        if telemetry.has_position:
            nadir = recorded.nadir
        elif edge:
            nadir = self.nodes[-1].nadir - estimate.scale_rotation * edge.translation
        else:
            nadir = COMPONENT_SPACING_M * (1 + len(self.nodes)) + 0j
        gps = nadir if telemetry.has_position else None
        scale_rotation = recorded.scale_rotation if telemetry.has_scale and telemetry.has_heading else None
        self.nodes.append(PoseGraphNode(gps, recorded.position_error_m, nadir, estimate, scale_rotation))
        self.correction = estimate.scale_rotation / recorded.scale_rotation if telemetry.has_position else None
        return replace(recorded, nadir=nadir, scale_rotation=estimate.scale_rotation)

    def measure_tilt(self, edge: PoseGraphEdge, transform: ImageTransform, georeference: Georeference) -> None:
        """Record the angle between the ground normal from the homography and the assumed vertical."""
        if abs(edge.translation) <= _MIN_TRANSLATION:
            return
        intrinsic_matrix = georeference.camera.intrinsic_matrix
        _, rotations, _, normals = cv2.decomposeHomographyMat(transform.homography, intrinsic_matrix)
        # Of the ambiguous solutions, take the one with the smallest camera rotation.
        normal = np.ravel(normals[int(np.argmax([np.trace(rotation) for rotation in rotations]))])
        self.tilts_deg.append(float(np.degrees(np.arccos(min(1, abs(georeference.ned_from_camera[2] @ normal))))))

    def collect_changes(self) -> NamedArrays:
        """Serialize the last node, and the other changes since the previous call."""
        changes = {
            "station": self.nodes[-1].to_numbers(),
            "ties": [edge.to_numbers() for edge in self.edges[self._saved_edge_count :]],
            "baseline": [self._baseline.to_numbers()] if self._baseline else [],
            "correction": self.correction or 0,
            "wrong_headings": self.yaw_outlier_count,
            "tilts_deg": self.tilts_deg[self._saved_tilt_count :],
        }
        self._saved_edge_count, self._saved_tilt_count = len(self.edges), len(self.tilts_deg)
        return {**changes, **self.scale.collect_changes()}

    def apply_changes(self, changes: NamedArrays) -> None:
        self.nodes.append(PoseGraphNode.from_numbers(changes["station"].tolist()))
        self.edges += map(PoseGraphEdge.from_numbers, changes["ties"].tolist())
        self._baseline = next(map(PoseGraphEdge.from_numbers, changes["baseline"].tolist()), None)
        self.correction = complex(changes["correction"]) or None
        self.yaw_outlier_count = int(changes["wrong_headings"])
        self.tilts_deg += changes["tilts_deg"].tolist()
        self._saved_edge_count, self._saved_tilt_count = len(self.edges), len(self.tilts_deg)
        self.scale.apply_changes(changes)

    def _extend_baseline(self, edge: PoseGraphEdge | None, telemetry: TelemetryGeoreference) -> ScaleYawEstimate | None:
        """Extend the baseline by `edge`. Once it is long enough, divide its GPS translation by its visual one."""
        baseline = self._baseline.compose(edge) if edge and self._baseline else edge
        self._baseline = None
        if not baseline or (start := self.nodes[baseline.source_id].gps) is None:
            return None
        baseline_m = start - telemetry.georeference.nadir
        error_m = telemetry.georeference.position_error_m
        if not telemetry.has_position or abs(baseline_m) < 2 * error_m or abs(baseline.translation) < _MIN_TRANSLATION:
            self._baseline = baseline
            return None
        variance = (_BASELINE_ERROR_FRACTION * error_m / abs(baseline_m)) ** 2 + (0.01 / abs(baseline.translation)) ** 2
        return ScaleYawEstimate(cmath.log(baseline_m / baseline.translation), variance, variance)

    def _fuse_telemetry(self, telemetry: TelemetryGeoreference, visual: ScaleYawEstimate | None) -> ScaleYawEstimate:
        """Update the visual estimate with the recorded height and heading, unless the heading is an outlier."""
        recorded = ScaleYawEstimate(
            cmath.log(telemetry.georeference.scale_rotation),
            telemetry.georeference.relative_height_error**2 if telemetry.has_scale else _UNINFORMATIVE_VARIANCE,
            _TELEMETRY_YAW_VARIANCE if telemetry.has_heading else _UNINFORMATIVE_VARIANCE,
        )
        if visual is None:
            return recorded
        max_innovation_rad = max(_MAX_YAW_INNOVATION_RAD, 3 * visual.yaw_variance**0.5)
        is_yaw_outlier = telemetry.has_heading and abs(recorded.compute_yaw_difference(visual)) > max_innovation_rad
        self.yaw_outlier_count += is_yaw_outlier
        # The height error is correlated between frames, so it must not be fused as a new measurement each time.
        # Default values have no weight, or every frame of a turn would be biased toward north.
        is_scale_informative = telemetry.has_scale and visual.scale_variance > recorded.scale_variance
        scale_variance = recorded.scale_variance if is_scale_informative else np.inf
        yaw_variance = recorded.yaw_variance if telemetry.has_heading and not is_yaw_outlier else np.inf
        return visual.fuse(ScaleYawEstimate(recorded.mean, scale_variance, yaw_variance))


def _fuse_baseline(predicted: ScaleYawEstimate | None, measured: ScaleYawEstimate | None) -> ScaleYawEstimate | None:
    """Fuse the prediction with the baseline measurement. A measurement outside the gate resets the filter."""
    if not (predicted and measured):
        return predicted or measured
    yaw_gate_rad = max(_MAX_YAW_INNOVATION_RAD, 4 * measured.yaw_variance**0.5)
    scale_gate = max(_MAX_LOG_SCALE_INNOVATION, 4 * (predicted.scale_variance + measured.scale_variance) ** 0.5)
    is_yaw_outlier = abs(predicted.compute_yaw_difference(measured)) > yaw_gate_rad
    is_scale_outlier = abs((predicted.mean - measured.mean).real) > scale_gate
    return measured if is_yaw_outlier or is_scale_outlier else predicted.fuse(measured)
