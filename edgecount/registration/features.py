"""Local features: extraction, guided matching, RANSAC, and inlier growth over non-planar ground."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from edgecount.geometry import Camera, Points
from edgecount.registration.homography import ImageTransform, apply_homography, fit_affine, interpolate_offsets
from edgecount.structures import RgbImage, resize_image

NamedArrays = Mapping[str, Any]  # array-like values under the keys of the `flight.db` format; read back as arrays

_GRID_SIZE = 8  # each cell retains its strongest keypoints, so that a textured region does not take them all
# The working resolution as a fraction of the frame's, its limits in pixels, and the keypoints per cell.
_PHOTO_SETTINGS = (1 / 4, (640, 1280), 24)
_VIDEO_SETTINGS = (1 / 6, (480, 1280), 12)  # video frames overlap much more, and so register with fewer keypoints
_MIN_INLIERS = 12
_MIN_PROJECTIVE_INLIERS = 36  # with fewer, the perspective terms extrapolate badly
_RANSAC_THRESHOLD = 0.008  # as a fraction of the frame's longer side
_LOWE_RATIO = 0.8  # the maximum ratio of the best descriptor distance to the second best
_RADIUS_STEPS = 512  # quantization steps per search radius


@dataclass(frozen=True)
class Features:
    """A frame's keypoints.

    Attributes:
        xy: (N, 2) undistorted pixel coordinates.
        descriptors: (N, 128) SIFT descriptors.
        downscale_factor: The frame's resolution divided by the resolution of the extraction.
        animal_xy: (M, 2) detections in undistorted pixels. Set only if the keypoints failed to register.
    """

    xy: Points
    descriptors: NDArray[np.uint8]
    downscale_factor: float
    animal_xy: Points = field(default_factory=lambda: np.empty((0, 2)))

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> "Features":
        animal_xy = arrays.get("animal_xy", np.empty((0, 2)))  # not stored by version 0.2.0
        return cls(arrays["xy"], arrays["descriptors"], float(arrays["pixel_px"]), animal_xy)

    def to_arrays(self) -> NamedArrays:
        keypoints = {"xy": self.xy, "descriptors": self.descriptors, "pixel_px": self.downscale_factor}
        return {**keypoints, "animal_xy": self.animal_xy}


def extract_features(pixels: RgbImage, camera: Camera, is_video: bool = False) -> Features:
    """Extract SIFT keypoints, distributed evenly over the image.

    Args:
        pixels: (H, W, 3) EXIF-oriented image.
        camera: Undistorts the keypoints.
        is_video: Selects a lower resolution and fewer keypoints.
    """
    side_fraction, side_limits_px, keypoints_per_cell = _VIDEO_SETTINGS if is_video else _PHOTO_SETTINGS
    side_px = max(pixels.shape[:2])
    scale_factor = min(1.0, float(np.clip(side_px * side_fraction, *side_limits_px)) / side_px)
    gray = cv2.cvtColor(resize_image(pixels, scale_factor), cv2.COLOR_RGB2GRAY)
    # Dark rock and thermal grass have low contrast. The clip limit avoids amplifying the noise of uniform snow.
    gray = cv2.createCLAHE(2.0, (4, 4)).apply(gray)
    sift = cv2.SIFT.create(0, 3, 0.02, 10, 1.6, cv2.CV_8U)
    candidates = sift.detect(gray, None)
    order = np.argsort([-keypoint.response for keypoint in candidates], kind="stable")
    cells_xy = np.reshape(cv2.KeyPoint.convert(candidates), (-1, 2)) * _GRID_SIZE // gray.shape[::-1]
    cells = (cells_xy @ (1, _GRID_SIZE))[order]
    selected = [candidates[index] for cell in np.unique(cells) for index in order[cells == cell][:keypoints_per_cell]]
    keypoints, descriptors = sift.compute(gray, selected) if selected else ((), np.empty((0, 128)))
    # SIFT's upsampled first octave offsets keypoints by +0.25 px, so +0.25 moves pixel centres to half-integers.
    xy = np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)) + 0.25
    xy = xy * np.divide(pixels.shape[1::-1], gray.shape[::-1])
    return Features(camera.undistort_points(xy), np.asarray(descriptors, np.uint8), 1 / scale_factor)


def register_features(
    source: Features, target: Features, side_px: float, prior: tuple[Points, float] | None = None
) -> ImageTransform | None:
    """Estimate the transform between two frames from their keypoints.

    Args:
        source: The source frame's N keypoints.
        target: The target frame's keypoints.
        side_px: The target frame's longer side.
        prior: For guided matching: (N, 2) predicted positions of the source keypoints, and a search radius in pixels.

    Returns:
        None if there are too few inliers, or the homography is degenerate.
    """
    source_xy, target_xy = _match_descriptors(source, target, prior)
    if len(source_xy) < _MIN_INLIERS:
        return None
    homography, inliers = cv2.findHomography(source_xy, target_xy, cv2.USAC_FAST, _RANSAC_THRESHOLD * side_px)
    if homography is None or (inlier_mask := np.ravel(inliers) > 0).sum() < _MIN_INLIERS:
        return None

    # Parallax moves correct matches far from any homography, but not from the offsets of adjacent inliers.
    offsets = target_xy - apply_homography(np.asarray(homography, np.float64), source_xy)
    tolerance_px = 1.5 * target.downscale_factor
    for _ in range(6):
        previous_count = inlier_mask.sum()
        predicted = interpolate_offsets(source_xy[inlier_mask], offsets[inlier_mask], source_xy, skip_nearest=True)
        gaps_px = cKDTree(source_xy[inlier_mask]).query(source_xy, [2])[0][:, 0]
        inlier_mask = np.linalg.norm(offsets - predicted, axis=1) < tolerance_px + 0.08 * gaps_px
        if inlier_mask.sum() < _MIN_INLIERS:
            return None
        if inlier_mask.sum() <= previous_count:
            break
    source_xy, target_xy = source_xy[inlier_mask], target_xy[inlier_mask]
    if len(source_xy) < _MIN_PROJECTIVE_INLIERS:
        refined = fit_affine(source_xy, target_xy)
    else:
        refined = np.asarray(cv2.findHomography(source_xy, target_xy, 0)[0], np.float64)
    if refined.shape != (3, 3) or not _is_plausible(refined, source_xy):
        return None
    residuals_px = np.linalg.norm(target_xy - apply_homography(refined, source_xy), axis=1)
    return ImageTransform(refined, source_xy, target_xy, bool(np.quantile(residuals_px, 0.9) < 0.6 * tolerance_px))


def compute_root_sift(descriptors: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(np.sqrt(descriptors / np.maximum(descriptors.sum(axis=1, keepdims=True), 1), dtype=np.float32))


def _match_descriptors(source: Features, target: Features, prior: tuple[Points, float] | None) -> tuple[Points, Points]:
    """Return the source and target positions of the mutual nearest neighbours that pass Lowe's ratio test."""
    if min(len(source.xy), len(target.xy)) < _MIN_INLIERS:
        return source.xy[:0], target.xy[:0]
    rows, columns = np.arange(len(source.xy)), np.arange(len(target.xy))
    search_mask = None
    if prior:
        predicted_xy = prior[0].astype(np.float32)
        radius_px = prior[1]
        query_xy = np.nan_to_num(predicted_xy, nan=-1e9)
        rows = np.flatnonzero(cKDTree(target.xy).query(query_xy, distance_upper_bound=radius_px)[0] < np.inf)
        if len(rows) < _MIN_INLIERS:
            return source.xy[:0], target.xy[:0]
        min_xy, max_xy = predicted_xy[rows].min(axis=0) - radius_px, predicted_xy[rows].max(axis=0) + radius_px
        columns = np.flatnonzero(((target.xy > min_xy) & (target.xy < max_xy)).all(axis=1))
        # In uint16 a negative difference wraps around, so one comparison tests both ends of a range.
        source_steps = ((predicted_xy[rows] - min_xy) * (_RADIUS_STEPS / radius_px)).T.astype(np.uint16, order="C")
        target_steps = ((target.xy[columns] - min_xy) * (_RADIUS_STEPS / radius_px)).T.astype(np.uint16, order="C")
        search_mask = (target_steps[0] + _RADIUS_STEPS) - source_steps[0, :, None] <= 2 * _RADIUS_STEPS
        search_mask &= (target_steps[1] + _RADIUS_STEPS) - source_steps[1, :, None] <= 2 * _RADIUS_STEPS
    # RootSIFT descriptors are unit vectors, so one matrix product gives all distances.
    similarity = compute_root_sift(source.descriptors[rows]) @ compute_root_sift(target.descriptors[columns]).T
    if search_mask is not None:
        similarity *= search_mask
    nearest = similarity.argmax(axis=1)
    best_similarity = similarity[np.arange(len(rows)), nearest]
    is_mutual = best_similarity >= similarity.max(axis=0)[nearest]
    similarity[np.arange(len(rows)), nearest] = 0
    is_match = is_mutual & (1 - best_similarity < _LOWE_RATIO**2 * (1 - similarity.max(axis=1)))
    # SIFT repeats a keypoint for each of its orientations.
    matches = np.unique(np.column_stack([source.xy[rows[is_match]], target.xy[columns[nearest[is_match]]]]), axis=0)
    return matches[:, :2].copy(), matches[:, 2:].copy()


def _is_plausible(homography: NDArray[np.float64], source_xy: Points) -> bool:
    """Reject reflections, extreme scales or anisotropy, and collinear inliers."""
    centre, right, below = apply_homography(homography, source_xy.mean(axis=0) + np.array([[0, 0], [1, 0], [0, 1]]))
    jacobian = np.array([right - centre, below - centre])
    if not np.isfinite(jacobian).all():
        return False
    max_scale, min_scale = np.linalg.svd(jacobian, compute_uv=False)
    is_scale_valid = min_scale > 0.25 and max_scale < min(4, 2.2 * min_scale)
    return bool(np.linalg.det(jacobian) > 0 and is_scale_valid and np.linalg.eigvalsh(np.cov(source_xy.T))[0] > 16)
