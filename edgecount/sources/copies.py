"""Detection of files that repeat another file: byte-identical copies, resized copies, proxies and thumbnails."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import cached_property, partial
from math import prod
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from edgecount import media  # qualified, so that PyAV is imported on first use
from edgecount.media import find_subtitle_file, is_video
from edgecount.structures import Frame, RgbImage
from edgecount.utils import InputError

_DESCRIPTOR_SIDE_PX = 24
_MIN_DECODED_SIDE_PX = 256

_BLOCK_BYTES, _SAMPLE_BYTES = 1 << 20, 4096
_MAX_ASPECT_ERROR = 0.03
_MAX_DURATION_ERROR_S = 1.0
_MIN_CORRELATION = 0.9
_THUMBNAIL_DIRECTORIES = frozenset({"thm", "thmbnl", "thumb", "thumbs", "thumbnail", "thumbnails"})
_TOKEN_BOUNDARY = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=[^\W\d])|(?<=[\W_])(?=[^\W_])")


class MediaFile:
    """A photo or a video. An unreadable file has no pixels, capture time or descriptors."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def capture_time(self) -> datetime | None:
        """The camera's clock at the first frame, without its zone."""
        file = self._video or self._photo
        return file.capture_time and file.capture_time.replace(tzinfo=None)

    @property
    def duration_s(self) -> float:
        return (self._video and self._video.duration_s) or 0.0

    @cached_property
    def first_frame(self) -> Frame:
        return ((self._video and self._read_video_frame(0)) or self._photo.frame).drop_pixels()

    @cached_property
    def pixel_count(self) -> int:
        """0 for a GeoTIFF, which may be too large to decode whole."""
        return 0 if self.first_frame.is_georeferenced else prod(self.first_frame.size_wh)

    @property
    def aspect_ratio(self) -> float:
        return self.first_frame.size_wh[0] / self.first_frame.size_wh[1]

    @cached_property
    def descriptors(self) -> list[NDArray[np.float32]]:
        """Unit vectors that do not depend on resolution: one for a photo, and for a video's start and middle."""
        with suppress(InputError):
            if self._video:
                frames = [self._read_video_frame(time_s) for time_s in (0, self.duration_s // 2)]
                return [_compute_descriptor(frame.load()) for frame in frames if frame]
            with media.open_image(self.path) as image:
                if media.has_high_bit_depth(image):
                    return [_compute_descriptor(media.read_image(self.path))]
                image.draft("RGB", (_MIN_DECODED_SIDE_PX, _MIN_DECODED_SIDE_PX))
                return [_compute_descriptor(np.asarray(ImageOps.exif_transpose(image).convert("RGB")))]
        return []

    @cached_property
    def _photo(self) -> media.Photo:
        return media.read_photo(self.path)

    @cached_property
    def _video(self) -> media.VideoFile | None:
        if is_video(self.path):
            with suppress(InputError):
                return media.open_video(self.path)
        return None

    def _read_video_frame(self, time_s: float) -> Frame | None:
        assert self._video
        with closing(self._video.iter_frames(time_s)) as frames:
            return next((frame for frame in frames if (frame.video_s or 0) >= time_s - 1e-3), None)


def _compute_descriptor(pixels: RgbImage) -> NDArray[np.float32]:
    """Return the normalized gradients of a small grey version. A uniform image gives zeros."""
    size_wh = (_DESCRIPTOR_SIDE_PX, _DESCRIPTOR_SIDE_PX)
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    thumbnail = cv2.resize(grey, size_wh, interpolation=cv2.INTER_AREA)
    gradients = np.concatenate([np.diff(thumbnail, axis=axis).ravel() for axis in (0, 1)])
    gradients -= gradients.mean()
    return np.asarray(gradients / max(float(np.linalg.norm(gradients)), 1.0), np.float32)


def find_copies(paths: Sequence[Path]) -> dict[Path, Path]:
    """Map each file that repeats another to its original, which is the one with the highest resolution.

    Files are read only where sizes, names or durations suggest a copy.
    """
    originals = _find_identical_files(paths)
    files = [MediaFile(path) for path in paths if path not in originals]
    for copy, original in (*_pair_videos(files), *_pair_related_names(files)):
        if copy.path not in originals and _is_copy(copy, original):
            originals[copy.path] = original.path
    for path in originals:
        while originals[path] in originals:
            originals[path] = originals[originals[path]]
    return originals


def _get_preference_key(path: Path) -> tuple[bool, int, int, str]:
    """Sort key for equivalent files: a video with telemetry is first, and `a.jpg` is before `a (1).jpg`."""
    return not (is_video(path) and find_subtitle_file(path)), len(path.name), len(path.parts), str(path)


def _find_identical_files(paths: Sequence[Path]) -> dict[Path, Path]:
    groups = _group_by(paths, lambda path: path.stat().st_size or path)  # empty files are not copies of one another
    for get_key in (_read_sample, _hash_file):
        groups = [subgroup for group in groups for subgroup in _group_by(group, get_key)]
    originals: dict[Path, Path] = {}
    for group in groups:
        original, *copies = sorted(group, key=_get_preference_key)
        originals |= dict.fromkeys(copies, original)
    return originals


def _group_by(paths: Iterable[Path], get_key: Callable[[Path], Hashable]) -> list[list[Path]]:
    """Return the groups of two or more paths with equal keys."""
    groups = defaultdict(list)
    for path in paths:
        with suppress(OSError):  # reported when the file is decoded
            key = get_key(path)
            groups[key].append(path)
    return [group for group in groups.values() if len(group) > 1]


def _read_sample(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return file.read(_SAMPLE_BYTES)


def _hash_file(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(partial(file.read, _BLOCK_BYTES), b""):
            digest.update(block)
    return digest.digest()


def _pair_videos(files: Sequence[MediaFile]) -> Iterator[tuple[MediaFile, MediaFile]]:
    videos = [file for file in files if is_video(file.path)]
    for copy in videos:
        for original in videos:
            if copy is not original and abs(copy.duration_s - original.duration_s) <= _MAX_DURATION_ERROR_S:
                yield copy, original


def _pair_related_names(files: Sequence[MediaFile]) -> Iterator[tuple[MediaFile, MediaFile]]:
    """Yield (photo, possible original) for stems that are equal, or of which one starts or ends the other."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[file.path.stem.casefold()].append(file)
    for stem, stem_files in by_stem.items():
        boundaries = [match.start() for match in _TOKEN_BOUNDARY.finditer(stem)]
        affixes = [part for index in boundaries for part in (stem[:index], stem[index:]) if part in by_stem]
        if len(stem_files) > 1:
            yield from _pair_photos(stem_files, stem_files)
        for affix in affixes:
            yield from _pair_photos(stem_files, by_stem[affix])
            yield from _pair_photos(by_stem[affix], stem_files)


def _pair_photos(copies: Sequence[MediaFile], originals: Sequence[MediaFile]) -> Iterator[tuple[MediaFile, MediaFile]]:
    """Yield each photo in `copies` with the larger `originals`, and with equal ones of the same time or path stem."""

    def get_identity(file: MediaFile) -> Hashable:
        return file.capture_time or file.path.with_suffix("")

    by_pixel_count: dict[int, dict[Hashable, list[MediaFile]]] = defaultdict(lambda: defaultdict(list))
    for original in originals:
        by_pixel_count[original.pixel_count][get_identity(original)].append(original)
    for copy in (file for file in copies if not is_video(file.path)):
        for pixel_count, by_identity in by_pixel_count.items():
            if pixel_count > copy.pixel_count:
                yield from ((copy, original) for group in by_identity.values() for original in group)
            elif pixel_count == copy.pixel_count:
                yield from ((copy, original) for original in by_identity.get(get_identity(copy), ()))


def _is_copy(copy: MediaFile, original: MediaFile) -> bool:
    if not (copy.pixel_count and original.pixel_count) or copy.pixel_count > original.pixel_count:
        return False
    is_smaller = copy.pixel_count < original.pixel_count
    if is_video(original.path) and not is_video(copy.path):
        is_in_thumbnails = not _THUMBNAIL_DIRECTORIES.isdisjoint(map(str.casefold, copy.path.parts[-3:-1]))
        return is_in_thumbnails or (is_smaller and _is_similar(copy, original))
    if is_smaller:  # a transcoder sets a new time in a video, and a resizer keeps or drops a photo's
        is_candidate = is_video(copy.path) or copy.capture_time in (None, original.capture_time)
    else:
        is_preferred = _get_preference_key(original.path) < _get_preference_key(copy.path)
        is_candidate = is_preferred and copy.capture_time == original.capture_time
    is_candidate = is_candidate and abs(copy.aspect_ratio / original.aspect_ratio - 1) <= _MAX_ASPECT_ERROR
    return is_candidate and _is_similar(copy, original)


def _is_similar(copy: MediaFile, original: MediaFile) -> bool:
    pairs = list(zip(copy.descriptors, original.descriptors, strict=False))
    return bool(pairs) and all(first @ second >= _MIN_CORRELATION for first, second in pairs)
