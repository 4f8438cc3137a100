"""The pose and the lens calibration in a photo's EXIF and XMP tags."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import isfinite, radians, sin
from typing import Any

from PIL.ExifTags import GPS

from edgecount.structures import GPS_ERROR_M, HeightSource, LensCalibration, Pose
from edgecount.telemetry.geodesy import RTK_ERROR_M, interpolate_geoid_height_m
from edgecount.telemetry.xmp import parse_xmp
from edgecount.telemetry.xmp_dialects import XMP_DIALECTS, XMP_NAMESPACES, AngleTags, XmpDialect

MALFORMED_TAG_ERRORS = (KeyError, TypeError, ValueError, ZeroDivisionError)  # a malformed tag is treated as missing
GPS_POSE_TAGS = (
    *(GPS.GPSLatitude, GPS.GPSLatitudeRef, GPS.GPSLongitude, GPS.GPSLongitudeRef, GPS.GPSAltitude, GPS.GPSAltitudeRef),
    *(GPS.GPSImgDirection, GPS.GPSImgDirectionRef, GPS.GPSMapDatum),
)
_RTK_FIXED_FLAG = 50
_MAX_RANGEFINDER_PITCH_DEG = -45
_AXES = ("Roll", "Pitch", "Yaw")
# Other vendors copy these names, which state their unit or datum, into their own namespaces.
_DJI_POSE_NAME = re.compile(r"^[^:\n]*:(?=(?:(?:Gimbal|Flight)(?:Roll|Pitch|Yaw)Degree|RelativeAltitude)$)")
_ANGLE_NAME = re.compile(r"yaw|pitch|heading", re.IGNORECASE)
_HEIGHT_NAME = re.compile(r"(?<!^exif):.*(?:relativealt|aboveground|agl\b)|:Height$", re.IGNORECASE)

_Angles = tuple[float | None, float | None, float | None]


def read_xmp_tags(packet: bytes | str) -> dict[str, str]:
    """Return the properties of an XMP packet, by the names that `XMP_DIALECTS` uses."""
    tags = parse_xmp(packet, XMP_NAMESPACES)
    if "drone-dji:RelativeAltitude" in tags:
        return tags
    return {_DJI_POSE_NAME.sub("drone-dji:", name): value for name, value in tags.items()} | tags


def parse_pose_tags(gps: Mapping[int, Any], xmp: Mapping[str, str], notes: list[str]) -> Pose | None:
    """Return the pose, or None without a valid position.

    Args:
        gps: The `GPS_POSE_TAGS` of the EXIF GPS directory.
        xmp: The result of `read_xmp_tags`, with the EXIF make and model as `tiff:Make` and `tiff:Model`.
        notes: Receives the names of the tags that might supply a missing value, but whose convention is unknown.
    """
    dialect = _select_dialect(xmp)
    if not (position := _parse_exif_position(gps) or _parse_xmp_position(xmp, dialect)):
        return None
    roll, pitch, yaw = _parse_angles_deg(xmp, dialect.attitude)
    if yaw is None:
        yaw = _parse_number(xmp, ["sensefly:Heading", "Camera:Heading"])
    if yaw is None and gps.get(GPS.GPSImgDirectionRef) != "M":
        yaw = _parse_number(gps, [GPS.GPSImgDirection])
    gimbal = _parse_angles_deg(xmp, dialect.gimbal)
    # Aircraft that do not record gimbal angles write three zeros.
    gimbal_deg = (gimbal[0] or 0, gimbal[1] or 0, gimbal[2] or 0) if any(gimbal) and None not in gimbal[1:] else None

    relative_alt_m = height_m = _parse_number(xmp, dialect.relative_alt)
    source: HeightSource = "home"
    range_m = _parse_number(xmp, ["drone-dji:LRFTargetDistance"]) if xmp.get("drone-dji:LRFStatus") == "Normal" else 0
    if range_m and gimbal_deg and gimbal_deg[1] < _MAX_RANGEFINDER_PITCH_DEG:
        height_m = range_m * sin(radians(-gimbal_deg[1]))
        source = "rangefinder"
    if gimbal_deg is None and pitch is None:
        _report_unused_tags(xmp, _ANGLE_NAME, "unit and reference frame are", notes)
    if height_m is None:
        _report_unused_tags(xmp, _HEIGHT_NAME, "unit and datum are", notes)
    altitude_m = _parse_altitude_m(gps, xmp, dialect, position)
    error_m = RTK_ERROR_M if _parse_number(xmp, ["drone-dji:RtkFlag"]) == _RTK_FIXED_FLAG else GPS_ERROR_M
    return Pose(*position, height_m, roll, pitch, yaw, source, relative_alt_m, altitude_m, gimbal_deg, error_m)


def _select_dialect(xmp: Mapping[str, str]) -> XmpDialect:
    names = "\n".join(["", *xmp])
    make = xmp.get("tiff:Make", "").lower()
    dialects = (dialect for dialect in XMP_DIALECTS if dialect.make in make and f"\n{dialect.marker}" in names)
    return next(dialects, XMP_DIALECTS[-1])


def _parse_number(tags: Mapping[Any, Any], names: Iterable[Any]) -> float | None:
    """Return the first of `names` that is a finite decimal or a fraction."""
    for name in filter(tags.__contains__, names):
        with suppress(*MALFORMED_TAG_ERRORS):
            numerator, _, denominator = str(tags[name]).partition("/")
            if isfinite(value := float(numerator) / float(denominator or 1)):
                return value
    return None


def _parse_exif_position(gps: Mapping[int, Any]) -> tuple[float, float] | None:
    def parse_coordinate_deg(value_tag: int, reference_tag: int, signs: Mapping[str, int]) -> float:
        magnitude_deg = sum(float(part) / 60**index for index, part in enumerate(gps[value_tag]))
        return signs[gps[reference_tag][:1].upper()] * magnitude_deg

    with suppress(*MALFORMED_TAG_ERRORS):
        lat_deg = parse_coordinate_deg(GPS.GPSLatitude, GPS.GPSLatitudeRef, {"N": 1, "S": -1})
        lon_deg = parse_coordinate_deg(GPS.GPSLongitude, GPS.GPSLongitudeRef, {"E": 1, "W": -1})
        return _validate_position(lat_deg, lon_deg)
    return None


def _parse_xmp_position(xmp: Mapping[str, str], dialect: XmpDialect) -> tuple[float, float] | None:
    lat_deg, lon_deg = _parse_number(xmp, dialect.lat), _parse_number(xmp, dialect.lon)
    return None if lat_deg is None or lon_deg is None else _validate_position(lat_deg, lon_deg)


def _validate_position(lat_deg: float, lon_deg: float) -> tuple[float, float] | None:
    return (lat_deg, lon_deg) if (lat_deg or lon_deg) and abs(lat_deg) <= 90 and abs(lon_deg) <= 180 else None


def _parse_angles_deg(xmp: Mapping[str, str], alternatives: Iterable[AngleTags]) -> _Angles:
    for tags in alternatives:
        angles_deg: list[float | None] = []
        for axis, scale, offset_deg in zip(_AXES, tags.scales, tags.offsets_deg, strict=True):
            terms = [_parse_number(xmp, [template.format(axis)]) for template in tags.templates]
            angles_deg.append(None if None in terms else scale * sum(filter(None, terms)) + offset_deg)
        roll, pitch, yaw = angles_deg
        if angles_deg != [None] * 3:
            return roll, pitch, yaw - 360 if yaw and yaw > 180 else yaw
    return None, None, None


def _parse_altitude_m(
    gps: Mapping[int, Any], xmp: Mapping[str, str], dialect: XmpDialect, position: tuple[float, float]
) -> float | None:
    """Return the altitude above sea level."""
    altitude_m = _parse_number(gps, [GPS.GPSAltitude])
    if altitude_m and gps.get(GPS.GPSAltitudeRef) in (1, b"\1"):
        altitude_m = -altitude_m
    if altitude_m is None and (altitude_m := _parse_number(xmp, dialect.altitude)) is None:
        return None
    tags = {**xmp, "exif:GPSMapDatum": str(gps.get(GPS.GPSMapDatum, ""))}
    if any(name in tags and re.match(pattern, tags[name].lower()) for name, pattern in dialect.ellipsoidal_if.items()):
        return altitude_m - float(interpolate_geoid_height_m(*position))
    return altitude_m


def _report_unused_tags(xmp: Mapping[str, str], pattern: re.Pattern[str], unknowns: str, notes: list[str]) -> None:
    if names := [name for name in xmp if pattern.search(name) and _parse_number(xmp, [name])]:
        notes.append(f"The XMP tags {', '.join(names[:4])} are not used, because their {unknowns} unknown")


def parse_lens_tags(xmp: Mapping[str, str], size_wh: tuple[int, int], exif_width_px: float) -> LensCalibration | None:
    """Return DJI's factory calibration, or None if the photo has none.

    Args:
        size_wh: Of the image as stored, which may have been resized.
        exif_width_px: The width that the camera recorded, used if the calibration does not state its optical centre.

    Raises:
        ValueError: DewarpData is malformed.
    """
    if not (text := xmp.get("drone-dji:DewarpData")):
        return None
    values = [float(value) for value in text.rpartition(";")[2].split(",")]  # after the calibration date
    focal_x, focal_y, offset_x, offset_y, *distortion = values
    if len(distortion) != 5 or not all(map(isfinite, values)) or min(focal_x, focal_y) <= 0:
        raise ValueError("expected fx, fy, cx, cy, k1, k2, p1, p2 and k3")
    width, height = size_wh
    scale = width / (2 * (_parse_number(xmp, ["drone-dji:CalibratedOpticalCenterX"]) or 0) or exif_width_px)
    if _parse_number(xmp, ["drone-dji:DewarpFlag"]):  # the camera has undistorted the image
        focal_px = scale * (_parse_number(xmp, ["drone-dji:CalibratedFocalLength"]) or focal_x)
        return LensCalibration((focal_px, focal_px), (width / 2, height / 2))
    principal_point = width / 2 + scale * offset_x, height / 2 + scale * offset_y
    return LensCalibration((scale * focal_x, scale * focal_y), principal_point, tuple(distortion))
