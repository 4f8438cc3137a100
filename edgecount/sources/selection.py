"""Selection of the input files to count, so that each moment is counted from one file.

A DJI camera saves simultaneous files from its sensors, such as `DJI_20240125160524_0001_W.JPG` and `…_T.JPG`.
A multispectral camera saves one TIFF for each band, and names the band in its XMP tags.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from edgecount.geometry import LocalProjection
from edgecount.media import SUBTITLE_SUFFIXES, TIFF_SUFFIXES, find_images, is_video, read_photo
from edgecount.sources.copies import MediaFile, find_copies
from edgecount.utils import InputError

# In order of preference: wide, visible, no suffix, zoom, thermal, multispectral bands, and the controller's screen.
_DJI_SENSORS = ("W", "V", "D", "", "Z", "T", "R", "MS_G", "MS_R", "MS_RE", "MS_NIR", "S")
SENSORS = (*_DJI_SENSORS, "RGB", "PANCHRO", "GREEN", "RED", "BLUE", "REDEDGE", "NIR", "LWIR")
_SYNONYMS = {"WIDE": "W", "ZOOM": "Z", "THRM": "T", "SCRN": "S"}
_NAME_PATTERN = re.compile(
    r"(?:(?P<prefix>.*?)_(?P<time>\d{14})|(?P<dji_prefix>.*?DJI))_(?P<number>\d{4})"
    rf"(?:_(?P<sensor>{'|'.join(filter(None, (*_DJI_SENSORS, *_SYNONYMS)))})(?:[\W_].*)?)?",
    re.IGNORECASE,
)
_BAND_NAME_PATTERNS = (
    re.compile(r"(?P<prefix>.*)_(?P<number>\d{4})_\d\d?"),  # MicaSense
    re.compile(r"(?P<prefix>.*)_\d{6}_\d{6}_(?P<number>\d{4})_(?:GRE|RED|REG|NIR|(?P<sensor>RGB))"),  # Parrot Sequoia
    re.compile(r"(?P<prefix>.*DJI)_(?P<tens>\d{3})[1-5]"),  # P4 Multispectral, whose colour photo's number ends in 0
)
_MAX_DELAY_S = 2.0  # between the sensors of one capture, on clocks that count whole seconds
_MAX_DISTANCE_M = 50.0  # between their GPS tags; beyond it they are from two aircraft


@dataclass(frozen=True)
class MediaSelection:
    photos: list[Path]
    videos: list[Path]
    notes: list[str]  # what was skipped, and why


def select_media(paths: Iterable[Path], sensor: str | None = None) -> MediaSelection:
    """Find the photos and videos in `paths`, and select among them as `select_files` does."""
    files = find_images(paths, include_videos=True)
    return select_files(files, find_copies(files), sensor)


def select_files(
    files: Sequence[Path],
    originals: Mapping[Path, Path],
    sensor: str | None = None,
    label_counts: Mapping[Path, int] | None = None,
) -> MediaSelection:
    """Select one file of each set of copies, and one sensor's file of each capture.

    Args:
        originals: The result of `find_copies`.
        sensor: The preferred sensor, such as "T".
        label_counts: The number of labels of each file. Of equivalent files, the one with more labels is selected.
    """
    label_counts = label_counts or {}
    groups = defaultdict(list)
    for path in files:
        groups[originals.get(path, path)].append(path)
    copies: dict[Path, Path] = {}
    for original, group in groups.items():
        if len(group) > 1:
            selected = max(group, key=lambda path: (label_counts.get(path, 0), path == original))
            copies |= {path: selected for path in group if path != selected}
    files = [path for path in files if path not in copies]
    simultaneous = find_simultaneous_files(files, sensor, label_counts)
    files = [path for path in files if path not in simultaneous]

    notes = []
    if copies:
        notes.append(f"Copies, proxies and thumbnails are skipped: {_format_matches(copies, 'repeats')}")
    if simultaneous:
        names = sorted({get_sensor(path) or "" for path in simultaneous})
        suffixes = ", ".join((f"_{name}" if name in _DJI_SENSORS else name) if name else "no suffix" for name in names)
        notes.append(
            f"Other sensors' files of the same moments ({suffixes}) are skipped: "
            f"{_format_matches(simultaneous, 'was taken with')}; --sensor selects another"
        )
    return MediaSelection([path for path in files if not is_video(path)], list(filter(is_video, files)), notes)


def select_photos(paths: Sequence[Path], sensor: str | None = None) -> MediaSelection:
    """Select the photos for a command that reads no video. The notes name the videos in the directories.

    Raises:
        InputError: A path is a video, or there is no photo.
    """
    selection = select_media(paths, sensor)
    videos = [path for path in paths if is_video(path) and path.is_file()] if selection.photos else selection.videos
    if videos:
        raise InputError(f"{videos[0]}: a video; count it with `edgecount replay`")
    if selection.videos:
        selection.notes.append(
            f"Videos are not counted ({len(selection.videos):,}, such as {selection.videos[0].name}); "
            "`edgecount replay` counts videos and photos together"
        )
    return selection


def _format_matches(matches: Mapping[Path, Path], relation: str) -> str:
    pair = next(iter(matches.items()))
    names = [path.name if pair[0].name != pair[1].name else f"{path.parent.name}/{path.name}" for path in pair]
    return f"{len(matches):,} in all, such as {names[0]}, which {relation} {names[1]}"


@dataclass(frozen=True)
class _SensorFile:
    media: MediaFile
    prefix: str
    name_time: str | None
    number: int
    sensor: str

    @cached_property
    def start_s(self) -> float | None:
        """By the camera's clock: from the name, or else from the header."""
        clock = None
        with suppress(ValueError):
            clock = datetime.strptime(self.name_time or "", "%Y%m%d%H%M%S")
        clock = clock or self.media.capture_time
        return (clock - datetime.min).total_seconds() if clock else None


