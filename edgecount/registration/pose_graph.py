"""The pose graph over keyframes: 2D similarity constraints, GPS priors, and their least-squares optimization."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import spsolve

from edgecount.geometry import TILT_ERROR_RAD, Georeference, GroundPoints
from edgecount.registration.homography import ImageTransform

_MIN_GPS_EXTENT_M = 10.0  # for GPS positions to determine a scale and a heading that were not recorded


@dataclass(frozen=True)
class PoseGraphEdge:
    """A similarity transform between the normalized ground coordinates of two keyframes.

    `target - target_centroid = scale_rotation * (source - source_centroid)`

    Attributes:
        source_id: The earlier keyframe.
        target_id: The later keyframe.
        source_centroid: Of the correspondences, in the source's coordinates.
        target_centroid: The same in the target's.
        scale_rotation: The complex factor of the similarity.
        spread: The RMS distance of the correspondences from `target_centroid`.
        residual: The RMS residual of the fit, caused by relief or by a tilt error.
    """

    source_id: int
    target_id: int
    source_centroid: complex
    target_centroid: complex
    scale_rotation: complex
    spread: float
    residual: float

    @classmethod
    def from_transform(
        cls, keyframe_ids: tuple[int, int], source: Georeference, target: Georeference, transform: ImageTransform
    ) -> PoseGraphEdge | None:
        """Fit the edge to the transform's correspondences. None if fewer than 4 are below the horizon."""
        source_points = source.image_to_normalized(transform.source_xy)
        target_points = target.image_to_normalized(transform.target_xy)
        if (is_finite := np.isfinite(source_points + target_points)).sum() < 4:
            return None
        centroids = complex(source_points[is_finite].mean()), complex(target_points[is_finite].mean())
        source_points = source_points[is_finite] - centroids[0]
        target_points = target_points[is_finite] - centroids[1]
        scale_rotation = complex(np.vdot(source_points, target_points) / np.vdot(source_points, source_points))
        residual = float(np.std(target_points - scale_rotation * source_points))
        return cls(*keyframe_ids, *centroids, scale_rotation, float(np.std(target_points)), residual)

    @classmethod
    def from_numbers(cls, numbers: Sequence[complex]) -> PoseGraphEdge:
        source_id, target_id, source_centroid, target_centroid, scale_rotation, spread, residual = numbers
        similarity = source_centroid, target_centroid, scale_rotation
        return cls(int(source_id.real), int(target_id.real), *similarity, spread.real, residual.real)

    def to_numbers(self) -> list[complex]:
        """Serialize. The order is part of the `flight.db` format."""
        similarity = self.source_centroid, self.target_centroid, self.scale_rotation
        return [self.source_id, self.target_id, *similarity, self.spread, self.residual]

    @property
    def translation(self) -> complex:
        """The source's nadir in the target's normalized ground coordinates."""
        return self.target_centroid - self.scale_rotation * self.source_centroid

    def compose(self, following: PoseGraphEdge) -> PoseGraphEdge:
        """Return the edge from this edge's source to the target of `following`, which starts at this edge's target."""
        offset = following.scale_rotation * (self.target_centroid - following.source_centroid)
        composed = replace(self, target_id=following.target_id, target_centroid=following.target_centroid + offset)
        return replace(composed, scale_rotation=self.scale_rotation * following.scale_rotation)

    def align_georeference(self, source: Georeference, target: Georeference) -> Georeference:
        """Express `target` in the ground coordinates of `source`."""
        scale_rotation = source.scale_rotation / self.scale_rotation
        return replace(target, nadir=source.nadir - scale_rotation * self.translation, scale_rotation=scale_rotation)


