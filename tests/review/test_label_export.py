"""An export omits no annotation silently, adds no second label set, and replaces no file of the user's."""

import json

import numpy as np
import pytest
from PIL import Image

import edgecount
from builders import write_image
from edgecount.datasets import read_labelled_directory
from edgecount.review import ReviewService, SourceLocator, export_labels, update_annotation_database
from edgecount.storage import FlightDatabase
from edgecount.structures import Detections
from edgecount.utils import MANIFEST_NAME
from surveys import write_count_run

YOLO_LINE = "0 0.5 0.5 0.1 0.1\n"
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [45, 45, 10, 10]}],
    "categories": [{"id": 1, "name": "lamb"}],
}


@pytest.fixture
def images(tmp_path):
    for index, name in enumerate("ab"):
        write_image(tmp_path / f"set/images/{name}.jpg", size_wh=(100 + index, 100))
    return tmp_path / "set/images"


def annotate_images(directory, confirmed_frames, unconfirmed_frames=()):
    """Adds two animals to each frame."""
    with FlightDatabase.open(update_annotation_database(directory, edgecount.Progress())) as database:
        service = ReviewService(directory, database)
        for frame in (*confirmed_frames, *unconfirmed_frames):
            service.add_animal(frame, (50, 50), "sheep")
            service.add_animal(frame, (20, 20), "sheep")
        for frame in confirmed_frames:
            service.mark_searched(frame, None)


def run_export(directory, out=None):
    with edgecount.open_review(directory) as review:
        return review.export_labels(out)


def count_labels(directory):
    return sum(len(image.labels) for split in read_labelled_directory(directory).splits.values() for image in split)


def test_additions_on_unconfirmed_images_are_reported_and_not_exported(images):
    annotate_images(images, [], [1])
    with pytest.raises(edgecount.InputError, match=r"not confirmed: 2, in b\.jpg"):
        run_export(images)
    annotate_images(images, [0])
    assert "not confirmed: 2, in b.jpg" in run_export(images).notes[0]
    records = json.loads((images / "edgecount-unconfirmed.json").read_text())["unconfirmed_marks"]
    assert [(record["image"], record["x"]) for record in records] == [("b.jpg", 50), ("b.jpg", 20)]
    assert [image.path.name for image in read_labelled_directory(images).splits[None]] == ["a.jpg"]
    annotate_images(images, [1])
    assert not run_export(images).notes and count_labels(images) == 4
    assert not (images / "edgecount-unconfirmed.json").exists()


@pytest.mark.parametrize(
    "name, text",
    [
        ("images/a.txt", YOLO_LINE),
        ("labels/a.txt", YOLO_LINE),
        ("points.csv", "image,x,y,species\na.jpg,50,50,lamb\n"),
        ("annotations/instances.json", json.dumps(COCO)),
    ],
    ids=["yolo beside", "yolo labels directory", "csv above", "coco above"],
)
def test_export_is_kept_separate_from_existing_labels(images, name, text):
    (label_file := images.parent / name).parent.mkdir(exist_ok=True)
    label_file.write_text(text)
    annotate_images(images, [0])
    for _ in range(2):
        assert run_export(images).directory == images / "reviewed"
    assert (count_labels(images.parent), count_labels(images / "reviewed"), label_file.read_text()) == (1, 2, text)
    with pytest.raises(edgecount.InputError, match="second label set"):
        run_export(images, images / "new")


def test_images_without_other_labels_are_labelled_in_place(images):
    (images / "a.txt").write_text(YOLO_LINE)
    annotate_images(images, [1])
    assert run_export(images).directory == images and count_labels(images) == 3


def test_second_label_set_from_release_0_2_is_moved(images):
    annotate_images(images, [0])
    run_export(images)
    (images / MANIFEST_NAME).unlink()
    (images / "a.txt").write_text(YOLO_LINE)
    run_export(images)
    assert (count_labels(images), count_labels(images / "reviewed")) == (1, 2)


def test_modified_export_directory_is_not_overwritten(images, tmp_path):
    annotate_images(images, [0])
    run_export(images, out := tmp_path / "export")
    (out / MANIFEST_NAME).unlink()  # as release 0.2.0 leaves it
    assert run_export(images, out).animal_count == 2
    (out / "a.txt").write_text(YOLO_LINE)
    with pytest.raises(edgecount.InputError, match=r"a\.txt: already labels"):
        run_export(images, out)
    (out / "a.txt").unlink()
    (out / "edgecount-labels.json").write_text(json.dumps(COCO))
    with pytest.raises(edgecount.InputError, match="was modified"):
        run_export(images, out)
    assert json.loads((out / "edgecount-labels.json").read_text()) == COCO


def test_searched_part_is_exported_as_crop_with_its_labels(tmp_path, run_cli):
    xy = np.mgrid[50:1000:100, 30:600:60].reshape(2, -1).T + 0.5
    pixels = np.zeros((600, 1000, 3), np.uint8)
    pixels[tuple(xy.astype(int).T[::-1])] = 255
    directory = write_count_run(
        tmp_path / "out", [Detections.from_arrays(xy)], images=[write_image(tmp_path / "a.png", pixels)]
    )
    with FlightDatabase.open(directory / "flight.db") as database:
        (service := ReviewService(directory, database)).mark_searched(0, 1)
        with pytest.raises(edgecount.InputError, match="contains other files"):
            export_labels(service.state, SourceLocator(directory, database), tmp_path)
    assert "50 animals in 1 images" in run_cli("review", directory, "--export", tmp_path / "labels")[1]
    [crop] = read_labelled_directory(tmp_path / "labels").splits[None]
    assert crop.size_wh == (500, 600)
    assert (np.array(Image.open(crop.path))[tuple(crop.labels.xy.astype(int).T[::-1])] > 200).all()


def test_validation_blocks_are_spread_over_flight(tmp_path):
    images = [write_image(tmp_path / f"card{index // 20}/{index % 20}.jpg", size_wh=(1000, 600)) for index in range(40)]
    directory = write_count_run(
        tmp_path / "out", [Detections.from_arrays([(index + 1, 5)]) for index in range(40)], images=images
    )
    with FlightDatabase.open(directory / "flight.db") as database:
        service = ReviewService(directory, database)
        for frames in (range(2), range(2, 40)):  # the second export replaces one that had no splits
            for frame in frames:
                service.mark_searched(frame, None)
            export_labels(service.state, SourceLocator(directory, database), tmp_path / "labels")
    splits = read_labelled_directory(tmp_path / "labels").splits
    assert sorted(image.labels.xy[0, 0] - 1 for image in splits["val"]) == [4, 5, 14, 15, 24, 25, 34, 35]
    assert len(splits["train"]) == 32 and not splits[None]
