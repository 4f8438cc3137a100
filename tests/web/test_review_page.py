"""A review in Chromium, from the page to the files that it writes."""

import json
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import edgecount
from browser import LAPTOP, TABLET, chromium, page  # noqa: F401
from builders import read_csv_rows, write_image
from edgecount.datasets import read_labelled_directory
from edgecount.review import UNDECIDED
from edgecount.structures import Detections
from review_page import ReviewPageDriver, post_command
from reviewers import load_review_state
from surveys import write_count_run

SPECIES_NAMES = ("<script>alert(1)</script>", "=1+1")
DETECTIONS = [
    Detections.from_arrays([(100, 100), (300, 200), (800, 500)], score=[0.5, 0.6, 0.7]),
    Detections.from_arrays(),
    Detections.from_arrays(),
]


@pytest.fixture
def run_directory(tmp_path):
    files = ("<img src=x onerror=alert(1)>.jpg", "empty.jpg", "unsearched.jpg")
    images = [write_image(tmp_path / "in" / name, size_wh=(1000, 600)) for name in files]
    return write_count_run(tmp_path / "out", DETECTIONS, SPECIES_NAMES, images)


def query_database(directory, query):
    with closing(sqlite3.connect(directory / "flight.db")) as connection:
        return connection.execute(query).fetchall()


@pytest.mark.parametrize("size", [LAPTOP, TABLET], ids=["laptop", "tablet"])
def test_review_from_thumbnails_to_exported_labels(page, run_directory, size):  # noqa: F811
    page.set_viewport_size(size)
    initial_detections = query_database(run_directory, "SELECT * FROM detections")
    with edgecount.open_review(run_directory) as review:
        driver = ReviewPageDriver(page, review.url)
        driver.press("s", "r", "2", "r")
        assert query_database(run_directory, "SELECT target, species FROM reviews") == [
            (1, None),
            (2, "=1+1"),
            (3, None),
        ]
        driver.press("u")
        driver = ReviewPageDriver(page, review.url)
        driver.press("s")
        assert page.locator("figcaption").all_inner_texts() == ["✕ no animal", "→ =1+1", SPECIES_NAMES[0]]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth === 60)")
        driver.press("Enter", "f", "s", "2")
        driver.drag((650, 400))
        driver.press("1", " ", "ArrowLeft", "Shift+ArrowLeft", " ", " ", "Enter", "Enter")
        assert page.inner_text("#position") == "3 of 3"
        assert page.evaluate("document.body.scrollWidth <= innerWidth && document.body.scrollHeight <= innerHeight")
        driver.press("e")
        assert "4 animals in 2 images" in page.inner_text("#message")

    labels = read_labelled_directory(run_directory / "reviewed")
    occupied, empty = labels.splits[None]
    points = sorted(zip(occupied.labels.xy.tolist(), occupied.labels.species, strict=True))
    assert [labels.species[species] for _, species in points] == ["=1+1", SPECIES_NAMES[0], "=1+1", SPECIES_NAMES[0]]
    assert np.allclose([xy for xy, _ in points], [(300, 200), (500, 300), (650, 400), (800, 500)], atol=2)
    assert (empty.path.name, len(empty.labels)) == ("empty.jpg", 0)
    assert query_database(run_directory, "SELECT * FROM detections") == initial_detections
    statuses = [(row["review"], row["species"]) for row in read_csv_rows(run_directory / "checked.csv")]
    assert statuses[:4] == [
        ("rejected", ""),
        ("relabelled", "'=1+1"),
        ("accepted", SPECIES_NAMES[0]),
        ("added", "'=1+1"),
    ]
    assert "Partly reviewed" in (run_directory / "report.html").read_text(encoding="utf-8")


