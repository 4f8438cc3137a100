"""Storing the result of the census: at the end of a run, or later for one that was interrupted."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgecount import census  # qualified, so that SciPy is imported on first use
from edgecount.geometry import CameraConfig
from edgecount.results import open_results
from edgecount.storage import FlightDatabase, lock_directory
from edgecount.utils import InputError

logger = logging.getLogger(__name__)


def finalize_census(database: FlightDatabase, run_census: census.Census) -> dict[str, Any]:
    """Write the animals and the adjusted georeferences, and return the `RunMetadata` changes to commit with them.

    Raises:
        InputError: A wrong field of view leaves a replay with no total. A flight only records that in its notes.
    """
    result = run_census.finalize()
    if (scale_error := _format_scale_error(result.diagnostics)) and database.read_metadata().command == "replay":
        database.commit()
        raise InputError(f"{scale_error}; replay with the corrected value and another --out")
    return _write_census_result(database, result)


def finalize_interrupted_run(directory: Path) -> None:
    """Store the census of the frames that an interrupted run has committed. It stays incomplete, and can be resumed.

    Raises:
        InputError: `directory` holds no run, or another process is still writing it.
    """
    with open_results(directory) as database:
        metadata = database.read_metadata()
        if metadata.is_complete:
            return
        with lock_directory(directory):
            database.checkpoint_write_ahead_log()
            if metadata.finalized_frame_count == database.get_next_frame_index() or not database.count_keyframes():
                return
            logger.info("Finalizing the census of the interrupted run in %s", directory)
            species_count = len(database.read_species_names())
            is_ground_truth = metadata.model is None
            is_marine = metadata.settings["marine"]
            restored_census = census.Census(CameraConfig(), species_count, is_ground_truth, is_marine, database)
            database.commit(**_write_census_result(database, restored_census.finalize()))


def _write_census_result(database: FlightDatabase, result: census.CensusResult) -> dict[str, Any]:
    animal_ids = np.zeros(len(result.species), np.int64) if result.animal_ids is None else result.animal_ids
    animals = np.column_stack([np.arange(len(animal_ids)), animal_ids, result.species])[animal_ids > 0]
    georeferences = (
        (frame_index, result.adjust_georeference(georeference, keyframe_id))
        for frame_index, keyframe_id, georeference in database.iter_online_georeferences()
        if keyframe_id is not None
    )
    database.write_census(animals, georeferences)
    return {
        "has_census": result.animal_ids is not None,
        "census_notes": format_census_notes(result.diagnostics),
        "finalized_frame_count": database.get_next_frame_index(),
    }


def format_census_notes(diagnostics: census.CensusDiagnostics) -> list[str]:
    """Return one sentence for each condition that limits the census. The wording is part of the output format."""
    return list(_iter_notes(diagnostics))


def _format_scale_error(diagnostics: census.CensusDiagnostics) -> str | None:
    """Return the note that explains why a wrong field of view or height leaves no total, if it does."""
    if not (factor := diagnostics.initial_scale_factor):
        return None
    return (
        f"The animals' motion between frames shows that a frame's size on the ground is {factor:.2f} times what "
        "the height and the field of view give, and the ground does not register, so no total can be given. "
        f"The height may be wrong, or --hfov should be about {diagnostics.initial_hfov_deg:.0f}"
    )


def _iter_notes(diagnostics: census.CensusDiagnostics) -> Iterator[str]:
    if count := diagnostics.grounded_frame_count:
        yield f"{count:,} frames were taken on the ground, and are not in the census"
    if diagnostics.is_surface_count:
        yield "This is a surface count: animals that stayed under water are not in it"
    if count := diagnostics.assigned_keyframe_count:
        yield (
            f"In {count / diagnostics.keyframe_count:.0%} of the frames ({count:,}), some ground did not register or "
            "its animals had moved. There the nearest frame alone counts, which is less exact"
        )
    if count := diagnostics.excluded_keyframe_count:
        yield (
            f"{count:,} frames have no position and register to none that has, "
            f"so their {diagnostics.excluded_track_count:,} detections are not in the total"
        )
    if count := diagnostics.unmapped_keyframe_count:
        yield (
            f"{count:,} frames have no position and show other ground than those that have, "
            "so their animals are in the total but not on the map"
        )
    if diagnostics.is_unregistered:
        yield "The video does not register and has no positions, so its animals cannot be counted once"
    if (count := diagnostics.component_count) > 1:
        yield (
            f"With no positions, the frames fall into {count:,} groups in which no common ground is "
            "recognized, so their totals are added"
        )
    if count := diagnostics.yaw_outlier_count:
        yield f"The images contradict the recorded heading of {count:,} frames, and are trusted"
    if count := diagnostics.scale_outlier_count:
        hfov_deg = diagnostics.measured_hfov_deg
        yield (
            f"In {count:,} frames the images contradict the size on the ground that the height and the field of view "
            "give, so theirs is taken from the images. The ground may not be level with the take-off point, or --hfov "
            + (f"should be about {hfov_deg:.0f}" if hfov_deg else "may be wrong")
        )
    if count := diagnostics.overruled_gsd_count:
        yield (
            f"The motion in the images contradicts --gsd-cm in {count:,} frames, so theirs is "
            "taken from the images; to state the animals' size, give --animal-px"
        )
    if scale_error := _format_scale_error(diagnostics):
        yield scale_error
    if tilt_deg := diagnostics.oblique_tilt_deg:
        yield (
            f"The view is about {tilt_deg:.0f}° off straight down and no attitude is recorded, "
            "so nothing is placed on the map; give --mount-pitch"
        )
