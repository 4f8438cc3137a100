import numpy as np
import pytest

from edgecount.telemetry.trajectory import Trajectory


def build_trajectory(fixes, attitudes_deg=(), **series):
    attitudes = np.array(attitudes_deg, float).reshape(-1, 4)
    attitudes[:, 1:] = np.radians(attitudes[:, 1:])
    return Trajectory(np.array([[*fix, np.nan] for fix in fixes]), "a clock", attitudes, **series)


def test_interpolation_wraps_longitude_and_yaw():
    trajectory = build_trajectory(
        [(0, -17, 179.9999, 50), (1, -17.0004, -179.9997, 54)], [(0, 0, 0, 170), (1, 0, 0, -150)]
    )
    pose = trajectory.interpolate_pose(0.5)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m) == pytest.approx((-17.0002, -179.9999, 52), abs=1e-9)
    assert (pose.roll_deg, pose.pitch_deg, pose.yaw_deg) == pytest.approx((0, 0, -170))


def test_interpolation_preserves_the_axis_order():
    pose = build_trajectory([(0, 1, 1, 1), (1, 1, 1, 1)], [(0, 10, -20, 30), (1, 10, -20, 30)]).interpolate_pose(0.3)
    assert (pose.roll_deg, pose.pitch_deg, pose.yaw_deg) == pytest.approx((10, -20, 30))


@pytest.mark.parametrize(
    "time_s, has_pose", [(-0.1, False), (0, True), (1, True), (1.1, False), (9.9, False), (10.5, True), (11.1, False)]
)
def test_no_pose_is_interpolated_in_a_gap_or_outside_the_fixes(time_s, has_pose):
    trajectory = build_trajectory([(fix_s, 1, 1, 1) for fix_s in (0, 1, 10, 11)])
    pose = trajectory.interpolate_pose(time_s)
    assert (pose is not None) == has_pose == trajectory.contains_times(time_s)
    assert pose is None or pose.yaw_deg is None


def test_height_source_priority_is_rangefinder_terrain_home():
    ranges = np.array([(0, 80), (1, 80), (2, np.nan), (3, np.nan)])
    terrain = np.array([(0.0, 30), (3, 30)])
    trajectory = build_trajectory(
        [(fix_s, 1, 1, 50) for fix_s in range(6)], [(0, 60, 0, 0), (1, 60, 0, 0)], ranges=ranges, terrain=terrain
    )
    poses = [trajectory.interpolate_pose(time_s) for time_s in (0.5, 2.5, 4.5)]
    assert [(round(pose.height_m), pose.height_source) for pose in poses] == [
        (40, "rangefinder"),
        (30, "terrain"),
        (50, "home"),
    ]
