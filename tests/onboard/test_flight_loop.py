"""End-to-end flights against a mock autopilot."""

import io
import json
import os
import re
import socket
import threading
import time
from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

import edgecount
from autopilot import START_S, MockAutopilot, RunProcess, RunThread, get_hover_pose, get_northbound_pose, wait_until
from builders import read_csv_rows, write_video
from edgecount.detection import Detector
from edgecount.onboard.health import monitor
from edgecount.simulation import write_photo
from edgecount.telemetry import read_log


def test_live_census_matches_replay_and_ground_truth(tmp_path):
    flight = edgecount.simulate_flight(
        tmp_path / "flight", video=True, width_px=480, height_px=360, lines=2, line_length=1.5, speed=10
    )
    true_trajectory = read_log(flight.telemetry)
    options = {"model": "penguin", "hfov": flight.hfov, "start": flight.start}
    with (
        MockAutopilot(true_trajectory.interpolate_pose, START_S - 3) as autopilot,
        RunThread(tmp_path / "out", flight.frames, mavlink=autopilot.url, **options) as run,
    ):
        live = run.finish(should_stop=False)
        wait_until(lambda: autopilot.get_messages("NAMED_VALUE_FLOAT")[-1].value == live["animals"], 5)
    directory = tmp_path / "out/flight-0001"
    video_replay = edgecount.replay(flight.frames, out=tmp_path / "a", telemetry=flight.telemetry, **options)
    keyframe_replay = edgecount.replay(directory, model="penguin", out=tmp_path / "b")
    assert live["animals"] == pytest.approx(flight.animals, rel=0.03)
    assert live["animals"] == pytest.approx(video_replay.animals, rel=0.01)
    assert live["animals"] == pytest.approx(keyframe_replay.animals, rel=0.01)
    assert keyframe_replay.frames["used"] == live["frames"]["used"] and not live["events"]

    # Each frame has the pose at its exposure time, according to both the true log and the recorded log.
    for trajectory in (true_trajectory, read_log(directory / "flight.tlog")):
        for row in read_csv_rows(directory / "frames.csv")[::10]:
            expected_pose = trajectory.interpolate_pose(START_S + float(row["video_s"]))
            assert float(row["lat"]) == pytest.approx(expected_pose.lat_deg, abs=6e-6)
    tracks_with_thumbnails = "SELECT identity FROM sightings JOIN pictures USING (detection)"
    assert run.query_value(f"SELECT count(*) FROM animals WHERE identity NOT IN ({tracks_with_thumbnails})") == 0
    assert Image.open(io.BytesIO(run.query_value("SELECT jpeg FROM pictures"))).size == (32, 32)
    assert not (directory / "flight.db-wal").exists() and (directory / "report.html").exists()

    population = edgecount.estimate_population(directory, area_km2=1, max_bank=90)
    assert len(population.transects) == 2 and population.estimates[0].count > 0.7 * live["animals"]
    with edgecount.open_review(directory) as review, urlopen(review.url) as page:
        assert page.status == 200 and review.get_metrics().species["penguin"].model_count == live["animals"]

    # edgecount sends only status and stream requests, never a flight command.
    times_s, messages = zip(*autopilot.received_messages, strict=True)
    expected_types = {"HEARTBEAT", "TIMESYNC", "COMMAND_LONG", "NAMED_VALUE_FLOAT", "STATUSTEXT"}
    assert {message.get_type() for message in messages} == expected_types
    assert {(request.command, request.target_system) for request in autopilot.get_messages("COMMAND_LONG")} == {
        (511, 7)
    }
    for heartbeat in autopilot.get_messages("HEARTBEAT")[1:]:
        assert (heartbeat.get_srcSystem(), heartbeat.get_srcComponent(), heartbeat.type) == (7, 191, 18)
    assert {message.name for message in autopilot.get_messages("NAMED_VALUE_FLOAT")} == {"ANIMALS"}
    assert sum(len(message.get_msgbuf()) for message in messages) / (times_s[-1] - times_s[0]) < 200


def test_flight_is_readable_after_sigkill_and_resumes_its_census(tmp_path, hover_video, run_cli):
    output_directory = tmp_path / "out"
    directory = output_directory / "flight-0001"
    with MockAutopilot(get_hover_pose) as autopilot:
        with RunProcess(output_directory, hover_video.path, "--mavlink", autopilot.url, "--gsd-cm", 5) as run:
            published_count = wait_until(
                lambda: sum(message.value for message in autopilot.get_messages("NAMED_VALUE_FLOAT")[-1:])
            )
            with urlopen(re.search(r"Live page: (\S+)", run.log_path.read_text())[1] + "state") as response:
                state = json.load(response)
            assert state["flight_name"] == "flight-0001" and state["frame"]["detections_xy"]
            assert dict(state["totals"])["penguin"] == pytest.approx(published_count, rel=0.03)
            exit_status, _, error = run_cli("report", directory)
            assert exit_status == 2 and "still writing" in error
        assert run_cli("report", directory)[0] == 0
        interrupted = json.loads((directory / "summary.json").read_text())
        assert not interrupted["complete"] and interrupted["animals"] == pytest.approx(published_count, rel=0.03)
        with edgecount.open_review(directory) as review:
            assert review.get_metrics().species["penguin"].model_count == interrupted["animals"]

        with RunThread(output_directory, hover_video.path, mavlink=autopilot.url, gsd_cm=5) as run:
            run.wait_for_rows(f"frames WHERE census NOT NULL AND frame > {sum(interrupted['frames'].values()) + 3}")
            resumed = run.finish()
        assert resumed["complete"] and resumed["events"]["restart"]["count"] == 1
        assert resumed["animals"] == pytest.approx(hover_video.animal_count, rel=0.05)  # not counted twice

        with RunThread(output_directory, hover_video.path, mavlink=autopilot.url, gsd_cm=5) as run:
            run.wait_for_rows("frames", flight_number=2)
    assert sorted(path.name for path in output_directory.iterdir()) == ["flight-0001", "flight-0002"]


