"""Speed and recall of a large model behind a proposal model (`--scout`), against exhaustive tiling, on sparse frames.

    python benchmarks/scouting.py ANIMALS EMPTY --model LARGE --scout SMALL

Each frame is a mosaic of the images in EMPTY that have no label, or of all its images if each has one (of another
species). A few images from ANIMALS are pasted in.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import simplejpeg
from ground_truth import read_labelled_images
from measurement import time_call
from mosaics import compute_grid_shape, concatenate_image_grid
from scipy.spatial import cKDTree

import edgecount
from edgecount.media import read_image

FRAME_SIZE_WH = (5472, 3648)


def find_image_paths(directory, has_labels):
    """Return the images that have labels, or that have none, or all images if that selection is empty."""
    images = read_labelled_images(directory)
    selected_images = [image for image in images if bool(image.labels) == has_labels]
    return [image.path for image in selected_images or images]


def write_sparse_frames(options, output_directory):
    rng = np.random.default_rng(options.seed)
    animal_paths = find_image_paths(options.animals, has_labels=True)
    background_paths = find_image_paths(options.empty, has_labels=False)
    grid_shape = compute_grid_shape(background_paths[0], FRAME_SIZE_WH)
    output_directory.mkdir()
    for frame_index in range(options.frames):
        index_grid = rng.integers(len(background_paths), size=grid_shape)
        pixels = concatenate_image_grid(background_paths, index_grid, FRAME_SIZE_WH)
        for path_index in rng.choice(len(animal_paths), options.groups):
            patch = read_image(animal_paths[path_index])
            height, width = patch.shape[:2]
            top, left = rng.integers(np.subtract(FRAME_SIZE_WH[::-1], (height, width)))
            pixels[top : top + height, left : left + width] = patch
        (output_directory / f"{frame_index}.jpg").write_bytes(simplejpeg.encode_jpeg(pixels, 95))


def time_count(frame_directory, output_directory, **options):
    """Return the wall time of `count` in seconds, and the detections' pixel coordinates by frame."""
    duration_s, _ = time_call(edgecount.count, frame_directory, out=output_directory, **options)
    xy_by_frame = defaultdict(list)
    with (output_directory / "detections.csv").open() as file:
        for row in csv.DictReader(file):
            xy_by_frame[row["frame"]].append((float(row["x"]), float(row["y"])))
    return duration_s, xy_by_frame


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("animals", type=Path)
    parser.add_argument("empty", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--scout", required=True)
    parser.add_argument("--frames", type=int, default=6)
    parser.add_argument("--groups", type=int, default=2, help="the number of images with animals in each frame")
    parser.add_argument("--radius", type=float, default=5, help="the radius for matching detections, in pixels")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        frame_directory = Path(directory, "frames")
        write_sparse_frames(options, frame_directory)
        exhaustive_s, exhaustive_xy = time_count(frame_directory, Path(directory, "exhaustive"), model=options.model)
        cascade_s, cascade_xy = time_count(
            frame_directory, Path(directory, "cascade"), model=options.model, scout=options.scout
        )
    retained_count = sum(
        (cKDTree(cascade_xy[frame] or np.empty((0, 2))).query(xy)[0] <= options.radius).sum()
        for frame, xy in exhaustive_xy.items()
    )
    exhaustive_count = sum(map(len, exhaustive_xy.values()))
    cascade_count = sum(map(len, cascade_xy.values()))
    print(
        f"{exhaustive_s / options.frames:.2f} s per frame with exhaustive tiling, {cascade_s / options.frames:.2f} s "
        f"with --scout: {exhaustive_s / cascade_s:.1f}×. The cascade retains "
        f"{retained_count / max(exhaustive_count, 1):.1%} of {exhaustive_count:,} detections, "
        f"and has {cascade_count:,} in total"
    )


if __name__ == "__main__":
    main()
