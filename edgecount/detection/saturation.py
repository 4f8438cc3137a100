"""Splitting of the tiles in which a model with a fixed number of output rows may have omitted animals."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from edgecount.detection.tiling import Tile
from edgecount.inference import ModelInfo
from edgecount.structures import RgbImage
from edgecount.utils import InputError

# A DETR spends some queries on background and duplicates, so it omits animals before all its rows are confident.
_SATURATED_FRACTION = 2 / 3
_MIN_INTERIOR_PX = 16


def iter_unsaturated_outputs(
    output: NDArray[np.float32],
    tile: Tile,
    crop: RgbImage,
    infer: Callable[[NDArray[np.uint8]], NDArray[np.float32]],
    info: ModelInfo,
) -> Iterator[tuple[NDArray[np.float32], Tile]]:
    """Yield `output` and `tile`, or, if the output is near `info.max_detections`, those of the halves, recursively.

    The pixels outside a half are set to zero, so the animals keep their scale and their position on the network's grid.

    Args:
        output: The result of `infer` for `crop`, which holds the pixels of `tile`.

    Raises:
        InputError: The smallest tile is still saturated.
    """

    def iter_parts(rows: NDArray[np.float32], part: Tile) -> Iterator[tuple[NDArray[np.float32], Tile]]:
        if not _is_saturated(rows, info):
            yield rows, part
            return
        for half in _split_tile(part, info):
            left, top, right, bottom = np.subtract(half.xyxy, tile.xyxy[:2] * 2)
            masked_crop = np.zeros_like(crop)
            masked_crop[top:bottom, left:right] = crop[top:bottom, left:right]
            half_rows = infer(masked_crop[None])[0].copy()
            half_rows[:, :2] -= left, top
            yield from iter_parts(half_rows, half)

    return iter_parts(output, tile)


def _is_saturated(rows: NDArray[np.float32], info: ModelInfo) -> bool:
    """The model's threshold applies, and not the decoder's: threshold fitting decodes at one that every row passes."""
    if info.max_detections is None:
        return False
    scores = np.abs(rows[:, 4 : 4 + len(info.species)]).max(axis=1)  # negative for a class that is not counted
    return bool((scores >= min(info.thresholds[info.precision])).sum() >= _SATURATED_FRACTION * info.max_detections)


def _split_tile(tile: Tile, info: ModelInfo) -> list[Tile]:
    """Halve the longer side of the interior. Each half has a margin within `tile`."""
    interior = np.array(tile.interior_xyxy)
    size_wh = interior[2:] - interior[:2]
    if size_wh.max() <= _MIN_INTERIOR_PX:
        raise InputError(
            f"the model stays near its limit of {info.max_detections} detections even in a region of "
            f"{tile.size_wh[0]}×{tile.size_wh[1]} px, so the count would be truncated; raise --threshold"
        )
    axis = size_wh.argmax()
    interiors = np.array([interior, interior])
    interiors[0, axis + 2] = interiors[1, axis] = interior[axis] + size_wh[axis] // 2
    margin_px = info.tiling.margin_px
    bounds = (interiors + np.array([-1, -1, 1, 1]) * margin_px).clip(tile.xyxy[:2] * 2, tile.xyxy[2:] * 2)
    return [Tile(tuple(xyxy), tuple(inner)) for xyxy, inner in zip(bounds.tolist(), interiors.tolist(), strict=True)]
