"""`edgecount run` with a mock autopilot: latency, a soak test, random SIGKILLs, and fault injection. All are simulated.

python benchmarks/onboard.py latency DATA/penguins/val [RUN OPTIONS] | soak [MINUTES] | kills [N] | faults
"""

import json
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil

import edgecount
from edgecount.telemetry import read_log

TEST_DIRECTORY = Path(__file__).parent.parent / "tests"
sys.path.append(str(TEST_DIRECTORY))
from autopilot import START_S, MockAutopilot, RunProcess, find_free_port  # noqa: E402

FLIGHT_NAME = "flight-0001"
LATENCY_FLIGHT = {"width_px": 1920, "height_px": 1080, "fps": 30, "speed": 15, "lines": 2, "line_length": 4}
LOOPED_FLIGHT = {"width_px": 960, "height_px": 540, "fps": 10, "lines": 2}
LAP_OFFSET_DEG = 0.003
MAV_SEVERITY_WARNING = 4


@dataclass(frozen=True)
class LoopedFlight:
    video_path: Path
    get_pose: Callable
    run_flags: tuple


def open_database(output_directory):
    return closing(sqlite3.connect(output_directory / FLIGHT_NAME / "flight.db"))


def get_run_flags(flight):
    return "--hfov", flight.hfov, "--start", flight.start


def poll_latencies_s(run, frame_count):
    """Return each used frame's delay from capture to commit. `clock_s` is on the system-wide monotonic clock."""
    query = "SELECT frame, clock_s, status FROM frames WHERE frame > ?"
    latencies_s = []
    last_frame_index = -1
    with open_database(run.output_directory) as database:
        while last_frame_index < frame_count - 1 and run.process.poll() is None:
            rows = database.execute(query, (last_frame_index,)).fetchall()
            latencies_s += [time.monotonic() - clock_s for _, clock_s, status in rows if status == "used"]
            if rows:
                last_frame_index = rows[-1][0]
            time.sleep(0.005)
    return latencies_s


def measure_latency(directory, tile_directory, *extra_flags):
    flight = edgecount.simulate_flight(directory / "flight", video=True, mosaic=tile_directory, **LATENCY_FLIGHT)
    replay_options = {"telemetry": flight.telemetry, "hfov": flight.hfov, "start": flight.start}
    video_summary = edgecount.replay(flight.frames, model="penguin", out=directory / "replay", **replay_options)
    output_directory = directory / "out"
    flags = (*get_run_flags(flight), *extra_flags)
    with (
        MockAutopilot(read_log(flight.telemetry).interpolate_pose, START_S - 5) as autopilot,
        RunProcess(output_directory, flight.frames, "--mavlink", autopilot.url, *flags) as run,
    ):
        run.wait_for_rows("run")
        latencies_s = poll_latencies_s(run, flight.frame_count)
        live_summary = run.finish(should_stop=False)
    messages = [(time_s, len(message.get_msgbuf())) for time_s, message in autopilot.received_messages]
    times_s, byte_counts = np.array(messages).T
    peak_bytes_per_s = max(byte_counts[(times_s >= start_s) & (times_s < start_s + 1)].sum() for start_s in times_s)
    flight_summary = edgecount.replay(output_directory / FLIGHT_NAME, model="penguin", out=output_directory / "replay")
    median_ms, p99_ms, max_ms = 1e3 * np.percentile(latencies_s, [50, 99, 100])
    print(f"{live_summary['frames']}, events {live_summary['events']}")
    print(f"  capture to commit, ms: median {median_ms:.0f}, 99th percentile {p99_ms:.0f}, maximum {max_ms:.0f}")
    print(
        f"  animals: live {live_summary['animals']:,}, replay of the video {video_summary.animals:,}, "
        f"replay of the flight directory {flight_summary.animals:,}"
    )
    print(
        f"  MAVLink bytes sent per second: mean {byte_counts.sum() / np.ptp(times_s):.0f}, peak {peak_bytes_per_s:.0f}"
    )


def simulate_looped_flight(directory, duration_min):
    """Repeat a short flight for at least `duration_min`, with each lap further north so that it covers new ground."""
    flight = edgecount.simulate_flight(directory / "flight", video=True, **LOOPED_FLIGHT)
    trajectory = read_log(flight.telemetry)
    lap_s = flight.frame_count / LOOPED_FLIGHT["fps"]
    video_path = directory / "looped.mkv"
    with av.open(str(video_path), "w") as target:
        for lap_index in range(int(60 * duration_min / lap_s) + 2):
            with av.open(str(flight.frames)) as source:
                if lap_index == 0:
                    stream = target.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        timestamp_offset = round(lap_index * lap_s / packet.time_base)
                        packet.pts += timestamp_offset
                        packet.dts += timestamp_offset
                        packet.stream = stream
                        target.mux(packet)

    def get_pose(time_s):
        lap_index, lap_time_s = divmod(max(0, time_s - START_S), lap_s)
        pose = trajectory.interpolate_pose(START_S + lap_time_s)
        return replace(pose, lat_deg=pose.lat_deg + LAP_OFFSET_DEG * lap_index)

    return LoopedFlight(video_path, get_pose, get_run_flags(flight))


