from .dataset import (
    Dataset as Dataset,
    concatenate_labels as concatenate_labels,
    load_dataset as load_dataset,
    load_validation_dataset as load_validation_dataset,
    measure_animal_sizes_px as measure_animal_sizes_px,
    sample_within_pixel_budget as sample_within_pixel_budget,
)
from .directory import (
    LabelledImage as LabelledImage,
    infer_split_name as infer_split_name,
    read_labelled_directory as read_labelled_directory,
)
from .flight_labels import FlightLabels as FlightLabels
from .label_file import UNNAMED_SPECIES as UNNAMED_SPECIES
from .matching import (
    ImageIndex as ImageIndex,
    iter_label_files as iter_label_files,
    match_labels_to_images as match_labels_to_images,
)
from .split import infer_source_names as infer_source_names, merge_overlapping_sources as merge_overlapping_sources