def test_link_faults_are_logged_and_landing_ends_the_flight(tmp_path, hover_video, monkeypatch):
    monkeypatch.setattr(monitor, "_LANDING_DELAY_S", 5)  # 25 frames
    directory = tmp_path / "out/flight-0001"
    with (
        MockAutopilot(get_hover_pose) as autopilot,
        RunThread(tmp_path / "out", hover_video.path, mavlink=autopilot.url, gsd_cm=5, min_height=20) as run,
    ):
        run.wait_for_rows("frames WHERE count AND lat")
        autopilot.has_fix = False
        autopilot.clock_error_s = 3600
        run.wait_for_rows("events WHERE kind = 'clock step'")
        wait_until(lambda: autopilot.has_status_text("GPS lost"))
        autopilot.has_fix = True
        autopilot.is_silent = True
        run.wait_for_rows("events WHERE kind = 'link lost'")
        run.wait_for_rows("frames WHERE count AND lat IS NULL")
        autopilot.reboot()
        autopilot.is_silent = False
        reboot_frame = "SELECT frame FROM events WHERE kind = 'autopilot reboot'"
        run.wait_for_rows(f"frames WHERE count AND lat AND frame > 10 + ({reboot_frame})")
        autopilot.is_armed = False
        wait_until((directory / "summary.json").exists)
        autopilot.is_armed = True
        run.wait_for_rows("frames WHERE count", flight_number=2)
        assert run.finish()["events"] == {}
    summary = json.loads((directory / "summary.json").read_text())
    assert summary["complete"] and summary["animals"] == pytest.approx(hover_video.animal_count, rel=0.05)
    assert summary["events"].keys() == {"GPS lost", "clock step", "link lost", "autopilot reboot", "paused"}
    assert any(warning.startswith("Link lost, once, for") for warning in summary["warnings"])
    assert {row["status"] for row in read_csv_rows(directory / "frames.csv")[-20:]} == {"skipped"}


def test_service_counts_without_autopilot_and_fails_blank_frames(tmp_path, hover_image):
    video_path = write_video(
        tmp_path / "a.mp4", [hover_image] * 5 + [np.zeros_like(hover_image)] * 5, range(0, 3000, 300)
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := f"\0edgecount-test-{os.getpid()}")
        environment = {**os.environ, "NOTIFY_SOCKET": f"@{address[1:]}", "WATCHDOG_USEC": "60000000"}
        with RunProcess(tmp_path / "out", video_path, env=environment) as run:
            notifications = systemd.recv(100), systemd.recv(100)
            summary = run.finish(should_stop=False)
    assert notifications[0].startswith(b"READY=1") and notifications[1] == b"WATCHDOG=1"
    assert summary["animals"] > 50 and summary["frames"]["tagged"] == 0 and "camera blank" in summary["events"]
    blank_rows = read_csv_rows(tmp_path / "out/flight-0001/frames.csv")[5:]
    assert {(row["status"], row["count"]) for row in blank_rows} <= {("failed", ""), ("dropped", "")}


def test_detector_error_fails_the_frame_without_a_blank_camera_event(tmp_path, hover_image, monkeypatch, run_cli):
    def raise_overflow(*_):
        raise edgecount.InputError("model output is not finite")

    monkeypatch.setattr(Detector, "detect", raise_overflow)
    video_path = write_video(tmp_path / "a.mp4", [hover_image] * 3, range(0, 900, 300))
    options = "--source", video_path, "--model", "penguin", "--gsd-cm", 5, "--out", tmp_path / "out", "--no-page"
    _, _, error = run_cli("run", *options)
    summary = json.loads((tmp_path / "out/flight-0001/summary.json").read_text())
    assert summary["frames"]["failed"] and not summary["frames"]["used"] and "camera blank" not in summary["events"]
    assert "model output is not finite" in error


