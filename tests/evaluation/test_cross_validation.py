from pathlib import Path

import numpy as np
import pytest

from edgecount.datasets import LabelledImage
from edgecount.evaluation.thresholds import split_folds
from edgecount.structures import Detections


@pytest.mark.parametrize(
    "label_counts, expected",
    [
        ({"a_x0_y0.jpg": 5, "a_x9_y0.jpg": 5, "b_x0_y0.jpg": 4, "c_x0_y0.jpg": 4}, [[0, 1], [2, 3]]),
        ({"a_x0_y0.jpg": 5, "a_x9_y0.jpg": 4, "b_x0_y0.jpg": 0, "c_x0_y0.jpg": 0}, [[0, 2], [1, 3]]),
        ({"a.jpg": 5, "b.jpg": 0}, [[0, 1]]),
    ],
)
def test_folds_separate_source_images_and_both_have_labels(label_counts, expected):
    images = [
        LabelledImage(Path(name), (100, 100), Detections.from_arrays(np.ones((count, 2))))
        for name, count in label_counts.items()
    ]
    assert split_folds(images) == expected
