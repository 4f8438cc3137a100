"""Point pattern matching must reject patterns that are unrelated."""

import numpy as np
import pytest

from edgecount.registration import ImageTransform, register_point_patterns


def build_identity_prior(size_wh):
    grid_xy = np.mgrid[0:1:3j, 0:1:3j].reshape(2, -1).T * size_wh
    return ImageTransform(np.eye(3), grid_xy, grid_xy)


@pytest.mark.parametrize("point_count", [8, 40, 300])
def test_unrelated_point_patterns_do_not_register(point_count):
    rng = np.random.default_rng(0)
    prior = build_identity_prior((640, 480))
    for has_orientation in [True, False] * 5:
        source_xy, target_xy = rng.normal((320, 240), 70, (2, point_count, 2))
        assert register_point_patterns(source_xy, target_xy, (640, 480), prior, has_orientation=has_orientation) is None


def test_unrelated_nest_lattices_do_not_register():
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:12, :15].reshape(2, -1)
    lattice_xy = 13 * np.column_stack([columns + rows % 2 / 2, 0.87 * rows])
    for _ in range(10):
        source_xy, target_xy = lattice_xy + rng.uniform(-2, 2, (2, *lattice_xy.shape))
        assert register_point_patterns(source_xy, target_xy, (200, 150), build_identity_prior((200, 150))) is None
