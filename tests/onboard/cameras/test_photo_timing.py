"""A tethered camera with an offset clock, on a simulated monotonic clock."""

from dataclasses import astuple, dataclass, replace
from datetime import datetime, timezone
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import edgecount
from autopilot import START_S
from edgecount.media import read_photo
from edgecount.onboard.cameras import photo_timer, tethered
from edgecount.onboard.flight_directory import CameraResumeState
from edgecount.options import RunOptions
from edgecount.sources import ImageMotion, measure_image_motion
from edgecount.telemetry import read_log


@dataclass(frozen=True)
class TimingResult:
    errors_s: np.ndarray  # of each photo's estimated exposure time
    released_s: np.ndarray  # when the camera released each photo
    event_kinds: list


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    options = {"width_px": 320, "height_px": 240, "lines": 2, "line_length": 2, "speed": 6, "forward_overlap": 0.6}
    return edgecount.simulate_flight(tmp_path_factory.mktemp("survey"), **options)


@pytest.fixture(scope="module")
def photos(flight):
    return [read_photo(path) for path in sorted(flight.frames.iterdir())]


@pytest.fixture(scope="module")
def times_s(photos):
    """The evenly spaced exposure times."""
    return np.array([photo.frame.time_s for photo in photos])


@pytest.fixture(scope="module")
def measure_cached_motion():
    """`measure_image_motion` with one registration for each pair of photos, shared by all tests."""
    motion_by_paths = {}

    def measure_cached_motion(frames, camera_config):
        motions = []
        for pair in pairwise(frames):
            if (paths := (pair[0].path, pair[1].path)) not in motion_by_paths:
                timed_pair = [replace(frame, clock_s=index) for index, frame in enumerate(pair)]
                motion_by_paths[paths] = measure_image_motion(timed_pair, camera_config)
            motions.append(replace(motion_by_paths[paths], times_s=motion_by_paths[paths].times_s + pair[0].clock_s))
        return ImageMotion(*map(np.concatenate, zip(*map(astuple, motions), strict=True)))

    return measure_cached_motion


@pytest.fixture
def time_photos(tmp_path, monkeypatch, flight, measure_cached_motion):
    """A function that downloads photos to a `TetheredCamera` and polls it in steps of 0.2 s."""
    trajectory = read_log(flight.telemetry)
    monkeypatch.setattr(tethered.TetheredCamera, "_restart_thread", lambda _: None)
    monkeypatch.setattr(photo_timer, "measure_image_motion", measure_cached_motion)
    monkeypatch.setattr(tethered, "time", SimpleNamespace(monotonic=lambda: START_S - 20))

    def time_photos(photos, exposures_s, triggers_s, delay_s, clock_error_s=-30.3):
        def get_trajectory(_, now_s):
            fixes = trajectory.fixes[trajectory.fixes[:, 0] <= now_s]
            return replace(trajectory, fixes=fixes, triggers=triggers_s[triggers_s <= now_s, None])

        vehicle = SimpleNamespace(get_trajectory=get_trajectory, utc_clock=SimpleNamespace(offset_s=1e-6))
        options = RunOptions(source=str(tmp_path), out=tmp_path / "out", hfov=60, mavlink="udpin:127.0.0.1:1")
        camera = tethered.TetheredCamera(options, vehicle)
        camera.start(CameraResumeState(tmp_path))
        pending = list(zip(photos, exposures_s, strict=True))
        tasks = []
        released_s = []
        for now_s in np.arange(START_S - 10, exposures_s[-1] + 20, 0.2):
            while pending and pending[0][1] + delay_s <= now_s:
                photo, exposure_s = pending.pop(0)
                capture_time = datetime.fromtimestamp(exposure_s + clock_error_s, timezone.utc)
                frame = replace(photo.frame, pose=None, time_s=None, clock_s=exposure_s + delay_s)
                camera._new_batches.append([replace(photo, frame=frame, capture_time=capture_time)])
                camera._last_photo_s = now_s
            tasks += camera.poll(now_s)
            released_s += [now_s] * (len(tasks) - len(released_s))
        camera.poll(now_s, is_last=True)
        errors_s = np.array([task.frame.clock_s for task in tasks]) - exposures_s
        return TimingResult(errors_s, np.array(released_s), [kind for kind, _ in camera.events])

    return time_photos


@pytest.mark.parametrize(
    "delay_s, missed_first, missed_last", [(0.3, 1, 0), (0.3, 3, 0), (2.1, 0, 0), (2.1, 0, 1), (2.1, 2, 2)]
)
def test_missed_outer_triggers_shift_no_photo(time_photos, photos, times_s, delay_s, missed_first, missed_last):
    triggers_s = times_s[0] + np.diff(times_s).mean() * np.arange(-missed_first, len(times_s) + missed_last)
    result = time_photos(photos, times_s, triggers_s, delay_s)
    assert np.abs(result.errors_s).max() < 0.02 and not result.event_kinds
    assert result.released_s[0] < times_s[-1]  # the turn resolves the ambiguity before the end of the flight


@pytest.mark.parametrize("index, advance_s", [(0, 2.0), (0, 0.3), (4, 0.25)])
def test_untriggered_photo_is_timed_by_the_camera_clock(time_photos, photos, times_s, index, advance_s):
    exposures_s = np.insert(times_s, index, times_s[index] - advance_s)
    result = time_photos([*photos[: index + 1], *photos[index:]], exposures_s, times_s, 1.1)
    assert np.abs(result.errors_s).max() < 0.02


@pytest.mark.parametrize("advance_s", [0.8, 0.6])
def test_untriggered_first_photo_is_detected_in_the_turn(time_photos, photos, times_s, advance_s):
    result = time_photos([photos[0], *photos], np.r_[times_s[0] - advance_s, times_s], times_s, 1.1)
    assert np.abs(result.errors_s[-5:]).max() < 0.02 and result.event_kinds == ["photo timing revised"]


@pytest.mark.parametrize("clock_error_s", [-30.3, 500, -2])
def test_image_motion_corrects_the_clock_without_triggers(time_photos, photos, times_s, clock_error_s):
    errors_s = time_photos(photos, times_s, np.empty(0), 1.1, clock_error_s).errors_s
    # A clock with a small error is used until the turn corrects it.
    assert np.abs(errors_s[-5:] if clock_error_s == -2 else errors_s).max() < 0.1


def test_photos_are_not_delayed_if_each_arrives_before_the_next_trigger(time_photos, photos, times_s):
    assert (time_photos(photos, times_s, times_s, 0.3).released_s - times_s).max() < 1.5


def test_straight_line_assumes_the_shortest_download_and_logs_the_ambiguity(time_photos, photos, times_s):
    result = time_photos(photos[:3], times_s[:3], np.r_[2 * times_s[0] - times_s[1], times_s[:3]], 0.3)
    assert np.abs(result.errors_s).max() < 0.02 and result.event_kinds == ["photo timing ambiguous"]
