"""Times a two-stage model and SAHI over YOLO26n on the eight 20 MP elephant frames. Run it on an idle machine.

    EDGECOUNT_DATA=DATA python benchmarks/animal_speed.py --peer-python .venv-peer/bin/python

Both sides are timed from JPEG files to detections, without loading the model, which is printed separately. edgecount is
given each frame's animal size. The peer is untrained, so it has no boxes to merge. The frames are partly training data
of `animal`, so their F1 only shows that the timed run finds the animals.
"""

import argparse
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

from measurement import time_call
from versus_sahi import time_peers

import edgecount
from edgecount.evaluation import compute_point_metrics
from edgecount.utils import count_usable_cores
from edgecount_training.data.mixture_reader import load_mixture


def read_elephant_frames():
    """Return the labelled frames, and the animal length in pixels of each."""
    images = load_mixture([Path(__file__).with_name("animal_data.yaml")]).list_training_images()
    frames = [(image, member.get_animal_px(image)) for member, image in images if member.name.startswith("elephants")]
    return zip(*frames, strict=True)


def time_detector(detector, images, animal_sizes_px):
    """Return the wall and CPU seconds per frame, and the detections."""

    def detect_image(image, animal_px):
        return detector.detect(edgecount.read_image(image.path), animal_px=animal_px)

    start_cpu_s = time.process_time()
    with ThreadPoolExecutor(count_usable_cores() + 1) as pool:
        wall_s, detections = time_call(lambda: list(pool.map(detect_image, images, animal_sizes_px)))
    return wall_s / len(images), (time.process_time() - start_cpu_s) / len(images), detections


def record_window_pixels(backend):
    """Return a list that receives the pixel count of each batch that `backend` runs."""
    pixel_counts = []
    infer = backend.infer
    backend.infer = lambda tiles: (pixel_counts.append(prod(tiles.shape[:3])), infer(tiles))[1]
    return pixel_counts


def start_peer(stack, peer_python, images):
    """Return a function that times the peer on `images`, in seconds per frame. The peer is warmed up on one frame."""
    directory = Path(stack.enter_context(TemporaryDirectory()))
    for name, subset in ("warm-up", images[:1]), ("frames", images):
        (directory / name).mkdir()
        for image in subset:
            (directory / name / image.path.name).symlink_to(image.path.absolute())
    command = [Path(peer_python).absolute(), Path(__file__).absolute().with_name("peer.py")]
    peer = subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    peers = {"untrained": stack.enter_context(peer)}
    time_peers(peers, directory / "warm-up")
    return lambda: time_peers(peers, directory / "frames")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="animal")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--peer-python", help="an interpreter with peer-requirements.txt installed")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    images, animal_sizes_px = read_elephant_frames()

    with ExitStack() as stack:
        load_s, detector = time_call(stack.enter_context, edgecount.open_detector(options.model, options.backend))
        print(f"Loading: {load_s:.2f} s ({detector.backend.name} {detector.backend.precision})", flush=True)
        pixel_counts = record_window_pixels(detector.backend)
        time_peer = start_peer(stack, options.peer_python, images) if options.peer_python else lambda: 0
        rounds = []
        for _ in range(options.rounds):
            wall_s, cpu_s, detections = time_detector(detector, images, animal_sizes_px)
            rounds.append((wall_s, cpu_s, time_peer()))
    wall_s, cpu_s, peer_s = map(statistics.median, zip(*rounds, strict=True))
    window_mp = sum(pixel_counts) / options.rounds / len(images) / 1e6
    print(f"edgecount: {wall_s:.2f} s per frame ({cpu_s:.2f} s of CPU), with {window_mp:.2f} MP of windows per frame")
    if peer_s:
        print(f"SAHI: {peer_s:.2f} s per frame, which is {peer_s / wall_s:.1f}× as long")
    factors = [1 / animal_px for animal_px in animal_sizes_px]  # so that the match radius is in animal lengths
    metrics = compute_point_metrics(
        [points.scale_coordinates(factor) for points, factor in zip(detections, factors, strict=True)],
        [image.labels.scale_coordinates(factor) for image, factor in zip(images, factors, strict=True)],
        0.5,
    )
    print(f"F1 {metrics['f1'] or 0:.3f}: {metrics['detected']} detections of {metrics['labelled']} elephants")


if __name__ == "__main__":
    main()
