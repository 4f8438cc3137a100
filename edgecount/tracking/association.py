"""Data association of tracks and detections, and the online motion model that selects its strategy."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import cKDTree

from edgecount.geometry import Points
from edgecount.registration import interpolate_offsets

Matches = NDArray[np.intp]  # (N, 2): a track index and a detection index

MAX_TRACKING_GAP_S = 8.0  # after a longer gap, a moving animal cannot be distinguished from its neighbours
_WALKING_SPEED_M_S = 1.5
_SWIMMING_SPEED_M_S = 3.0
_MIN_STATIONARY_FRACTION = 0.65  # of the animals in an overlap, for two frames to be consistent
_MIN_TRACKED_FRACTION = 0.4  # the same for moving animals
_LOST_TRACK_GATE_FACTOR = 1.6  # a track that the previous frame missed has moved for longer
_MIN_STEP_M = 0.25
_MIN_STEPPING_FRACTION = 0.08  # if more animals than this step between frames, unmatched tracks get the wide gate
_CANDIDATES_PER_TRACK = 6
_MIN_REFINEMENT_MATCHES = 12


@dataclass(frozen=True)
class AssociationProblem:
    """The tracks of an earlier keyframe and the detections of the current frame, in the current frame's pixels.

    Attributes:
        track_xy: (N, 2) predicted positions, assuming no motion.
        detection_xy: (M, 2) detections in or near the overlap.
        is_last_hit: (N,) whether the last frame that showed the track detected it.
        is_revisited: (M,) whether the detection is so far inside the earlier keyframe that it cannot be new.
        max_match_count: The smaller of the numbers of tracks and detections inside the overlap.
        elapsed_s: The time between the frames.
        gsd_m: Of the current frame.
        gate_px: The gate for a stationary animal.
        motion_gate_px: The gate for an animal that moves at full speed.
        ground_shift_px: (2,) the ground's displacement relative to `track_xy`, if the frames registered.
    """

    track_xy: Points
    detection_xy: Points
    is_last_hit: NDArray[np.bool_]
    is_revisited: NDArray[np.bool_]
    max_match_count: int
    elapsed_s: float
    gsd_m: float
    gate_px: float
    motion_gate_px: float
    ground_shift_px: Points | None


class MotionModel:
    """A wide gate finds a sheep that has walked, but in a colony it would swap each missed bird for a neighbour.

    One overlap can have few animals, so each statistic is a running average, weighted by the number of animals.
    """

    def __init__(self, is_marine: bool) -> None:
        self._speed_m_s = _SWIMMING_SPEED_M_S if is_marine else _WALKING_SPEED_M_S
        self._short_gap_stationary_fraction = self._long_gap_stationary_fraction = 1.0
        self._stepping_fraction = 2 * _MIN_STEPPING_FRACTION
        self._overlap_count = self._shifted_overlap_count = 0.0
        self._relative_step = 0.5  # the 80th percentile of the displacements, as a fraction of the motion gate

    @property
    def is_moving(self) -> bool:
        """Whether the animals move between frames or between flight lines."""
        return min(self._short_gap_stationary_fraction, self._long_gap_stationary_fraction) < _MIN_STATIONARY_FRACTION

    @property
    def is_moving_between_frames(self) -> bool:
        return self._short_gap_stationary_fraction < _MIN_STATIONARY_FRACTION

    @property
    def is_ground_drifting(self) -> bool:
        """Whether the registered texture moves relative to the animals, as waves do."""
        return self._shifted_overlap_count > self._overlap_count / 3

    def get_state(self) -> list[float]:
        """Serialize. The order is part of the `flight.db` format."""
        fractions = self._short_gap_stationary_fraction, self._long_gap_stationary_fraction, self._stepping_fraction
        return [*fractions, self._overlap_count, self._shifted_overlap_count, self._relative_step]

    def set_state(self, state: list[float]) -> None:
        self._short_gap_stationary_fraction, self._long_gap_stationary_fraction, self._stepping_fraction = state[:3]
        self._overlap_count, self._shifted_overlap_count, self._relative_step = state[3:]

    def compute_motion_gate_px(self, elapsed_s: float, gsd_m: float, gate_px: float) -> float:
        return 2 * gate_px + ((0.2 + self._speed_m_s * elapsed_s) / gsd_m if elapsed_s <= MAX_TRACKING_GAP_S else 0)

    def associate(self, problem: AssociationProblem) -> tuple[Points, Matches, bool]:
        """Match tracks to detections, and update the model.

        Returns:
            The corrected `track_xy`, the matches, and whether enough matched for the two frames to be consistent.
        """
        detection_xy = problem.detection_xy
        gate_px = problem.gate_px
        is_long_gap = problem.elapsed_s > MAX_TRACKING_GAP_S
        shift_px = np.zeros(2)
        track_xy, matches = _refine_matches(problem.track_xy, detection_xy, gate_px)
        if len(matches) < _MIN_STATIONARY_FRACTION * problem.max_match_count:
            max_shift_px = max(problem.motion_gate_px, 8 * gate_px)
            shift_px = _estimate_modal_shift(problem.track_xy, detection_xy, max_shift_px, gate_px)
            if shift_px.any():
                track_xy, matches = _refine_matches(problem.track_xy + shift_px, detection_xy, gate_px)
        prior = min(self._short_gap_stationary_fraction, self._long_gap_stationary_fraction if is_long_gap else 1.0)
        stationary_fraction = min((len(matches) + 3 * prior) / (problem.max_match_count + 3), 1.0)
        if is_long_gap:
            self._long_gap_stationary_fraction = stationary_fraction
            matches = _match_isolated_points(track_xy, detection_xy, matches, problem.motion_gate_px)
            return track_xy, matches, stationary_fraction >= _MIN_STATIONARY_FRACTION

        self._short_gap_stationary_fraction = stationary_fraction
        if self.is_moving_between_frames:
            shift_px = self._estimate_mean_shift(problem, shift_px)
        if problem.max_match_count >= 3 and problem.ground_shift_px is not None:
            drift_m = np.linalg.norm(shift_px - problem.ground_shift_px) * problem.gsd_m
            self._overlap_count += 1
            self._shifted_overlap_count += bool(drift_m > 2 * _MIN_STEP_M)
        if not self.is_moving_between_frames:
            return track_xy, self._match_stepping_animals(problem, track_xy, matches), True
        track_xy = problem.track_xy + shift_px
        matches = self._match_moving_animals(problem, track_xy)
        return track_xy, matches, len(matches) + 1 >= _MIN_TRACKED_FRACTION * (problem.max_match_count + 1)

    def _compute_step_gate_px(self, problem: AssociationProblem) -> float:
        return min(problem.motion_gate_px, problem.gate_px + 1.6 * self._relative_step * problem.motion_gate_px)

    def _estimate_mean_shift(self, problem: AssociationProblem, modal_shift_px: Points) -> Points:
        """Run ICP from zero and from the modal shift, and return the result with the smaller residuals.

        The modal displacement of wandering animals is arbitrary, so it serves only as an initial value.
        """
        track_xy, detection_xy = problem.track_xy[problem.is_last_hit], problem.detection_xy
        gate_px = self._compute_step_gate_px(problem)
        results = []
        for shift_px in [np.zeros(2), modal_shift_px] if modal_shift_px.any() else [modal_shift_px]:
            for _ in range(2):
                matches = _match_points(track_xy + shift_px, detection_xy, gate_px)
                offsets = _compute_offsets(track_xy, detection_xy, matches)
                shift_px = offsets.sum(axis=0) / (len(offsets) + 1)  # shrunk toward zero when there are few animals
            results.append(((gate_px**2 - ((offsets - shift_px) ** 2).sum(axis=1)).sum(), shift_px))
        return max(results, key=lambda result: result[0])[1]

    def _match_stepping_animals(self, problem: AssociationProblem, track_xy: Points, matches: Matches) -> Matches:
        """Extend the `matches` of a mostly stationary herd by the animals that have moved."""
        detection_xy = problem.detection_xy
        matches = _match_isolated_points(track_xy, detection_xy, matches, problem.motion_gate_px)
        steps_px = np.linalg.norm(_compute_offsets(track_xy, detection_xy, matches), axis=1)
        step_count = (steps_px > max(3.0, _MIN_STEP_M / problem.gsd_m)).sum()
        self._stepping_fraction = (step_count + 30 * self._stepping_fraction) / (len(matches) + 30)
        if self._stepping_fraction <= _MIN_STEPPING_FRACTION:
            return matches
        masks = problem.is_last_hit, np.ones(len(detection_xy), bool)
        return _match_remaining_points(track_xy, detection_xy, matches, masks, problem.motion_gate_px)

    def _match_moving_animals(self, problem: AssociationProblem, track_xy: Points) -> Matches:
        """Gate at the herd's usual step. In a wider gate, a missed animal starts a chain of identity switches."""
        detection_xy = problem.detection_xy
        gate_px = self._compute_step_gate_px(problem)
        matches = _match_points(track_xy, detection_xy, gate_px)
        matches = _match_isolated_points(track_xy, detection_xy, matches, problem.motion_gate_px)
        masks = ~problem.is_last_hit, problem.is_revisited
        lost_gate_px = _LOST_TRACK_GATE_FACTOR * gate_px
        matches = _match_remaining_points(track_xy, detection_xy, matches, masks, lost_gate_px)
        if len(matches):
            steps_px = np.linalg.norm(_compute_offsets(track_xy, detection_xy, matches), axis=1)
            relative_step = np.quantile(steps_px, 0.8) / problem.motion_gate_px
            self._relative_step = (len(matches) * relative_step + 20 * self._relative_step) / (len(matches) + 20)
        return matches


