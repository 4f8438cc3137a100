"""Image-to-image transforms: a homography, plus a smooth residual field for the parallax of uneven ground."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from edgecount.geometry import Georeference, Points

Homography = NDArray[np.float64]  # (3, 3)

_INTERPOLATION_NEIGHBOURS = 10


@dataclass(frozen=True)
class ImageTransform:
    """A mapping from a source frame's undistorted pixels to a target frame's. Call it with (N, 2) points.

    Attributes:
        homography: The transform of the dominant plane.
        source_xy: (N, 2) inlier correspondences in the source frame.
        target_xy: (N, 2) the same points in the target frame.
        is_planar: If False, the residuals of the correspondences are interpolated and added to the homography.
    """

    homography: Homography
    source_xy: Points
    target_xy: Points
    is_planar: bool = True

    @classmethod
    def from_georeferences(cls, source: Georeference, target: Georeference) -> "ImageTransform | None":
        """Predict the transform from two poses, with the source frame's outline as its `source_xy`.

        None if 8 or fewer points of the outline project into the target's image plane, or the fit fails.
        """
        source_xy = source.camera.outline_xy
        target_xy = target.ground_to_image(source.image_to_ground(source_xy))
        if (is_finite := np.isfinite(target_xy).all(axis=1)).sum() <= 8:
            return None
        homography = cv2.findHomography(source_xy[is_finite], target_xy[is_finite], 0)[0]
        return None if homography is None else cls(np.asarray(homography, np.float64), source_xy, target_xy)

    def __call__(self, xy: Points, should_ignore_parallax: bool = False) -> Points:
        mapped_xy = apply_homography(self.homography, xy)
        if self.is_planar or should_ignore_parallax or not len(xy):
            return mapped_xy
        residuals = self.target_xy - apply_homography(self.homography, self.source_xy)
        return mapped_xy + interpolate_offsets(self.source_xy, residuals, xy)

    def invert(self) -> "ImageTransform":
        inverse = np.linalg.inv(self.homography).astype(np.float64)
        return ImageTransform(inverse, self.target_xy, self.source_xy, self.is_planar)


def apply_homography(homography: Homography, xy: Points) -> Points:
    """Map (N, 2) points through a (3, 3) homography."""
    homogeneous = xy @ homography[:, :2].T + homography[:, 2]
    return np.asarray(homogeneous[:, :2] / homogeneous[:, 2:])


def fit_affine(source_xy: Points, target_xy: Points) -> Homography:
    """Return the least-squares affine transform as a (3, 3) matrix."""
    affine = np.linalg.lstsq(np.column_stack([source_xy, np.ones(len(source_xy))]), target_xy, rcond=None)[0]
    return np.vstack([affine.T, [0, 0, 1]])


def interpolate_offsets(sample_xy: Points, offsets: Points, query_xy: Points, skip_nearest: bool = False) -> Points:
    """Interpolate a vector field by robust local linear regression (iteratively reweighted, with Cauchy weights).

    Args:
        sample_xy: (N, 2) positions of the samples.
        offsets: (N, 2) values at the samples, in pixels.
        query_xy: (M, 2) positions to evaluate.
        skip_nearest: Omits each query's nearest sample, for leave-one-out prediction at the samples.

    Returns:
        (M, 2) offsets.
    """
    ranks = list(range(1 + skip_nearest, min(_INTERPOLATION_NEIGHBOURS + skip_nearest, len(sample_xy)) + 1))
    distances, indices = cKDTree(sample_xy).query(query_xy, ranks)
    bandwidth = distances[:, -1:] + 1e-6
    design = np.dstack([np.ones_like(distances), (sample_xy[indices] - query_xy[:, None]) / bandwidth[..., None]])
    kernel = np.exp(-2 * (distances / bandwidth) ** 2)
    values = offsets[indices]
    residuals = np.linalg.norm(values - np.median(values, axis=1, keepdims=True), axis=2)
    for _ in range(2):
        weights = kernel / (1 + (residuals / (2 * np.median(residuals, axis=1, keepdims=True) + 0.3)) ** 2)
        weighted = (design * weights[..., None]).transpose(0, 2, 1)
        coefficients = np.linalg.solve(weighted @ design + np.diag([1e-9, 0.01, 0.01]), weighted @ values)
        residuals = np.linalg.norm(values - design @ coefficients, axis=2)
    return np.asarray(coefficients[:, 0])
