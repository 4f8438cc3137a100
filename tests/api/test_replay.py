import json
from datetime import datetime, timezone

import numpy as np
import pytest
from PIL.ExifTags import Base

import edgecount
from builders import read_csv_rows, write_image, write_video
from edgecount.simulation import write_tlog
from edgecount.storage import FlightDatabase, FrameResult, FrameRow, RunMetadata
from edgecount.structures import Detections, Pose

START_S = datetime(2026, 1, 15, 10, 30, tzinfo=timezone.utc).timestamp()


def write_flight_log(path, times_s):
    """North at 1e-4 degrees a second, climbing 1 m and turning 10 degrees a second."""
    poses = (Pose(-63.4 + 1e-4 * time_s, -57, 60 + time_s, 0, 0, (10 * time_s + 350) % 360 - 180) for time_s in times_s)
    write_tlog(path, zip((START_S + time_s for time_s in times_s), poses, strict=True))
    return path


@pytest.fixture
def log_path(tmp_path):
    return write_flight_log(tmp_path / "flight.tlog", [*np.arange(-5, 10, 0.5), *np.arange(20, 30, 0.5)])


@pytest.fixture
def run_replay(tmp_path, log_path):
    def replay_path(path, **options):
        summary = edgecount.replay(path, model="penguin", out=tmp_path / "out", **{"telemetry": log_path, **options})
        return summary, read_csv_rows(tmp_path / "out/frames.csv")

    return replay_path


def write_timed_photos(directory, hour, seconds_by_name, zone=None):
    for name, second in seconds_by_name.items():
        camera = {
            Base.DateTimeOriginal: f"2026:01:15 {hour}:{int(second):02}",
            Base.SubsecTimeOriginal: f"{second % 1:.2f}"[2:],
        }
        write_image(directory / name, camera={**camera, **({Base.OffsetTimeOriginal: zone} if zone else {})})
    return directory


def assert_poses_at_times(rows, seconds):
    for row, second in zip(rows, seconds, strict=True):
        assert float(row["lat"]) == pytest.approx(-63.4 + 1e-4 * second, abs=2e-7)
        assert float(row["height_m"]) == pytest.approx(60 + second, abs=0.002)
        assert float(row["yaw_deg"]) == pytest.approx((10 * second + 350) % 360 - 180, abs=0.02)
        assert row["time_utc"] == f"2026-01-15T10:30:{second:06.3f}Z"


@pytest.mark.parametrize(
    "hour, zone, start",
    [
        ("07:30", "-03:00", None),
        ("10:30", None, None),
        ("16:00", None, None),
        ("01:11", None, "2026-01-15T11:30:01.25+01:00"),
    ],
    ids=["stated zone", "no zone", "no zone, in India", "wrong clock"],
)
def test_photos_get_the_pose_at_their_time(tmp_path, run_replay, hour, zone, start):
    directory = write_timed_photos(
        tmp_path / "in",
        hour,
        {"DJI_9999.JPG": 1.25, "DJI_0001.JPG": 8.1, "DJI_0002.JPG": 15, "DJI_0003.JPG": 22.6},
        zone,
    )
    summary, rows = run_replay(directory, start=start)
    assert_poses_at_times([rows[0], rows[1], rows[3]], [1.25, 8.1, 22.6])
    assert (rows[2]["status"], rows[2]["count"], rows[2]["lat"], rows[2]["yaw_deg"]) == ("used", "0", "", "")
    assert summary.frames["tagged"] == 3 and any("in a gap" in warning for warning in summary.warnings)


@pytest.mark.parametrize("options, created", [({"start": "2026-01-15T10:30:00Z"}, None), ({}, "2026-01-15T10:30:00Z")])
def test_video_frames_get_their_count_and_pose(tmp_path, run_replay, colony, options, created):
    pixels, true_xy = colony
    tops = [0, 100, 200, 300]
    video = write_video(tmp_path / "a.mp4", [pixels[top : top + 400] for top in tops], [0, 100, 850, 1100], created)
    _, rows = run_replay(video, every_frame=True, **options)
    assert_poses_at_times(rows, [0, 0.1, 0.85, 1.1])
    expected = [((true_xy[:, 1] >= top) & (true_xy[:, 1] < top + 400)).sum() for top in tops]
    assert [int(row["count"]) for row in rows] == pytest.approx(expected, rel=0.05)


