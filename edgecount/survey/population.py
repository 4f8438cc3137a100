"""The population estimate for each species and stratum, with the review's correction propagated into it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import hypot, isfinite
from typing import Any

import numpy as np

from edgecount.options import EstimateOptions
from edgecount.review import IntervalEstimate
from edgecount.survey import jolly
from edgecount.utils import InputError

WHOLE_AREA = "all"
_MIN_RELIABLE_TRANSECTS = 5  # with fewer, the standard error is itself very uncertain
_MIN_OCCUPIED_TRANSECTS = 3  # with fewer, the herd size is nearly unknown
_MAX_SAMPLED_FRACTION = 1.02  # the measured area of a fully covered stratum may slightly exceed its nominal area

CorrectionFactors = Mapping[tuple[str | None, str], IntervalEstimate]  # by flight and species: true over counted


@dataclass(frozen=True)
class Transect:
    """One sample unit. Its attributes are keys of `estimate.json`.

    Attributes:
        name: Unique within its stratum.
        stratum: The stratum's name, which is `all` in an unstratified survey.
        area_km2: The ground that it sampled.
        counts: The animals on that ground, by species, before the correction from the review's random sample.
        flight: The run's directory; None for a row of a table.
        measures: The `length_km`, `bearing_deg` and number of `frames`; empty for a row of a table.
    """

    name: str
    stratum: str
    area_km2: float
    counts: Mapping[str, float]
    flight: str | None = None
    measures: Mapping[str, float | int] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Stratum:
    area_km2: float
    unit_count: float | None = None  # the number of transects that fit in it
    # By flight and species: animals inside the stratum's polygon, on ground that belongs to no transect.
    off_transect_counts: Mapping[tuple[str, str], int] = field(default_factory=dict)


@dataclass(frozen=True)
class PopulationEstimate:
    """The estimate for one species in one stratum, or in all strata. Its attributes are keys of `estimate.json`.

    Attributes:
        species: The species' name.
        stratum: The stratum's name, or `all` for the whole survey area.
        transects: The number of transects.
        area_km2: The stratum's area.
        sampled_km2: The transects' area.
        count: The animals on the transects, before the correction from the review's random sample.
        density_km2: Animals per km².
        total: The estimated number of animals.
        standard_error: Of `total`, with the correction's error; None with one transect.
        sampling_error: Jolly's standard error alone; None with one transect.
        degrees_of_freedom: Of `sampling_error`.
        interval: The 95% confidence interval; None with one transect or no animals.
    """

    species: str
    stratum: str
    transects: int
    area_km2: float
    sampled_km2: float
    count: float
    density_km2: float
    total: float
    standard_error: float | None
    sampling_error: float | None
    degrees_of_freedom: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class PopulationResult:
    """The result of `estimate_population`. Its attributes are keys of `estimate.json`.

    Attributes:
        estimates: For each species, a row for each stratum and then, if there are several, one for their sum.
        transects: The sample units.
        review: Each flight's review status, by directory; empty for a table.
        validation: The `status` of each flight's `Summary.validation`, by directory; empty for a table or labels.
        left_out: The number of frames, lines and animals that were excluded, by cause.
        notes: The conditions that limit the estimates, as text.
    """

    estimates: list[PopulationEstimate]
    transects: list[Transect]
    review: dict[str, str]
    validation: dict[str, str]
    left_out: dict[str, int]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `estimate.json`. With one species, its whole-area row is at the top level too."""
        has_one_species = len({row.species for row in self.estimates}) == 1
        top_level = {key: value if has_one_species else None for key, value in asdict(self.estimates[-1]).items()}
        return top_level | asdict(self)


@dataclass(frozen=True)
class TransectSample:
    """The transects of a survey, with whatever else their source provides."""

    transects: list[Transect]
    notes: list[str]
    stratum_areas_km2: Mapping[str, float] = field(default_factory=dict)  # of the strata that have polygons
    # For each stratum whose polygon flights were cut to, even one that has no transect.
    off_transect_counts: Mapping[str, Mapping[tuple[str, str], int]] = field(default_factory=dict)
    correction_factors: CorrectionFactors = field(default_factory=dict)
    review_statuses: dict[str, str] = field(default_factory=dict)
    validation_statuses: dict[str, str] = field(default_factory=dict)
    excluded_counts: dict[str, int] = field(default_factory=dict)
    lon_lat_shapes: Any = None  # the Shapely geometry of each transect; None for a table


@dataclass(frozen=True)
class _StratumEstimate:
    """One species in one stratum."""

    transects: Sequence[Transect]
    area_km2: float
    total: jolly.TotalEstimate
    herd_margins: tuple[float, float]
    uncorrected_totals: Mapping[str | None, float]  # each flight's part of the total, before its correction
    counted: IntervalEstimate  # the animals that were counted in the stratum, with the review's correction


