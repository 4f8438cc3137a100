"""How much of each data set a model marks as unfamiliar, beside its true accuracy there.

python benchmarks/imagery.py sets MODEL DATA
python benchmarks/imagery.py cameras MODEL LABELLED
python benchmarks/imagery.py write FILE DIRECTORY[=PX]...

`write` stores a summary of the directories' images in a model.onnx or a best.pt. PX is the size of a directory's
animals, if it is not the model's. With `--summarize DIRECTORY[=PX]...`, the other two commands replace the model's
summary by one of those directories' training splits, so that their validation splits are held out.
"""

import argparse
import time
from dataclasses import replace
from itertools import islice
from math import prod
from pathlib import Path

import numpy as np
from cameras import TRANSFORMS
from ground_truth import score_detections
from measurement import time_call

import edgecount
from edgecount.datasets import LabelledImage, load_validation_dataset, measure_animal_sizes_px, read_labelled_directory
from edgecount.detection import ImagerySummary, iter_evenly_spread, select_scale
from edgecount.evaluation import summarize_imagery
from edgecount.inference import load_model
from edgecount.media import find_images, read_image, read_image_size
from edgecount.results import assess_validation
from edgecount.storage import FrameRow
from edgecount.structures import Detections

LABELLED_DIRECTORIES = (
    *("penguins", "sheep", "flights/thermal-sheep", "novel/cattle/query", "novel/waterfowl"),
    *("seals", "elephant-seals", "harbor-seals", "elephants"),
)
EMPTY_DIRECTORIES = ("empty/caliterra", "empty/garfield", "empty/lewis", "empty/suas", "flights/brighton-beach")
ELEPHANT_PX = 50  # their labels are points
LATE_FRAME_INDEX = 1000  # the first frames of a run get more patches, at a fixed cost of about 1 ms each
HEADER = "| Images | Accuracy | Unfamiliar frames | Unfamiliar detections | Status | Cost |"


def read_empty_images(directory):
    return [LabelledImage(path, read_image_size(path), Detections.from_arrays()) for path in find_images([directory])]


def summarize_directories(specifications, info, excluded_splits):
    """Return the encoded summary of each `DIRECTORY[=PX]`."""
    images, zooms = [], []
    for specification in specifications:
        directory, _, animal_px = specification.partition("=")
        splits = read_labelled_directory(Path(directory)).splits
        members = [image for name, split in splits.items() if name not in excluded_splits for image in split]
        images += members
        zooms += [info.animal_px / float(animal_px) if animal_px else 1] * len(members)
    return summarize_imagery(images, info, zooms)


def measure_images(name, images, animal_px, detector, summary, options, transform=TRANSFORMS["unchanged"]):
    """Print one row. The cost is the check's CPU time in a long run, over that of decoding and detection."""
    scale_factor = select_scale(detector.info, animal_px).scale_factor
    mean_megapixels = np.mean([prod(image.size_wh) for image in images]) * max(scale_factor, 1) ** 2 / 1e6
    images = list(islice(iter_evenly_spread(images), max(round(options.megapixels / mean_megapixels), 2)))
    detections_by_image, rows, frame_s, check_s = [], [], 0, 0
    for index, image in enumerate(images):
        decode_s, pixels = time_call(read_image, image.path, clock=time.process_time)
        pixels = transform(pixels)
        detect_s, detections = time_call(detector.detect, pixels, scale_factor, clock=time.process_time)
        arguments = pixels, detections.xy, scale_factor
        duration_s, _ = time_call(summary.check_frame, *arguments, LATE_FRAME_INDEX + index, clock=time.process_time)
        check = summary.check_frame(*arguments, index)
        frame_s, check_s = frame_s + decode_s + detect_s, check_s + duration_s
        detections_by_image.append(detections)
        rows.append(FrameRow(index, name, "used", len(detections), **vars(check)))
    if any(len(image.labels) for image in images):
        images = [replace(image, labels=replace(image.labels, species=0 * image.labels.species)) for image in images]
        accuracy = f"F1 {score_detections(detections_by_image, images, animal_px)['f1']:.2f}"
    else:
        pixel_count = sum(prod(image.size_wh) for image in images)
        accuracy = f"{20e6 * sum(map(len, detections_by_image)) / pixel_count:.0f} false positives per 20 MP"
    validation = assess_validation({"is_general": False}, rows)  # the verdict of the imagery alone
    fractions = validation.unfamiliar_frame_fraction, validation.unfamiliar_detection_fraction
    cells = ["none" if fraction is None else f"{fraction:.0%}" for fraction in fractions]
    cells = [f"{name} ({len(images)})", accuracy, *cells, validation.status, f"{check_s / frame_s:.1%}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_sets(detector, summary, options):
    for name in LABELLED_DIRECTORIES:
        images = load_validation_dataset(Path(options.paths[0], name)).val
        sizes_px = measure_animal_sizes_px(images)
        measure_images(name, images, np.median(sizes_px) if len(sizes_px) else ELEPHANT_PX, detector, summary, options)
    for name in EMPTY_DIRECTORIES:
        images = read_empty_images(Path(options.paths[0], name))
        measure_images(name, images, detector.info.animal_px, detector, summary, options)


def measure_cameras(detector, summary, options):
    images = load_validation_dataset(Path(options.paths[0])).val
    for name, transform in TRANSFORMS.items():
        measure_images(name, images, np.median(measure_animal_sizes_px(images)), detector, summary, options, transform)


def write_summary(path, specifications):
    if path.suffix == ".pt":
        from edgecount_training.checkpoint import load_checkpoint  # torch is optional

        model = load_checkpoint(path)
    else:
        model = load_model(path)
    imagery = summarize_directories(specifications, model.info, ("test",))
    replace(model, info=model.info.model_copy(update={"imagery": imagery})).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("sets", "cameras", "write"))
    parser.add_argument("model")
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--summarize", nargs="+", metavar="DIRECTORY[=PX]")
    parser.add_argument("--megapixels", type=float, default=30, help="the budget of each row")
    options = parser.parse_args()
    if options.command == "write":
        write_summary(Path(options.model), options.paths)
        return
    with edgecount.open_detector(options.model) as detector:
        info = detector.info
        imagery = summarize_directories(options.summarize, info, ("val", "test")) if options.summarize else info.imagery
        if not (summary := ImagerySummary.decode(imagery)):
            parser.error(f"{options.model} has no summary of its training imagery; give --summarize")
        print(HEADER)
        (measure_sets if options.command == "sets" else measure_cameras)(detector, summary, options)


if __name__ == "__main__":
    main()