def test_height_and_field_of_view_set_the_scale(tmp_path, run_replay):
    directory = write_timed_photos(tmp_path / "in", "10:30", {"a.jpg": 0, "in the log's gap.jpg": 15})
    _, rows = run_replay(directory, hfov=np.degrees(2 * np.arctan(1.25 / 60)))
    for row in rows:
        assert [float(row[key]) for key in ("gsd_m", "animal_px", "zoom")] == pytest.approx([0.025, 12, 0.5])


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "is not recorded.*give --start"),
        ({"start": "2026-01-15T12:30:00Z"}, "log has positions from 2026-01-15T10:29:55"),
        ({"start": "2026-01-15"}, "expected a date and time"),
        ({"start": "10:30 or so"}, "start = 10:30 or so"),
        ({"telemetry": "none.tlog"}, "none.tlog: no such file"),
    ],
)
def test_a_video_that_cannot_be_synchronized_is_rejected_before_counting(
    tmp_path, run_replay, colony, options, message
):
    with pytest.raises(edgecount.InputError, match=message):
        run_replay(write_video(tmp_path / "a.mp4", [colony[0][:64, :64]] * 2, [0, 100]), **options)
    assert not (tmp_path / "out").exists()


def test_a_zone_is_not_guessed_when_two_fit(tmp_path, run_replay):
    with pytest.raises(edgecount.InputError, match="several time zones"):
        run_replay(
            write_timed_photos(tmp_path / "in", "10:30", {"a.jpg": 5}),
            telemetry=write_flight_log(tmp_path / "long.tlog", range(0, 4000, 2)),
        )


FLIGHT_SETTINGS = {"mount_roll": 5.0, "mount_pitch": -60.0, "mount_yaw": 90.0, "gimbal": False, "marine": True}
DEFAULT_SETTINGS = {"mount_roll": 0.0, "mount_pitch": -90.0, "mount_yaw": 0.0, "gimbal": True, "marine": False}


@pytest.mark.parametrize("interface", ["omitted", "python", "flags", "config"])
def test_an_explicit_default_overrides_the_setting_of_the_flight(tmp_path, run_cli, interface):
    flight = tmp_path / "flight-0001"
    output_directory = tmp_path / "out"
    write_image(flight / "photos/a.jpg")
    settings = {"hfov": 60, "animal_px": None, "gsd_cm": None, "min_height": None, "system_id": None, **FLIGHT_SETTINGS}
    metadata = RunMetadata(command="run", settings=settings)
    with FlightDatabase.create(flight / "flight.db", ("sheep",), metadata) as database:
        database.add_frame(FrameResult(FrameRow(0, "photos/a.jpg", "used", 0), Detections.from_arrays()))
        database.commit()
    (labels := tmp_path / "labels.csv").write_text("image,x,y\na.jpg,10,10\n")
    (config := tmp_path / "options.yaml").write_text(json.dumps(DEFAULT_SETTINGS))
    flags = ["--mount-roll", 0, "--mount-pitch", -90, "--mount-yaw", 0, "--gimbal", "--no-marine"]
    if interface == "python":
        edgecount.replay(flight, labels=labels, out=output_directory, **DEFAULT_SETTINGS)
    else:
        options = {"omitted": [], "flags": flags, "config": ["--config", config]}[interface]
        assert run_cli("replay", flight, "--labels", labels, "--out", output_directory, *options)[0] == 0
    actual = json.loads((output_directory / "summary.json").read_text())["settings"]
    expected = FLIGHT_SETTINGS if interface == "omitted" else DEFAULT_SETTINGS
    assert {name: actual[name] for name in expected} == expected and actual["hfov"] == 60


def test_options_that_have_no_effect_are_reported(tmp_path, run_cli):
    photo_path = write_image(tmp_path / "a.jpg")
    (labels := tmp_path / "labels.csv").write_text("image,x,y\na.jpg,10,10\n")
    flags = ["--labels", labels, "--scout", "penguin", "--system-id", 2]
    status, _, stderr = run_cli("replay", photo_path, *flags, "--out", tmp_path / "out")
    assert status == 0 and "--scout has no effect" in stderr and "--system-id has no effect" in stderr
    assert "--backend" not in stderr
