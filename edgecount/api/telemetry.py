"""`telemetry`: the trajectory in a flight log or in a directory of geotagged photos."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgecount import outputs
from edgecount.geometry import LocalProjection
from edgecount.media import IMAGE_SUFFIXES, collect_photo_notes, read_photo
from edgecount.options import TelemetryOptions, accept_options
from edgecount.sources import read_log_or_video, select_media, to_unix_time_s
from edgecount.telemetry import MAX_TELEMETRY_GAP_S, Trajectory, build_series, write_trajectory_csv
from edgecount.utils import InputError, check_outputs, format_iso_utc, record_outputs


@dataclass(frozen=True)
class TelemetryResult:
    """The result of `read_telemetry`.

    Attributes:
        trajectory: The time series. `trajectory.interpolate_pose(time_s)` returns the pose at any time.
        statistics: The values that `--json` prints: `duration_s`, `clock`, `start_utc` and `end_utc`; `lat` and `lon`
            of the first fix; the extent `north_m` and `east_m`; `max_relative_alt_m`; `gaps` (intervals over 3 s) and
            `longest_gap_s`; and the sample counts `fixes`, `attitudes`, `gimbal_angles`, `triggers`, `ranges` and
            `terrain_heights`; and `notes`, on what the reader assumed or could not interpret.
    """

    trajectory: Trajectory
    statistics: dict[str, Any]


@accept_options(TelemetryOptions)
def read_telemetry(options: TelemetryOptions) -> TelemetryResult:
    """Read a flight's trajectory, and optionally write it as a CSV table and a plot.

    Returns:
        The trajectory and its statistics.

    Raises:
        InputError: The log is unreadable or has no position, or an output would overwrite another file.
    """
    log_path = options.log
    csv_path = options.out
    if csv_path and csv_path.exists() and log_path.exists() and log_path.samefile(csv_path):
        raise InputError(f"--out {csv_path}: is the log itself; choose another name")
    if options.plot and options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot {options.plot}: the name must end in .png, .pdf or .svg")
    plot_path = options.plot or (csv_path and csv_path.with_suffix(".png"))
    if csv_path and plot_path and csv_path.resolve() == plot_path.resolve():
        raise InputError(f"--out {csv_path}: the plot would overwrite the table; give a name that ends in .csv")
    for output_path, option in ((csv_path, "--out"), (plot_path, "--plot")):
        if output_path:
            check_outputs(output_path.parent, [output_path.name], "telemetry", inputs=[log_path], option=option)
    has_photos = log_path.is_dir() or log_path.suffix.lower() in IMAGE_SUFFIXES
    trajectory = _read_photo_trajectory(log_path) if has_photos else read_log_or_video(log_path, options.system_id)
    if csv_path:
        with record_outputs(csv_path.parent, [csv_path.name], "telemetry"):
            write_trajectory_csv(trajectory, csv_path)
    if plot_path:
        with record_outputs(plot_path.parent, [plot_path.name], "telemetry", option="--plot"):
            outputs.plot_trajectory(plot_path, trajectory)  # accessed here, since matplotlib is slow to import
    return TelemetryResult(trajectory, _compute_statistics(trajectory))


def _compute_statistics(trajectory: Trajectory) -> dict[str, Any]:
    times_s, lats_deg, lons_deg, heights_m = trajectory.fixes[:, :4].T
    start_s, end_s = trajectory.time_range_s
    points = LocalProjection(lats_deg[0], lons_deg[0]).lat_lon_to_ground(lats_deg, lons_deg)
    has_utc = trajectory.is_utc and trajectory.is_zone_known
    return {
        "fixes": len(times_s),
        "duration_s": end_s - start_s,
        "clock": trajectory.clock_name,
        "start_utc": format_iso_utc(start_s) if has_utc else None,
        "end_utc": format_iso_utc(end_s) if has_utc else None,
        "lat": lats_deg[0],
        "lon": lons_deg[0],
        "north_m": np.ptp(points.imag),
        "east_m": np.ptp(points.real),
        "max_relative_alt_m": np.nanmax(heights_m) if np.isfinite(heights_m).any() else None,
        "gaps": int((np.diff(times_s) > MAX_TELEMETRY_GAP_S).sum()),
        "longest_gap_s": np.diff(times_s).max(initial=0),
        "attitudes": len(trajectory.attitudes),
        "gimbal_angles": len(trajectory.gimbals),
        "triggers": len(trajectory.triggers),
        "ranges": int(np.isfinite(trajectory.ranges[:, 1]).sum()),
        "terrain_heights": len(trajectory.terrain),
        "notes": list(trajectory.notes),
    }


def _read_photo_trajectory(path: Path) -> Trajectory:
    rows = []
    is_utc = True
    photos = list(map(read_photo, select_media([path]).photos))
    for photo in photos:
        if photo.capture_time and (pose := photo.frame.pose):
            position = pose.lat_deg, pose.lon_deg, pose.relative_alt_m, pose.altitude_m
            angles_deg = pose.roll_deg, pose.pitch_deg, pose.yaw_deg, *(pose.gimbal_deg or (None,) * 3)
            height_m = pose.height_m if pose.height_source == "rangefinder" else None
            rows.append([to_unix_time_s(photo.capture_time), *position, *angles_deg, height_m])
            is_utc &= bool(photo.frame.time_s)
    if not rows:
        raise InputError(f"{path}: no photo has both a time and a GPS position")
    table = np.array(rows, float)
    table[:, 0] -= 0 if is_utc else table[:, 0].min()
    table[:, 5:11] = np.radians(table[:, 5:11])
    table[:, 11] /= np.cos(np.nan_to_num(table[:, 5:7])).prod(axis=1)  # ranges are along the airframe's down axis
    attitudes, gimbals = (build_series(table[:, columns], 4) for columns in ([0, 5, 6, 7], [0, 8, 9, 10]))
    ranges = build_series(table[:, [0, 11]], 2)
    fixes = build_series(table[:, :5], 5, 3)
    notes = tuple(collect_photo_notes(photos))
    return Trajectory(fixes, "the camera's clock", attitudes, gimbals, ranges, is_utc=is_utc, notes=notes)
