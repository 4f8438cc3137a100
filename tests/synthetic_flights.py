"""Flights with generated features and detections, on which the census takes milliseconds per frame."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgecount.census import Census
from edgecount.geometry import CameraConfig, LocalProjection, georeference_from_telemetry
from edgecount.registration import Features, Resolution
from edgecount.storage import FlightDatabase, FrameResult, FrameRow, RunMetadata
from edgecount.structures import Detections, Frame, Pose
from surveys import disable_sync

PROJECTION = LocalProjection(0.5, 30.5)
SIZE_WH = (640, 480)
HFOV_DEG = 60
HEIGHT_M = 30  # the footprint is 35 by 26 m
INTERVAL_S = 2


@dataclass(frozen=True)
class SyntheticPhoto:
    frame: Frame
    features: Features
    xy: np.ndarray
    animal_ids: np.ndarray
    resolution: Resolution | None = None


def scatter_points(count, half_side_m, seed=0):
    return np.random.default_rng(seed).uniform(-half_side_m, half_side_m, (count, 2)) @ (1, 1j)


def plan_lawnmower(line_count=2, height_m=HEIGHT_M):
    """Return each photo's (nadir, heading_deg, height_m): lines 20 m apart, flown alternately north and south."""
    return [
        (complex(20 * line - 10 * (line_count - 1), north_m * (-1) ** line), 180 * (line % 2), height_m)
        for line in range(line_count)
        for north_m in range(-24, 25, 8)
    ]


def take_photos(route, animals, feature_count=1500, miss_rate=0.0, speed_m_s=0.0, drift_m_s=0.0, start_s=0.0):
    """Animals walk at `speed_m_s` in random directions, and the landmarks drift east at `drift_m_s`."""
    scene_rng = np.random.default_rng(1)
    noise_rng = np.random.default_rng(round(start_s) + 2)
    landmarks = scatter_points(feature_count, 60, 3)
    descriptors = scene_rng.integers(0, 16, (feature_count, 128)) ** 2
    velocities = speed_m_s * np.exp(2j * np.pi * scene_rng.random(len(animals)))
    photos = []
    for index, (nadir, heading_deg, height_m) in enumerate(route):
        elapsed_s = INTERVAL_S * index
        pose = Pose(*PROJECTION.ground_to_lat_lon(np.array([nadir]))[0], height_m, 0, 0, heading_deg)
        frame = Frame(Path(f"{index}.jpg"), None, SIZE_WH, clock_s=start_s + elapsed_s, pose=pose)
        georeference = georeference_from_telemetry(frame, CameraConfig(HFOV_DEG), PROJECTION).georeference
        feature_xy, xy = (
            georeference.ground_to_image(points) + noise_rng.normal(0, 0.3, (len(points), 2))
            for points in (landmarks + elapsed_s * drift_m_s, animals + elapsed_s * velocities)
        )
        is_visible = georeference.camera.contains_points(feature_xy)
        features = Features(feature_xy[is_visible], descriptors[is_visible].astype(np.uint8), 1)
        animal_ids = np.flatnonzero(georeference.camera.contains_points(xy) & (noise_rng.random(len(xy)) >= miss_rate))
        photos.append(SyntheticPhoto(frame, features, xy[animal_ids], animal_ids))
    return photos


def remove_poses(photos):
    return [replace(photo, frame=replace(photo.frame, pose=None)) for photo in photos]


def count_visible(photos):
    return len(np.unique(np.concatenate([photo.animal_ids for photo in photos])))


def process_photo(census, index, photo):
    """Register and associate a photo, and return the `FrameResult` to store."""
    detections = Detections.from_arrays(photo.xy)
    registration = census.register_frame(photo.frame, photo.features, lambda _: detections)
    association = census.associate_detections(registration, detections, 8, photo.resolution)
    row = FrameRow(index, photo.frame.path.name, "used", len(detections))
    return FrameResult(row, detections, census_delta=association and association.delta)


def run_census(path, photos, hfov_deg=HFOV_DEG, is_ground_truth=True):
    """Add the photos that the database at `path` does not contain yet, and return the `CensusResult`."""
    with FlightDatabase.create(path, ("sheep",), RunMetadata(command="replay")) as database:
        disable_sync(database)
        census = Census(CameraConfig(hfov_deg), 1, is_ground_truth, False, database)
        for index in range(database.get_next_frame_index(), len(photos)):
            database.add_frame(process_photo(census, index, photos[index]))
        database.commit()
        return census.finalize()


def count_animals(path, photos, **options):
    return run_census(path, photos, **options).animal_ids.max(initial=0)
