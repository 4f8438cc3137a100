import time

import numpy as np
import pytest
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from autopilot import send_message
from edgecount.onboard import VehicleState, compute_pose_watermark_s


def send_fix(vehicle, received_s, boot_s, lat_deg=10.0, system_id=1):
    fields = round(1e3 * boot_s), round(1e7 * lat_deg), 1, 0, 80_000, 0, 0, 0, 0
    send_message(vehicle, received_s, "global_position_int", *fields, system_id=system_id)


@pytest.fixture
def vehicle():
    vehicle = VehicleState()
    send_message(vehicle, 0, "heartbeat", mavlink.MAV_TYPE_GCS, mavlink.MAV_AUTOPILOT_INVALID, 0, 0, 0, system_id=255)
    send_message(vehicle, 0, "heartbeat", 2, 3, 128, 0, 4)
    return vehicle


def test_pose_times_are_independent_of_link_delay(vehicle):
    send_message(vehicle, 500.06, "timesync", round(20.03e9), round(500e9))  # 30 ms in each direction
    for step, delay_s in enumerate([0.03, 0.09, 0.2, 0.15, 0.1]):
        send_fix(vehicle, 501 + 0.1 * step + delay_s, 21 + 0.1 * step, 10 + step)
        send_fix(vehicle, 501 + 0.1 * step + delay_s, 99, -40, system_id=2)  # another aircraft on the same network
    assert vehicle.get_trajectory(501, 501.6).interpolate_pose(501.25).lat_deg == pytest.approx(12.5, abs=0.01)
    assert compute_pose_watermark_s(vehicle.get_trajectory(501, 501.6), 501.6) == pytest.approx(501.4, abs=0.001)
    assert compute_pose_watermark_s(vehicle.get_trajectory(501, 502.5), 502.5) > 502  # the wait for a pose timed out


def test_rangefinder_height_is_held_until_the_next_reading_is_overdue(vehicle):
    send_message(vehicle, 100, "distance_sensor", 0, 10, 9000, 4200, 0, 0, 25, 0)
    for time_s in np.arange(100, 104, 0.5):
        send_fix(vehicle, time_s, time_s - 50)
    poses = [vehicle.get_trajectory(time_s, time_s + 0.1).interpolate_pose(time_s) for time_s in (100.4, 103)]
    assert [pose.height_m for pose in poses] == [42, 80]


def test_implausible_clocks_give_no_utc_offset(vehicle, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 312.0)
    send_message(vehicle, 9, "system_time", round(2.96e16), 5000)  # the year 2908
    assert vehicle.utc_clock.offset_s is None
    send_message(vehicle, 10, "system_time", round(1.8e15), 6000)
    assert vehicle.utc_clock.offset_s == 1.8e9 - 10
