"""`estimate`: the population of a survey area, from flights or from a table of transects."""

from collections.abc import Mapping
from pathlib import Path

from edgecount.geometry import read_boundaries
from edgecount.options import EstimateOptions, accept_options
from edgecount.outputs import ESTIMATE_FILES, write_estimate_files
from edgecount.pipeline import finalize_interrupted_run
from edgecount.results import FlightResults, open_results
from edgecount.review import ReviewState, compute_review_metrics
from edgecount.survey import PopulationResult, ReviewedFlight, estimate_from_sample, read_transect_table, sample_flights
from edgecount.utils import InputError, check_outputs, record_outputs


@accept_options(EstimateOptions)
def estimate_population(options: EstimateOptions) -> PopulationResult:
    """Estimate a population, with its 95% confidence interval, by Jolly's method II.

    Give the survey area as either `area_km2` or `boundary`. For several strata, `area_km2` and `units` are mappings
    from stratum name to value. A flight's review corrects its counts.

    Returns:
        A `PopulationResult`. `estimates[-1]` is the last species' `PopulationEstimate` for the whole area, with its
        `total`, `standard_error`, `interval` and `density_km2`.

    Raises:
        InputError: An option or an input is invalid, a flight has no georeferenced census or no identifiable lines,
            or `save` would overwrite a file that `estimate` did not write.
    """
    paths = options.paths
    if missing_paths := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing_paths[0]}: no such file or directory")
    if (options.area_km2 is None) == (options.boundary is None):
        raise InputError("give the survey area, either as --area-km2 or as polygons with --boundary")
    is_table = len(paths) == 1 and paths[0].is_file()
    output_names = ESTIMATE_FILES[:1] if is_table else ESTIMATE_FILES
    if options.save:
        input_paths = [*paths, options.boundary] if options.boundary else paths
        check_outputs(options.save, output_names, "estimate", inputs=input_paths, option="--save")
    boundaries = read_boundaries(options.boundary) if options.boundary else []
    if is_table:
        sample = read_transect_table(paths[0], boundaries)
    elif isinstance(options.area_km2, Mapping):
        raise InputError("flights are assigned to strata by polygons; give --boundary in place of --area-km2 NAME=Z")
    elif len({path.resolve() for path in paths}) < len(paths):
        raise InputError("name each flight's directory only once")
    else:
        sample = sample_flights([_load_flight(directory) for directory in paths], boundaries, options)
    result = estimate_from_sample(sample, options)
    if options.save:
        with record_outputs(options.save, output_names, "estimate", option="--save"):
            write_estimate_files(options.save, result, sample.lon_lat_shapes)
    return result


def _load_flight(directory: Path) -> ReviewedFlight:
    finalize_interrupted_run(directory)
    with open_results(directory) as database:
        results = FlightResults(database)
        if not results.has_census:
            raise InputError(f"{directory}: has no census, so its animals are not counted once; use `replay` or `run`")
        if not results.projection:
            raise InputError(f"{directory}: is not georeferenced, so it has no area; it needs telemetry and --hfov")
        state = ReviewState(results, database.read_decisions())
        return ReviewedFlight(directory, state, compute_review_metrics(state))
