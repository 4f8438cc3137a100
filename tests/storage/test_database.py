import json
import sqlite3
from contextlib import closing
from dataclasses import fields

import pytest

from edgecount.storage import FlightDatabase, FrameResult, FrameRow, RunMetadata, lock_directory
from edgecount.structures import Detections
from edgecount.utils import InputError


def execute_sql(path, query):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(query).fetchall()


def test_each_frame_field_is_stored_in_its_column(tmp_path):
    """Fields map to columns by position. Each value here is the name of its field."""
    row = FrameRow(0, *(field.name for field in fields(FrameRow)[1:]))
    with FlightDatabase.create(path := tmp_path / "flight.db", ("a",), RunMetadata("count")) as database:
        database.add_frame(FrameResult(row, Detections.from_arrays()))
        database.commit()
        assert list(database.iter_frame_rows()) == [row]
    [stored] = execute_sql(path, "SELECT * FROM frames")
    assert {column: value for column, value in dict(stored).items() if column != value} == {
        "frame": 0,
        "count": "detection_count",
        "census": "census_status",
        "examined": "examined_regions",
        "zoom": "scale_factor",
        "scale": "scale_status",
    }


def test_each_metadata_field_is_stored_under_its_key(tmp_path):
    metadata = RunMetadata(*(field.name for field in fields(RunMetadata)))
    with FlightDatabase.create(path := tmp_path / "flight.db", ("a",), metadata) as database:
        assert database.read_metadata() == metadata
    stored = {key: json.loads(value) for key, value in execute_sql(path, "SELECT key, value FROM run")}
    assert {key: value for key, value in stored.items() if key != value} == {
        "simulated": "is_simulated",
        "inputs": "input_fingerprint",
        "seconds_so_far": "elapsed_s",
        "seconds": "duration_s",
        "events": "event_totals",
        "census": "has_census",
        "concluded_at": "finalized_frame_count",
        "whereabouts": "resume_state",
        "left_alone": "ignored_camera_files",
    }


def test_a_run_with_zero_duration_is_complete(tmp_path):
    with FlightDatabase.create(tmp_path / "flight.db", ("a",), RunMetadata("count")) as database:
        assert not database.read_metadata().is_complete
        database.complete(duration_s=0)
        assert database.read_metadata().is_complete


def test_missing_detection_rows_raise_an_input_error(tmp_path):
    row = FrameRow(0, "a.jpg", "used", 2)
    with FlightDatabase.create(path := tmp_path / "flight.db", ("a",), RunMetadata("count")) as database:
        database.add_frame(FrameResult(row, Detections.from_arrays([(1, 2), (3, 4)])))
        database.commit()
        execute_sql(path, "DELETE FROM detections WHERE detection = 2")
        with pytest.raises(InputError, match="frame 0 has 1 rows in `detections`, expected 2"):
            database.read_detections(row, 1)


def test_a_newer_format_and_a_foreign_file_are_rejected(tmp_path):
    FlightDatabase.create(path := tmp_path / "flight.db", ("a",), RunMetadata("count")).close()
    execute_sql(path, "PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format 99 is newer"):
        FlightDatabase.open(path)
    path.write_text("not a database, though long enough to be taken for one")
    with pytest.raises(InputError, match="not an edgecount flight database"):
        FlightDatabase.open(path)


def test_a_directory_has_one_writer_at_a_time(tmp_path):
    with lock_directory(tmp_path), pytest.raises(InputError, match="still writing"), lock_directory(tmp_path):
        pass
    with lock_directory(tmp_path):
        pass


def test_the_lock_excludes_a_writer_of_an_earlier_release(tmp_path):
    with closing(sqlite3.connect(tmp_path / ".lock", timeout=0)) as connection:
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        with pytest.raises(InputError, match="still writing"), lock_directory(tmp_path):
            pass
