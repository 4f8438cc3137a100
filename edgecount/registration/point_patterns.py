"""Point pattern matching: registering two frames by their animals, where the ground has no usable features."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree
from scipy.special import bdtrc

from edgecount.geometry import Georeference, Points, complex_to_xy
from edgecount.registration.homography import Homography, ImageTransform, apply_homography, fit_affine

_MIN_MATCHES = 6
_SEED_COUNT = 8
_PATCH_SIZE = 12
_BASE_RANK = 3  # a hypothesis maps a seed and its neighbour of this rank...
_SOURCE_RANKS = 8  # ...to a source point and any of this many nearest neighbours
_MAX_HYPOTHESES = 8_000  # per seed
_SCREENING_POINTS = [1, 2, 4]  # preemptive scoring: these patch points select the hypotheses to score in full
_MAX_SHORTLISTED = 200
_MAX_UNORIENTED_POINTS = 600  # a denser colony gives enough keypoints
_MAX_PRIOR_ERROR = 0.3  # of the prior's rotation in radians, and of its log scale
_MAX_LOG_SCALE = np.log(4)
_MIN_MATCH_FRACTION = 0.55  # of the points in the overlap
_MAX_MEDIAN_ERROR = 0.45  # as a fraction of the tolerance
_MAX_FALSE_ALARMS = 1e-3  # a contrario test: the expected number of hypotheses that match as well by chance
_MIN_HOMOGRAPHY_MATCHES = 24
_MIN_AFFINE_MATCHES = 10


def register_animals(
    source: Georeference, target: Georeference, source_xy: Points, target_xy: Points, has_heading: bool
) -> ImageTransform | None:
    """Match point patterns with only the attitudes as a prior: a wrong field of view or height biases translation."""
    colocated = replace(target, nadir=source.nadir, scale_rotation=source.scale_rotation)
    if not (prior := ImageTransform.from_georeferences(source, colocated)):
        return None
    size_wh = target.camera.size_wh
    transform = register_point_patterns(source_xy, target_xy, size_wh, prior) if has_heading else None
    return transform or register_point_patterns(source_xy, target_xy, size_wh, prior, has_orientation=False)


def register_point_patterns(
    source_xy: Points,
    target_xy: Points,
    target_wh: tuple[int, int],
    prior: ImageTransform,
    search_radius_px: float = np.inf,
    has_orientation: bool = True,
) -> ImageTransform | None:
    """Find the transform under which most points of the overlap coincide.

    Args:
        source_xy: (N, 2) animals in the source frame, in undistorted pixels.
        target_xy: (M, 2) the same in the target frame.
        target_wh: The target frame's size.
        prior: The predicted transform. Its `source_xy` is the outline of the source frame.
        search_radius_px: The largest error of the prior's translation.
        has_orientation: Whether the prior's rotation and scale are approximately correct.

    Returns:
        None if no transform matches significantly better than chance.
    """
    predicted_xy = prior(source_xy)
    half_wh = np.divide(target_wh, 2)
    is_in_range = (np.abs(predicted_xy - half_wh) < half_wh + search_radius_px).all(axis=1)
    source_xy, predicted_xy = source_xy[is_in_range], predicted_xy[is_in_range]
    point_count = min(len(source_xy), len(target_xy))
    if point_count < _MIN_MATCHES or (not has_orientation and point_count > _MAX_UNORIENTED_POINTS):
        return None
    source_tree, target_tree = cKDTree(predicted_xy), cKDTree(target_xy)
    spacing_px = np.median(target_tree.query(target_xy, [2])[0])
    tolerance_px = float(np.clip(0.15 * spacing_px, 2, 2 + 0.003 * max(target_wh)))

    # Seeds are drawn from the predicted overlap first.
    seeds = np.random.default_rng(0).permutation(np.flatnonzero(source_tree.query(target_xy)[0] < search_radius_px))
    is_in_overlap = _is_in_box(prior.invert()(target_xy[seeds]), prior.source_xy)
    seeds = np.r_[seeds[is_in_overlap][:_SEED_COUNT], seeds[~is_in_overlap][: _SEED_COUNT // 2]]
    neighbours = source_tree.query(predicted_xy, list(range(2, min(_SOURCE_RANKS + 1, len(source_xy)) + 1)))[1]
    bases = np.column_stack([np.arange(len(source_xy)), neighbours])
    for seed in seeds:
        patch = target_tree.query(target_xy[seed], min(_PATCH_SIZE, len(target_xy)))[1]
        is_candidate = np.linalg.norm(predicted_xy - target_xy[seed], axis=1) < search_radius_px
        source_indices, hypothesis_count = _match_patch(
            target_xy[patch], source_tree, bases[is_candidate], 1.5 * tolerance_px, has_orientation
        )
        matches = np.column_stack([source_indices, patch])[source_indices >= 0]
        if len(matches) < max(4, len(patch) // 2):
            continue
        correction, matches = _grow_matches(predicted_xy, target_tree, matches, tolerance_px)
        if len(matches) < _MIN_MATCHES:
            continue
        homography = correction @ prior.homography
        transform = ImageTransform(homography / homography[2, 2], source_xy[matches[:, 0]], target_xy[matches[:, 1]])
        # Evenly spaced nests also match at wrong offsets, but with errors that fill the tolerance.
        errors_px = np.linalg.norm(transform(transform.source_xy) - transform.target_xy, axis=1)
        if np.median(errors_px) > _MAX_MEDIAN_ERROR * tolerance_px:
            continue
        mapped_xy = transform(source_xy)
        mapped_xy = mapped_xy[_is_in_box(mapped_xy, np.array([[0, 0], target_wh]))]
        overlap_count = min(len(mapped_xy), int(_is_in_box(transform.invert()(target_xy), prior.source_xy).sum()))
        if len(matches) < _MIN_MATCH_FRACTION * overlap_count or not overlap_count:
            continue
        chance = _estimate_match_chance(mapped_xy, target_tree, tolerance_px)
        p_value = bdtrc(len(matches) - 4, max(len(mapped_xy), len(matches)) - 3, np.clip(chance, 0.005, 0.9))
        if p_value * hypothesis_count * len(seeds) < _MAX_FALSE_ALARMS:
            return transform
    return None


def _estimate_match_chance(mapped_xy: Points, target_tree: cKDTree, tolerance_px: float) -> float:
    """Return the probability that a point matches under a wrong transform. Clusters and lattices both raise it."""
    cluster_chance = (target_tree.query_ball_point(mapped_xy, 6 * tolerance_px, return_length=True).mean() - 0.5) / 36
    sample_xy = target_tree.data[:: max(1, target_tree.n // 8)]
    steps_px = target_tree.data[target_tree.query(sample_xy, [2])[1][:, 0]] - sample_xy
    is_matched = target_tree.query(mapped_xy + steps_px[:, None])[0] < tolerance_px
    # Doubled, since a fitted transform matches more points than a translation does.
    lattice_chance = 2 * (is_matched.sum(axis=1).mean() - 1) / len(mapped_xy)
    return float(max(cluster_chance, lattice_chance))


def _is_in_box(xy: Points, outline_xy: Points) -> NDArray[np.bool_]:
    return np.asarray(((xy >= outline_xy.min(axis=0)) & (xy <= outline_xy.max(axis=0))).all(axis=1))


def _match_patch(
    patch_xy: Points, source_tree: cKDTree, bases: NDArray[np.intp], max_distance_px: float, has_orientation: bool
) -> tuple[NDArray[np.intp], int]:
    """Return each patch point's source index under the best similarity transform, or -1; and the hypothesis count.

    Each row of `bases` is a candidate source index for the patch's first point, followed by that point's neighbours.
    """
    origins, neighbours = bases[:, 0], bases[:, 1:]
    source = source_tree.data @ (1, 1j)
    offsets = (patch_xy - patch_xy[0]) @ (1, 1j)
    factors = (source[neighbours] - source[origins, None]) / (offsets[_BASE_RANK] or 1)
    log_factors = np.log(np.where(factors == 0, 1e-9, factors))
    is_valid = np.abs(log_factors) < _MAX_PRIOR_ERROR if has_orientation else np.abs(log_factors.real) < _MAX_LOG_SCALE
    order = np.argsort(np.abs(log_factors[is_valid].real), kind="stable")[:_MAX_HYPOTHESES]
    rows, columns = np.argwhere(is_valid)[order].T
    if not len(rows):
        return np.full(len(patch_xy), -1), 0
    mapped = source[origins[rows], None] + factors[rows, columns, None] * offsets
    # A hypothesis that shrinks the patch would match many of its points to one source point.
    weights = np.minimum(1, np.abs(factors[rows, columns])) ** 0.5

    def score_points(points: NDArray[np.complex128]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        distances_px, indices = source_tree.query(complex_to_xy(points.ravel()), distance_upper_bound=max_distance_px)
        scores = (1 - (distances_px / max_distance_px) ** 2).clip(0)
        return scores.reshape(points.shape), indices.reshape(points.shape)

    if len(rows) > _MAX_SHORTLISTED:
        order = np.argsort(-weights * score_points(mapped[:, _SCREENING_POINTS])[0].sum(axis=1))[:_MAX_SHORTLISTED]
        mapped, weights = mapped[order], weights[order]
    scores, indices = score_points(mapped)
    best = (weights * scores.sum(axis=1)).argmax()
    return np.where(scores[best] > 0, indices[best], -1), len(rows)


def _grow_matches(
    source_xy: Points, target_tree: cKDTree, matches: NDArray[np.intp], tolerance_px: float
) -> tuple[Homography, NDArray[np.intp]]:
    """Extend the matches outward from a patch, doubling the radius and refitting the homography at each step."""
    radii_px = np.linalg.norm(source_xy - source_xy[matches[:, 0]].mean(axis=0), axis=1)
    radius_px = max(radii_px[matches[:, 0]].max(), tolerance_px)
    homography = np.eye(3)
    while len(matches) >= 4 and radius_px < 8 * radii_px.max():
        homography = _fit_homography(source_xy[matches[:, 0]], target_tree.data[matches[:, 1]])
        if not (np.isfinite(homography).all() and np.linalg.det(homography) > 1e-3):
            return np.eye(3), matches[:0]
        radius_px *= 2
        candidates = np.flatnonzero(radii_px <= radius_px)
        mapped_xy = apply_homography(homography, source_xy[candidates])
        distances_px, indices = target_tree.query(mapped_xy, distance_upper_bound=tolerance_px)
        order = np.argsort(distances_px, kind="stable")[: np.isfinite(distances_px).sum()]
        order = order[np.unique(indices[order], return_index=True)[1]]
        matches = np.column_stack([candidates[order], indices[order]])
    return homography, matches


def _fit_homography(source_xy: Points, target_xy: Points) -> Homography:
    """Fit a similarity, an affine or a projective transform, depending on the number of matches."""
    if len(source_xy) >= _MIN_HOMOGRAPHY_MATCHES:
        homography = cv2.findHomography(source_xy, target_xy, 0)[0]
        if homography is not None:
            return np.asarray(homography, np.float64)
    if len(source_xy) >= _MIN_AFFINE_MATCHES:
        return fit_affine(source_xy, target_xy)
    design = np.column_stack([source_xy @ (1, 1j), np.ones(len(source_xy))])
    factor, shift = np.linalg.lstsq(design, target_xy @ (1, 1j), rcond=None)[0]
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag], [0, 0, 1]])
