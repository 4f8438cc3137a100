from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from pymavlink.dialects.v20 import ardupilotmega as mavlink

import edgecount
from autopilot import START_S
from builders import read_csv_rows, write_video
from edgecount.onboard.mavlink import playback
from edgecount.simulation.recording import write_tlog
from edgecount.structures import Pose


@pytest.fixture
def log_path(tmp_path):
    """One minute of flight in which the latitude grows by 1e-5° a second."""
    samples = ((START_S + step / 10, Pose(10 + 1e-6 * step, 20, 60, 0, 0, 0)) for step in range(600))
    write_tlog(tmp_path / "flight.tlog", samples)
    return tmp_path / "flight.tlog"


def test_playback_waits_until_ready_and_then_keeps_the_recorded_intervals(log_path, monkeypatch):
    state = SimpleNamespace(now_s=0, is_ready=False)
    monkeypatch.setattr(playback, "time", SimpleNamespace(sleep=lambda _: None, monotonic=lambda: state.now_s))
    port = playback.PlaybackPort(log_path, START_S + 30, lambda: state.is_ready)

    def read_times_s(now_s):
        state.now_s = now_s
        messages = mavlink.MAVLink(None).parse_buffer(port.read()) or ()
        return [message.time_unix_usec / 1e6 - START_S for message in messages if message.get_type() == "SYSTEM_TIME"]

    assert read_times_s(100) == []
    state.is_ready = True
    assert read_times_s(200) == [28]
    assert read_times_s(200.25) == pytest.approx([28.1, 28.2])


def test_rehearsal_gives_each_frame_the_logged_pose(tmp_path, log_path, hover_image, monkeypatch):
    monkeypatch.setattr(playback, "_LEAD_S", 1)
    write_video(tmp_path / "a.mp4", [hover_image] * 5, range(0, 1000, 200))
    options = {"record_only": True, "page": False, "hfov": 15, "min_height": 15, "mavlink": str(log_path)}
    start = datetime.fromtimestamp(START_S + 30, timezone.utc)
    (directory,) = edgecount.run(tmp_path / "a.mp4", out=tmp_path / "out", start=start, **options)
    rows = read_csv_rows(directory / "frames.csv")
    assert any((directory / "frames").glob("*.jpg"))  # --min-height saves none unless the log is armed
    for row in rows:
        assert float(row["lat"]) == pytest.approx(10 + 1e-5 * (30 + float(row["video_s"])), abs=2e-6)


@pytest.mark.parametrize(
    "log_name, start, message",
    [
        ("flight.tlog", None, "needs a video file as --source, and --start"),
        ("flight.tlog", "2020-01-01T00:00:00Z", "is outside .* which spans 2026-01-15"),
        ("missing.tlog", "2020-01-01T00:00:00Z", "no such file"),
    ],
)
def test_rehearsal_that_cannot_be_synchronized_is_rejected(tmp_path, log_path, hover_video, log_name, start, message):
    options = {"record_only": True, "mavlink": str(tmp_path / log_name), "start": start}
    with pytest.raises(edgecount.InputError, match=message):
        edgecount.run(hover_video.path, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
