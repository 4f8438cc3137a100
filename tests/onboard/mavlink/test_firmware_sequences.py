"""Message sequences of ArduPilot and PX4. The live link and the `.tlog` reader must both give the true pose."""

import numpy as np
import pytest
from pymavlink.dialects.v20 import ardupilotmega as mavlink
from scipy.spatial.transform import Rotation

from autopilot import START_S, send_message
from edgecount.onboard import PreflightChecker
from edgecount.options import DoctorOptions
from edgecount.telemetry import read_tlog
from firmware import ARDUPILOT, MONOTONIC_START_S, PX4, SimulatedFirmware, encode_gimbal_status, encode_range

TILT_LOCK = 4 | 8
ALL_LOCK = TILT_LOCK | 16
YAW_FROM_HEADING = TILT_LOCK | 32


@pytest.fixture
def read_log(tmp_path):
    def read_log(firmware):
        (tmp_path / "a.tlog").write_bytes(firmware.log)
        return read_tlog(tmp_path / "a.tlog")

    return read_log


@pytest.fixture
def read_poses(read_log):
    def read_poses(firmware, duration_s=10):
        """Return poses of the last second from the live link and from the log."""
        firmware.advance(duration_s)
        live = firmware.link.vehicle.get_trajectory(firmware.now_s - 1, firmware.now_s + 0.01)
        logged = read_log(firmware)
        ages_s = 0.93, 0.55, 0.17, 0
        poses = [live.interpolate_pose(firmware.now_s - age_s) for age_s in ages_s]
        return poses + [logged.interpolate_pose(firmware.unix_s - age_s) for age_s in ages_s[:-1]]

    return read_poses


def compute_error_deg(actual_deg, expected_deg):
    actual, expected = (Rotation.from_euler("ZYX", angles[::-1], degrees=True) for angles in (actual_deg, expected_deg))
    return np.degrees((actual.inv() * expected).magnitude())


SERVO = {"MNT1_TYPE": 1}
GIMBAL_CASES = {  # autopilot, version, parameters, attitude, reported angles, flags, true angles
    "servo": (ARDUPILOT, (4, 7), SERVO, (6, -10, 40), (-6, -80, 0), YAW_FROM_HEADING, (0, -90, 40)),
    "servo at the nadir": (ARDUPILOT, (4, 6), SERVO, (10, 0, 40), (-10, -90, 0), YAW_FROM_HEADING, (0, -90, 40)),
    "servo past the nadir": (ARDUPILOT, (4, 6), SERVO, (6, 10, 40), (-6, -100, 0), YAW_FROM_HEADING, (0, -90, 40)),
    "servo at its limit": (ARDUPILOT, (4, 6), SERVO, (0, 10, 40), (0, -90, 0), YAW_FROM_HEADING, (0, -80, 40)),
    "servo with pan": (ARDUPILOT, (4, 6), SERVO, (0, 0, 40), (0, -90, 25), YAW_FROM_HEADING, (0, -90, 65)),
    "servo target in 4.5": (ARDUPILOT, (4, 5), SERVO, (6, -10, 40), (0, -90, 0), YAW_FROM_HEADING, (0, -90, 40)),
    "brushless": (ARDUPILOT, (4, 7), {"MNT1_TYPE": 7}, (6, -10, 40), (0, -90, 0), YAW_FROM_HEADING, (0, -90, 40)),
    "AUX": (PX4, (1, 17), {"MNT_MODE_OUT": 0, "MNT_DO_STAB": 1}, (0, -10, 40), (0, -70, 0), ALL_LOCK, (0, -80, 40)),
    "AUX yaw": (PX4, (1, 17), {"MNT_MODE_OUT": 0, "MNT_DO_STAB": 2}, (6, -10, 40), (0, -80, 5), ALL_LOCK, (0, -80, 45)),
    "AUX 1.18": (PX4, (1, 18), {"MNT_MODE_OUT": 0, "MNT_DO_STAB": 1}, (6, -9, 40), (0, -80, 5), ALL_LOCK, (0, -80, 5)),
    "MAVLink": (PX4, (1, 17), {"MNT_MODE_OUT": 2, "MNT_DO_STAB": 1}, (6, -9, 40), (0, -80, 5), ALL_LOCK, (0, -80, 5)),
}


def create_gimbal_firmware(autopilot, version, parameters, attitude_deg, reported_deg, flags):
    streams = {"GIMBAL_DEVICE_ATTITUDE_STATUS": lambda codec: [encode_gimbal_status(codec, reported_deg, flags)]}
    return SimulatedFirmware(autopilot, version, parameters, attitude_deg, **streams)


