"""Which legs of a track are lines. Coordinates are metres, east + i·north, and the swath is 80 m."""

from itertools import pairwise

import numpy as np
import pytest

from edgecount.survey.legs import GroundTrack
from edgecount.survey.lines import find_lines
from edgecount.utils import InputError

SWATH_M = 80


def build_grid(offsets_m, south_m=0, north_m=1000):
    """Return the waypoints of lines at `offsets_m`, flown north and south in turn."""
    lines = zip(*np.broadcast_arrays(offsets_m, south_m, north_m), strict=True)
    return [
        complex(east, north) for index, (east, *ends) in enumerate(lines) for north in ends[:: -1 if index % 2 else 1]
    ]


def sample_track(waypoints, step_m=20, noise_m=0.0, rotation=1, seed=0):
    legs = [
        np.linspace(start, end, max(round(abs(end - start) / step_m), 1), False) for start, end in pairwise(waypoints)
    ]
    nadirs = np.concatenate([*legs, waypoints[-1:]])
    noise = np.random.default_rng(seed).normal(0, noise_m, (len(nadirs), 2)) @ [1, 1j]
    return GroundTrack.from_nadirs((nadirs + noise) * rotation, SWATH_M)


def find_line_points(track, rotation=1, **options):
    return [track.nadirs[frames] / rotation for lines in find_lines(track, **options) for frames in lines.frames]


def find_offsets_m(track, rotation=1, **options):
    return sorted(np.median(points.real) for points in find_line_points(track, rotation, **options))


THREE, FOUR, SIX = ([200 * index for index in range(count)] for count in (3, 4, 6))
IRREGULAR = [0, 130, 520, 600, 910]
FERRIES = {
    "parallel, off the spacing": (THREE, [*build_grid(THREE), 770 + 1000j, 770 - 500j]),
    "parallel, two spacings away": (THREE, [*build_grid(THREE), 800 + 1000j, 800 - 500j]),
    "parallel, as long as a line": (SIX, [*build_grid(SIX), 1330, 1330 + 1000j]),
    "parallel, five spacings away": (SIX, [*build_grid(SIX), 2000, 2000 + 1000j]),
    "on the spacing, beside the first line": (THREE, [*build_grid(THREE), -200 + 1000j, -200 - 800j]),
    "on the spacing, beyond the lines' ends": (FOUR, [*build_grid(FOUR), 800 - 50j, 800 - 2000j]),
    "between two lines": (THREE, [*build_grid(THREE), 100 + 1000j, 100 + 0j]),
    "retracing the last line": (THREE, [*build_grid(THREE), 400 - 900j]),
    "retracing the first line": (THREE, [*build_grid(THREE), 1000j, -900j]),
    "diagonal across the lines": (THREE, [*build_grid(THREE), 100 - 100j]),
    "perpendicular and longer than the survey": (THREE, [*build_grid(THREE), 9000 + 1000j]),
    "oblique and longer than the survey": (THREE, [*build_grid(THREE), 2400 + 8000j]),
    "out and back, perpendicular": (FOUR, [-6000, *build_grid(FOUR), 900 - 300j, -6000 - 300j]),
    "out and back, with two lines": ([0, 200], [-6000, *build_grid([0, 200]), 500 - 300j, -6000 - 300j]),
    "out and back, parallel": (FOUR, [-330 - 2000j, -330, *build_grid(FOUR), 950, 950 - 2000j]),
    "out and back from one point": (FOUR, [300 - 3000j, *build_grid(FOUR), 300 - 3000j]),
    "a dog-leg": (THREE, [*build_grid(THREE), 770 + 1000j, 770 - 500j, 1100 - 500j, 1100 - 1500j]),
    "bending into the first line": (THREE, [-150 - 2500j, *build_grid(THREE)]),
    "nearly retracing the first line": (THREE, [50 + 3000j, *build_grid(THREE)]),
    "an irregular design's": (IRREGULAR, [*build_grid(IRREGULAR), 300 + 1000j, 300 - 700j]),
    "for a battery change": (SIX, [*build_grid(SIX[:4]), 300 - 2000j, *build_grid(SIX[4:])]),
    "between two blocks": (
        sorted([*THREE, 600, 800, 1000]),
        [*build_grid(THREE), 500 + 1000j, 500 + 4000j, *build_grid([600, 800, 1000], 4000, 5000)],
    ),
}


