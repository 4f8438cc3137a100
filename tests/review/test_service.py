"""The review's commands, and what the page is sent after them."""

from contextlib import ExitStack

import numpy as np
import pytest

from edgecount.review import FrameAnnotations, ReviewService, get_part_box
from edgecount.review.sampling import count_parts, is_inside_box
from edgecount.storage import FlightDatabase
from edgecount.structures import Detections
from edgecount.web.review_routes import serialize_frame_page, serialize_thumbnail_page
from surveys import build_lawnmower_route, disable_sync, write_census_run, write_count_run


@pytest.fixture
def open_service():
    with ExitStack() as stack:

        def open_service(directory):
            database = stack.enter_context(FlightDatabase.open(directory / "flight.db"))
            disable_sync(database)
            return ReviewService(directory, database)

        yield open_service


def list_sample_detections(service, *page_indices):
    pages = (serialize_thumbnail_page(service, "sample", index) for index in page_indices)
    return [item["detection_id"] for page in pages for item in page["items"]]


def test_design_1_review_keeps_its_sample_and_can_be_continued(tmp_path, open_service):
    """The IDs and frame indices are the start of the sample that release 0.2.0 draws for this flight."""
    detections = [Detections.from_arrays(np.full((6, 2), 9))] * 100
    images = [f"/survey/{index}.jpg" for index in range(100)]
    service = open_service(write_count_run(tmp_path, detections, images=images))
    service.set_verdicts([(detection_id, "zebra") for detection_id in list_sample_detections(service, 0, 1)], True)
    for frame_index in [93, 54, 83, 38, 29, 14, 50, 96]:
        service.add_animal(frame_index, (500, 300), "zebra")
        service.mark_searched(frame_index, 0, is_sampled=True)
    assert list_sample_detections(service, 0)[:4] == [152, 431, 190, 595]
    assert service.get_metrics().status == "partly reviewed"
    with service._database._connection as connection:
        connection.execute("UPDATE reviews SET sampled = 1 WHERE sampled")  # as that release stores it

    service = open_service(tmp_path)
    legacy_total = service.get_metrics().species["zebra"].corrected_count
    assert (legacy_total.value, service.get_metrics().frames.reviewed_count) == (700, 8)
    service.set_verdicts([(detection_id, "zebra") for detection_id in list_sample_detections(service, 2, 3)], True)
    for _ in range(16):
        frame_index = serialize_frame_page(service, "sample")["frame_index"]
        service.add_animal(frame_index, (500, 300), "zebra")
        service.mark_searched(frame_index, 0, is_sampled=True)
    total = service.get_metrics().species["zebra"].corrected_count
    assert (total.value, service.get_metrics().frames.reviewed_count) == (pytest.approx(700), 24)
    assert total.upper_margin < legacy_total.upper_margin


def test_manually_selected_verdicts_are_not_part_of_sample(tmp_path, open_service):
    service = open_service(write_count_run(tmp_path, [Detections.from_arrays(np.full((40, 2), 9))] * 10))
    last_id = list_sample_detections(service, 99)[-1]
    service.set_verdicts([(detection_id, None) for detection_id in range(1, 401) if detection_id != last_id])
    metrics = service.get_metrics()
    zebra = metrics.species["zebra"]
    assert (metrics.thumbnails.reviewed_count, zebra.precision, zebra.checked_count) == (0, None, 1)


def test_parts_partition_crowded_frame(tmp_path, open_service):
    xy = np.random.default_rng(0).normal((700, 200), 40, (700, 2))
    service = open_service(write_count_run(tmp_path, [Detections.from_arrays(xy)]))
    boxes = [get_part_box(service.results, 0, part) for part in range(count_parts(service.get_frame(0)))]
    is_inside = np.array([is_inside_box(xy, box) for box in boxes])
    assert (is_inside.sum(axis=0) == 1).all() and 35 < is_inside.sum(axis=1).min() <= is_inside.sum(axis=1).max() < 55
    assert sum((right - left) * (bottom - top) for left, top, right, bottom in boxes) == 1000 * 600


def test_missed_animal_in_several_frames_counts_once(tmp_path, open_service):
    rng, route = np.random.default_rng(0), build_lawnmower_route(1, 1500, step_m=10)  # six frames show each point
    detected_points = rng.uniform(-45, 45, 300) + 1j * rng.uniform(0, 1500, 300)
    missed_points = rng.uniform(-45, 45, 300) + 1j * np.arange(2, 1500, 5)
    service = open_service(write_census_run(tmp_path, route, detected_points))
    service.set_verdicts([(detection_id, "zebra") for detection_id in service.results.best_detection_ids.tolist()])
    while service.get_metrics().frames.remaining_count or service.get_metrics().frames.reviewed_count < 30:
        page = serialize_frame_page(service, "sample")
        annotated_xy = np.reshape([annotation["xy"] for annotation in page["annotations"]], (-1, 2))
        missed_xy = service.get_frame(page["frame_index"]).georeference.ground_to_image(missed_points)
        for xy in missed_xy[is_inside_box(missed_xy, page["box"])]:
            if not (np.abs(annotated_xy - xy).max(axis=1) < 0.5).any():
                service.add_animal(page["frame_index"], xy.tolist(), "zebra")
        service.mark_searched(page["frame_index"], page["part"], is_sampled=True)
    metrics = service.get_metrics().species["zebra"]
    assert len(np.unique(service.state.added_ground_points.round(1))) == len(service.state.additions) < 270
    assert metrics.corrected_count.value == pytest.approx(600, abs=15)
    assert metrics.recall.value == pytest.approx(0.5, abs=0.02)


def test_verdict_on_any_observation_applies_to_its_animal(tmp_path, open_service):
    def get_first_annotation(frame_index):
        return FrameAnnotations(service.state, service.get_frame(frame_index)).list_annotations()[0]

    service = open_service(write_census_run(tmp_path, build_lawnmower_route(1, 40, step_m=10), [20j, 10 + 20j]))
    service.set_verdicts([(get_first_annotation(0).id, None)])
    assert get_first_annotation(4).species == -1
    service.set_verdicts([(get_first_annotation(4).id, " Gnu ")])
    service.add_animal(2, (100, 100), "gnu")
    counts = {name: metrics.checked_count for name, metrics in service.get_metrics().species.items()}
    assert counts == {"zebra": 1, "Gnu": 2}


def test_thumbnail_locates_higher_score_duplicate(tmp_path, open_service):
    detections = Detections.from_arrays([(100, 100), (106, 100), (500, 100)], score=[0.9, 0.6, 0.7])
    page = serialize_thumbnail_page(open_service(write_count_run(tmp_path, [detections])), "score_ascending", 0)
    assert [item["higher_score_offsets"] for item in page["items"]] == [[[pytest.approx(-0.1), 0]], [], []]
