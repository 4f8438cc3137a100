"""The queries that read `flight.db`."""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import Georeference
from edgecount.storage.records import (
    CURRENT_DESIGN,
    METADATA_KEYS,
    Decision,
    FlightEvent,
    FrameRow,
    RunMetadata,
    SourceThumbnail,
    Timeline,
)
from edgecount.structures import Detections
from edgecount.utils import InputError

# The stored column names, in the order of the fields of FrameRow and of Decision.
FRAME_COLUMNS = (
    "frame, image, status, count, error, time_s, video_s, lat, lon, height_m, height_source, roll_deg, pitch_deg, "
    "yaw_deg, relative_alt_m, image_height_m, gimbal_roll_deg, gimbal_pitch_deg, gimbal_yaw_deg, census, width_px, "
    "height_px, examined, gsd_m, animal_px, zoom, scale, clock_s, left_px, top_px, altitude_m, "
    "unfamiliar_ground, unfamiliar_detections"
)
DECISION_COLUMNS = "kind, target, species, frame, x, y, w, h, sampled"  # `sampled` holds the sample design, or 0

_THUMBNAIL_TABLES = "pictures CROSS JOIN detections USING (detection)"  # CROSS makes SQLite scan the smaller table
_LOW_32_BITS = 2**32 - 1
_FETCH_ROW_COUNT = 5_000


