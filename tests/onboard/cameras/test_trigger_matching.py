import numpy as np
import pytest

from edgecount.onboard.cameras.trigger_matching import estimate_time_zone_offset_s, match_triggers

CLOCK_ERROR_S = -30.3


@pytest.mark.parametrize("has_whole_seconds", [False, True])
@pytest.mark.parametrize(
    "missed_indices, clock_error_s", [([], 37.4), ([3], 37.4), ([3, 4, 90], -5000.2), ([0], 0.1), ([], 3.0)]
)
def test_missed_trigger_shifts_no_photo_during_incremental_matching(missed_indices, clock_error_s, has_whole_seconds):
    triggers_s = 1000.0 + (2 if has_whole_seconds else 1) * np.arange(100)
    exposures_s = np.delete(triggers_s, missed_indices)
    capture_s = np.floor(exposures_s + clock_error_s) if has_whole_seconds else exposures_s + clock_error_s + 0.01
    arrived_s = exposures_s + 4.5
    for count in range(1, len(exposures_s) + 1):
        times_s = capture_s[:count], arrived_s[:count]
        clock_offset_s = estimate_time_zone_offset_s(*times_s, has_time_zone=True)
        matches = match_triggers(*times_s, triggers_s[triggers_s < arrived_s[count - 1]], clock_offset_s)
        assert matches[0].exposures_s[-1] == exposures_s[count - 1], count


@pytest.mark.parametrize(
    "clock_error_s, has_time_zone, expected_s",
    [(0, True, 0), (-3 * 3600, False, 3 * 3600), (19800, False, -19800), (400, False, None), (3600, True, None)],
)
def test_camera_clock_is_accepted_only_if_the_download_delay_is_plausible(clock_error_s, has_time_zone, expected_s):
    capture_s = np.array([1.8e9 + clock_error_s])
    assert estimate_time_zone_offset_s(capture_s, np.array([1.8e9 + 4]), has_time_zone) == expected_s


def test_stalled_download_pairs_photos_from_the_first_trigger():
    triggers_s = np.array([1000.6, 1001.2, 1002.1, 1002.7, 1003.3])
    exposures_s = np.delete(triggers_s, 1)
    for count in range(1, 5):
        arrived_s = 1004.0 + 9 * np.arange(count)
        matches = match_triggers(exposures_s[:count] + CLOCK_ERROR_S, arrived_s, triggers_s, None, idle_s=8)
        assert matches[0].exposures_s == pytest.approx(exposures_s[:count], abs=1e-6)


def test_irregular_intervals_give_a_unique_match():
    triggers_s = 1000 + 2.0 * np.arange(12) + np.random.default_rng(0).normal(0, 0.05, 12)
    exposures_s = triggers_s[1:10]
    [match] = match_triggers(exposures_s + CLOCK_ERROR_S, exposures_s + 4.5, triggers_s, None)
    assert match.exposures_s == pytest.approx(exposures_s, abs=1e-6)
