"""Selection of a flight's survey lines: the axes along which legs lie side by side, without skewed or ferry legs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import cos, radians, tan

import numpy as np
import shapely
from numpy.typing import NDArray

from edgecount.geometry import complex_to_xy
from edgecount.survey.ferry import remove_ferry_legs
from edgecount.survey.legs import ON_COURSE_COSINE, SAME_TRACK_SWATHS, FlightLeg, GroundTrack, simplify_track
from edgecount.utils import InputError

_MAX_AXIS_COUNT = 12
_MAX_REFINEMENTS = 4
_SLOPE_TOLERANCE = 1e-3
_SAME_AXIS_COSINE = cos(radians(8))
_MIN_PAIR_OVERLAP = 0.25  # of the shorter leg
_MIN_COMPETING_LENGTH = 0.2  # of the longest axis; where no legs lie side by side, such an axis may be the line's
_SEGMENT_TOLERANCE_SWATHS = 0.1  # for splitting a leg into straight segments
_PARALLEL_SKEW = tan(radians(1.5))
_MIN_SKEW = tan(radians(0.75))
_CERTAIN_SKEW = tan(radians(8))
_SKEW_OUTLIER_FACTOR = 4  # times the skew that is typical of the lines' segments


@dataclass(frozen=True)
class LineBlock:
    """One block of parallel lines."""

    axis: complex  # a unit vector along the lines
    frames: list[NDArray[np.intp]]  # of each line
    ferry_frames: NDArray[np.intp]  # along the axis, but before the first line or after the last


@dataclass(frozen=True)
class _Candidate:
    axis: complex
    legs: list[FlightLeg]
    pair_count: int  # of legs that lie side by side
    score: float

    @property
    def length_m(self) -> float:
        return sum(leg.length_m for leg in self.legs)

    @property
    def frames(self) -> NDArray[np.intp]:
        return np.concatenate([leg.frames for leg in self.legs])


def find_lines(
    track: GroundTrack,
    bearing_deg: float | None = None,
    is_bounded: bool = False,
    other_tracks: Sequence[GroundTrack] = (),
) -> list[LineBlock]:
    """Return the blocks of survey lines of `track`.

    Args:
        bearing_deg: The bearing of the lines. By default it is inferred.
        is_bounded: Whether `track` was cut to the survey area's boundary.
        other_tracks: The survey's other flights, which give the axis of a flight with a single line.

    Raises:
        InputError: The geometry does not determine which legs are lines.
    """
    axes = _propose_axes(track) if bearing_deg is None else [np.exp(1j * radians(90 - bearing_deg))]
    candidates = [candidate for axis in axes if (candidate := _build_candidate(track, axis))]
    if not candidates:
        return []
    if any(candidate.pair_count for candidate in candidates):
        selected = _select_blocks(track, candidates)
    else:
        selected = _select_single_axis(track, candidates, other_tracks, is_bounded)
    blocks = []
    for candidate in selected:
        parallel_legs = _remove_skewed_parts(candidate.legs, track.swath_m)
        lines = remove_ferry_legs(parallel_legs, track.swath_m, is_bounded=is_bounded)
        is_aligned = track.find_aligned_frames(candidate.axis)
        frames = [line.frames[is_aligned[line.frames]] for line in lines if is_aligned[line.frames].any()]
        chords = np.array([track.nadirs[line[-1]] - track.nadirs[line[0]] for line in frames]) / candidate.axis
        axis = candidate.axis * np.exp(1j * np.angle((chords * np.sign(chords.real)).sum()))
        line_frames = np.concatenate([line.frames for line in lines])
        ferry_frames = np.setdiff1d(candidate.frames, line_frames)
        ferry_frames = ferry_frames[(ferry_frames < line_frames.min()) | (ferry_frames > line_frames.max())]
        blocks.append(LineBlock(complex(axis), frames, ferry_frames))
    return blocks


def _propose_axes(track: GroundTrack) -> list[complex]:
    """Return the peaks of the distance flown in each direction, highest first."""
    steps = np.diff(track.nadirs)
    is_steady = (track.courses[1:] * track.courses[:-1].conj()).real > ON_COURSE_COSINE
    courses = np.where(is_steady, track.courses[1:], track.segment_courses[0, :-1])
    distances_m = np.abs((steps * courses.conj()).real)
    trial_axes = np.exp(1j * np.radians(np.arange(0, 180, 2)))
    axes: list[complex] = []
    while distances_m.any() and len(axes) < _MAX_AXIS_COUNT:
        courses, distances_m = courses[distances_m > 0], distances_m[distances_m > 0]
        cosines = np.abs((courses / trial_axes[:, None]).real)
        is_close = cosines > _SAME_AXIS_COSINE
        best_index = int(((cosines**64 * is_close) @ distances_m).argmax())
        axes.append(complex(trial_axes[best_index]))
        distances_m = distances_m * ~is_close[best_index]
    return axes


def _build_candidate(track: GroundTrack, axis: complex) -> _Candidate | None:
    """Refine `axis` from the legs along it, whose slopes are more exact than their frames' courses."""
    for iteration in range(_MAX_REFINEMENTS + 1):
        if not (legs := track.find_legs(axis)):
            return None
        overlaps_m, slopes = _measure_pair_overlaps_m(legs, track.swath_m), np.array([leg.slope for leg in legs])
        is_paired = overlaps_m.any(axis=0) | overlaps_m.any(axis=1)
        weights = [leg.length_m for leg in legs]
        slope = np.median(slopes[is_paired]) if is_paired.any() else np.average(slopes, weights=weights)
        if abs(slope) < _SLOPE_TOLERANCE or iteration == _MAX_REFINEMENTS:
            break
        axis = complex(axis * np.exp(1j * np.arctan(slope)))
    return _Candidate(axis, legs, *_score_legs(legs, track.swath_m))


