"""Cross-validation folds: groups of images or, if too few have labels, strips of each image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgecount.adaptation.sampling import Scene

_MAX_FOLDS = 5
_MIN_SOURCES = 3
_STRIP_COUNT = 4


@dataclass(frozen=True)
class Folds:
    """Assigns each point of each scene to a fold.

    Attributes:
        is_spatial: The folds are strips of the images, not whole images.
        first_folds: For each scene, the fold of its first strip.
        axes: For each scene, the axis along which it is cut.
        cuts_px: For each scene, the ascending borders between its strips. Empty if it is not cut.
    """

    count: int
    is_spatial: bool
    first_folds: Sequence[int]
    axes: Sequence[int]
    cuts_px: Sequence[NDArray[np.float64]]

    def assign(self, scene_index: int, xy: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the fold of each of the (N, 2) points, in network pixels."""
        strips = np.searchsorted(self.cuts_px[scene_index], xy[:, self.axes[scene_index]])
        return np.asarray((self.first_folds[scene_index] + strips) % self.count, np.intp)


def assign_folds(scenes: Sequence[Scene]) -> Folds:
    """Return folds with similar numbers of the labels that are in sampled windows."""
    labels_xy = [scene.labels.xy[scene.get_point_weights(scene.labels.xy) > 0] for scene in scenes]
    sources = np.unique([scene.example.source for scene in scenes], return_inverse=True)[1]
    label_counts = np.bincount(sources, list(map(len, labels_xy)))
    is_spatial = np.count_nonzero(label_counts) < _MIN_SOURCES
    fold_count = _STRIP_COUNT if is_spatial else min(_MAX_FOLDS, int(np.count_nonzero(label_counts)))
    source_folds = np.zeros(len(label_counts), int)
    fold_sizes = np.zeros(fold_count)
    for rank, source in enumerate(np.argsort(-label_counts, kind="stable")):
        source_folds[source] = fold_sizes.argmin() if label_counts[source] else rank % fold_count
        fold_sizes[source_folds[source]] += label_counts[source]
    axes, cuts_px = [0] * len(scenes), [np.empty(0)] * len(scenes)
    for index, xy in enumerate(labels_xy):
        if is_spatial and len(xy) > 1:
            axes[index] = int(np.ptp(xy, axis=0).argmax())
            positions = np.sort(xy[:, axes[index]])
            ranks = np.unique((np.arange(1, fold_count) * len(xy) // fold_count).clip(1))
            cuts_px[index] = (positions[ranks - 1] + positions[ranks]) / 2
    first_folds = np.arange(len(scenes)) if is_spatial else source_folds[sources]
    return Folds(fold_count, bool(is_spatial), first_folds.tolist(), axes, cuts_px)
