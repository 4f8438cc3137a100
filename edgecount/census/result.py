"""Finalization: pose graph optimization, the selection of the tracks that count, and diagnostics."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import Georeference, LocalProjection
from edgecount.registration import ImageRegistrar, PoseEstimator
from edgecount.tracking import Tracker

_MAX_FAILURE_FRACTION = 0.1  # of the keyframes of a video without positions
_MIN_RECOGNIZABLE_KEYFRAMES = 3
_MAX_NADIR_TILT_DEG = 25.0
_MAX_SCALE_COUNT_ERROR = 0.03  # the fraction of the total by which keyframes at a wrong scale may change it


@dataclass
class CensusDiagnostics:
    """The conditions that limit the accuracy of a census. The defaults mean that there are none.

    Attributes:
        keyframe_count: The number of frames in the census.
        failed_keyframe_count: Video keyframes that did not register to the previous keyframe.
        grounded_frame_count: Frames that were excluded because they were taken on the ground.
        is_surface_count: Whether submerged animals are missing from the total.
        assigned_keyframe_count: Keyframes that fell back to nearest-keyframe assignment.
        excluded_keyframe_count: Keyframes without a position that may show the same ground as one with a position.
        excluded_track_count: The tracks of those keyframes, which are not in the total.
        unmapped_keyframe_count: Keyframes without a position whose animals are in the total.
        is_unregistered: There is no total, because there are no positions and too many frames failed to register.
        component_count: Without any positions, the number of pose graph components whose totals are added.
        yaw_outlier_count: Keyframes whose recorded heading the images contradict.
        scale_outlier_count: Keyframes whose recorded scale the images contradict.
        measured_hfov_deg: The field of view that would explain those keyframes, if one does.
        overruled_gsd_count: Keyframes in which the images contradict `--gsd-cm`.
        initial_scale_factor: The measured scale over the recorded one, if it was measured too late to give a total.
        initial_hfov_deg: The field of view that would explain `initial_scale_factor`.
        oblique_tilt_deg: The median off-nadir angle, if it is large and no attitude was recorded.
    """

    keyframe_count: int = 0
    failed_keyframe_count: int = 0
    grounded_frame_count: int = 0
    is_surface_count: bool = False
    assigned_keyframe_count: int = 0
    excluded_keyframe_count: int = 0
    excluded_track_count: int = 0
    unmapped_keyframe_count: int = 0
    is_unregistered: bool = False
    component_count: int = 1
    yaw_outlier_count: int = 0
    scale_outlier_count: int = 0
    measured_hfov_deg: float | None = None
    overruled_gsd_count: int = 0
    initial_scale_factor: float | None = None
    initial_hfov_deg: float | None = None
    oblique_tilt_deg: float | None = None


@dataclass(frozen=True)
class CensusResult:
    """The outcome of `Census.finalize`.

    Attributes:
        animal_ids: By track ID, the animal's number from 1, or 0 if it does not count. None if there is no total.
        species: By track ID, the species index.
        diagnostics: The conditions to report with the total.
        corrections: By keyframe ID: its projection, the offset of its nadir, and the factor of its `scale_rotation`.
    """

    animal_ids: NDArray[np.int64] | None
    species: NDArray[np.int64]
    diagnostics: CensusDiagnostics
    corrections: list[tuple[LocalProjection | None, complex, complex]] = field(default_factory=list)

    def adjust_georeference(self, georeference: Georeference, keyframe_id: int) -> Georeference:
        """Apply a keyframe's pose graph correction to the online georeference of a frame at or after it."""
        projection, offset, factor = self.corrections[keyframe_id]
        return replace(georeference.rescale(factor), projection=projection, nadir=georeference.nadir + offset)


def select_countable_keyframes(poses: PoseEstimator, tracker: Tracker, failure_count: int) -> NDArray[np.bool_]:
    """Select all keyframes except those without a position that may show the same ground as one with a position.

    Place recognition would have found such ground if it is static and registers, as a chain of edges demonstrates.
    """
    has_gps = poses.select_gps_nodes()
    if has_gps.all() or not has_gps.any():
        return np.ones(len(has_gps), bool)
    components = poses.label_components()
    is_countable = np.isin(components, components[has_gps])
    if not tracker.motion.is_ground_drifting and failure_count <= _MAX_FAILURE_FRACTION * len(has_gps):
        is_countable |= np.bincount(components)[components] >= _MIN_RECOGNIZABLE_KEYFRAMES
    return is_countable


