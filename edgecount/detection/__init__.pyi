from .cascade import (
    MIN_PROPOSAL_THRESHOLD as MIN_PROPOSAL_THRESHOLD,
    compute_proposal_thresholds as compute_proposal_thresholds,
    fit_proposal_threshold as fit_proposal_threshold,
    match_proposal_scale as match_proposal_scale,
)
from .decoders import DensityDecoder as DensityDecoder, get_decoder_class as get_decoder_class
from .detector import Detector as Detector, open_detector as open_detector
from .domain import (
    ImageryCheck as ImageryCheck,
    ImagerySummary as ImagerySummary,
    TrainingImage as TrainingImage,
    fit_imagery_summary as fit_imagery_summary,
)
from .scale import (
    ImageScale as ImageScale,
    check_scale_options as check_scale_options,
    quantize_estimated_scale as quantize_estimated_scale,
    select_scale as select_scale,
)
from .scale_profiles import (
    CONFIDENT_MARGIN as CONFIDENT_MARGIN,
    ScaleCandidate as ScaleCandidate,
    ScaleProfiler as ScaleProfiler,
    select_best_candidates as select_best_candidates,
)
from .scale_response import (
    LEVEL_OCTAVES as LEVEL_OCTAVES,
    ScaleProbe as ScaleProbe,
    ScaleResponse as ScaleResponse,
    iter_evenly_spread as iter_evenly_spread,
    measure_scale_response as measure_scale_response,
)
from .tiling import Tile as Tile, plan_tiles as plan_tiles
from .windows import (
    crop_resized_window as crop_resized_window,
    detect_by_region_growing as detect_by_region_growing,
    expand_interior as expand_interior,
    merge_window_detections as merge_window_detections,
    plan_windows as plan_windows,
)
