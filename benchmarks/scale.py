"""The count error with an estimated scale, on labelled images resized by each factor, and the estimate's CPU cost.

python benchmarks/scale.py accuracy MODEL LABELLED [--every N] [--singly]
python benchmarks/scale.py empty MODEL IMAGES... [--singly]
python benchmarks/scale.py sizes MODEL DIRECTORY... [--factors F...]
python benchmarks/scale.py cost MODEL DATA/penguins/val
"""

import argparse
import time
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measurement import time_call
from mosaics import FRAME_SIZES_WH, write_mosaics
from PIL import Image

import edgecount
from edgecount.datasets import load_validation_dataset, measure_animal_sizes_px
from edgecount.detection import iter_evenly_spread
from edgecount.inference import load_model
from edgecount.media import find_images, read_image
from edgecount.pipeline import create_scale_estimator
from edgecount.sources import ScaleSample
from edgecount.structures import Detections, Frame, resize_image
from edgecount.utils import InputError

SCALE_FACTORS = (1 / 3, 1 / 2, 2**-0.5, 1, 2**0.5, 2, 3, 4)
MOSAIC_COUNT = 24
COST_ROUND_COUNT = 4


def count_images(paths, model, **options):
    with TemporaryDirectory() as output_directory:
        return edgecount.count(paths, model=model, out=output_directory, **options)


def count_with_estimate(paths, options):
    """Return the detection count and the estimated animal size, which is None with `--singly`."""
    if options.singly:
        return sum(count_images(path, options.model).detections for path in paths), None
    summary = count_images(paths, options.model)
    return summary.detections, summary.estimated_animal_px


def write_resized_images(images, scale_factor, output_directory):
    paths = [Path(output_directory, f"{index:04}.jpg") for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        with Image.open(image.path) as source:
            size_wh = round(source.width * scale_factor), round(source.height * scale_factor)
            source.resize(size_wh, Image.Resampling.LANCZOS).save(path, quality=95)
    return paths


def measure_accuracy(options):
    images = load_validation_dataset(options.paths[0]).val[:: options.every]
    label_count = sum(len(image.labels) for image in images)
    trained_px = load_model(options.model).info.animal_px
    print(f"{len(images)} images, {label_count:,} labels\n| Factor | Not resized | Estimated | Size given | Estimate |")
    for scale_factor in options.factors:
        with TemporaryDirectory() as directory:
            paths = write_resized_images(images, scale_factor, directory)
            estimated_total, estimate = count_with_estimate(paths, options)
            unscaled_total = count_images(paths, options.model, animal_px=trained_px).detections
            given_total = count_images(paths, options.model, animal_px=trained_px * scale_factor).detections
        errors = [f"{total / label_count - 1:+.1%}" for total in (unscaled_total, estimated_total, given_total)]
        print(f"| {scale_factor:.2f} | {' | '.join(errors)} | {estimate} |", flush=True)


def measure_false_positives(options):
    trained_px = load_model(options.model).info.animal_px
    print("| Images | Not resized | Estimated | Estimate |")
    for directory in options.paths:
        paths = find_images([directory])[:: options.every]
        unscaled_total = count_images(paths, options.model, animal_px=trained_px).detections
        estimated_total, estimate = count_with_estimate(paths, options)
        print(f"| {directory.name} | {unscaled_total} | {estimated_total} | {estimate} |")


def measure_sizes(options):
    """Print the estimate alone, which is quick even for a slow model. A directory need not have labels."""
    print("| Images | Factor | Labelled size, px | Estimate, px | CPU s |")
    with edgecount.open_detector(options.model) as detector:
        for directory, scale_factor in product(options.paths, options.factors):
            frames = [
                Frame(path, lambda path=path, factor=scale_factor: resize_image(read_image(path), factor))
                for path in iter_evenly_spread(find_images([directory])[:: options.every])
            ]
            frames = [replace(frame, path=directory / frame.path.name) for frame in frames]
            estimator = create_scale_estimator(
                detector, lambda _, frames=frames: (ScaleSample(frame, None) for frame in frames), None
            )
            arguments = frames[0], frames[0].load(), None, lambda *_: Detections.from_arrays()
            cpu_s, (_, scale) = time_call(estimator.detect_frame, *arguments, clock=time.process_time)
            labelled = "none"
            with suppress(InputError):
                if len(sizes_px := measure_animal_sizes_px(load_validation_dataset(directory).val)):
                    labelled = f"{scale_factor * np.median(sizes_px):.0f}"
            estimate = f"{scale.animal_px:.0f}" if scale.animal_px else scale.status
            print(f"| {directory} | {scale_factor:.2f} | {labelled} | {estimate} | {cpu_s:.1f} |", flush=True)


def measure_cost(options):
    def measure_cpu_s(path, **count_options):
        return time_call(count_images, path, options.model, clock=time.process_time, **count_options)[0]

    tile_directory = options.paths[0]
    trained_px = load_model(options.model).info.animal_px
    with TemporaryDirectory() as directory:
        mosaic_directory = write_mosaics(tile_directory, FRAME_SIZES_WH["4K"], MOSAIC_COUNT, Path(directory, "frames"))
        inputs = {
            "1 tile": find_images([tile_directory])[0],
            "all tiles": tile_directory,
            "1 4K": mosaic_directory / "000.jpg",
            f"{MOSAIC_COUNT} 4K": mosaic_directory,
        }
        print("| Input | Size given, CPU s | Estimated, CPU s |")
        for name, path in inputs.items():
            rounds = [(measure_cpu_s(path, animal_px=trained_px), measure_cpu_s(path)) for _ in range(COST_ROUND_COUNT)]
            given_s, estimated_s = map(min, zip(*rounds, strict=True))
            print(f"| {name} | {given_s:.2f} | {estimated_s:.2f} |", flush=True)


def main():
    benchmarks = {
        "accuracy": measure_accuracy,
        "empty": measure_false_positives,
        "sizes": measure_sizes,
        "cost": measure_cost,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model")
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1, help="use every Nth image")
    parser.add_argument("--singly", action="store_true", help="count each image in a separate run")
    parser.add_argument("--factors", type=float, nargs="+", default=SCALE_FACTORS)
    options = parser.parse_args()
    benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()
