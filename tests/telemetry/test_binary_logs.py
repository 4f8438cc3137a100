"""Gimbal, rangefinder and camera records, in synthetic logs that follow the DataFlash and ULog specifications."""

import struct
from datetime import datetime, timezone

import pytest
from scipy.spatial.transform import Rotation

from edgecount.telemetry.logs import read_log

START_S = datetime(2026, 1, 15, 10, 30, tzinfo=timezone.utc).timestamp()  # 100 s after boot
RANGE_FIELDS = "float current_distance;float min_distance;float max_distance;uint8_t orientation;"


def convert_format_codes(format_codes):
    return "<" + format_codes.replace("N", "16s").replace("Z", "64s")


def build_quaternion(yaw, pitch):
    return Rotation.from_euler("ZY", [yaw, pitch], degrees=True).as_quat()[[3, 0, 1, 2]]


def write_dataflash(path, **extra_tables):
    """A table is (format codes, columns, a function of the time). A key's suffix after `_` adds an instance."""
    week, time_of_week_s = divmod(START_S + 18 - 315_964_800, 604_800)
    tables = {
        "GPS": ("QBIH", "TimeUS,Status,GMS,GWk", lambda time_s: (3, round(1e3 * (time_of_week_s + time_s)), int(week))),
        "POS": ("Qddff", "TimeUS,Lat,Lng,Alt,RelHomeAlt", lambda _: (-63.4, -57, 90, 80)),
        "ATT": ("Qfff", "TimeUS,Roll,Pitch,Yaw", lambda _: (0, 0, 30)),
        "MNT": ("QBffff", "TimeUS,I,Roll,Pitch,YawB,YawE", lambda _: (0, 0, -80, 10, float("nan"))),
        "RFND": ("QfBB", "TimeUS,Dist,Stat,Orient", lambda _: (42, 4, 25)),
        "CAM": ("QH", "TimeUS,Img", lambda time_s: (time_s,)),
    } | extra_tables
    message_ids = {}
    content = b""
    for key, (format_codes, columns, _) in tables.items():
        if (name := key.split("_")[0]) not in message_ids:
            message_ids[name] = len(message_ids) + 1
            texts = (text.encode() for text in (name, format_codes, columns))
            size = 3 + struct.calcsize(convert_format_codes(format_codes))
            content += b"\xa3\x95\x80" + struct.pack("<BB4s16s64s", message_ids[name], size, *texts)
    for time_s in range(3):
        for index, (key, (format_codes, _, get_values)) in enumerate(tables.items()):
            values = (100 + time_s) * 10**6 + index, *get_values(time_s)
            header = bytes([0xA3, 0x95, message_ids[key.split("_")[0]]])
            content += header + struct.pack(convert_format_codes(format_codes), *values)
    path.write_bytes(content)


def write_ulog(path, parameters=(), **extra_topics):
    """A topic is (fields, format codes, a function of the time), or None to omit it. The suffix `_1` is instance 1."""
    topics = {
        "vehicle_gps_position": ("uint64_t time_utc_usec;", "Q", lambda time_s: [round(1e6 * (START_S + time_s))]),
        "vehicle_global_position": ("double lat;double lon;float alt;", "ddf", lambda _: (-63.4, -57, 90)),
        "home_position": ("float alt;", "f", lambda _: [10]),
        "vehicle_attitude": ("float[4] q;", "4f", lambda _: build_quaternion(30, 0)),
        "gimbal_device_attitude_status": (
            "float[4] q;uint16_t device_flags;",
            "4fH",
            lambda _: (*build_quaternion(10, -80), 32),
        ),
        "distance_sensor": (RANGE_FIELDS, "fffB", lambda _: (42, 1, 100, 25)),
        "camera_capture": ("uint32_t seq;", "I", lambda time_s: [time_s]),
    } | extra_topics
    topics = {key: topic for key, topic in topics.items() if topic}
    messages = [(b"F", f"{name}:uint64_t timestamp;{fields}".encode()) for name, (fields, _, _) in topics.items()]
    for name, value in dict(parameters).items():
        messages.append((b"P", bytes([8 + len(name)]) + f"int32_t {name}".encode() + struct.pack("<i", value)))
    for message_id, key in enumerate(topics):
        messages.append((b"A", struct.pack("<BH", key.endswith("_1"), message_id) + key.removesuffix("_1").encode()))
    for time_s in range(3):
        for message_id, (_, format_codes, get_values) in enumerate(topics.values()):
            messages.append(
                (b"D", struct.pack(f"<HQ{format_codes}", message_id, (100 + time_s) * 10**6, *get_values(time_s)))
            )
    path.write_bytes(
        b"ULog\x01\x12\x35\x01"
        + bytes(8)
        + b"".join(struct.pack("<H", len(body)) + message_type + body for message_type, body in messages)
    )


