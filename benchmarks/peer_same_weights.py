"""Times edgecount and SAHI with the same YOLO26n weights, and scores both on the same frames. Use an idle machine.

    python benchmarks/peer_same_weights.py DATA/penguins runs/peer/peer.pt --peer-python .venv-peer/bin/python

Each side gets the threshold of its best F1 on mosaics of training tiles, and is scored on those of validation tiles.
The time runs from JPEG files to CSV rows. That of edgecount includes loading the model, and SAHI's does not.
"""

import argparse
import csv
import shutil
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import simplejpeg
from mosaics import FRAME_SIZES_WH, compute_grid_shape, concatenate_image_grid

import edgecount
from edgecount.datasets import load_dataset
from edgecount.evaluation import compute_point_metrics, sweep_thresholds
from edgecount.structures import Detections
from edgecount_export import import_model

FRAME_COUNTS = {"4K": (12, 4), "60 MP": (2, 1)}  # for edgecount, and the first of them for SAHI and for F1
TUNING_SIZE_WH = (1344, 896)
TUNING_THRESHOLDS = np.arange(10, 60) / 100  # below 0.1, SAHI merges boxes by another method
RADIUS_PX = 5


def write_labelled_mosaics(tiles, size_wh, frame_count, directory):
    """Write the frames and their points.csv, and return the labels by file name."""
    directory.mkdir()
    paths = [tile.path for tile in tiles]
    labels_by_name = {}
    for seed in range(frame_count):
        grid = np.resize(np.random.default_rng(seed).permutation(len(tiles)), compute_grid_shape(paths[0], size_wh))
        jpeg = simplejpeg.encode_jpeg(concatenate_image_grid(paths, grid, size_wh), 95, colorsubsampling="420")
        (directory / (name := f"mosaic{seed:02}.jpg")).write_bytes(jpeg)
        cells = [(tiles[index], cell[::-1]) for cell, index in np.ndenumerate(grid)]
        xy = np.concatenate([tile.labels.xy + np.multiply(cell_xy, tile.size_wh) for tile, cell_xy in cells])
        wh = np.concatenate([tile.labels.wh for tile, _ in cells])
        labels_by_name[name] = Detections.from_arrays(xy, wh).select_within((0, 0, *size_wh))
    with (directory / "points.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "x", "y", "w", "h"])
        for name, labels in labels_by_name.items():
            writer.writerows([name, *row] for row in np.hstack([labels.xy, labels.wh]).tolist())
    return labels_by_name


def group_detections(rows, names):
    """Convert rows of image path, score, x and y to the `Detections` of each name."""
    tables = [np.array([row[1:] for row in rows if Path(row[0]).name == name], float).reshape(-1, 3) for name in names]
    return [Detections.from_arrays(table[:, 1:], score=table[:, 0]) for table in tables]


def run_peer(peer, directory, names, threshold):
    """Return the wall and CPU seconds per frame, and the detections."""
    subset_directory = directory.with_name(f"{directory.name}-peer")
    subset_directory.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(directory / name, subset_directory)
    print(subset_directory, threshold, sep="\t", file=peer.stdin, flush=True)
    times_s = np.array(peer.stdout.readline().split(), float) / len(names)
    with (directory.parent / "peer.csv").open() as file:
        rows = [
            (path, score, *np.array(xyxy, float).reshape(2, 2).mean(axis=0)) for path, score, *xyxy in csv.reader(file)
        ]
    return times_s, group_detections(rows, names)


def run_edgecount(options, directory, names, threshold):
    """Return the wall and CPU seconds per frame of `directory`, and the detections in `names`."""
    shutil.rmtree(output_directory := directory.with_name("out"), ignore_errors=True)
    start_s = np.array([time.perf_counter(), time.process_time()])
    summary = edgecount.count(directory, out=output_directory, threshold=threshold, **options)
    times_s = (np.array([time.perf_counter(), time.process_time()]) - start_s) / summary.frames["used"]
    with (output_directory / "detections.csv").open() as file:
        rows = [(row["image"], row["score"], row["x"], row["y"]) for row in csv.DictReader(file)]
    return times_s, group_detections(rows, names)


def select_threshold(run, subject, directory, labels_by_name):
    _, detections = run(subject, directory, list(labels_by_name), TUNING_THRESHOLDS[0])
    rows = sweep_thresholds(detections, list(labels_by_name.values()), RADIUS_PX, TUNING_THRESHOLDS)
    return round(max(rows, key=lambda row: row["f1"] or 0)["threshold"], 2)


def compare_runners(peer, dataset, working_directory, frame_counts):
    tuning_directory = working_directory / "tuning"
    tuning_labels = write_labelled_mosaics(dataset.train, TUNING_SIZE_WH, 2, tuning_directory)
    runners = {"SAHI": (run_peer, peer, select_threshold(run_peer, peer, tuning_directory, tuning_labels))}
    direct_threshold = None
    for name in ("fixed", "dynamic"):  # the peer has exported these
        options = {"model": working_directory / f"{name}.onnx"}
        direct_threshold = direct_threshold or select_threshold(run_edgecount, options, tuning_directory, tuning_labels)
        runners[f"--model {name}.onnx"] = run_edgecount, options, direct_threshold
    imported_path = working_directory / "imported.onnx"
    info = import_model(working_directory / "dynamic.onnx", imported_path, data=tuning_directory, input_scale=1)
    print(f"import --data: NMS IoU {info.nms_iou}, thresholds {info.thresholds}")
    runners["import --data"] = run_edgecount, {"model": imported_path, "animal_px": info.animal_px}, None

    for size_name, (frame_count, scored_count) in frame_counts.items():
        directory = working_directory / size_name
        labels_by_name = write_labelled_mosaics(dataset.val, FRAME_SIZES_WH[size_name], frame_count, directory)
        names = list(labels_by_name)[:scored_count]
        labels = [labels_by_name[name] for name in names]
        print(f"{size_name}, {sum(map(len, labels)) // scored_count:,} birds per frame:")
        peer_times_s = None
        for runner_name, (run, subject, threshold) in runners.items():
            times_s, detections = run(subject, directory, names, threshold)
            peer_times_s = times_s if peer_times_s is None else peer_times_s
            metrics = compute_point_metrics(detections, labels, RADIUS_PX)
            (wall_ms, cpu_ms), (wall_ratio, cpu_ratio) = 1000 * times_s, peer_times_s / times_s
            print(
                f"  {runner_name:21}{wall_ms:7.0f} ms ({wall_ratio:.2f}×), CPU {cpu_ms:6.0f} ms ({cpu_ratio:.2f}×), "
                f"F1 {metrics['f1']:.3f}, count {metrics['total_error']:+.1%}, threshold {threshold or 'fitted'}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the penguin tiles, with train and val")
    parser.add_argument("weights", type=Path, help="the peer.pt that peer_train.py wrote")
    parser.add_argument("--peer-python", required=True, help="an interpreter with peer-requirements.txt installed")
    parser.add_argument("--quick", action="store_true", help="use two 4K frames only")
    options = parser.parse_args()
    peer_path = Path(__file__).absolute().with_name("peer.py")
    command = [Path(options.peer_python).absolute(), peer_path, options.weights.absolute()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with TemporaryDirectory() as directory, subprocess.Popen(command, cwd=directory, **pipes) as peer:
        frame_counts = {"4K": (2, 1)} if options.quick else FRAME_COUNTS
        compare_runners(peer, load_dataset(options.data), Path(directory), frame_counts)


if __name__ == "__main__":
    main()
