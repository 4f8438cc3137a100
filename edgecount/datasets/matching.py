"""Discovery of label files, matching of their labels to images, and conversion to `Detections`."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain, takewhile
from pathlib import Path, PureWindowsPath

import numpy as np

from edgecount.datasets.label_file import ImageLabels, LabelFile
from edgecount.datasets.readers import read_csv_labels, read_json_labels, read_xml_labels
from edgecount.datasets.yolo import find_yolo_config, read_yolo_labels
from edgecount.media import IMAGE_SUFFIXES, iter_input_files
from edgecount.structures import Detections
from edgecount.utils import InputError, UnknownTableError

logger = logging.getLogger(__name__)

_MAX_REPORTED_ERRORS = 50
_MAX_MISSING_NOTES = 5
_EDGE_TOLERANCE_PX = 1.0
_RUN_MARKERS = ("flight.db", "best.pt", "last.pt")  # CSV files beside these are outputs, not labels
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")  # Label Studio adds it to a file name
_CVAT_FRAME_STEM = re.compile(r"frame_(\d{6,})")  # CVAT's name for a frame of a video
_REVIEW_EXPORT_NAMES = ("edgecount-labels.json", "edgecount-train.json", "edgecount-val.json")


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _sanitize_stem(stem: str) -> str:
    """Return the stem as Label Studio stores an upload: with underscores for spaces, and no other punctuation."""
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


class ImageIndex:
    """Finds images by names that may have another machine's directories, another case, and another suffix or none.

    Args:
        originals: Maps files that are copies to their originals. A name that matches both refers to the original.
    """

    def __init__(
        self, images: Sequence[Path], videos: Sequence[Path] = (), originals: Mapping[Path, Path] | None = None
    ) -> None:
        self._videos = videos
        self._originals = originals or {}
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._images_by_stem[_fold_name(image.stem)].append(image)

    def has_stem(self, stem: str) -> bool:
        return bool(self._find_by_stem(_fold_name(stem)))

    def _find_by_stem(self, stem: str) -> list[Path]:
        if stem in self._images_by_stem or not _UPLOAD_PREFIX.match(stem):
            return self._images_by_stem.get(stem, [])
        stem = _UPLOAD_PREFIX.sub("", stem)
        return self._images_by_stem.get(stem) or self._images_by_sanitized_stem.get(stem, [])

    @cached_property
    def _images_by_sanitized_stem(self) -> dict[str, list[Path]]:
        images_by_stem: dict[str, list[Path]] = defaultdict(list)
        for stem, images in self._images_by_stem.items():
            images_by_stem[_sanitize_stem(stem)] += images
        return images_by_stem

    def find_image(self, name: str, label_file: Path) -> Path | None:
        """Return the image that `name` refers to, `video#index` for a video frame, or None if there is no match.

        Raises:
            InputError: Several files match equally well.
        """
        video_name, _, frame_index = name.rpartition("#")
        if frame_index.isdigit() and self._videos:
            file_name = PureWindowsPath(_fold_name(video_name)).name
            videos = [path for path in self._videos if not video_name or _fold_name(path.name) == file_name]
            if len(videos := self._drop_copies(videos)) > 1:
                remedy = "name its video in an image column"
                raise InputError(f"frame {frame_index} could be in {videos[0]} or {videos[1]}; {remedy}")
            return Path(f"{videos[0]}#{frame_index}") if videos else None
        if frame_index.isdecimal() and not self.has_stem(name):
            name = f"frame_{int(frame_index):06d}"
        query = PureWindowsPath(_fold_name(name))  # splits at both slashes and backslashes
        stem = query.stem if query.suffix in IMAGE_SUFFIXES else query.name
        candidates = self._find_by_stem(stem)
        if not candidates and self._videos and (match := _CVAT_FRAME_STEM.fullmatch(stem)):
            return self.find_image(f"#{int(match[1])}", label_file)
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        label_parts = [_fold_name(part) for part in label_file.parent.parts]
        yolo_image_parts = ["images" if part == "labels" else part for part in label_parts]

        def rank_candidate(image: Path) -> tuple[bool, int, int, int, bool]:
            parts = [_fold_name(part) for part in image.parent.parts]
            return (
                parts == [*label_parts, *query.parent.parts],  # the exact path, relative to the label file
                _count_common_prefix(parts[::-1], query.parent.parts[::-1]),
                _count_common_prefix(parts, yolo_image_parts),
                sum(part in _fold_name(label_file.stem) for part in parts[-2:]),  # val/ for instances_val.json
                _fold_name(image.suffix) == query.suffix,
            )

        best_rank = max(map(rank_candidate, candidates))
        best, *ties = self._drop_copies([image for image in candidates if rank_candidate(image) == best_rank])
        if ties:
            raise InputError(f"{name} could be {best} or {ties[0]}; include its directory in the name")
        return best

    def _drop_copies(self, paths: Sequence[Path]) -> list[Path]:
        """Keep one path of each set of copies: the original, if it is among `paths`."""
        copies_first = sorted(paths, key=lambda path: path not in self._originals)
        return list({self._originals.get(path, path): path for path in copies_first}.values())


def iter_label_files(root: Path, index: ImageIndex, notes: list[str]) -> Iterator[LabelFile]:
    """Read the label files below the directory `root`, or the single file `root`.

    Args:
        index: A `.txt` file is read as YOLO only if an image here has its stem.
        notes: Gets the readers' notes, and one entry for each table that has no label columns.

    Raises:
        InputError: A file cannot be parsed. Errors in single labels go to `LabelFile.errors` instead.
    """
    # YOLO stores the labels of images/ or images/val/ in a parallel labels/ tree.
    yolo_root = Path(*root.parts[:-2], *("labels" if part == "images" else part for part in root.parts[-2:]))
    get_yolo_config = cache(find_yolo_config)
    directories = filter(Path.is_dir, dict.fromkeys((root, yolo_root)))
    for path in chain.from_iterable(map(iter_input_files, directories)) if root.is_dir() else [root]:
        suffix = path.suffix.lower()
        file = None
        if suffix in (".csv", ".tsv"):
            if path == root or not any((path.parent / marker).exists() for marker in _RUN_MARKERS):
                try:
                    file = read_csv_labels(path)
                except UnknownTableError as error:
                    notes.append(f"Passed over {error}")
        elif suffix in (".json", ".pnt"):
            file = read_json_labels(path, accept_results=path == root)
        elif suffix == ".xml":
            file = read_xml_labels(path)
        elif suffix == ".txt" and index.has_stem(path.stem):
            file = read_yolo_labels(path, get_yolo_config(path.parent))
        if file:
            logger.debug("Read %s as %s, with labels for %d images", path, file.format, len(file.labels_by_image))
            notes += file.notes
            yield file


def match_labels_to_images(
    files: Sequence[LabelFile], index: ImageIndex, errors: list[str], notes: list[str]
) -> dict[Path, list[tuple[LabelFile, ImageLabels]]]:
    """Group the files' labels by image path. Ambiguous names are added to `errors`, and missing images to `notes`."""
    matches = defaultdict(list)
    missing_notes = []
    for file in files:
        for name, image_labels in file.labels_by_image.items():
            location = f"{file.path}, {image_labels.labels[0].location}" if image_labels.labels else file.path
            try:
                # An image and its sidecar are renamed together, which leaves the name inside the sidecar stale.
                image = index.find_image(file.path.stem, file.path) if file.is_sidecar else None
                if image := image or index.find_image(name, file.path):
                    matches[image].append((file, image_labels))
                else:
                    missing_notes.append(f"{location}: no image named {name}; its labels are left out")
            except InputError as error:
                errors.append(f"{location}: {error}")
    notes += missing_notes[:_MAX_MISSING_NOTES]
    if len(missing_notes) > _MAX_MISSING_NOTES:
        notes.append(f"and {len(missing_notes) - _MAX_MISSING_NOTES} more images that are labelled but absent")
    return matches


