"""The database of a run: creating or resuming it, and committing frames to it."""

import logging
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgecount import __version__
from edgecount.options import DetectionOptions
from edgecount.pipeline.detectors import DetectorInfo
from edgecount.storage import DATABASE_NAME, FlightDatabase, FrameResult, RunMetadata, lock_directory
from edgecount.utils import InputError

logger = logging.getLogger(__name__)

_COMMIT_INTERVAL_S = 0.5  # an fsync can take longer than counting a small image
_IGNORED_ON_RESUME = ("out", "overlay", "scheduler", "backend")


class EmptyRunError(InputError):
    """No frame of a run could be counted."""


class RunWriter:
    """Adds frames to `database`, and commits them with the run's elapsed time.

    Args:
        database: A new or a resumed run.
        commit_interval_s: The time between commits by `commit_if_due`; by default 0.5 s.
        downtime_s: The time since the last commit of a resumed run, if it counts as elapsed.
    """

    def __init__(self, database: FlightDatabase, commit_interval_s: float | None = None, downtime_s: float = 0) -> None:
        self.database = database
        self._commit_interval_s = _COMMIT_INTERVAL_S if commit_interval_s is None else commit_interval_s
        self._last_commit_s = time.monotonic()
        self._start_s = self._last_commit_s - database.read_metadata().elapsed_s - downtime_s

    @property
    def elapsed_s(self) -> float:
        """The run's duration so far, including the time before it was resumed."""
        return time.monotonic() - self._start_s

    def add(self, result: FrameResult) -> None:
        self.database.add_frame(result)

    def commit(self, **metadata_changes: Any) -> None:
        """Commit the added frames, with changes to fields of `RunMetadata`."""
        self.database.commit(elapsed_s=self.elapsed_s, **metadata_changes)
        self._last_commit_s = time.monotonic()

    def commit_if_due(self) -> None:
        if time.monotonic() - self._last_commit_s > self._commit_interval_s and self.database.has_uncommitted_changes:
            self.commit()


def build_run_metadata(
    options: DetectionOptions, detector_info: DetectorInfo | None, notes: Sequence[str] = (), **fields: Any
) -> RunMetadata:
    """Return the metadata of a new run. `notes` precede the detector's; `fields` are other fields of `RunMetadata`."""
    info = detector_info or DetectorInfo()
    return RunMetadata(
        command=options.command,
        version=__version__,
        settings=options.to_json(),
        model=info.model,
        backend=info.backend,
        precision=info.precision,
        notes=[*notes, *info.notes],
        **fields,
    )


def find_resume_conflict(
    stored: RunMetadata, current: RunMetadata, ignored_options: Container[str] = _IGNORED_ON_RESUME
) -> str | None:
    """Return the name of the first difference that prevents `current` from resuming `stored`, or None."""

    def get_identity(metadata: RunMetadata) -> dict[str, Any]:
        settings = {key: value for key, value in metadata.settings.items() if key not in ignored_options}
        return {
            "command": metadata.command,
            "version": metadata.version,
            "precision": metadata.precision,
            "model": (metadata.model or {}).get("sha256"),
            **{f"--{key}".replace("_", "-"): value for key, value in settings.items()},
            "set of files": metadata.input_fingerprint,
        }

    stored_identity = get_identity(stored)
    return next((name for name, value in get_identity(current).items() if stored_identity.get(name) != value), None)


@contextmanager
def open_run_writer(directory: Path, species: tuple[str, ...], metadata: RunMetadata) -> Iterator[RunWriter]:
    """Lock `directory`, and open a new database in it, or the one that the same command left unfinished.

    Raises:
        InputError: The directory is locked, or holds a complete run or a different unfinished one.
    """
    path = directory / DATABASE_NAME
    with lock_directory(directory):
        try:
            with FlightDatabase.create(path, species, metadata) as database:
                stored = database.read_metadata()
                if stored.is_complete:
                    raise InputError(f"{path}: already holds a run, which is never overwritten; choose another --out")
                if conflict := find_resume_conflict(stored, metadata):
                    raise InputError(
                        f"{path}: holds an unfinished run with another {conflict}; "
                        "repeat its command to resume it, or choose another --out"
                    )
                logger.info("Writing %s from frame %d, with %s", path, database.get_next_frame_index(), stored.settings)
                yield RunWriter(database)
        except EmptyRunError:
            path.unlink()  # it has no result, and would block the next attempt
            raise
