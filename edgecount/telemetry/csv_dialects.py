"""The columns of each flight app's CSV log, as data. Names are reduced to lower-case letters and digits."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import degrees

from edgecount.telemetry.geodesy import METRES_PER_FOOT

AXES = ("roll", "pitch", "yaw")

# The factor to metres or to degrees, by the suffix of a column's name.
_METRES = dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1.0)
_LENGTH_UNITS = _METRES | dict.fromkeys(("ft", "feet"), METRES_PER_FOOT)
_DEGREES = dict.fromkeys(("deg", "degree", "degrees", "decimaldegrees", "", "360"), 1.0)
_ANGLE_UNITS = _DEGREES | dict.fromkeys(("rad", "radians"), degrees(1))

Column = Mapping[str, float]  # the factor to the field's unit by column name, in order of preference


def _define_column(stems: str, units: Mapping[str, float] | None = None) -> dict[str, float]:
    return {stem + suffix: factor for stem in stems.split() for suffix, factor in (units or {"": 1.0}).items()}


def _define_angles(prefix: str, template: str, units: Mapping[str, float] = _ANGLE_UNITS) -> dict[str, Column]:
    return {f"{prefix}{axis}_deg": _define_column(template.replace("{}", axis), units) for axis in AXES}


@dataclass(frozen=True)
class CsvDialect:
    """One app's table.

    Attributes:
        markers: The dialect applies if the header has a name that starts with one of these.
        columns: By field. `time_utc` and `time_local` are a date and time, or only a time if `date_utc` or `date_local`
            has the date. `elapsed_s` is a finer clock with any origin.
        is_app_log: Rows may end with unquoted messages, dates follow a locale, and unrecorded angles are zeros.
        placeholder_fields: These have text in place of a value that is unavailable.
        is_gimbal_yaw_frame_known: False if the gimbal's yaw may be from north or from the aircraft's heading.
    """

    name: str
    markers: tuple[str, ...]
    columns: Mapping[str, Column]
    is_app_log: bool = True
    placeholder_fields: tuple[str, ...] = ()
    is_gimbal_yaw_frame_known: bool = True


_POSITION = {
    "lat": _define_column("lat latitude gpslatitude ylatitude latitudey", _DEGREES),
    "lon": _define_column("lon lng long longitude gpslongitude xlongitude longitudex", _DEGREES),
}
_APP_CLOCKS = {
    "time_utc": _define_column("datetimeutc"),
    "time_local": _define_column("datetimelocal"),
    "elapsed_s": {"timemillisecond": 1e-3},
}
_OPTIONAL_METRES = _LENGTH_UNITS | {"": 1.0}

GENERIC_DIALECT = CsvDialect(
    "CSV",
    ("",),
    {
        "time_utc": _define_column("timeutc utc datetimeutc timestamp datetime time"),
        "time_local": _define_column("timelocal datetimelocal localtime"),
        "time_s": _define_column("times videos"),
        "elapsed_s": _APP_CLOCKS["elapsed_s"],
        "gps_week": _define_column("gpsweek gpsw"),
        "gps_second": _define_column("gpssow gpssecondoftheweek gpssecondsofweek gpstow"),
        "image": _define_column("image imagename imagefile photo photoname filename file label name sourcefile"),
        **_POSITION,
        "lat_hemisphere": _define_column("gpslatituderef latituderef latref ns"),
        "lon_hemisphere": _define_column("gpslongituderef longituderef lonref ew"),
        "relative_alt_m": _define_column("relativealt relalt", _OPTIONAL_METRES)
        | _define_column("relativealtitude relativeheight altituderelative", _LENGTH_UNITS),
        "altitude_m": _define_column("altitudem altm")
        | _define_column("altitudemsl altmsl altitudeamsl altamsl amsl msl altitudeabovesealevel", _LENGTH_UNITS)
        | _define_column("orthometricheight", _OPTIONAL_METRES),
        "ellipsoidal_height_m": _define_column(
            "ellipsoidalheight ellipsoidheight heightellipsoidal altitudeellipsoidal ellh hae", _OPTIONAL_METRES
        ),
        "height_m": _define_column("heightm") | _define_column("agl heightagl altitudeagl altagl", _LENGTH_UNITS),
        "unknown_datum_m": _define_column(
            "altitude alt height elevation zaltitude heightz gpsaltitude z", _OPTIONAL_METRES
        ),
        "height_source": _define_column("heightsource"),
        **_define_angles("", "{}"),
        "yaw_deg": _define_column("yaw heading", _ANGLE_UNITS),
        **_define_angles("gimbal_", "gimbal{}"),
        **{f"{name}_deg": _define_column(name, _ANGLE_UNITS) for name in ("omega", "phi", "kappa")},
    },
    is_app_log=False,
)

# The first that applies is used.
CSV_DIALECTS = (
    CsvDialect(
        "Airdata",
        ("heightabovetakeoff", "compassheadingdegrees"),
        {
            **_APP_CLOCKS,
            **_POSITION,
            "relative_alt_m": _define_column("heightabovetakeoff ascent", _LENGTH_UNITS),
            "altitude_m": _define_column("altitudeabovesealevel", _LENGTH_UNITS),
            "height_m": _define_column("heightabovegroundatdronelocation", _LENGTH_UNITS),
            **_define_angles("", "{}"),
            "yaw_deg": _define_column("compassheading", _ANGLE_UNITS),
            **_define_angles("gimbal_", "gimbal{}"),
            "gimbal_yaw_deg": _define_column("gimbalheading", _ANGLE_UNITS),
        },
        placeholder_fields=("height_m", "altitude_m"),
    ),
    CsvDialect(
        "Litchi",
        ("gimbalpitchraw", "isflying", "istakingphoto", "istakingvideo"),
        {
            **_APP_CLOCKS,
            **_POSITION,
            "relative_alt_m": _define_column("altitude", _LENGTH_UNITS),
            **_define_angles("", "{}", _DEGREES | {"raw": 0.1}),
            **_define_angles("gimbal_", "gimbal{}", {"raw": 0.1} | _DEGREES),
        },
        is_gimbal_yaw_frame_known=False,
    ),
    CsvDialect(
        "DJI flight record",
        ("osdlatitude",),
        {
            "time_utc": _define_column(
                "customupdatetimeepoch customdatetime customupdatetimeutc customupdatetime24utc customupdatetime"
            ),
            "date_utc": _define_column("customdateutc"),
            "time_local": _define_column("customupdatetimelocal customupdatetime24local"),
            "date_local": _define_column("customdatelocal"),
            "elapsed_s": _define_column("osdflytimes"),
            "lat": _define_column("osdlatitude", _DEGREES),
            "lon": _define_column("osdlongitude", _DEGREES),
            "relative_alt_m": _define_column("osdheight", _OPTIONAL_METRES),
            "altitude_m": _define_column("osdaltitude", _OPTIONAL_METRES),
            **_define_angles("", "osd{}"),
            **_define_angles("gimbal_", "gimbal{}"),
        },
    ),
    GENERIC_DIALECT,
)
