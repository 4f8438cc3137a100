"""The images override a stated time that they contradict."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

import edgecount
from edgecount.geometry import CameraConfig
from edgecount.sources.segments import RecordingSegment, find_segments
from edgecount.sources.synchronization import synchronize_segments
from edgecount.telemetry import Trajectory, read_log

SCENARIO = {"width_px": 320, "height_px": 240, "ground": "pasture", "gsd_cm": 12, "lines": 2, "line_length": 2}


@pytest.fixture(scope="module")
def photo_flight(tmp_path_factory):
    return edgecount.simulate_flight(tmp_path_factory.mktemp("photos"), **SCENARIO)


def get_true_start(flight):
    return datetime.fromisoformat(flight.start[:-1]).replace(tzinfo=timezone.utc)


def measure_error_s(flight, error_s, trajectory=None, segments=None):
    """Return the error that remains of a --start that is `error_s` late, and the notes."""
    start = get_true_start(flight)
    notes = []
    segments = segments or find_segments([flight.frames], [])
    trajectory = trajectory or read_log(flight.telemetry)
    [segment] = synchronize_segments(
        segments, [trajectory], [start + timedelta(seconds=error_s)], CameraConfig(flight.hfov), notes
    )
    return segment.start_times_s[0] - start.timestamp(), notes


def test_a_correct_start_is_unchanged(photo_flight):
    assert measure_error_s(photo_flight, 0) == (0, [])


@pytest.mark.parametrize("error_s", [-10, 3, -3600])
def test_a_wrong_start_of_photos_is_corrected(photo_flight, error_s):
    remaining_s, [note] = measure_error_s(photo_flight, error_s)
    assert abs(remaining_s) < 0.2 and "--start" in note


def test_a_wrong_start_of_a_video_gives_the_true_total(tmp_path):
    flight = edgecount.simulate_flight(tmp_path, video=True, fps=2, **SCENARIO | {"speed": 9})
    start = get_true_start(flight) + timedelta(seconds=8)
    options = {"labels": flight.labels, "telemetry": flight.telemetry, "hfov": flight.hfov}
    summary = edgecount.replay(flight.frames, start=start, out=tmp_path / "out", **options)
    assert summary.animals == pytest.approx(flight.animals, rel=0.01)
    assert summary.frames["tagged"] == flight.frame_count


def test_a_log_without_attitude_corrects_the_start_too(photo_flight):
    trajectory = replace(read_log(photo_flight.telemetry), attitudes=np.empty((0, 4)))
    assert abs(measure_error_s(photo_flight, 6, trajectory)[0]) < 0.5


def test_a_log_that_covers_part_of_the_flight_does_not_move_a_correct_start(photo_flight):
    trajectory = read_log(photo_flight.telemetry)
    partial_trajectory = replace(trajectory, fixes=trajectory.fixes[len(trajectory.fixes) // 3 :])
    assert measure_error_s(photo_flight, 0, partial_trajectory)[0] == 0


def test_of_two_times_that_fit_the_one_near_the_start_is_used_or_else_neither(photo_flight):
    trajectory = read_log(photo_flight.telemetry)
    repeated = replace(trajectory, fixes=trajectory.fixes.copy(), attitudes=trajectory.attitudes.copy())
    for table in (repeated.fixes, repeated.attitudes):
        table[:, 0] += 200
    hover = trajectory.fixes[-1] + np.outer(np.arange(1, 150), (1, 0, 0, 0, 0))
    trajectory = Trajectory.concatenate([trajectory, Trajectory(hover, trajectory.clock_name), repeated])
    assert abs(measure_error_s(photo_flight, 12, trajectory)[0]) < 0.2
    with pytest.raises(edgecount.InputError, match=r"contradicts a start.*--start"):
        measure_error_s(photo_flight, 100, trajectory)


def test_the_log_of_another_flight_is_rejected(photo_flight):
    with pytest.raises(edgecount.InputError, match="outside the log"):
        measure_error_s(photo_flight, 1000)


def test_gps_tags_correct_the_start_over_featureless_ground(photo_flight):
    trajectory = read_log(photo_flight.telemetry)
    [segment] = find_segments([photo_flight.frames], [])
    blank = np.zeros((240, 320, 3), np.uint8)
    files = [
        replace(file, frame=replace(file.frame, load=lambda: blank, pose=trajectory.interpolate_pose(time_s)))
        for file, time_s in zip(segment.files, segment.camera_times_s, strict=True)
    ]
    remaining_s, [note] = measure_error_s(photo_flight, 5, segments=[RecordingSegment(files)])
    assert abs(remaining_s) < 0.2 and "GPS tags" in note
