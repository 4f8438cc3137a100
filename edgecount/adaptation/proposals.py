"""Adaptation of the proposal stage, so that it does not hide the new species from the second stage."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from edgecount.adaptation.examples import Example
from edgecount.adaptation.sampling import Scene, get_network_animal_px, plan_scene
from edgecount.detection import MIN_PROPOSAL_THRESHOLD, Detector, fit_proposal_threshold, match_proposal_scale
from edgecount.inference import Model, ModelInfo, open_backend
from edgecount.structures import Detections
from edgecount.utils import Progress

_RECALL = 0.98
_THRESHOLD_RATIO = 0.8  # other images have animals with lower scores than the few that are labelled
_MATCH_RADIUS = 0.5  # in animal lengths
_MAX_HIDDEN_FRACTION = 0.05


@dataclass(frozen=True)
class ProposalFit:
    """The adapted first stage, or None if the second stage must process every tile, and the planned scenes."""

    model: Model | None
    scenes: list[Scene]
    note: str


def detect_proposals(
    model: Model, info: ModelInfo, examples: Sequence[Example], progress: Progress
) -> list[Detections]:
    """Return the detections of a first stage in each example, down to the lowest threshold, in image pixels."""
    stage_info = match_proposal_scale(model.info, info)
    thresholds = [MIN_PROPOSAL_THRESHOLD] * len(stage_info.species)
    proposals = []
    with closing(open_backend(model, "cpu")) as backend, Detector(stage_info, backend, thresholds) as detector:
        for example in examples:
            proposals.append(detector.detect(example.load_pixels(), example.zoom))
            progress.advance(len(proposals), len(examples), "proposals")
    return proposals


def plan_scenes(
    examples: Sequence[Example], info: ModelInfo, proposals: Sequence[Detections], stage: Model | None
) -> list[Scene]:
    """Plan the windows that a model with the first stage `stage` processes."""
    threshold = min(stage.info.thresholds["fp32"]) if stage else 0
    return [
        plan_scene(example, info, points[points.score >= threshold], is_dense=stage is None)
        for example, points in zip(examples, proposals, strict=True)
    ]


def adapt_proposal_stage(
    parent: Model | None, info: ModelInfo, examples: Sequence[Example], progress: Progress
) -> ProposalFit:
    """Lower the threshold of the first stage `parent` until it proposes the labels, or drop it if it cannot."""
    if parent is None:
        scenes = plan_scenes(examples, info, [Detections.from_arrays()] * len(examples), None)
        return ProposalFit(None, scenes, "The parent has no proposal stage, so the model processes every tile")
    proposals = detect_proposals(parent, info, examples, progress)
    factors = [info.input_scale * example.zoom for example in examples]
    fitted_threshold = fit_proposal_threshold(
        [points.scale_coordinates(factor) for points, factor in zip(proposals, factors, strict=True)],
        [example.labels.scale_coordinates(factor) for example, factor in zip(examples, factors, strict=True)],
        _MATCH_RADIUS * get_network_animal_px(info),
        _RECALL,
    )
    threshold = max(min(_THRESHOLD_RATIO * fitted_threshold, *parent.info.thresholds["fp32"]), MIN_PROPOSAL_THRESHOLD)
    thresholds = dict.fromkeys(parent.info.thresholds, (threshold,) * len(parent.info.species))
    stage = replace(parent, info=match_proposal_scale(parent.info, info)).replace_info(thresholds=thresholds)
    scenes = plan_scenes(examples, info, proposals, stage)
    is_proposed = np.concatenate([scene.is_proposed for scene in scenes])
    summary = f"The proposal stage passes {is_proposed.sum():,} of {len(is_proposed):,} labels"
    if np.count_nonzero(~is_proposed) <= max(1, _MAX_HIDDEN_FRACTION * len(is_proposed)):
        return ProposalFit(stage, scenes, f"{summary} at threshold {threshold:.3f}")
    note = f"{summary}, so it was removed. The model processes every tile, which is slow; see --distil"
    return ProposalFit(None, plan_scenes(examples, info, proposals, None), note)
