"""`review`: the page on which a run's detections are verified, or a directory of images is annotated."""

import json
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from edgecount import review
from edgecount.api.report import report_flight
from edgecount.options import ReviewOptions, accept_options
from edgecount.pipeline import finalize_interrupted_run
from edgecount.results import open_results
from edgecount.review import LabelExport, ReviewMetrics, ReviewService, SourceLocator, list_exported_label_files
from edgecount.storage import DATABASE_NAME, REPORT_NAME, REVIEW_FILES, REVIEWED_DIRECTORY, FlightDatabase
from edgecount.utils import SILENT_PROGRESS, InputError, Progress
from edgecount.web import create_review_app, serve_app

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_MIN_IDLE_S = 0.5  # between two background writes of the report
_MAX_IDLE_S = 60.0
_IDLE_TO_BUSY_RATIO = 4


class ReviewSession:
    """An open review, as `open_review` yields it. Any thread may use it.

    Attributes:
        is_annotation_only: True for a directory of images, which has no model output, metrics or report.
    """

    def __init__(self, service: ReviewService, sources: SourceLocator, database_executor: Executor, port: int) -> None:
        self._service = service
        self._sources = sources
        self._database_executor = database_executor
        self._port = port
        self.is_annotation_only = service.is_annotation_only
        self._background_tasks = ExitStack()  # the server and the report writer
        self._request_report: Callable[[], None] = lambda: None

    @cached_property
    def url(self) -> str:
        """The URL of the review page, on 127.0.0.1. The server starts when this is first read."""
        app = create_review_app(self._service, self._sources, self._execute, self.export_labels, self._request_report)
        return self._background_tasks.enter_context(serve_app(app, "127.0.0.1", self._port))

    def get_metrics(self) -> ReviewMetrics:
        """Returns precision, recall and the corrected total of each species, from the decisions so far."""
        return self._execute(self._service.get_metrics)

    def export_labels(self, out: str | Path | None = None) -> LabelExport:
        """Writes the searched frames as COCO labels.

        Args:
            out: The output directory. The default is `reviewed/` in a run's directory; a directory of images gets its
                labels beside the images.

        Returns:
            The output `directory`, the `image_count`, the `animal_count`, and `notes` on what was left out.

        Raises:
            InputError: No frame is searched, an image is missing, or `out` contains other files.
        """
        directory = self._service.directory
        if out and not self.is_annotation_only and Path(out).resolve() == directory.resolve():
            raise InputError(f"{out}: contains the run; export to a new directory")
        output_directory = Path(out or (directory if self.is_annotation_only else directory / REVIEWED_DIRECTORY))
        return self._execute(lambda: review.export_labels(self._service.state, self._sources, output_directory))

    def _execute(self, function: Callable[[], _Result]) -> _Result:
        """Calls `function` in the database's thread, after reading other processes' decisions."""
        self._database_executor.submit(self._service.synchronize).result()
        return self._database_executor.submit(function).result()

    @contextmanager
    def _keep_outputs_current(self, progress: Progress) -> Iterator[None]:
        directory = self._service.directory
        initial_state = self._service.state
        try:
            with self._background_tasks as tasks:  # they stop before the final write
                if not self.is_annotation_only:
                    self._request_report = tasks.enter_context(_run_throttled(lambda: report_flight(directory)))
                    if _is_report_stale(directory, self.get_metrics()):
                        logger.info("The report in %s does not match the decisions; rewriting it", directory)
                        self._request_report()
                yield
        finally:
            # Notes come last: after SIGHUP, writing to the terminal fails.
            for note in self._update_outputs(has_changes=self._service.state is not initial_state):
                progress.note(note)

    def _update_outputs(self, has_changes: bool) -> list[str]:
        """Rewrites the report and the labels if they are stale. Returns notes for the user."""
        directory = self._service.directory
        notes = []
        if not self.is_annotation_only and (has_changes or _is_report_stale(directory, self.get_metrics())):
            try:
                notes.append(f"Report: {report_flight(directory).page}")
            except (InputError, OSError, sqlite3.Error) as error:
                if has_changes:
                    raise
                notes.append(f"The report is not up to date: {error}")  # such as in a read-only archive
        label_files = list_exported_label_files(directory / REVIEWED_DIRECTORY)
        if self.is_annotation_only:
            label_files += list_exported_label_files(directory)
        if label_files:
            database_name = review.ANNOTATION_DATABASE_NAME if self.is_annotation_only else DATABASE_NAME
            should_export = has_changes or _is_older(label_files[0], directory / database_name)
        else:
            state = self._service.state
            should_export = self.is_annotation_only and bool(state.searched_parts or state.additions)
        if should_export:
            try:
                notes.append(str(self.export_labels()))
            except (InputError, OSError) as error:
                notes.append(f"The labels are not up to date: {error}")
        return notes


