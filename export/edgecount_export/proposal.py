"""Assembly of a two-stage model, and the fit of its proposal threshold for recall."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from math import ceil

import numpy as np

from edgecount.datasets import LabelledImage
from edgecount.detection import (
    MIN_PROPOSAL_THRESHOLD,
    Detector,
    Tile,
    compute_proposal_thresholds,
    match_proposal_scale,
)
from edgecount.detection.cascade import count_tile_pixels
from edgecount.detection.windows import detect_by_region_growing
from edgecount.inference import Model, ModelInfo, open_backend
from edgecount.media import read_image
from edgecount.structures import Detections
from edgecount.utils import InputError, Progress

_PROPOSAL_RECALL = 0.99
# In descending order. A higher threshold would save little time, and a small sample could justify it by chance.
_CANDIDATE_THRESHOLDS = np.geomspace(0.25, MIN_PROPOSAL_THRESHOLD, 16).round(3).tolist()


def attach_proposal(model: Model, proposal: Model) -> Model:
    """Return `model` with `proposal` as its first stage, at lowered thresholds. Of two stages, the first is taken.

    Raises:
        InputError: The two models cannot form a cascade.
    """
    if model.info.family != "heatmap":
        raise InputError(f"--proposal: {model.name} is not a heatmap model; pass the small model to `count --scout`")
    if proposal.engine or proposal.info.precision != "fp32":
        raise InputError(f"--proposal: {proposal.name} is not an FP32 ONNX model or a checkpoint")
    if (model.info.animal_px is None) != (proposal.info.animal_px is None):
        raise InputError("--proposal: only one of the models records its animal size; train both with --animal-px")
    stage = proposal.proposal or proposal
    stage = replace(stage, info=match_proposal_scale(stage.info, model.info))
    thresholds = {
        precision: tuple(compute_proposal_thresholds(stage.info, precision, model.info, "--proposal"))
        for precision in stage.info.thresholds
    }
    model = model.replace_info(tiling=model.info.tiling.model_copy(update={"has_windows": True}))
    return replace(model, proposal=stage if proposal.proposal else stage.replace_info(thresholds=thresholds))


def replace_proposal_threshold(model: Model, threshold: float) -> Model:
    """Return a two-stage model whose first stage has `threshold` for every species and precision."""
    assert model.proposal
    info = model.proposal.info
    thresholds = dict.fromkeys(info.thresholds, (threshold,) * len(info.species))
    return replace(model, proposal=model.proposal.replace_info(thresholds=thresholds))


def calibrate_proposal(model: Model, images: Sequence[LabelledImage], progress: Progress) -> Model:
    """Return `model` with the highest proposal threshold that retains nearly all detections of the lowest one."""
    info = model.info
    scenes = []
    with (
        closing(open_backend(replace_proposal_threshold(model, MIN_PROPOSAL_THRESHOLD), "cpu")) as backend,
        Detector(info, backend) as detector,
    ):
        assert detector.proposal_detector
        for image in images:
            pixels = read_image(image.path)
            stages = (stage.detect(pixels) for stage in (detector.proposal_detector, detector))
            proposals, targets = (detections.scale_coordinates(info.input_scale) for detections in stages)
            width_px, height_px = (ceil(side_px * info.input_scale) for side_px in image.size_wh)
            scenes.append((proposals, targets, (width_px, height_px)))
            progress.advance(len(scenes), len(images), "proposal threshold")
    if not (target_count := sum(len(targets) for _, targets, _ in scenes)):
        progress.note("The model finds no animal in the images, so the proposal threshold was not fitted")
        return model
    for threshold in _CANDIDATE_THRESHOLDS:
        retained_count = sum(simulate_cascade(*scene, info, threshold)[0] for scene in scenes)
        if retained_count >= _PROPOSAL_RECALL * target_count:
            break
    progress.note(f"Proposal threshold {threshold:.3f} retains {retained_count:,} of {target_count:,} detections")
    return replace_proposal_threshold(model, threshold)


def simulate_cascade(
    proposals: Detections, targets: Detections, size_wh: tuple[int, int], info: ModelInfo, threshold: float
) -> tuple[int, int]:
    """Plan one image's windows as if the second stage found exactly `targets`. Lengths are in its network pixels.

    Returns:
        The number of targets that are found at the proposal `threshold`, and the number of pixels in the windows.
    """
    processed_windows: list[Tile] = []

    def find_peaks(windows: list[Tile]) -> list[Detections]:
        processed_windows.extend(windows)
        return [targets.select_within(window.xyxy) for window in windows]

    detections = detect_by_region_growing(proposals.xy[proposals.score >= threshold], size_wh, info, find_peaks)
    return len(detections), count_tile_pixels(processed_windows)
