"""Photos as frames, with the time, pose and field of view from their EXIF and XMP tags."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from math import atan, degrees, hypot, radians, tan
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from edgecount.media import images
from edgecount.media.world_files import find_georeference_sidecar
from edgecount.structures import Frame, LensCalibration
from edgecount.telemetry import GPS_POSE_TAGS, MALFORMED_TAG_ERRORS, parse_lens_tags, parse_pose_tags, read_xmp_tags
from edgecount.utils import InputError

_FULL_FRAME_DIAGONAL_MM = 43.27
_MM_PER_FOCAL_PLANE_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
_MAX_FOCAL_LENGTH_ERROR = 0.2  # relative to the nominal one
_GEOTIFF_KEYS_TAG = 34735
# Pillow decodes a tag on access, which is slow for the many rationals that a camera writes.
_CAMERA_TAGS = (
    *(
        Base.DateTimeOriginal,
        Base.SubsecTimeOriginal,
        Base.OffsetTimeOriginal,
        Base.ExifImageWidth,
        Base.ExifImageHeight,
    ),
    *(Base.FocalLength, Base.FocalLengthIn35mmFilm, Base.FocalPlaneXResolution, Base.FocalPlaneResolutionUnit),
)


@dataclass(frozen=True)
class Photo:
    """A frame, and the reading of the camera's clock."""

    frame: Frame  # `time_s` is set only if the camera recorded its time zone
    capture_time: datetime | None = None  # naive if the camera recorded no time zone
    notes: tuple[str, ...] = ()  # for the user: the tags that could not be interpreted
    band_name: str | None = None  # of a multispectral camera's single-band file, such as "Red edge"


def read_photo(path: Path) -> Photo:
    """Read only the header. An unreadable file gives a frame of size (0, 0), whose `load` raises InputError."""
    load = partial(images.read_image, path)
    notes: list[str] = []
    try:
        with images.open_image(path) as image:
            size_wh = images.get_oriented_size(image)
            orientation = images.get_exif_orientation(image)
            exif = images.read_exif(image)
            camera_tags = images.read_exif_directory(exif, IFD.Exif, _CAMERA_TAGS)
            xmp = _read_xmp(image, exif)
            capture_time = _parse_capture_time(camera_tags, xmp)
            pose = parse_pose_tags(images.read_exif_directory(exif, IFD.GPSInfo, GPS_POSE_TAGS), xmp, notes)
    except images.UnidentifiedFormatError:
        with suppress(InputError):  # only GDAL reads it, and it tells whether the file is georeferenced
            return Photo(Frame(path, load, images.read_image_size(path), is_georeferenced=True))
        return Photo(Frame(path, load))
    except InputError:
        return Photo(Frame(path, load))
    time_s = capture_time.timestamp() if capture_time and capture_time.tzinfo else None
    hfov_deg = _compute_hfov_deg(camera_tags, size_wh)
    lens = _read_lens(camera_tags, xmp, size_wh[::-1] if orientation >= 5 else size_wh, hfov_deg, notes)
    is_georeferenced = _GEOTIFF_KEYS_TAG in exif or (pose is None and bool(find_georeference_sidecar(path)))
    metadata: dict[str, Any] = {"time_s": time_s, "pose": pose, "hfov_deg": hfov_deg, "lens": lens}
    frame = Frame(path, load, size_wh, orientation, **metadata, is_georeferenced=is_georeferenced)
    return Photo(frame, capture_time, tuple(notes), xmp.get("Camera:BandName") or xmp.get("drone-dji:BandName"))


def collect_photo_notes(photos: Iterable[Photo]) -> list[str]:
    """Return each distinct note once, with the name of the first photo that has it."""
    first_names: dict[str, str] = {}
    for photo in photos:
        for note in photo.notes:
            first_names.setdefault(note, photo.frame.path.name)
    return [f"{note} (first in {name})" for note, name in first_names.items()]


