"""A run's directory: its lock, its file names, and the protection of its derived files by `output_guard`."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

from edgecount.utils import (
    InputError,
    adopt_outputs,
    check_not_inputs,
    check_outputs,
    get_file_states,
    read_manifest,
    record_outputs,
)

DATABASE_NAME, TELEMETRY_LOG_NAME = "flight.db", "flight.tlog"
OVERLAY_DIRECTORY, REVIEWED_DIRECTORY = "overlays", "reviewed"
FRAME_DIRECTORY, PHOTO_DIRECTORY = "frames", "photos"  # only `run` writes these

SUMMARY_NAME, REPORT_NAME, SHARED_REPORT_NAME = "summary.json", "report.html", "report-no-coordinates.html"
TABLE_FILES = ("detections.csv", "frames.csv", SUMMARY_NAME, REPORT_NAME)
_GIS_FILES = ("footprints.geojson", "track.geojson", "flight.kml", "flight.gpkg", "density.tif")
CENSUS_FILES = ("animals.csv", "animals.geojson", "map.png", *_GIS_FILES)
DETECTION_MAP_FILES = ("detections.geojson", *_GIS_FILES)
REVIEW_FILES = ("review.json", "checked.csv", "checked.geojson")

_WRITER = "this run"  # count, replay, run, report and review all rewrite the same files
_OVERLAY_PATTERN = f"{OVERLAY_DIRECTORY}/{'[0-9]' * 6}_*.jpg"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it exclusively. The operating system releases the lock if the process dies.

    SQLite's file lock is portable, needs no further import, and also excludes the writers of earlier releases.

    Raises:
        InputError: Another writer holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(directory / ".lock", timeout=0)) as connection:
        try:
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if "locked" not in str(error):
                raise
            raise InputError(f"{directory}: another edgecount process is still writing it") from None
        yield


def check_run_outputs(directory: Path, *, has_census: bool, has_overlays: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise InputError if a new or resumed run in `directory` would overwrite an input or a file of the user's."""
    names = [*TABLE_FILES, *(CENSUS_FILES if has_census else ())]
    check_not_inputs([directory / name for name in names], inputs)
    _adopt_unrecorded_files(directory)
    if (directory / DATABASE_NAME).exists():
        names = [name for name, state in get_file_states(directory, names, _WRITER).items() if state != "modified"]
    elif has_overlays and SUMMARY_NAME not in read_manifest(directory):
        names += [path.relative_to(directory).as_posix() for path in directory.glob(_OVERLAY_PATTERN)]
    check_outputs(directory, names, _WRITER)


@contextmanager
def record_run_outputs(directory: Path, names: Iterable[str]) -> Iterator[None]:
    """Wrap the writing of `names` in a run's directory.

    A derived file must follow the database, so one that the user has modified is renamed to `STEM.edited.SUFFIX`.

    Raises:
        InputError: One of `names` exists and was not written for this run.
    """
    _adopt_unrecorded_files(directory)
    states = get_file_states(directory, names, _WRITER)
    option = "the run's directory"
    check_outputs(directory, [name for name in states if states[name] == "foreign"], _WRITER, option=option)
    for path in (directory / name for name in states if states[name] == "modified"):
        backups = (path.with_stem(f"{path.stem}.edited-{number}".removesuffix("-1")) for number in count(1))
        path.rename(next(backup for backup in backups if not backup.exists()))
    with record_outputs(directory, states, _WRITER, option=option):
        yield


def list_run_outputs(directory: Path, names: Iterable[str]) -> list[str]:
    """Return those of `names` that exist and were written for this run."""
    _adopt_unrecorded_files(directory)
    states = get_file_states(directory, names, _WRITER)
    return [name for name, state in states.items() if state in ("unmodified", "modified")]


def remove_run_outputs(directory: Path, names: Iterable[str]) -> None:
    """Delete those of `names` that were written for this run. A modified file is renamed, not deleted."""
    if recorded_names := list_run_outputs(directory, names):
        with record_run_outputs(directory, recorded_names):
            for name in recorded_names:
                (directory / name).unlink(missing_ok=True)


def _adopt_unrecorded_files(directory: Path) -> None:
    """Record the files of a run that has no manifest: an earlier release wrote it, or a copy omitted hidden files."""
    if SUMMARY_NAME in (entries := read_manifest(directory)):
        return
    try:
        summary = json.loads((directory / SUMMARY_NAME).read_bytes())
        has_census = summary["animals"] is not None
        names = [*TABLE_FILES, SHARED_REPORT_NAME] if summary["frames_by_census"] else []
    except (OSError, ValueError, KeyError, TypeError):
        return
    if has_census:
        names += CENSUS_FILES
    elif (directory / DETECTION_MAP_FILES[0]).exists():
        names += DETECTION_MAP_FILES
    if (directory / REVIEW_FILES[0]).exists():
        names += REVIEW_FILES
    adopt_outputs(directory, [name for name in names if name not in entries], _WRITER)
