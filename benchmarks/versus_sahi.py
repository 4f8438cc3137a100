"""Times edgecount and SAHI over YOLO26n alternately, from JPEG files to CSV rows. Run it on an idle machine.

    python benchmarks/versus_sahi.py TILES --peer-python .venv-peer/bin/python

The peer's imports and model loading are never timed. The time of edgecount's command includes both, and the time of
its API includes model loading.
"""

import argparse
import shutil
import statistics
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from measurement import EDGECOUNT_COMMAND, time_call
from mosaics import FRAME_SIZES_WH, write_mosaics

import edgecount
from edgecount.datasets import load_validation_dataset
from edgecount.evaluation import sweep_thresholds
from edgecount.structures import Detections
from edgecount_training import evaluate

FRAME_COUNTS = {"4K": 48, "60 MP": 8}
# The trained peer is slow, so it is timed on an eighth of the frames.
FRAME_COUNT_DIVISORS = {"untrained": 1, "trained": 8}
RADIUS_PX = 5


def select_peer_threshold(tile_directory, peer_directory):
    """Print both models' F1 on the same tiles, and return the confidence threshold that maximizes the peer's."""
    images = load_validation_dataset(tile_directory).val
    rows = np.genfromtxt(peer_directory / "detections.csv", object, delimiter=",", encoding="utf-8")
    tables = [rows[rows[:, 0] == image.path.name.encode(), 1:].astype(float) for image in images]
    detections = [Detections.from_arrays(table[:, :2], score=table[:, 2]) for table in tables]
    thresholds = np.arange(0.02, 0.9, 0.01)
    sweep = sweep_thresholds(detections, [image.labels for image in images], RADIUS_PX, thresholds)
    peer_f1s = [metrics["f1"] or 0 for metrics in sweep]
    threshold = thresholds[np.argmax(peer_f1s)]
    edgecount_f1 = evaluate("penguin", tile_directory, radius=RADIUS_PX).metrics["f1"]
    print(f"F1: the trained peer {max(peer_f1s):.3f} at a confidence of {threshold:.2f}, edgecount {edgecount_f1:.3f}")
    return threshold


def time_peers(peers, frame_directory):
    """Return each peer's time per frame, in seconds."""
    frame_paths = sorted(frame_directory.iterdir())
    times_s = []
    for name, peer in peers.items():
        frame_count = max(1, len(frame_paths) // FRAME_COUNT_DIVISORS[name])
        subset_directory = Path(mkdtemp(dir=frame_directory.parent))
        for path in frame_paths[:frame_count]:
            (subset_directory / path.name).symlink_to(path)
        print(subset_directory, file=peer.stdin, flush=True)
        times_s.append(float(peer.stdout.readline().split()[0]) / frame_count)
    return times_s


def compare_frame_size(size_name, peers, options, working_directory):
    frame_count = FRAME_COUNTS[size_name]
    frame_directory = write_mosaics(
        options.tiles, FRAME_SIZES_WH[size_name], frame_count, working_directory / size_name
    )
    output_directory = working_directory / "out"
    command = [*EDGECOUNT_COMMAND, "count", frame_directory, "--model", "penguin", "--out", output_directory]
    rounds = []
    for _ in range(options.rounds):
        shutil.rmtree(output_directory)
        api_s, summary = time_call(edgecount.count, frame_directory, model="penguin", out=output_directory)
        shutil.rmtree(output_directory)
        command_s, _ = time_call(subprocess.run, command, check=True, capture_output=True)
        rounds.append((api_s / frame_count, command_s / frame_count, *time_peers(peers, frame_directory)))
    api_ms, command_ms, *peers_ms = (1000 * statistics.median(times_s) for times_s in zip(*rounds, strict=True))
    print(f"{size_name}, {frame_count} frames of {summary.detections // frame_count:,} detections, ms per frame:")
    print(f"  edgecount ({summary.backend} {summary.precision}): API {api_ms:.1f}, command {command_ms:.1f}")
    for name, peer_ms in zip(peers, peers_ms, strict=True):
        ratios = f"{peer_ms / api_ms:.1f}× the API and {peer_ms / command_ms:.1f}× the command"
        print(f"  SAHI, {name}: {peer_ms:.0f}, which is {ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path, help="a directory of equal-sized penguin tiles")
    parser.add_argument("--peer-python", required=True, help="an interpreter with peer-requirements.txt installed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trained", type=Path, help="the output directory of peer_train.py, to time that model too")
    options = parser.parse_args()
    peer_command = [Path(options.peer_python).absolute(), Path(__file__).absolute().with_name("peer.py")]
    peer_commands = {"untrained": peer_command}
    if options.trained:
        threshold = select_peer_threshold(options.tiles, options.trained)
        peer_commands["trained"] = [*peer_command, options.trained.absolute() / "peer.pt", str(threshold)]

    with TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        working_directory = Path(temporary_directory)
        popen_options = {"cwd": working_directory, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        peers = {
            name: stack.enter_context(subprocess.Popen(command, **popen_options))
            for name, command in peer_commands.items()
        }
        warm_up_directory = write_mosaics(options.tiles, FRAME_SIZES_WH["4K"], 2, working_directory / "warm-up")
        time_peers(peers, warm_up_directory)
        edgecount.count(warm_up_directory, model="penguin", out=working_directory / "out")
        for size_name in FRAME_COUNTS:
            compare_frame_size(size_name, peers, options, working_directory)


if __name__ == "__main__":
    main()
