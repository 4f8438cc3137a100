"""Evaluates a general model, with no labels, on species and ground that it was not trained on.

    python benchmarks/unseen_species.py DATA [MODEL] [--step N]

Each data set is resized so that its median animal is 24 px long, and detections match labels within 12 px. The empty
photos are not resized, and are searched for animals of 24 px. `--step` takes every Nth image of the larger sets.
"""

import argparse
from contextlib import closing
from math import prod
from pathlib import Path

import numpy as np
from ground_truth import read_labelled_images

from edgecount.datasets import measure_animal_sizes_px
from edgecount.detection import Detector
from edgecount.evaluation import SWEEP_THRESHOLDS, sweep_thresholds
from edgecount.inference import load_model, open_backend
from edgecount.media import find_images, read_image
from edgecount.structures import resize_image

ANIMAL_PX = 24
RADIUS_PX = 12
LABELLED_DIRECTORIES = ("novel/cattle/query", "novel/waterfowl", "seals")
EMPTY_DIRECTORY = "flights/brighton-beach"
THRESHOLDS = SWEEP_THRESHOLDS[8::2]
PRINTED_THRESHOLDS = (0.15, 0.2, 0.25, 0.3, 0.35, 0.4)
MIN_IMAGES_TO_STEP = 20


def read_resized_dataset(directory):
    """Return the resized pixels of each image, and its labels as one species."""
    images = read_labelled_images(directory)
    scale_factor = ANIMAL_PX / np.median(measure_animal_sizes_px(images))
    labels_by_image = [image.labels.scale_coordinates(scale_factor) for image in images]
    for labels in labels_by_image:
        labels.species[:] = 0
    return [resize_image(read_image(image.path), scale_factor) for image in images], labels_by_image


def print_row(name, cells):
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", nargs="?", default="animal")
    parser.add_argument("--step", type=int, default=1)
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    thresholds = [*model.info.thresholds["fp32"], *PRINTED_THRESHOLDS]
    print_row("Threshold", [f"{thresholds[0]:g} (the model's)", *map(str, PRINTED_THRESHOLDS)])
    f1_by_dataset = []
    with closing(open_backend(model)) as backend, Detector(model.info, backend, [min(thresholds)]) as detector:
        for name in LABELLED_DIRECTORIES:
            images, labels_by_image = read_resized_dataset(arguments.data / name)
            step = arguments.step if len(images) > MIN_IMAGES_TO_STEP else 1
            candidates = [detector.detect(pixels, animal_px=ANIMAL_PX) for pixels in images[::step]]
            rows = sweep_thresholds(candidates, labels_by_image[::step], RADIUS_PX, thresholds)
            f1_by_dataset.append([row["f1"] or 0 for row in rows])
            print_row(name, [f"{row['f1'] or 0:.3f}, {row['total_error']:+.0%}" for row in rows])
        print_row("Mean F1", [f"{f1:.3f}" for f1 in np.mean(f1_by_dataset, axis=0)])
        images = [read_image(path) for path in find_images([arguments.data / EMPTY_DIRECTORY])]
        scores = np.concatenate([detector.detect(pixels, animal_px=ANIMAL_PX).score for pixels in images])
    pixel_count = sum(prod(pixels.shape[:2]) for pixels in images)
    rates = [20e6 * (scores >= threshold).sum() / pixel_count for threshold in thresholds]
    print_row(f"{EMPTY_DIRECTORY}: false positives per 20 MP", [f"{rate:.0f}" for rate in rates])


if __name__ == "__main__":
    main()
