"""The training data of an adaptation: images with positives, hard negatives and exhaustively labelled regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgecount.structures import Detections, RgbImage


@dataclass(frozen=True)
class Example:
    """One image or video frame. Coordinates are in pixels of the EXIF-oriented image.

    Attributes:
        name: Identifies the image to the user.
        source: Equal for images that may show the same animals. They are in the same cross-validation fold.
        searched_xyxy: The regions in which everything without a label is background. Elsewhere it is unknown.
        rejected_xy: (N, 2) detections that a reviewer rejected.
        animal_px: The animal length in this image, if it is known for each image.
        zoom: The factor that resizes its animals to the length `ExampleSet.animal_px`.
        path: The image file; None for a video frame or a window of an orthomosaic.
    """

    name: str
    source: str
    size_wh: tuple[int, int]
    load_pixels: Callable[[], RgbImage]
    labels: Detections = field(default_factory=Detections.from_arrays)
    searched_xyxy: Sequence[Sequence[float]] = ()
    rejected_xy: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 2)))
    animal_px: float | None = None
    zoom: float = 1.0
    path: Path | None = None

    def is_searched(self, xy: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return an (N,) mask of the points in an exhaustively labelled region."""
        return find_containing_boxes(xy.clip(0, np.subtract(self.size_wh, 0.01)), self.searched_xyxy) >= 0


@dataclass(frozen=True)
class ExampleSet:
    """Everything that an adaptation reads.

    Attributes:
        species: The names that `labels.species` indexes. Each has at least one label.
        labelled: The images to train on.
        unlabelled: Other images, among which the most uncertain ones are suggested for labelling.
        animal_px: The animal length in pixels.
        animal_m: The animal length in metres, if known.
        notes: For the user: what the reader found, assumed or skipped.
    """

    species: tuple[str, ...]
    labelled: Sequence[Example]
    unlabelled: Sequence[Example]
    animal_px: float
    animal_m: float | None = None
    notes: Sequence[str] = ()


def find_containing_boxes(xy: NDArray[np.float64], boxes_xyxy: Sequence[ArrayLike]) -> NDArray[np.intp]:
    """Return for each of the (N, 2) points the index of the first half-open box that contains it, or -1."""
    indices = np.full(len(xy), -1, np.intp)
    x, y = np.ascontiguousarray(xy.T)
    for index, (left, top, right, bottom) in reversed(list(enumerate(np.reshape(np.array(boxes_xyxy), (-1, 4))))):
        indices[(x >= left) & (y >= top) & (x < right) & (y < bottom)] = index
    return indices
