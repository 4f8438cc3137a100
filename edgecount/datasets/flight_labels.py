"""Manual or third-party labels for the frames of a flight, which replace a model's detections."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from edgecount.datasets.duplicates import find_duplicates
from edgecount.datasets.label_file import UNNAMED_SPECIES
from edgecount.datasets.matching import ImageIndex, LabelSet, raise_label_errors
from edgecount.structures import Detections, Frame
from edgecount.utils import InputError

_MIN_REGULAR_GAP_FRACTION = 0.8


class FlightLabels(LabelSet):
    """Reads a label file or directory. The photos' labels are validated here, before the replay starts.

    Args:
        originals: Maps files that are copies to their originals, as for `ImageIndex`.
        animal_px: The animal size, if known, for the detection of duplicate points.

    Attributes:
        species: The names that the detections' `species` index.
        has_scores: Some label has a score below 1, so the labels are a model's predictions.
        notes: Warnings about skipped tables, missing images and duplicates.
        label_counts: By photo or video: its labels, plus 1 per listed frame, so that an empty frame counts too.

    Raises:
        InputError: `path` is missing, has no labels for these frames, or has invalid labels, which are all listed.
    """

    def __init__(
        self,
        path: Path,
        photos: Sequence[Frame],
        videos: Sequence[Path],
        originals: Mapping[Path, Path] | None = None,
        animal_px: float | None = None,
    ) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        super().__init__(path, ImageIndex([photo.path for photo in photos], videos, originals), "the flight's frames")
        self.path = path
        self.species = self.species or (UNNAMED_SPECIES,)
        self._omits_empty_images = any(file.omits_empty_images for file in self.files)
        labels: dict[Path, Detections] = {}
        for photo in photos:
            try:
                if any(photo.size_wh):
                    labels[photo.path] = self.merge_labels(photo.path, photo.path, photo.size_wh, self.errors)
            except InputError as error:
                self.errors.append(str(error))
        raise_label_errors(self.errors)
        self.label_counts: Counter[Path] = Counter()
        photo_paths = {photo.path for photo in photos}
        for key, matches in self.matches.items():
            file_path = key if key in photo_paths else Path(str(key).rpartition("#")[0])
            self.label_counts[file_path] += 1 + sum(len(image_labels.labels) for _, image_labels in matches)
            if key not in photo_paths:  # a video frame, whose bounds are checked when it is decoded
                labels[key] = Detections.concatenate([self.convert_labels(image_labels) for _, image_labels in matches])
        self.has_scores = any((frame_labels.score < 1).any() for frame_labels in labels.values())
        orders = {key: np.argsort(-frame_labels.score, kind="stable") for key, frame_labels in labels.items()}
        masks = find_duplicates({key: labels[key][order] for key, order in orders.items()}, self.notes, animal_px)
        self._duplicate_masks = {key: mask[np.argsort(orders[key])] for key, mask in masks.items()}
        self._frame_grids: dict[Path, tuple[int, int]] = {}
        if self.has_scores:
            self.notes.append(f"{path} has scores, so its rows are counted as a model's detections, and not as labels")
            self._frame_grids = _infer_frame_grids(self.matches.keys() - photo_paths)

    def compute_sha256(self) -> str:
        """Return the hex digest of the label files' contents."""
        digest = hashlib.sha256()
        for path in sorted(file.path for file in self.files):
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def is_labelled(self, frame: Frame) -> bool:
        """Return True if the labels of `frame` are known, even if empty.

        A video frame must be listed for that, unless the labels are the predictions for every n-th frame.
        """
        if frame.video_index is not None and frame.path in self._frame_grids:
            first_index, step = self._frame_grids[frame.path]
            if (frame.video_index - first_index) % step == 0:
                return True
        return _get_frame_key(frame) in self.matches or (self._omits_empty_images and frame.video_index is None)

    def get_detections(self, frame: Frame) -> Detections:
        """Return the frame's labels in pixels, without duplicates. Raise InputError if one is outside the frame."""
        errors: list[str] = []
        labels = self.merge_labels(_get_frame_key(frame), frame.path, frame.size_wh, errors)
        raise_label_errors(errors)
        return labels[~self._duplicate_masks[_get_frame_key(frame)]] if len(labels) else labels


def _infer_frame_grids(frame_keys: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """Return the first frame index and the step of each video whose listed frames are mostly evenly spaced.

    Predictions omit the frames without a detection, and those frames are evidence against the false positives.
    """
    indices_by_video = defaultdict(list)
    for key in frame_keys:
        video, _, index = str(key).rpartition("#")
        indices_by_video[Path(video)].append(int(index))
    grids = {}
    for video_path, indices in indices_by_video.items():
        gaps = np.diff(np.unique(indices))
        if len(gaps) > 1 and (gaps == (step := int(np.gcd.reduce(gaps)))).mean() >= _MIN_REGULAR_GAP_FRACTION:
            grids[video_path] = min(indices), step
    return grids


def _get_frame_key(frame: Frame) -> Path:
    return frame.path if frame.video_index is None else Path(f"{frame.path}#{frame.video_index}")
