"""Wall time of each command, of its Python call and of its lower bound, at a typical size and at ten times that.

    python benchmarks/commands.py DATA/penguins/val

The lower bound of `count` is decoding alone, of `telemetry` pymavlink's parser, and of `eval` a `count`. Linux only.
"""

import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from measurement import measure_command, time_call
from mosaics import FRAME_SIZES_WH, build_mosaic, write_mosaics
from pymavlink import mavutil

import edgecount
import edgecount_training
from edgecount.media import find_images, read_photo
from edgecount.simulation import write_tlog
from edgecount.structures import Pose
from edgecount.utils import map_ordered

OUTPUT_DIRECTORY = "out"
SHORT_COMMAND_REPEATS = 3
PHOTO_COUNTS = (1, 4, 40)
BLOCK_PX = 4096
ORTHOMOSAIC_SIDES_PX = (4 * BLOCK_PX, 11 * BLOCK_PX)
LOG_DURATIONS_H = (1, 10)
LOG_RATE_HZ = 5


def decode_images(path):
    frames = (read_photo(image_path).frame for image_path in find_images([path]))
    for _ in map_ordered(frames, lambda frame: frame.load().shape):
        pass


def parse_log(path):
    reader = mavutil.mavlogfile(str(path))
    while reader.recv_msg():
        pass


def read_telemetry(path):
    edgecount.read_telemetry(path)


def count_images(path):
    edgecount.count(path, model="penguin", out=OUTPUT_DIRECTORY)


def evaluate_model(path):
    edgecount_training.evaluate("penguin", path)


def write_orthomosaic(path, tile_directory, side_px):
    """Write a GeoTIFF of JPEG tiles, as photogrammetry tools do, with no data outside a disc."""
    block = build_mosaic(tile_directory, (BLOCK_PX, BLOCK_PX)).transpose(2, 0, 1)
    transform = rasterio.Affine(0.05, 0, 5e5, 0, -0.05, 2.97e6)
    options = {"tiled": True, "compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 90, "bigtiff": "yes"}
    with rasterio.open(path, "w", "GTiff", side_px, side_px, 3, "EPSG:32721", transform, "uint8", **options) as raster:
        for top, left in np.mgrid[:side_px:BLOCK_PX, :side_px:BLOCK_PX].reshape(2, -1).T.tolist():
            has_data = np.hypot(top + (BLOCK_PX - side_px) / 2, left + (BLOCK_PX - side_px) / 2) < 0.6 * side_px
            window = (top, top + BLOCK_PX), (left, left + BLOCK_PX)
            raster.write(block * has_data, window=window)
            raster.write_mask(np.full((BLOCK_PX, BLOCK_PX), has_data), window=window)


def write_log(path, duration_h):
    steps = range(round(3600 * LOG_RATE_HZ * duration_h))
    write_tlog(path, ((1.8e9 + step / LOG_RATE_HZ, Pose(-63 + step / 1e6, -57, 60, 1, 2, 3)) for step in steps))


def remove_outputs():
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)


def measure_call_s(function):
    remove_outputs()
    return time_call(function)[0]


def print_row(worker, name, arguments, python_call=None, lower_bound_call=None, repeat_count=1):
    """Run the command from this process, and the calls in `worker`, so that this process's peak memory stays low."""
    usages = []
    for _ in range(repeat_count):
        remove_outputs()
        usages.append(measure_command(*arguments))
    fastest = min(usages)
    python_cell, lower_bound_cell = (
        f"{worker.submit(measure_call_s, call).result():.2f}" if call else ""
        for call in (python_call, lower_bound_call)
    )
    print(
        f"| {name} | {fastest.wall_s:.2f} | {python_cell} | {lower_bound_cell} | {fastest.peak_mb:,.0f} |", flush=True
    )


def build_count_arguments(path):
    return ["count", path, "--model", "penguin", "--out", OUTPUT_DIRECTORY]


def print_count_row(worker, name, path, repeat_count=1):
    calls = partial(count_images, path), partial(decode_images, path)
    print_row(worker, f"`count`, {name}", build_count_arguments(path), *calls, repeat_count)


def run_benchmark(worker, tile_directory):
    tile_path = next(tile_directory.glob("*.jpg"))
    for warm_up_call in partial(count_images, tile_path), partial(evaluate_model, tile_directory):
        worker.submit(measure_call_s, warm_up_call).result()
    print("| | Command, s | Python, s | Lower bound, s | Peak, MB |")
    print_row(worker, "`--help`", ["--help"], repeat_count=SHORT_COMMAND_REPEATS)
    print_count_row(worker, "a 448 px tile", tile_path, SHORT_COMMAND_REPEATS)
    print_count_row(worker, "127 tiles", tile_directory, SHORT_COMMAND_REPEATS)

    photo_directory = worker.submit(write_mosaics, tile_directory, FRAME_SIZES_WH["60 MP"], 1, Path("frames")).result()
    for photo_count in PHOTO_COUNTS:
        for index in range(len(list(photo_directory.iterdir())), photo_count):
            # Trailing bytes make each file distinct, because `count` skips duplicates.
            (photo_directory / f"{index:03}.jpg").write_bytes((photo_directory / "000.jpg").read_bytes() + bytes(index))
        print_count_row(worker, f"{photo_count} of 60 MP", photo_directory)

    for side_px in ORTHOMOSAIC_SIDES_PX:
        worker.submit(write_orthomosaic, "ortho.tif", tile_directory, side_px).result()
        name = f"`count`, an orthomosaic of {side_px**2 / 1e9:.2f} gigapixels"
        print_row(worker, name, build_count_arguments("ortho.tif"))

    log_path = Path("flight.tlog")
    for duration_h in LOG_DURATIONS_H:
        worker.submit(write_log, log_path, duration_h).result()
        calls = partial(read_telemetry, log_path), partial(parse_log, log_path)
        print_row(worker, f"`telemetry`, {duration_h} h", ["telemetry", log_path], *calls)

    arguments = ["eval", "--model", "penguin", "--data", tile_directory]
    calls = partial(evaluate_model, tile_directory), partial(count_images, tile_directory)
    print_row(worker, "`eval`, 127 tiles", arguments, *calls, SHORT_COMMAND_REPEATS)


def main():
    tile_directory = Path(sys.argv[1]).absolute()
    with TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        with ProcessPoolExecutor(1, get_context("spawn")) as worker:
            run_benchmark(worker, tile_directory)


if __name__ == "__main__":
    main()
