from .estimators import IntervalEstimate as IntervalEstimate
from .frame_annotations import (
    Annotation as Annotation,
    FrameAnnotations as FrameAnnotations,
    get_frame_animal_px as get_frame_animal_px,
)
from .label_export import (
    LabelExport as LabelExport,
    export_labels as export_labels,
    iter_searched_regions as iter_searched_regions,
    list_exported_label_files as list_exported_label_files,
)
from .metrics import (
    ReviewMetrics as ReviewMetrics,
    SampleProgress as SampleProgress,
    SpeciesReviewMetrics as SpeciesReviewMetrics,
    compute_review_metrics as compute_review_metrics,
)
from .sampling import ReviewSample as ReviewSample, get_part_box as get_part_box
from .service import (
    ANNOTATION_DATABASE_NAME as ANNOTATION_DATABASE_NAME,
    ReviewService as ReviewService,
    update_annotation_database as update_annotation_database,
)
from .source_locator import SourceLocator as SourceLocator, parse_stored_path as parse_stored_path
from .state import REJECTED as REJECTED, UNDECIDED as UNDECIDED, ReviewState as ReviewState
