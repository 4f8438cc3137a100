"""Writing every file that is derived from `flight.db`, in one pass over its observations."""

import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from edgecount import results, storage
from edgecount.outputs import csv_tables
from edgecount.outputs.html_report import MAX_MAP_POINTS, build_report_contents, render_report
from edgecount.utils import replace_file

logger = logging.getLogger(__name__)


def write_run_outputs(
    directory: Path,
    *,
    should_write_gis: bool = False,
    should_write_shareable_report: bool = False,
    review: Mapping[str, Any] | None = None,
) -> results.Summary:
    """Write a run's tables, summary, map files and report from its database.

    Args:
        directory: The run's directory.
        should_write_gis: Whether a run with no census gets GIS files; importing GDAL would slow down `count`. A census
            always gets them.
        should_write_shareable_report: Whether to add a report with no coordinates. An existing one is always
            rewritten, so that it never shows an outdated total.
        review: The contents of `review.json`, for the report.

    Raises:
        InputError: The database is unreadable, or an output would overwrite a file that this run did not write.
    """
    report_names = [storage.REPORT_NAME]
    if should_write_shareable_report or storage.list_run_outputs(directory, [storage.SHARED_REPORT_NAME]):
        report_names.append(storage.SHARED_REPORT_NAME)
    with storage.FlightDatabase.open(directory / storage.DATABASE_NAME) as database:
        run = results.RunAggregates(database, None if should_write_gis else MAX_MAP_POINTS)
        map_names = storage.CENSUS_FILES if run.animals else storage.DETECTION_MAP_FILES if should_write_gis else ()
        file_names = [*storage.TABLE_FILES, *map_names, *report_names[1:]]
        logger.info("writing %s in %s", ", ".join(file_names), directory)
        with storage.record_run_outputs(directory, file_names):
            _stream_observations(directory, database, run)
            if map_names:
                from edgecount.outputs.gis import write_map_files  # imports GDAL and Matplotlib

                write_map_files(directory, run)
            summary = results.build_summary(database, run)
            write_json(directory / storage.SUMMARY_NAME, summary.to_json())
            contents = build_report_contents(database, run, summary.to_json(), review)
            for name in report_names:
                with replace_file(directory / name) as file:
                    file.write(render_report(contents, is_shareable=name == storage.SHARED_REPORT_NAME).encode())
    return summary


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Replace `path` atomically with `values` as indented JSON."""
    with replace_file(path) as file:
        file.write(f"{json.dumps(values, indent=2)}\n".encode())


def _stream_observations(directory: Path, database: storage.FlightDatabase, run: results.RunAggregates) -> None:
    """Feed each frame to the accumulators in `run`, and to the writers of `detections.csv` and `frames.csv`."""
    footprints_wkt = {}
    with replace_file(directory / "detections.csv") as file, ThreadPoolExecutor(1) as executor:

        def consume_frame(observations: results.FrameObservations) -> int:
            run.add_observations(observations)
            footprints_wkt[observations.frame.row.frame_index] = csv_tables.format_footprint_wkt(observations.frame)
            return file.write(csv_tables.format_detection_rows(observations, run))

        # SQLite releases the GIL, so it reads the next frame while the worker consumes the previous one.
        pending = executor.submit(file.write, csv_tables.DETECTIONS_HEADER)
        for observations in results.iter_observations(database):
            pending.result()
            pending = executor.submit(consume_frame, observations)
        pending.result()
    csv_tables.write_frames_csv(directory / "frames.csv", database, run, footprints_wkt)