def get_sensor(path: Path) -> str | None:
    """Return the sensor that a DJI file name states, or the band of a multispectral file. None for other files."""
    file = _parse_name(path)
    return file.sensor if file else None


def get_sensor_rank(path: Path) -> int:
    """Return 0 for the most preferred sensor and for a name that states none, and more for the others."""
    return _get_preference_key(get_sensor(path) or SENSORS[0])[0]


def _get_preference_key(sensor: str) -> tuple[int, str]:
    return SENSORS.index(sensor) if sensor in SENSORS else len(SENSORS), sensor


def find_capture_subtitle_file(video: Path) -> Path | None:
    """Return the `.SRT` file beside `video` that another sensor recorded from the same moment."""
    if not (file := _parse_name(video)):
        return None
    for path in sorted(video.parent.iterdir()):
        other = _parse_name(path) if path.suffix.lower() in SUBTITLE_SUFFIXES else None
        if not other or (other.prefix, other.number) != (file.prefix, file.number):
            continue
        if not (file.name_time and other.name_time) or abs((file.start_s or 0) - (other.start_s or 0)) <= 1:
            return path
    return None


def find_simultaneous_files(
    paths: Sequence[Path], sensor: str | None = None, label_counts: Mapping[Path, int] | None = None
) -> dict[Path, Path]:
    """Map each file to the file of a preferred sensor that shows the same moment, if there is one.

    The order of preference is `sensor`, then the number of labels of each sensor, then SENSORS.

    Raises:
        InputError: No file is from `sensor`.
    """
    files = [file for path in paths if (file := _parse_name(path))]
    sensor_counts: Counter[str] = Counter()
    for file in files:
        sensor_counts[file.sensor] += (label_counts or {}).get(file.media.path, 0)
    if sensor is not None:
        sensor = _normalize_sensor(sensor)
        if sensor not in sensor_counts:
            available = ", ".join(sorted(filter(None, sensor_counts), key=_get_preference_key)) or "none"
            raise InputError(f"--sensor {sensor}: no file name has that sensor; the names have {available}")
    order = sorted(sensor_counts, key=lambda name: (name != sensor, -sensor_counts[name], _get_preference_key(name)))

    cameras = defaultdict(list)
    for file in files if len(order) > 1 else ():
        cameras[file.prefix, is_video(file.media.path)].append(file)
    matches: dict[Path, Path] = {}
    for camera_files in cameras.values():
        selected: list[_SensorFile] = []
        for name in order:
            candidates = [file for file in camera_files if file.sensor == name]
            matches |= _match_captures(candidates, selected)
            selected += [file for file in candidates if file.media.path not in matches]
    return matches


def _normalize_sensor(name: str) -> str:
    name = name.replace(" ", "").strip("_").upper()
    return _SYNONYMS.get(name, name)


def _parse_band_file(path: Path) -> _SensorFile | None:
    """The band's tag is required, because tiles that were cut from one photo have similar names."""
    if not (
        match := next(filter(None, (pattern.fullmatch(path.stem.upper()) for pattern in _BAND_NAME_PATTERNS)), None)
    ):
        return None
    fields = match.groupdict()
    if not (band_name := fields.get("sensor") or (path.suffix.lower() in TIFF_SUFFIXES and read_photo(path).band_name)):
        return None
    number = int(fields.get("number") or f"{fields['tens']}0")
    return _SensorFile(MediaFile(path), fields["prefix"], None, number, _normalize_sensor(band_name))


def _parse_name(path: Path) -> _SensorFile | None:
    if band_file := _parse_band_file(path):
        return band_file
    if not (match := _NAME_PATTERN.fullmatch(path.stem)):
        return None
    prefix = (match["prefix"] or match["dji_prefix"] or "").upper()
    sensor = _normalize_sensor(match["sensor"] or "")
    return _SensorFile(MediaFile(path), prefix, match["time"], int(match["number"]), sensor)


def _match_captures(candidates: Sequence[_SensorFile], selected: Sequence[_SensorFile]) -> dict[Path, Path]:
    selected = sorted(selected, key=lambda file: file.number)
    numbers = [file.number for file in selected]
    matches = {}
    for file in candidates:
        # Some cameras give the sensors consecutive numbers. Videos are split into files at different times.
        nearby = selected[bisect_left(numbers, file.number - 1) : bisect_right(numbers, file.number + 1)]
        for other in selected if is_video(file.media.path) else nearby:
            if _is_simultaneous(file, other):
                matches[file.media.path] = other.media.path
    return matches


def _is_simultaneous(file: _SensorFile, other: _SensorFile) -> bool:
    if file.sensor not in _DJI_SENSORS and file.number != other.number:  # the bands of a capture share its number
        return False
    if file.start_s is None or other.start_s is None:
        return file.number == other.number
    middle_s = file.start_s + file.media.duration_s / 2
    is_same_start = abs(file.start_s - other.start_s) <= (_MAX_DELAY_S if file.number == other.number else 1)
    if not (is_same_start or other.start_s < middle_s < other.start_s + other.media.duration_s):
        return False
    if is_video(file.media.path) or file.media.path.parent == other.media.path.parent:
        return True
    if not ((pose := file.media.first_frame.pose) and (other_pose := other.media.first_frame.pose)):
        return True
    offset_m = LocalProjection(pose.lat_deg, pose.lon_deg).lat_lon_to_ground(other_pose.lat_deg, other_pose.lon_deg)
    return bool(abs(offset_m) <= _MAX_DISTANCE_M)
