import numpy as np
import pytest

from edgecount.structures import crop_image


@pytest.mark.parametrize("xyxy", [(2, 1, 6, 4), (-3, -2, 4, 4), (5, 3, 14, 12), (-2, -2, 12, 12), (20, 20, 24, 24)])
def test_crop_is_zero_padded_outside_image(xyxy):
    pixels = np.random.default_rng(0).integers(1, 255, (6, 8, 3), np.uint8)
    x0, y0, x1, y1 = np.add(xyxy, 30)
    assert np.array_equal(crop_image(pixels, xyxy), np.pad(pixels, ((30, 30), (30, 30), (0, 0)))[y0:y1, x0:x1])
