"""Segmentation of flights into transects, each with the ground that it covered and the animals on that ground."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from edgecount.geometry import Georeference, GroundPoints, LocalProjection, geojson_to_ground, ground_to_lon_lat_shapes
from edgecount.options import EstimateOptions
from edgecount.results import FlightResults, Validation, assess_validation, format_validation, merge_outlines
from edgecount.review import ReviewMetrics, ReviewState
from edgecount.storage import FrameRow
from edgecount.survey.legs import GroundTrack
from edgecount.survey.lines import LineBlock, find_lines
from edgecount.survey.population import WHOLE_AREA, Transect, TransectSample
from edgecount.utils import InputError

logger = logging.getLogger(__name__)

_OFF_LINE_KEY = "frames in turns and between lines"
_MAX_OFF_LINE_RATIO = 0.6  # of such frames to the frames on lines
_MIN_NEW_FRACTION = 0.1  # of a line's ground; with less, it repeats an earlier line
_HALF_SCALE_STEP = 2 ** (1 / 8)  # a tested size represents every size that rounds to it
_MAX_STRATA_OVERLAP = 1e-3  # as a fraction of their area; hand-drawn edges never coincide exactly


@dataclass(frozen=True)
class ReviewedFlight:
    directory: Path
    state: ReviewState
    metrics: ReviewMetrics

    @property
    def validation(self) -> Validation | None:
        return assess_validation(self.state.results.metadata.model, (frame.row for frame in self.state.results.frames))


@dataclass
class _Strip:
    stratum: str
    flight_name: str
    shape: Any  # in the survey's projection
    measures: dict[str, float | int]
    counts: Counter[str] = field(default_factory=Counter)
    absorbed: Any = field(default_factory=shapely.Polygon)  # the part of `shape` that repeats of the line added


def sample_flights(
    flights: Sequence[ReviewedFlight], boundaries: Sequence[dict[str, Any]], options: EstimateOptions
) -> TransectSample:
    """Segment `flights` into transects. The result does not depend on their order.

    Args:
        flights: Each must have a census with geographic positions.
        boundaries: The polygons of the strata, from `read_boundaries`; empty for one unbounded stratum.
        options: Its `bearing`, `max_bank` and `max_gsd_cm` select the lines, the frames and the ground.

    Raises:
        InputError: The models detect different species, the strata overlap, or no line can be identified.
    """
    flights = sorted(flights, key=lambda flight: (_get_sort_key(flight.state.results), flight.directory.resolve()))
    _check_same_species(flights)
    projection = flights[0].state.results.projection
    assert projection
    polygons = _project_strata(boundaries, projection)
    mapped_flights = [_MappedFlight(flight, projection, options) for flight in flights]
    builder = _StripBuilder(mapped_flights, polygons or {WHOLE_AREA: None}, options.bearing)
    excluded_counts = {cause: count for cause, count in builder.excluded_counts.items() if count}
    if not (strips := builder.strips):
        causes = "; ".join(f"{count:,} {cause}" for cause, count in excluded_counts.items())
        raise InputError(f"no straight line over usable ground was flown, so there is no transect ({causes})")

    notes = [note for flight in flights for note in _list_flight_notes(flight)]
    off_count = builder.excluded_counts[_OFF_LINE_KEY]
    if off_count > _MAX_OFF_LINE_RATIO * sum(strip.measures["frames"] for strip in strips):
        notes.append(f"{off_count:,} frames are off the lines' bearing. If the wrong legs were taken, give --bearing")
    species_names = [name for flight in flights for name in flight.metrics.species]
    transects = []
    for number, strip in enumerate(strips, 1):
        counts = {name: strip.counts[name] for name in species_names}
        area_km2 = strip.shape.area / 1e6
        transects.append(Transect(str(number), strip.stratum, area_km2, counts, strip.flight_name, strip.measures))
    return TransectSample(
        transects,
        notes,
        stratum_areas_km2={name: polygon.area / 1e6 for name, polygon in polygons.items()},
        off_transect_counts={name: builder.count_off_transects(name) for name in polygons},
        correction_factors={
            (str(flight.directory), name): metrics.corrected_count * (1 / metrics.checked_count)
            for flight in flights
            for name, metrics in flight.metrics.species.items()
            if metrics.corrected_count and metrics.checked_count
        },
        review_statuses={str(flight.directory): flight.metrics.status for flight in flights},
        validation_statuses={
            str(flight.directory): verdict.status for flight in flights if (verdict := flight.validation)
        },
        excluded_counts=excluded_counts,
        lon_lat_shapes=ground_to_lon_lat_shapes([strip.shape for strip in strips], projection),
    )


def measure_strata_km2(boundaries: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Return each stratum's area by name, in a projection that is centred on the first of `boundaries`."""
    lon, lat = shapely.geometry.shape(boundaries[0]["geometry"]).representative_point().coords[0]
    return {name: shape.area / 1e6 for name, shape in _project_strata(boundaries, LocalProjection(lat, lon)).items()}


