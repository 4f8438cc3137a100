from pathlib import Path

import numpy as np
import pytest

import edgecount
from builders import write_image
from edgecount.datasets import read_labelled_directory
from edgecount.datasets.duplicates import find_duplicates
from edgecount.structures import Detections
from edgecount.utils import InputError


def build_point_grid(spacing_px, points_per_side=12, jitter=0.1):
    xy = np.mgrid[:points_per_side, :points_per_side].reshape(2, -1).T + 1.0
    return spacing_px * (xy + np.random.default_rng(0).uniform(-jitter, jitter, xy.shape))


def list_duplicates(xy, wh=np.nan, species=0):
    [mask] = find_duplicates({Path("a.jpg"): Detections.from_arrays(xy, wh, species=species)}, []).values()
    return np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("size_px", [np.nan, 24])
@pytest.mark.parametrize("offset_xy", [(0, 0), (0.5, -1), (2, 2)])
@pytest.mark.parametrize("duplicate_count", [1, 40, 144])
def test_later_labels_of_one_animal_are_duplicates(size_px, offset_xy, duplicate_count):
    xy = build_point_grid(25)
    duplicates = list_duplicates(np.vstack([xy, xy[:duplicate_count] + offset_xy]), size_px)
    assert duplicates == list(range(144, 144 + duplicate_count))


def test_box_repeated_four_times_is_kept_once():
    wh = np.random.default_rng(0).uniform(15, 30, (144, 2))
    assert list_duplicates(np.tile(build_point_grid(25), (4, 1)), np.tile(wh, (4, 1))) == list(range(144, 576))


def test_concentric_box_is_duplicate_but_adjacent_smaller_animal_is_not():
    xy = [(100, 100), (101, 101), (300, 100), (314, 108)]
    assert list_duplicates(xy, [(60, 48), (44, 38), (70, 50), (44, 36)]) == [1]


@pytest.mark.parametrize("size_px", [np.nan, 5, 60], ids=["points", "fitted boxes", "large fixed boxes"])
def test_neighbours_in_dense_colony_are_not_duplicates(size_px):
    assert list_duplicates(build_point_grid(3.5), size_px) == []


def test_adjacent_diagonal_animals_are_not_duplicates():
    xy = 100 + np.outer(np.arange(10), (6.5, -6.5))
    assert list_duplicates(xy, np.random.default_rng(0).uniform(28, 32, (10, 2))) == []


def test_labels_of_other_species_or_images_are_not_duplicates():
    assert list_duplicates([(5, 5), (5, 5)], species=[0, 1]) == []
    masks = find_duplicates({Path(name): Detections.from_arrays([(5, 5)]) for name in ("a.jpg", "b.jpg")}, [])
    assert [mask.tolist() for mask in masks.values()] == [[False], [False]]


def test_duplicates_are_removed_from_dataset_with_note(tmp_path):
    write_image(tmp_path / "a.jpg")
    (tmp_path / "a.txt").write_text("0 0.2 0.2 0.1 0.2\n0 0.7 0.7 0.2 0.1\n0 0.21 0.2 0.1 0.19\n")
    dataset = read_labelled_directory(tmp_path)
    assert dataset.splits[None][0].labels.xy == pytest.approx(np.array([(20, 16), (70, 56)]))
    assert any("duplicate" in note and "a.jpg" in note for note in dataset.notes)


def test_review_export_beside_other_labels_is_rejected(tmp_path):
    write_image(tmp_path / "a.jpg")
    (tmp_path / "a.txt").write_text("0 0.2 0.2 0.1 0.2\n")
    (tmp_path / "edgecount-labels.json").write_text(
        '{"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "sheep"}],'
        '"annotations": [{"image_id": 1, "category_id": 1, "bbox": [15, 8, 10, 16]}]}'
    )
    with pytest.raises(InputError, match="labelled in both"):
        read_labelled_directory(tmp_path)


def test_real_thermal_flight_has_17_sheep(real_data_directory, tmp_path):
    directory = real_data_directory / "flights/thermal-sheep"
    assert edgecount.replay(directory, labels=directory / "boxes.csv", out=tmp_path).animals == 17