class LabelSet:
    """The label files below a directory, or one file, matched to the images of `index`.

    Attributes:
        errors: Invalid labels and ambiguous names, which the caller passes to `raise_label_errors`.
        species: The sorted species names. Names that differ only in case are one species.

    Raises:
        InputError: A file cannot be parsed, or no image has labels. The message then calls the images `description`.
    """

    def __init__(self, root: Path, index: ImageIndex, description: str) -> None:
        self.notes: list[str] = []
        self.files = list(iter_label_files(Path(os.path.abspath(root)), index, self.notes))
        self.errors = [error for file in self.files for error in file.errors]
        self.matches = match_labels_to_images(self.files, index, self.errors, self.notes)
        if not self.matches:
            raise_label_errors(self.errors or [f"{root}: no labels for {description}; see docs/labels.md", *self.notes])
        names = {label.species for _, image_labels in chain(*self.matches.values()) for label in image_labels.labels}
        sorted_names = sorted(names, key=lambda name: (name.casefold(), name))
        self.species = tuple({name.casefold(): name for name in sorted_names}.values())

    def convert_labels(self, image_labels: ImageLabels) -> Detections:
        """Return the labels in the units of their file, with indices into `species`."""
        indices = {name.casefold(): index for index, name in enumerate(self.species)}
        return Detections.from_arrays(
            [label.xy for label in image_labels.labels],
            np.reshape([label.wh for label in image_labels.labels], (-1, 2)),
            score=np.nan_to_num([label.score for label in image_labels.labels], nan=1.0),
            species=[indices[label.species.casefold()] for label in image_labels.labels],
        )

    def merge_labels(self, key: Path, image: Path, size_wh: tuple[int, int], errors: list[str]) -> Detections:
        """Return the labels at `key` from all files, in pixels of `image`. Those outside it are added to `errors`.

        Raises:
            InputError: Two files label the same species, or a file declares another image size.
        """
        matches = self.matches.get(key, [])
        exports = [file.path for file, _ in matches if file.path.name in _REVIEW_EXPORT_NAMES]
        other_paths = [file.path for file, image_labels in matches if image_labels.labels and file.path not in exports]
        if exports and other_paths:  # an export has all species, so the files overlap whatever the species names
            raise InputError(f"{image.name} is labelled in both {other_paths[0]} and {exports[0]}; keep one of them")
        paths_by_species: dict[int, Path] = {}
        detections_by_file = []
        for file, image_labels in matches:
            if (declared_wh := image_labels.declared_size_wh) not in (None, size_wh):
                cause = "was the image rotated" if declared_wh == size_wh[::-1] else "were the images resized"
                mismatch = f"declares {image.name} as {declared_wh} px, but it is {size_wh}"
                raise InputError(f"{file.path}: {mismatch}; {cause}?")
            detections = self.convert_labels(image_labels).scale_coordinates(size_wh if file.is_normalized else 1)
            for species_index in np.unique(detections.species):
                if (first_path := paths_by_species.setdefault(species_index, file.path)) != file.path:
                    raise InputError(f"{image.name} is labelled in both {first_path} and {file.path}; keep one of them")
            is_outside = (detections.xy < -_EDGE_TOLERANCE_PX) | (detections.xy > np.add(size_wh, _EDGE_TOLERANCE_PX))
            for row, axis in np.argwhere(is_outside):
                label = image_labels.labels[row]
                hint = "YOLO coordinates range from 0 to 1" if file.format == "YOLO" else "were the images resized?"
                cause = f"is outside {image.name} ({size_wh[axis]} px {('wide', 'high')[axis]}); {hint}"
                errors.append(f"{file.path}, {label.location}: {'xy'[axis]} = {label.xy[axis]:g} {cause}")
            detections.xy.clip(0, np.subtract(size_wh, 1e-3), out=detections.xy)
            detections_by_file.append(detections)
        return Detections.concatenate(detections_by_file)


def raise_label_errors(errors: Sequence[str]) -> None:
    """Raise one InputError with a line per error, if there are any."""
    if len(errors) > _MAX_REPORTED_ERRORS:
        errors = [*errors[:_MAX_REPORTED_ERRORS], f"and {len(errors) - _MAX_REPORTED_ERRORS} more"]
    if errors:
        raise InputError("\n".join(errors))
