"""Reading an `ExampleSet` from label files or from a review's decisions, and determining the animal size."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from edgecount.adaptation.examples import Example, ExampleSet
from edgecount.datasets import (
    ImageIndex,
    LabelledImage,
    infer_source_names,
    iter_label_files,
    merge_overlapping_sources,
    read_labelled_directory,
)
from edgecount.detection import iter_evenly_spread
from edgecount.media import IMAGE_SUFFIXES, find_images, read_image, read_image_size, read_photo
from edgecount.pipeline import measure_animal_m, measure_animal_px
from edgecount.results import FlightResults, open_results
from edgecount.review import (
    ANNOTATION_DATABASE_NAME,
    REJECTED,
    UNDECIDED,
    Annotation,
    FrameAnnotations,
    ReviewService,
    ReviewState,
    SourceLocator,
    iter_searched_regions,
    list_exported_label_files,
    parse_stored_path,
)
from edgecount.sources import get_recorded_gsd_m
from edgecount.storage import DATABASE_NAME, FlightDatabase
from edgecount.structures import Detections
from edgecount.utils import InputError

MIN_LABEL_COUNT = 5
_MAX_REVIEWED_FRAMES = 300
_MAX_UNLABELLED_IMAGES = 24
_CENSUS_SOURCE_COUNT = 10  # blocks of consecutive frames, which show the same animals


@dataclass
class _Content:
    """What the readers have found so far."""

    species: list[str] = field(default_factory=list)
    labelled: list[Example] = field(default_factory=list)
    unlabelled: list[Example] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def index_species(self, labels: Detections, names: Sequence[str]) -> Detections:
        """Reindex `labels` from `names` to `self.species`, which is extended by the names that have a label."""
        indices = np.zeros(len(names), np.int64)
        for index in np.unique(labels.species):
            folded_names = [name.casefold() for name in (*self.species, names[index])]
            indices[index] = folded_names.index(folded_names[-1])
            if indices[index] == len(self.species):
                self.species.append(names[index])
        return replace(labels, species=indices[labels.species])


def read_examples(
    directory: Path,
    background_directories: Sequence[Path] = (),
    animal_px: float | None = None,
    animal_m: float | None = None,
    image_directory: Path | None = None,
) -> ExampleSet:
    """Read labelled images in any supported format, a reviewed run, or a directory that was labelled with `review`.

    Args:
        background_directories: Their images have no animals, except those that have labels in `directory`.
        animal_px: The animal length in pixels. By default it is measured.
        animal_m: The animal length in metres. With it, each photo that records its GSD has its own scale.
        image_directory: Where a run's photos or videos are, if they were moved.

    Raises:
        InputError: A label is invalid, there are too few, or the animal size is unknown.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    directory = Path(os.path.abspath(directory))
    content = _Content()
    if _is_run_output(directory):
        with open_results(directory) as database:
            _read_review(content, directory, database, image_directory)
        _read_other_images(content, directory, [], background_directories)
    else:
        paths = find_images([directory])
        should_read_files = True
        if (directory / ANNOTATION_DATABASE_NAME).exists():
            with FlightDatabase.open(directory / ANNOTATION_DATABASE_NAME) as database:
                _read_review(content, directory, database, None)
            content.unlabelled.clear()
            exported_paths = list_exported_label_files(directory)
            label_files = iter_label_files(directory, ImageIndex(paths), [])
            should_read_files = any(file.path not in exported_paths for file in label_files)
        if should_read_files:
            _read_label_files(content, directory)
        _read_other_images(content, directory, paths, background_directories)
    if (label_count := sum(len(example.labels) for example in content.labelled)) < MIN_LABEL_COUNT:
        raise InputError(
            f"{directory}: has {label_count} labelled or confirmed animals, and at least {MIN_LABEL_COUNT} are "
            f"required; label more with `edgecount review {directory}`"
        )
    return _determine_scale(content, animal_px, animal_m)


