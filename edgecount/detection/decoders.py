"""Conversion of a network's raw output to `Detections`, with one decoder for each model family.

Importing SciPy takes longer than detecting in a 4K frame, so the decoders import it on first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgecount.detection.nms import SEAM_IOU_THRESHOLD, apply_nms, apply_oriented_nms, merge_truncated_boxes
from edgecount.detection.tiling import Tile
from edgecount.inference import ModelFamily
from edgecount.structures import Detections

CandidatesT = TypeVar("CandidatesT")

_NEIGHBOURS_DY_DX = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1))
_MAX_SUBPIXEL_OFFSET = 0.45  # keeps a peak in its cell, and therefore in its tile's interior

_MIN_DENSITY_THRESHOLD = 1e-9


class Decoder(ABC, Generic[CandidatesT]):
    """Postprocessing for one model family. Code that depends on the family reads the class attributes.

    Args:
        thresholds: One per species; see `ModelInfo.thresholds`.
        margin_px: The tiles' margin, in network pixels.
        nms_iou: See `ModelInfo.nms_iou`.
    """

    has_scores = True  # detections have a confidence, so a higher threshold selects a subset of them
    has_boxes = False

    def __init__(self, thresholds: Sequence[float], margin_px: int = 0, nms_iou: float | None = None) -> None:
        self._thresholds = np.asarray(thresholds, np.float64)
        self._margin_px = margin_px
        self._nms_iou = SEAM_IOU_THRESHOLD if nms_iou is None else nms_iou

    @abstractmethod
    def extract_candidates(self, output: NDArray[np.float32], tile: Tile, /) -> CandidatesT:
        """Reduce one tile's output to candidates, in pixels of the resized image. Thread-safe."""

    @abstractmethod
    def merge_candidates(self, candidates: Sequence[CandidatesT], /) -> Detections:
        """Combine the candidates of all tiles of an image, in pixels of the resized image."""


class HeatmapDecoder(Decoder[Detections]):
    """Decodes (species, H, W) logits. Each local maximum above its species' threshold is one animal."""

    def extract_candidates(self, logits: NDArray[np.float32], tile: Tile) -> Detections:
        peaks_by_species = []
        for species, (heatmap, threshold) in enumerate(zip(logits, self._thresholds, strict=True)):
            rows, columns = find_local_maxima(heatmap, _compute_logit(threshold))
            if len(logits) > 1:  # a peak counts only for the species with the highest logit
                is_top_species = logits[:, rows, columns].argmax(axis=0) == species
                rows, columns = rows[is_top_species], columns[is_top_species]
            peaks_by_species.append(_convert_peaks(heatmap, rows, columns, species, tile))
        return Detections.concatenate(peaks_by_species)

    def merge_candidates(self, candidates: Sequence[Detections]) -> Detections:
        return Detections.concatenate(candidates)


class ClassifiedHeatmapDecoder(HeatmapDecoder):
    """Decodes (1 + classes, H, W): the logits of one heat map for all species, and the class logits of each cell.

    A class after the last species is not counted.
    """

    def extract_candidates(self, logits: NDArray[np.float32], tile: Tile) -> Detections:
        rows, columns = find_local_maxima(logits[0], _compute_logit(self._thresholds.min()))
        peaks = _convert_peaks(logits[0], rows, columns, logits[1:, rows, columns].argmax(axis=0), tile)
        return peaks[peaks.score >= np.append(self._thresholds, np.inf)[peaks.species]]


def _compute_logit(probability: float) -> np.float32:
    return np.float32(np.log(probability / (1 - probability)))


def _convert_peaks(
    heatmap: NDArray[np.float32], rows: NDArray[np.intp], columns: NDArray[np.intp], species: ArrayLike, tile: Tile
) -> Detections:
    """Return the peaks that are in the tile's interior, at their subpixel positions in the resized image."""
    stride = tile.size_wh[0] / heatmap.shape[1]
    cell_xy = np.column_stack([columns, rows]) + 0.5
    xy = (cell_xy + _fit_peak_offsets(heatmap, rows, columns)) * stride + tile.xyxy[:2]
    score = 1 / (1 + np.exp(-heatmap[rows, columns].astype(np.float64)))
    return Detections.from_arrays(xy, score=score, species=species).select_within(tile.interior_xyxy)