def _match_points(track_xy: Points, detection_xy: Points, gate_px: float) -> Matches:
    """Solve the linear assignment problem on squared distances. An unmatched track costs `gate_px` squared."""
    if not len(track_xy) or not len(detection_xy):
        return np.empty((0, 2), np.intp)
    ranks = list(range(1, min(_CANDIDATES_PER_TRACK, len(detection_xy)) + 1))
    distances_px, candidates = cKDTree(detection_xy).query(track_xy, ranks, distance_upper_bound=gate_px)
    rows, columns = np.nonzero(np.isfinite(distances_px))
    # Costs are positive integers: the solver reads 0 as no edge, and can stall on nearly equal floats.
    costs = 1 + np.r_[np.rint(100 * (distances_px[rows, columns] / gate_px) ** 2), np.full(len(track_xy), 101)]
    track_indices = np.arange(len(track_xy))
    edges = np.r_[rows, track_indices], np.r_[candidates[rows, columns], len(detection_xy) + track_indices]
    matches = np.column_stack(min_weight_full_bipartite_matching(csr_matrix((costs, edges))))
    return np.asarray(matches[matches[:, 1] < len(detection_xy)], np.intp)


def _match_remaining_points(
    track_xy: Points, detection_xy: Points, matches: Matches, masks: tuple[NDArray[np.bool_], ...], gate_px: float
) -> Matches:
    """Extend `matches` by a second assignment, among the unmatched tracks and detections that `masks` select."""
    track_indices = np.setdiff1d(np.flatnonzero(masks[0]), matches[:, 0])
    detection_indices = np.setdiff1d(np.flatnonzero(masks[1]), matches[:, 1])
    added = _match_points(track_xy[track_indices], detection_xy[detection_indices], gate_px)
    return np.vstack([matches, np.column_stack([track_indices[added[:, 0]], detection_indices[added[:, 1]]])])


