"""Adaptation from examples to a model, within a fixed budget of computation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from math import prod

import numpy as np
from scipy.special import expit

from edgecount.adaptation.examples import Example, ExampleSet
from edgecount.adaptation.features import FeatureMap, extract_features
from edgecount.adaptation.folds import Folds, assign_folds
from edgecount.adaptation.graph import LinearHead, attach_head, has_features
from edgecount.adaptation.head import fit_heads, sample_cells, shift_head
from edgecount.adaptation.proposals import adapt_proposal_stage, detect_proposals, plan_scenes
from edgecount.adaptation.report import ValidationReport, build_report, compute_match_metrics
from edgecount.adaptation.sampling import (
    Scene,
    View,
    count_tokens,
    list_plain_views,
    plan_augmented_views,
    sample_windows,
)
from edgecount.adaptation.validation import (
    THRESHOLD_LOGITS,
    apply_held_out_thresholds,
    detect_in_views,
    match_detections,
    select_threshold,
)
from edgecount.datasets import LabelledImage
from edgecount.detection import iter_evenly_spread
from edgecount.evaluation import summarize_imagery
from edgecount.inference import Model, ModelInfo
from edgecount.structures import Detections
from edgecount.utils import InputError, Progress

TOKEN_BUDGET = 60_000  # a core encodes about 1,200 tokens a second
# Fractions of the token budget. Augmented views also get what the plain views leave.
_PLAIN_FRACTION = 0.68
_AUGMENTED_FRACTION = 0.12
_RESOLUTION_FRACTION = 0.05  # for each of `_RESOLUTIONS`
_UNLABELLED_FRACTION = 0.1

_RESOLUTIONS = (2**-0.5, 2.0)
_RESOLUTION_TOLERANCE = 0.1  # the maximum relative change of F1 and of the count
# The cost of decoding and of the proposal stage, in pixels at the larger of the image's scale and this animal size.
_COST_ANIMAL_PX = 24
_MAX_LABELLED_PIXELS = 400_000_000
_MAX_UNLABELLED_PIXELS = 100_000_000
_MAX_IMAGES = 300
_MIN_SEARCHED_LABELS = 5
MIN_VALIDATED_F1 = 0.5
_MAX_SUGGESTIONS = 5


@dataclass(frozen=True)
class Adaptation:
    """An adapted model, its cross-validation, and the names of the unlabelled images that are best labelled next."""

    model: Model
    report: ValidationReport
    uncertain_images: list[str]


def check_parent(parent: Model) -> None:
    """Raise InputError unless `parent` can be adapted."""
    if parent.info.parent_sha256:
        raise InputError(f"{parent.name}: is already adapted; adapt its parent again, with the old and the new labels")
    if parent.engine or parent.info.precision != "fp32":
        raise InputError(f"{parent.name}: only an FP32 ONNX model can be adapted")
    if not (has_features(parent.proto) and parent.info.animal_px and len(parent.info.species) == 1):
        raise InputError(
            f"{parent.name}: is not a vit-heatmap model of one species with a known animal size, such as `animal`; "
            "fine-tune it with `edgecount train --init`"
        )


def adapt_model(
    parent: Model, examples: ExampleSet, progress: Progress, token_budget: int = TOKEN_BUDGET
) -> Adaptation:
    """Fit a new head on the frozen features of `parent`, and cross-validate it. The result is deterministic.

    Raises:
        InputError: An image cannot be read.
    """
    rng = np.random.default_rng(0)
    info = _build_info(parent, examples)
    labelled = _select_within_budget(examples.labelled, info, _MAX_LABELLED_PIXELS)
    if len(labelled) < len(examples.labelled):
        progress.note(f"{len(labelled):,} of {len(examples.labelled):,} images are used; `edgecount train` uses all")
    proposal_fit = adapt_proposal_stage(parent.proposal, info, labelled, progress)
    progress.note(proposal_fit.note)
    scenes = sample_windows(proposal_fit.scenes, _PLAIN_FRACTION * token_budget, rng)
    plain_views = list_plain_views(scenes)
    remaining_budget = (_PLAIN_FRACTION + _AUGMENTED_FRACTION) * token_budget - _sum_tokens(plain_views, info)
    training_views = plain_views + plan_augmented_views(scenes, remaining_budget, rng)
    probe_scenes = _select_probe_windows(scenes, _RESOLUTION_FRACTION * token_budget, rng)
    probe_views = [
        replace(view, resolution=factor) for factor in _RESOLUTIONS for view in list_plain_views(probe_scenes)
    ]

    unlabelled = _select_within_budget(examples.unlabelled, info, _MAX_UNLABELLED_PIXELS)
    unlabelled = [example for example in unlabelled if _is_readable(example, progress)]
    proposals = [Detections.from_arrays()] * len(unlabelled)
    if parent.proposal and unlabelled:
        proposals = detect_proposals(parent.proposal, info, unlabelled, progress)
    unlabelled_scenes = plan_scenes(unlabelled, info, proposals, proposal_fit.model)
    unlabelled_scenes = sample_windows(unlabelled_scenes, _UNLABELLED_FRACTION * token_budget, rng)
    all_scenes = scenes + unlabelled_scenes
    unlabelled_views = [view for view in list_plain_views(all_scenes) if view.scene_index >= len(scenes)]

    feature_maps = extract_features(parent, all_scenes, training_views + probe_views + unlabelled_views, progress)
    plain_maps = feature_maps[: len(plain_views)]
    probe_maps = feature_maps[len(training_views) : len(training_views) + len(probe_views)]
    unlabelled_maps = feature_maps[len(training_views) + len(probe_views) :]

    progress.advance(0, None, "cross-validation")
    folds = assign_folds(scenes)
    samples = sample_cells(feature_maps[: len(training_views)], scenes, folds, rng)
    *fold_heads, head = fit_heads(samples, len(info.species), folds.count)
    is_exhaustive = sum(int(scene.is_searched(scene.labels.xy).sum()) for scene in scenes) >= _MIN_SEARCHED_LABELS
    matches = match_detections(detect_in_views(plain_maps, scenes, fold_heads, folds), scenes, folds, is_exhaustive)
    threshold_index = select_threshold(matches)
    report = build_report(apply_held_out_thresholds(matches, folds.count), scenes, folds, is_exhaustive)
    head = shift_head(head, -THRESHOLD_LOGITS[threshold_index])  # a score of 0.5 is then the threshold

    # With `is_general`, every run reports its total as unvalidated.
    lowest_f1 = min(metrics["f1"] or 0 for metrics in report.by_species.values())
    is_validated = report.is_exhaustive and lowest_f1 >= MIN_VALIDATED_F1
    low, high = _measure_resolution_range(plain_maps + probe_maps, probe_scenes, fold_heads, folds, threshold_index)
    upscale_factor = plain_maps[0].logits.shape[0] // plain_maps[0].tokens.shape[0]
    model = Model(
        info.recipe, attach_head(parent, head, upscale_factor), info, proposal=proposal_fit.model
    ).replace_info(
        tested_px=(round(low * examples.animal_px, 2), round(high * examples.animal_px, 2)),
        validation={"fp32": report.metrics} if report.is_exhaustive else {},
        is_general=not is_validated,
        imagery=_summarize_examples(labelled, info),
    )
    return Adaptation(model, report, _rank_uncertain_images(unlabelled_maps, all_scenes, head))


def _build_info(parent: Model, examples: ExampleSet) -> ModelInfo:
    assert parent.info.animal_px
    return ModelInfo(
        recipe=f"{parent.info.recipe}-adapted",
        family="heatmap",
        species=examples.species,
        tiling=parent.info.tiling,
        animal_px=examples.animal_px,
        input_scale=parent.info.input_scale * parent.info.animal_px / examples.animal_px,
        animal_m=examples.animal_m,
        # The precisions that passed parity for the parent also hold here, since the encoder is the same.
        thresholds=dict.fromkeys(parent.info.thresholds, (0.5,) * len(examples.species)),
        int8_ranges=parent.info.int8_ranges,
        credit=parent.info.credit,
        parent_sha256=parent.sha256,
    )


def _select_within_budget(examples: Sequence[Example], info: ModelInfo, max_pixels: int) -> list[Example]:
    """Return an evenly spread subset. Images with and without labels alternate, so both keep their influence."""
    groups = (
        iter_evenly_spread([index for index, example in enumerate(examples) if bool(example.labels) == has_labels])
        for has_labels in (True, False)
    )
    order = [index for index in chain.from_iterable(zip_longest(*groups)) if index is not None]
    # One image of each species comes first, so that no species loses all its labels.
    first_indices = {species: index for index in reversed(order) for species in examples[index].labels.species.tolist()}
    order = list(dict.fromkeys([*first_indices.values(), *order]))[:_MAX_IMAGES]
    indices: list[int] = []
    pixel_count = 0.0
    for index in order:
        zoom = examples[index].zoom * _COST_ANIMAL_PX / (info.animal_px or 1)
        pixel_count += prod(examples[index].size_wh) * max(1, zoom) ** 2
        if pixel_count > max_pixels and len(indices) >= max(1, len(first_indices)):
            break
        indices.append(index)
    return [examples[index] for index in sorted(indices)]


def _is_readable(example: Example, progress: Progress) -> bool:
    try:
        example.load_pixels()
    except InputError as error:
        progress.note(f"Skipped {error}")
        return False
    return True


def _sum_tokens(views: Sequence[View], info: ModelInfo) -> int:
    return sum(count_tokens(view.window, info) for view in views)


def _select_probe_windows(scenes: Sequence[Scene], token_budget: float, rng: np.random.Generator) -> list[Scene]:
    """Return `scenes` with weight 1 for a random subset of the sampled windows that have labels, and otherwise 0."""
    members = [
        (scene_index, index)
        for scene_index, scene in enumerate(scenes)
        for index in np.flatnonzero((scene.weights > 0) & np.isinf(scene.priorities))
    ]
    probe_scenes = [replace(scene, weights=np.zeros(len(scene.windows))) for scene in scenes]
    for scene_index, index in rng.permutation(np.array(members)):
        if token_budget > 0:
            probe_scenes[scene_index].weights[index] = 1
            token_budget -= count_tokens(scenes[scene_index].windows[index], scenes[scene_index].info)
    return probe_scenes


def _measure_resolution_range(
    feature_maps: Sequence[FeatureMap],
    probe_scenes: Sequence[Scene],
    heads: Sequence[LinearHead],
    folds: Folds,
    threshold_index: int,
) -> tuple[float, float]:
    """Return the lowest and the highest resampling factor at which the held-out F1 and count of the probes hold."""
    probe_views = set(list_plain_views(probe_scenes))

    def evaluate_resolution(factor: float) -> tuple[float, float]:
        views = {replace(view, resolution=factor) for view in probe_views}
        maps = [feature_map for feature_map in feature_maps if feature_map.view in views]
        matches = match_detections(detect_in_views(maps, probe_scenes, heads, folds), probe_scenes, folds, False)
        metrics = compute_match_metrics(matches.select_thresholds(threshold_index), folds.count)
        return metrics["f1"] or 0, metrics["detected"] or 0

    reference_f1, reference_count = evaluate_resolution(1.0)
    factors = [1.0]
    for factor in _RESOLUTIONS:
        f1, count = evaluate_resolution(factor)
        is_count_preserved = abs(count - reference_count) <= _RESOLUTION_TOLERANCE * reference_count
        if f1 > (1 - _RESOLUTION_TOLERANCE) * reference_f1 and is_count_preserved:
            factors.append(factor)
    return min(factors), max(factors)


def _summarize_examples(examples: Sequence[Example], info: ModelInfo) -> str | None:
    files = [(example, example.path) for example in examples if example.path]
    images = [LabelledImage(path, example.size_wh, example.labels) for example, path in files]
    return summarize_imagery(images, info, [example.zoom for example, _ in files]) if images else None


def _rank_uncertain_images(feature_maps: Sequence[FeatureMap], scenes: Sequence[Scene], head: LinearHead) -> list[str]:
    """Rank by the variance of the count, if each peak is an animal with the probability of its score."""
    variances = np.zeros(len(scenes))
    for index, peaks in enumerate(detect_in_views(feature_maps, scenes, [head])):
        scores = peaks.score[peaks.score > expit(-2)]
        variances[index] = scores * (1 - scores) @ scenes[index].get_point_weights(peaks.xy[peaks.score > expit(-2)])
    order = np.argsort(-variances, kind="stable")[:_MAX_SUGGESTIONS]
    return [scenes[index].example.name for index in order if variances[index] > 0]