@accept_options(ReviewOptions)
@contextmanager
def open_review(options: ReviewOptions, *, progress: Progress = SILENT_PROGRESS) -> Iterator[ReviewSession]:
    """Opens a run's directory for review, or a directory of images for labelling. Use it in a `with` statement.

    Each decision is stored as it is made, and a run's report is rewritten in the background. On exit, the report and
    the exported labels are brought up to date, also with the decisions of a session that was killed.

    Args:
        progress: Receives notes on the files that are written.

    Yields:
        A ReviewSession, with `url`, `is_annotation_only`, `get_metrics()` and `export_labels()`.

    Raises:
        InputError: A directory does not exist, or `folder` contains several flights, or neither a run nor an image.
    """
    directory = Path(os.path.abspath(options.folder))
    image_directory = Path(os.path.abspath(options.images)) if options.images else None
    for path in filter(None, (directory, image_directory)):
        if not path.is_dir():
            raise InputError(f"{path}: no such directory")

    def open_database() -> FlightDatabase:
        if (directory / DATABASE_NAME).exists() or any(directory.glob(f"*/{DATABASE_NAME}")):
            finalize_interrupted_run(directory)
            return open_results(directory)
        return FlightDatabase.open(review.update_annotation_database(directory, progress))

    with ThreadPoolExecutor(1, "review") as database_executor:  # an SQLite connection belongs to one thread
        database = database_executor.submit(open_database).result()
        try:
            service = database_executor.submit(ReviewService, directory, database).result()
            sources = database_executor.submit(SourceLocator, directory, database, image_directory).result()
            session = ReviewSession(service, sources, database_executor, options.port)
            with session._keep_outputs_current(progress):
                yield session
        finally:
            database_executor.submit(database.close).result()


@contextmanager
def _run_throttled(task: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """Yields a function that requests a run of `task`. Requests during a run, or soon after it, are merged into one.

    Exceptions from `task` are discarded, and so is a pending request on exit: the caller makes the final run.
    """
    request_event = threading.Event()
    stop_event = threading.Event()

    def run_requests() -> None:
        while request_event.wait() and not stop_event.is_set():
            request_event.clear()
            start_s = time.thread_time()
            with suppress(Exception):
                task()
            idle_s = _IDLE_TO_BUSY_RATIO * (time.thread_time() - start_s)
            if stop_event.wait(min(max(idle_s, _MIN_IDLE_S), _MAX_IDLE_S)):
                return

    thread = threading.Thread(target=run_requests, name="throttled task", daemon=True)
    thread.start()
    try:
        yield request_event.set
    finally:
        stop_event.set()
        request_event.set()
        thread.join()


def _is_report_stale(directory: Path, metrics: ReviewMetrics) -> bool:
    """Compares the content too, because a copy can reorder modification times."""
    review_path = directory / REVIEW_FILES[0]
    if metrics.status == "unreviewed":
        return review_path.exists()
    try:
        if _is_older(review_path, directory / DATABASE_NAME) or _is_older(directory / REPORT_NAME, review_path):
            return True
        return bool(json.loads(review_path.read_bytes()) != json.loads(json.dumps(metrics.to_json())))
    except (OSError, ValueError):
        return True


def _is_older(path: Path, reference: Path) -> bool:
    return path.stat().st_mtime_ns < reference.stat().st_mtime_ns