@dataclass(frozen=True)
class ScaleYawEstimate:
    """A Gaussian estimate of `log(scale_rotation)`: the real part is the log height, the imaginary part the yaw."""

    mean: complex
    scale_variance: float
    yaw_variance: float

    @property
    def scale_rotation(self) -> complex:
        return cmath.exp(self.mean)

    def compute_yaw_difference(self, other: ScaleYawEstimate) -> float:
        return cmath.phase(other.scale_rotation / self.scale_rotation)

    def predict(self, edge: PoseGraphEdge) -> ScaleYawEstimate:
        """The Kalman prediction for the edge's target. Terrain slope adds process noise to the scale."""
        scale_noise = min(0.03 + 15 * edge.residual, 0.5) * abs(edge.translation)
        mean = self.mean - cmath.log(edge.scale_rotation)
        return ScaleYawEstimate(mean, self.scale_variance + scale_noise**2 + 1e-5, self.yaw_variance + 1e-4)

    def fuse(self, other: ScaleYawEstimate) -> ScaleYawEstimate:
        """The Kalman update with the measurement `other`."""
        scale_gain = self.scale_variance / (self.scale_variance + other.scale_variance)
        yaw_gain = self.yaw_variance / (self.yaw_variance + other.yaw_variance)
        step = complex(scale_gain * (other.mean - self.mean).real, yaw_gain * self.compute_yaw_difference(other))
        variances = self.scale_variance * (1 - scale_gain), self.yaw_variance * (1 - yaw_gain)
        return ScaleYawEstimate(self.mean + step, *variances)


@dataclass(frozen=True)
class PoseGraphNode:
    """A keyframe's online pose estimate and its priors.

    Attributes:
        gps: The recorded ground position, if any.
        position_error_m: The RMS error of `gps`.
        nadir: The estimated ground position.
        estimate: The estimated scale and yaw.
        telemetry_scale_rotation: Set only if both the scale and the heading were recorded.
    """

    gps: complex | None
    position_error_m: float
    nadir: complex
    estimate: ScaleYawEstimate
    telemetry_scale_rotation: complex | None

    @classmethod
    def from_numbers(cls, numbers: Sequence[complex]) -> PoseGraphNode:
        gps, position_error_m, nadir, mean, scale_variance, yaw_variance, scale_rotation = numbers
        estimate = ScaleYawEstimate(mean, scale_variance.real, yaw_variance.real)
        telemetry_scale_rotation = None if cmath.isnan(scale_rotation) else scale_rotation
        return cls(None if cmath.isnan(gps) else gps, position_error_m.real, nadir, estimate, telemetry_scale_rotation)

    def to_numbers(self) -> list[complex]:
        """Serialize, with NaN for None. The order is part of the `flight.db` format."""
        estimate = self.estimate.mean, self.estimate.scale_variance, self.estimate.yaw_variance
        numbers = self.gps, self.position_error_m, self.nadir, *estimate, self.telemetry_scale_rotation
        return [np.nan if number is None else number for number in numbers]


