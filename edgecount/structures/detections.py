"""The array-backed type that every decoder returns and every later stage reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Detections:
    """N animals in one image, as parallel NumPy arrays. Labels use the same type.

    Coordinates are in pixels of the input image, with x to the right and y down. The top-left pixel covers (0, 0) to
    (1, 1). `len(detections)` is the count. A boolean mask, index array or slice selects a subset, as in
    `detections[detections.score > 0.8]` or `detections[detections.species_names == "penguin"]`.

    Attributes:
        xy: (N, 2) centres.
        wh: (N, 2) box widths and heights. NaN where the model or label gives only a point.
        score: (N,) confidence from 0 to 1. For a density model, the density mass of the point, at most 1.
        species: (N,) integer class indices into the model's or the dataset's species.
        class_names: The names that `species` indexes. `Detector.detect` sets them; otherwise they may be empty.
    """

    xy: NDArray[np.float64]
    wh: NDArray[np.float64]
    score: NDArray[np.float64]
    species: NDArray[np.int64]
    class_names: tuple[str, ...] = ()

    @classmethod
    def from_arrays(
        cls, xy: ArrayLike = (), wh: ArrayLike = np.nan, score: ArrayLike = 1.0, species: ArrayLike = 0
    ) -> Detections:
        """Build detections from array-likes. `wh`, `score` and `species` are broadcast to the length of `xy`."""
        xy = np.asarray(xy, np.float64).reshape(-1, 2)
        wh = np.full(xy.shape, wh, np.float64)
        return cls(xy, wh, np.full(len(xy), score, np.float64), np.full(len(xy), species, np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """Join detections whose `species` index the same classes."""
        if not parts:
            return cls.from_arrays()
        return cls(
            np.concatenate([part.xy for part in parts]),
            np.concatenate([part.wh for part in parts]),
            np.concatenate([part.score for part in parts]),
            np.concatenate([part.species for part in parts]),
            parts[0].class_names,
        )

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Any) -> Detections:
        return Detections(self.xy[index], self.wh[index], self.score[index], self.species[index], self.class_names)

    @property
    def xyxy(self) -> NDArray[np.float64]:
        """(N, 4) boxes as left, top, right, bottom. NaN for points."""
        return np.hstack([self.xy - self.wh / 2, self.xy + self.wh / 2])

    @property
    def species_names(self) -> NDArray[np.str_]:
        """(N,) the species name of each detection."""
        return np.array(self.class_names, np.str_)[self.species]

    def count_by_species(self) -> dict[str, int]:
        """Return the number of detections for each of `class_names`, including zeros."""
        return {name: int((self.species == index).sum()) for index, name in enumerate(self.class_names)}

    def scale_coordinates(self, factor_xy: ArrayLike) -> Detections:
        """Return a copy with `xy` and `wh` multiplied by a scalar or by one factor per axis."""
        factor = np.asarray(factor_xy, np.float64)
        return replace(self, xy=self.xy * factor, wh=self.wh * factor)

    def select_within(self, xyxy: Sequence[float]) -> Detections:
        """Return the detections centred in a half-open rectangle, so that adjacent rectangles have none in common."""
        x, y = self.xy.T
        return self[(x >= xyxy[0]) & (y >= xyxy[1]) & (x < xyxy[2]) & (y < xyxy[3])]


def box_iou(first_xyxy: NDArray[np.float64], second_xyxy: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the element-wise intersection over union of two (..., 4) arrays of boxes, which are broadcast."""
    top_left = np.maximum(first_xyxy[..., :2], second_xyxy[..., :2])
    intersection = (np.minimum(first_xyxy[..., 2:], second_xyxy[..., 2:]) - top_left).clip(0).prod(axis=-1)
    first_area = (first_xyxy[..., 2:] - first_xyxy[..., :2]).prod(axis=-1)
    second_area = (second_xyxy[..., 2:] - second_xyxy[..., :2]).prod(axis=-1)
    return np.asarray(intersection / np.maximum(first_area + second_area - intersection, 1e-9))
