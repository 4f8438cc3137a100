import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import edgecount
from autopilot import START_S, MockAutopilot, get_hover_pose
from builders import read_csv_rows, write_video
from edgecount.onboard.flight_directory import ResumeState

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STATE = ResumeState(50, "a", 50, 400, 1.8e9, True)
STATE_WITHOUT_UTC = replace(STATE, autopilot_boot_utc_s=None)


@pytest.mark.parametrize(
    "state, changes, expected_s",
    [
        (STATE, {"monotonic_s": 53}, 3),
        (STATE, {"monotonic_s": 5000}, None),
        (STATE, {"boot_id": "b", "monotonic_s": 20, "autopilot_uptime_s": 440}, 40),
        (STATE, {"boot_id": "b", "autopilot_uptime_s": 440, "autopilot_boot_utc_s": 1.8e9 + 900}, None),
        (STATE, {"boot_id": "b", "autopilot_uptime_s": None, "autopilot_boot_utc_s": None}, None),
        (STATE_WITHOUT_UTC, {"boot_id": "b", "autopilot_uptime_s": 440}, 40),
        (STATE_WITHOUT_UTC, {"boot_id": "b", "autopilot_uptime_s": 440, "is_armed": False}, None),
    ],
    ids=["crash", "hours later", "brown-out", "new battery", "no autopilot", "no GPS time", "no GPS time, landed"],
)
def test_downtime_is_known_only_within_one_flight(state, changes, expected_s):
    assert state.compute_downtime_s(replace(state, **changes)) == expected_s


@pytest.fixture
def interrupted_flight(tmp_path):
    """A `run` of version 0.2.0 over 156 generated birds, killed after 9 frames. Its commits are in flight.db-wal."""
    shutil.unpack_archive(STORED_DIRECTORY / "interrupted-run-2.zip", tmp_path / "out")
    return tmp_path / "out/flight-0001"


def restart_run(directory, colony, monkeypatch):
    """Repeat the sample's command on a rebooted host, 30 s after its start, with the same autopilot."""
    monkeypatch.chdir(directory)  # the stored --source is relative
    write_video(directory / "hover.mp4", [colony[0][:180, 300:540]] * 16, range(0, 3200, 200))
    options = {"model": STORED_DIRECTORY / "model-1.onnx", "backend": "onnxruntime", "hfov": 11.4, "page": False}
    with MockAutopilot(get_hover_pose, START_S + 30, uptime_s=130) as autopilot:
        [summary] = edgecount.run("hover.mp4", out="out", mavlink=autopilot.url, **options).values()
    return summary


def test_stored_interrupted_run_is_reported(interrupted_flight):
    summary = edgecount.report_flight(interrupted_flight).summary
    assert (summary.complete, summary.frames["used"], summary.detections, summary.animals) == (False, 3, 462, 154)


def test_stored_interrupted_run_is_resumed_and_completed(tmp_path, interrupted_flight, colony, monkeypatch):
    with closing(sqlite3.connect(interrupted_flight / "flight.db")) as database, database:  # passes the version check
        database.execute("UPDATE run SET value = ? WHERE key = 'version'", [json.dumps(edgecount.__version__)])
    summary = restart_run(tmp_path, colony, monkeypatch)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["flight-0001"]
    assert summary.complete and summary.events["restart"]["count"] == 1 and summary.events["restart"]["seconds"] > 28
    assert summary.frames["used"] > 3 and summary.animals == pytest.approx(156, rel=0.02)  # not counted twice
    rows = read_csv_rows(interrupted_flight / "frames.csv")
    assert [row["count"] for row in rows[:9:4]] == ["154"] * 3 and float(rows[-1]["video_s"]) == 3


def test_interrupted_run_of_another_version_is_not_resumed(tmp_path, interrupted_flight, colony, monkeypatch):
    assert "restart" not in restart_run(tmp_path, colony, monkeypatch).events
    assert (tmp_path / "out/flight-0002/summary.json").exists()
    assert edgecount.report_flight(interrupted_flight).summary.frames["used"] == 3
