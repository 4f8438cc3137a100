"""Reader and writer of trajectories in CSV format: edgecount's own, flight apps' logs, and photo geotags."""

import re
from collections.abc import Callable
from dataclasses import replace
from math import nan
from pathlib import Path

import numpy as np

from edgecount import utils
from edgecount.telemetry import csv_times
from edgecount.telemetry.csv_dialects import AXES, CSV_DIALECTS, GENERIC_DIALECT, CsvDialect
from edgecount.telemetry.geodesy import convert_gps_week_to_unix_s
from edgecount.telemetry.logs import ROW_CLOCK_NAME, VIDEO_CLOCK_NAME
from edgecount.telemetry.table_columns import Columns, build_trajectory
from edgecount.telemetry.trajectory import Trajectory
from edgecount.utils import CsvRow, CsvTable, InputError, format_iso_utc, is_number, reduce_column_name

_OUTPUT_COLUMNS = (
    *("time_utc", "time_s", "lat", "lon", "relative_alt_m", "altitude_m", "height_m", "height_source"),
    *(f"{prefix}{axis}_deg" for prefix in ("", "gimbal_") for axis in AXES),
)
_CLOCK_NAMES = {
    "time_utc": "the table's clock",
    "gps_second": "the receiver's GPS clock",
    "time_local": "the table's local clock, whose time zone is not recorded",
    "time_s": VIDEO_CLOCK_NAME,
    "image": ROW_CLOCK_NAME,
}
_MISSING_VALUES = ("", "nan", "na", "n/a", "null", "none")
_MIN_APP_TIME_S = 1e9  # apps write 1970 until the first GPS fix
_UNDATED_TIME = re.compile(r"(\d\d?:\d\d:\d\d|\d{1,6})([.,]\d+)?")  # a time of day, or a second of the GPS week
_NATIVE_HEIGHT_NAME = re.compile(r"\w+([ -]m)?", re.IGNORECASE)  # unlike `altitude (m)`, which any app may write
# If a table has none of the fields, a column with such a name is reported.
_SUSPECT_NAME_PATTERNS = {
    ("relative_alt_m", "height_m"): r"alt(?!ern)|height|elev(?!ator)|agl",
    ("yaw_deg", "gimbal_yaw_deg", "kappa_deg"): r"yaw|heading",
    ("gimbal_pitch_deg",): r"(gimbal|cam).*(pitch|tilt)",
}


def read_trajectory_csv(path: Path) -> Trajectory:
    """Read a table in one of `CSV_DIALECTS`.

    Raises:
        UnknownTableError: No header has a latitude and a longitude.
        InputError: A row is invalid, or the table has no time or image column.
    """
    dialect, table = _read_table(path)
    notes = _report_unused_columns(path, table)
    parsers = {field: _create_number_parser(table, dialect, field) for field in table.fields if _is_numeric(field)}
    clock_field = _select_clock_field(path, table)
    parse_time_s = _create_time_parser(path, table, dialect, clock_field, notes)
    rows = []
    image_names = []
    for row in table.rows:
        try:
            if not dialect.is_app_log:
                row.check_cell_count()
            values = {field: parse(row) for field, parse in parsers.items()}
            for field, negative_letter in (("lat", "S"), ("lon", "W")):
                if row.cells.get(f"{field}_hemisphere", "").upper().startswith(negative_letter):
                    values[field] = -abs(values[field])
            if abs(values["lat"]) > 90 or abs(values["lon"]) > 360:
                raise ValueError(f"lat = {values['lat']:g}, lon = {values['lon']:g} is out of range; expected degrees")
            if row.cells.get("height_source") == "home" and "height_m" in values:
                values["height_m"] = nan
            if (values["lat"] or values["lon"]) and not np.isnan(values["lat"] + values["lon"]):
                time_s = parse_time_s(row)
                if not dialect.is_app_log or time_s > _MIN_APP_TIME_S:
                    rows.append([time_s, *values.values()])
                    image_names.append(row.cells.get("image", ""))
        except (ValueError, KeyError) as error:
            raise InputError(f"{path}, line {row.line_number}: {error}") from None
    if not rows:
        raise InputError(f"{path}: contains no position")
    columns = dict(zip(["time_s", *parsers], np.array(rows).T, strict=True))
    columns = {field: column for field, column in columns.items() if not np.isnan(column).all()}
    if "elapsed_s" in columns:
        columns["time_s"] = csv_times.refine_times_s(columns["time_s"], columns["elapsed_s"])
    if dialect.is_app_log:
        _correct_app_gimbal(columns, dialect, f"{path}: {table.column_names.get('gimbal_yaw_deg')}", notes)
    is_geotag_table = clock_field == "image" or (
        all("." in name for name in image_names) and len(set(image_names)) == len(rows) > 1
    )
    if is_geotag_table and len(set(columns["time_s"])) < len(rows):  # the times, if any, do not identify the photos
        columns["time_s"], clock_field = np.arange(len(rows), dtype=float), "image"
    if "unknown_datum_m" in columns and not {"altitude_m", "ellipsoidal_height_m"} & columns.keys():
        location = f"{path}: the column '{table.column_names['unknown_datum_m']}' has no stated datum"
        if is_geotag_table:
            columns["altitude_m"] = columns["unknown_datum_m"]
            notes.append(f"{location}, and is read as the altitude above sea level")
        else:
            notes.append(f"{location}, and is not used; rename it to relative_alt_m, height_m or altitude_m")
    trajectory = build_trajectory(columns, _CLOCK_NAMES[clock_field], image_names if is_geotag_table else ())
    is_utc = clock_field not in ("time_s", "image")
    return replace(trajectory, is_utc=is_utc, is_zone_known=clock_field != "time_local", notes=tuple(notes))


