from datetime import datetime, timezone

import numpy as np
import pytest
import rasterio
from PIL import Image
from PIL.ExifTags import GPS, Base

from builders import write_image
from edgecount.geometry import CameraConfig, georeference_from_telemetry
from edgecount.media import read_photo
from edgecount.sources import get_orthomosaic_gsd_m

CAPTURE_TIME_TAGS = {Base.DateTimeOriginal: "2026:01:15 10:30:00"}


def test_time_includes_subseconds_and_zone(tmp_path):
    camera = {**CAPTURE_TIME_TAGS, Base.SubsecTimeOriginal: "05", Base.OffsetTimeOriginal: "-03:00"}
    frame = read_photo(write_image(tmp_path / "a.jpg", camera=camera)).frame
    assert frame.time_s == datetime(2026, 1, 15, 13, 30, 0, 50_000, timezone.utc).timestamp()


def test_capture_time_without_zone_gives_no_utc(tmp_path):
    photo = read_photo(write_image(tmp_path / "a.jpg", camera=CAPTURE_TIME_TAGS))
    assert (photo.frame.time_s, photo.capture_time) == (None, datetime(2026, 1, 15, 10, 30))


def test_zeroed_tags_are_treated_as_missing(tmp_path):
    camera = {Base.DateTimeOriginal: "0000:00:00 00:00:00", Base.FocalLength: 0.0, Base.FocalPlaneXResolution: 0.0}
    gps = {
        GPS.GPSLatitudeRef: "N",
        GPS.GPSLatitude: (0.0, 0.0, 0.0),
        GPS.GPSLongitudeRef: "E",
        GPS.GPSLongitude: (0.0, 0.0, 0.0),
    }
    photo = read_photo(write_image(tmp_path / "a.jpg", camera=camera, gps=gps))
    assert (photo.capture_time, photo.frame.pose, photo.frame.hfov_deg, photo.frame.size_wh) == (
        None,
        None,
        None,
        (100, 80),
    )


@pytest.mark.parametrize("orientation", [1, 6])
def test_position_and_gsd_are_read_from_tags(tmp_path, orientation):
    gps = {
        GPS.GPSLatitudeRef: "S",
        GPS.GPSLatitude: (63.0, 24.0, 0.0),
        GPS.GPSLongitudeRef: "W",
        GPS.GPSLongitude: (57.0, 0.0, 36.0),
    }
    tags = {"camera": {Base.FocalLengthIn35mmFilm: 36}, "gps": gps, "xmp": b'<x drone-dji:RelativeAltitude="+60.00"/>'}
    frame = read_photo(write_image(tmp_path / "a.jpg", size_wh=(600, 400), orientation=orientation, **tags)).frame
    assert (frame.pose.lat_deg, frame.pose.lon_deg) == pytest.approx((-63.4, -57.01))
    # With a 36 mm lens on a 36 mm sensor, the footprint width equals the height.
    assert georeference_from_telemetry(frame, CameraConfig()).gsd_m == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("crs", "origin", "pixel_size", "gsd_m"),
    [
        ("EPSG:32721", (500_000, 2_970_000), 0.05, 0.05),
        ("EPSG:2263", (1_000_000, 200_000), 0.1, 0.03048),  # feet
        ("EPSG:3857", (0, 8_399_738), 0.1, 0.05),  # at 60° north, where the map is stretched twofold
        ("EPSG:4326", (10, 0), 1e-6, 0.111),
    ],
)
def test_geotiff_gsd_is_in_ground_metres(tmp_path, crs, origin, pixel_size, gsd_m):
    transform = rasterio.Affine(pixel_size, 0, origin[0], 0, -pixel_size, origin[1])
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 32, 32, 3, crs, transform, "uint8") as raster:
        raster.write(np.zeros((3, 32, 32), np.uint8))
    assert get_orthomosaic_gsd_m(read_photo(tmp_path / "a.tif").frame) == pytest.approx(gsd_m, rel=0.005)


@pytest.mark.filterwarnings("ignore:Metadata Warning")
def test_malformed_gps_tag_does_not_discard_position(tmp_path):
    gps = {1: "S", 2: (63.0, 24.0, 0.0), 3: "W", 4: (57.0, 0.0, 0.0), GPS.GPSDifferential: 0}
    path = write_image(tmp_path / "a.jpg", gps=gps)
    original = path.read_bytes()
    entry = b"\0\x1e\0\3\0\0\0"
    path.write_bytes(original.replace(entry + b"\1", entry + b"\2"))
    assert path.read_bytes() != original and read_photo(path).frame.pose.lat_deg == pytest.approx(-63.4)


@pytest.mark.filterwarnings("ignore:Metadata Warning")
def test_empty_orientation_tag_is_ignored(tmp_path):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    Image.new("RGB", (40, 30)).save(path := tmp_path / "a.jpg", exif=exif)
    entry = b"\x01\x12\0\3\0\0\0"
    path.write_bytes(path.read_bytes().replace(entry + b"\1", entry + b"\0"))
    assert read_photo(path).frame.load().shape == (30, 40, 3)


def test_sensefly_and_standard_gps_tags_are_read(tmp_path):
    gps = {
        GPS.GPSLatitudeRef: "N",
        GPS.GPSLatitude: (1.0, 0.0, 0.0),
        GPS.GPSLongitudeRef: "E",
        GPS.GPSLongitude: (2.0, 0.0, 0.0),
    }
    gps |= {GPS.GPSAltitude: 12.5, GPS.GPSAltitudeRef: b"\1", GPS.GPSImgDirection: 77.0}
    xmp = b"<Camera:Yaw>-9050/100</Camera:Yaw><Camera:Pitch>4.5</Camera:Pitch>"
    xmp += b"<Camera:Roll>-2</Camera:Roll><sensefly:Height>110</sensefly:Height>"
    plain, sensefly = (
        read_photo(write_image(tmp_path / "a.jpg", gps=gps, xmp=packet)).frame.pose for packet in (b"", xmp)
    )
    assert (plain.altitude_m, plain.yaw_deg, plain.pitch_deg, plain.height_m) == (-12.5, 77, None, None)
    assert (sensefly.roll_deg, sensefly.pitch_deg, sensefly.yaw_deg, sensefly.height_m) == (-2, 4.5, -90.5, 110)


def test_real_dji_photo_tags_are_read(real_data_directory):
    frame = read_photo(real_data_directory / "flights/brighton-beach/DJI_0021.JPG").frame
    assert (frame.pose.lat_deg, frame.pose.lon_deg) == pytest.approx((46.842865, -91.994177), abs=1e-6)
    assert (frame.pose.height_m, frame.pose.yaw_deg) == (40.1, 44)
    # The sensor is 6.2 mm wide.
    assert georeference_from_telemetry(frame, CameraConfig()).gsd_m == pytest.approx(40.1 * 6.2 / 3.61 / 4000, rel=0.02)
