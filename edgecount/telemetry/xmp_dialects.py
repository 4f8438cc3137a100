"""The XMP tags of each camera vendor, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import degrees
from typing import Any

# The canonical prefix by namespace URI, and by the prefix that vendors conventionally use.
XMP_NAMESPACES = {
    "www.w3.org/1999/02/22-rdf-syntax-ns#": "rdf",
    "ns.adobe.com/xap/1.0": "xmp",
    "ns.adobe.com/exif/1.0": "exif",
    "ns.adobe.com/tiff/1.0": "tiff",
    "www.dji.com/drone-dji/1.0": "drone-dji",
    "drone": "drone-dji",  # Autel's prefix for DJI's tags
    "www.skydio.com/drone-skydio/1.0": "drone-skydio",
    "www.parrot.com/drone-parrot/1.0": "drone-parrot",
    "micasense.com/DLS/1.0": "DLS",
    "pix4d.com/camera/1.0": "Camera",
    "pix4d.com/1.0": "Camera",
    "ns.sensefly.com/Camera/1.0": "Camera",
    "ns.sensefly.com/sensefly/1.0": "sensefly",
    "ns.sensefly.com/xmp/1.0": "sensefly",
}


@dataclass(frozen=True)
class AngleTags:
    """Roll, pitch and yaw in degrees are each `scale * (the sum of the tags) + offset`."""

    templates: tuple[str, ...]  # tag names, with {} for Roll, Pitch or Yaw
    scales: tuple[float, float, float] = (1, 1, 1)
    offsets_deg: tuple[float, float, float] = (0, 0, 0)


@dataclass(frozen=True)
class XmpDialect:
    """Where a vendor records each value. Of several tags for one value, the first that is present is used.

    Attributes:
        marker: The dialect applies if a tag's name starts with this.
        make: The dialect applies only if this occurs in the lower-case EXIF make.
        attitude: The airframe's angles, or those of a fixed camera whose pitch is 0 at nadir.
        gimbal: The camera's angles from north and the horizon, with a pitch of -90 at nadir.
        relative_alt: The height above the take-off point in metres.
        ellipsoidal_if: Regular expressions by tag. If one matches its value, the altitude is ellipsoidal.
    """

    name: str
    marker: str
    make: str = ""
    attitude: tuple[AngleTags, ...] = ()
    gimbal: tuple[AngleTags, ...] = ()
    relative_alt: tuple[str, ...] = ("Camera:AboveGroundAltitude", "sensefly:Height")
    lat: tuple[str, ...] = ()  # the position is used if the EXIF GPS directory lacks it
    lon: tuple[str, ...] = ()
    altitude: tuple[str, ...] = ()
    ellipsoidal_if: Mapping[str, str] = field(default_factory=lambda: {"Camera:VertCS": "ellipsoidal"})


_PIX4D_ANGLES = AngleTags(("Camera:{}",))
_PIX4D_GIMBAL = AngleTags(("Camera:{}",), offsets_deg=(0, -90, 0))
_DJI_TAGS: dict[str, Any] = {
    "attitude": (AngleTags(("drone-dji:Flight{}Degree",)),),
    "gimbal": (AngleTags(("drone-dji:Gimbal{}Degree",)),),
    "relative_alt": ("drone-dji:RelativeAltitude", "Camera:AboveGroundAltitude"),
    "lat": ("drone-dji:GpsLatitude", "drone-dji:Latitude"),
    "lon": ("drone-dji:GpsLongitude", "drone-dji:GpsLongtitude", "drone-dji:Longitude"),
    "altitude": ("drone-dji:AbsoluteAltitude",),
}

# The first that applies is used.
XMP_DIALECTS = (
    XmpDialect("Autel", "drone-dji:Gimbal", "autel", **_DJI_TAGS, ellipsoidal_if={"tiff:Make": ""}),
    # Early firmware writes a VertCS of "ellipsoidal" for an altitude above sea level.
    XmpDialect("Autel, early firmware", "Camera:", "autel", gimbal=(_PIX4D_GIMBAL,), ellipsoidal_if={}),
    XmpDialect(
        "DJI",
        "drone-dji:",
        **_DJI_TAGS,
        ellipsoidal_if={"drone-dji:RtkFlag": "[1-9]", "drone-dji:AltitudeType": "rtkalt|gpsfusionalt"},
    ),
    XmpDialect(
        "Skydio",
        "drone-skydio:",
        attitude=(AngleTags(("drone-skydio:VehicleOrientationNED/{}",)),),
        gimbal=(AngleTags(("drone-skydio:CameraOrientationNED/{}",)),),
        relative_alt=("drone-skydio:RelativeAltitude",),
        lat=("drone-skydio:Latitude",),
        lon=("drone-skydio:Longitude",),
        altitude=("drone-skydio:AbsoluteAltitude",),
        ellipsoidal_if={"exif:GPSMapDatum": "rtk base", "Camera:VertCS": "ellipsoidal"},
    ),
    XmpDialect(
        "Parrot",
        "drone-parrot:",
        gimbal=(AngleTags(("drone-parrot:Camera{}Degree",)), _PIX4D_GIMBAL),
        ellipsoidal_if={"tiff:Model": "anafi ?ai"},
    ),
    XmpDialect(
        "Teal",
        "exif:Platform",
        attitude=(AngleTags(("exif:Platform{}",)),),
        gimbal=(AngleTags(("exif:Platform{}", "exif:Camera{}")),),
    ),
    XmpDialect("MicaSense", "DLS:", attitude=(AngleTags(("DLS:{}",), (degrees(1),) * 3), _PIX4D_ANGLES)),
    XmpDialect("senseFly", "Camera:", "sensefly", attitude=(AngleTags(("Camera:{}",), (-1, 1, 1)),)),
    XmpDialect("Pix4D", "", attitude=(_PIX4D_ANGLES,)),
)