def estimate_from_sample(sample: TransectSample, options: EstimateOptions) -> PopulationResult:
    """Estimate the population of each stratum of `sample`.

    Args:
        sample: The transects.
        options: Its `area_km2` is the survey area, or None for the areas of the sample's polygons. Its `units` is the
            number of transects that fit in that area, or None to derive it.

    Raises:
        InputError: The values do not match the strata, or contradict the transects.
    """
    names = list(sample.off_transect_counts or dict.fromkeys(transect.stratum for transect in sample.transects))
    if options.area_km2 is None:
        areas_km2 = _resolve_stratum_values(sample.stratum_areas_km2, names, "--boundary")
    else:
        areas_km2 = _resolve_stratum_values(options.area_km2, names, "--area-km2")
    unit_counts = {} if options.units is None else _resolve_stratum_values(options.units, names, "--units")
    off_transect = sample.off_transect_counts
    strata = {name: Stratum(areas_km2[name], unit_counts.get(name), off_transect.get(name, {})) for name in names}
    notes = list(sample.notes)
    rows = estimate_totals(sample.transects, strata, sample.correction_factors, notes)
    return PopulationResult(
        rows, sample.transects, sample.review_statuses, sample.validation_statuses, sample.excluded_counts, notes
    )


def estimate_totals(
    transects: Sequence[Transect], strata: Mapping[str, Stratum], factors: CorrectionFactors, notes: list[str]
) -> list[PopulationEstimate]:
    """Return a row for each species in each stratum and, with several strata, for their sum. Appends to `notes`."""
    members = {name: [transect for transect in transects if transect.stratum == name] for name in strata}
    for name, stratum in strata.items():
        notes += _check_stratum(name, stratum, members[name])
    rows = []
    for species in dict.fromkeys(name for transect in transects for name in transect.counts):
        parts = {name: _estimate_stratum(species, members[name], strata[name], factors) for name in strata}
        rows += [_build_row(species, name, [part], factors) for name, part in parts.items()]
        if len(strata) > 1:
            rows.append(_build_row(species, WHOLE_AREA, list(parts.values()), factors))
        notes += _list_species_notes(rows[-1], parts)
    return rows


def _estimate_stratum(
    species: str, transects: Sequence[Transect], stratum: Stratum, factors: CorrectionFactors
) -> _StratumEstimate:
    areas = np.array([transect.area_km2 for transect in transects])
    counts = np.array([transect.counts.get(species, 0) for transect in transects], np.float64)
    corrections = [factors.get((transect.flight, species), IntervalEstimate(1)) for transect in transects]
    unit_count = stratum.unit_count or stratum.area_km2 / areas.mean()
    corrected_counts = counts * [factor.value for factor in corrections]
    total = jolly.estimate_ratio_total(areas, corrected_counts, stratum.area_km2, unit_count)
    herd_margins = jolly.compute_herd_margins(areas, counts, total, unit_count)

    flight_counts: dict[str | None, float] = defaultdict(float)
    for transect, count in zip(transects, counts.tolist(), strict=True):
        flight_counts[transect.flight] += count
    uncorrected_totals = {flight: count * stratum.area_km2 / areas.sum() for flight, count in flight_counts.items()}
    # Two flights may have counted the same animals off the transects, so only the largest such count is added.
    off_transect = {flight: count for (flight, name), count in stratum.off_transect_counts.items() if name == species}
    if off_transect:
        flight = max(off_transect, key=off_transect.__getitem__)
        flight_counts[flight] += off_transect[flight]
    counted = _sum_corrected(species, flight_counts, factors)
    return _StratumEstimate(transects, stratum.area_km2, total, herd_margins, uncorrected_totals, counted)


def _sum_corrected(species: str, counts: Mapping[str | None, float], factors: CorrectionFactors) -> IntervalEstimate:
    """Return the sum of `counts`, which are by flight, each multiplied by its flight's correction factor."""
    terms = [factors.get((flight, species), IntervalEstimate(1)) * count for flight, count in counts.items()]
    return IntervalEstimate.sum(terms)


