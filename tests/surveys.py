"""Simulated runs with known ground truth, written directly to a flight database. The benchmarks use them too."""

import json

import numpy as np

from edgecount.geometry import Camera, CameraConfig, Georeference, LocalProjection, euler_to_rotation
from edgecount.storage import FlightDatabase, FrameResult, FrameRow, RunMetadata
from edgecount.structures import Detections

SURVEY_PROJECTION = LocalProjection(-2.3, 34.8)
CAMERA = Camera((1000, 600), (1000.0, 1000.0), (500.0, 300.0))  # from 100 m: a 100 by 60 m footprint, GSD 10 cm
MODEL = {"name": "m", "sha256": "0" * 64, "animal_px": 20, "tested_px": [10, 40]}
_EXAMINED_COLUMNS = {
    "width_px": 1000,
    "height_px": 600,
    "examined_regions": json.dumps([[0, 0, 1000, 600]]),
    "animal_px": 20,
    "scale_factor": 1,
}


def build_run_metadata(command, **overrides):
    """Return the metadata of a complete simulated run."""
    defaults = {"version": "0", "is_simulated": True, "backend": "b", "precision": "fp32", "model": MODEL}
    return RunMetadata(command, **{**defaults, "duration_s": 1, **overrides})


def disable_sync(database):
    """Make commits fast, for a test that does not depend on durability."""
    database._connection.execute("PRAGMA synchronous = OFF")


def build_lawnmower_route(line_count=4, length_m=1000, spacing_m=300, step_m=30):
    """Return each frame's nadir and heading: lines north and south in turn, joined by legs that run east."""
    route = []
    for line in range(line_count):
        northings_m = np.arange(0, length_m + 1, step_m)[:: (-1) ** line]
        route += [(line * spacing_m + 1j * north_m, 180 * (line % 2)) for north_m in northings_m]
        eastings_m = np.arange(step_m, spacing_m, step_m) if line < line_count - 1 else []
        route += [(line * spacing_m + east_m + 1j * northings_m[-1], 90) for east_m in eastings_m]
    return route


def write_census_run(
    directory,
    route,
    animal_points,
    species=0,
    species_names=("zebra",),
    frame_overrides=None,
    projection=SURVEY_PROJECTION,
    image="a.jpg",
    **metadata,
):
    """Write a census that detects each animal in every frame that shows it.

    `frame_overrides` maps a frame index to FrameRow fields, and `metadata` holds RunMetadata fields.
    """
    points = np.asarray(animal_points, complex)
    species = np.broadcast_to(species, len(points))
    is_detected = np.zeros(len(points), bool)
    northing_order = np.argsort(points.imag)
    northings_m = points.imag[northing_order]
    run_metadata = build_run_metadata("replay", **metadata)
    with FlightDatabase.create(directory / "flight.db", species_names, run_metadata) as database:
        for frame_index, (nadir, heading_deg) in enumerate(route):
            [(lat, lon)] = projection.ground_to_lat_lon(np.array([nadir]))
            columns = {"time_s": 1.7e9 + frame_index, "clock_s": frame_index, "lat": lat, "lon": lon}
            columns |= {"height_m": 100, "roll_deg": 0, "status": "used"} | (frame_overrides or {}).get(frame_index, {})
            if columns["status"] != "used":
                database.add_frame(FrameResult(FrameRow(frame_index, image, **columns), Detections.from_arrays()))
                continue
            ned_from_body = euler_to_rotation(np.radians(columns["roll_deg"]), 0, np.radians(heading_deg))
            ned_from_camera = ned_from_body @ CameraConfig().body_from_camera
            height_m = columns["height_m"]
            georeference = Georeference(
                CAMERA, ned_from_camera, projection, complex(nadir), complex(height_m), 1.0, 0.03
            )
            northing_range_m = [georeference.footprint.imag.min(), georeference.footprint.imag.max()]
            candidate_ids = np.sort(northing_order[slice(*np.searchsorted(northings_m, northing_range_m))])
            track_ids = candidate_ids[CAMERA.contains_points(georeference.ground_to_image(points[candidate_ids]))]
            is_detected[track_ids] = True
            image_xy = georeference.ground_to_image(points[track_ids])
            detections = Detections.from_arrays(
                image_xy, score=0.5 + track_ids % 500 / 1000, species=species[track_ids]
            )
            columns |= {**_EXAMINED_COLUMNS, "animal_px": 2000 / height_m, "census_status": "registered"}
            row = FrameRow(frame_index, image, detection_count=len(track_ids), **columns)
            database.add_frame(FrameResult(row, detections, georeference, None, track_ids))
        track_ids = np.flatnonzero(is_detected)
        database.write_census(np.column_stack([track_ids, np.arange(len(track_ids)) + 1, species[track_ids]]))
        database.commit(has_census=True)
    return directory


def write_count_run(directory, detections_by_frame, species_names=("zebra",), images=None):
    with FlightDatabase.create(directory / "flight.db", species_names, build_run_metadata("count")) as database:
        disable_sync(database)
        for frame_index, detections in enumerate(detections_by_frame):
            image = str(images[frame_index]) if images else f"{directory}/{frame_index}.jpg"
            row = FrameRow(frame_index, image, "used", len(detections), **_EXAMINED_COLUMNS)
            database.add_frame(FrameResult(row, detections))
        database.commit()
    return directory
