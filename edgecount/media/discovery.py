"""Discovery of the image and video files below the paths that a user gives."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from edgecount.utils import InputError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"})
VIDEO_SUFFIXES = frozenset({".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".ts", ".webm"})
TIFF_SUFFIXES = (".tif", ".tiff")
SUBTITLE_SUFFIXES = (".srt", ".ass")
# These cannot be decoded. One with no readable image of the same stem is still listed, so that its failure is reported.
_RAW_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".heic", ".heif", ".iiq", ".nef", ".orf", ".raf", ".rw2"})
_IGNORED_PREFIXES = (".", "$RECYCLE", "@eaDir", "System Volume Information", "__MACOSX")


def is_video(path: Path) -> bool:
    """Return True if `path` has a video suffix, in any case."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_subtitle_file(video: Path) -> Path | None:
    """Return the `.SRT` or `.ASS` file beside `video` that has its stem, in any case."""
    names = [f"{video.stem.lower()}{suffix}" for suffix in SUBTITLE_SUFFIXES]
    return max((path for path in video.parent.iterdir() if path.name.lower() in names), default=None)


def find_images(paths: Iterable[Path], include_videos: bool = False) -> list[Path]:
    """Return the absolute path of each distinct image. Directories are searched recursively, in natural sort order.

    Raises:
        InputError: A path does not exist, or is a directory without images.
    """
    paths_by_real_path: dict[str, Path] = {}
    suffixes = IMAGE_SUFFIXES | _RAW_SUFFIXES | (VIDEO_SUFFIXES if include_videos else frozenset())
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        files = [path]
        if path.is_dir():
            files = [file for file in iter_input_files(path) if file.suffix.lower() in suffixes]
        if not files:
            raise InputError(f"{path}: contains no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
        image_stems = {(file.parent, file.stem) for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
        for file in files:
            if file.suffix.lower() in IMAGE_SUFFIXES or is_video(file) or (file.parent, file.stem) not in image_stems:
                paths_by_real_path.setdefault(os.path.realpath(file), Path(os.path.abspath(file)))
    return list(paths_by_real_path.values())


def iter_input_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below `directory` in natural sort order, except hidden, system and edgecount's output images."""
    if (real_path := directory.resolve()) in ancestors:  # a symbolic link cycle
        return
    for entry in sorted(directory.iterdir(), key=_get_natural_sort_key):
        if entry.name.startswith(_IGNORED_PREFIXES):
            continue
        if not entry.is_dir():
            yield entry
        elif not _is_output_directory(entry):
            yield from iter_input_files(entry, (*ancestors, real_path))


def _is_output_directory(directory: Path) -> bool:
    """Return True for the overlays of a run, and for the image copies that `review` exports.

    The names are part of the stored format. `storage` declares them, but it is a higher layer.
    """
    if directory.name in ("overlays", "reviewed") and (directory.parent / "flight.db").exists():
        return True
    is_export = directory.name == "reviewed" and (directory.parent / "labelling.db").exists()
    return is_export and any(directory.glob("edgecount-*.json"))


def _get_natural_sort_key(path: Path) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.name)
