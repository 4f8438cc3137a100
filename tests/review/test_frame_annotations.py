"""The projection of annotations from one frame into another, through the lens distortion and the EXIF orientation."""

import numpy as np
import pytest

import surveys
from edgecount.geometry import Camera
from edgecount.results import FlightResults
from edgecount.review import FrameAnnotations, ReviewState
from edgecount.review.sampling import is_inside_box
from edgecount.storage import Decision, FlightDatabase

IMAGE_WH = (1000, 600)
DISTORTIONS = {
    "none": (),
    "barrel": (-0.28, 0.09, 0.001, -0.002, -0.012),
    "pincushion": (0.15, 0.02, -0.001, 0.001, 0),
}


def apply_brown_conrady(camera, undistorted_xy):
    """Return pixel coordinates in the EXIF-oriented image, for orientation 1, 3 or 6."""
    k1, k2, p1, p2, k3 = camera.distortion or (0,) * 5
    x, y = ((undistorted_xy - camera.principal_point) / camera.focal_length_xy).T
    r2 = x**2 + y**2
    radial = 1 + k1 * r2 + k2 * r2**2 + k3 * r2**3
    distorted_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x**2)
    distorted_y = y * radial + p1 * (r2 + 2 * y**2) + 2 * p2 * x * y
    u, v = (np.column_stack([distorted_x, distorted_y]) * camera.focal_length_xy + camera.principal_point).T
    width, height = camera.size_wh
    return np.column_stack({1: (u, v), 3: (width - u, height - v), 6: (height - v, u)}[camera.orientation])


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("lens", DISTORTIONS)
def test_addition_is_projected_onto_its_animal_in_another_frame(tmp_path, monkeypatch, lens, orientation):
    width, height = IMAGE_WH[::-1] if orientation == 6 else IMAGE_WH
    camera = Camera((width, height), (800.0, 805.0), (width / 2 + 7, height / 2 - 4), DISTORTIONS[lens], orientation)
    monkeypatch.setattr(surveys, "CAMERA", camera)
    surveys.write_census_run(tmp_path, [(0j, 0), (20 + 15j, 30)], [])
    ground_points = (np.arange(-75, 76, 3)[:, None] + 1j * np.arange(-75, 76, 3)).ravel()
    with FlightDatabase.open(tmp_path / "flight.db") as database:
        results = FlightResults(database)
        source_xy, target_xy = (
            apply_brown_conrady(camera, frame.georeference.ground_to_image(ground_points)) for frame in results.frames
        )
        is_added = is_inside_box(source_xy, (0, 0, *IMAGE_WH))
        additions = [Decision("add", None, "zebra", 0, x, y) for x, y in source_xy[is_added].tolist()]
        state = ReviewState(results, dict(enumerate(additions, 1)))
        projected_xy = FrameAnnotations(state, results.frames[1]).project_additions()
    is_visible = is_inside_box(target_xy[is_added], (0, 0, *IMAGE_WH))
    assert is_visible.sum() > 300 and (~is_visible).sum() > 100
    np.testing.assert_allclose(projected_xy[is_visible], target_xy[is_added][is_visible], rtol=0, atol=1e-3)
    assert np.isnan(projected_xy[~is_visible]).all()
