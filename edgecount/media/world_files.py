"""Discovery of the sidecar files that georeference an image."""

import os
from contextlib import suppress
from pathlib import Path

_GEOREFERENCED_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_MAX_HEADER_BYTES = 65_536


def find_georeference_sidecar(path: Path) -> Path | None:
    """Return the image's world file, or else its `.aux.xml` file, if that has a transform."""
    stem, suffix = os.path.splitext(path)  # faster than pathlib, for a function that runs on every photo
    if suffix.lower() not in _GEOREFERENCED_SUFFIXES:
        return None
    world_suffixes = f".{suffix[1]}{suffix[-1]}w", f"{suffix}w", ".wld"
    names = [stem + change_case(name) for name in world_suffixes for change_case in (str.lower, str.upper)]
    if world_name := next((name for name in names if os.access(name, os.F_OK)), None):
        return Path(world_name)
    with suppress(OSError), open(f"{path}.aux.xml", "rb") as file:  # a GIS also writes one with only statistics
        return Path(file.name) if b"<GeoTransform>" in file.read(_MAX_HEADER_BYTES) else None
    return None


def find_projection_file(path: Path) -> Path | None:
    """Return the `.prj` file that has the image's stem."""
    return next(filter(Path.is_file, map(path.with_suffix, (".prj", ".PRJ"))), None)