def _read_xmp(image: Image.Image, exif: Image.Exif) -> dict[str, str]:
    packet = image.info.get("xmp") or b""
    xmp = read_xmp_tags(packet if isinstance(packet, bytes) else str(packet))
    for tag in (Base.Make, Base.Model):
        if value := images.get_exif_tag(exif, tag):
            xmp[f"tiff:{tag.name}"] = str(value)
    return xmp


def _read_lens(
    tags: Mapping[int, Any], xmp: Mapping[str, str], size_wh: tuple[int, int], hfov_deg: float | None, notes: list[str]
) -> LensCalibration | None:
    """Return the factory calibration, unless a crop or a zoom has invalidated it."""
    try:
        if not (lens := parse_lens_tags(xmp, size_wh, float(tags.get(Base.ExifImageWidth) or size_wh[0]))):
            return None
        if _is_crop(tags, size_wh):
            raise ValueError("the photo is cropped")
        exif_focal_px = hfov_deg and max(size_wh) / 2 / tan(radians(hfov_deg) / 2)
        if exif_focal_px and abs(lens.focal_length_xy[0] / exif_focal_px - 1) > _MAX_FOCAL_LENGTH_ERROR:
            raise ValueError("its focal length contradicts the EXIF focal length")
    except MALFORMED_TAG_ERRORS as error:
        notes.append(f"The lens calibration in the XMP tag DewarpData is not used: {error}")
        return None
    return lens


def _parse_capture_time(tags: Mapping[int, Any], xmp: Mapping[str, str]) -> datetime | None:
    def get_text(tag: int) -> str:
        return str(tags.get(tag, "")).strip("\0 ")

    with suppress(*MALFORMED_TAG_ERRORS):
        capture_time = datetime.strptime(get_text(Base.DateTimeOriginal), "%Y:%m:%d %H:%M:%S")
        if (subseconds := get_text(Base.SubsecTimeOriginal)).isdigit():
            capture_time = capture_time.replace(microsecond=int(subseconds.ljust(6, "0")[:6]))
        for offset in (
            get_text(Base.OffsetTimeOriginal),
            xmp.get("xmp:CreateDate", "")[-6:],
        ):  # DJI writes it only to XMP
            if re.fullmatch(r"[+-][01]\d:[0-5]\d|Z", offset):
                return capture_time.replace(tzinfo=datetime.strptime(offset, "%z").tzinfo)
        return capture_time
    return None


def _get_exif_size(tags: Mapping[int, Any], size_wh: tuple[int, int]) -> tuple[float, float]:
    return float(tags.get(Base.ExifImageWidth, size_wh[0])), float(tags.get(Base.ExifImageHeight, size_wh[1]))


def _is_crop(tags: Mapping[int, Any], size_wh: tuple[int, int]) -> bool:
    exif_wh = _get_exif_size(tags, size_wh)
    return abs(max(exif_wh) / min(exif_wh) * min(size_wh) / max(size_wh) - 1) > 0.02


def _compute_hfov_deg(tags: Mapping[int, Any], size_wh: tuple[int, int]) -> float | None:
    """Return None if the tags are missing, or if the image is a crop that retains the tags of the full photo."""
    with suppress(*MALFORMED_TAG_ERRORS):
        if _is_crop(tags, size_wh):
            return None
        if equivalent_mm := float(tags.get(Base.FocalLengthIn35mmFilm) or 0):
            # The equivalence refers to the sensor diagonal, and a 16:9 photo uses the full width of a 4:3 sensor.
            aspect = min(size_wh) / max(size_wh)
            width_per_focal = _FULL_FRAME_DIAGONAL_MM / hypot(1, aspect if aspect > 0.6 else 0.75) / equivalent_mm
        else:
            mm_per_unit = _MM_PER_FOCAL_PLANE_UNIT[tags.get(Base.FocalPlaneResolutionUnit, 2)]
            width_mm = max(_get_exif_size(tags, size_wh)) / float(tags[Base.FocalPlaneXResolution]) * mm_per_unit
            width_per_focal = width_mm / float(tags[Base.FocalLength])
        return degrees(2 * atan(width_per_focal / 2)) if width_per_focal > 0 else None
    return None
