"""Extraction of the straight legs of a flight that run along a given axis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import cos, radians

import numpy as np
import shapely
from numpy.typing import NDArray

from edgecount.geometry import GroundPoints

ON_COURSE_COSINE = cos(radians(20))
SAME_TRACK_SWATHS = 0.05  # legs whose lateral offsets differ by less follow one track
_MAX_DRIFT = 0.05  # lateral metres per metre of a gap in a line
_MAX_DETOUR = 1.5  # path length over distance; across a longer detour no drift is allowed
_MIN_SEGMENT_SWATHS = 1 / 8
_SHORT_SEGMENT_SWATHS, _SHORT_SEGMENT_FRAMES = 2, 6  # below either, `_compute_courses` leaves too little of a line
_MAX_DEVIATION = 0.06  # of a short segment's frames from its chord, relative to its length
_MAX_BEND_RAD, _MIN_CORNER_RAD = radians(5), radians(60)
_MIN_RELATIVE_LENGTH = 0.2  # of a short segment, to the flight's lines; a shorter one is part of a manoeuvre


@dataclass(frozen=True, eq=False)
class FlightLeg:
    """A straight run. `points` are its frames' positions in metres: real along the axis, imaginary across it."""

    frames: NDArray[np.intp]
    points: GroundPoints

    @cached_property
    def extent_m(self) -> tuple[float, float]:
        return float(self.points.real.min()), float(self.points.real.max())

    @property
    def length_m(self) -> float:
        return self.extent_m[1] - self.extent_m[0]

    @cached_property
    def offset_m(self) -> float:
        return float(np.median(self.points.imag))

    @property
    def is_forward(self) -> bool:
        return bool(self.points[-1].real > self.points[0].real)

    @cached_property
    def slope(self) -> float:
        """Lateral metres per metre along the axis, by least squares."""
        centred = self.points - self.points.mean()
        return float(centred.real @ centred.imag / (centred.real @ centred.real)) if self.length_m else 0.0

    def select_points(self, mask: NDArray[np.bool_]) -> FlightLeg:
        return FlightLeg(self.frames[mask], self.points[mask])

    def measure_overlap_m(self, other: FlightLeg) -> float:
        """Return the length along the axis that both legs cover; negative for a gap."""
        return min(self.extent_m[1], other.extent_m[1]) - max(self.extent_m[0], other.extent_m[0])


@dataclass(frozen=True)
class GroundTrack:
    """A flight's frames in time order. Courses are unit complex numbers, or 0 where a frame has none."""

    nadirs: GroundPoints  # (N,)
    swath_m: float
    courses: GroundPoints  # (N,)
    segment_courses: GroundPoints  # (2, N), of the short straight segments that leave and that reach each frame

    @classmethod
    def from_nadirs(cls, nadirs: GroundPoints, swath_m: float) -> GroundTrack:
        return cls(nadirs, swath_m, _compute_courses(nadirs, swath_m), _compute_segment_courses(nadirs, swath_m))

    def select_frames(self, mask: NDArray[np.bool_]) -> GroundTrack:
        """Return the track with no course outside `mask`. Frame indices do not change."""
        return replace(self, courses=self.courses * mask, segment_courses=self.segment_courses * mask)

    def find_legs(self, axis: complex) -> list[FlightLeg]:
        """Return the legs within 20° of the unit vector `axis`, in either direction, in time order.

        A leg continues after a swerve, a circle or a gap, if it keeps to its track.
        """
        points, swath_m = self.nadirs / axis, self.swath_m
        cosines = self._compute_cosines(axis)
        is_aligned = np.abs(cosines) > ON_COURSE_COSINE
        is_in_segment = is_aligned[1:].any(axis=0)
        directions = np.sign(cosines[is_aligned.argmax(axis=0), np.arange(len(points))])

        frames = np.flatnonzero(is_aligned.any(axis=0))
        steps = np.diff(points[frames]) * directions[frames[1:]]
        path_m = np.r_[0, np.abs(np.diff(points)).cumsum()]
        is_direct = np.diff(path_m[frames]) < _MAX_DETOUR * np.abs(steps)
        is_break = np.abs(steps.imag) > swath_m / 2 + _MAX_DRIFT * np.abs(steps.real) * is_direct
        is_break |= (np.diff(directions[frames]) != 0) | (steps.real < -_MIN_SEGMENT_SWATHS * swath_m)
        runs = np.split(frames, np.flatnonzero(is_break) + 1)
        fragments = [FlightLeg(run, points[run]) for run in runs if len(run) > 1]
        if not fragments:
            return []
        line_length_m = sorted(fragment.length_m for fragment in fragments)[-3:][0]  # the two longest may be ferry legs
        min_short_m = max(_MIN_RELATIVE_LENGTH * line_length_m, _MIN_SEGMENT_SWATHS * swath_m)

        # An orbit has short straight arcs too, so a short leg needs a straight segment, or a long line in the flight.
        has_line = any(fragment.length_m >= swath_m for fragment in fragments)

        def is_long_enough(leg: FlightLeg, min_length_m: float) -> bool:
            is_straight = has_line or bool(is_in_segment[leg.frames].any())
            return leg.length_m >= min_length_m or (is_straight and leg.length_m >= min_short_m)

        legs: list[FlightLeg] = []
        for fragment in (fragment for fragment in fragments if is_long_enough(fragment, swath_m / 2)):
            if legs and _is_continuation(legs[-1], fragment, swath_m):
                legs[-1] = FlightLeg(np.r_[legs[-1].frames, fragment.frames], np.r_[legs[-1].points, fragment.points])
            else:
                legs.append(fragment)
        return [_extend_to_turns(leg, points, swath_m) for leg in legs if is_long_enough(leg, swath_m)]

    def find_aligned_frames(self, axis: complex) -> NDArray[np.bool_]:
        """Return which frames are on course along `axis`. Those next to a long leg's turns are not."""
        return np.asarray((np.abs(self._compute_cosines(axis)) > ON_COURSE_COSINE).any(axis=0))

    def _compute_cosines(self, axis: complex) -> NDArray[np.float64]:
        return np.asarray((np.vstack([self.courses, self.segment_courses]) / axis).real)