@pytest.mark.parametrize("case", GIMBAL_CASES.values(), ids=GIMBAL_CASES)
def test_gimbal_frame_is_resolved_by_read_only_requests(read_poses, case):
    firmware = create_gimbal_firmware(*case[:-1])
    assert max(compute_error_deg(pose.gimbal_deg, case[-1]) for pose in read_poses(firmware, 7)) < 0.05
    kinds = {getattr(request, "command", request.get_type()) for request in firmware.requests}
    commands = {mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, mavlink.MAV_CMD_REQUEST_MESSAGE}
    assert kinds == {"HEARTBEAT", "TIMESYNC", "PARAM_REQUEST_READ", *commands}


def test_log_of_a_later_flight_contains_the_gimbal_parameters(tmp_path):
    *arguments, expected_deg = GIMBAL_CASES["servo"]
    firmware = create_gimbal_firmware(*arguments)
    for name, duration_s in ("first.tlog", 7), ("second.tlog", 3):
        firmware.link.set_log_path(tmp_path / name)
        firmware.advance(duration_s)
    firmware.link.set_log_path(None)
    trajectory = read_tlog(tmp_path / "second.tlog")
    assert compute_error_deg(trajectory.interpolate_pose(firmware.unix_s - 1).gimbal_deg, expected_deg) < 0.05
    assert not trajectory.notes


def test_unknown_mount_type_is_noted(read_log):
    firmware = create_gimbal_firmware(ARDUPILOT, (4, 7), {}, (0, 0, 0), (0, -90, 0), YAW_FROM_HEADING)
    firmware.advance(5)
    assert "MNT1_TYPE" in read_log(firmware).notes[0]


@pytest.mark.parametrize("pitches_deg", [(-90, 0), (0, -90)])
def test_downward_gimbal_of_two_is_used(read_poses, read_log, pitches_deg):
    def encode_statuses(codec):
        return [encode_gimbal_status(codec, (0, pitch, 0), 32, index) for index, pitch in enumerate(pitches_deg, 1)]

    firmware = SimulatedFirmware(
        parameters={"MNT1_TYPE": 8, "MNT2_TYPE": 8}, GIMBAL_DEVICE_ATTITUDE_STATUS=encode_statuses
    )
    assert max(compute_error_deg(pose.gimbal_deg, (0, -90, 0)) for pose in read_poses(firmware)) < 0.05
    assert read_log(firmware).notes[0].endswith(f"gimbal {1 + pitches_deg.index(-90)}")


@pytest.mark.parametrize(
    "readings_m, expected_m",
    [([(80, 100), (9, 8)], 80), ([(9, 8), (80, 100)], 80), ([(3, 8), (80, 100)], 80), ([(9, 8), (101, 100)], 120)],
    ids=["second out of range", "first out of range", "false echo", "both out of range"],
)
def test_two_rangefinders_give_the_valid_height(read_poses, readings_m, expected_m):
    def encode_ranges(codec):
        return [encode_range(codec, *reading_m, index) for index, reading_m in enumerate(readings_m)]

    assert {pose.height_m for pose in read_poses(SimulatedFirmware(DISTANCE_SENSOR=encode_ranges))} == {expected_m}


def test_second_gps_keeps_positions_until_it_stops_too(read_poses, read_log):
    firmware = SimulatedFirmware(
        GPS_RAW_INT=lambda codec: [codec.gps_raw_int_encode(0, 1, *[0] * 8)],
        GPS2_RAW=lambda codec: [codec.gps2_raw_encode(0, 3, *[0] * 10)] if firmware.unix_s < START_S + 10 else [],
    )
    assert all(read_poses(firmware))
    firmware.advance(9)
    assert not firmware.link.vehicle.has_fix(firmware.now_s)
    assert not read_log(firmware).contains_times(firmware.unix_s - 1)


def test_denied_requests_fall_back_to_the_ids_of_older_ardupilot(read_poses):
    firmware = SimulatedFirmware(
        version=(4, 2),
        parameters={"MNT_TYPE": 1, "MNT_STAB_TILT": 1},
        attitude_deg=(0, -10, 40),
        denied_names=["TERRAIN_REPORT", "GIMBAL_DEVICE_ATTITUDE_STATUS", "GPS2_RAW"],
        TERRAIN_REQUEST=lambda codec: [codec.terrain_report_encode(0, 0, 100, 0, 75, 0, 0)],
        MOUNT_STATUS=lambda codec: [codec.mount_status_encode(0, 0, -8000, 0, 0)],
    )
    for pose in read_poses(firmware, 12):
        assert pose.height_m == 75 and compute_error_deg(pose.gimbal_deg, (0, -90, 40)) < 0.05
    assert firmware.link.requests.list_denied_messages() == ["GPS2_RAW"]