def _project_strata(boundaries: Sequence[dict[str, Any]], projection: LocalProjection) -> dict[str, Any]:
    """Return each stratum's Shapely geometry in metres, by name. Polygons with the same name are one stratum.

    Raises:
        InputError: Two strata overlap.
    """
    strata: dict[str, Any] = {}
    for boundary in boundaries:
        name = boundary["name"]
        strata[name] = geojson_to_ground(boundary["geometry"], projection) | strata.get(name, shapely.Polygon())
    shapes = list(strata.values())
    if shapely.area(shapes).sum() > (1 + _MAX_STRATA_OVERLAP) * shapely.union_all(shapes).area:
        raise InputError(f"the strata overlap, so some ground would be estimated twice: {', '.join(strata)}")
    return strata


class _MappedFlight:
    """One flight in the survey's projection: its ground track, each frame's usable ground, and its animals.

    Frame offsets index `frames`, which holds only the frames that have a geographic position.
    """

    def __init__(self, flight: ReviewedFlight, projection: LocalProjection, options: EstimateOptions) -> None:
        self.name = str(flight.directory)
        self._state = state = flight.state
        self._projection = projection
        self._max_gsd_m = options.max_gsd_cm and options.max_gsd_cm / 100
        self.frames = [frame for frame in state.results.frames if frame.projection]
        self.unlocated_frame_count = len(state.results.frames) - len(self.frames)
        self._georeferences = [frame.georeference for frame in self.frames if frame.georeference]
        outlines = [frame.footprint for frame in self.frames]
        sides_m = [np.abs(np.diff(np.r_[outline, outline[:1]])).sum() / 4 for outline in outlines if len(outline)]
        nadirs = self._reproject(np.array([georeference.nadir for georeference in self._georeferences]))
        self.track = GroundTrack.from_nadirs(nadirs, float(np.median(sides_m)) if sides_m else np.inf)
        self.is_level = _compute_bank_angles_deg(self._georeferences) <= options.max_bank
        centres = [outline.mean() if len(outline) else np.nan for outline in outlines]
        self._centres = self._reproject(np.array(centres, complex))
        animal_points, self._animal_species = state.get_counted_animals()
        self._animal_points = self._reproject(animal_points)
        self.is_counted = np.zeros(len(animal_points), bool)
        self.clipped_frame_offsets: set[int] = set()

    def find_frames_near(self, polygon: Any) -> NDArray[np.bool_]:
        """Return which frames are centred within one swath of `polygon`; all of them if it is None."""
        if polygon is None:
            return np.ones(len(self.frames), bool)
        buffered = polygon.buffer(self.track.swath_m)
        return np.asarray(shapely.contains_xy(buffered, self._centres.real, self._centres.imag))

    def compute_usable_ground(self, frame_offset: int) -> GroundPoints:
        frame, georeference = self.frames[frame_offset], self._georeferences[frame_offset]
        model = self._state.results.metadata.model
        max_gsd_m = self._max_gsd_m or _compute_max_gsd_m(frame.row, georeference, model)
        outline = frame.footprint if max_gsd_m is None else clip_to_max_gsd(frame.footprint, georeference, max_gsd_m)
        if not np.array_equal(outline, frame.footprint):
            self.clipped_frame_offsets.add(frame_offset)
        return self._reproject(outline)

    def find_uncounted_animals(self, shape: Any) -> NDArray[np.bool_]:
        is_inside = shapely.intersects_xy(shape, self._animal_points.real, self._animal_points.imag)
        return np.asarray(is_inside & ~self.is_counted)

    def count_by_species(self, mask: NDArray[np.bool_]) -> dict[str, int]:
        return dict(zip(self._state.species_names, np.bincount(self._animal_species[mask]).tolist(), strict=False))

    def _reproject(self, points: GroundPoints) -> GroundPoints:
        source, target = self._state.results.projection, self._projection
        assert source
        return points if source == target else target.lat_lon_to_ground(*source.ground_to_lat_lon(points).T)


