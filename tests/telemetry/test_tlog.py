import json
from datetime import datetime

import numpy as np
import pytest
from pymavlink.dialects.v10 import common as v1
from pymavlink.dialects.v20 import ardupilotmega, common as v2
from scipy.spatial.transform import Rotation

from edgecount.telemetry import read_tlog
from edgecount.utils import InputError

START_S = 1_768_473_000


def build_log(
    times_s,
    boot_time_s=START_S - 100,
    system=1,
    dialect=v2,
    gps_error_s=0.0,
    recorder_error_s=0.0,
    fix_type=3,
    is_signed=False,
):
    """Return a tlog in which the height in metres equals the true time minus START_S, in seconds."""
    codec = dialect.MAVLink(None, system, 1)
    rng = np.random.default_rng(0)
    log = b""
    if is_signed:
        codec.signing.secret_key = bytes(32)
        codec.signing.sign_outgoing = True
    for elapsed_s in times_s:
        boot_ms = round(1000 * (START_S + elapsed_s - boot_time_s))
        messages = [
            codec.gps_raw_int_encode(0, fix_type, 0, 0, 0, 0, 0, 0, 0, 9),
            codec.global_position_int_encode(boot_ms, -634000000, -570000000, 0, round(1000 * elapsed_s), 0, 0, 0, 0),
            codec.attitude_encode(boot_ms, 0, 0, 0.5, 0, 0, 0),
            codec.vfr_hud_encode(1, 1, 1, 1, 1, 1),
        ]
        if gps_error_s is not None:
            messages.append(codec.system_time_encode(round(1e6 * (START_S + elapsed_s + gps_error_s)), boot_ms))
        for message in messages:
            recorded_s = START_S + elapsed_s + recorder_error_s + rng.exponential(0.2)
            log += round(1e6 * recorded_s).to_bytes(8, "big") + message.pack(codec)
    return log


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, **options):
        (tmp_path / "a.tlog").write_bytes(content)
        return read_tlog(tmp_path / "a.tlog", **options)

    return read_content


@pytest.mark.parametrize(
    "log",
    [
        build_log(range(60), recorder_error_s=-86400),
        build_log(range(60), dialect=v1, gps_error_s=None),
        build_log(range(60), gps_error_s=28e9),
        build_log(range(60), gps_error_s=-START_S),
        build_log(range(60), is_signed=True),
        build_log(range(20), dialect=v1) + b"\xfe\xfd damage" * 99 + build_log(range(20, 60))[:-9],
        build_log(range(20)) + build_log(range(30, 60), boot_time_s=START_S + 25, recorder_error_s=-523),
    ],
    ids=[
        "wrong recorder clock",
        "no system time",
        "year 2900",
        "year 1970",
        "signed",
        "mixed versions and corrupt data",
        "reboot",
    ],
)
def test_fix_times_are_correct_despite_clock_faults(read_content, log):
    trajectory = read_content(log)
    for elapsed_s in (10.25, 40.75):
        pose = trajectory.interpolate_pose(START_S + elapsed_s)
        assert pose.height_m == pytest.approx(elapsed_s, abs=0.02)
        assert (pose.lat_deg, pose.lon_deg, pose.yaw_deg) == pytest.approx((-63.4, -57, np.degrees(0.5)))


def test_positions_without_gps_fix_are_excluded(read_content):
    trajectory = read_content(build_log(range(10)) + build_log(range(10, 20), fix_type=1) + build_log(range(20, 30)))
    assert [trajectory.contains_times(START_S + elapsed_s) for elapsed_s in (5, 15, 25)] == [True, False, True]


def test_overlapping_time_ranges_are_excluded(read_content):
    trajectory = read_content(
        build_log(range(60), gps_error_s=None) + build_log(range(60, 120), gps_error_s=None, recorder_error_s=-30)
    )
    assert [trajectory.contains_times(START_S + elapsed_s) for elapsed_s in (10, 45, 80)] == [True, False, True]


def pack_messages(elapsed_s, *encoders, component=1):
    codec = ardupilotmega.MAVLink(None, 1, component)
    return b"".join(
        round(1e6 * (START_S + elapsed_s)).to_bytes(8, "big") + encode(codec).pack(codec) for encode in encoders
    )


