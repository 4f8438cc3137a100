"""The distance between the two ground positions of a feature that is visible in two photos of a real flight.

    python benchmarks/real_flights.py PHOTOS --model M | --labels PATH

Features are extracted and matched independently of the census, at another resolution, in every overlapping pair.
"""

import argparse
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

import edgecount
from edgecount.geometry import CameraConfig, georeference_from_telemetry
from edgecount.media import read_image, read_photo
from edgecount.results import iter_stored_frames, open_results
from edgecount.structures import resize_image

MAX_WIDTH_PX = 1600
MIN_KEYPOINT_COUNT = 51
LOWE_RATIO = 0.75
MIN_MATCH_COUNT = 20
MIN_DISPLACEMENT_PX = 5  # a sensor's fixed-pattern noise matches with no displacement
RANSAC_THRESHOLD_PX = 3  # in the resized image
MIN_INLIER_COUNT = 15


@dataclass(frozen=True)
class PhotoFeatures:
    """The SIFT features of one photo.

    Attributes:
        xy: (N, 2) undistorted pixel coordinates at full resolution.
        descriptors: (N, 128).
        ground_points: (N, 2) complex positions in metres, from the photo's tags and after the census.
        scale_factor: The factor by which the photo was resized for extraction.
    """

    xy: np.ndarray
    descriptors: np.ndarray
    ground_points: np.ndarray
    scale_factor: float


def extract_photo_features(path, adjusted_georeference):
    pixels = read_image(path)
    scale_factor = min(1, MAX_WIDTH_PX / pixels.shape[1])
    grey = cv2.createCLAHE(3.0).apply(cv2.cvtColor(resize_image(pixels, scale_factor), cv2.COLOR_RGB2GRAY))
    keypoints, descriptors = cv2.SIFT.create(12_000, 3, 0.02).detectAndCompute(grey, None)
    image_xy = (np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)) + 0.5) / scale_factor
    xy = adjusted_georeference.camera.undistort_points(image_xy)
    tagged = georeference_from_telemetry(read_photo(path).frame, CameraConfig(), adjusted_georeference.projection)
    ground_points = np.column_stack(
        [tagged.georeference.image_to_ground(xy), adjusted_georeference.image_to_ground(xy)]
    )
    return PhotoFeatures(xy, descriptors, ground_points, scale_factor)


def find_inlier_matches(first, second):
    """Return the (M, 2) keypoint indices of the matches that fit one homography, or None if there are too few."""
    if min(len(first.xy), len(second.xy)) < MIN_KEYPOINT_COUNT:
        return None
    neighbours = cv2.BFMatcher(cv2.NORM_L2).knnMatch(first.descriptors, second.descriptors, 2)
    best_matches = [best for best, second_best in neighbours if best.distance < LOWE_RATIO * second_best.distance]
    matches = np.array([(match.queryIdx, match.trainIdx) for match in best_matches], int).reshape(-1, 2)
    matches = matches[np.bincount(matches[:, 1])[matches[:, 1]] == 1]  # a blank photo's one feature matches everything
    displacements_px = np.linalg.norm(first.xy[matches[:, 0]] - second.xy[matches[:, 1]], axis=1)
    matches = matches[displacements_px > MIN_DISPLACEMENT_PX]
    if len(matches) < MIN_MATCH_COUNT:
        return None
    threshold_px = RANSAC_THRESHOLD_PX / second.scale_factor
    _, inlier_mask = cv2.findHomography(first.xy[matches[:, 0]], second.xy[matches[:, 1]], cv2.RANSAC, threshold_px)
    if inlier_mask is None or inlier_mask.sum() < MIN_INLIER_COUNT:
        return None
    return matches[inlier_mask.ravel() > 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--labels")
    options = parser.parse_args()
    with TemporaryDirectory() as output_directory:
        edgecount.replay(options.photos, model=options.model, labels=options.labels, out=output_directory)
        with open_results(Path(output_directory)) as database:
            georeferences = {Path(frame.row.image): frame.georeference for frame in iter_stored_frames(database)}
    photos = [extract_photo_features(path, georeference) for path, georeference in georeferences.items()]

    pair_distances_m = []
    for first, second in combinations(photos, 2):
        if (matches := find_inlier_matches(first, second)) is not None:
            offsets_m = first.ground_points[matches[:, 0]] - second.ground_points[matches[:, 1]]
            pair_distances_m.append(np.median(np.abs(offsets_m), axis=0))
    names = "From the tags alone", "After the census"
    for name, distances_m in zip(names, np.transpose(pair_distances_m), strict=True):
        print(
            f"{name}: median {np.median(distances_m):.2f} m, maximum {distances_m.max():.2f} m, "
            f"over {len(distances_m)} pairs of photos"
        )


if __name__ == "__main__":
    main()
