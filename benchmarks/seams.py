"""The sensitivity of a model's detections to the positions of the tile boundaries.

    python benchmarks/seams.py MODEL TILES

It runs the detector on a mosaic of the tiles, then on the same mosaic cropped by multiples of 64 px, and compares the
common region. One result excludes a margin at the crop's new edges, where the model has less context.
"""

import argparse

import numpy as np
from mosaics import build_mosaic
from scipy.spatial import cKDTree

import edgecount
from edgecount.structures import resize_image

CROP_OFFSETS_XY = ((64, 192), (448, 320), (1088, 704))
MARGINS_PX = {"without the new edges": 256, "with the new edges": 0}
MAX_DISPLACEMENT_PX = 0.5


def print_comparison(name, full_xy, cropped_xy, min_xy):
    """Compare the detections whose coordinates are both at least `min_xy`."""
    expected_xy, actual_xy = (xy[(xy >= min_xy).all(axis=1)] for xy in (full_xy, cropped_xy))
    stable_fraction = np.mean(cKDTree(actual_xy).query(expected_xy)[0] <= MAX_DISPLACEMENT_PX)
    count_change = len(actual_xy) / len(expected_xy) - 1
    print(
        f"{name}: {stable_fraction:.2%} of {len(expected_xy):,} within {MAX_DISPLACEMENT_PX} px, "
        f"total {count_change:+.2%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tiles")
    parser.add_argument("--size", type=int, nargs=2, default=(6000, 4000), metavar=("W", "H"))
    options = parser.parse_args()
    pixels = build_mosaic(options.tiles, options.size)
    with edgecount.open_detector(options.model) as detector:
        # The offsets are in the network's input pixels. Otherwise each crop would also resample the image differently.
        pixels = resize_image(pixels, detector.info.input_scale)
        scale_factor = 1 / detector.info.input_scale
        full_xy = detector.detect(pixels, scale_factor).xy
        for offset_xy in CROP_OFFSETS_XY:
            left, top = offset_xy
            cropped_xy = detector.detect(pixels[top:, left:], scale_factor).xy + offset_xy
            for name, margin_px in MARGINS_PX.items():
                print_comparison(f"Crop {offset_xy}, {name}", full_xy, cropped_xy, np.add(offset_xy, margin_px))


if __name__ == "__main__":
    main()