def run_soak_test(directory, duration_min=30):
    duration_min = float(duration_min)
    flight = simulate_looped_flight(directory, duration_min)
    with (
        MockAutopilot(flight.get_pose, START_S - 5) as autopilot,
        RunProcess(directory / "out", flight.video_path, "--mavlink", autopilot.url, *flight.run_flags) as run,
    ):
        process = psutil.Process(run.process.pid)
        interval_min = duration_min / 10
        for sample_number in range(1, 11):
            time.sleep(60 * interval_min)
            run.wait_for_rows("frames")  # raises if the process has failed
            print(f"minute {sample_number * interval_min:g}: {process.memory_info().rss / 1e6:.0f} MB", flush=True)
        summary = run.finish()
    print(f"{summary['animals']:,} animals, {summary['frames']}")


def measure_kill_losses(directory, kill_count=50):
    kill_count = int(kill_count)
    flight = simulate_looped_flight(directory, kill_count / 3)
    output_directory = directory / "out"
    consistency_query = "SELECT sum(count) = (SELECT count(*) FROM detections) FROM frames"
    losses_s = []
    with MockAutopilot(flight.get_pose, START_S) as autopilot:
        for _ in range(kill_count):
            start_s = time.monotonic()
            with RunProcess(output_directory, flight.video_path, "--mavlink", autopilot.url, *flight.run_flags) as run:
                run.wait_for_rows(f"frames WHERE clock_s > {start_s}")
                time.sleep(random.uniform(0.2, 3))
                kill_time_s = time.monotonic()
            with open_database(output_directory) as database:
                assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
                assert database.execute(consistency_query).fetchone()[0]
                losses_s.append(kill_time_s - database.execute("SELECT max(clock_s) FROM frames").fetchone()[0])
    summary = edgecount.report_flight(output_directory / FLIGHT_NAME).summary
    directory_count = len(list(output_directory.iterdir()))
    print(f"Time lost per kill, over {kill_count}: median {np.median(losses_s):.2f} s, maximum {max(losses_s):.3f} s")
    print(f"{directory_count} flight directory, {summary.animals:,} animals, restarts {summary.events['restart']}")


def inject_faults(directory):
    """Needs root, to mount a small tmpfs, and GStreamer for the tests' RTSP server."""
    port = find_free_port(socket.SOCK_STREAM)
    mount_point = directory / "disk"
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300m", "tmpfs", mount_point], check=True)
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", mount_point])

        def start_rtsp_server(*size_wh):
            script_path = TEST_DIRECTORY / "onboard/cameras/rtsp_server.py"
            server = subprocess.Popen(["/usr/bin/python3", script_path, *map(str, (port, *size_wh))])
            stack.callback(server.kill)
            return server

        def wait_for_geotagged_frame():
            run.wait_for_rows(f"frames WHERE count NOT NULL AND lat AND clock_s > {time.monotonic()}")

        server = start_rtsp_server(640, 480)
        autopilot = stack.enter_context(MockAutopilot())
        flags = "--mavlink", autopilot.url, "--hfov", 30, "--save-frames", "--keep-free-mb", 100
        run = stack.enter_context(RunProcess(mount_point / "out", f"rtsp://127.0.0.1:{port}/camera", *flags))
        wait_for_geotagged_frame()

        server.kill()
        time.sleep(5)
        start_rtsp_server(1280, 720)
        wait_for_geotagged_frame()

        autopilot.is_silent = True
        time.sleep(5)
        autopilot.is_silent = False
        wait_for_geotagged_frame()

        autopilot.reboot()
        wait_for_geotagged_frame()

        autopilot.clock_error_s = -500
        run.wait_for_rows("events WHERE kind = 'clock step'")

        filler_path = mount_point / "filler"
        with filler_path.open("wb", buffering=0) as filler:
            filler.write(bytes(shutil.disk_usage(mount_point).free - 50_000_000))
            run.wait_for_rows("events WHERE kind = 'disk filling'")
            wait_for_geotagged_frame()
            while not autopilot.has_status_text("disk full"):
                subprocess.run(["dd", "if=/dev/zero", "bs=64k"], stdout=filler, stderr=subprocess.DEVNULL)
                time.sleep(0.2)
        filler_path.unlink()
        wait_for_geotagged_frame()
        time.sleep(2)
        summary = run.finish()
    print(json.dumps({key: summary[key] for key in ("complete", "frames", "warnings")}, indent=1))
    messages = autopilot.get_messages("STATUSTEXT")
    print("Pilot warnings:", sorted({message.text for message in messages if message.severity == MAV_SEVERITY_WARNING}))


BENCHMARKS = {"latency": measure_latency, "soak": run_soak_test, "kills": measure_kill_losses, "faults": inject_faults}

if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        BENCHMARKS[sys.argv[1]](Path(temporary_directory), *sys.argv[2:])
