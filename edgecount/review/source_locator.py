"""Finding a run's photos and videos after a rename, a move or a copy, and verifying that they are the same files."""

import hashlib
import logging
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

import numpy as np
import simplejpeg

from edgecount.media import encode_thumbnails, read_photo
from edgecount.sources import load_stored_frame
from edgecount.storage import FlightDatabase, FrameRow, compute_source_digest
from edgecount.structures import RgbImage
from edgecount.utils import InputError

logger = logging.getLogger(__name__)

_SIBLING_SEARCH_DEPTH = 3  # the run's directory and its two nearest ancestors also have their subdirectories searched
_MAX_THUMBNAIL_RMS_ERROR = 3.0  # in 8-bit levels, for differences between decoders
_PROBE_COUNT = 3  # thumbnails compared to verify a directory
_DEFAULT_ANIMAL_PX = 8.0  # of the thumbnails that release 0.2.0 made with no known scale


def parse_stored_path(image: str) -> PurePath:
    """Parses `FrameRow.image`. The run may have been made on another operating system."""
    return PureWindowsPath(image) if PureWindowsPath(image).drive and image[0] != "/" else PurePosixPath(image)


class SourceLocator:
    """Finds and decodes a run's source files. Construct it in the database's thread; any thread may then use it.

    Args:
        directory: The directory that contains the database.
        database: The run's database.
        image_directory: A directory that is searched first, at any depth.
    """

    def __init__(self, directory: Path, database: FlightDatabase, image_directory: Path | None = None) -> None:
        self.directory = directory
        self._image_directory = image_directory
        self._digests = database.read_source_digests()
        self._verifier = _IndirectVerifier(database)
        self._list_directories = cache(self._search_directories)
        self._is_verified = cache(self._verify_file)

    def load_pixels(self, row: FrameRow) -> RgbImage:
        """Returns the frame as (H, W, 3) RGB. Raises InputError if its file is missing or has been replaced."""
        path = self.find_file(row)
        return load_stored_frame(path.parent, replace(row, image=path.name))

    def find_file(self, row: FrameRow) -> Path:
        """Raises InputError unless a file has both the name and the content that were counted."""
        stored_path = parse_stored_path(row.image)
        if not stored_path.is_absolute():
            return self.directory / row.image
        paths = (parent / stored_path.name for parent in self._list_directories(stored_path.parent))
        candidates = list(filter(os.path.isfile, paths))
        for path in candidates:
            with suppress(OSError):
                status = path.stat()
                if self._is_verified(row.image, path, (status.st_size, status.st_mtime_ns)):
                    return path
        logger.info("No verified file for %s among the candidates %s", stored_path, candidates)
        cause = f"{candidates[0]}: cannot be verified as the counted file" if candidates else f"{row.image}: not found"
        raise InputError(f"{cause}; give the directory of the original files with --images")

    def _verify_file(self, image: str, path: Path, _version: tuple[int, int]) -> bool:
        """`_version` is part of the cache key, so that a replaced file is verified again."""
        if image not in self._digests:
            return self._verifier.verify_file(image, path)
        return compute_source_digest(path) == self._digests[image] or self._verifier.verify_container(image, path)

    def _search_directories(self, stored_parent: PurePath) -> list[Path]:
        """Candidates for `stored_parent`. It is always included, for a disk that is mounted later."""
        ancestors = [self.directory, *self.directory.parents]
        siblings = [child for parent in ancestors[:_SIBLING_SEARCH_DEPTH] for child in _list_subdirectories(parent)]
        parts = stored_parent.parts[1:]
        candidates = [
            *(Path(root) for root, _, _ in (os.walk(self._image_directory) if self._image_directory else ())),
            Path(stored_parent),
            *(root.joinpath(*parts[start:]) for root in (*ancestors, *siblings) for start in range(len(parts) + 1)),
        ]
        return [path for path in dict.fromkeys(candidates) if os.path.isdir(path) or path == Path(stored_parent)]


def _list_subdirectories(directory: Path) -> list[Path]:
    with suppress(OSError), os.scandir(directory) as entries:
        return sorted(Path(entry) for entry in entries if not entry.name.startswith(".") and os.path.isdir(entry))
    return []