def _compute_courses(points: GroundPoints, swath_m: float) -> GroundPoints:
    """Return the direction of travel at each point, measured over one swath's length; 0 in a hover or a sharp turn."""
    path_m = np.r_[0, np.abs(np.diff(points)).cumsum()]
    ahead_m, behind_m = (np.clip(path_m + side * swath_m / 2, 0, path_m[-1]) for side in (1, -1))
    chords = np.interp(ahead_m, path_m, points) - np.interp(behind_m, path_m, points)
    is_straight = np.abs(chords) > ON_COURSE_COSINE * (ahead_m - behind_m)
    return np.where(is_straight, np.exp(1j * np.angle(chords)), 0)


def simplify_track(points: GroundPoints, tolerance_m: float) -> NDArray[np.intp]:
    """Return the indices of the points that Douglas-Peucker simplification keeps, with the first and the last."""
    indexed_track = shapely.linestrings(points.real, points.imag, np.arange(len(points)))
    simplified = shapely.simplify(indexed_track, tolerance_m, preserve_topology=False)
    indices = shapely.get_coordinates(simplified, include_z=True)[:, 2].astype(np.intp)
    return np.unique(np.r_[0, indices, len(points) - 1])


def _extend_to_turns(leg: FlightLeg, points: GroundPoints, swath_m: float) -> FlightLeg:
    """Add the frames between each end of `leg` and its turn, so that extents compare equally with and without one."""
    extensions = []
    for end, increment in ((leg.frames[0], -1), (leg.frames[-1], 1)):
        indices = np.arange(end, len(points) if increment > 0 else -1, increment)
        displacements = (points[indices] - points[end]) * increment * (1 if leg.is_forward else -1)
        is_on_track = np.abs(displacements.imag - leg.slope * displacements.real)[1:] < SAME_TRACK_SWATHS * swath_m
        is_on_track &= (np.diff(displacements.real) > 0) & (displacements.real[:-1] < swath_m)
        extensions.append(indices[1:][np.logical_and.accumulate(is_on_track)])
    frames = np.r_[extensions[0][::-1], leg.frames, extensions[1]]
    return FlightLeg(frames, points[frames])


def _is_continuation(leg: FlightLeg, fragment: FlightLeg, swath_m: float) -> bool:
    step = (fragment.points[0] - leg.points[-1]) * (1 if leg.is_forward else -1)
    is_next_line = step.real < -leg.length_m / 2 and abs(step.imag) > SAME_TRACK_SWATHS * swath_m
    return leg.is_forward == fragment.is_forward and abs(step.imag) <= swath_m / 2 and not is_next_line


def _compute_segment_courses(nadirs: GroundPoints, swath_m: float) -> GroundPoints:
    """Return the (2, N) courses of the lines that are too short, or have too few frames, for `_compute_courses`."""
    courses = np.zeros((2, len(nadirs)), complex)
    if len(nadirs) < 2 or not np.isfinite(swath_m):
        return courses
    vertices = simplify_track(nadirs, SAME_TRACK_SWATHS * swath_m)
    vertices = vertices[np.r_[True, _measure_turns_rad(nadirs[vertices]) > 2 * _MAX_BEND_RAD, True]]  # turns and ends
    turns_rad = np.r_[np.pi, _measure_turns_rad(nadirs[vertices]), np.pi]
    typical_step_m = np.median(np.abs(np.diff(nadirs)))
    for index, (first, last) in enumerate(pairwise(vertices.tolist())):
        chord, frame_count = nadirs[last] - nadirs[first], last - first + 1
        is_short = abs(chord) < _SHORT_SEGMENT_SWATHS * swath_m or frame_count <= _SHORT_SEGMENT_FRAMES
        is_jump = frame_count == 2 and abs(chord) > 1.5 * typical_step_m  # the camera was off between two lines
        if not is_short or is_jump or abs(chord) < _MIN_SEGMENT_SWATHS * swath_m:
            continue
        turn_rad, margin = turns_rad[index : index + 2].min(), frame_count // 5
        deviation = np.abs(((nadirs[first:last] - nadirs[first]) / chord).imag).max()
        has_corners = turn_rad > _MIN_CORNER_RAD and deviation < _MAX_DEVIATION
        # A line between rounded turns bends only at its ends, and an arc of an orbit bends throughout.
        [bend_rad] = _measure_turns_rad(nadirs[[first + margin, (first + last) // 2, last - margin]])
        if has_corners or (frame_count > 2 and bend_rad < min(_MAX_BEND_RAD, turn_rad / 6)):
            courses[0, first:last] = courses[1, first + 1 : last + 1] = chord / abs(chord)
    return courses


def _measure_turns_rad(points: GroundPoints) -> NDArray[np.float64]:
    steps = np.diff(points)
    return np.asarray(np.abs(np.angle(steps[1:] * steps[:-1].conj())))
