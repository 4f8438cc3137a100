"""A review finds its photos after a move, and never accepts another photo of the same name."""

import hashlib
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import edgecount
from builders import write_image
from edgecount.media import encode_thumbnails, read_image
from edgecount.review import ReviewService, SourceLocator
from edgecount.storage import FlightDatabase, FrameResult, FrameRow
from edgecount.structures import Detections
from surveys import build_run_metadata

NAMES = ("DJI_0001.JPG", "DJI_0002.JPG", "DJI_0003.JPG")


def write_photos(directory, seed, names=NAMES):
    rng = np.random.default_rng(seed)
    return [write_image(directory / name, rng.integers(0, 256, (120, 160, 3), np.uint8)) for name in names]


def write_survey(directory, has_digests, stored_root=None):
    """Only the first photo has a thumbnail. `stored_root` replaces the photos' directory in the database."""
    paths, fingerprint = write_photos(directory / "photos", 0), hashlib.sha256()
    images = [stored_root + path.name if stored_root else str(path) for path in paths]
    for image, path in zip(images, paths, strict=True):
        fingerprint.update(f"{image}\0{path.stat().st_size}\0".encode())
    metadata = build_run_metadata("count", input_fingerprint=fingerprint.hexdigest())
    with FlightDatabase.create(directory / "results/flight.db", ("zebra",), metadata) as database:
        for frame, path in enumerate(paths):
            detections = Detections.from_arrays([(80.3, 60.6)])
            thumbnails = list(enumerate(encode_thumbnails(read_image(path), detections.xy, 20))) if frame == 0 else []
            row = FrameRow(frame, images[frame], "used", 1, width_px=160, height_px=120, animal_px=20)
            database.add_frame(FrameResult(row, detections, thumbnails=thumbnails))
        if not has_digests:
            database._connection.execute("DROP TABLE IF EXISTS source_digests")
        database.commit()


def find_files(results, image_directory=None):
    """For each frame, its file's directory, or None if it is rejected."""
    with FlightDatabase.open(results / "flight.db") as database:
        locator, directories = SourceLocator(results, database, image_directory), []
        for row in database.iter_frame_rows():
            try:
                directories.append(locator.find_file(row).parent)
            except edgecount.InputError:
                directories.append(None)
    return directories


@pytest.fixture(params=[True, False], ids=["digests", "release 0.2.0"])
def survey(request, tmp_path):
    write_survey(tmp_path / "home/work/survey", request.param)
    return tmp_path / "home/work/survey"


def test_photos_are_found_after_rename_when_others_have_their_path(survey):
    renamed = survey.rename(survey.with_name("renamed"))
    assert find_files(renamed / "results") == [renamed / "photos"] * 3
    write_photos(survey / "photos", 1)
    assert find_files(renamed / "results") == [renamed / "photos"] * 3
    photos = (renamed / "photos").rename(renamed / "day 1")
    assert find_files(renamed / "results") == [photos] * 3


def test_other_photos_of_same_name_are_rejected(survey):
    write_photos(survey / "photos", 1)
    assert find_files(survey / "results") == [None] * 3


def test_one_replaced_photo_is_rejected(survey):
    write_photos(survey / "photos", 1, NAMES[2:])
    directories = find_files(survey / "results")
    assert (directories[0], directories[2]) == (survey / "photos", None)


def test_partial_copy_serves_remaining_photos(survey, tmp_path):
    moved = survey.rename(tmp_path / "copy")
    (moved / "photos" / NAMES[2]).unlink()
    assert find_files(moved / "results") == [moved / "photos", moved / "photos", None]


def test_photos_on_another_disk_are_found_with_images_option(survey, tmp_path, run_cli):
    (disk := tmp_path / "mnt/disk/archive").mkdir(parents=True)
    photos = (survey / "photos").rename(disk / "raw")
    with FlightDatabase.open(survey / "results/flight.db") as database:
        ReviewService(survey / "results", database).mark_searched(1, None)
    status, _, error = run_cli("review", survey / "results", "--export", tmp_path / "labels")
    assert status == 2 and "--images" in error
    assert run_cli("review", survey / "results", "--export", tmp_path / "labels", "--images", tmp_path / "mnt")[0] == 0
    assert (tmp_path / "labels" / NAMES[1]).read_bytes() == (photos / NAMES[1]).read_bytes()


def test_run_from_windows_finds_its_photos(tmp_path):
    write_survey(tmp_path / "copy", has_digests=False, stored_root="D:\\Surveys\\2026\\photos\\")
    assert find_files(tmp_path / "copy/results") == [tmp_path / "copy/photos"] * 3


def test_photo_with_edited_exif_is_accepted(tmp_path):
    write_survey(tmp_path, has_digests=True)
    path, exif = tmp_path / "photos" / NAMES[2], Image.Exif()
    exif[0x010E] = "description"
    segment, data = exif.tobytes(), path.read_bytes()
    path.write_bytes(data[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2, "big") + segment + data[2:])
    assert find_files(tmp_path / "results") == [tmp_path / "photos"] * 3


@pytest.mark.parametrize("has_digests", [True, False])
def test_moved_count_can_be_reviewed_and_reported(tmp_path, colony, has_digests):
    write_image(tmp_path / "survey/photos/a.png", colony[0])
    summary = edgecount.count(tmp_path / "survey/photos", model="penguin", out=tmp_path / "survey/results")
    moved = shutil.move(tmp_path / "survey", tmp_path / "moved")
    if not has_digests:
        with closing(sqlite3.connect(moved / "results/flight.db")) as connection:
            connection.execute("DROP TABLE source_digests")
    assert find_files(moved / "results") == [moved / "photos"]
    assert edgecount.report_flight(moved / "results").summary.detections == summary.detections