class FlightReader:
    """The read half of `FlightDatabase`. Uncommitted writes on the same connection are visible."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def read_metadata(self) -> RunMetadata:
        texts = dict(self._connection.execute("SELECT key, value FROM run"))
        return RunMetadata(**{name: json.loads(texts[key]) for name, key in METADATA_KEYS.items() if key in texts})

    def read_species_names(self) -> list[str]:
        return [name for (name,) in self._connection.execute("SELECT name FROM species ORDER BY species")]

    def read_events(self) -> list[FlightEvent]:
        rows = self._connection.execute("SELECT frame, time_s, kind, seconds, detail FROM events ORDER BY rowid")
        return [FlightEvent(*values) for values in rows]

    def read_source_digests(self) -> dict[str, str]:
        """Return the digest of each source file, by stored path. Runs of release 0.2.0 have none."""
        return dict(self._query_optional_table("source_digests", "SELECT image, digest FROM source_digests"))

    def get_data_version(self) -> int:
        """Return a number that changes whenever another connection commits."""
        return int(self._query_value("PRAGMA data_version"))

    def get_next_frame_index(self) -> int:
        return int(self._query_value("SELECT ifnull(max(frame) + 1, 0) FROM frames"))

    def get_last_video_time_s(self) -> float | None:
        return cast(float | None, self._query_value("SELECT max(video_s) FROM frames"))

    def count_detections(self) -> int:
        return int(self._query_value("SELECT ifnull(sum(count), 0) FROM frames"))

    def count_frames_by_status(self, column: Literal["status", "scale", "census"] = "status") -> Counter[str]:
        """Return the number of frames that have each value of a status `column`."""
        return Counter(dict(self._connection.execute(f"SELECT {column}, count(*) FROM frames GROUP BY {column}")))

    def read_estimated_sizes_px(self) -> list[float]:
        """Return the animal size, to 0.1 px, of each frame whose scale was estimated."""
        query = "SELECT round(animal_px, 1) FROM frames WHERE scale = 'estimated' AND animal_px"
        return [size_px for (size_px,) in self._connection.execute(query)]

    def iter_frame_rows(self, status: str | None = None) -> Iterator[FrameRow]:
        """Yield the frames that have `status`, or all frames, in index order."""
        query = f"SELECT {FRAME_COLUMNS} FROM frames WHERE ifnull(status = ?, 1) ORDER BY frame"
        return (FrameRow(*values) for values in self._connection.execute(query, (status,)))

    def iter_examined_frames(self) -> Iterator[tuple[FrameRow, Georeference | None]]:
        """Yield each frame of status `used` with its final georeference, in index order."""
        tables = "frames LEFT JOIN placements USING (frame)"
        query = f"SELECT placement, {FRAME_COLUMNS} FROM {tables} WHERE status = 'used' ORDER BY frame"
        for text, *values in self._connection.execute(query):
            yield FrameRow(*values), text and Georeference.from_json(text)

    def iter_frame_batches(self, decimals_by_column: Mapping[str, int | None]) -> Iterator[list[tuple[Any, ...]]]:
        """Yield batches of rows with these columns of `frames`. SQLite rounds them, which is faster than Python."""
        columns = [
            name if decimals is None else f"round({name}, {decimals}) + 0.0"  # the sum turns -0.0 into 0.0
            for name, decimals in decimals_by_column.items()
        ]
        cursor = self._connection.execute(f"SELECT {', '.join(columns)} FROM frames ORDER BY frame")
        while rows := cursor.fetchmany(_FETCH_ROW_COUNT):
            yield rows

    def read_timeline(self) -> Timeline:
        is_count = self.read_metadata().command == "count"  # unrelated photos have no common clock other than UTC
        clock = "time_s" if is_count else "coalesce(clock_s, time_s, video_s)"
        rows = self._connection.execute(
            f"SELECT frame, status = 'used', status IN ('dropped', 'failed'), {clock}, time_s, lat, lon "
            "FROM frames ORDER BY frame"
        )
        frame_indices, is_examined, is_lost, *columns = np.array(rows.fetchall(), np.float64).reshape(-1, 7).T
        return Timeline(frame_indices, is_examined > 0, is_lost > 0, *columns)

    def iter_online_georeferences(self) -> Iterator[tuple[int, int | None, Georeference]]:
        """Yield each frame's index, keyframe ID and georeference as first stored, before pose graph optimization."""
        rows = self._connection.execute("SELECT frame, view, ifnull(online, placement) FROM placements ORDER BY frame")
        return ((frame_index, keyframe_id, Georeference.from_json(text)) for frame_index, keyframe_id, text in rows)

    def read_detections(self, row: FrameRow, first_detection_id: int) -> Detections:
        """Return a frame's detections, with coordinates rounded to 0.01 px and scores to 0.001.

        Raises:
            InputError: The table has fewer detections than `row` states.
        """
        if not row.detection_count:
            return Detections.from_arrays()
        packed_class = f"CASE frame WHEN {row.frame_index} THEN species << 32 | CAST(score * 1000 + 0.5 AS INTEGER) END"
        expressions = [packed_class, _pack_pair("x", "y"), f"CASE WHEN w NOT NULL THEN {_pack_pair('w', 'h')} END"]
        classes, xy, wh = self._read_integer_columns(row, first_detection_id, "detections", expressions)
        if 0 < len(wh) < len(xy):  # a mixture of boxes and points
            expressions = [f"ifnull({_pack_pair('w', 'h')}, 0)"]
            [wh] = self._read_integer_columns(row, first_detection_id, "detections", expressions)
        sizes = np.where(wh[:, None] > 0, _unpack_pairs(wh), np.nan) if len(wh) else np.nan
        return Detections.from_arrays(_unpack_pairs(xy), sizes, (classes & _LOW_32_BITS) / 1000, classes >> 32)

    def read_track_ids(self, row: FrameRow, first_detection_id: int) -> NDArray[np.int64] | None:
        """Return the track ID of each of a frame's detections, or None if the frame is not in the census."""
        if not row.census_status:
            return None
        if not row.detection_count:
            return np.empty(0, np.int64)
        return self._read_integer_columns(row, first_detection_id, "sightings", ["identity"])[0]

    def read_animals(self) -> NDArray[np.int64]:
        """Return (N, 3) rows of track ID, animal number (from 1) and species index, one for each counted track."""
        rows = self._connection.execute("SELECT identity, animal, species FROM animals").fetchall()
        return np.array(rows, np.int64).reshape(-1, 3)

    def iter_census_journal(self) -> Iterator[bytes]:
        return (entry for (entry,) in self._connection.execute("SELECT entry FROM journal ORDER BY view"))

    def count_keyframes(self) -> int:
        """Return the number of keyframes in the census journal, which is 0 once the run is complete."""
        return int(self._query_value("SELECT ifnull(max(view) + 1, 0) FROM journal"))

    def load_keyframe_features(self, keyframe_id: int) -> bytes:
        return bytes(self._query_value("SELECT features FROM recall WHERE view = ?", keyframe_id))

    def load_keyframe_tracks(self, keyframe_id: int) -> bytes:
        return bytes(self._query_value("SELECT known FROM recall WHERE view = ?", keyframe_id))

    def read_thumbnail(self, detection_id: int) -> bytes | None:
        """Return the JPEG of a detection, or None if none was stored."""
        return cast(bytes | None, self._query_value("SELECT jpeg FROM pictures WHERE detection = ?", detection_id))

    def read_thumbnail_ranking(self) -> NDArray[np.int64]:
        """Return (N, 2) rows of detection ID and track ID (-1 for none) of the thumbnails, by descending score."""
        rows = self._connection.execute(
            f"SELECT detection, ifnull(identity, -1) FROM {_THUMBNAIL_TABLES} LEFT JOIN sightings USING (detection) "
            "ORDER BY score DESC, detection"
        )
        return np.array(rows.fetchall(), np.int64).reshape(-1, 2)

    def read_scored_thumbnail(self, detection_id: int) -> tuple[bytes, float, str, int]:
        """Return a detection's JPEG, score, species name and frame index."""
        tables = f"{_THUMBNAIL_TABLES} JOIN species USING (species)"
        query = f"SELECT jpeg, score, name, frame FROM {tables} WHERE detection = ?"
        return tuple(self._connection.execute(query, (detection_id,)).fetchone())

    def read_source_thumbnails(self) -> list[SourceThumbnail]:
        """Return the first thumbnail of each source file that has one."""
        box_sides_px = defaultdict(list)
        subquery = f"SELECT frame FROM {_THUMBNAIL_TABLES}"
        query = f"SELECT frame, max(w, h) FROM detections WHERE w NOT NULL AND frame IN ({subquery})"
        for frame_index, side_px in self._connection.execute(query):
            box_sides_px[frame_index].append(side_px)
        medians_px = {frame_index: median(sides_px) for frame_index, sides_px in box_sides_px.items()}
        rows = self._connection.execute(
            f"SELECT min(detection), x, y, jpeg, {FRAME_COLUMNS} FROM {_THUMBNAIL_TABLES} "
            "CROSS JOIN frames USING (frame) GROUP BY image"
        )
        return [
            SourceThumbnail(FrameRow(frame_index, *values), (x, y), jpeg, medians_px.get(frame_index))
            for _, x, y, jpeg, frame_index, *values in rows
        ]

    def read_decisions(self) -> dict[int, Decision]:
        """Return the review decisions that are not undone, by ID, oldest first."""
        query = f"SELECT review, {DECISION_COLUMNS} FROM reviews WHERE NOT undone ORDER BY review"
        return {
            decision_id: Decision._make([*values, bool(design), design or CURRENT_DESIGN])
            for decision_id, *values, design in self._query_optional_table("reviews", query)
        }

    def get_last_review_step(self) -> int:
        """Return the newest review step, undone or not, or 0 if there is none."""
        rows = self._query_optional_table("reviews", "SELECT ifnull(max(step), 0) FROM reviews")
        return int(rows[0][0]) if rows else 0

    def find_active_review_step(self, max_step: int) -> int | None:
        """Return the newest review step up to `max_step` that is not undone."""
        query = "SELECT max(step) FROM reviews WHERE NOT undone AND step <= ?"
        rows = self._query_optional_table("reviews", query, max_step)
        return rows[0][0] if rows else None

    def _query_value(self, query: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        row = self._connection.execute(query, parameters).fetchone()
        return row[0] if row else None

    def _query_optional_table(self, table: str, query: str, *parameters: object) -> list[Any]:
        """Return the rows of `query`, or none if `table`, which is created on first use, does not exist."""
        if not self._query_value("SELECT 1 FROM sqlite_master WHERE name = ?", table):
            return []
        return self._connection.execute(query, parameters).fetchall()

    def _read_integer_columns(
        self, row: FrameRow, first_id: int, table: str, expressions: list[str]
    ) -> list[NDArray[np.int64]]:
        """Each column arrives as one string, because a Python object for each value takes three times as long."""
        columns = ", ".join(f"group_concat({expression})" for expression in expressions)
        query = f"SELECT {columns} FROM {table} WHERE detection >= ? AND detection < ?"
        texts = self._connection.execute(query, (first_id, first_id + (row.detection_count or 0))).fetchone()
        arrays: list[Any] = [np.fromstring(text or "", np.int64, sep=",") for text in texts]
        if len(arrays[0]) != row.detection_count:
            raise InputError(
                f"flight.db: frame {row.frame_index} has {len(arrays[0])} rows in `{table}`, "
                f"expected {row.detection_count}; was the file edited?"
            )
        return arrays


def _pack_pair(high_column: str, low_column: str) -> str:
    """Return the SQL expression that packs two columns, in hundredths, into one 64-bit integer."""
    return f"(CAST({high_column} * 100 + 0.5 AS INTEGER) << 32) + CAST({low_column} * 100 + 0.5 AS INTEGER)"


def _unpack_pairs(packed: NDArray[np.int64]) -> NDArray[np.float64]:
    high = (packed + 2**31) >> 32  # rounds, so that the low value may be negative
    return np.asarray(np.column_stack([high, packed - (high << 32)]) / 100)
