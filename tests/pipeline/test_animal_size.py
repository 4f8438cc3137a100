from dataclasses import replace

import cv2
import numpy as np
import pytest
import rasterio

from builders import write_image
from edgecount.datasets import LabelledImage, measure_animal_sizes_px, read_labelled_directory
from edgecount.pipeline.animal_size import measure_animal_m, measure_animal_px
from edgecount.structures import Detections


def write_pasture(directory, length_px, grey_level):
    rng = np.random.default_rng(0)
    pixels = rng.normal(120, 10, (800, 800, 3)).astype(np.uint8)
    xy = np.mgrid[100:800:150, 100:800:150].reshape(2, -1).T
    for x, y in xy.tolist() if length_px else ():
        cv2.ellipse(pixels, ((x, y), (length_px, length_px / 2), rng.uniform(0, 180)), (grey_level,) * 3, -1)
    return [LabelledImage(write_image(directory / "a.png", pixels), (800, 800), Detections.from_arrays(xy + 0.5))]


@pytest.mark.parametrize("length_px, grey_level", [(12, 20), (30, 240), (80, 40)])
def test_animal_size_is_measured_at_point_labels(tmp_path, length_px, grey_level):
    assert measure_animal_px(write_pasture(tmp_path, length_px, grey_level)) == pytest.approx(length_px, rel=0.3)


def test_points_on_background_give_no_size(tmp_path):
    assert measure_animal_px(write_pasture(tmp_path, 0, 0)) is None


def test_size_in_metres_uses_the_gsd_of_most_images(tmp_path):
    [photo] = write_pasture(tmp_path, 30, 240)
    profile = {"width": 8, "height": 8, "count": 3, "dtype": "uint8", "crs": "EPSG:32633"}
    with rasterio.open(tmp_path / "a.tif", "w", transform=rasterio.Affine(0.04, 0, 5e5, 0, -0.04, 5e6), **profile):
        orthomosaic = replace(photo, path=tmp_path / "a.tif")
    assert measure_animal_m([orthomosaic, orthomosaic, photo], 30) == pytest.approx(1.2, abs=0.01)
    assert measure_animal_m([orthomosaic, photo, photo], 30) is None


def test_real_sheep_are_about_a_metre_long(real_data_directory):
    [images] = read_labelled_directory(real_data_directory / "flights/thermal-sheep").splits.values()
    assert 0.8 < measure_animal_m(images, np.median(measure_animal_sizes_px(images))) < 1.6


@pytest.mark.parametrize("directory", ["penguins/val", "sheep/valid", "seals/val", "flights/thermal-sheep"])
def test_measured_size_of_real_animals_agrees_with_their_boxes(real_data_directory, directory):
    images = [
        image for split in read_labelled_directory(real_data_directory / directory).splits.values() for image in split
    ]
    assert measure_animal_px(images) == pytest.approx(np.median(measure_animal_sizes_px(images)), rel=0.25)
