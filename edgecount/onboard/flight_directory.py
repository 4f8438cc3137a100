"""Creation or resumption of a `flight-NNNN` directory. Neither depends on the system clock."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from edgecount.onboard.health.system import read_boot_id
from edgecount.onboard.mavlink.vehicle import VehicleState
from edgecount.pipeline import find_resume_conflict
from edgecount.storage import DATABASE_NAME, PHOTO_DIRECTORY, FlightDatabase, FrameRow, RunMetadata, lock_directory
from edgecount.utils import InputError, sync_directory

logger = logging.getLogger(__name__)

_MAX_DOWNTIME_S = 600.0
_BOOT_TIME_TOLERANCE_S = 5.0
_CHANGEABLE_OPTIONS = ("out", "overlay", "backend", "page", "host", "port", "keep_free_mb", "mavlink", "save_frames")
# In the order of ResumeState's fields.
_STORED_KEYS = ("clock_s", "computer", "monotonic_s", "autopilot_s", "autopilot_booted_s", "armed", "flown")


@dataclass(frozen=True)
class ResumeState:
    """The clock readings that are stored with each commit. They decide whether a later start resumes the flight."""

    flight_clock_s: float  # continuous across restarts
    boot_id: str | None  # of the host
    monotonic_s: float
    autopilot_uptime_s: float | None
    autopilot_boot_utc_s: float | None
    is_armed: bool | None
    has_taken_off: bool = False

    @classmethod
    def from_vehicle(cls, vehicle: VehicleState, clock_offset_s: float = 0, has_taken_off: bool = False) -> ResumeState:
        now_s = time.monotonic()
        boot_s = vehicle.boot_clock.offset_s
        utc_offset_s = vehicle.utc_clock.autopilot_offset_s
        uptime_s = None if boot_s is None else now_s - boot_s
        boot_utc_s = None if boot_s is None or utc_offset_s is None else boot_s + utc_offset_s
        flight_s = now_s + clock_offset_s
        return cls(flight_s, read_boot_id(), now_s, uptime_s, boot_utc_s, vehicle.is_armed(), has_taken_off)

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_STORED_KEYS, astuple(self), strict=True))

    def compute_downtime_s(self, later: ResumeState) -> float | None:
        """Return the time until `later`, or None if it is too long or both the host and the autopilot rebooted."""
        downtime_s = None
        if self.boot_id and self.boot_id == later.boot_id:
            downtime_s = later.monotonic_s - self.monotonic_s
        elif self.autopilot_uptime_s is not None and later.autopilot_uptime_s is not None:
            if self.autopilot_boot_utc_s and later.autopilot_boot_utc_s:
                is_same_boot = abs(self.autopilot_boot_utc_s - later.autopilot_boot_utc_s) < _BOOT_TIME_TOLERANCE_S
            else:  # after a battery change, the aircraft would be disarmed
                is_same_boot = bool(self.is_armed and later.is_armed)
            downtime_s = later.autopilot_uptime_s - self.autopilot_uptime_s if is_same_boot else None
        return downtime_s if downtime_s is not None and 0 <= downtime_s < _MAX_DOWNTIME_S else None


@dataclass(frozen=True)
class CameraResumeState:
    """The stored progress from which a camera continues. The defaults describe a new flight."""

    directory: Path  # of the flight
    next_frame_index: int = 0
    last_video_s: float | None = None
    photo_rows: Sequence[FrameRow] = ()  # the stored frames, if the flight has a photo directory
    ignored_photos: Sequence[str] | None = None  # None if the watched directory has not been listed yet


@dataclass(frozen=True)
class FlightDirectory:
    path: Path
    database: FlightDatabase
    clock_offset_s: float = 0.0  # the flight's clock minus the monotonic clock
    downtime_s: float | None = None  # None for a new flight
    has_taken_off: bool = False

    def read_camera_state(self) -> CameraResumeState:
        photo_rows = list(self.database.iter_frame_rows()) if (self.path / PHOTO_DIRECTORY).is_dir() else ()
        position = self.database.get_next_frame_index(), self.database.get_last_video_time_s()
        return CameraResumeState(self.path, *position, photo_rows, self.database.read_metadata().ignored_camera_files)


@contextmanager
def open_flight_directory(
    output_directory: Path, species_names: tuple[str, ...], metadata: RunMetadata, vehicle: VehicleState
) -> Iterator[FlightDirectory]:
    """Lock and open the latest flight in `output_directory` if this start resumes it, or else create the next."""
    output_directory.mkdir(parents=True, exist_ok=True)
    matches = (re.match(r"flight-(\d{1,9})", path.name) for path in output_directory.iterdir())
    names_by_number = {int(match[1]): match.string for match in matches if match}
    last_number = max(names_by_number, default=0)
    with ExitStack() as stack:
        last_path = output_directory / names_by_number[last_number] if names_by_number else None
        if last_path and (flight := _try_resume(last_path, metadata, vehicle, stack)):
            yield flight
            return
    for number in count(last_number + 1):
        with suppress(FileExistsError):  # the process of a second camera created it first
            (path := output_directory / f"flight-{number:04d}").mkdir()
            break
    sync_directory(output_directory)
    metadata = replace(metadata, resume_state=ResumeState.from_vehicle(vehicle).to_json())
    with lock_directory(path), FlightDatabase.create(path / DATABASE_NAME, species_names, metadata) as database:
        yield FlightDirectory(path, database)


def _try_resume(path: Path, metadata: RunMetadata, vehicle: VehicleState, stack: ExitStack) -> FlightDirectory | None:
    with suppress(InputError, OSError):  # a locked, corrupt or unrelated database is not modified
        if not (path / DATABASE_NAME).is_file():
            return None
        stack.enter_context(lock_directory(path))
        database = stack.enter_context(FlightDatabase.open(path / DATABASE_NAME))
        stored = database.read_metadata()
        conflict = find_resume_conflict(stored, metadata, _CHANGEABLE_OPTIONS)
        logger.info("%s: is_complete=%s, conflicting setting=%s", path, stored.is_complete, conflict)
        if stored.is_complete or conflict or not stored.resume_state:
            return None
        previous = ResumeState(*(stored.resume_state[key] for key in _STORED_KEYS))
        current = ResumeState.from_vehicle(vehicle)
        if (downtime_s := previous.compute_downtime_s(current)) is not None:
            clock_offset_s = previous.flight_clock_s + downtime_s - current.monotonic_s
            return FlightDirectory(path, database, clock_offset_s, downtime_s, previous.has_taken_off)
        logger.info("%s: not resumed, since %s does not continue %s", path, current, previous)
    return None