def find_local_maxima(heatmap: NDArray[np.float32], threshold: np.float32) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows and columns of the 3×3 maxima at or above `threshold`.

    Of equal neighbours, which are common in INT8, the first in row-major order is the maximum.
    """
    width = heatmap.shape[1]
    indices = np.flatnonzero(heatmap >= threshold)  # few cells pass, so only those are compared
    values = heatmap.take(indices)
    columns = indices % width
    for dy, dx in _NEIGHBOURS_DY_DX:
        neighbours = indices + (dy * width + dx)
        neighbour_values = heatmap.take(neighbours, mode="clip")
        is_maximum = values > neighbour_values if (dy, dx) < (0, 0) else values >= neighbour_values
        is_maximum |= (neighbours < 0) | (neighbours >= heatmap.size) | (columns < -dx) | (columns >= width - dx)
        remaining = np.flatnonzero(is_maximum)
        indices, values, columns = indices.take(remaining), values.take(remaining), columns.take(remaining)
    return indices // width, columns


def _fit_peak_offsets(heatmap: NDArray[np.float32], y: NDArray[np.intp], x: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return (N, 2) xy offsets, in cells, to the vertex of a parabola through each peak and its neighbours."""
    height, width = heatmap.shape
    peak = heatmap[y, x].astype(np.float64)[:, None]
    before = np.column_stack([heatmap[y, np.maximum(x - 1, 0)], heatmap[np.maximum(y - 1, 0), x]])
    after = np.column_stack([heatmap[y, np.minimum(x + 1, width - 1)], heatmap[np.minimum(y + 1, height - 1), x]])
    offsets = (after - before) / 2 / np.maximum(2 * peak - before - after, 1e-6)
    return np.asarray(offsets.clip(-_MAX_SUBPIXEL_OFFSET, _MAX_SUBPIXEL_OFFSET))


@dataclass(frozen=True)
class DensityCells:
    """One species' cells at or above its threshold, in one tile's interior."""

    xy: NDArray[np.float64]  # (N, 2) cell centres
    mass: NDArray[np.float32]  # (N,) in animals
    peaks_xy: NDArray[np.float64]  # (M, 2) local maxima


