"""Wall time of `replay` on simulated 4K H.264 at 30 fps, compared with decoding alone and with using every frame.

python benchmarks/video.py DATA/penguins/val FLIGHT_DIRECTORY

The flight is simulated into FLIGHT_DIRECTORY on the first run, which takes minutes. Run it on an idle machine.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from measurement import EDGECOUNT_COMMAND, time_call

import edgecount
from edgecount.media import open_video
from edgecount.sources import KeyframeSelector

SIMULATE_OPTIONS = {"width_px": 3840, "height_px": 2160, "fps": 30, "lines": 2, "line_length": 1, "speed": 20}


def decode_video(video, **_):
    for _frame in video.iter_frames():
        pass


def replay_by_command(video, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    return json.loads(subprocess.check_output([*EDGECOUNT_COMMAND, "replay", video.path, *flags, "--json"]))


def replay_by_api(video, **options):
    return edgecount.replay(video.path, **options).to_json()


def print_timing(name, process_video, video, **options):
    """Time `process_video`, which returns the JSON summary or None."""
    with TemporaryDirectory() as output_directory:
        duration_s, summary = time_call(process_video, video, out=output_directory, **options)
    line = f"{name}: {duration_s:.1f} s, {video.duration_s / duration_s:.2f}× real time"
    if summary:
        line += f", {summary['frames']['used']} frames used, {summary['animals']:,} animals"
    print(line, flush=True)


def main():
    tile_directory, flight_directory = map(Path, sys.argv[1:3])
    truth_path = flight_directory / "truth.json"
    if not truth_path.exists():
        edgecount.simulate_flight(flight_directory, video=True, mosaic=tile_directory, **SIMULATE_OPTIONS)
    truth = json.loads(truth_path.read_text())
    video = open_video(flight_directory / "flight.mp4")
    log_path = flight_directory / "flight.tlog"
    options = {"model": "penguin", "telemetry": log_path, "hfov": truth["hfov"], "start": truth["start"]}
    print(f"{video.duration_s:.1f} s at {8e-6 * video.path.stat().st_size / video.duration_s:.0f} Mbit/s")
    print_timing("decoding alone", decode_video, video)
    print_timing("the command", replay_by_command, video, **options)
    print_timing("the API", replay_by_api, video, **options)
    print_timing("--every-frame", replay_by_api, video, every_frame=True, **options)
    with mock.patch.object(KeyframeSelector, "should_select_frame", lambda *_: True):
        print_timing("every frame as a keyframe", replay_by_api, video, **options)


if __name__ == "__main__":
    main()
