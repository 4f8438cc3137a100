"""Measures `adapt` on species that the general model was not trained on, from five labelled images.

    python benchmarks/adaptation.py DATA [--model MODEL] [--sets NAME...] [--draws N] [--query-count N]

Each data set is resized so that its median animal is 24 px long, and detections match labels within 12 px. The first
draw of `cattle` is its `support` directory. The other draws are random images with animals. The waterfowl photos are
cut into tiles of 512 px first, and `waterfowl-photos` adapts on five whole photos, which shows the time limit.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from unseen_species import ANIMAL_PX, RADIUS_PX, read_resized_dataset

import edgecount
from edgecount.evaluation import compute_point_metrics
from edgecount.structures import Detections

SUPPORT_COUNT = 5
MIN_SUPPORT_LABELS = 3  # in each support image
TILE_PX = 512
DIRECTORIES = {"cattle": "novel/cattle/query", "seals": "seals", "waterfowl": "novel/waterfowl"}


def read_samples(directory):
    return list(zip(*read_resized_dataset(directory), strict=True))


def cut_tiles(samples):
    """Return the tiles that have labels."""
    tiles = []
    for pixels, labels in samples:
        for left, top in np.unique(labels.xy // TILE_PX * TILE_PX, axis=0).astype(int):
            xy = labels.select_within((left, top, left + TILE_PX, top + TILE_PX)).xy - (left, top)
            tiles.append((pixels[top : top + TILE_PX, left : left + TILE_PX].copy(), Detections.from_arrays(xy)))
    return tiles


def iter_draws(data_directory, name, draw_count, query_count):
    """Yield disjoint support and query samples."""
    samples = read_samples(data_directory / DIRECTORIES[name.removesuffix("-photos")])
    samples = cut_tiles(samples) if name == "waterfowl" else samples
    for draw in range(draw_count):
        order = np.random.default_rng(draw).permutation(len(samples))
        if name == "cattle" and draw == 0:
            indices, support = [], read_samples(data_directory / "novel/cattle/support")
        else:
            indices = [index for index in order if len(samples[index][1]) >= MIN_SUPPORT_LABELS][:SUPPORT_COUNT]
            support = [samples[index] for index in indices]
        yield support, [samples[index] for index in order if index not in indices][:query_count]


def write_samples(directory, samples):
    rows = ["image,x,y,species"]
    for letter, (pixels, labels) in zip("abcdefgh", samples, strict=False):
        cv2.imwrite(str(directory / f"{letter}.bmp"), pixels[..., ::-1])
        rows += [f"{letter}.bmp,{x},{y},animal" for x, y in labels.xy]
    (directory / "points.csv").write_text("\n".join(rows))


def measure_draw(name, model, support, query):
    """Print one row, and return the F1 and the absolute error of the total."""
    with TemporaryDirectory() as directory:
        write_samples(Path(directory), support)
        start_s, start_cpu_s = time.perf_counter(), time.process_time()
        result = edgecount.adapt(directory, Path(directory, "out"), model=model, animal_px=ANIMAL_PX)
        seconds = f"{time.perf_counter() - start_s:.0f} s ({time.process_time() - start_cpu_s:.0f} s of CPU)"
        with edgecount.open_detector(result.model) as detector:
            detections = [detector.detect(pixels) for pixels, _ in query]
    metrics = compute_point_metrics(detections, [labels for _, labels in query], RADIUS_PX)
    predicted = result.validation.metrics
    print(
        f"{name:17}{predicted['labelled']:5} labels, {seconds}: F1 {metrics['f1']:.3f}, total "
        f"{metrics['total_error']:+.1%} of {metrics['labelled']}; cross-validation at {predicted['radius_px']:g} px: "
        f"F1 {predicted['f1']:.3f}, total within {predicted['total_margin']:.0%}",
        flush=True,
    )
    return metrics["f1"], abs(metrics["total_error"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="animal")
    parser.add_argument("--sets", nargs="+", default=list(DIRECTORIES), choices=[*DIRECTORIES, "waterfowl-photos"])
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--query-count", type=int, default=40)
    arguments = parser.parse_args()
    rows = [
        measure_draw(name, arguments.model, support, query)
        for name in arguments.sets
        for support, query in iter_draws(arguments.data, name, arguments.draws, arguments.query_count)
    ]
    f1, total_error = np.mean(rows, axis=0)
    print(f"Mean F1 {f1:.3f}, mean error of the total {total_error:.1%}")


if __name__ == "__main__":
    main()
