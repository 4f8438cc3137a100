"""The download directory of a tethered camera. Its files are read only when complete, and are never modified."""

import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edgecount.media import IMAGE_SUFFIXES, iter_input_files, open_image
from edgecount.sources import SENSORS, find_simultaneous_files, get_sensor_rank
from edgecount.storage import DATABASE_NAME
from edgecount.utils import InputError, replace_file

_DEBOUNCE_S = 0.4
_WRITE_TIMEOUT_S = 60.0  # then an incomplete file is accepted, so that it is reported as a failed frame
_HASHED_BYTES = 65536
_SIBLING_TIMEOUT_S = 10.0  # how long a zoom, thermal or multispectral photo waits for its capture's main photo
_RECENT_PATH_COUNT = 64


class DirectoryWatcher:
    """Polls `directory` for images. Flights in `output_directory` are excluded, since it may be a subdirectory."""

    def __init__(self, directory: Path, output_directory: Path) -> None:
        self._directory = directory
        self._output_directory = output_directory.resolve()
        self._signatures: dict[Path, tuple[int, int]] = {}  # (size, modification time)
        self.write_times_s: dict[Path, float] = {}  # the `now_s` at which each file's signature last changed
        self._reported_paths: set[Path] = set()
        self.incomplete_count = 0

    def poll_new_files(self, now_s: float) -> list[Path]:
        """Return the files that became complete since the last call. Raises OSError if the directory is missing."""
        new_paths = []
        self.incomplete_count = 0
        for path in self._list_images():
            with suppress(FileNotFoundError):  # renamed since the listing
                status = path.stat()
                if self._signatures.get(path) != (signature := (status.st_size, status.st_mtime_ns)):
                    self._signatures[path] = signature
                    self.write_times_s[path] = now_s
                    self._reported_paths.discard(path)
                if path not in self._reported_paths:
                    age_s = now_s - self.write_times_s[path]
                    if age_s > _WRITE_TIMEOUT_S or (age_s >= _DEBOUNCE_S and _is_complete_image(path)):
                        self._reported_paths.add(path)
                        new_paths.append(path)
                    else:
                        self.incomplete_count += 1
        return new_paths

    def find_old_photos(self, max_age_s: float) -> set[str]:
        """Return the stored names of the files that are older than `max_age_s`, or dated in the future."""
        paths = [path for path in self._list_images() if not -2 < time.time() - path.stat().st_ctime < max_age_s]
        return set(map(compute_stored_name, paths))

    def _list_images(self) -> list[Path]:
        paths = (path for path in iter_input_files(self._directory) if path.suffix.lower() in IMAGE_SUFFIXES)
        return [path for path in paths if path in self._signatures or not self._is_flight_output(path)]

    def _is_flight_output(self, path: Path) -> bool:
        directories = (directory for directory in path.resolve().parents if directory.parent == self._output_directory)
        return any((directory / DATABASE_NAME).exists() for directory in directories)


class SensorFilter:
    """Selects one photo per capture from a camera that writes a file for each of its sensors."""

    def __init__(self) -> None:
        self.deadlines_s: dict[Path, float] = {}  # of the pending paths
        self._recent_paths: list[Path] = []

    def select_paths(self, new_paths: Sequence[Path], now_s: float, is_last: bool) -> tuple[list[Path], list[Path]]:
        """Return the paths to count now, and the paths that duplicate another sensor's photo."""
        for path in new_paths:
            is_main = get_sensor_rank(path) <= SENSORS.index("")
            self.deadlines_s[path] = now_s if is_main else now_s + _SIBLING_TIMEOUT_S
        due_paths = [path for path, deadline_s in self.deadlines_s.items() if is_last or deadline_s <= now_s]
        if not due_paths:
            return [], []
        duplicates = find_simultaneous_files(list(dict.fromkeys([*self._recent_paths, *self.deadlines_s])))
        for path in due_paths:
            del self.deadlines_s[path]
        selected_paths = [path for path in due_paths if path not in duplicates]
        self._recent_paths = [*self._recent_paths[-_RECENT_PATH_COUNT:], *selected_paths]
        return selected_paths, [path for path in due_paths if path in duplicates]


def compute_stored_name(path: Path) -> str:
    """Return the photo's name in the flight directory. It includes a content hash, since cameras reuse names."""
    with path.open("rb") as file:
        digest = hashlib.sha256(b"%d %s" % (path.stat().st_size, file.read(_HASHED_BYTES))).hexdigest()
    stem = os.fsencode(path.stem).decode(errors="replace")[:40]
    return f"{stem}-{digest[:10]}{path.suffix}"


def store_photo(path: Path, destination: Path, should_copy: bool) -> Path:
    """Return the path to read the photo from: a copy, or else a symbolic link, or else the original."""
    if should_copy:
        with suppress(OSError):
            with path.open("rb") as source, replace_file(destination) as target:
                shutil.copyfileobj(source, target)
            return destination
    with suppress(OSError):
        destination.parent.mkdir(exist_ok=True)
        destination.symlink_to(path.absolute())
        return destination
    return path.absolute()


def _is_complete_image(path: Path) -> bool:
    try:
        with open_image(path) as image:
            if image.format in ("JPEG", "MPO") and image.fp:
                return b"\xff\xd9" in image.fp.read()  # Pillow's position is past the EXIF thumbnail's EOI marker
            image.load()
    except InputError:
        return False
    return True