def _read_table(path: Path) -> tuple[CsvDialect, CsvTable]:
    positions = {
        field: [name for dialect in CSV_DIALECTS for name in dialect.columns[field]] for field in ("lat", "lon")
    }
    header = utils.read_csv_table(path, positions, [{"lat", "lon"}], max_row_count=0).header
    names = list(map(reduce_column_name, header))
    dialect = next(dialect for dialect in CSV_DIALECTS if any(name.startswith(dialect.markers) for name in names))
    aliases = {field: list(column) for field, column in dialect.columns.items()}
    if dialect is GENERIC_DIALECT:
        foreign_names = {
            name for name, text in zip(names, header, strict=True) if not _NATIVE_HEIGHT_NAME.fullmatch(text)
        }
        for field in ("altitude_m", "height_m"):
            ambiguous_names = set(aliases[field]) & set(aliases["unknown_datum_m"])
            aliases[field] = [name for name in aliases[field] if name not in ambiguous_names & foreign_names]
            aliases["unknown_datum_m"] = [name for name in aliases["unknown_datum_m"] if name not in aliases[field]]
    return dialect, utils.read_csv_table(path, aliases, [{"lat", "lon"}])


def _is_numeric(field: str) -> bool:
    return field in ("lat", "lon", "elapsed_s") or field.endswith(("_m", "_deg"))


def _report_unused_columns(path: Path, table: CsvTable) -> list[str]:
    unused_names = [name for name in table.header if name not in table.column_names.values()]
    patterns = [pattern for fields, pattern in _SUSPECT_NAME_PATTERNS.items() if not table.fields & set(fields)]
    if names := [name for name in unused_names if any(re.search(pattern, name.lower()) for pattern in patterns)]:
        remedy = "docs/telemetry.md lists the column names"
        return [
            f"{path}: the columns {', '.join(names)} are not used, because their unit or datum is unknown; {remedy}"
        ]
    return []


def _create_number_parser(table: CsvTable, dialect: CsvDialect, field: str) -> Callable[[CsvRow], float]:
    factor = dialect.columns[field][reduce_column_name(table.column_names[field])]

    def parse_number(row: CsvRow) -> float:
        text = row.cells[field]
        if text.lower() in _MISSING_VALUES or (field in dialect.placeholder_fields and text[0].isalpha()):
            return nan
        return factor * table.parse_number(row, field)

    return parse_number


def _select_clock_field(path: Path, table: CsvTable) -> str:
    if table.rows and "." in table.rows[0].cells.get("image", ""):
        first_cells = table.rows[0].cells
        if _UNDATED_TIME.fullmatch(first_cells.get("time_utc") or first_cells.get("time_local", "")):
            return "image"
    for field in _CLOCK_NAMES:
        if any(row.cells.get(field) for row in table.rows) and (field != "gps_second" or "gps_week" in table.fields):
            return field
    if table.fields & _CLOCK_NAMES.keys() and not table.rows:
        raise InputError(f"{path}: contains no position")
    raise InputError(
        f"{path}: has no time_utc, time_s or image column with values, among {', '.join(table.header[:20])}"
    )


