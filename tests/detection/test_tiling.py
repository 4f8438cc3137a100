import numpy as np
import pytest

from edgecount.detection import plan_tiles
from edgecount.inference import TilingConfig


@pytest.mark.parametrize("is_fixed", [False, True])
def test_interiors_cover_each_pixel_once_with_full_margin(is_fixed):
    rng = np.random.default_rng(0)
    for _ in range(300):
        align_px = int(rng.choice([8, 16, 32]))
        margin_px = align_px * int(rng.integers(0, 4))
        tile_px = 2 * margin_px + align_px * int(rng.integers(1, 9))
        tiling = TilingConfig(tile_px=tile_px, margin_px=margin_px, align_px=align_px, fixed=is_fixed)
        width, height = map(int, rng.integers(1, 700, 2))
        tiles = plan_tiles((width, height), tiling)

        coverage = np.zeros((height, width), int)
        for (x0, y0, x1, y1), (left, top, right, bottom) in ((tile.xyxy, tile.interior_xyxy) for tile in tiles):
            coverage[top:bottom, left:right] += 1
            assert x0 % align_px == y0 % align_px == 0
            for edge, context, border in (
                (left, left - x0, 0),
                (top, top - y0, 0),
                (right, x1 - right, width),
                (bottom, y1 - bottom, height),
            ):
                assert context >= (0 if edge == border else tiling.margin_px)
        assert (coverage == 1).all()
        (shape,) = {tile.size_wh for tile in tiles}  # all tiles have one shape
        assert shape == (tiling.tile_px,) * 2 if is_fixed else max(shape) <= tiling.tile_px


def test_tile_shrinks_to_small_image():
    (tile,) = plan_tiles((448, 300), TilingConfig(tile_px=2304, margin_px=80, align_px=16))
    assert tile.xyxy == (0, 0, 448, 304)
