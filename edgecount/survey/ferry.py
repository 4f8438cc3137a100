"""Classification of parallel legs as survey lines or ferry legs, from their geometry alone.

A leg is compared with reference legs that are taken to be lines. A line of an irregular design may differ from them
in one respect, so a leg is a ferry leg only if it differs in two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal, get_args

import numpy as np

from edgecount.survey.legs import SAME_TRACK_SWATHS, FlightLeg
from edgecount.utils import InputError

_OUTLIER_FACTOR = 3  # times the largest deviation among the reference lines
_MIN_OVERHANG = 0.2  # of a line's length; more where there are fewer than four reference lines
_SPACING_TOLERANCE = 0.12  # of the line spacing
_MAX_SPACINGS = 2.5  # from equally spaced lines to one more
_MIN_SYSTEMATIC_LINES = 5  # so many equally spaced lines do not occur by chance
_MIN_LINES_FOR_TRIMMING = 10  # with fewer, one leg has too much weight in the total to be assumed a line
_REMOTE_PROBABILITY = 0.005  # that randomly spaced lines leave so wide a gap at one edge

_LegClass = Literal["ferry", "trim", "ambiguous", "line"]  # by priority; trim: a line that continues as a ferry leg
_Position = Literal["first", "middle", "last"]
_TERMINAL_POSITIONS: dict[int, _Position] = {-1: "last", 0: "first"}  # by index


@dataclass(frozen=True)
class _LegFeatures:
    """How a leg differs from the reference lines."""

    overhangs_at_start: bool
    overhangs_at_end: bool
    has_line_extent: bool  # both of its ends are level with a line's
    is_disjoint: bool  # it lies beside no line
    is_retrace: bool
    is_out_of_order: bool  # the lines advance across the area in one direction, and it does not
    is_between_lines: bool
    is_remote: bool
    spacings_from_lines: float | None  # to the nearest line; None unless the lines are equally spaced

    @property
    def is_off_spacing(self) -> bool:
        spacings = self.spacings_from_lines
        return spacings is not None and abs(spacings - round(spacings)) > _SPACING_TOLERANCE


def remove_ferry_legs(legs: Sequence[FlightLeg], swath_m: float, *, is_bounded: bool) -> list[FlightLeg]:
    """Return those of `legs` that are survey lines, without any ferry flight that continues them. At least one remains.

    Args:
        legs: Along one axis, in time order.
        is_bounded: Whether the legs were cut to the survey area, so that their extents are no evidence.

    Raises:
        InputError: A leg may equally be a line or a ferry leg.
    """
    lines = list(legs) if is_bounded else _remove_excursions(_remove_transits(legs), swath_m)
    while len(lines) > 1:
        classes = _classify_terminal_legs(lines, swath_m, is_bounded)
        index = min(classes, key=lambda index: get_args(_LegClass).index(classes[index]))
        if classes[index] == "line":
            break
        if classes[index] == "ambiguous":
            raise _build_ambiguity_error(lines[index], _TERMINAL_POSITIONS[index], _get_reference(lines, index))
        if classes[index] == "ferry":
            del lines[index]
        else:
            lines[index] = _trim_to_extent(lines[index], _get_reference(lines, index))
            lines = [line for line in lines if len(line.frames) > 1]
    return lines


def _get_reference(lines: Sequence[FlightLeg], terminal_index: int) -> list[FlightLeg]:
    """Return the other legs, without the other terminal leg unless it is needed."""
    return list(lines[1:-1]) if len(lines) > 3 else [line for line in lines if line is not lines[terminal_index]]


def _classify_terminal_legs(lines: Sequence[FlightLeg], swath_m: float, is_bounded: bool) -> dict[int, _LegClass]:
    """Classify the last and the first leg. Each is a reference for the other if it is itself a line."""
    classes = {
        index: _classify_leg(lines[index], position, _get_reference(lines, index), swath_m, is_bounded)
        for index, position in _TERMINAL_POSITIONS.items()
    }
    if len(lines) <= 3:
        return classes
    references = {-1: lines[:-1], 0: lines[1:]}
    return {
        index: _classify_leg(lines[index], position, references[index], swath_m, is_bounded)
        if classes[-1 - index] == "line" and classes[index] != "trim"
        else classes[index]
        for index, position in _TERMINAL_POSITIONS.items()
    }


def _classify_leg(
    leg: FlightLeg, position: _Position, reference: Sequence[FlightLeg], swath_m: float, is_bounded: bool
) -> _LegClass:
    features = _compute_leg_features(leg, reference, swath_m)
    if features.is_off_spacing and features.is_out_of_order:
        return "ferry"
    if is_bounded:
        return "line"
    if features.overhangs_at_start or features.overhangs_at_end:
        return _classify_overhanging_leg(features, position, len(reference))
    if position == "middle":
        return "line"
    # Mission planners close an area with a line at less than the spacing, and random designs skip a spacing.
    spacings = features.spacings_from_lines or 0
    if spacings > _MAX_SPACINGS or (features.is_off_spacing and spacings > 1):
        is_short = leg.length_m < np.median([line.length_m for line in reference]) / 4
        return "ferry" if len(reference) >= _MIN_SYSTEMATIC_LINES or is_short else "ambiguous"
    return "ambiguous" if features.is_remote and not features.has_line_extent else "line"


def _classify_overhanging_leg(features: _LegFeatures, position: _Position, reference_count: int) -> _LegClass:
    if features.is_retrace or features.is_out_of_order:
        return "ferry"
    if features.is_disjoint:
        return "ferry" if reference_count > 1 else "ambiguous"
    if position == "middle":
        return "line"
    if features.is_off_spacing or features.is_remote or (features.spacings_from_lines or 0) > 1 + _SPACING_TOLERANCE:
        return "ferry"
    if features.overhangs_at_end if position == "first" else features.overhangs_at_start:
        return "line"  # a ferry leg would overhang only at the end that leads to the take-off point
    if features.is_between_lines or reference_count >= _MIN_LINES_FOR_TRIMMING:
        return "trim"
    return "ambiguous"


def _compute_leg_features(leg: FlightLeg, reference: Sequence[FlightLeg], swath_m: float) -> _LegFeatures:
    offsets_m = np.array([line.offset_m for line in reference])
    gaps_m = np.diff(np.sort(offsets_m))
    gaps_m = gaps_m[gaps_m > max(SAME_TRACK_SWATHS * swath_m, min(gaps_m.max(initial=0), swath_m) / 5)]
    spacing_m = float(np.median(gaps_m)) if len(gaps_m) else swath_m
    tolerance = _SPACING_TOLERANCE if len(gaps_m) + 1 >= _MIN_SYSTEMATIC_LINES else _SPACING_TOLERANCE / 4
    is_regular = len(gaps_m) > 1 and np.abs(gaps_m / spacing_m - 1).max() < tolerance
    distance_m, same_track_m = float(np.abs(offsets_m - leg.offset_m).min()), min(spacing_m, swath_m) / 4

    def is_monotonic(legs: Sequence[FlightLeg]) -> bool:
        steps_m = np.diff([line.offset_m for line in sorted(legs, key=lambda line: line.frames[0])])
        return bool((steps_m > -same_track_m).all() or (steps_m < same_track_m).all())

    extents_m = np.array([line.extent_m for line in reference])
    overhangs_m = extents_m.min() - leg.extent_m[0], leg.extent_m[1] - extents_m.max()
    is_retrace = distance_m < same_track_m
    limit_m = swath_m if is_retrace else _compute_overhang_limit_m(reference, swath_m)
    width_m = float(np.ptp(offsets_m))
    return _LegFeatures(
        overhangs_at_start=overhangs_m[0 if leg.is_forward else 1] > limit_m,
        overhangs_at_end=overhangs_m[1 if leg.is_forward else 0] > limit_m,
        has_line_extent=bool(np.abs(extents_m - leg.extent_m).max(axis=1).min() < swath_m),
        is_disjoint=all(leg.measure_overlap_m(line) < line.length_m / 4 for line in reference),
        is_retrace=is_retrace,
        is_out_of_order=is_monotonic(reference) and not is_monotonic([*reference, leg]),
        is_between_lines=bool(offsets_m.min() < leg.offset_m < offsets_m.max()),
        is_remote=len(gaps_m) > 1 and (width_m / (width_m + distance_m)) ** len(gaps_m) < _REMOTE_PROBABILITY,
        spacings_from_lines=distance_m / spacing_m if is_regular else None,
    )


def _compute_overhang_limit_m(reference: Sequence[FlightLeg], swath_m: float) -> float:
    """Return how far a line may extend beyond `reference`, given how much the reference lines' ends vary."""
    neighbours = list(pairwise(sorted(reference, key=lambda line: line.frames[0])))
    overlapping = [(line, following) for line, following in neighbours if line.measure_overlap_m(following) > 0]
    max_step_m = np.inf
    if len(overlapping) > len(neighbours) / 2:  # the other steps lead from one block of lines to the next
        neighbours, max_step_m = overlapping, max(line.length_m for line in reference)
    steps_m = np.abs([np.subtract(line.extent_m, following.extent_m) for line, following in neighbours])
    min_overhang_m = _MIN_OVERHANG * max(1, 4 / len(reference)) * np.median([line.length_m for line in reference])
    return float(max(swath_m, min_overhang_m, min(_OUTLIER_FACTOR * steps_m.max(initial=0), max_step_m)))