def compute_result(
    registrar: ImageRegistrar, tracker: Tracker, projection: LocalProjection | None, diagnostics: CensusDiagnostics
) -> CensusResult:
    """Finalize a census that has at least one keyframe, and complete its `diagnostics`."""
    poses = registrar.poses
    table = tracker.table
    components = poses.label_components()
    has_gps = poses.select_gps_nodes()
    is_counted = tracker.select_counted_tracks()
    diagnostics.yaw_outlier_count = poses.yaw_outlier_count
    if has_gps.any():
        is_countable = select_countable_keyframes(poses, tracker, diagnostics.failed_keyframe_count)
        is_excluded = is_counted & ~is_countable[table.rows["keyframe_id"]]
        is_counted &= ~is_excluded
        diagnostics.excluded_keyframe_count = int((~is_countable).sum())
        diagnostics.excluded_track_count = int(is_excluded.sum())
        diagnostics.unmapped_keyframe_count = int((is_countable & ~np.isin(components, components[has_gps])).sum())
    elif diagnostics.failed_keyframe_count > _MAX_FAILURE_FRACTION * len(poses.nodes):
        diagnostics.is_unregistered = True
    else:
        diagnostics.component_count = int(components.max()) + 1
    if diagnostics.scale_outlier_count and (factor := poses.scale.get_overall_factor()) != 1:
        diagnostics.measured_hfov_deg = _compute_hfov_deg(registrar, factor)
    if initial_factor := _find_initial_scale_error(poses, table.rows["keyframe_id"][is_counted]):
        diagnostics.initial_scale_factor = initial_factor
        diagnostics.initial_hfov_deg = _compute_hfov_deg(registrar, initial_factor)
    is_georeferenced = poses.select_georeferenced_nodes(components)
    if len(poses.tilts_deg) > 1 and (tilt_deg := float(np.median(poses.tilts_deg))) > _MAX_NADIR_TILT_DEG:
        diagnostics.oblique_tilt_deg = tilt_deg
        is_georeferenced[:] = False

    nadirs, scale_rotations = poses.optimize_poses()
    if tracker.motion.is_ground_drifting:  # the edges are biased
        for keyframe_id, node in enumerate(poses.nodes):
            if node.gps is not None and node.telemetry_scale_rotation:
                nadirs[keyframe_id] = node.gps
                scale_rotations[keyframe_id] = node.telemetry_scale_rotation
    offsets = nadirs - [node.nadir for node in poses.nodes]
    factors = scale_rotations / [node.estimate.scale_rotation for node in poses.nodes]
    projections = [projection if is_valid else None for is_valid in is_georeferenced]
    root_ids = table.find_roots(np.arange(len(is_counted)))
    animal_ids = np.where(is_counted, np.cumsum(is_counted), 0).astype(np.int64)[root_ids]
    has_total = not (diagnostics.is_unregistered or initial_factor)
    species = table.rows["species_hit_counts"].argmax(axis=1)[root_ids]
    corrections = list(zip(projections, offsets, factors, strict=True))
    return CensusResult(animal_ids if has_total else None, species, diagnostics, corrections)


def _find_initial_scale_error(poses: PoseEstimator, track_keyframe_ids: NDArray[np.intp]) -> float | None:
    """Return the scale factor if many of the counted tracks were assigned at a wrong scale before it was measured."""
    if (factor := poses.scale.get_initial_factor(is_registered=False)) == 1:
        return None
    is_unchecked = np.arange(len(poses.nodes)) < poses.scale.measurements[0].keyframe_id
    is_unchecked[[keyframe_id for edge in poses.edges for keyframe_id in (edge.source_id, edge.target_id)]] = False
    is_unchecked[0] = False  # the second keyframe's georeference determines the first one's overlap
    # The area that each such keyframe counts is wrong by the square of the factor.
    count_error = is_unchecked[track_keyframe_ids].sum() * abs(factor**-2 - 1)
    return factor if count_error > max(1, _MAX_SCALE_COUNT_ERROR * len(track_keyframe_ids)) else None


def _compute_hfov_deg(registrar: ImageRegistrar, scale_factor: float) -> float:
    assert registrar.previous
    camera = registrar.previous.georeference.camera
    return float(2 * np.degrees(np.arctan(scale_factor * max(camera.size_wh) / 2 / camera.focal_length_xy[0])))
