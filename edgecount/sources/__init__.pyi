from .image_source import ImageRegion as ImageRegion, ImageSource as ImageSource
from .motion import (
    ImageMotion as ImageMotion,
    find_clock_offsets_s as find_clock_offsets_s,
    measure_image_motion as measure_image_motion,
    snap_to_triggers as snap_to_triggers,
)
from .onboard_recording import compute_camera_clock_offset_s as compute_camera_clock_offset_s
from .recording_source import open_recording as open_recording
from .segments import attach_pose as attach_pose, find_segments as find_segments, to_unix_time_s as to_unix_time_s
from .selection import (
    SENSORS as SENSORS,
    find_simultaneous_files as find_simultaneous_files,
    get_sensor_rank as get_sensor_rank,
    select_media as select_media,
    select_photos as select_photos,
)
from .source import (
    MAX_KEYFRAME_SHIFT as MAX_KEYFRAME_SHIFT,
    FrameAction as FrameAction,
    FrameSource as FrameSource,
    FrameTask as FrameTask,
    KeyframeSelector as KeyframeSelector,
    ScaleSample as ScaleSample,
    build_camera_config as build_camera_config,
    get_group_path as get_group_path,
    get_orthomosaic_gsd_m as get_orthomosaic_gsd_m,
    get_recorded_gsd_m as get_recorded_gsd_m,
    load_stored_frame as load_stored_frame,
    open_elevation as open_elevation,
    read_option_boundaries as read_option_boundaries,
)
from .synchronization import synchronize_segments as synchronize_segments
from .video_telemetry import read_log_or_video as read_log_or_video
