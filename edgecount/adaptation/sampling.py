"""Selection of the windows and augmented views that the encoder processes within a token budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from edgecount.adaptation.examples import Example, find_containing_boxes
from edgecount.detection import Tile, detect_by_region_growing, expand_interior, plan_tiles, plan_windows
from edgecount.inference import ModelInfo
from edgecount.structures import Detections

REJECTION_RADIUS = 0.5  # in animal lengths: the ground around a rejected detection that is known background
_LABELLED_BUDGET_FRACTION = 0.4  # the minimum share of the windows with labels or rejections
_MIN_PRIORITY = 0.05
_MAX_SCALE_OCTAVES = 0.3
_DIHEDRAL_ORDER = (3, 5, 6, 1, 2, 4, 7)  # bits: flip x, flip y, transpose


@dataclass(frozen=True)
class Scene:
    """An example in network pixels, with the windows that detection would process.

    Attributes:
        scale_factor: From image pixels to network pixels.
        is_proposed: (labels,) False for a label that the proposal stage hides from the second stage.
        priorities: (windows,) how likely each window is to contain a detection; infinite if it has a label.
        weights: (windows,) the inverse of each window's inclusion probability, or 0 if it was not sampled.
    """

    example: Example
    info: ModelInfo
    scale_factor: float
    labels: Detections
    is_proposed: NDArray[np.bool_]
    windows: list[Tile]
    priorities: NDArray[np.float64]
    weights: NDArray[np.float64]

    @property
    def size_wh(self) -> tuple[int, int]:
        width, height = (max(1, round(side_px * self.scale_factor)) for side_px in self.example.size_wh)
        return width, height

    def is_searched(self, xy: NDArray[np.float64]) -> NDArray[np.bool_]:
        return self.example.is_searched(xy / self.scale_factor)

    def is_rejected(self, xy: NDArray[np.float64]) -> NDArray[np.bool_]:
        distances_px = cKDTree(self.example.rejected_xy * self.scale_factor).query(xy)[0]
        return np.asarray(distances_px < REJECTION_RADIUS * get_network_animal_px(self.info))

    def get_point_weights(self, xy: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the weight of the first window that contains each point. Weighted sums estimate image totals."""
        return np.asarray(np.r_[self.weights, 0][_find_windows(xy, self.windows, self.info)])


@dataclass(frozen=True)
class View:
    """One input of the encoder.

    Attributes:
        window_index: The window of the scene that it is derived from.
        window: In pixels of the image resized by `Scene.scale_factor * zoom`.
        dihedral: The flips and the transposition, as bits 0 to 2.
        resolution: The factor by which the image is resampled first, which simulates another GSD.
    """

    scene_index: int
    window_index: int
    window: Tile
    zoom: float = 1.0
    dihedral: int = 0
    resolution: float = 1.0


def get_network_animal_px(info: ModelInfo) -> float:
    assert info.animal_px
    return info.animal_px * info.input_scale


def count_tokens(window: Tile, info: ModelInfo) -> int:
    return prod(window.size_wh) // info.tiling.align_px**2


def plan_scene(example: Example, info: ModelInfo, proposals: Detections | None, is_dense: bool) -> Scene:
    """Plan the windows of `example`, all with weight 1.

    Args:
        proposals: The first stage's detections in image pixels, or None if the model has one stage.
        is_dense: The second stage processes every tile, so `proposals` only set the priorities.
    """
    scale_factor = info.input_scale * example.zoom
    labels = example.labels.scale_coordinates(scale_factor)
    scene = Scene(example, info, scale_factor, labels, np.ones(len(labels), bool), [], np.empty(0), np.empty(0))
    proposals = (Detections.from_arrays() if proposals is None else proposals).scale_coordinates(scale_factor)
    decided_xy = np.r_[labels.xy, example.rejected_xy * scale_factor]
    is_proposed = scene.is_proposed
    if is_dense:
        windows = plan_tiles(scene.size_wh, info.tiling)
    else:
        windows = _grow_windows(proposals.xy, scene)
        is_proposed = _find_windows(labels.xy, windows, info) >= 0
        windows += plan_windows(decided_xy[_find_windows(decided_xy, windows, info) < 0], scene.size_wh, info)
    priorities = np.full(len(windows) + 1, _MIN_PRIORITY)  # the last element collects the points in no window
    np.add.at(priorities, _find_windows(proposals.xy, windows, info), proposals.score)
    priorities[_find_windows(decided_xy, windows, info)] = np.inf
    priorities = priorities[:-1]
    if len(decided_xy) or example.searched_xyxy:  # the other windows have no ground truth
        boxes_xyxy = np.reshape(np.array(example.searched_xyxy), (-1, 1, 4)) * scale_factor
        windows_xyxy = np.reshape([window.interior_xyxy for window in windows], (-1, 4))
        overlaps = (boxes_xyxy[..., :2] < windows_xyxy[:, 2:]) & (boxes_xyxy[..., 2:] > windows_xyxy[:, :2])
        indices = np.flatnonzero(overlaps.all(axis=2).any(axis=0) | np.isinf(priorities))
        windows, priorities = [windows[index] for index in indices], priorities[indices]
    return replace(
        scene, is_proposed=is_proposed, windows=windows, priorities=priorities, weights=np.ones(len(windows))
    )