def _measure_pair_overlaps_m(legs: Sequence[FlightLeg], swath_m: float) -> NDArray[np.float64]:
    """Return the (N, N) lengths over which leg j runs beside leg i at a greater offset, without converging on it."""
    lows_m, highs_m = np.array([leg.extent_m for leg in legs]).T
    centres, slopes = np.array([leg.points.mean() for leg in legs]), np.array([leg.slope for leg in legs])
    ends_m = np.array([np.maximum.outer(lows_m, lows_m), np.minimum.outer(highs_m, highs_m)])
    offsets_m = centres.imag + slopes * (ends_m - centres.real)  # of leg j, at both ends of its overlap with leg i
    gaps_m = offsets_m - offsets_m.transpose(0, 2, 1)
    overlaps_m, lengths_m = ends_m[1] - ends_m[0], highs_m - lows_m
    is_pair = gaps_m.min(axis=0) > np.maximum(gaps_m.max(axis=0) / 2, SAME_TRACK_SWATHS * swath_m)
    is_pair &= overlaps_m > _MIN_PAIR_OVERLAP * np.minimum.outer(lengths_m, lengths_m)
    is_pair &= np.abs(np.subtract.outer(slopes, slopes)) < np.tan(np.arccos(_SAME_AXIS_COSINE))
    return np.asarray(overlaps_m * is_pair)


def _score_legs(legs: Sequence[FlightLeg], swath_m: float) -> tuple[int, float]:
    """Return the number of side-by-side pairs, and a score in which it outweighs length: ferry legs can be long."""
    overlaps_m = _measure_pair_overlaps_m(legs, swath_m)
    # The legs that join lines lie on two tracks, one along each edge of the block.
    gap_count = (np.diff(sorted(leg.offset_m for leg in legs)) > SAME_TRACK_SWATHS * swath_m).sum()
    pair_count = int(min(overlaps_m.any(axis=0).sum(), overlaps_m.any(axis=1).sum(), gap_count))
    return pair_count, pair_count * float(np.sqrt(overlaps_m.max(axis=1)).sum())


