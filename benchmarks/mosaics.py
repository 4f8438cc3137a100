"""Large, dense frames assembled from real tiles."""

from pathlib import Path

import numpy as np
import simplejpeg

from edgecount.media import find_images, read_image

FRAME_SIZES_WH = {"4K": (3840, 2160), "60 MP": (9504, 6336)}


def concatenate_image_grid(paths, index_grid, size_wh):
    """Return the image whose cell (row, column) is `paths[index_grid[row, column]]`, cropped to `size_wh`."""
    pixels = np.vstack([np.hstack([read_image(paths[index]) for index in row]) for row in index_grid])
    return np.ascontiguousarray(pixels[: size_wh[1], : size_wh[0]])


def compute_grid_shape(tile_path, size_wh):
    """Return the numbers of rows and columns of tiles like `tile_path` that cover `size_wh`."""
    tile_height, tile_width = read_image(tile_path).shape[:2]
    return -(-size_wh[1] // tile_height), -(-size_wh[0] // tile_width)


def build_mosaic(tile_directory, size_wh, seed=0):
    """Return an RGB image of `size_wh` that repeats a random permutation of the equal-sized tiles."""
    tile_paths = find_images([Path(tile_directory)])
    permutation = np.random.default_rng(seed).permutation(len(tile_paths))
    index_grid = np.resize(permutation, compute_grid_shape(tile_paths[0], size_wh))
    return concatenate_image_grid(tile_paths, index_grid, size_wh)


def write_mosaics(tile_directory, size_wh, frame_count, output_directory):
    """Write `frame_count` different mosaics as JPEG files, and return `output_directory`."""
    Path(output_directory).mkdir(parents=True)
    for seed in range(frame_count):
        jpeg = simplejpeg.encode_jpeg(build_mosaic(tile_directory, size_wh, seed), 95, colorsubsampling="420")
        Path(output_directory, f"{seed:03}.jpg").write_bytes(jpeg)
    return output_directory
