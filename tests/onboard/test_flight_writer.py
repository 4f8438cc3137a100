import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from edgecount.onboard import MavlinkConnection, StatusPublisher, TetheredCamera
from edgecount.onboard.flight_directory import FlightDirectory
from edgecount.onboard.flight_writer import FlightWriter
from edgecount.onboard.health.monitor import HealthMonitor
from edgecount.options import RunOptions
from edgecount.storage import FlightDatabase, FrameResult, FrameRow, RunMetadata
from edgecount.structures import Detections
from edgecount.utils import SILENT_PROGRESS

LARGE_RESULT = FrameResult(
    FrameRow(1, "a", "used", 5000), Detections.from_arrays(np.ones((5000, 2))), thumbnails=[(0, b"jpeg")]
)


def create_writer(directory, database, stop_event, warnings):
    """Return a writer that is below `--keep-free-mb`."""
    publisher = StatusPublisher(MavlinkConnection(None, None), SILENT_PROGRESS)
    publisher.publish_warning = warnings.append
    camera = TetheredCamera(RunOptions(source=str(directory), out=directory, keep_free_mb=1e12), publisher.link.vehicle)
    flight = FlightDirectory(directory, database)
    return FlightWriter(flight, HealthMonitor(flight, camera, publisher), stop_event)


def count_committed_rows(directory):
    with closing(sqlite3.connect(directory / "flight.db")) as connection:
        tables = "frames", "detections", "pictures"
        return [connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]


def test_results_are_retried_without_thumbnails_until_the_disk_has_space(tmp_path):
    warnings = []
    frame_counts_at_retry = []
    with FlightDatabase.create(tmp_path / "flight.db", ("a",), RunMetadata("run")) as database:

        def is_stopping():
            frame_counts_at_retry.append(database.get_next_frame_index())
            if len(frame_counts_at_retry) == 3:
                database._connection.execute("PRAGMA max_page_count = 100000")
            return False

        writer = create_writer(tmp_path, database, SimpleNamespace(is_set=is_stopping), warnings)
        with writer.reserve_disk_space():
            assert writer.save_keyframe(0, np.zeros((8, 8, 3), np.uint8)) is None
            writer.add(FrameResult(FrameRow(0, "a", "skipped"), Detections.from_arrays()))
            database._connection.execute("PRAGMA max_page_count = 1")
            writer.add(LARGE_RESULT)
            writer.commit()
    assert count_committed_rows(tmp_path) == [2, 5000, 0]
    assert (warnings, frame_counts_at_retry) == (["disk filling", "disk full"], [0, 0, 0])


def test_stop_on_a_full_disk_releases_the_reserve_and_keeps_the_committed_frames(tmp_path):
    stop_event = threading.Event()
    stop_event.set()
    with FlightDatabase.create(tmp_path / "flight.db", ("a",), RunMetadata("run")) as database:
        writer = create_writer(tmp_path, database, stop_event, [])
        with writer.reserve_disk_space() as reserve_file:
            writer.add(FrameResult(FrameRow(0, "a", "skipped"), Detections.from_arrays()))
            writer.commit()
            database._connection.execute("PRAGMA max_page_count = 1")
            with pytest.raises(sqlite3.OperationalError, match="full"):
                writer.add(LARGE_RESULT)
            assert reserve_file.read(1) == b""
    assert count_committed_rows(tmp_path) == [1, 0, 0]
