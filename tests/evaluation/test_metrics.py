import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from edgecount.evaluation import compute_average_precision, compute_point_metrics, compute_recall_by_width
from edgecount.structures import Detections

build_detections = Detections.from_arrays


def test_point_metrics_equal_values_computed_by_hand():
    labels = [build_detections([(0, 0), (6, 0), (50, 50)]), build_detections([(9, 9)]), build_detections()]
    # Greedy matching would give (2, 0) the only label in range of (-4, 0). (9, 9) has the wrong species.
    detections = [
        build_detections([(2, 0), (-4, 0)]),
        build_detections([(9, 9)], species=1),
        build_detections([(50, 50), (1, 1)]),
    ]
    expected = {
        "precision": 2 / 5,
        "recall": 2 / 4,
        "f1": 4 / 9,
        "mae": 1,
        "rmse": (5 / 3) ** 0.5,
        "total_error": 0.25,
        "counting_accuracy": 0.75,
    }
    metrics = compute_point_metrics(detections, labels, 5)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_match_count_equals_that_of_an_assignment_solver():
    detection_xy, label_xy = np.random.default_rng(0).uniform(0, 100, (2, 300, 2))
    is_in_range = cdist(detection_xy, label_xy) <= 5
    metrics = compute_point_metrics([build_detections(detection_xy)], [build_detections(label_xy)], 5)
    assert metrics["recall"] == is_in_range[linear_sum_assignment(~is_in_range)].mean()


def test_undefined_metrics_are_none():
    metrics = compute_point_metrics([build_detections([(1, 1)])], [build_detections()], 5)
    assert [metrics[key] for key in ("precision", "recall", "total_error", "mae")] == [0, None, None, 1]


def build_coco_dataset(boxes_by_image):
    annotations = [
        {
            "image_id": index,
            "category_id": int(species),
            "bbox": [*(xy - wh / 2), *wh],
            "area": wh.prod(),
            "score": score,
        }
        for index, boxes in enumerate(boxes_by_image)
        for xy, wh, score, species in zip(boxes.xy, boxes.wh, boxes.score, boxes.species, strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(boxes_by_image))],
        "categories": [{"id": index} for index in range(3)],
        "annotations": [{**annotation, "id": index, "iscrowd": 0} for index, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    labels = [
        build_detections(rng.uniform(0, 200, (count, 2)), rng.uniform(8, 40, (count, 2)), 1, rng.integers(0, 2, count))
        for count in (0, 3, 40, 150)
    ]
    detections = []
    for image_labels in labels:
        resampled = image_labels[rng.integers(0, len(image_labels) or 1, 2 * len(image_labels))]
        boxes = Detections.concatenate([resampled, build_detections([(9, 9)], 9, species=2)])
        xy = boxes.xy + rng.normal(0, 2.5, boxes.xy.shape)
        wh = boxes.wh * rng.uniform(0.8, 1.2, boxes.wh.shape)
        detections.append(build_detections(xy, wh, rng.random(len(boxes)), boxes.species))
    reference = COCOeval(build_coco_dataset(labels), build_coco_dataset(detections), "bbox")
    reference.params.maxDets = [10_000]
    reference.evaluate()
    reference.accumulate()
    precision = reference.eval["precision"][:, :, :2, 0, 0]
    expected = {"map50": precision[0].mean(), "map": precision.mean()}
    assert compute_average_precision(detections, labels) == pytest.approx(expected, abs=1e-9)


def test_recall_by_width_uses_the_papers_bins():
    labels = build_detections([(100 * index, 0) for index in range(5)], [(5, 9), (6, 9), (10, 9), (21, 9), (51, 9)])
    bins = compute_recall_by_width([labels[np.array([0, 1, 4])]], [labels])
    expected = [(1, 1), (2, 0.5), (0, None), (1, 0), (1, 1)]
    assert [(metrics["labelled"], metrics["recall"]) for metrics in bins.values()] == expected