@pytest.mark.parametrize("name", FERRIES)
@pytest.mark.parametrize("direction", [1, -1], ids=["return", "outbound"])
@pytest.mark.parametrize(("noise_m", "rotation"), [(0, 1), (1.5, np.exp(0.65j))], ids=["exact", "noisy"])
def test_ferry_legs_are_not_lines(name, direction, noise_m, rotation):
    expected_offsets_m, waypoints = FERRIES[name]
    track = sample_track(waypoints[::direction], noise_m=noise_m, rotation=rotation)
    assert find_offsets_m(track, rotation) == pytest.approx(expected_offsets_m, abs=5)
    assert max(np.ptp(points.imag) for points in find_line_points(track, rotation)) < 1000 + SWATH_M


AMBIGUOUS = {
    "on the spacing, and longer": [*build_grid(THREE), 600 + 1000j, 600 - 600j],
    "beside an irregular design, and longer": [*build_grid(IRREGULAR), 1200 + 1000j, 1200 - 600j],
    "off the spacing of only three lines": [*build_grid(THREE), 700 + 1000j, 700],
    "one leg in each of two directions": [-2000, 0, 1000j],
}


@pytest.mark.parametrize("name", AMBIGUOUS)
@pytest.mark.parametrize("direction", [1, -1], ids=["return", "outbound"])
def test_an_ambiguous_leg_is_rejected_unless_there_is_a_boundary(name, direction):
    track = sample_track(AMBIGUOUS[name][::direction])
    with pytest.raises(InputError, match=r"ferry leg.*--boundary"):
        find_lines(track)
    assert len(find_line_points(track, is_bounded=True)) == len(AMBIGUOUS[name]) // 2


def test_a_long_run_in_to_one_of_many_lines_is_trimmed():
    lines = find_line_points(sample_track([-1500j, *build_grid(200 * np.arange(12))]))
    assert len(lines) == 12 and np.ptp(lines[0].imag) < 1000


DESIGNS = {
    "irregular spacing": (IRREGULAR, 0, 1000),
    "a remote random line": ([0, 1900, 2000, 2300, 2400, 2600, 2900, 3000, 3400, 3500], 0, 1000),
    "a skipped line": ([0, 200, 400, 800], 0, 1000),
    "a closing line at half the spacing": ([0, 200, 400, 600, 800, 900], 0, 1000),
    "interleaved": ([0, 400, 800, 1200, 1000, 600, 200], 0, 1000),
    "a triangle": (FOUR, 0, [2000, 1500, 1000, 500]),
    "a narrow triangle": (SIX, [2500, 2000, 1500, 1000, 500, 0], [2700, 3000, 3300, 3600, 3900, 4200]),
    "a steep edge": (SIX, 0, [3500, 2800, 2100, 1400, 700, 300]),
    "an L": (SIX, 0, [3000, 3000, 1000, 1000, 1000, 1000]),
    "a peninsula": ([*SIX, 1200], 0, [1000, 1000, 3000, 3000, 1000, 1000, 1000]),
    "a diagonal corridor": (1000 * np.arange(6), 700 * np.arange(6), 700 * np.arange(6) + 1000),
    "lines shorter than their spacing": ([0, 900, 1800, 2700], 0, 300),
    "95% sidelap": (5 * np.arange(8), 0, 1000),
}


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("direction", [1, -1])
def test_every_line_of_a_design_is_kept(name, direction):
    offsets_m = find_offsets_m(sample_track(build_grid(*DESIGNS[name])[::direction]))
    assert offsets_m == pytest.approx(sorted(DESIGNS[name][0]), abs=5)