@pytest.mark.parametrize("flags, yaw_deg", [(0, 20 + 28.648), (16, 20), (32 + 16, 20 + 28.648), (64, 20)])
def test_gimbal_yaw_is_converted_to_earth_frame_by_its_flags(read_content, flags, yaw_deg):
    wxyz = np.roll(Rotation.from_euler("ZYX", [20, -80, 0], degrees=True).as_quat(), 1)

    def encode_status(codec):
        return codec.gimbal_device_attitude_status_encode(0, 0, 7, flags, wxyz, 0, 0, 0, 0)

    trajectory = read_content(
        b"".join(
            build_log([elapsed_s]) + pack_messages(elapsed_s, encode_status, component=154) for elapsed_s in range(9)
        )
    )
    assert trajectory.interpolate_pose(START_S + 4).gimbal_deg == pytest.approx((0, -80, yaw_deg), abs=0.01)


def test_rangefinder_terrain_and_triggers_are_read(read_content):
    encoders = [
        lambda codec: codec.distance_sensor_encode(0, 20, 5000, 4200, 0, 0, 25, 0),
        lambda codec: codec.distance_sensor_encode(0, 20, 5000, 300, 0, 1, 0, 0),  # faces forward
        lambda codec: codec.terrain_report_encode(0, 0, 100, 0, 33, 0, 0),
        lambda codec: codec.mount_status_encode(0, 0, 0, 0, 0),
    ]
    boot_time_trigger = pack_messages(8.4, lambda codec: codec.camera_trigger_encode(108_250_000, 1))
    unix_time_trigger = pack_messages(8.9, lambda codec: codec.camera_trigger_encode(round(1e6 * (START_S + 8.75)), 2))
    trajectory = read_content(
        b"".join(build_log([elapsed_s]) + pack_messages(elapsed_s, *encoders) for elapsed_s in range(9))
        + boot_time_trigger
        + unix_time_trigger
    )
    pose = trajectory.interpolate_pose(START_S + 4)
    assert (pose.height_m, pose.height_source, pose.gimbal_deg) == (42, "rangefinder", None)
    assert trajectory.terrain[0, 1] == 33
    assert trajectory.triggers[:, 0] - START_S == pytest.approx([8.25, 8.75], abs=0.002)


def test_log_with_two_aircraft_requires_system_id(read_content):
    log = build_log(range(10), system=2) + build_log(range(50, 60), system=7)
    with pytest.raises(InputError, match="aircraft 2, 7; choose with --system-id"):
        read_content(log)
    assert read_content(log, system_id=7).time_range_s == pytest.approx((START_S + 50, START_S + 59))


@pytest.mark.parametrize("content", [b"", b"text", np.random.default_rng(0).bytes(200_000)], ids=len)
def test_file_without_mavlink_packets_is_rejected(read_content, content):
    with pytest.raises(InputError, match="contains no GPS position"):
        read_content(content)


@pytest.mark.parametrize(
    "name", ["copter-2013", "copter-mixed-v1-v2", "copter-mount", "copter-reboots", "plane-clock-offset", "plane-sitl"]
)
def test_real_logs_agree_with_pymavlink(real_data_directory, name):
    directory = real_data_directory / "flights" / "tlog" / name
    expected = json.loads((directory / "expected.json").read_text())
    trajectory = read_tlog(directory / expected["file"])
    assert len(trajectory.fixes) == pytest.approx(expected["position_fixes"], rel=0.02)
    uses_recorder_clock = name in ("copter-2013", "plane-sitl")
    for sample in expected["samples"]:
        time_s = datetime.fromisoformat(sample["utc" if uses_recorder_clock else "utc_vehicle"]).timestamp()
        fix = trajectory.fixes[
            (np.abs(trajectory.fixes[:, 1:4] - [sample["lat"], sample["lon"], sample["rel_alt_m"]]) < 1e-6).all(axis=1)
        ]
        tolerance_s = 1.0 if uses_recorder_clock else 0.1  # the recorder's time includes the transmission delay
        assert np.abs(fix[:, 0] - time_s).min() < tolerance_s


def test_real_servo_gimbal_is_steady_in_the_earth_frame(real_data_directory):
    """The airframe's roll and pitch each span 48° in this log, and the servos cancel them."""
    trajectory = read_tlog(real_data_directory / "flights/tlog/copter-mount/flight.tlog")
    lower_deg, upper_deg = np.percentile(np.degrees(trajectory.gimbals[:, 1:3]), [1, 99], axis=0)
    assert (upper_deg - lower_deg < 5).all()
