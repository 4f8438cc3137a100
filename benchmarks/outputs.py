"""CPU time to write a run's derived files, and the report's load time in Chromium, on simulated runs.

PYTHONPATH=tests python benchmarks/outputs.py
"""

import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measurement import measure_min_duration_s
from playwright.sync_api import sync_playwright

from edgecount.outputs import write_run_outputs
from edgecount.storage import FlightDatabase, FrameResult, FrameRow
from edgecount.structures import Detections
from surveys import build_lawnmower_route, write_census_run, write_count_run

DENSE_FRAME_COUNT = 48
DETECTIONS_PER_FRAME = 7000
SKIPPED_FRAME_COUNT = 100_000
CENSUS_ANIMAL_COUNTS = (100_000, 500_000)
PAGE_LOAD_COUNT = 5
POSE_FIELDS = ("lat", "lon", "height_m", "roll_deg", "pitch_deg", "yaw_deg")


def measure_output_cpu_s(directory, repeat_count):
    """Use CPU time, because other processes may be running on the machine."""
    return measure_min_duration_s(lambda: write_run_outputs(directory), repeat_count, time.process_time)


def sample_dense_detections(rng):
    xy = rng.uniform(0, (3840, 2160), (DETECTIONS_PER_FRAME, 2))
    return Detections.from_arrays(xy, score=rng.random(DETECTIONS_PER_FRAME))


def append_skipped_frames(directory, rng):
    with FlightDatabase.open(directory / "flight.db") as database:
        for frame_index in range(1, SKIPPED_FRAME_COUNT + 1):
            pose = dict(zip(POSE_FIELDS, rng.random(len(POSE_FIELDS)), strict=True))
            row = FrameRow(frame_index, "a.mp4", "skipped", time_s=frame_index / 30, **pose)
            database.add_frame(FrameResult(row, Detections.from_arrays()))
        database.commit()


def measure_page_loads_s(report_path):
    durations_s = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for _ in range(PAGE_LOAD_COUNT):
            page = browser.new_page(viewport={"width": 1366, "height": 768})
            start_s = time.monotonic()
            page.goto(report_path.as_uri())
            page.wait_for_selector("canvas[aria-label^='Map with']")
            page.screenshot()  # blocks until the page is painted
            durations_s.append(time.monotonic() - start_s)
            page.close()
    return durations_s


def run_benchmark(parent_directory):
    rng = np.random.default_rng(0)
    detections_by_frame = [sample_dense_detections(rng) for _ in range(DENSE_FRAME_COUNT)]
    cpu_s = measure_output_cpu_s(write_count_run(parent_directory / "dense", detections_by_frame), 5)
    print(f"count, {DETECTIONS_PER_FRAME:,} detections per frame: {1e3 * cpu_s / DENSE_FRAME_COUNT:.1f} ms per frame")

    directory = write_count_run(parent_directory / "skipped", detections_by_frame[:1])
    append_skipped_frames(directory, rng)
    print(f"{SKIPPED_FRAME_COUNT:,} skipped frames: {measure_output_cpu_s(directory, 2):.1f} s")

    for animal_count in CENSUS_ANIMAL_COUNTS:
        animal_points = rng.uniform(-40, 760, animal_count) + 1j * rng.uniform(0, 2000, animal_count)
        route = build_lawnmower_route(line_count=10, length_m=2000, spacing_m=80, step_m=20)
        directory = write_census_run(parent_directory / str(animal_count), route, animal_points)
        cpu_s = measure_output_cpu_s(directory, 1)
        report_path = directory / "report.html"
        loads_s = measure_page_loads_s(report_path)
        report_mb = report_path.stat().st_size / 1e6
        print(
            f"A census of {animal_count:,}: all files in {cpu_s:.1f} s; a report of {report_mb:.1f} MB, "
            f"painted in a median of {np.median(loads_s):.2f} s (maximum {max(loads_s):.2f} s)"
        )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(temporary_directory))