def clip_to_max_gsd(outline: GroundPoints, georeference: Georeference, max_gsd_m: float) -> GroundPoints:
    """Return the part of `outline` in which the GSD is at most `max_gsd_m`.

    A pixel covers depth³ / (f² × height) of flat ground, so the limit is a straight line across the footprint.
    """
    normalized = (outline - georeference.nadir) / georeference.scale_rotation
    north, east, down = georeference.ned_from_camera[:, 2]
    focal_area = np.prod(georeference.camera.focal_length_xy)
    max_depth = (max_gsd_m**2 * focal_area / abs(georeference.scale_rotation) ** 2) ** (1 / 3)
    margins = max_depth - (normalized.imag * north + normalized.real * east + down)  # in units of the height
    next_margins = np.roll(margins, -1)
    is_crossing = (margins >= 0) != (next_margins >= 0)
    crossings = outline + (np.roll(outline, -1) - outline) * margins / np.where(is_crossing, margins - next_margins, 1)
    return np.asarray(np.column_stack([outline, crossings])[np.column_stack([margins >= 0, is_crossing])])


def _compute_bank_angles_deg(georeferences: Sequence[Georeference]) -> NDArray[np.float64]:
    """Return each camera's tilt from the median attitude, which is not the nadir for an oblique mount."""
    down_vectors = np.array([georeference.ned_from_camera[2] for georeference in georeferences])
    median_down = np.median(down_vectors, axis=0)
    return np.asarray(np.degrees(np.arccos(np.clip(down_vectors @ median_down / np.linalg.norm(median_down), -1, 1))))


def _compute_max_gsd_m(row: FrameRow, georeference: Georeference, model: Mapping[str, Any] | None) -> float | None:
    """Return the GSD at which animals fall below the model's tested size, or half of this frame's expected size."""
    if not model or not (centre_gsd_m := georeference.gsd_m):
        return None
    if not (row.animal_px and row.scale_factor and model["animal_px"]):
        return 2 * centre_gsd_m
    min_tested_px = model["tested_px"][0] / _HALF_SCALE_STEP if model["tested_px"] else model["animal_px"] / 2
    return float(centre_gsd_m * row.animal_px / max(min_tested_px, model["animal_px"] / row.scale_factor / 2))


