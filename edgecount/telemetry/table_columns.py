"""Conversion of a table's columns, in metres and degrees, to a trajectory."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from edgecount.telemetry.geodesy import interpolate_geoid_height_m
from edgecount.telemetry.trajectory import Trajectory, build_series, convert_rotation_to_euler
from edgecount.utils import InputError

Columns = dict[str, NDArray[np.float64]]  # by the fields of `CsvDialect.columns`; `time_s` has the time

_MAX_GIMBAL_PITCH_DEG = -60  # geotags with a lower median pitch have -90 at nadir, and the others have 0
_NED_FROM_ENU = Rotation.from_matrix([[0, 1, 0], [1, 0, 0], [0, 0, -1]])


def build_trajectory(columns: Columns, clock_name: str, image_names: Sequence[str] = ()) -> Trajectory:
    """Build a trajectory from rows that all have a position.

    Args:
        columns: A missing roll or pitch is 0, and a gimbal with no yaw column follows the aircraft's heading.
        image_names: For geotags, the photo of each row.

    Raises:
        InputError: A photo has several rows.
    """
    if repeated_names := [name for name, row_count in Counter(image_names).items() if row_count > 1]:
        raise InputError(f"the geotag file has several rows for {repeated_names[0]!r}; give each flight its own file")
    times_s = columns["time_s"]

    def get_column(field: str, default: float = np.nan) -> NDArray[np.float64]:
        return columns.get(field, np.full(len(times_s), default))

    altitudes_m = get_column("altitude_m")
    if "ellipsoidal_height_m" in columns and "altitude_m" not in columns:
        altitudes_m = columns["ellipsoidal_height_m"] - interpolate_geoid_height_m(columns["lat"], columns["lon"])
    attitudes_deg = np.column_stack(
        [*np.nan_to_num([get_column("roll_deg"), get_column("pitch_deg")]), get_column("yaw_deg")]
    )
    gimbal_yaws_deg = columns.get("gimbal_yaw_deg", attitudes_deg[:, 2])
    gimbals_deg = np.column_stack([get_column("gimbal_roll_deg", 0), get_column("gimbal_pitch_deg"), gimbal_yaws_deg])
    if image_names and "gimbal_pitch_deg" not in columns and np.median(attitudes_deg[:, 1]) < _MAX_GIMBAL_PITCH_DEG:
        attitudes_deg, gimbals_deg = gimbals_deg, attitudes_deg
    opk_deg = np.column_stack([get_column(f"{name}_deg") for name in ("omega", "phi", "kappa")])
    if "yaw_deg" not in columns and (has_opk := np.isfinite(opk_deg).all(axis=1)).any():
        # The photogrammetric frame has x to the image's right and y to its top, so the same swap gives the body frame.
        enu_from_image = Rotation.from_euler("XYZ", opk_deg[has_opk], degrees=True)
        attitudes_deg[has_opk] = np.degrees(convert_rotation_to_euler(_NED_FROM_ENU * enu_from_image * _NED_FROM_ENU))
    fixes = np.column_stack([times_s, columns["lat"], columns["lon"], get_column("relative_alt_m"), altitudes_m])
    attitudes, gimbals = (
        build_series(np.column_stack([times_s, np.radians(angles)]), 4) for angles in (attitudes_deg, gimbals_deg)
    )
    terrain = build_series(np.column_stack([times_s, get_column("height_m")]), 2)
    geotag_times_s = dict(zip(image_names, times_s.tolist(), strict=False))
    return Trajectory(
        build_series(fixes, 5, 3), clock_name, attitudes, gimbals, terrain=terrain, geotag_times_s=geotag_times_s
    )