def _select_blocks(track: GroundTrack, candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Return the best candidate, and any other block of three or more lines that covers different ground."""
    paired = [candidate for candidate in candidates if candidate.pair_count]
    paired = [outer for outer in paired if not any(_is_round_trip(outer, inner, track.swath_m) for inner in paired)]
    best, *others = sorted(paired, key=lambda candidate: -candidate.score)
    blocks, frame_indices = [best], np.arange(len(track.nadirs))
    is_unassigned = np.ones(len(track.nadirs), bool)
    for other in others:
        run = _find_longest_boustrophedon(other.legs, track.swath_m)
        is_in_run = (frame_indices >= run[0].frames[0]) & (frame_indices <= run[-1].frames[-1])
        is_parallel = any(abs((other.axis / block.axis).real) > ON_COURSE_COSINE for block in blocks)
        if len(run) < 3 or is_parallel or is_in_run[best.frames].mean() > 0.5:
            continue
        is_unassigned &= ~is_in_run  # the legs that join the run's lines may be parallel to the best axis
        blocks[0] = _build_candidate(track.select_frames(is_unassigned), best.axis) or best
        hulls = [shapely.multipoints(complex_to_xy(track.nadirs[block.frames])).convex_hull for block in blocks]
        run_nadirs = track.nadirs[is_in_run]
        is_covered = shapely.contains_xy(shapely.union_all(hulls).buffer(track.swath_m), *complex_to_xy(run_nadirs).T)
        if is_covered.mean() < 0.5:
            blocks.append(_Candidate(other.axis, run, *_score_legs(run, track.swath_m)))
    return blocks


def _find_longest_boustrophedon(legs: Sequence[FlightLeg], swath_m: float) -> list[FlightLeg]:
    """Return the longest run of consecutive legs that lie side by side and alternate in direction."""
    overlaps_m, runs = _measure_pair_overlaps_m(legs, swath_m), [[legs[0]]]
    for index, (previous, leg) in enumerate(pairwise(legs)):
        overlap_m = overlaps_m[index, index + 1] + overlaps_m[index + 1, index]
        if previous.is_forward == leg.is_forward or overlap_m < max(previous.length_m, leg.length_m) / 3:
            runs.append([])
        runs[-1].append(leg)
    return max(runs, key=len)


def _is_round_trip(outer: _Candidate, inner: _Candidate, swath_m: float) -> bool:
    """Return whether `outer` is only a leg out to the lines of `inner`, the legs that join them, and a leg back."""
    lines = _find_longest_boustrophedon(inner.legs, swath_m)
    if len(lines) < max(2, len(outer.legs) - 1) or len(_find_longest_boustrophedon(outer.legs, swath_m)) > 2:
        return False
    starts_before = outer.legs[0].frames.mean() < lines[0].frames[0]
    ends_after = outer.legs[-1].frames.mean() > lines[-1].frames[-1]
    return bool(starts_before and ends_after) and inner.length_m > outer.length_m / 20


def _select_single_axis(
    track: GroundTrack, candidates: Sequence[_Candidate], other_tracks: Sequence[GroundTrack], is_bounded: bool
) -> list[_Candidate]:
    """Choose among candidates none of whose legs lie side by side."""

    def score_with_other_flights(candidate: _Candidate) -> float:
        other_legs = [leg for other in other_tracks for leg in other.find_legs(candidate.axis)]
        score = _score_legs([*candidate.legs, *other_legs], track.swath_m)[1]
        return score if other_legs and score > _score_legs(other_legs, track.swath_m)[1] else 0

    if score_with_other_flights(best := max(candidates, key=score_with_other_flights)):
        return [best]
    best = max(candidates, key=lambda candidate: candidate.length_m)
    path_m = np.abs(np.diff(track.nadirs[(track.courses != 0) | track.segment_courses.any(axis=0)])).sum()
    if all(leg.length_m < track.swath_m for leg in best.legs) and best.length_m < path_m / 2:
        return []  # fragments of an orbit or a hover
    for competitor in () if is_bounded else candidates:
        competitor_legs = [leg for leg in competitor.legs if np.isin(leg.frames, best.frames).mean() < 0.5]
        if sum(leg.length_m for leg in competitor_legs) > max(_MIN_COMPETING_LENGTH * best.length_m, track.swath_m):
            bearings = (f"{(90 - np.degrees(np.angle(candidate.axis))) % 180:.0f}°" for candidate in (best, competitor))
            raise InputError(
                f"it has legs at {' and at '.join(bearings)} and none lie side by side, so either may be a ferry "
                "leg; give the survey area with --boundary, or the lines' direction with --bearing"
            )
    return [best]


def _remove_skewed_parts(legs: Sequence[FlightLeg], swath_m: float) -> list[FlightLeg]:
    """Return `legs` without those that cross the lines, and without the ends that bend away from a line.

    The result's points are rotated onto the lines' common direction. Legs that have none, and zigzags, are unchanged.
    """
    segments = [_split_leg(leg, swath_m) for leg in legs]
    if (line_slope := _find_common_slope(legs, segments, swath_m)) is None:
        return list(legs)
    min_skews = [
        min(abs(part.slope - line_slope) for part in parts if part.length_m >= leg.length_m / (2 * len(parts)))
        for leg, parts in zip(legs, segments, strict=True)
    ]
    skew_limit = max(_MIN_SKEW, _SKEW_OUTLIER_FACTOR * _measure_typical_skew(segments, line_slope))
    is_crossing = np.greater(min_skews, skew_limit)
    is_zigzag = is_crossing[1::2].all() and len(legs) > 2
    if is_zigzag or (is_crossing[::2].all() and len(legs) > 5):
        return list(legs)

    offsets_m = sorted(leg.offset_m for leg, crosses in zip(legs, is_crossing, strict=True) if not crosses)
    spacing_m = float(np.median(np.diff(offsets_m))) if len(offsets_m) > 1 else swath_m
    lines, rotation = [], np.exp(-1j * np.arctan(line_slope))
    for index, (leg, parts) in enumerate(zip(legs, segments, strict=True)):
        skews = np.abs([part.slope - line_slope for part in parts])
        is_parallel = (skews <= skew_limit) | (skews * [part.length_m for part in parts] < swath_m / 4)
        is_parallel &= [part.length_m >= min(swath_m / 2, leg.length_m / len(parts)) for part in parts]
        if is_parallel.any():
            first, last = (parts[part_index] for part_index in np.flatnonzero(is_parallel)[[0, -1]])
            leg = leg.select_points((leg.frames >= first.frames[0]) & (leg.frames <= last.frames[-1]))
        # A line that was flown by hand may be a few degrees off, but it does not approach its neighbour.
        skew = abs(leg.slope - line_slope)
        is_terminal = index in (0, len(legs) - 1)
        is_drifting = is_terminal and skew * leg.length_m > min(spacing_m, 2 * swath_m) / 2
        if skew <= skew_limit or not (is_drifting or (skew > _CERTAIN_SKEW and skew * leg.length_m > swath_m / 8)):
            lines.append(FlightLeg(leg.frames, leg.points * rotation))
    return lines or list(legs)


def _measure_typical_skew(segments: Sequence[Sequence[FlightLeg]], line_slope: float) -> float:
    """Return the lower tertile, over the legs, of the skew that half of a leg's frames exceed."""
    median_skews = [
        np.median(np.repeat([abs(part.slope - line_slope) for part in parts], [len(part.frames) for part in parts]))
        for parts in segments
    ]
    line_skews = sorted(skew for skew in median_skews if skew < _CERTAIN_SKEW) or [0]
    return float(line_skews[(len(line_skews) - 1) // 3])


def _split_leg(leg: FlightLeg, swath_m: float) -> list[FlightLeg]:
    vertices = simplify_track(leg.points, _SEGMENT_TOLERANCE_SWATHS * swath_m).tolist()
    return [FlightLeg(leg.frames[first : last + 1], leg.points[first : last + 1]) for first, last in pairwise(vertices)]


def _find_common_slope(legs: Sequence[FlightLeg], segments: list[list[FlightLeg]], swath_m: float) -> float | None:
    """Return the slope that the most legs have, or None if no two have the same.

    A leg votes with each of its segments, and as a whole, since no segment of a wandering line has its direction.
    """
    rows = [
        (leg_index, part.slope, part.length_m)
        for leg_index, (leg, parts) in enumerate(zip(legs, segments, strict=True))
        for part in (leg, *parts)
        if part.length_m >= swath_m and abs(part.slope) < _CERTAIN_SKEW
    ]
    if not rows:
        return None
    leg_indices, slopes, lengths_m = np.array(rows).T
    is_parallel = np.abs(np.subtract.outer(slopes, slopes)) < _PARALLEL_SKEW
    leg_starts = np.unique(leg_indices, return_index=True)[1]
    votes = np.maximum.reduceat(is_parallel * np.sqrt(lengths_m), leg_starts, axis=1)  # by slope and leg
    scores = (np.count_nonzero(votes, axis=1) - 1) * votes.sum(axis=1)
    return float(np.median(slopes[is_parallel[scores.argmax()]])) if scores.any() else None
