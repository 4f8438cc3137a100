"""`flight.db`: the record of a run, from which every other output is derived."""

from __future__ import annotations

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import Georeference
from edgecount.storage.migrations import CREATE_REVIEWS, CREATE_SOURCE_DIGESTS, connect_database
from edgecount.storage.reader import DECISION_COLUMNS, FRAME_COLUMNS, FlightReader
from edgecount.storage.records import METADATA_KEYS, Decision, FlightEvent, FrameResult, FrameRow, RunMetadata

_ROWS_PER_INSERT = 128
_DIGEST_BLOCK_COUNT, _DIGEST_BLOCK_BYTES = 8, 32_768
_INSERT_FRAME = f"INSERT INTO frames ({FRAME_COLUMNS}) VALUES ({', '.join('?' * len(fields(FrameRow)))})"


class FlightDatabase(FlightReader):
    """A connection to one run's database, for use from the thread that opened it.

    Writes are transactional and are synced on `commit`, so a frame is stored whole or not at all. A write that fails,
    as on a full disk, raises `sqlite3.OperationalError`.
    """

    @classmethod
    def create(cls, path: Path, species_names: Sequence[str], metadata: RunMetadata) -> FlightDatabase:
        """Create a database at `path`. A file that already holds a run is opened unchanged.

        Raises:
            InputError: `path` is not a flight database, or has a newer format.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        database = cls(connect_database(path, should_create=True))
        if database.has_uncommitted_changes:
            database._connection.executemany("INSERT INTO species VALUES (?, ?)", enumerate(species_names))
            database.commit(**metadata.get_initial_values())
        return database

    @classmethod
    def open(cls, path: Path) -> FlightDatabase:
        """Open the database at `path`, and migrate it to the current format.

        Raises:
            InputError: `path` is missing or empty, is not a flight database, or has a newer format.
        """
        return cls(connect_database(path))

    def __enter__(self) -> FlightDatabase:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, and discard uncommitted changes."""
        self._connection.close()

    @property
    def has_uncommitted_changes(self) -> bool:
        return self._connection.in_transaction

    def commit(self, **metadata_changes: Any) -> None:
        """Commit every write so far, together with `metadata_changes`, whose keywords are RunMetadata fields."""
        rows = [(METADATA_KEYS[name], json.dumps(value, default=str)) for name, value in metadata_changes.items()]
        self._connection.executemany("INSERT OR REPLACE INTO run VALUES (?, ?)", rows)
        self._connection.commit()

    def rollback(self) -> None:
        self._connection.rollback()

    def complete(self, duration_s: float, **metadata_changes: Any) -> None:
        """Commit the run as complete, and reclaim the space of the census state that only resumption needs."""
        self._connection.execute("DELETE FROM journal")
        self._connection.execute("DELETE FROM recall")
        self.commit(**metadata_changes, duration_s=duration_s)
        self._connection.executescript("PRAGMA incremental_vacuum")
        self.checkpoint_write_ahead_log()

    def enable_write_ahead_log(self) -> None:
        """Switch to WAL mode, in which a commit needs one sync and no reader can block it."""
        self._connection.execute("PRAGMA journal_mode = WAL")

    def checkpoint_write_ahead_log(self) -> None:
        """Merge `flight.db-wal` into the database and leave WAL mode, so that a copy of the one file is complete."""
        with suppress(sqlite3.OperationalError):  # another connection has it open
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._connection.execute("PRAGMA journal_mode = DELETE").fetchall()

    def add_frame(self, result: FrameResult) -> None:
        """Write a frame in the open transaction. Frames must be added in index order."""
        row, execute = result.row, self._connection.execute
        execute(_INSERT_FRAME, list(vars(row).values()))
        if row.status == "used":
            self._add_source_digest(row.image)
        if result.georeference:
            values = row.frame_index, result.keyframe_id, result.georeference.to_json()
            execute("INSERT INTO placements (frame, view, placement) VALUES (?, ?, ?)", values)
        if delta := result.census_delta:
            execute("DELETE FROM recall WHERE view = ?", (delta.superseded_keyframe_id,))
            execute("INSERT INTO journal VALUES (?, ?)", (delta.keyframe_id, delta.journal_entry))
            execute("INSERT INTO recall VALUES (?, ?, ?)", (delta.keyframe_id, delta.features, delta.tracks))
        if result.detections:
            self._add_detections(result)

    def write_events(self, events: Mapping[int, FlightEvent]) -> None:
        """Write `events` by index, so that an ongoing event can be written again with a longer duration."""
        self._connection.executemany(
            "INSERT OR REPLACE INTO events (rowid, frame, time_s, kind, seconds, detail) VALUES (?, ?, ?, ?, ?, ?)",
            [(index + 1, *astuple(event)) for index, event in events.items()],
        )

    def write_census(
        self, animals: NDArray[np.int64], adjusted_georeferences: Iterable[tuple[int, Georeference]] = ()
    ) -> None:
        """Replace the census result, in the open transaction.

        Args:
            animals: (N, 3) rows of track ID, animal number (from 1) and species index, one for each counted track.
            adjusted_georeferences: Frame indices with their georeferences after pose graph optimization. The
                originals are kept, so that a resumed run can be optimized again.
        """
        # The iterable may be reading the table that is updated here.
        rows = [(georeference.to_json(), frame_index) for frame_index, georeference in adjusted_georeferences]
        self._connection.execute("DELETE FROM animals")
        self._insert_array("animals", animals)
        query = "UPDATE placements SET online = ifnull(online, placement), placement = ? WHERE frame = ?"
        self._connection.executemany(query, rows)

    def add_review_step(self, decisions: Sequence[Decision]) -> int | None:
        """Commit `decisions` as one undo step, and return its number, or None if `decisions` is empty."""
        if not decisions:
            return None
        with self._connection as connection:
            connection.execute(CREATE_REVIEWS)
            if not connection.in_transaction:
                connection.execute("BEGIN IMMEDIATE")  # another process must not take the same step number
            step = int(self._query_value("SELECT ifnull(max(review), 0) + 1 FROM reviews"))
            query = f"INSERT INTO reviews (step, time_s, {DECISION_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
            for *values, is_sampled, design in decisions:
                connection.execute(query, (step, time.time(), *values, design if is_sampled else 0))
        return step

    def undo_review_step(self, step: int) -> None:
        with self._connection as connection:
            connection.execute(CREATE_REVIEWS)
            connection.execute("UPDATE reviews SET undone = 1 WHERE step = ?", (step,))

    def _add_detections(self, result: FrameResult) -> None:
        """SQLite assigns consecutive detection IDs from 1, and stores NaN as NULL."""
        detections = result.detections
        first_id = self._query_value("SELECT ifnull(max(detection), 0) + 1 FROM detections")
        frame_indices = np.full(len(detections), result.row.frame_index)
        column_names = "frame, species, score, x, y"
        columns = [frame_indices, detections.species, detections.score, detections.xy]
        if np.isfinite(detections.wh).any():
            column_names += ", w, h"
            columns.append(detections.wh)
        self._insert_array(f"detections ({column_names})", np.column_stack(columns))
        if result.track_ids is not None:
            self._insert_array("sightings", np.column_stack([first_id + np.arange(len(detections)), result.track_ids]))
        thumbnails = [(first_id + index, jpeg) for index, jpeg in result.thumbnails]
        self._connection.executemany("INSERT INTO pictures VALUES (?, ?)", thumbnails)

    def _add_source_digest(self, image: str) -> None:
        """Record `image` once. A relative path is inside the run's directory, so it needs no digest."""
        if not os.path.isabs(image) or not os.path.isfile(image):  # a camera device must not be read
            return
        self._connection.execute(CREATE_SOURCE_DIGESTS)
        if not self._query_value("SELECT 1 FROM source_digests WHERE image = ?", image):
            with suppress(OSError):
                digest = compute_source_digest(Path(image))
                self._connection.execute("INSERT INTO source_digests VALUES (?, ?)", (image, digest))

    def _insert_array(self, target: str, rows: NDArray[Any]) -> None:
        """Insert many rows with each statement, which takes much less Python time than `executemany`."""
        placeholders = f"({', '.join('?' * rows.shape[1])})"
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            batch = rows[start : start + _ROWS_PER_INSERT]
            values = ", ".join([placeholders] * len(batch))
            self._connection.execute(f"INSERT INTO {target} VALUES {values}", batch.ravel().tolist())


def compute_source_digest(path: Path) -> str:
    """Return the SHA-256 of a file's length and of evenly spaced blocks, at a cost that is independent of its size.

    A JPEG's metadata segments are excluded: geotagging a photo does not change its digest. The digest identifies a
    source file after a move. It is stored, so this definition must not change.
    """
    with path.open("rb") as file:
        start = _skip_jpeg_metadata(file)
        length = file.seek(0, os.SEEK_END) - start
        digest = hashlib.sha256(b"%d\0" % length)
        for index in range(_DIGEST_BLOCK_COUNT):
            file.seek(start + max(length - _DIGEST_BLOCK_BYTES, 0) * index // (_DIGEST_BLOCK_COUNT - 1))
            digest.update(file.read(_DIGEST_BLOCK_BYTES))
    return digest.hexdigest()


def _skip_jpeg_metadata(file: BinaryIO) -> int:
    """Return the offset after the leading APPn and COM segments; 0 for another format."""
    if file.read(2) != b"\xff\xd8":
        return 0
    offset = 2
    while len(header := file.read(4)) == 4 and header[0] == 0xFF and (header[1] >> 4 == 0xE or header[1] == 0xFE):
        offset = file.seek(offset + 2 + int.from_bytes(header[2:], "big"))
    return offset
