from .database import FlightDatabase as FlightDatabase
from .digests import compute_source_digest as compute_source_digest
from .lock import lock_directory as lock_directory
from .metadata import RunMetadata as RunMetadata
from .records import (
    CURRENT_DESIGN as CURRENT_DESIGN,
    FRAME_STATUSES as FRAME_STATUSES,
    LEGACY_DESIGN as LEGACY_DESIGN,
    PILOT_WARNING_KINDS as PILOT_WARNING_KINDS,
    POSE_COLUMNS as POSE_COLUMNS,
    CensusDelta as CensusDelta,
    Decision as Decision,
    FlightEvent as FlightEvent,
    FrameResult as FrameResult,
    FrameRow as FrameRow,
    FrameStatistics as FrameStatistics,
    ScoredThumbnail as ScoredThumbnail,
    SourceThumbnail as SourceThumbnail,
    sum_events_by_kind as sum_events_by_kind,
)
from .run_files import (
    CENSUS_FILES as CENSUS_FILES,
    DATABASE_NAME as DATABASE_NAME,
    DETECTION_MAP_FILES as DETECTION_MAP_FILES,
    FRAME_DIRECTORY as FRAME_DIRECTORY,
    OVERLAY_DIRECTORY as OVERLAY_DIRECTORY,
    PHOTO_DIRECTORY as PHOTO_DIRECTORY,
    REPORT_NAME as REPORT_NAME,
    REVIEW_FILES as REVIEW_FILES,
    REVIEWED_DIRECTORY as REVIEWED_DIRECTORY,
    SHARED_REPORT_NAME as SHARED_REPORT_NAME,
    SUMMARY_NAME as SUMMARY_NAME,
    TABLE_FILES as TABLE_FILES,
    TELEMETRY_LOG_NAME as TELEMETRY_LOG_NAME,
    check_run_outputs as check_run_outputs,
    list_run_outputs as list_run_outputs,
    record_run_outputs as record_run_outputs,
    remove_run_outputs as remove_run_outputs,
)
