"""The census's error on simulated flights, compared with the sum over frames and with a merge by GPS position alone.

    python benchmarks/census.py TILES [--seeds N ...] [--only NAME ...]

TILES is a labelled directory of real penguin tiles. By default a scenario has three lines of photos with 70% forward
and 40% side overlap, 1.5 m of GPS drift and 2° of heading error.
"""

import argparse
import csv
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image
from scipy.spatial import cKDTree

import edgecount
from edgecount.geometry import CameraConfig, LocalProjection, complex_to_xy, georeference_from_telemetry
from edgecount.sources import find_segments, synchronize_segments
from edgecount.telemetry import read_log


@dataclass(frozen=True)
class CensusScenario:
    """A simulated flight, and how to replay it.

    Attributes:
        simulate_options: Keywords of `simulate_flight`. The value TILES stands for the tile directory.
        replay_options: Keywords of `replay`. Without `model`, the flight's labels are the detections.
        has_second_pass: Every other photo forms a second flight, which starts halfway along the route and flies it
            in reverse.
    """

    simulate_options: dict
    replay_options: dict = field(default_factory=dict)
    has_second_pass: bool = False


TILES = "TILES"
MOSAIC = {"mosaic": TILES, "width_px": 1920, "height_px": 1080, "speed": 12}
MOSAIC_WITH_MISSES = {**MOSAIC, "missed": 0.1}
SHEEP = {"ground": "pasture", "walk_speed": 0.5, "animals": 600, "missed": 0.1}
SNOW = {"ground": "snow", "animals": 600}
MODEL = {"model": "penguin"}
NO_TELEMETRY = {"telemetry": None, "start": None}
SCENARIOS = {
    "labels": CensusScenario(MOSAIC_WITH_MISSES),
    "model-photos": CensusScenario(MOSAIC, MODEL),
    "model-video": CensusScenario({**MOSAIC, "video": True, "fps": 5}, MODEL),
    "hover": CensusScenario({"mosaic": TILES, "video": True, "fps": 4, "pattern": "hover", "seconds": 65}, MODEL),
    "orbit": CensusScenario({**MOSAIC_WITH_MISSES, "pattern": "orbit"}),
    "relief-labels": CensusScenario({**MOSAIC_WITH_MISSES, "relief_m": 60, "gsd_cm": 7}),
    "relief-model": CensusScenario({"relief_m": 60, "hfov": 36, "line_length": 5}, MODEL),
    "walking": CensusScenario(SHEEP),
    "water": CensusScenario({**SHEEP, "ground": "water", "walk_speed": 0}),
    "water-swimming": CensusScenario({**SHEEP, "ground": "water"}),
    "water-marine": CensusScenario({**SHEEP, "ground": "water"}, {"marine": True}),
    "snow": CensusScenario(SNOW),
    "snow-wide-hfov": CensusScenario(SNOW, {"hfov": 84}),
    "snow-narrow-hfov": CensusScenario(SNOW, {"hfov": 40}),
    "no-positions": CensusScenario(MOSAIC_WITH_MISSES, NO_TELEMETRY),
    "no-positions-twice": CensusScenario(MOSAIC_WITH_MISSES, NO_TELEMETRY, has_second_pass=True),
    "dropouts": CensusScenario({**MOSAIC_WITH_MISSES, "dropouts": 3, "latency_s": 0.2}),
}
GPS_MERGE_RADIUS_M = 0.5
MAX_POSITION_ERROR_M = 3
HOVER_REFERENCE_S = 5
PROJECTION = LocalProjection(-63.4, -57.0)


def read_numeric_columns(path, *names):
    """Return the CSV columns `names` as float arrays, with NaN for an empty cell."""
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return [np.array([float(row[name] or "nan") for row in rows]) for name in names]


def count_by_gps_merge(flight, output_directory, hfov_deg):
    """Count by matching each detection to the nearest unmatched animal in the merge radius, by telemetry alone."""
    camera_config = CameraConfig(hfov_deg or flight.hfov)
    start_times = [np.datetime64(flight.start[:-1]).item()]
    segments = find_segments([flight.frames], [])
    (segment,) = synchronize_segments(segments, [read_log(flight.telemetry)], start_times, camera_config, [])
    frame_indices, x, y = read_numeric_columns(output_directory / "detections.csv", "frame", "x", "y")
    image_xy = np.column_stack([x, y])
    animal_xy = np.empty((0, 2))
    for frame_index, frame in enumerate(segment.iter_frames(0)):
        if frame.pose:
            georeference = georeference_from_telemetry(frame, camera_config, PROJECTION).georeference
            ground_xy = complex_to_xy(georeference.image_to_ground(image_xy[frame_indices == frame_index]))
            distances_m, nearest_ids = cKDTree(animal_xy).query(ground_xy, distance_upper_bound=GPS_MERGE_RADIUS_M)
            first_indices = np.unique(nearest_ids, return_index=True)[1]
            matched_indices = np.intersect1d(first_indices, np.flatnonzero(np.isfinite(distances_m)))
            animal_xy = np.vstack([animal_xy, np.delete(ground_xy, matched_indices, axis=0)])
    return len(animal_xy)