@pytest.mark.parametrize("name, write_log", [("a.bin", write_dataflash), ("a.ulg", write_ulog)])
def test_binary_log_gives_earth_frame_gimbal_range_and_triggers(tmp_path, name, write_log):
    write_log(tmp_path / name)
    trajectory = read_log(tmp_path / name)
    pose = trajectory.interpolate_pose(START_S + 0.5)
    assert (pose.height_m, pose.height_source, pose.relative_alt_m) == (pytest.approx(42), "rangefinder", 80)
    assert pose.gimbal_deg == pytest.approx((0, -80, 40), abs=0.01)
    assert trajectory.triggers[:, 0] - START_S == pytest.approx([0, 1, 2], abs=1e-3)


def read_pose(path, write_log, **changes):
    write_log(path, **changes)
    return read_log(path).interpolate_pose(START_S + 0.5)


def test_dataflash_uses_the_working_receiver_rangefinder_and_downward_gimbal(tmp_path):
    week, time_of_week_s = divmod(START_S + 18 - 315_964_800, 604_800)
    gps = "QBBIH", "TimeUS,I,Status,GMS,GWk"
    rangefinder = "QBfBB", "TimeUS,Instance,Dist,Stat,Orient"
    mount = "QBffff", "TimeUS,I,Roll,Pitch,YawB,YawE"
    tables = {
        "GPS": (*gps, lambda _: (0, 1, 0, 0)),
        "GPS_1": (*gps, lambda time_s: (1, 3, round(1e3 * (time_of_week_s + time_s)), int(week))),
        "RFND": (*rangefinder, lambda _: (0, 8, 3, 25)),
        "RFND_1": (*rangefinder, lambda _: (1, 42, 4, 25)),
        "RFND_2": (*rangefinder, lambda _: (2, 8, 3, 25)),
        "MNT": (*mount, lambda _: (0, 0, 0, 0, 30)),
        "MNT_1": (*mount, lambda _: (1, 0, -80, 10, 40)),
    }
    pose = read_pose(tmp_path / "a.bin", write_dataflash, **tables)
    assert (pose.height_m, *pose.gimbal_deg) == pytest.approx((42, 0, -80, 40), abs=0.01)


@pytest.mark.parametrize("version, mount_type, pitch_deg", [("4.6.2", 1, -80), ("4.5.7", 1, -70), ("4.6.2", 7, -70)])
def test_dataflash_servo_gimbal_depends_on_the_version_and_mount_type(tmp_path, version, mount_type, pitch_deg):
    tables = {
        "ATT": ("Qfff", "TimeUS,Roll,Pitch,Yaw", lambda _: (0, -10, 30)),
        "MNT": ("QBffff", "TimeUS,I,Roll,Pitch,YawB,YawE", lambda _: (0, 0, -70, 0, 30)),
        "PARM": ("QNf", "TimeUS,Name,Value", lambda _: (b"MNT1_TYPE", mount_type)),
        "MSG": ("QZ", "TimeUS,Message", lambda _: [f"ArduCopter V{version} (1ebd4d99)".encode()]),
    }
    pose = read_pose(tmp_path / "a.bin", write_dataflash, **tables)
    assert pose.gimbal_deg == pytest.approx((0, pitch_deg, 30), abs=0.01)


def test_ulog_uses_the_working_receiver_and_rangefinder(tmp_path):
    topics = {
        "vehicle_gps_position": ("uint64_t time_utc_usec;", "Q", lambda _: [0]),
        "vehicle_gps_position_1": ("uint64_t time_utc_usec;", "Q", lambda time_s: [round(1e6 * (START_S + time_s))]),
        "distance_sensor": (RANGE_FIELDS, "fffB", lambda time_s: (3 if time_s == 2 else 9, 1, 8, 25)),
        "distance_sensor_1": (RANGE_FIELDS, "fffB", lambda _: (42, 1, 100, 25)),
    }
    assert read_pose(tmp_path / "a.ulg", write_ulog, **topics).height_m == pytest.approx(42)


@pytest.mark.parametrize(
    "input_mode, output_mode, capture_deg, expected_deg",
    [
        (-1, 2, (30, 0), None),
        (4, 2, (50, -70), (0, -70, 50)),
        (4, 2, (30, 0), (0, -90, 30)),
        (4, 0, (0, -70), (0, -90, 30)),
    ],
    ids=["no gimbal", "angles in the captures", "airframe attitude in the captures", "AUX output"],
)
def test_ulog_without_gimbal_topic_infers_an_enabled_gimbal(
    tmp_path, input_mode, output_mode, capture_deg, expected_deg
):
    parameters = {"MNT_MODE_IN": input_mode, "MNT_MODE_OUT": output_mode, "MNT_DO_STAB": 1}
    capture = "float[4] q;", "4f", lambda _: build_quaternion(*capture_deg)
    write_ulog(tmp_path / "a.ulg", parameters, gimbal_device_attitude_status=None, camera_capture=capture)
    trajectory = read_log(tmp_path / "a.ulg")
    assert trajectory.interpolate_pose(START_S + 0.5).gimbal_deg == pytest.approx(expected_deg, abs=0.01)
    assert bool(trajectory.notes) == bool(expected_deg)
