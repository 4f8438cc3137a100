from .csv_log import read_trajectory_csv as read_trajectory_csv, write_trajectory_csv as write_trajectory_csv
from .dataflash import read_dataflash as read_dataflash
from .firmware import FirmwareInfo as FirmwareInfo
from .geodesy import interpolate_geoid_height_m as interpolate_geoid_height_m
from .geotag_files import read_geotag_list as read_geotag_list, read_mrk as read_mrk, read_pos as read_pos
from .logs import ROW_CLOCK_NAME as ROW_CLOCK_NAME, read_log as read_log
from .mavlink import (
    GROUND_STATION_TYPES as GROUND_STATION_TYPES,
    MAX_UNIX_TIME_S as MAX_UNIX_TIME_S,
    MIN_UNIX_TIME_S as MIN_UNIX_TIME_S,
    SAMPLE_COLUMN_COUNT as SAMPLE_COLUMN_COUNT,
    GpsStatus as GpsStatus,
    SampleKind as SampleKind,
    assemble_trajectory as assemble_trajectory,
    get_instance_id as get_instance_id,
    iter_tlog_messages as iter_tlog_messages,
    parse_mavlink_sample as parse_mavlink_sample,
    read_tlog as read_tlog,
    resolve_trigger_time_s as resolve_trigger_time_s,
)
from .photo_tags import (
    GPS_POSE_TAGS as GPS_POSE_TAGS,
    MALFORMED_TAG_ERRORS as MALFORMED_TAG_ERRORS,
    parse_lens_tags as parse_lens_tags,
    parse_pose_tags as parse_pose_tags,
    read_xmp_tags as read_xmp_tags,
)
from .subtitles import parse_subtitle_cues as parse_subtitle_cues, read_subtitles as read_subtitles
from .trajectory import (
    MAX_TELEMETRY_GAP_S as MAX_TELEMETRY_GAP_S,
    TelemetrySeries as TelemetrySeries,
    Trajectory as Trajectory,
    build_series as build_series,
    interpolate_yaw_rad as interpolate_yaw_rad,
)
from .ulog import read_ulog as read_ulog
