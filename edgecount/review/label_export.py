"""Exporting searched frames as training labels. The format is COCO, which can represent an empty image."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgecount.datasets import ImageIndex, iter_label_files, match_labels_to_images
from edgecount.media import IMAGE_SUFFIXES, encode_jpeg
from edgecount.results import FlightResults, StoredFrame
from edgecount.review.frame_annotations import Annotation, FrameAnnotations
from edgecount.review.sampling import PartBox, count_parts, get_part_box, is_inside_box
from edgecount.review.source_locator import SourceLocator, parse_stored_path
from edgecount.review.state import ReviewState
from edgecount.storage import DATABASE_NAME, REVIEWED_DIRECTORY
from edgecount.utils import InputError, adopt_outputs, read_manifest, record_outputs, replace_file

_COCO_NAMES = {"unsplit": "edgecount-labels.json", "train": "edgecount-train.json", "val": "edgecount-val.json"}
_UNCONFIRMED_NAME = "edgecount-unconfirmed.json"  # not COCO, so `train` and `eval` do not read it
_JSON_NAMES = (*_COCO_NAMES.values(), _UNCONFIRMED_NAME)
_LABEL_DIRECTORY_NAMES = ("labels", "annotations")
_BLOCK_COUNT = 20  # blocks of consecutive frames
_VALIDATION_STRIDE = 5  # in blocks
_MAX_LISTED_FRAMES = 5


@dataclass(frozen=True)
class LabelExport:
    """Where labels were written, how many, and notes on what was left out."""

    directory: Path
    image_count: int
    animal_count: int
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """Returns the output of `review --export --json`."""
        return {"folder": self.directory, "images": self.image_count, "animals": self.animal_count, "notes": self.notes}

    def __str__(self) -> str:
        """The message that the page and the terminal both show."""
        summary = f"Labels: {self.animal_count:,} animals in {self.image_count:,} images, in {self.directory}"
        return "\n".join([summary, *self.notes])


@dataclass(frozen=True)
class SearchedRegion:
    """An exhaustively annotated frame, or part of one. It becomes one exported image."""

    frame: StoredFrame
    box: PartBox
    annotations: list[Annotation]

    @property
    def has_exact_positions(self) -> bool:
        return all(label.kind != "approximate" for label in self.annotations)

    @property
    def is_whole_file(self) -> bool:
        is_whole_frame = self.box == (0, 0, *self.frame.size_wh) and self.frame.row.left_px is None
        return is_whole_frame and Path(self.frame.row.image).suffix.lower() in IMAGE_SUFFIXES


def list_exported_label_files(directory: Path) -> list[Path]:
    """Returns the COCO files of an earlier export to `directory`."""
    return [directory / name for name in _COCO_NAMES.values() if (directory / name).is_file()]


def export_labels(state: ReviewState, sources: SourceLocator, directory: Path) -> LabelExport:
    """Writes the searched frames as labels, replacing an earlier export.

    Args:
        state: The flight and its decisions.
        sources: Finds the frames' images.
        directory: The output directory. Images are copied, unless they are already in it. If another label file covers
            one of them there, the export goes to its subdirectory `reviewed`, which the dataset reader skips.

    Returns:
        The directory that was written, with counts and notes.

    Raises:
        InputError: No frame is searched, an image is missing, or the export would conflict with the user's files.
    """
    results = state.results
    source = sources.directory
    searched = list(iter_searched_regions(state))
    regions = [region for region in searched if region.has_exact_positions]
    unconfirmed = _list_unconfirmed_additions(state)
    notes = []
    other_file = None
    is_in_place = source.resolve() == directory.resolve()
    if results.metadata.command == "review" and directory.resolve().is_relative_to(source.resolve()):
        images = [source / frame.row.image for frame in results.frames]
        other_file = _find_other_label_file(source, images, [source / region.frame.row.image for region in regions], 2)
    if other_file and is_in_place:
        directory = source / REVIEWED_DIRECTORY
        is_in_place = False
        notes.append(f"{other_file} already labels these images, so the new labels are kept separate from it")
    elif other_file and directory.resolve() != (source / REVIEWED_DIRECTORY).resolve():
        raise InputError(f"{directory}: would be a second label set beside {other_file}; export outside {source}")
    has_export = bool(list_exported_label_files(directory))
    if directory.exists() and any(directory.iterdir()) and not (is_in_place or has_export or _is_recorded(directory)):
        raise InputError(f"{directory}: contains other files; export to a new directory")
    if not searched and not has_export:
        detail = f". {_describe_unconfirmed(unconfirmed)}" if unconfirmed else ""
        raise InputError(f"{source}: no frame has been searched yet, so there are no labels{detail}")
    if excluded_count := len(searched) - len(regions):
        notes.append(
            f"{excluded_count:,} frames are left out: they show animals that other frames count, at approximate "
            "positions. To label them, review a `count` of the same images"
        )
    if unconfirmed:
        notes.append(f"{_describe_unconfirmed(unconfirmed)}. {_UNCONFIRMED_NAME} lists the marks")

    names = _name_source_images(regions, results, directory) if is_in_place else _name_copies(regions)
    copies = [] if is_in_place else [directory / name for name in names]
    if copies and directory.exists() and (label_file := _find_other_label_file(directory, copies, copies, 0)):
        raise InputError(f"{label_file}: already labels images in {directory}; move it, or export to a new directory")
    _adopt_unrecorded_export(directory, has_copies=not is_in_place)
    with record_outputs(directory, [*_JSON_NAMES, *(path.name for path in copies)], "review", option="--export"):
        for region, path in zip(regions, copies, strict=False):
            _write_image(sources, region, path)
        for split, coco in _build_coco_files(state, regions, names).items():
            _write_json(directory / _COCO_NAMES[split], coco)
        _write_json(directory / _UNCONFIRMED_NAME, {"unconfirmed_marks": unconfirmed} if unconfirmed else None, 1)
    if other_file and list_exported_label_files(source):  # an earlier export is the second label set
        _adopt_unrecorded_export(source, has_copies=False)
        with record_outputs(source, _JSON_NAMES, "review", option="--export"):
            for name in _JSON_NAMES:
                (source / name).unlink(missing_ok=True)
    return LabelExport(directory, len(regions), sum(len(region.annotations) for region in regions), notes)


def _find_other_label_file(
    directory: Path, all_images: Sequence[Path], exported_images: Sequence[Path], ancestor_count: int
) -> Path | None:
    """Returns another tool's label file that labels one of `exported_images`, whose animals would then count twice.

    Args:
        directory: Searched at any depth. An earlier export to it is ignored.
        all_images: Every image in `directory`, to resolve the names in label files.
        exported_images: The images that are about to be labelled.
        ancestor_count: How many ancestors of `directory` to search, with their label directories. A dataset keeps
            the labels of `images/train/` up to two levels higher.
    """
    index = ImageIndex(all_images)
    roots = [directory]
    exported_files = list_exported_label_files(directory)
    for ancestor in directory.parents[:ancestor_count]:
        with suppress(OSError):
            if not (ancestor / DATABASE_NAME).exists():  # a run's tables are a model's output
                paths = ancestor.iterdir()
                roots += [path for path in paths if path.is_file() or path.name.lower() in _LABEL_DIRECTORY_NAMES]
    for root in roots:
        with suppress(InputError, OSError):  # `eval` rejects an unreadable file, so its labels are never counted
            files = [file for file in iter_label_files(root, index, []) if file.path not in exported_files]
            matches = match_labels_to_images(files, index, [], [])
            for file, image_labels in (match for image in exported_images for match in matches.get(image, ())):
                if image_labels.labels:
                    return file.path
    return None


def _is_recorded(directory: Path) -> bool:
    return _COCO_NAMES["unsplit"] in read_manifest(directory)


def _adopt_unrecorded_export(directory: Path, has_copies: bool) -> None:
    """An export has no manifest if release 0.2.0 wrote it, or if a copy omitted hidden files."""
    if _is_recorded(directory) or not (label_files := list_exported_label_files(directory)):
        return
    names = list(_JSON_NAMES)
    for path in label_files if has_copies else ():
        with suppress(ValueError, KeyError, TypeError):
            names += [image["file_name"] for image in json.loads(path.read_bytes())["images"]]
    adopt_outputs(directory, names, "review")


def iter_searched_regions(state: ReviewState) -> Iterator[SearchedRegion]:
    """Yields each frame whose parts are all searched, and the searched parts of the other frames."""
    parts_by_frame = defaultdict[int, list[int | None]](list)
    for frame_index, part in sorted(state.searched_parts):
        if frame_index in state.results.frame_offsets:
            parts_by_frame[frame_index].append(part)
    for frame_index, parts in parts_by_frame.items():
        frame = state.results.get_frame(frame_index)
        labels = FrameAnnotations(state, frame).list_annotations()
        labels = [label for label in labels if label.kind != "tentative" and label.species >= 0]
        xy = np.reshape([label.xy for label in labels], (-1, 2)).clip(0, np.subtract(frame.size_wh, 0.01))
        for part_index in [None] if len(parts) == count_parts(frame) else parts:
            box = get_part_box(state.results, frame_index, part_index)
            yield SearchedRegion(frame, box, [labels[index] for index in np.flatnonzero(is_inside_box(xy, box))])


def _list_unconfirmed_additions(state: ReviewState) -> list[dict[str, Any]]:
    """The additions outside every searched part. As labels, they would declare the rest of their image empty."""
    records = []
    for addition, xy in zip(state.additions.values(), state.added_xy, strict=True):
        frame = state.results.get_frame(frame_index := addition.frame_index or 0)
        parts = (part for part in range(count_parts(frame)) if (frame_index, part) in state.searched_parts)
        if not any(is_inside_box(xy[None], get_part_box(state.results, frame_index, part))[0] for part in parts):
            box = {"x": addition.x, "y": addition.y, "w": addition.w, "h": addition.h}
            records.append({"image": frame.row.image, "frame": frame_index, "species": addition.species, **box})
    return records


def _describe_unconfirmed(records: Sequence[Mapping[str, Any]]) -> str:
    names = {record["frame"]: parse_stored_path(record["image"]).name for record in records}
    listing = ", ".join(f"{name} (frame {index})" for index, name in list(names.items())[:_MAX_LISTED_FRAMES])
    if len(names) > _MAX_LISTED_FRAMES:
        listing += f" and {len(names) - _MAX_LISTED_FRAMES:,} more"
    return (
        f"Marks left out because their image is not confirmed: {len(records):,}, in {listing}. "
        'Press "All are marked" on each image to include them'
    )


def _assign_splits(regions: Sequence[SearchedRegion], results: FlightResults) -> list[str]:
    """Consecutive frames show the same animals, so validation gets whole blocks, spaced evenly over the flight."""
    offsets = [results.frame_offsets[region.frame.row.frame_index] for region in regions]
    blocks = [offset * _BLOCK_COUNT // len(results.frames) for offset in offsets]
    splits = ["val" if block % _VALIDATION_STRIDE == 2 else "train" for block in blocks]
    nonempty_splits = {split for split, region in zip(splits, regions, strict=True) if region.annotations}
    return splits if len(nonempty_splits) == 2 else ["unsplit"] * len(regions)


def _build_coco_files(state: ReviewState, regions: Sequence[SearchedRegion], names: Sequence[str]) -> dict[str, Any]:
    """Returns the COCO document of each split, or None for an unused split. A point gets the median box size."""
    sizes = [label.wh for region in regions for label in region.annotations if label.wh]
    median_wh = np.median(sizes, axis=0).tolist() if sizes else None
    splits = _assign_splits(regions, state.results)
    categories = [{"id": index, "name": name} for index, name in enumerate(state.species_names, 1)]
    files: dict[str, Any] = dict.fromkeys(_COCO_NAMES)
    files |= {split: {"images": [], "annotations": [], "categories": categories} for split in {*splits} or {"unsplit"}}
    for region, name, split in zip(regions, names, splits, strict=True):
        images = files[split]["images"]
        annotations = files[split]["annotations"]
        left, top, right, bottom = region.box
        image_id = len(images) + 1
        images.append({"id": image_id, "file_name": name, "width": round(right - left), "height": round(bottom - top)})
        for label_id, label in enumerate(region.annotations, len(annotations) + 1):
            w, h = label.wh or median_wh or [region.frame.row.animal_px or 0] * 2
            bbox = [round(value, 2) for value in (label.xy[0] - left - w / 2, label.xy[1] - top - h / 2, w, h)]
            annotations.append({"id": label_id, "image_id": image_id, "category_id": label.species + 1, "bbox": bbox})
    return files


def _write_json(path: Path, document: Mapping[str, Any] | None, indent: int | None = None) -> None:
    """Deletes the file if `document` is None."""
    if document is None:
        path.unlink(missing_ok=True)
    else:
        with replace_file(path) as file:
            file.write(json.dumps(document, indent=indent).encode())


def _name_source_images(regions: Sequence[SearchedRegion], results: FlightResults, directory: Path) -> list[str]:
    """A top-level file whose stem recurs in a subdirectory is prefixed with the name of `directory`."""
    stem_counts = Counter(Path(frame.row.image).stem.casefold() for frame in results.frames)
    return [
        f"{directory.name}/{image}" if "/" not in image and stem_counts[Path(image).stem.casefold()] > 1 else image
        for image in (region.frame.row.image for region in regions)
    ]


def _name_copies(regions: Sequence[SearchedRegion]) -> list[str]:
    """A part is named as a tile, so that `train` puts all parts of a frame in the same split."""
    images = {region.frame.row.image for region in regions}
    stem_counts = Counter(parse_stored_path(image).stem.casefold() for image in images)
    names = []
    for region in regions:
        row = region.frame.row
        path = parse_stored_path(row.image)
        left, top = np.add(region.frame.offset_xy, region.box[:2])
        is_ambiguous = stem_counts[path.stem.casefold()] > 1 or row.video_s is not None or row.left_px is not None
        stem = f"frame{row.frame_index}-{path.stem}" if is_ambiguous else path.stem
        names.append(stem + (path.suffix if region.is_whole_file else f".x{left:.0f}.y{top:.0f}.jpg"))
    return names


def _write_image(sources: SourceLocator, region: SearchedRegion, path: Path) -> None:
    pixels = sources.load_pixels(region.frame.row)  # raises InputError if the image has been replaced
    if region.is_whole_file:
        shutil.copyfile(sources.find_file(region.frame.row), path)
    else:
        left, top, right, bottom = map(round, region.box)
        path.write_bytes(encode_jpeg(pixels[top:bottom, left:right], 97))