class DensityDecoder(Decoder[list[DensityCells]]):
    """Decodes (species, H, W) densities in animals per cell. A cell below its species' threshold is background.

    The count is the integral of the density map, and points are sampled to match it.
    """

    has_scores = False

    def extract_candidates(self, density: NDArray[np.float32], tile: Tile) -> list[DensityCells]:
        stride = tile.size_wh[0] // density.shape[2]
        left, top, right, bottom = tile.interior_xyxy

        def select_interior(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> tuple[NDArray[np.float64], ...]:
            corners_xy = np.column_stack([columns, rows]) * stride + tile.xyxy[:2]
            is_interior = ((corners_xy >= (left, top)) & (corners_xy < (right, bottom))).all(axis=1)
            # The image may end inside its last cell.
            return np.minimum(corners_xy[is_interior] + stride / 2, (right - 0.5, bottom - 0.5)), is_interior

        cells_by_species = []
        thresholds = np.maximum(self._thresholds, _MIN_DENSITY_THRESHOLD).astype(np.float32)
        for density_map, threshold in zip(density, thresholds, strict=True):
            rows, columns = np.nonzero(density_map >= threshold)
            xy, is_interior = select_interior(rows, columns)
            peaks_xy, _ = select_interior(*find_local_maxima(density_map, threshold))
            cells_by_species.append(DensityCells(xy, density_map[rows, columns][is_interior], peaks_xy))
        return cells_by_species

    def merge_candidates(self, candidates: Sequence[list[DensityCells]]) -> Detections:
        points_by_species = []
        for species, cells_by_tile in enumerate(zip(*candidates, strict=True)):
            xy, score = sample_density_points(
                np.concatenate([cells.xy for cells in cells_by_tile]),
                np.concatenate([cells.mass for cells in cells_by_tile], dtype=np.float64),
                np.concatenate([cells.peaks_xy for cells in cells_by_tile]),
            )
            points_by_species.append(Detections.from_arrays(xy, score=score, species=species))
        return Detections.concatenate(points_by_species)


def sample_density_points(
    cell_xy: NDArray[np.float64], cell_mass: NDArray[np.float64], peaks_xy: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Convert a density to points, deterministically.

    The cells nearest to one peak form a blob. The rounded total mass is apportioned to the blobs by the largest
    remainder method, and each blob's points are distributed along its principal axis.

    Returns:
        (N, 2) points, where N is the rounded total mass, and (N,) the mass per point, clipped to 1.
    """
    from scipy.spatial import cKDTree

    point_count = round(float(cell_mass.sum()))
    if point_count == 0:
        return np.empty((0, 2)), np.empty(0)
    if len(peaks_xy) == 0:  # the maximum is in the padding outside the image
        peaks_xy = cell_xy[[cell_mass.argmax()]]
    cell_blobs = cKDTree(peaks_xy).query(cell_xy)[1]

    def integrate_blobs(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.bincount(cell_blobs, values * cell_mass, len(peaks_xy)), np.float64)

    blob_mass = integrate_blobs(np.ones(1))
    blob_counts = np.floor(blob_mass).astype(np.int64)
    blob_counts[np.argsort(blob_counts - blob_mass, kind="stable")[: point_count - blob_counts.sum()]] += 1

    centroids = np.column_stack([integrate_blobs(axis) for axis in cell_xy.T]) / np.maximum(blob_mass, 1e-12)[:, None]
    dx, dy = (cell_xy - centroids[cell_blobs]).T
    axis_angles = np.arctan2(2 * integrate_blobs(dx * dy), integrate_blobs(dx * dx) - integrate_blobs(dy * dy)) / 2
    order = np.lexsort((dx * np.cos(axis_angles)[cell_blobs] + dy * np.sin(axis_angles)[cell_blobs], cell_blobs))

    point_blobs = np.repeat(np.arange(len(blob_mass)), blob_counts)
    ranks_in_blob = np.arange(point_count) - (np.cumsum(blob_counts) - blob_counts)[point_blobs]
    point_mass = blob_mass[point_blobs] / blob_counts[point_blobs]
    # Each point is the centroid of an equal-mass slice of its blob, interpolated from cumulative sums.
    slice_starts = (np.cumsum(blob_mass) - blob_mass)[point_blobs] + ranks_in_blob * point_mass
    cumulative_mass = np.r_[0, np.cumsum(cell_mass[order])]
    points_xy = np.empty((point_count, 2))
    for axis in (0, 1):
        cumulative_moment = np.r_[0, np.cumsum((cell_mass * cell_xy[:, axis])[order])]
        start, end = np.interp([slice_starts, slice_starts + point_mass], cumulative_mass, cumulative_moment)
        points_xy[:, axis] = (end - start) / point_mass
    return points_xy, np.minimum(point_mass, 1.0)


class BoxDecoder(Decoder[tuple[Detections, Tile]]):
    """Decodes (N, 4 + species) rows: centre x, centre y, width, height, and one score per species.

    Boxes are thresholded, suppressed (NMS) and merged across tile seams. Their number is not limited.
    """

    has_boxes = True

    def extract_candidates(self, rows: NDArray[np.float32], tile: Tile) -> tuple[Detections, Tile]:
        boxes = self._decode_rows(rows[rows[:, 4 : 4 + len(self._thresholds)].max(axis=1) >= self._thresholds.min()])
        boxes = replace(boxes, xy=boxes.xy + tile.xyxy[:2])
        # Two tiles may each predict a centre on the other's side of a seam, so the interiors are expanded.
        return boxes.select_within(tile.interior_xyxy + np.array([-1, -1, 1, 1]) * self._margin_px / 4), tile

    def _decode_rows(self, rows: NDArray[np.float32]) -> Detections:
        scores = rows[:, 4:]
        return Detections.from_arrays(rows[:, :2], rows[:, 2:4], scores.max(axis=1), scores.argmax(axis=1))

    def _get_tile_iou_threshold(self) -> float:
        return self._nms_iou

    def merge_candidates(self, candidates: Sequence[tuple[Detections, Tile]]) -> Detections:
        boxes = Detections.concatenate([tile_boxes for tile_boxes, _ in candidates])
        tile_indices = np.repeat(np.arange(len(candidates)), [len(tile_boxes) for tile_boxes, _ in candidates])
        indices = apply_nms(boxes, tile_indices, self._get_tile_iou_threshold())
        indices = indices[boxes.score[indices] >= self._thresholds[boxes.species[indices]]]
        tiles_xyxy = np.reshape([tile.xyxy for _, tile in candidates], (-1, 4))
        return merge_truncated_boxes(boxes[indices], tiles_xyxy[tile_indices[indices]])


class OrientedBoxDecoder(BoxDecoder):
    """Decodes the rows of `BoxDecoder` with one more column: the angle of the width's axis, in radians.

    The detections have the axis-aligned bounding boxes of the oriented ones.
    """

    def _decode_rows(self, rows: NDArray[np.float32]) -> Detections:
        boxes = super()._decode_rows(rows[:, :-1])
        angles_rad = rows[:, -1].astype(np.float64)
        bounds_wh = (
            boxes.wh * np.abs(np.cos(angles_rad))[:, None] + boxes.wh[:, ::-1] * np.abs(np.sin(angles_rad))[:, None]
        )
        return replace(boxes, wh=bounds_wh)[apply_oriented_nms(boxes, angles_rad, self._nms_iou)]

    def _get_tile_iou_threshold(self) -> float:
        return 1.0  # the bounding boxes of diagonal neighbours overlap


_DECODERS: dict[str, type[Decoder[Any]]] = {
    "heatmap": HeatmapDecoder,
    "classified_heatmap": ClassifiedHeatmapDecoder,
    "density": DensityDecoder,
    "boxes": BoxDecoder,
    "oriented_boxes": OrientedBoxDecoder,
}


def get_decoder_class(family: ModelFamily) -> type[Decoder[Any]]:
    """Return a family's decoder class, whose `has_scores` and `has_boxes` describe the family."""
    return _DECODERS[family]
