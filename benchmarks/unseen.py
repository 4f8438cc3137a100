"""A recipe's accuracy on colonies outside its training set, by cross-validation grouped by source image.

    python benchmarks/unseen.py DATA/penguins RECIPE EPOCHS

The source images, sorted by name, are split into three contiguous folds, so that most of a flight's photos are in one
fold. For each fold, a model is trained and calibrated on the others, and evaluated on that fold's validation tiles.
A last model is trained on all folds.
"""

import csv
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ground_truth import score_detections

import edgecount
from edgecount.datasets import infer_source_names, load_dataset
from edgecount.media import read_image
from edgecount_training import train

FOLD_COUNT = 3


def write_split(images, output_directory):
    """Write symbolic links to `images`, and their labels."""
    output_directory.mkdir(parents=True)
    with (output_directory / "points.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "x", "y", "w", "h"])
        for image in images:
            (output_directory / image.path.name).symlink_to(image.path.absolute())
            writer.writerows([image.path.name, *xywh] for xywh in np.hstack([image.labels.xy, image.labels.wh]))


def train_and_detect(recipe, epochs, train_images, validation_images, test_images):
    """Return the trained model's detections on each of `test_images`, and its animal size in pixels."""
    with TemporaryDirectory() as directory:
        write_split(train_images, Path(directory, "data/train"))
        write_split(validation_images, Path(directory, "data/val"))
        result = train(recipe, Path(directory, "data"), Path(directory, "out"), epochs=epochs)
        with edgecount.open_detector(result.model) as detector:
            return [detector.detect(read_image(image.path)) for image in test_images], result.info.animal_px


def print_metrics(name, detections, images, animal_px):
    metrics = score_detections(detections, images, animal_px)
    print(
        f"{name}: F1 {metrics['f1']:.3f}, MAE {metrics['mae']:.1f}, total error {metrics['total_error']:+.1%}",
        flush=True,
    )


def main():
    dataset = load_dataset(Path(sys.argv[1]))
    recipe = sys.argv[2]
    epochs = float(sys.argv[3])
    paths = [image.path for image in (*dataset.train, *dataset.val)]
    source_names, source_indices = np.unique(infer_source_names(paths), return_inverse=True)
    fold_by_path = dict(zip(paths, source_indices * FOLD_COUNT // len(source_names), strict=True))
    all_detections = []
    all_test_images = []
    for fold in range(FOLD_COUNT):
        train_images = [image for image in dataset.train if fold_by_path[image.path] != fold]
        validation_images = [image for image in dataset.val if fold_by_path[image.path] != fold]
        test_images = [image for image in dataset.val if fold_by_path[image.path] == fold]
        fold_epochs = epochs * len(dataset.train) / len(train_images)  # for about the same number of steps
        detections, animal_px = train_and_detect(recipe, fold_epochs, train_images, validation_images, test_images)
        print_metrics(f"Held-out fold {fold + 1} of {FOLD_COUNT}", detections, test_images, animal_px)
        all_detections += detections
        all_test_images += test_images
    print_metrics("All held-out folds", all_detections, all_test_images, animal_px)
    detections, _ = train_and_detect(recipe, epochs, dataset.train, dataset.val, all_test_images)
    print_metrics("Trained on all folds", detections, all_test_images, animal_px)


if __name__ == "__main__":
    main()