def _build_row(
    species: str, stratum: str, parts: Sequence[_StratumEstimate], factors: CorrectionFactors
) -> PopulationEstimate:
    transects = [transect for part in parts for transect in part.transects]
    count = sum(transect.counts.get(species, 0) for transect in transects)
    area_km2 = sum(part.area_km2 for part in parts)
    sampling = jolly.sum_strata([part.total for part in parts])
    total = sum(max(part.total.total, part.counted.value) for part in parts)

    flight_totals: dict[str | None, float] = defaultdict(float)  # one flight's error is the same in every stratum
    for part in parts:
        for flight, flight_total in part.uncorrected_totals.items():
            flight_totals[flight] += flight_total
    correction = _sum_corrected(species, flight_totals, factors)

    error, interval = sampling.standard_error, None
    if error is not None and count:
        lower_margin, upper_margin = jolly.compute_margins(sampling, [part.herd_margins for part in parts])
        low = sampling.total - hypot(lower_margin, correction.lower_margin)
        high = sampling.total + hypot(upper_margin, correction.upper_margin)
        # Animals that were counted off the transects move the upper end as far as they move the total.
        interval = max(low, sum(part.counted.interval[0] for part in parts)), high + (total - sampling.total)
    return PopulationEstimate(
        species=species,
        stratum=stratum,
        transects=len(transects),
        area_km2=area_km2,
        sampled_km2=sum(transect.area_km2 for transect in transects),
        count=count,
        density_km2=total / area_km2,
        total=total,
        standard_error=None if error is None else hypot(error, correction.standard_error),
        sampling_error=error,
        degrees_of_freedom=None if error is None else sampling.degrees_of_freedom,
        interval=interval,
    )


def _list_species_notes(row: PopulationEstimate, parts: Mapping[str, _StratumEstimate]) -> list[str]:
    notes = []
    for name, part in parts.items():
        if part.counted.value >= part.total.total + 0.5:
            notes.append(
                f"{row.species}: {part.counted.value:,.0f} were counted in {_format_stratum(name)}, so its total is "
                f"raised to that from Jolly's {part.total.total:,.1f}"
            )
        if not part.total.total:
            notes.append(
                f"No {row.species} was seen on the transects of {_format_stratum(name)}, which gives no interval "
                "there and does not show that there is none"
            )
    counts = [transect.counts.get(row.species, 0) for part in parts.values() for transect in part.transects]
    occupied_count = int(np.count_nonzero(counts))
    if row.interval and occupied_count < min(_MIN_OCCUPIED_TRANSECTS, row.transects):
        notes.append(
            f"{row.species}: seen on only {occupied_count} of {row.transects} transects, so the interval is wide. "
            "More transects would narrow it"
        )
    return notes


def _format_stratum(name: str) -> str:
    return "the survey area" if name == WHOLE_AREA else f"stratum {name}"


def _check_stratum(name: str, stratum: Stratum, transects: Sequence[Transect]) -> list[str]:
    """Raise InputError if `stratum` contradicts its transects, and return notes on what weakens its estimate."""
    label, unit_count = _format_stratum(name), stratum.unit_count
    if not (transect_count := len(transects)):
        raise InputError(f"{label} has no transect, so it has no estimate; remove it")
    sampled_km2 = sum(transect.area_km2 for transect in transects)
    if sampled_km2 > _MAX_SAMPLED_FRACTION * stratum.area_km2:
        raise InputError(
            f"{label} is {stratum.area_km2:g} km², but its transects cover {sampled_km2:g} km²; are both in km²?"
        )
    if unit_count and unit_count < transect_count:
        raise InputError(f"--units is {unit_count:g} for {label}, but {transect_count} transects were flown in it")
    notes = []
    implied_unit_count = stratum.area_km2 * transect_count / sampled_km2
    if unit_count and not 2 / 3 < unit_count / implied_unit_count < 1.5:
        notes.append(
            f"By its area, {label} holds about {implied_unit_count:,.0f} such transects, not {unit_count:g}. "
            "The standard error is only as right as --units"
        )
    if transect_count == 1:
        notes.append(f"One transect gives no variance, so {label} has no standard error and no interval")
    elif transect_count < _MIN_RELIABLE_TRANSECTS:
        notes.append(f"With {transect_count} transects in {label}, the standard error is itself very uncertain")
    return notes


def _resolve_stratum_values(values: float | Mapping[str, float], names: Sequence[str], option: str) -> dict[str, float]:
    """Return one positive value for each of `names`, which the keys of `values` match case-insensitively."""
    if not isinstance(values, Mapping):
        if len(names) > 1:
            raise InputError(f"there are {len(names)} strata, so give {option} for each, as in {option} {names[0]}=100")
        values = {names[0]: values}
    spellings = {name.casefold(): name for name in names}
    values = {spellings.get(str(name).casefold(), name): value for name, value in values.items()}
    if set(values) != set(names):
        raise InputError(f"{option} is for {', '.join(values)}, but the transects are in {', '.join(names)}")
    if invalid_values := [value for value in values.values() if not (isfinite(value) and value > 0)]:
        raise InputError(f"{option} = {invalid_values[0]:g} is not above 0")
    return values
