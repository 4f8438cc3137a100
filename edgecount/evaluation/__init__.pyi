from .imagery import summarize_imagery as summarize_imagery
from .metrics import (
    Metrics as Metrics,
    PointMatcher as PointMatcher,
    compute_average_precision as compute_average_precision,
    compute_point_metrics as compute_point_metrics,
    compute_recall_by_width as compute_recall_by_width,
    filter_by_score as filter_by_score,
    filter_by_species as filter_by_species,
    get_match_radius_px as get_match_radius_px,
    is_far_from_labels as is_far_from_labels,
    sweep_thresholds as sweep_thresholds,
)
from .thresholds import (
    SWEEP_THRESHOLDS as SWEEP_THRESHOLDS,
    ThresholdFitter as ThresholdFitter,
    cross_validate as cross_validate,
    detect_images as detect_images,
)