def _trim_to_extent(leg: FlightLeg, reference: Sequence[FlightLeg]) -> FlightLeg:
    """Return the part of `leg` that lies beside the reference lines."""
    extents_m = np.array([line.extent_m for line in reference])
    return leg.select_points((leg.points.real >= extents_m.min()) & (leg.points.real <= extents_m.max()))


def _remove_transits(legs: Sequence[FlightLeg]) -> list[FlightLeg]:
    """Remove the legs that lead along the axis from one block of lines to the next."""
    lines, line_length_m = list(legs), np.median([leg.length_m for leg in legs])
    for previous, leg, following in zip(legs[1:], legs[2:], legs[3:-1], strict=False):  # a block has two lines
        gap_m = -previous.measure_overlap_m(following)
        overlaps_m = leg.measure_overlap_m(previous), leg.measure_overlap_m(following)
        bridged_m = leg.length_m - sum(max(overlap_m, 0) for overlap_m in overlaps_m)
        is_in_gap = all(
            min(previous.extent_m[side], following.extent_m[side]) <= leg.extent_m[1]
            and leg.extent_m[0] <= max(previous.extent_m[side], following.extent_m[side])
            for side in (0, 1)
        )
        if not is_in_gap or min(gap_m, bridged_m) < 1.5 * line_length_m:
            continue
        if max(overlaps_m) > line_length_m / 2:
            raise _build_ambiguity_error(leg, "middle", [previous, following])
        lines.remove(leg)
    return lines


