"""`report`: rewriting every derived file of a run, with the results of its review."""

from dataclasses import dataclass
from pathlib import Path

from edgecount.options import ReportOptions, accept_options
from edgecount.outputs import write_review_files, write_run_outputs
from edgecount.pipeline import finalize_interrupted_run
from edgecount.results import FlightResults, Summary, open_results
from edgecount.review import ReviewMetrics, ReviewState, compute_review_metrics
from edgecount.storage import REPORT_NAME, REVIEW_FILES, SHARED_REPORT_NAME, remove_run_outputs


@dataclass(frozen=True)
class ReportResult:
    """The result of `report_flight`.

    Attributes:
        summary: The run's totals before review, as in `summary.json`.
        review: The reviewed and corrected totals, as in `review.json`; None if there are no review decisions.
        page: The HTML report; with `no_coordinates`, the copy for sharing.
    """

    summary: Summary
    review: ReviewMetrics | None
    page: Path


@accept_options(ReportOptions)
def report_flight(options: ReportOptions) -> ReportResult:
    """Rewrite a run's tables, GIS files and report from its `flight.db`, and apply its review.

    An interrupted run's census is finalized first. That run can still be resumed.

    Returns:
        A `ReportResult`, with the `summary`, the `review` and the path of the `page`.

    Raises:
        InputError: The directory has no readable `flight.db` or is still being written, or an output would overwrite
            a file that the run did not write.
    """
    directory, metrics = options.folder, None
    finalize_interrupted_run(directory)
    with open_results(directory) as database:
        if decisions := database.read_decisions():
            state = ReviewState(FlightResults(database), decisions)
            metrics = compute_review_metrics(state)
            write_review_files(directory, state, metrics)
        else:
            remove_run_outputs(directory, REVIEW_FILES)  # every decision has been undone
    review = metrics.to_json() if metrics else None
    summary = write_run_outputs(
        directory, should_write_gis=True, should_write_shareable_report=options.no_coordinates, review=review
    )
    return ReportResult(summary, metrics, directory / (SHARED_REPORT_NAME if options.no_coordinates else REPORT_NAME))
