from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import rasterio

from builders import write_video


@dataclass(frozen=True)
class HoverVideo:
    path: Path
    animal_count: int


@pytest.fixture(scope="session")
def hover_image(colony):
    return colony[0][:240, 300:620]


@pytest.fixture(scope="session")
def hover_video(tmp_path_factory, colony, hover_image):
    """Two minutes of `hover_image` at 5 frames/s."""
    path = tmp_path_factory.mktemp("hover") / "hover.mp4"
    write_video(path, [hover_image] * 600, range(0, 120_000, 200), codec_options={"preset": "ultrafast", "g": "50"})
    return HoverVideo(path, ((colony[1] >= (300, 0)) & (colony[1] < (620, 240))).all(axis=1).sum())


@pytest.fixture
def dem_path(tmp_path):
    """Ground at 20 m around the mock autopilot's position, and at 50 m one degree further east."""
    transform = rasterio.Affine(0.5, 0, -58, 0, -0.5, -62)
    with rasterio.open(tmp_path / "dem.tif", "w", "GTiff", 6, 6, 1, "EPSG:4326", transform, "float32") as raster:
        raster.write(np.tile(np.array([20, 20, 20, 50, 50, 50], np.float32), (1, 6, 1)))
    return tmp_path / "dem.tif"
