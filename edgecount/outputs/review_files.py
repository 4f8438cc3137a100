"""The writers of `checked.csv` and `checked.geojson`, which list every animal after the review, and `review.json`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgecount.outputs.features import CategoricalColumn, PointTable, build_lat_lon_columns
from edgecount.outputs.run_outputs import write_json
from edgecount.review import REJECTED, UNDECIDED, ReviewMetrics, ReviewState
from edgecount.storage import REVIEW_FILES, record_run_outputs
from edgecount.utils import NumberField

_OUTCOME_NAMES = ("unchecked", "accepted", "relabelled", "rejected", "added")
_UNCHECKED, _ACCEPTED, _RELABELLED, _REJECTED, _ADDED = range(len(_OUTCOME_NAMES))


def write_review_files(directory: Path, state: ReviewState, metrics: ReviewMetrics) -> None:
    """Write the review's files in the run's `directory`.

    Raises:
        InputError: One of them would overwrite a file that this run did not write.
    """
    table = _build_checked_table(state)
    with record_run_outputs(directory, REVIEW_FILES):
        table.write_csv(directory)
        table.write_geojson(directory)
        write_json(directory / "review.json", metrics.to_json())


def _build_checked_table(state: ReviewState) -> PointTable:
    """The model's animals come first, and then the reviewer's additions."""
    results, verdicts, addition_count = state.results, state.verdicts, len(state.additions)
    conditions = [verdicts == UNDECIDED, verdicts == results.animal_species, verdicts == REJECTED]
    outcomes = np.select(conditions, [_UNCHECKED, _ACCEPTED, _REJECTED], _RELABELLED)
    addition_offsets = [results.frame_offsets[frame_index] for frame_index in state.added_frames]
    frame_offsets = np.r_[results.find_frame_offsets(results.best_detection_ids), addition_offsets].astype(np.intp)
    image_xy = np.vstack([results.detection_xy[results.best_detection_ids], state.added_xy])
    lat_lon = _compute_lat_lon(state, frame_offsets, image_xy)
    frame_table = np.array([(frame.row.frame_index, *frame.offset_xy) for frame in results.frames]).reshape(-1, 3)
    frame_indices, left_px, top_px = frame_table[frame_offsets].T
    species_names = [*state.species_names, ""]  # index -1 is no species
    animal_numbers = np.arange(len(verdicts)) + (1.0 if results.has_census else np.nan)
    columns: dict[str, NumberField | CategoricalColumn] = {
        "animal": NumberField(np.r_[animal_numbers, np.full(addition_count, np.nan)]),
        "species": CategoricalColumn(species_names, np.r_[state.current_species, state.added_species]),
        "review": CategoricalColumn(_OUTCOME_NAMES, np.r_[outcomes, np.full(addition_count, _ADDED)]),
        "model_species": CategoricalColumn(species_names, np.r_[results.animal_species, np.full(addition_count, -1)]),
        **build_lat_lon_columns(lat_lon),
        "frame": NumberField(frame_indices),
        "x": NumberField(image_xy[:, 0] + left_px, 2),
        "y": NumberField(image_xy[:, 1] + top_px, 2),
    }
    return PointTable("checked", lat_lon, columns)


def _compute_lat_lon(
    state: ReviewState, frame_offsets: NDArray[np.intp], image_xy: NDArray[np.float64]
) -> NDArray[np.float64]:
    results = state.results
    if results.projection:
        return results.projection.ground_to_lat_lon(np.r_[results.animal_points, state.added_ground_points])
    lat_lon = np.full((len(image_xy), 2), np.nan)
    if not results.has_census:  # each frame has its own projection
        rows_by_frame = np.split(np.argsort(frame_offsets, kind="stable"), np.bincount(frame_offsets).cumsum())
        for frame, rows in zip(results.frames, rows_by_frame, strict=False):
            if frame.projection:
                lat_lon[rows] = frame.projection.ground_to_lat_lon(frame.image_to_ground(image_xy[rows]))
    return lat_lon
