"""The writers of `detections.csv` and `frames.csv`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgecount.results import FrameObservations, RunAggregates, StoredFrame
from edgecount.storage import FlightDatabase
from edgecount.utils import (
    escape_formula,
    format_csv_row,
    format_csv_rows,
    format_iso_utc,
    format_numeric_csv_rows,
    replace_file,
)

# The numeric columns of detections.csv, with their decimals.
_DETECTION_DECIMALS = {"score": 3, "x": 2, "y": 2, "w": 2, "h": 2, "lat": 8, "lon": 8, "animal": 0, "error_m": 1}
DETECTIONS_HEADER = format_csv_row(["frame", "image", "species", *_DETECTION_DECIMALS])

# The columns that frames.csv takes from the `frames` table, with the decimals of those that are rounded.
# `time_s` is written as `time_utc`.
_FRAME_DECIMALS = {
    "frame": None, "image": None, "time_s": None,
    "lat": 8, "lon": 8, "height_m": 3, "roll_deg": 3, "pitch_deg": 3, "yaw_deg": 3,
    "status": None, "count": None, "video_s": 4,
    "height_source": None, "relative_alt_m": 3, "image_height_m": 1,
    "gimbal_roll_deg": 3, "gimbal_pitch_deg": 3, "gimbal_yaw_deg": 3,
    "width_px": None, "height_px": None, "left_px": None, "top_px": None,
    "gsd_m": 5, "animal_px": 2, "zoom": 4, "scale": None, "census": None, "error": None,
}  # fmt: skip
_IMAGERY_DECIMALS = {"unfamiliar_ground": 2, "unfamiliar_detections": 2}  # last, so that no other column moves
_FOOTPRINT_VERTEX_COUNT = 8


def format_detection_rows(observations: FrameObservations, run: RunAggregates) -> bytes:
    """Return one frame's rows of `detections.csv`."""
    frame, detections = observations.frame, observations.detections
    if not detections:
        return b""
    columns = {"score": detections.score}
    columns["x"], columns["y"] = (detections.xy + frame.offset_xy).T
    columns["w"], columns["h"] = detections.wh.T
    if frame.projection:
        points, columns["error_m"] = observations.ground_estimates
        columns["lat"], columns["lon"] = frame.projection.ground_to_lat_lon(points).T
    if run.animals and observations.track_ids is not None:
        animal_indices = run.animals.find_indices(observations.track_ids)
        columns["animal"] = np.where(animal_indices < 0, np.nan, animal_indices + 1)
    prefixes = [(frame.row.frame_index, frame.row.image, name) for name in run.species_names]
    numeric_columns = [(columns.get(name), decimals) for name, decimals in _DETECTION_DECIMALS.items()]
    return format_numeric_csv_rows(prefixes, detections.species, numeric_columns)


def format_footprint_wkt(frame: StoredFrame) -> str | None:
    """Return the `footprint` cell of `frames.csv`, or None if the frame has no geographic position."""
    if not (frame.projection and len(frame.footprint)):
        return None
    vertices = frame.footprint[:: max(1, len(frame.footprint) // _FOOTPRINT_VERTEX_COUNT)]
    points = [f"{lon:.7f} {lat:.7f}" for lat, lon in frame.projection.ground_to_lat_lon(vertices).tolist()]
    return f"POLYGON (({', '.join([*points, points[0]])}))"


def write_frames_csv(path: Path, database: FlightDatabase, run: RunAggregates, footprints: Mapping[int, Any]) -> None:
    """Write a row for every frame. `footprints` holds the results of `format_footprint_wkt`, by frame index."""
    species_columns = [f"count_{name}" for name in run.species_names] if len(run.species_names) > 1 else []
    empty_counts = [None] * len(species_columns)

    def build_row(values: tuple[Any, ...]) -> list[Any]:
        frame_index, image, time_s, *other_values, error, unfamiliar_ground, unfamiliar_detections = values
        time_utc = None if time_s is None else format_iso_utc(time_s)
        counts = run.counts_by_frame.get(frame_index, empty_counts)[: len(species_columns)]
        cells = [frame_index, escape_formula(image), time_utc, *other_values, escape_formula(error)]
        return [*cells, footprints.get(frame_index), *counts, unfamiliar_ground, unfamiliar_detections]

    header = ["time_utc" if name == "time_s" else name for name in _FRAME_DECIMALS]
    with replace_file(path) as file:
        file.write(format_csv_row([*header, "footprint", *species_columns, *_IMAGERY_DECIMALS]))
        for batch in database.iter_frame_batches(_FRAME_DECIMALS | _IMAGERY_DECIMALS):
            file.write(format_csv_rows(map(build_row, batch)))