def test_minimum_random_sample_gives_corrected_total(page, tmp_path):  # noqa: F811
    image = write_image(tmp_path / "a.jpg", size_wh=(1000, 600))
    occupied = Detections.from_arrays([(100 * index + 50, 100) for index in range(6)])
    detections = [occupied] * 100 + [Detections.from_arrays()] * 20
    with edgecount.open_review(write_count_run(tmp_path / "out", detections, images=[image] * 120)) as review:
        driver = ReviewPageDriver(page, review.url)
        driver.press(*"rrrrrr", "Enter", "Enter")
        assert "Precision 87.5%" in page.inner_text("#metrics") and "48 more pictures" in page.inner_text("#status")
        driver.press("Enter", "Enter")
        assert "Press F" in page.inner_text("#status")
        driver.press("f")
        for _ in range(24):
            assert "Corrected" not in page.inner_text("#metrics")
            if driver.get_annotations():
                driver.press(" ")
            driver.press("Enter")
        displayed_text = page.inner_text("#metrics")
    state = load_review_state(tmp_path / "out")
    is_searched = np.repeat([(frame, 0) in state.searched_parts for frame in range(100)], 6)
    is_accepted, is_decided = state.verdicts == 0, state.verdicts != UNDECIDED
    true_count = is_accepted[is_searched].sum() + (~is_searched).sum() * is_accepted[is_decided & ~is_searched].mean()
    total = true_count + 100  # one miss in each occupied frame
    stored = json.loads((tmp_path / "out/review.json").read_text())["species"]["zebra"]
    assert f"Corrected: {total:.0f} (95% interval" in displayed_text
    assert (stored["corrected"]["value"], stored["recall"]["value"]) == pytest.approx((total, true_count / total))


def test_image_directory_is_labelled_in_place(page, tmp_path):  # noqa: F811
    for name in ("a.jpg", "b/a.jpg", "c.jpg"):
        write_image(tmp_path / "photos" / name, size_wh=(400, 300), orientation=6)
    with edgecount.open_review(tmp_path / "photos") as review:
        driver = ReviewPageDriver(page, review.url)
        driver.press(*"seal", "Enter")
        page.keyboard.down("Shift")
        driver.drag((40, 330), (80, 350))
        page.keyboard.up("Shift")
        driver.drag((200, 100))
        driver.press("Enter", "Enter")
    (tmp_path / "elsewhere").mkdir()
    moved = (tmp_path / "photos").rename(tmp_path / "elsewhere/photos")
    labels = read_labelled_directory(moved)
    first, second = labels.splits[None]
    assert (labels.species, second.path, len(second.labels)) == (("seal",), moved / "b/a.jpg", 0)
    assert np.allclose(np.c_[first.labels.xy, first.labels.wh], [(60, 340, 40, 20), (200, 100, 40, 20)], atol=1.5)
    with edgecount.open_review(moved) as review:
        ReviewPageDriver(page, review.url)
        assert page.inner_text("#position") == "3 of 3" and page.inner_text("#message") == ""


def test_missing_image_cannot_be_confirmed(page, tmp_path):  # noqa: F811
    image = write_image(tmp_path / "deleted.jpg", size_wh=(1000, 600))
    run_directory = write_count_run(tmp_path / "out", DETECTIONS, images=[image] * 3)
    image.unlink()
    with edgecount.open_review(run_directory) as review:
        ReviewPageDriver(page, review.url).press("a", "Enter", "f", "Enter")
        assert "not found" in page.inner_text("#message") and review.get_metrics().status == "unreviewed"


def test_stored_thumbnails_replace_missing_frame(page, tmp_path, colony):  # noqa: F811
    edgecount.count(image := write_image(tmp_path / "a.png", colony[0]), model="penguin", out=tmp_path / "out")
    image.unlink()
    with edgecount.open_review(tmp_path / "out") as review:
        ReviewPageDriver(page, review.url).press("s")
        assert page.locator("#grid img").count() == 24 and page.inner_text("#message") == ""


def test_cross_origin_and_invalid_requests_store_nothing(run_directory):
    rejection = {"verdicts": [[1, None]], "is_sampled": False}
    with edgecount.open_review(run_directory) as review:
        post_verdicts = partial(post_command, review.url, "set_verdicts")
        post_addition = partial(post_command, review.url, "add_animal")
        assert review.url.startswith("http://127.0.0.1:")
        assert post_verdicts(rejection, Origin="http://other.test") == 403
        assert post_verdicts(rejection, Host="other.test") == 403
        assert post_verdicts(rejection, **{"Content-Type": "text/plain"}) == 415
        for body in ({"verdicts": [[4, None]]}, {**rejection, "unknown": 1}, {"verdicts": 1}, {}, []):
            assert post_verdicts(body) == 400
        for fields in ({"xy": [2000, 5]}, {"wh": [0, 5]}, {"wh": [float("inf"), 5]}, {"frame_index": 9}):
            assert post_addition({"frame_index": 0, "xy": [5, 5], "species": "a", **fields}) == 400
        assert review.get_metrics().status == "unreviewed"
        assert post_verdicts(rejection) == 200 and review.get_metrics().status == "partly reviewed"