def _is_run_output(directory: Path) -> bool:
    """Return True for the output of one run or of several flights, but not for images with a run in a subdirectory."""
    if (directory / DATABASE_NAME).exists():
        return True
    run_directories = {path.parent for path in directory.glob(f"*/{DATABASE_NAME}")}
    image_paths = (path for path in directory.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return bool(run_directories) and not any(run_directories.isdisjoint(path.parents) for path in image_paths)


def _build_example(image: LabelledImage, directory: Path, source: str = "", is_searched: bool = True) -> Example:
    name = str(image.path.relative_to(directory) if image.path.is_relative_to(directory) else image.path)
    searched_xyxy = [(0, 0, *image.size_wh)] if is_searched else []
    load_pixels = partial(read_image, image.path)
    return Example(name, source or name, image.size_wh, load_pixels, image.labels, searched_xyxy, path=image.path)


def _infer_sources(images: Sequence[LabelledImage]) -> list[str]:
    return merge_overlapping_sources(images, infer_source_names([image.path for image in images])) if images else []


def _read_label_files(content: _Content, directory: Path) -> None:
    """An image without a label entry may not have been labelled yet, so it is not taken as empty."""
    labelled_directory = read_labelled_directory(directory)
    reviewed_paths = {example.path for example in content.labelled if example.searched_xyxy}
    splits = labelled_directory.splits
    images = [image for name, split in splits.items() if name != "test" or len(splits) == 1 for image in split]
    images = [image for image in images if image.has_label_entry and image.path not in reviewed_paths]
    listed_paths = {image.path for image in images}
    content.labelled[:] = [example for example in content.labelled if example.path not in listed_paths]
    for image, source in zip(images, _infer_sources(images), strict=True):
        labels = content.index_species(image.labels, labelled_directory.species)
        content.labelled.append(_build_example(replace(image, labels=labels), directory, source))
    content.notes += [note for note in labelled_directory.notes if " images have no label " not in note]


def _read_other_images(
    content: _Content, directory: Path, paths: Sequence[Path], background_directories: Sequence[Path]
) -> None:
    """Add the background images, and a sample of the `paths` that are neither labelled nor background."""

    def build_empty_image(path: Path) -> LabelledImage:
        return LabelledImage(path, read_image_size(path), Detections.from_arrays())

    used_paths = {example.path.resolve() for example in content.labelled if example.path}
    for path in find_images(background_directories) if background_directories else ():
        if path.resolve() not in used_paths:
            used_paths.add(path.resolve())
            content.labelled.append(_build_example(build_empty_image(path), directory))
    if other_paths := [path for path in paths if path.resolve() not in used_paths]:
        content.notes.append(
            f"{len(other_paths):,} images have no label entry or are test images, and are not trained on, such as "
            f"{other_paths[0].relative_to(directory)}. If they have no animals, add --background {directory}"
        )
    for path in islice(iter_evenly_spread(other_paths), _MAX_UNLABELLED_IMAGES):
        with suppress(InputError):  # it is only a candidate for labelling
            content.unlabelled.append(_build_example(build_empty_image(path), directory, is_searched=False))


def _read_review(content: _Content, directory: Path, database: FlightDatabase, image_directory: Path | None) -> None:
    state = ReviewService(directory, database).state
    results = state.results
    locator = SourceLocator(directory, database, image_directory)
    boxes_by_frame = defaultdict(list)
    for region in iter_searched_regions(state):
        if region.has_exact_positions:
            boxes_by_frame[region.frame.row.frame_index].append(region.box)
    decided_ids = results.best_detection_ids[state.verdicts != UNDECIDED]
    first_ids = [frame.first_detection_id for frame in results.frames]
    offsets = np.searchsorted(first_ids, decided_ids, side="right") - 1
    decision_counts = Counter([*(results.frames[offset].row.frame_index for offset in offsets), *state.added_frames])
    frame_indices = sorted(
        {*boxes_by_frame, *decision_counts}, key=lambda index: (index not in boxes_by_frame, -decision_counts[index])
    )
    examples = []
    for frame_index in sorted(frame_indices[:_MAX_REVIEWED_FRAMES]):
        example = replace(
            _build_frame_example(results, locator, frame_index), searched_xyxy=boxes_by_frame[frame_index]
        )
        example = _add_decisions(example, state, frame_index)
        examples.append(replace(example, labels=content.index_species(example.labels, state.species_names)))
    if not results.has_census and all(example.path for example in examples):
        sources = _infer_sources(_list_image_files(examples))
        examples = [replace(example, source=source) for example, source in zip(examples, sources, strict=True)]
    content.labelled += examples
    other_indices = sorted(results.frame_offsets.keys() - set(frame_indices))
    for frame_index in islice(iter_evenly_spread(other_indices), _MAX_UNLABELLED_IMAGES):
        with suppress(InputError):  # it is only a candidate for labelling
            content.unlabelled.append(_build_frame_example(results, locator, frame_index))
    rejected_count = sum(len(example.rejected_xy) for example in examples)
    searched_count = sum(bool(example.searched_xyxy) for example in examples)
    content.notes.append(
        f"Review: {sum(len(example.labels) for example in examples):,} animals and {rejected_count:,} rejected "
        f"detections in {len(examples):,} frames, of which {searched_count:,} were searched"
    )


def _build_frame_example(results: FlightResults, locator: SourceLocator, frame_index: int) -> Example:
    frame = results.get_frame(frame_index)
    path = locator.find_file(frame.row)
    is_whole_file = frame.row.left_px is None and path.suffix.lower() in IMAGE_SUFFIXES
    name = parse_stored_path(frame.row.image).name + ("" if is_whole_file else f" (frame {frame_index})")
    block = results.frame_offsets[frame_index] * _CENSUS_SOURCE_COUNT // len(results.frames)
    return Example(
        name,
        f"block {block}",
        frame.size_wh,
        partial(locator.load_pixels, frame.row),
        animal_px=frame.row.animal_px,
        path=path if is_whole_file else None,
    )


def _add_decisions(example: Example, state: ReviewState, frame_index: int) -> Example:
    """An undecided detection is an animal only in a searched region, where the reviewer accepted all markers."""

    def is_label(annotation: Annotation) -> bool:
        if annotation.kind in ("tentative", "approximate") or annotation.species == REJECTED:
            return False
        if annotation.kind == "added" or example.is_searched(np.array([annotation.xy]))[0]:
            return True
        return annotation.kind == "detected" and state.verdicts[state.results.animal_indices[annotation.id]] >= 0

    annotations = FrameAnnotations(state, state.results.get_frame(frame_index)).list_annotations()
    positives = list(filter(is_label, annotations))
    labels = Detections.from_arrays(
        [label.xy for label in positives],
        np.reshape([label.wh or [np.nan] * 2 for label in positives], (-1, 2)),
        species=[label.species for label in positives],
    )
    rejected_xy = [marker.xy for marker in annotations if marker.kind == "detected" and marker.species == REJECTED]
    return replace(example, labels=labels, rejected_xy=np.reshape(np.array(rejected_xy, float), (-1, 2)))


def _list_image_files(examples: Sequence[Example]) -> list[LabelledImage]:
    return [LabelledImage(example.path, example.size_wh, example.labels) for example in examples if example.path]


def _determine_scale(content: _Content, animal_px: float | None, animal_m: float | None) -> ExampleSet:
    """The animal size is that of the options, or else of the boxes, of the reviewed run, or of the labelled blobs."""

    def get_image_animal_px(example: Example) -> float | None:
        if animal_px:
            return None
        if animal_m and example.path and (gsd_m := get_recorded_gsd_m(read_photo(example.path).frame)):
            return animal_m / gsd_m
        return None if len(box_sizes_px) else example.animal_px

    box_sizes_px = Detections.concatenate([example.labels for example in content.labelled]).wh.max(axis=1)
    box_sizes_px = box_sizes_px[box_sizes_px > 0]
    labelled, unlabelled = (
        [replace(example, animal_px=get_image_animal_px(example)) for example in examples]
        for examples in (content.labelled, content.unlabelled)
    )
    image_files = _list_image_files(labelled)
    image_sizes_px = [example.animal_px for example in labelled if example.animal_px and len(example.labels)]
    if animal_px:
        size_px, origin = animal_px, "as given"
    elif image_sizes_px:
        size_px, origin = float(np.median(image_sizes_px)), "from the scale of the frames"
    elif len(box_sizes_px):
        size_px, origin = float(np.median(box_sizes_px)), "from the boxes"
    elif any(len(image.labels) for image in image_files) and (measured_px := measure_animal_px(image_files)):
        size_px, origin = measured_px, "estimated from the images; if that is wrong, give --animal-px"
    else:
        raise InputError("the labels are points, and the animal size could not be measured; give --animal-px")
    notes = [*content.notes, f"Animal size: {size_px:.1f} px, {origin}"]
    if not animal_m and (animal_m := measure_animal_m(image_files, size_px)):
        notes.append(f"From the images' GSD, the animals are {animal_m:g} m long; to override, give --animal-m")
    labelled, unlabelled = (
        [replace(example, zoom=size_px / (example.animal_px or size_px)) for example in examples]
        for examples in (labelled, unlabelled)
    )
    return ExampleSet(tuple(content.species), labelled, unlabelled, round(size_px, 2), animal_m, notes)