def _remove_excursions(legs: Sequence[FlightLeg], swath_m: float) -> list[FlightLeg]:
    """Remove mid-flight ferry legs, as for a battery change: one or two consecutive legs that overhang the others."""
    if len(legs) < 5:
        return list(legs)
    extents_m = np.array([leg.extent_m for leg in legs])
    overhangs_m = ((extents_m - np.median(extents_m, axis=0)) * [-1, 1]).max(axis=1)
    is_outlier = overhangs_m > max(swath_m, _MIN_OVERHANG * np.median(np.diff(extents_m)))
    runs = [list(run) for is_run, run in groupby(range(len(legs)), key=is_outlier.__getitem__) if is_run]
    outlier_indices = {index for run in runs if len(run) <= 2 for index in run}
    reference = [leg for index, leg in enumerate(legs) if index not in outlier_indices]
    if len(reference) < 3:
        return list(legs)
    # An outbound or return flight in two parts has one direction, whereas two long lines alternate.
    dog_legs: dict[int, _Position] = {}
    if 0 in outlier_indices and legs[0].is_forward == legs[1].is_forward:
        dog_legs[1] = "first"
    if len(legs) - 1 in outlier_indices and legs[-1].is_forward == legs[-2].is_forward:
        dog_legs[len(legs) - 2] = "last"
    lines = []
    for index, leg in enumerate(legs):
        should_classify = index in outlier_indices and 0 < index < len(legs) - 1
        position = dog_legs.get(index, "middle")
        leg_class = _classify_leg(leg, position, reference, swath_m, is_bounded=False) if should_classify else "line"
        if leg_class == "ambiguous":
            raise _build_ambiguity_error(leg, position, reference)
        if leg_class != "ferry":
            lines.append(_trim_to_extent(leg, reference) if leg_class == "trim" else leg)
    return lines


def _build_ambiguity_error(leg: FlightLeg, position: _Position, reference: Sequence[FlightLeg]) -> InputError:
    distance_m = min(abs(leg.offset_m - line.offset_m) for line in reference)
    line_length_m = np.median([line.length_m for line in reference])
    subject = "a leg between two blocks of lines" if position == "middle" else f"its {position} parallel leg"
    return InputError(
        f"{subject} may be a transect or a ferry leg: it is {leg.length_m:,.0f} m long and {distance_m:,.0f} m from "
        f"the nearest line, and the lines are {line_length_m:,.0f} m long; give the survey area with --boundary"
    )