def _match_isolated_points(track_xy: Points, detection_xy: Points, matches: Matches, gate_px: float) -> Matches:
    """Extend `matches` by mutual nearest neighbours that pass a ratio test, such as one walker in a stationary herd."""
    track_indices = np.setdiff1d(np.arange(len(track_xy)), matches[:, 0])
    detection_indices = np.setdiff1d(np.arange(len(detection_xy)), matches[:, 1])
    if not len(track_indices) or not len(detection_indices):
        return matches
    forward_px, nearest = cKDTree(detection_xy).query(track_xy[track_indices], [1, 2])
    backward_px, _ = cKDTree(track_xy).query(detection_xy[nearest[:, 0]], [1, 2])
    is_match = (forward_px[:, 0] < gate_px) & (3 * forward_px[:, 0] < np.minimum(forward_px[:, 1], backward_px[:, 1]))
    is_match &= np.isin(nearest[:, 0], detection_indices) & (backward_px[:, 0] >= forward_px[:, 0] - 1e-9)
    return np.vstack([matches, np.column_stack([track_indices, nearest[:, 0]])[is_match]])


def _refine_matches(track_xy: Points, detection_xy: Points, gate_px: float) -> tuple[Points, Matches]:
    """Match stationary animals by non-rigid ICP: the offset of each match corrects the predictions near it.

    Returns:
        The corrected `track_xy`, and the matches.
    """
    matches = _match_points(track_xy, detection_xy, gate_px)
    for _ in range(5):
        offsets = _compute_offsets(track_xy, detection_xy, matches)
        if len(matches) < _MIN_REFINEMENT_MATCHES or np.quantile(np.linalg.norm(offsets, axis=1), 0.95) < gate_px / 3:
            break
        corrections = interpolate_offsets(track_xy[matches[:, 0]], offsets, track_xy, skip_nearest=True)
        corrected_xy = track_xy + corrections.clip(-gate_px, gate_px)
        if len(refined := _match_points(corrected_xy, detection_xy, gate_px)) <= len(matches):
            break
        track_xy, matches = corrected_xy, refined
    return track_xy, matches


def _compute_offsets(track_xy: Points, detection_xy: Points, matches: Matches) -> Points:
    return detection_xy[matches[:, 1]] - track_xy[matches[:, 0]]


def _estimate_modal_shift(track_xy: Points, detection_xy: Points, max_shift_px: float, gate_px: float) -> Points:
    """Return the (2,) most frequent displacement, as on drifting water; zero unless it is far above chance."""
    sample_xy = track_xy[:: max(1, len(track_xy) // 200)]
    if not len(sample_xy) or not len(detection_xy):
        return np.zeros(2)
    pairs = cKDTree(sample_xy).sparse_distance_matrix(cKDTree(detection_xy), max_shift_px, output_type="ndarray")
    if not len(shifts := detection_xy[pairs["j"]] - sample_xy[pairs["i"]]):
        return np.zeros(2)
    tree = cKDTree(shifts)
    candidates = shifts[:: 1 + len(shifts) // 20_000]
    mode = candidates[tree.query_ball_point(candidates, gate_px, return_length=True).argmax()]
    inliers = tree.query_ball_point(mode, gate_px)
    is_significant = len(inliers) >= 3 + 2 * len(shifts) * (gate_px / max_shift_px) ** 2
    return np.asarray(shifts[inliers].mean(axis=0)) if is_significant else np.zeros(2)