def test_hung_detector_stops_the_watchdog_notifications(tmp_path, hover_video, monkeypatch):
    notifications = []
    blocked_event = threading.Event()
    release_event = threading.Event()
    detect = Detector.detect

    def detect_when_released(*arguments):
        blocked_event.set()
        release_event.wait()
        return detect(*arguments)

    monkeypatch.setattr(Detector, "detect", detect_when_released)
    monkeypatch.setattr(monitor, "notify_systemd", notifications.append)
    with RunThread(tmp_path / "out", hover_video.path, gsd_cm=5):
        try:
            assert blocked_event.wait(60)
            notification_count = len(notifications)
            time.sleep(1.2)  # two health check intervals
            assert len(notifications) == notification_count
        finally:
            release_event.set()
        wait_until(lambda: len(notifications) > notification_count)


def test_record_only_flight_is_counted_by_replay(tmp_path, hover_video):
    with (
        MockAutopilot(get_hover_pose) as autopilot,
        RunThread(tmp_path / "out", hover_video.path, None, mavlink=autopilot.url, record_only=True, hfov=15) as run,
    ):
        run.wait_for_rows("frames WHERE frame > 10")
        assert run.finish()["animals"] is None
    (tmp_path / "out/flight-0001").rename(tmp_path / "moved")
    summary = edgecount.replay(tmp_path / "moved", model="penguin", out=tmp_path / "counted")
    assert summary.animals == pytest.approx(hover_video.animal_count, rel=0.05) and summary.settings["hfov"] == 15
    assert summary.frames["tagged"] == summary.frames["used"] == len(list((tmp_path / "moved/frames").iterdir()))


def test_late_and_partially_written_photos_are_matched_to_their_triggers(tmp_path, colony):
    (download_directory := tmp_path / "downloads").mkdir()
    directory = tmp_path / "out/flight-0001"
    with (
        MockAutopilot() as autopilot,
        RunThread(tmp_path / "out", download_directory, mavlink=autopilot.url, hfov=15) as run,
    ):
        run.wait_for_rows("run")
        triggers_s = []
        for interval_s in (0.6, 0.6, 0.9, 0.6, 0.6):
            time.sleep(interval_s)
            triggers_s.append(autopilot.send_trigger())
        del triggers_s[1]  # the camera missed this trigger
        for index, time_s in enumerate(triggers_s):
            camera_time_s = time_s + 4321.3
            write_photo(tmp_path / "complete.jpg", colony[0][40 * index :][:240, 300:620], camera_time_s)
            content = (tmp_path / "complete.jpg").read_bytes()
            with (download_directory / "capture.jpg").open("wb", buffering=0) as file:  # overwrites the previous photo
                file.write(content[: len(content) // 2])
                time.sleep(1 if index == 2 else 0)
                file.write(content[len(content) // 2 :])
            wait_until(lambda count=index + 1: len(list(directory.glob("photos/capture-*.jpg"))) == count)
        run.wait_for_rows("frames WHERE frame = 3")
        summary = run.finish()
    rows = read_csv_rows(directory / "frames.csv")
    assert [row["status"] for row in rows] == ["used"] * 4
    expected_lats_deg = [get_northbound_pose(time_s).lat_deg for time_s in triggers_s]
    assert [float(row["lat"]) for row in rows] == pytest.approx(expected_lats_deg, abs=4e-6)

    with RunThread(tmp_path / "out", download_directory) as run:  # the remaining photo belongs to the first flight
        run.wait_for_rows("run", flight_number=2)
        time.sleep(1.5)
        assert run.finish()["frames"]["used"] == 0
    assert edgecount.replay(directory, model="penguin", out=tmp_path / "replay").animals == summary["animals"]


def test_photos_queued_at_a_power_cut_get_their_poses_from_the_log(tmp_path, colony):
    (download_directory := tmp_path / "downloads").mkdir()
    with (
        MockAutopilot() as autopilot,
        RunProcess(tmp_path / "out", download_directory, "--mavlink", autopilot.url, "--hfov", 15) as run,
    ):
        run.wait_for_rows("run")
        time.sleep(0.5)
        write_photo(download_directory / "a.jpg", colony[0][:240, 300:620], first_s := autopilot.now_s)
        run.wait_for_rows("frames")
    write_photo(tmp_path / "out/flight-0001/photos/b.jpg", colony[0][20:260, 300:620], first_s + 0.25)
    edgecount.replay(tmp_path / "out/flight-0001", model="penguin", out=tmp_path / "replay")
    lats_deg = [float(row["lat"]) for row in read_csv_rows(tmp_path / "replay/frames.csv")]
    expected_lats_deg = [get_northbound_pose(first_s + delay_s).lat_deg for delay_s in (0, 0.25)]
    assert lats_deg == pytest.approx(expected_lats_deg, abs=4e-6)


def test_gap_between_footprints_warns_the_pilot(tmp_path, hover_video):
    def get_fast_pose(time_s):
        return replace(get_northbound_pose(time_s), lat_deg=-63.4 + 2e-3 * (time_s - START_S))

    with (
        MockAutopilot(get_fast_pose) as autopilot,
        RunThread(tmp_path / "out", hover_video.path, mavlink=autopilot.url, hfov=15) as run,
    ):
        wait_until(lambda: autopilot.has_status_text("ground uncovered"))
        assert "ground uncovered" in run.finish()["events"]