class _IndirectVerifier:
    """Verifies a file without a digest, from what release 0.2.0 stored: thumbnails, EXIF tags and a hash of sizes.

    Each comparison returns True for a match, False for a contradiction and None for no evidence.
    """

    def __init__(self, database: FlightDatabase) -> None:
        self._metadata = database.read_metadata()
        self._rows = {row.image: row for row in database.iter_frame_rows()}
        self._thumbnails = {thumbnail.row.image: thumbnail for thumbnail in database.read_source_thumbnails()}
        self._probe_images: dict[PurePath, list[str]] = defaultdict(list)
        for image in self._thumbnails:
            self._probe_images[parse_stored_path(image).parent].append(image)
        self._compare_directory = cache(self._probe_directory)
        self._compare_file_sizes = cache(self._check_fingerprint)

    def verify_container(self, image: str, path: Path) -> bool:
        """A video or an orthomosaic can be rewritten with the same pixels, such as with new tags or overviews."""
        row = self._rows[image]
        return (row.video_s is not None or row.left_px is not None) and bool(self._compare_thumbnail(image, path))

    def verify_file(self, image: str, path: Path) -> bool:
        """Whether `path` is the file that was stored as `image`. Evidence on the file overrides its directory's."""
        if (has_same_thumbnail := self._compare_thumbnail(image, path)) is not None:
            return has_same_thumbnail
        stored_parent = parse_stored_path(image).parent
        if (is_same_directory := self._compare_directory(stored_parent, path.parent)) is False:
            return False
        comparisons = self._compare_file_sizes(stored_parent, path.parent), self._compare_tags(image, path)
        if comparisons != (None, None):
            return any(comparisons)
        return bool(is_same_directory) or path == Path(image)

    def _compare_thumbnail(self, image: str, path: Path) -> bool | None:
        if not (thumbnail := self._thumbnails.get(image)):
            return None
        try:
            pixels = load_stored_frame(path.parent, replace(thumbnail.row, image=path.name))
        except InputError:
            return False
        default_px = (self._metadata.model or self._metadata.settings).get("animal_px") or _DEFAULT_ANIMAL_PX
        animal_px = thumbnail.median_box_px or thumbnail.row.animal_px or default_px
        [jpeg] = encode_thumbnails(pixels, np.array([thumbnail.xy], np.float32), animal_px)
        expected, actual = (simplejpeg.decode_jpeg(data).astype(np.float32) for data in (thumbnail.jpeg, jpeg))
        return expected.shape == actual.shape and bool(np.mean((expected - actual) ** 2) < _MAX_THUMBNAIL_RMS_ERROR**2)

    def _probe_directory(self, stored_parent: PurePath, parent: Path) -> bool | None:
        pairs = ((image, parent / parse_stored_path(image).name) for image in self._probe_images[stored_parent])
        probes = list(islice(((image, path) for image, path in pairs if path.is_file()), _PROBE_COUNT))
        return any(self._compare_thumbnail(image, path) for image, path in probes) if probes else None

    def _compare_tags(self, image: str, path: Path) -> bool | None:
        """Only `count` always stores the photo's time and position. `replay` may store the telemetry's."""
        row = self._rows[image]
        if row.time_s is None and row.lat is None:
            return None
        frame = read_photo(path).frame
        lat_lon = (frame.pose.lat_deg, frame.pose.lon_deg) if frame.pose else (None, None)
        if row.time_s in (None, frame.time_s) and (row.lat is None or (row.lat, row.lon) == lat_lon):
            return True
        return False if self._metadata.command == "count" else None

    def _check_fingerprint(self, stored_parent: PurePath, parent: Path) -> bool | None:
        """Recomputes the run's hash of input paths and sizes, assuming that `stored_parent` became `parent`."""
        if not (self._metadata.input_fingerprint and self._metadata.is_complete):
            return None
        old_root = stored_parent
        new_root = parent
        while old_root.name and old_root.name == new_root.name:
            old_root = old_root.parent
            new_root = new_root.parent
        settings = self._metadata.settings
        other_inputs = [*settings.get("telemetry", ()), *filter(None, [settings.get("labels")])]
        # `other_inputs` may be relative to a working directory, which was not stored.
        for working_directory in (stored_parent, *stored_parent.parents) if other_inputs else [stored_parent]:
            stored_paths = [*map(parse_stored_path, self._rows), *(working_directory / name for name in other_inputs)]
            paths = [
                new_root.joinpath(*path.relative_to(old_root).parts) if path.is_relative_to(old_root) else Path(path)
                for path in stored_paths
            ]
            if not all(map(os.path.exists, paths)):
                continue
            digest = hashlib.sha256()
            for stored_path, path in zip(stored_paths, paths, strict=True):
                digest.update(b"%s\0%d\0" % (os.fsencode(stored_path), path.stat().st_size))
            if digest.hexdigest() == self._metadata.input_fingerprint:
                return True
            if self._metadata.command == "count":
                return False
        return None