def measure_track_accuracy(flight, output_directory):
    """Return the fractions of the true animals that map one to one to a track, and that are located within 3 m."""
    (label_ids,) = read_numeric_columns(flight.labels, "id")
    (animal_ids,) = read_numeric_columns(output_directory / "detections.csv", "animal")
    id_pairs = np.column_stack([label_ids[np.isfinite(label_ids)], np.nan_to_num(animal_ids)]).astype(int)
    true_ids, census_ids = np.unique(id_pairs, axis=0).T
    is_counted = census_ids > 0
    is_exact = (np.bincount(true_ids)[true_ids] == 1) & (np.bincount(census_ids)[census_ids] == 1) & is_counted

    all_true_ids, *true_lat_lon = read_numeric_columns(flight.labels.with_name("truth.csv"), "id", "lat", "lon")
    true_points = PROJECTION.lat_lon_to_ground(*true_lat_lon)
    census_points = PROJECTION.lat_lon_to_ground(*read_numeric_columns(output_directory / "animals.csv", "lat", "lon"))
    counted_true_ids, first_indices = np.unique(true_ids[is_counted], return_index=True)
    first_census_ids = census_ids[is_counted][first_indices]
    errors_m = np.abs(
        true_points[np.searchsorted(all_true_ids, counted_true_ids)] - census_points[first_census_ids - 1]
    )
    return is_exact.sum() / flight.animals, (errors_m <= MAX_POSITION_ERROR_M).sum() / flight.animals


def trim_video(input_path, duration_s, output_path):
    """Copy the first `duration_s` without re-encoding, and return `output_path`."""
    with av.open(str(input_path)) as source, av.open(str(output_path), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.dts is not None and packet.dts * packet.time_base < duration_s:
                packet.stream = stream
                target.mux(packet)
    return output_path


def split_into_passes(flight):
    """Copy the even photos to one directory and the odd ones, in reverse order, to another, without timestamps."""
    photo_paths = sorted(flight.frames.iterdir())
    reversed_odd_paths = photo_paths[1::2][::-1]
    paths_by_directory = {
        flight.frames.with_name("first"): photo_paths[::2],
        flight.frames.with_name("second"): np.roll(reversed_odd_paths, len(reversed_odd_paths) // 2),
    }
    new_names = {}
    for directory, paths in paths_by_directory.items():
        directory.mkdir()
        for index, path in enumerate(paths):
            new_names[path.name] = f"{directory.name}_{index:04}.jpg"
            with Image.open(path) as image:
                image.save(directory / new_names[path.name], quality="keep")
    flight.labels.write_text(re.sub(r"photo_\d+\.jpg", lambda match: new_names[match[0]], flight.labels.read_text()))
    return replace(flight, frames=list(paths_by_directory))


def replay_flight(flight, output_directory, replay_options):
    defaults = {"telemetry": flight.telemetry, "start": flight.start, "hfov": flight.hfov}
    if "model" not in replay_options:
        defaults["labels"] = flight.labels
    return edgecount.replay(flight.frames, out=output_directory, **defaults | replay_options)


def run_scenario(name, seed, tile_directory, directory):
    scenario = SCENARIOS[name]
    replay_options = scenario.replay_options
    simulate_options = {
        key: tile_directory if value == TILES else value for key, value in scenario.simulate_options.items()
    }
    flight = edgecount.simulate_flight(directory / "flight", seed=seed, **simulate_options)
    if scenario.has_second_pass:
        flight = split_into_passes(flight)
    output_directory = directory / "out"
    summary = replay_flight(flight, output_directory, replay_options)

    if name == "hover":
        reference = f"{HOVER_REFERENCE_S} s of hover"
        short_flight = replace(flight, frames=trim_video(flight.frames, HOVER_REFERENCE_S, directory / "short.mp4"))
        expected_count = replay_flight(short_flight, directory / "short-out", replay_options).animals
    elif "model" in replay_options and "mosaic" in simulate_options:
        reference = "the mosaic's count"
        expected_count = edgecount.count(directory / "flight/mosaic.png", out=directory / "mosaic", **MODEL).detections
    else:
        reference = "the ground truth"
        expected_count = flight.animals

    line = f"{name}, seed {seed}, against {reference} ({expected_count:,}): "
    line += f"census {summary.animals / expected_count - 1:+.1%}, sum {summary.detections / expected_count - 1:+.0%}"
    if "telemetry" not in replay_options:
        merged_count = count_by_gps_merge(flight, output_directory, replay_options.get("hfov"))
        line += f", GPS merge {merged_count / expected_count - 1:+.0%}"
        if "model" not in replay_options:
            exact_fraction, located_fraction = measure_track_accuracy(flight, output_directory)
            line += f"; {exact_fraction:.1%} exact, {located_fraction:.1%} within {MAX_POSITION_ERROR_M} m"
    print(f"{line}; {summary.frames_by_census}; {summary.seconds:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the flights and their results")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        for name in options.only:
            for seed in options.seeds:
                directory = (options.keep or Path(temporary_directory)) / f"{name}-{seed}"
                run_scenario(name, seed, options.tiles, directory)
                if not options.keep:
                    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
