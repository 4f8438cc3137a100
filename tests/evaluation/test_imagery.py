from pathlib import Path

import numpy as np

from builders import build_model_info, write_image
from edgecount.datasets import LabelledImage
from edgecount.detection import ImagerySummary
from edgecount.evaluation import summarize_imagery
from edgecount.evaluation.imagery import _assign_folds
from edgecount.structures import Detections, resize_image


def test_a_clip_and_runs_of_consecutive_photos_are_held_out_together():
    clips = [Path(f"clips/DJI_00{clip}_MOV-{frame}.jpg") for clip in (40, 43) for frame in (1, 90)]
    folds = _assign_folds(clips + [Path(f"photos/img_{index:03}.jpg") for index in range(48)])
    assert folds[0] == folds[1] != folds[2] == folds[3] and not set(folds[:4]) & set(folds[4:])
    assert folds[4] == folds[6] != folds[7]


def test_images_are_summarized_at_their_zoom_and_without_directories_of_empty_ground(tmp_path, colony):
    pixels, xy = colony
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    images = [
        LabelledImage(
            write_image(tmp_path / "a/1.jpg", resize_image(pixels, 2)), (2000, 1400), Detections.from_arrays(2 * xy)
        ),
        LabelledImage(write_image(tmp_path / "empty/1.png", noise), (200, 200), Detections.from_arrays()),
    ]
    summary = ImagerySummary.decode(summarize_imagery(images, build_model_info(), [0.5, 1]))
    assert summary.check_frame(pixels, xy, 1).unfamiliar_detections < 0.2
    assert summary.check_frame(noise, xy[:0], 1).unfamiliar_ground == 1
    assert summarize_imagery(images[1:], build_model_info()) is summarize_imagery([], build_model_info()) is None
