import pytest
from PIL.ExifTags import GPS, Base

from builders import write_image
from edgecount.datasets import LabelledImage, merge_overlapping_sources
from edgecount.structures import Detections

XMP = b'<x d:RelativeAltitude="50" d:GimbalRollDegree="0" d:GimbalYawDegree="0" d:GimbalPitchDegree="-90"/>'


@pytest.mark.parametrize(
    ("northings_m", "expected"),
    [((0, 15, 30, 300, 315), "aaadd"), ((0, 100, 200), "abc"), ((0, 15, 30), "abc")],
    ids=["two herds", "no overlap", "one herd"],
)
def test_photos_with_common_animals_get_one_source(tmp_path, northings_m, expected):
    """Each footprint is about 70 by 55 m, and has an animal at its centre."""
    images = []
    names = "abcde"[: len(northings_m)]
    for name, north_m in zip(names, northings_m, strict=True):
        gps = {
            GPS.GPSLatitudeRef: "N",
            GPS.GPSLatitude: (1.0, 0.0, north_m / 30.7),
            GPS.GPSLongitudeRef: "E",
            GPS.GPSLongitude: (30.0, 0.0, 0.0),
        }
        path = write_image(tmp_path / f"{name}.jpg", camera={Base.FocalLengthIn35mmFilm: 24}, gps=gps, xmp=XMP)
        images.append(LabelledImage(path, (100, 80), Detections.from_arrays([(50, 40)])))
    assert "".join(merge_overlapping_sources(images, list(names))) == expected
