"""Division of an image into equal, overlapping tiles whose interiors cover each pixel exactly once."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from edgecount.inference import TilingConfig


@dataclass(frozen=True)
class Tile:
    """Two rectangles in pixels of the resized image."""

    xyxy: tuple[int, int, int, int]  # the network's input; it may extend past the right and bottom edges
    interior_xyxy: tuple[int, int, int, int]  # the region whose detections are taken from this tile

    @property
    def size_wh(self) -> tuple[int, int]:
        return self.xyxy[2] - self.xyxy[0], self.xyxy[3] - self.xyxy[1]


def plan_tiles(size_wh: tuple[int, int], tiling: TilingConfig) -> list[Tile]:
    """Return the fewest tiles, in row-major order, that give every interior a full margin except at the image edges."""
    return [
        Tile((x0, y0, x1, y1), (left, top, right, bottom))
        for y0, y1, top, bottom in _plan_axis(size_wh[1], tiling)
        for x0, x1, left, right in _plan_axis(size_wh[0], tiling)
    ]


def _plan_axis(length_px: int, tiling: TilingConfig) -> list[tuple[int, int, int, int]]:
    """Return each tile's start, end, interior start and interior end. Lengths without `_px` are in strides."""
    stride_px = tiling.align_px
    length = ceil(length_px / stride_px)
    max_side = tiling.tile_px // stride_px
    overlap = 2 * tiling.margin_px // stride_px
    tile_count = max(1, ceil((length - overlap) / (max_side - overlap)))
    side = max_side if tiling.fixed else ceil((length + (tile_count - 1) * overlap) / tile_count)
    # The last tile ends where a single tile would, so the padding does not depend on the tile count.
    starts = [index * (length - side) // max(1, tile_count - 1) for index in range(tile_count)]
    seams_px = [0, *((start + side + next_start) // 2 * stride_px for start, next_start in pairwise(starts)), length_px]
    interiors = zip(starts, pairwise(seams_px), strict=True)
    return [(start * stride_px, (start + side) * stride_px, *interior) for start, interior in interiors]
