"""Reading a directory of images and label files, in any supported format and layout."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgecount.datasets.duplicates import find_duplicates
from edgecount.datasets.matching import ImageIndex, LabelSet, raise_label_errors
from edgecount.media import find_images, read_image_size
from edgecount.structures import Detections
from edgecount.utils import InputError

_SPLIT_PATTERNS = {"train": r"train(ing)?", "val": r"val(id(ation)?)?", "test": r"test(ing)?"}


@dataclass(frozen=True)
class LabelledImage:
    """An exhaustively labelled image: everything without a label is background."""

    path: Path
    size_wh: tuple[int, int]  # after EXIF orientation
    labels: Detections  # in pixels of the oriented image
    has_label_entry: bool = True  # False if the image is empty only because no annotation refers to it


@dataclass
class LabelledDirectory:
    """The images by split: "train", "val", "test", or None if no directory or file name indicates one."""

    species: tuple[str, ...]
    splits: dict[str | None, list[LabelledImage]]
    notes: list[str]

    @property
    def no_entry_image_count(self) -> int:
        """The number of images that have no label entry, and are therefore treated as empty."""
        return sum(not image.has_label_entry for images in self.splits.values() for image in images)


def read_labelled_directory(directory: Path, keep_duplicates: bool = False) -> LabelledDirectory:
    """Read the labels and sizes of all labelled images. Duplicate labels are removed unless `keep_duplicates`.

    Raises:
        InputError: The directory is missing, has no labels, or has invalid labels, which are all listed.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    directory = Path(os.path.abspath(directory))
    paths = find_images([directory])
    label_set = LabelSet(directory, ImageIndex(paths), "its images")
    files = label_set.files
    matches = label_set.matches
    result = LabelledDirectory(label_set.species, defaultdict(list), label_set.notes)
    # An unlisted image has no animals if a format that omits empty images labels its siblings, or if it is below such a
    # table and in no split. Otherwise it is unlabelled.
    table_directories = {file.path.parent for file in files if file.omits_empty_images and not file.is_sidecar}
    covered_directories = {path.parent for path in matches if any(file.omits_empty_images for file, _ in matches[path])}
    unlabelled = []
    for path in paths:
        image_matches = matches.get(path, [])
        file_stems = [file.path.stem for file, _ in image_matches if not file.is_sidecar]
        split = infer_split_name([*path.relative_to(directory).parent.parts, *file_stems])
        images = result.splits[split]
        is_covered = path.parent in covered_directories or (not split and table_directories & set(path.parents))
        if not (image_matches or is_covered):
            unlabelled.append(path)
            continue
        try:
            size_wh = read_image_size(path)
            labels = label_set.merge_labels(path, path, size_wh, label_set.errors)
            has_entry = any(entry.labels or not file.lists_unannotated_images for file, entry in image_matches)
            images.append(LabelledImage(path, size_wh, labels, has_entry))
        except InputError as error:
            label_set.errors.append(str(error))
    raise_label_errors(label_set.errors)

    if not keep_duplicates:
        labels_by_path = {image.path: image.labels for images in result.splits.values() for image in images}
        duplicate_masks = find_duplicates(labels_by_path, result.notes)
        for images in result.splits.values():
            images[:] = [replace(image, labels=image.labels[~duplicate_masks[image.path]]) for image in images]

    format_counts = Counter(file.format for file in files)
    result.notes.insert(0, "Label files: " + ", ".join(f"{count} {name}" for name, count in format_counts.items()))
    used_images = [image for images in result.splits.values() for image in images]
    if no_entry_paths := [image.path for image in used_images if not image.has_label_entry]:
        result.notes.append(
            f"{len(no_entry_paths):,} of {len(used_images):,} images have no label entry, and are treated as empty, "
            f"such as {no_entry_paths[0].relative_to(directory)}"
        )
    if unlabelled:
        result.notes.append(f"{len(unlabelled)} images have no label file and are left out, such as {unlabelled[0]}")
    return result


def infer_split_name(names: Sequence[str]) -> str | None:
    """Return "train", "val" or "test" from the first name that indicates exactly one, as `valid` and `train2017` do."""
    for name in names:
        words = re.findall(r"[a-z]+", name.lower())
        splits = {split for split, pattern in _SPLIT_PATTERNS.items() for word in words if re.fullmatch(pattern, word)}
        if len(splits) == 1:
            return splits.pop()
    return None