def _grow_windows(proposals_xy: NDArray[np.float64], scene: Scene) -> list[Tile]:
    """Return the windows that detection processes if the second stage finds exactly the labels."""
    all_windows: list[Tile] = []
    full_tiling = plan_tiles(scene.size_wh, scene.info.tiling)

    def find_labels(windows: list[Tile]) -> list[Detections]:
        all_windows[:] = windows if windows == full_tiling else all_windows + windows
        return [scene.labels.select_within(window.xyxy) for window in windows]

    detect_by_region_growing(proposals_xy, scene.size_wh, scene.info, find_labels)
    return all_windows


def _find_windows(xy: NDArray[np.float64], windows: Sequence[Tile], info: ModelInfo) -> NDArray[np.intp]:
    """Return the index of the first window whose interior, or else whose expanded interior, has each point, or -1."""
    indices = find_containing_boxes(xy, [window.interior_xyxy for window in windows])
    expanded_xyxy = [expand_interior(window, info).interior_xyxy for window in windows]
    indices[indices < 0] = find_containing_boxes(xy[indices < 0], expanded_xyxy)
    return indices


def sample_windows(scenes: Sequence[Scene], token_budget: float, rng: np.random.Generator) -> list[Scene]:
    """Return `scenes` with the weights of a systematic sample of their windows, of about `token_budget` tokens."""
    token_counts = np.array([count_tokens(window, scene.info) for scene in scenes for window in scene.windows])
    if not len(token_counts):
        return list(scenes)
    priorities = np.concatenate([scene.priorities for scene in scenes])
    is_labelled = np.isinf(priorities)
    labelled_budget = max(_LABELLED_BUDGET_FRACTION * token_budget, token_budget - token_counts[~is_labelled].sum())
    labelled_budget = min(labelled_budget, token_counts[is_labelled].sum())
    weights = np.zeros(len(token_counts))
    for mask, budget in (is_labelled, labelled_budget), (~is_labelled, token_budget - labelled_budget):
        values = np.where(is_labelled, 1, priorities / token_counts)[mask]
        probabilities = _compute_inclusion_probabilities(values, token_counts[mask], budget)
        is_sampled = np.diff(np.floor(rng.random() + np.r_[0, probabilities.cumsum()])) > 0
        weights[mask] = (is_sampled | (probabilities == 1)) / probabilities
    offsets = np.cumsum([len(scene.windows) for scene in scenes])[:-1]
    return [replace(scene, weights=part) for scene, part in zip(scenes, np.split(weights, offsets), strict=True)]


def _compute_inclusion_probabilities(
    values: NDArray[np.float64], costs: NDArray[np.int64], budget: float
) -> NDArray[np.float64]:
    """Return probabilities that are proportional to `values` up to 1, and whose expected cost is `budget`."""
    is_certain = np.zeros(len(values), bool)
    while costs.sum() > budget:
        factor = max(budget - costs[is_certain].sum(), 1e-6) / (values * costs)[~is_certain].sum()
        if not (is_over := ~is_certain & (factor * values > 1)).any():
            return np.where(is_certain, 1, factor * values)
        is_certain |= is_over
    return np.ones(len(values))


def list_plain_views(scenes: Sequence[Scene]) -> list[View]:
    """Return the sampled windows, as detection sees them."""
    return [
        View(scene_index, int(index), scene.windows[index])
        for scene_index, scene in enumerate(scenes)
        for index in np.flatnonzero(scene.weights)
    ]


def plan_augmented_views(scenes: Sequence[Scene], token_budget: float, rng: np.random.Generator) -> list[View]:
    """Return flipped, shifted and rescaled views of the sampled windows. Those with labels come first."""
    views: list[View] = []
    plain_views = list_plain_views(scenes)
    for is_labelled in (True, False):
        members = [view for view in plain_views if has_decisions(view, scenes) == is_labelled]
        for dihedral in _DIHEDRAL_ORDER:
            for view in (members[index] for index in rng.permutation(len(members))):
                scene = scenes[view.scene_index]
                token_budget -= count_tokens(view.window, scene.info)
                if token_budget < 0:
                    return views
                zoom = 2 ** rng.uniform(-_MAX_SCALE_OCTAVES, _MAX_SCALE_OCTAVES)
                window = _jitter_window(scene, view.window, zoom, rng)
                views.append(replace(view, window=window, zoom=zoom, dihedral=dihedral))
    return views


def has_decisions(view: View, scenes: Sequence[Scene]) -> bool:
    """Return whether the window of `view` has a label or a rejected detection."""
    return bool(np.isinf(scenes[view.scene_index].priorities[view.window_index]))


def _jitter_window(scene: Scene, window: Tile, zoom: float, rng: np.random.Generator) -> Tile:
    tiling = scene.info.tiling
    image_wh = np.maximum(np.multiply(scene.size_wh, zoom).astype(int), 1)
    size_wh = np.minimum(window.size_wh, -(-image_wh // tiling.align_px) * tiling.align_px)
    centre_xy = np.reshape(window.xyxy, (2, 2)).mean(axis=0) * zoom + rng.uniform(-0.7, 0.7, 2) * tiling.align_px
    min_xy = (centre_xy - size_wh / 2).clip(0, np.maximum(image_wh - size_wh, 0)).astype(int)
    max_xy = min_xy + size_wh
    margin_px = tiling.margin_px // 2
    interior_xyxy = np.r_[
        np.where(min_xy > 0, min_xy + margin_px, 0), np.where(max_xy < image_wh, max_xy - margin_px, image_wh)
    ]
    return Tile(tuple(np.r_[min_xy, max_xy].tolist()), tuple(interior_xyxy.tolist()))