class _StripBuilder:
    """Assigns ground that two lines cover, and the animals on it, to the earlier line."""

    def __init__(self, flights: list[_MappedFlight], polygons: Mapping[str, Any], bearing_deg: float | None) -> None:
        """`flights` are in time order. `polygons` has each stratum's geometry, or None if it is unbounded."""
        self._flights, self._polygons, self._bearing_deg = flights, polygons, bearing_deg
        self.strips: list[_Strip] = []
        self.excluded_counts: Counter[str] = Counter()  # its keys are those of `left_out` in estimate.json
        self._near_masks = {
            (flight.name, stratum): flight.find_frames_near(polygon)
            for flight in flights
            for stratum, polygon in polygons.items()
        }
        for flight in flights:
            self._add_flight(flight)

    def count_off_transects(self, stratum: str) -> dict[tuple[str, str], int]:
        """Return, by flight and species, the animals inside the polygon of `stratum` but on no transect's ground."""
        sampled = shapely.union_all([strip.shape for strip in self.strips if strip.stratum == stratum])
        shapely.prepare(remainder := self._polygons[stratum] - sampled)
        return {
            (flight.name, species): count
            for flight in self._flights
            for species, count in flight.count_by_species(flight.find_uncounted_animals(remainder)).items()
        }

    def _add_flight(self, flight: _MappedFlight) -> None:
        is_on_line, is_ferry, is_in_area = np.zeros((3, len(flight.frames)), bool)
        for stratum in self._polygons:
            is_in_area |= self._near_masks[flight.name, stratum]
            for block in self._find_blocks(flight, stratum):
                logger.info("%s: %d lines in stratum %s", flight.name, len(block.frames), stratum)
                is_ferry[block.ferry_frames] = True
                for frames in block.frames:
                    is_on_line[frames] = True
                    self._add_line(flight, stratum, frames, block.axis)
        self.excluded_counts["frames with no place"] += flight.unlocated_frame_count
        self.excluded_counts["frames outside the survey area"] += int((~is_in_area).sum())
        self.excluded_counts[_OFF_LINE_KEY] += int((is_in_area & ~is_on_line & ~is_ferry).sum())
        self.excluded_counts["frames on ferry legs"] += int((is_ferry & ~is_on_line).sum())
        self.excluded_counts["frames in steep banks"] += int((is_on_line & ~flight.is_level).sum())
        self.excluded_counts["frames with ground that is too coarse"] += len(flight.clipped_frame_offsets)
        self.excluded_counts["animals off the transects"] += int((~flight.is_counted).sum())

    def _find_blocks(self, flight: _MappedFlight, stratum: str) -> list[LineBlock]:
        masks = self._near_masks
        tracks = {other.name: other.track.select_frames(masks[other.name, stratum]) for other in self._flights}
        track = tracks.pop(flight.name)
        is_bounded = self._polygons[stratum] is not None
        try:
            return find_lines(track, self._bearing_deg, is_bounded, list(tracks.values()))
        except InputError as error:
            raise InputError(f"{flight.name}: {error}") from None

    def _add_line(self, flight: _MappedFlight, stratum: str, frames: NDArray[np.intp], axis: complex) -> None:
        level_frames = frames[flight.is_level[frames]]
        shape = merge_outlines([flight.compute_usable_ground(offset) for offset in level_frames.tolist()])
        if (polygon := self._polygons[stratum]) is not None:
            shape &= polygon
        measures = {
            "length_km": float(np.ptp((flight.track.nadirs[frames] / axis).real)) / 1000,
            "bearing_deg": round(90 - float(np.degrees(np.angle(axis))), 1) % 180,
            "frames": len(level_frames),
        }
        strip, new_ground = self._assign_ground(_Strip(stratum, flight.name, shape, measures))
        is_inside = flight.find_uncounted_animals(new_ground)
        flight.is_counted |= is_inside
        strip.counts.update(flight.count_by_species(is_inside))

    def _assign_ground(self, strip: _Strip) -> tuple[_Strip, Any]:
        """Return the strip that receives the ground that no earlier line covered, and that ground."""
        full_shape = strip.shape
        same_stratum = (other for other in self.strips if other.stratum == strip.stratum)
        overlapping = [other for other in same_stratum if other.shape.intersects(full_shape)]
        for other in overlapping:
            strip.shape -= other.shape
        shapely.prepare(new_ground := strip.shape)
        # Absorbed ground counts as new, or lines with over 90% sidelap would all merge into one transect.
        absorbed_area_m2 = sum((other.absorbed & full_shape).area for other in overlapping)
        if new_ground.area and new_ground.area + absorbed_area_m2 > _MIN_NEW_FRACTION * full_shape.area:
            self.strips.append(strip)
        elif overlapping:
            self.excluded_counts["lines over ground seen before"] += 1
            original = max(overlapping, key=lambda other: (other.shape & full_shape).area)
            if original.flight_name != strip.flight_name:  # its correction factor does not apply to this flight
                return strip, shapely.Polygon()
            original.shape |= new_ground
            original.absorbed |= new_ground
            return original, new_ground
        return strip, new_ground


def _get_sort_key(results: FlightResults) -> tuple[float, ...]:
    """Order flights by start time, and otherwise by their contents, never by their names."""
    rows = [frame.row for frame in results.frames]
    start_s = min((row.time_s for row in rows if row.time_s is not None), default=np.inf)
    lat, lon = next(((row.lat, row.lon or 0) for row in rows if row.lat is not None), (0, 0))
    return start_s, lat, lon, len(rows), len(results.animal_species)


def _check_same_species(flights: Sequence[ReviewedFlight]) -> None:
    model_flights = [flight for flight in flights if flight.state.results.metadata.model]
    for name in sorted({name for flight in model_flights for name in flight.state.results.species_names}):
        for flight in model_flights:
            if name not in flight.state.results.species_names:
                raise InputError(f"{flight.directory}: its model does not detect {name}, but another flight's does")


def _list_flight_notes(flight: ReviewedFlight) -> list[str]:
    directory, metadata = flight.directory, flight.state.results.metadata
    notes = []
    is_corrected = flight.metrics.status not in ("unreviewed", "partly reviewed")
    if (validation := flight.validation) and validation.status != "validated":
        notes.append(f"{directory}: {validation.format_text(is_corrected)}")
    if not is_corrected:
        notes.append(f"{directory}: {flight.metrics.status_text} The interval leaves out misses and false alarms")
    if metadata.model:
        notes.append(f"{directory}: {format_validation(metadata.model, metadata.precision)}")
    if metadata.is_simulated:
        notes.append(f"{directory} is a simulated flight")
    if metadata.settings.get("marine"):
        notes.append(f"{directory} is a surface count: animals under water are not in it")
    if not metadata.is_complete:
        notes.append(f"{directory} was stopped before its end")
    return notes
