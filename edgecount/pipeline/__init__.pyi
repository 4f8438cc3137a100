from .animal_size import measure_animal_m as measure_animal_m, measure_animal_px as measure_animal_px
from .batch import process_source as process_source
from .detectors import FrameDetector as FrameDetector, open_model_detector as open_model_detector
from .external_detectors import (
    CALLABLE_WINDOW_INFO as CALLABLE_WINDOW_INFO,
    CallableDetector as CallableDetector,
    LabelDetector as LabelDetector,
)
from .finalization import (
    finalize_census as finalize_census,
    finalize_interrupted_run as finalize_interrupted_run,
    format_census_notes as format_census_notes,
)
from .frame_pipeline import FramePipeline as FramePipeline
from .observers import OverlayObserver as OverlayObserver, TrackThumbnailObserver as TrackThumbnailObserver
from .scale_estimation import ScaleEstimator as ScaleEstimator
from .stages import FrameObserver as FrameObserver, ProcessedFrame as ProcessedFrame
from .two_stage_scale import create_scale_estimator as create_scale_estimator
from .writer import (
    RunWriter as RunWriter,
    build_run_metadata as build_run_metadata,
    find_resume_conflict as find_resume_conflict,
    open_run_writer as open_run_writer,
)