class PoseGraph:
    """The keyframes' poses, and the constraints between them.

    Attributes:
        nodes: Indexed by keyframe ID.
        edges: In order of `target_id`.
    """

    def __init__(self) -> None:
        self.nodes: list[PoseGraphNode] = []
        self.edges: list[PoseGraphEdge] = []

    def select_gps_nodes(self) -> NDArray[np.bool_]:
        return np.array([node.gps is not None for node in self.nodes], bool)

    def label_components(self) -> NDArray[np.int32]:
        """Return the (N,) connected component labels, numbered from 0."""
        endpoints = [edge.source_id for edge in self.edges], [edge.target_id for edge in self.edges]
        adjacency = sparse.coo_matrix((np.ones(len(self.edges)), endpoints), (len(self.nodes), len(self.nodes)))
        return np.asarray(connected_components(adjacency, directed=False)[1])

    def optimize_poses(self) -> tuple[GroundPoints, GroundPoints]:
        """Solve for all poses by iteratively reweighted linear least squares.

        The edges fix the relative poses within a connected component. The priors, averaged over the component, fix its
        position, scale and heading.

        Returns:
            The (N,) nadirs and the (N,) `scale_rotation` values.
        """
        nodes = self.nodes
        node_count = len(nodes)
        has_gps = self.select_gps_nodes()
        nadirs = np.array([node.nadir if node.gps is None else node.gps for node in nodes])
        scale_rotations = np.array([node.estimate.scale_rotation for node in nodes])
        heights_m = np.abs(scale_rotations)
        variances = np.array([max(node.estimate.scale_variance, node.estimate.yaw_variance) for node in nodes])
        position_errors_m = np.hypot([node.position_error_m for node in nodes], TILT_ERROR_RAD * heights_m)
        information = self._build_information_matrix(heights_m)
        position_weights = np.where(has_gps, position_errors_m**-2, 1e-8)
        deviations = np.zeros(node_count)
        for iteration in range(8):
            weights = np.r_[position_weights, 1 / (heights_m**2 * (variances + 0.01 + 10 * deviations**2))]
            solution = spsolve((information + sparse.diags(weights)).tocsc(), weights * np.r_[nadirs, scale_rotations])
            deviations = np.abs(solution[node_count:] / scale_rotations - 1)  # an early estimate can be an outlier
            nadirs = np.where(has_gps, nadirs, solution[:node_count])  # a loop closure can move a node by any distance
            chi_squared = (np.abs(solution[:node_count] - nadirs) / position_errors_m)[has_gps] ** 2
            if iteration >= 2 and chi_squared.sum() <= len(chi_squared):
                break
            if iteration >= 2:  # edges that contradict GPS beyond its error are on moving water or on hills
                information = information / 30
        return solution[:node_count], solution[node_count:]

    def _build_information_matrix(self, heights_m: NDArray[np.float64]) -> sparse.csr_matrix:
        """Return JᴴJ of the edge residuals, for the unknowns (all nadirs, then all `scale_rotation` values)."""
        table = np.array([edge.to_numbers() for edge in self.edges], complex).reshape(-1, 7).T
        source_ids, target_ids = table[:2].real.astype(int)
        source_centroids, target_centroids, scale_rotations, spreads, residuals = table[2:]
        weights = 1 / (heights_m[target_ids] * (0.001 + 3 * residuals.real)) + 0j
        indices = np.tile(np.arange(len(weights)), 2), np.r_[source_ids, target_ids]

        def build_block(source_terms: GroundPoints, target_terms: GroundPoints) -> sparse.csr_matrix:
            return sparse.csr_matrix((np.r_[source_terms, -target_terms], indices), (len(weights), len(heights_m)))

        centroid_block = build_block(weights * source_centroids, weights * target_centroids)
        scale_block = build_block(weights * spreads, weights * spreads * scale_rotations)
        jacobian = sparse.bmat([[build_block(weights, weights), centroid_block], [None, scale_block]]).tocsr()
        return jacobian.conj().T @ jacobian

    def select_georeferenced_nodes(self, components: NDArray[np.int32]) -> NDArray[np.bool_]:
        """Return the (N,) mask of nodes whose component has an observable position, scale and heading.

        That takes one node with complete telemetry, or GPS positions that are far enough apart.
        """
        has_gps = self.select_gps_nodes()
        positions = np.array([node.gps or 0j for node in self.nodes])

        def sum_by_component(values: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.asarray(np.bincount(components, values * has_gps)[components], np.float64)

        fix_counts = np.maximum(sum_by_component(np.ones(len(positions))), 1)
        centroids = (sum_by_component(positions.real) + 1j * sum_by_component(positions.imag)) / fix_counts
        has_extent = sum_by_component(np.abs(positions - centroids) ** 2) > fix_counts * (_MIN_GPS_EXTENT_M / 2) ** 2
        is_complete = np.array([node.telemetry_scale_rotation is not None for node in self.nodes], float)
        return has_extent | (sum_by_component(is_complete) > 0)