def test_random_designs_keep_their_lines():
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(150):
        offsets_m = np.cumsum(100 + rng.exponential(300, rng.integers(3, 10)))
        track = sample_track(build_grid(offsets_m, 0, rng.uniform(900, 1100, len(offsets_m))), step_m=40)
        try:
            assert find_offsets_m(track) == pytest.approx(offsets_m, abs=5)
        except InputError:
            rejection_count += 1
    assert rejection_count <= 3


@pytest.mark.parametrize(("length_m", "step_m"), [(30, 15), (20, 20), (70, 5), (120, 20), (400, 200)])
@pytest.mark.parametrize("line_count", [2, 3, 5])
@pytest.mark.parametrize("is_unidirectional", [False, True])
def test_short_lines_are_found(length_m, step_m, line_count, is_unidirectional):
    north_m, rotation = np.arange(0, length_m + 1, step_m), np.exp(0.8j)
    directions = [1 if is_unidirectional else (-1) ** index for index in range(line_count)]
    nadirs = np.concatenate([35 * index + 1j * north_m[::sign] for index, sign in enumerate(directions)])
    offsets_m = find_offsets_m(GroundTrack.from_nadirs(nadirs * rotation, SWATH_M), rotation)
    assert offsets_m == pytest.approx(35 * np.arange(line_count), abs=1)


def test_short_lines_with_rounded_turns_are_found():
    turn = 10 - 10 * np.exp(-1j * np.linspace(0, np.pi, 12)[1:-1])
    line = 1j * np.arange(0, 51, 2.5)
    nadirs = np.r_[line, 50j + turn, 20 + line[::-1], 20 + turn.conj(), 40 + line]
    assert find_offsets_m(GroundTrack.from_nadirs(nadirs, SWATH_M)) == pytest.approx([0, 20, 40], abs=1)


@pytest.mark.parametrize("radius_m", [10, 25, 40, 70, 100])
@pytest.mark.parametrize("frames_per_orbit", [12, 31, 200])
def test_an_orbit_has_no_lines(radius_m, frames_per_orbit):
    nadirs = radius_m * np.exp(2j * np.pi * np.arange(2 * frames_per_orbit) / frames_per_orbit)
    assert not find_lines(GroundTrack.from_nadirs(nadirs, SWATH_M))


def test_blocks_with_different_bearings_are_all_used_but_a_cross_grid_only_once():
    crossing = [1000j + waypoint * -1j for waypoint in build_grid([100, 500, 900], 0, 600)]
    assert len(find_lines(sample_track([*build_grid(FOUR), *crossing]))) == 1
    blocks = find_lines(sample_track([*build_grid(FOUR), *(2000 + waypoint for waypoint in crossing)]))
    assert [len(block.frames) for block in blocks] == [4, 3]


@pytest.mark.parametrize("wavelength_m", [800, 2000, 4000, 9000])
@pytest.mark.parametrize("seed", range(4))
def test_wandering_lines_are_kept(wavelength_m, seed):
    rng, north_m = np.random.default_rng(seed), np.arange(0, 5000, 40)
    phases = 2 * np.pi * (north_m / wavelength_m + rng.random((5, 1)))
    lines = 1000 * np.arange(5)[:, None] + wavelength_m / 150 * np.sin(phases) + 1j * north_m
    nadirs = np.concatenate([line[:: (-1) ** index] for index, line in enumerate(lines)])
    points = find_line_points(GroundTrack.from_nadirs(nadirs, SWATH_M))
    assert len(points) == 5 and sum(map(len, points)) > 0.8 * len(nadirs)


def test_a_zigzag_keeps_every_leg():
    assert len(find_line_points(sample_track([150 * index + 1000j * (index % 2) for index in range(7)]))) == 6


def test_other_flights_give_the_axis_of_a_single_line():
    first, second = (sample_track([-4000 - 2000j, east_m, east_m + 1000j]) for east_m in (0, 3000))
    assert find_offsets_m(first, other_tracks=[second]) == pytest.approx([0], abs=1)
