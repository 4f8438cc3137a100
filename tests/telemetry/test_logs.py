import json
from datetime import datetime

import numpy as np
import pytest

from builders import read_csv_rows
from edgecount.telemetry.logs import read_log
from edgecount.utils import InputError

CSV_TEXT = "time_utc,lat,lon,relative_alt_m,yaw_deg\n2026-01-15T10:30:00Z,-63.4,-57.25,60.5,10\n"
CSV_TEXT += "2026-01-15T10:30:01.5Z,-63.5,-57.25,61,20\n"


@pytest.fixture
def read_content(tmp_path):
    def read_content(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(tmp_path / name)

    return read_content


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        "\ufeffFlight 3\r\n" + CSV_TEXT.replace(",", ";").replace(".", ",").replace("\n", "\r\n").upper(),
        CSV_TEXT.replace("T10:30", " 07:30").replace("Z", "-03:00"),
        CSV_TEXT.replace("2026-01-15T10:30:00Z", "1768473000000").replace("2026-01-15T10:30:01.5Z", "1768473001500"),
    ],
    ids=["clean", "excel", "zone", "unix"],
)
def test_csv_dialects_and_time_formats_give_the_same_pose(read_content, text):
    pose = read_content("log.CSV", text).interpolate_pose(1768473000.75)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m, pose.yaw_deg) == pytest.approx((-63.45, -57.25, 60.75, 15))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", CSV_TEXT.replace("2026-01-15T10:30:00Z", "01/02/2026 10:30"), "line 2: time = '01/02/2026 10:30'"),
        ("a.csv", CSV_TEXT.replace("-63.4", "-634000000"), "line 2: .* is out of range"),
        ("a.csv", "time,lat,lon\n1.5,1,1", "belong in a time_s column"),
        ("a.bin", b"", "a.bin"),
        ("a.bin", np.random.default_rng(0).bytes(9999), "a.bin"),
        ("a.ulg", b"ULog", "not a readable PX4 log"),
        ("a.srt", "1\n00:00:00,000 --> 00:00:01,000\nHello", "contain no position"),
        ("a.gpx", "", "unsupported log format"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_invalid_log_raises_a_specific_error(read_content, name, content, message):
    with pytest.raises(InputError, match=message):
        read_content(name, content)


@pytest.mark.parametrize(
    "text",
    [
        "[latitude: 1.5] [longitude: 2.5] [rel_alt: 40.5 abs_alt: 99.0] [gb_yaw: 30.0 gb_pitch: -80.0 gb_roll: 0.0]",
        "GPS (2.5, 1.5, 15), D 9.1m, H 40.50m, H.S 1.1m/s, F.PRY (1.0°, 2.0°, 3.0°), G.PRY (-80.0°, 0.0°, 30.0°)",
    ],
)
def test_subtitles_give_position_and_gimbal_angles(read_content, text):
    trajectory = read_content("a.SRT", f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n")
    pose = trajectory.interpolate_pose(1)
    assert not trajectory.is_utc and (pose.lat_deg, pose.lon_deg, pose.height_m) == (1.5, 2.5, 40.5)
    assert pose.gimbal_deg == pytest.approx((0, -80, 30))


@pytest.mark.parametrize(
    "directory, leap_offset_s",
    [("dataflash/copter-3.3", 1), ("dataflash/copter-4.1-on-ground", 0), ("ulog/px4-mission", 0)],
)
def test_command_converts_real_binary_logs_to_csv(run_cli, real_data_directory, tmp_path, directory, leap_offset_s):
    """pymavlink's times are 1 s early in 2015, since it applies the current leap second count."""
    expected = json.loads((real_data_directory / "flights" / directory / "expected.json").read_text())
    log_path = real_data_directory / "flights" / directory / expected["file"]
    exit_status, output, _ = run_cli("telemetry", log_path, "--out", tmp_path / "a.csv", "--json")
    statistics = json.loads(output)
    trajectory = read_log(tmp_path / "a.csv")
    assert exit_status == 0
    assert statistics["fixes"] == len(read_csv_rows(tmp_path / "a.csv")) == expected["position_fixes"]
    assert [statistics[key] for key in ("north_m", "east_m")] == pytest.approx(
        [expected["extent"][key] for key in ("north_m", "east_m")], abs=0.4
    )
    assert (tmp_path / "a.png").exists()
    for sample in expected["samples"]:
        pose = trajectory.interpolate_pose(datetime.fromisoformat(sample["utc"]).timestamp() + leap_offset_s)
        assert (pose.lat_deg, pose.lon_deg) == pytest.approx((sample["lat"], sample["lon"]), abs=5e-6)
        assert pose.relative_alt_m == pytest.approx(sample["rel_alt_m"], abs=0.1)
        assert (pose.roll_deg, pose.pitch_deg, pose.yaw_deg % 360) == pytest.approx(
            (sample["roll_deg"], sample["pitch_deg"], sample["yaw_deg"] % 360), abs=3
        )
        assert pose.height_source == "home" or "3.3" not in directory


def test_real_subtitles_match_the_reference_positions(real_data_directory):
    directory = real_data_directory / "flights/dji-srt"
    for name, expected in json.loads((directory / "expected.json").read_text())["files"].items():
        if not (fix_count := expected.get("position_fixes", expected["cues"])):
            with pytest.raises(InputError, match="contain no position"):
                read_log(directory / name)
            continue
        trajectory = read_log(directory / name)
        assert len(trajectory.fixes) == fix_count
        for sample in expected["samples"]:
            pose = trajectory.interpolate_pose(
                np.dot([float(part) for part in sample["cue_start"].replace(",", ".").split(":")], (3600, 60, 1))
            )
            assert (pose.lat_deg, pose.lon_deg, pose.height_m) == pytest.approx(
                (sample["lat"], sample["lon"], sample["rel_alt_m"]), abs=1e-9
            )
