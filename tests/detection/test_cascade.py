import numpy as np
import pytest

import edgecount
from builders import build_model_info, read_csv_rows, write_image
from edgecount.detection import compute_proposal_thresholds
from edgecount.detection.cascade import plan_proposal_tiles
from edgecount.inference import TilingConfig


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("point_count", [0, 1, 6, 40])
def test_proposal_regions_are_covered_once_with_margin(is_fixed, point_count):
    size_wh = 3001, 2050
    xy = np.random.default_rng(point_count).uniform(0, size_wh, (point_count, 2))
    coverage = np.zeros(size_wh[::-1], int)
    for tile in plan_proposal_tiles(
        xy, 10, size_wh, TilingConfig(tile_px=512, margin_px=64, align_px=32, fixed=is_fixed)
    ):
        left, top, right, bottom = tile.interior_xyxy
        coverage[top:bottom, left:right] += 1
        assert tile.xyxy[0] <= max(0, left - 64) and tile.xyxy[3] >= min(size_wh[1], bottom + 64)
    assert coverage.max() == bool(point_count) and (point_count > 6 or coverage.mean() < 0.05)
    assert all(coverage[max(0, y - 19) : y + 19, max(0, x - 19) : x + 19].all() for x, y in xy.astype(int))


def test_diagonal_proposals_do_not_merge_into_full_image():
    xy = np.column_stack([np.arange(100, 4000, 150)] * 2)  # a closely spaced diagonal
    tiles = plan_proposal_tiles(xy, 10, (4096, 4096), TilingConfig(tile_px=1536, margin_px=64, align_px=32))
    assert sum(np.prod(tile.size_wh) for tile in tiles) < 4096**2 / 6


def test_cascade_gives_same_detections_as_full_tiling(tmp_path, colony):
    pixels = np.full((1500, 2000, 3), 200, np.uint8)
    pixels[100:400, 200:500] = colony[0][:300, 300:600]
    pixels[1200:, 1700:] = colony[0][300:600, 300:600]
    image = write_image(tmp_path / "a.png", pixels)
    for name, proposal_model in ("full", None), ("cascade", "penguin"):
        edgecount.count(image, model="penguin", scout=proposal_model, out=tmp_path / name)
    assert len(rows := read_csv_rows(tmp_path / "full/detections.csv")) > 100
    assert read_csv_rows(tmp_path / "cascade/detections.csv") == rows


def test_proposal_model_must_have_every_species():
    with pytest.raises(edgecount.InputError, match="does not detect seal"):
        compute_proposal_thresholds(
            build_model_info(species=("Bird",)), "fp32", build_model_info(species=("bird", "seal"))
        )