def _create_time_parser(
    path: Path, table: CsvTable, dialect: CsvDialect, field: str, notes: list[str]
) -> Callable[[CsvRow], float]:
    if field == "image":
        return lambda _: 0
    if field == "time_s":
        return lambda row: table.parse_number(row, field)
    if field == "gps_second":
        return lambda row: convert_gps_week_to_unix_s(
            table.parse_number(row, "gps_week"), table.parse_number(row, field)
        )

    def get_text(row: CsvRow) -> str:
        is_time_of_day = re.match(r"\d\d?:", row.cells[field])
        return (
            f"{row.cells.get(field.replace('time', 'date'), '') if is_time_of_day else ''} {row.cells[field]}".strip()
        )

    is_day_first = csv_times.infer_day_first(map(get_text, table.rows), path, dialect.is_app_log, notes)

    def parse_time_s(row: CsvRow) -> float:
        if is_number(row.cells[field]):
            return csv_times.convert_unix_time_s(table.parse_number(row, field))
        return (
            csv_times.parse_datetime_s(get_text(row), is_day_first)
            if row.cells[field] or not dialect.is_app_log
            else nan
        )

    return parse_time_s


def _correct_app_gimbal(columns: Columns, dialect: CsvDialect, yaw_location: str, notes: list[str]) -> None:
    """Remove gimbal angles that were not recorded, and make the gimbal's yaw relative to north."""
    if not any(np.nan_to_num(columns.get(f"gimbal_{axis}_deg", 0)).any() for axis in AXES):
        columns.pop("gimbal_pitch_deg", None)
    elif "gimbal_yaw_deg" in columns and "yaw_deg" in columns:
        yaw_deg, heading_deg = columns["gimbal_yaw_deg"], columns["yaw_deg"]
        differences_deg = (np.array([yaw_deg, yaw_deg - heading_deg]) + 180) % 360 - 180
        from_zero_deg, from_heading_deg = np.nansum(np.abs(differences_deg), axis=1)
        if from_zero_deg < from_heading_deg and not (dialect.is_gimbal_yaw_frame_known and from_zero_deg):
            columns["gimbal_yaw_deg"] = yaw_deg + heading_deg
            notes.append(f"{yaw_location} stays near 0, so it is read as relative to the aircraft's heading")


def write_trajectory_csv(trajectory: Trajectory, path: Path) -> None:
    """Atomically write one row per fix, with the height and the angles interpolated at its time.

    A local clock adds the column `time_local`, and geotags add `image`.
    """
    names_by_time = {time_s: utils.escape_formula(name) for name, time_s in trajectory.geotag_times_s.items()}
    has_utc = trajectory.is_utc and trajectory.is_zone_known
    extra_columns = ["time_local"] * (not trajectory.is_zone_known) + ["image"] * bool(names_by_time)
    rows: list[list[object]] = [[*_OUTPUT_COLUMNS, *extra_columns]]
    origin_s = trajectory.time_range_s[0] if trajectory.is_utc else 0.0
    for time_s in trajectory.fixes[:, 0].tolist():
        pose = trajectory.interpolate_pose(time_s)
        assert pose
        heights_m = pose.relative_alt_m, pose.altitude_m, pose.height_m
        angles_deg = pose.roll_deg, pose.pitch_deg, pose.yaw_deg, *(pose.gimbal_deg or (None,) * 3)
        cells: list[object] = [format_iso_utc(time_s) if has_utc else None]
        cells.append(None if trajectory.clock_name == ROW_CLOCK_NAME else round(time_s - origin_s, 3))
        cells += [round(pose.lat_deg, 8), round(pose.lon_deg, 8), *(value and round(value, 3) for value in heights_m)]
        cells.append(None if pose.height_m is None else pose.height_source)
        cells += [angle and round(angle, 3) for angle in angles_deg]
        cells += [
            names_by_time.get(time_s) if name == "image" else format_iso_utc(time_s)[:-1] for name in extra_columns
        ]
        rows.append(cells)
    with utils.replace_file(path) as file:
        file.write(utils.format_csv_rows(rows))
