"""The tables of `flight.db`, as the migrations from an empty file to the current format."""

import logging
import sqlite3
from pathlib import Path

from edgecount.utils import InputError

logger = logging.getLogger(__name__)

_APPLICATION_ID = int.from_bytes(b"edgc", "big")
_BUSY_TIMEOUT_S = 30

# A released migration never changes: a new format appends one.
_MIGRATIONS = (
    f"""
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE run (key TEXT PRIMARY KEY, value TEXT NOT NULL);  -- values are JSON
CREATE TABLE species (species INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE frames (
    frame INTEGER PRIMARY KEY,
    image TEXT NOT NULL,
    status TEXT NOT NULL,
    count INTEGER,
    error TEXT,
    time_s REAL,
    video_s REAL,
    lat REAL, lon REAL, height_m REAL, height_source TEXT,
    roll_deg REAL, pitch_deg REAL, yaw_deg REAL,
    relative_alt_m REAL, image_height_m REAL, gimbal_roll_deg REAL, gimbal_pitch_deg REAL, gimbal_yaw_deg REAL,
    census TEXT,
    width_px INTEGER, height_px INTEGER,
    examined TEXT,  -- JSON: the examined rectangles, each [left, top, right, bottom]
    gsd_m REAL, animal_px REAL, zoom REAL, scale TEXT
);
CREATE TABLE detections (
    detection INTEGER PRIMARY KEY,
    frame INTEGER NOT NULL REFERENCES frames,
    species INTEGER NOT NULL REFERENCES species,
    score REAL NOT NULL,
    x REAL NOT NULL, y REAL NOT NULL, w REAL, h REAL
);
-- The census, which may be revised, unlike frames and detections. A view is a keyframe; an identity is a track.
CREATE TABLE placements (frame INTEGER PRIMARY KEY REFERENCES frames, view INTEGER, placement TEXT NOT NULL);
CREATE TABLE sightings (detection INTEGER PRIMARY KEY REFERENCES detections, identity INTEGER NOT NULL);
CREATE TABLE animals (identity INTEGER PRIMARY KEY, animal INTEGER NOT NULL, species INTEGER NOT NULL);
""",
    """
ALTER TABLE frames ADD clock_s REAL;
ALTER TABLE frames ADD left_px INTEGER;
ALTER TABLE frames ADD top_px INTEGER;
ALTER TABLE frames ADD altitude_m REAL;
ALTER TABLE placements ADD online TEXT;  -- the georeference before pose graph optimization
CREATE TABLE pictures (detection INTEGER PRIMARY KEY REFERENCES detections, jpeg BLOB NOT NULL);
CREATE TABLE events (frame INTEGER NOT NULL, time_s REAL, kind TEXT NOT NULL, seconds REAL, detail TEXT);
-- The state that the census resumes from, until the run is complete. Each blob is a NumPy .npz.
CREATE TABLE journal (view INTEGER PRIMARY KEY, entry BLOB NOT NULL);
CREATE TABLE recall (view INTEGER PRIMARY KEY, features BLOB NOT NULL, known BLOB NOT NULL);
""",
    """
ALTER TABLE frames ADD unfamiliar_ground REAL;
ALTER TABLE frames ADD unfamiliar_detections REAL;
""",
)
FORMAT_VERSION = len(_MIGRATIONS)

# These tables are created on first use, so they do not change the format version.
CREATE_SOURCE_DIGESTS = "CREATE TABLE IF NOT EXISTS source_digests (image TEXT PRIMARY KEY, digest TEXT NOT NULL)"
CREATE_REVIEWS = """
CREATE TABLE IF NOT EXISTS reviews (
    review INTEGER PRIMARY KEY, step INTEGER NOT NULL, time_s REAL NOT NULL, undone INTEGER NOT NULL DEFAULT 0,
    kind TEXT NOT NULL, target INTEGER, species TEXT, frame INTEGER, x REAL, y REAL, w REAL, h REAL,
    sampled INTEGER NOT NULL
)
"""


def connect_database(path: Path, should_create: bool = False) -> sqlite3.Connection:
    """Connect, and migrate to the current format. A file whose creation was interrupted is empty, and counts as new."""
    if not should_create and not path.is_file():
        raise InputError(f"{path}: no such file")
    connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S)
    try:
        version = _read_format_version(connection, path)
        if not version and not should_create:
            raise InputError(f"{path}: is empty")
        connection.execute("PRAGMA synchronous = EXTRA")
        if not version:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        elif version < FORMAT_VERSION:
            logger.info("migrating %s from format %d to %d", path, version, FORMAT_VERSION)
            if not _is_writable(connection):  # a read-only archive: migrate a temporary copy
                connection.backup(copy := sqlite3.connect(""))
                connection.close()
                connection = copy
        if version < FORMAT_VERSION:
            script = f"BEGIN; {''.join(_MIGRATIONS[version:])} PRAGMA user_version = {FORMAT_VERSION};"
            # A new file's transaction stays open, so that it never exists without its metadata.
            connection.executescript(f"{script} COMMIT" if version else script)
    except BaseException:
        connection.close()
        raise
    return connection


def _read_format_version(connection: sqlite3.Connection, path: Path) -> int:
    try:
        application_id, version, table_count = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path}: not an edgecount flight database ({error})") from None
    if table_count and application_id != _APPLICATION_ID:
        raise InputError(f"{path}: not an edgecount flight database")
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: flight format {version} is newer than {FORMAT_VERSION}; upgrade edgecount")
    return int(version)


def _is_writable(connection: sqlite3.Connection) -> bool:
    try:
        connection.executescript(f"PRAGMA application_id = {_APPLICATION_ID}")
    except sqlite3.OperationalError:
        return False
    return True
