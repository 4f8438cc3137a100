"""CPU time per frame and peak memory of a census that grows to 500,000 animals, on synthetic features and detections.

python benchmarks/census_size.py
"""

import resource
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measurement import time_call
from scipy.spatial import cKDTree

from edgecount.census import Census
from edgecount.geometry import CameraConfig, LocalProjection, complex_to_xy, georeference_from_telemetry
from edgecount.outputs import write_run_outputs
from edgecount.pipeline import finalize_census
from edgecount.registration import Features
from edgecount.storage import FlightDatabase, FrameResult, FrameRow, RunMetadata
from edgecount.structures import Detections, Frame, Pose

SIDE_M = 1400
NESTS_PER_SIDE = 707
LANDMARK_COUNT = 220_000
HEIGHT_M = 166  # each frame covers 192 by 108 m
FOOTPRINT_RADIUS_M = 112
FRAME_INTERVAL_S = 2.0
ANIMAL_PX = 6
IMAGE_NAME = "synthetic"
CAMERA_CONFIG = CameraConfig(60)
PROJECTION = LocalProjection(-63.4, -57)


class SyntheticColony:
    """Nests on a jittered grid, and landmarks with random SIFT descriptors. Ground points are east + 1j * north."""

    def __init__(self):
        self._rng = rng = np.random.default_rng(0)
        axis = slice(1, SIDE_M, NESTS_PER_SIDE * 1j)
        self.nest_points = np.mgrid[axis, axis].reshape(2, -1).T @ (1, 1j)
        self.nest_points += rng.uniform(-0.6, 0.6, (len(self.nest_points), 2)) @ (1, 1j)
        self._landmark_points = rng.uniform(-200, SIDE_M + 200, (LANDMARK_COUNT, 2)) @ (1, 1j)
        self._descriptors = rng.exponential(25, (LANDMARK_COUNT, 128)).clip(0, 255).astype(np.uint8)
        self._nest_tree = cKDTree(complex_to_xy(self.nest_points))
        self._landmark_tree = cKDTree(complex_to_xy(self._landmark_points))

    def capture_frame(self, nadir):
        """Return the frame above `nadir`, whose pose has GPS noise, and its detections and features."""
        recorded_frame = build_frame(nadir + self._rng.normal(0, 1, 2) @ (1, 1j))
        georeference = georeference_from_telemetry(build_frame(nadir), CAMERA_CONFIG, PROJECTION).georeference
        _, nest_xy = self._project_points(self.nest_points, self._nest_tree, nadir, georeference)
        landmark_ids, landmark_xy = self._project_points(
            self._landmark_points, self._landmark_tree, nadir, georeference
        )
        features = Features(landmark_xy, self._descriptors[landmark_ids], downscale_factor=4)
        return recorded_frame, Detections.from_arrays(nest_xy), features

    def _project_points(self, ground_points, tree, nadir, georeference):
        """Return the indices of the visible `ground_points`, and their pixel coordinates with noise."""
        indices = np.array(tree.query_ball_point([nadir.real, nadir.imag], FOOTPRINT_RADIUS_M))
        image_xy = georeference.ground_to_image(ground_points[indices]) + self._rng.normal(0, 0.3, (len(indices), 2))
        is_visible = georeference.camera.contains_points(image_xy)
        return indices[is_visible], image_xy[is_visible]


def build_frame(nadir):
    lat_deg, lon_deg = PROJECTION.ground_to_lat_lon(np.array([nadir]))[0]
    return Frame(Path(IMAGE_NAME), None, (3840, 2160), pose=Pose(lat_deg, lon_deg, HEIGHT_M, 0, 0, 0))


def build_lawnmower_route():
    return [
        complex(east_m, north_m)
        for line_index, east_m in enumerate(range(40, SIDE_M + 60, 115))
        for north_m in np.arange(-30, SIDE_M + 60, 32)[:: (-1) ** line_index]
    ]


def get_peak_memory_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def process_frame(census, database, frame_index, frame, detections, features):
    """Register the frame, associate its detections with tracks, and commit the result."""
    clock_s = FRAME_INTERVAL_S * frame_index
    registration = census.register_frame(replace(frame, clock_s=clock_s), features)
    association = census.associate_detections(registration, detections, ANIMAL_PX)
    row = FrameRow(frame_index, IMAGE_NAME, "used", len(detections), census_status=association.status, clock_s=clock_s)
    result = FrameResult(
        row,
        detections,
        registration.georeference,
        registration.keyframe_id,
        association.track_ids,
        census_delta=association.delta,
    )
    database.add_frame(result)
    database.commit()


def run_benchmark(directory):
    colony = SyntheticColony()
    route = build_lawnmower_route()
    metadata = RunMetadata(command="replay", is_simulated=True)
    with FlightDatabase.create(directory / "flight.db", ("penguin",), metadata) as database:
        census = Census(CAMERA_CONFIG, species_count=1, is_ground_truth=False, is_marine=False, store=database)
        for frame_indices in np.array_split(np.arange(len(route)), 4):
            cpu_s = 0
            for frame_index in frame_indices.tolist():
                capture = colony.capture_frame(route[frame_index])
                cpu_s += time_call(process_frame, census, database, frame_index, *capture, clock=time.process_time)[0]
            print(
                f"{census.count_by_species().sum():,} animals: {1000 * cpu_s / len(frame_indices):.0f} CPU ms per "
                f"frame, peak {get_peak_memory_mb():.0f} MB"
            )
        start_s = time.perf_counter()
        database.complete(duration_s=0, **finalize_census(database, census))
    finalization_s = time.perf_counter() - start_s
    output_s, summary = time_call(write_run_outputs, directory)
    print(
        f"{len(route)} frames: {summary.animals:,} animals of {len(colony.nest_points):,}, "
        f"from {summary.detections:,} detections"
    )
    print(f"Finalization {finalization_s:.1f} s. Output files {output_s:.1f} s. Peak {get_peak_memory_mb():.0f} MB")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(temporary_directory))