def test_doctor_reports_the_sensors_and_denied_requests(monkeypatch):
    firmware = SimulatedFirmware(denied_names=["TERRAIN_REPORT", "TERRAIN_REQUEST"])
    firmware.advance(10)
    monkeypatch.setattr("edgecount.onboard.preflight.time.monotonic", lambda: firmware.now_s)
    (result,) = PreflightChecker(DoctorOptions(), firmware.link).check_sensors()
    assert result.status == "warn" and "source home" in result.finding and "send TERRAIN_REPORT" in result.finding


def test_rates_are_restored_after_a_ground_station_resets_them():
    firmware = SimulatedFirmware(
        DISTANCE_SENSOR=lambda codec: [encode_range(codec, 80, 100, index) for index in (0, 1)]
    )
    firmware.advance(15)
    firmware.rates_hz["DISTANCE_SENSOR"] = 2
    firmware.advance(12)
    assert firmware.rates_hz["DISTANCE_SENSOR"] == 5
    message_ids = [request.param1 for request in firmware.requests if request.get_type() == "COMMAND_LONG"]
    assert message_ids.count(mavlink.MAVLINK_MSG_ID_GPS2_RAW) == 1  # acknowledged, but there is no such receiver


def test_px4_hot_shoe_time_replaces_the_trigger_time(read_log):
    firmware = SimulatedFirmware(PX4, (1, 17))
    firmware.advance(10)
    assert {"CAMERA_TRIGGER", "CAMERA_IMAGE_CAPTURED"} < firmware.rates_hz.keys()
    firmware.send_messages(firmware.codec.camera_trigger_encode(1000 * firmware.boot_ms, 0))
    firmware.advance(0.3)
    assert not len(firmware.link.vehicle.get_trajectory(firmware.now_s, firmware.now_s).triggers)
    capture = firmware.boot_ms - 100, 0, 1, 0, 0, 0, 0, [1, 0, 0, 0], 0, 1, b""
    firmware.send_messages(firmware.codec.camera_image_captured_encode(*capture))
    firmware.advance(1)
    live = firmware.link.vehicle.get_trajectory(firmware.now_s, firmware.now_s)
    assert live.triggers[:, 0] - MONOTONIC_START_S == pytest.approx([10.2], abs=0.003)
    assert read_log(firmware).triggers[:, 0] - START_S == pytest.approx([10.2], abs=0.003)


def test_hot_shoe_time_is_unwrapped_after_72_minutes(read_log):
    firmware = SimulatedFirmware()
    firmware.uptime_s = 5000
    firmware.advance(3)
    firmware.send_messages(firmware.codec.camera_feedback_encode(1000 * (firmware.boot_ms - 400) % 2**32, *[0] * 12))
    live = firmware.link.vehicle.get_trajectory(firmware.now_s, firmware.now_s)
    assert live.triggers[:, 0] - MONOTONIC_START_S == pytest.approx([2.6], abs=0.003)
    assert read_log(firmware).triggers[:, 0] - START_S == pytest.approx([2.6], abs=0.003)


def test_history_spans_15_minutes_at_any_message_rate(monkeypatch):
    monkeypatch.setattr("edgecount.onboard.mavlink.vehicle._MIN_BUFFER_SAMPLES", 10)
    vehicle = SimulatedFirmware().link.vehicle
    send_message(vehicle, 0, "heartbeat", 2, PX4, 128, 0, 4)
    for time_s in range(10, 4010, 10):
        send_message(vehicle, time_s, "attitude", 1000 * time_s, *[0] * 6)
    assert 4000 - 1800 <= vehicle.get_trajectory(0, 4000).attitudes[0, 0] <= 4000 - 890


def test_changed_total_is_marked_for_speech_once_a_minute():
    firmware = SimulatedFirmware(denied_names=["ATTITUDE", "GLOBAL_POSITION_INT"])
    for total in range(7):
        firmware.link.status_text = f"{total} animals"
        firmware.advance(10)
    texts = [request.text for request in firmware.requests if request.get_type() == "STATUSTEXT"]
    assert len(texts) == 7 and [text for text in texts if text[0] == "#"] == ["#0 animals", "#6 animals"]
