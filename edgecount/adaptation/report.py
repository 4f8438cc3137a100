"""The cross-validated figures of an adaptation, and the decision whether it needs more labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from edgecount.adaptation.folds import Folds
from edgecount.adaptation.sampling import Scene
from edgecount.adaptation.validation import Matches
from edgecount.evaluation import Metrics, get_match_radius_px

_CONFIDENCE = 0.9
_MIN_F1 = 0.8
_MAX_TOTAL_MARGIN = 0.2
_MIN_LABELS_PER_SPECIES = 30
_MAX_LISTED_IMAGES = 5


@dataclass(frozen=True)
class ImageCount:
    """One image's held-out result. The counts are estimates if only a sample of its windows was processed."""

    name: str
    labelled: int
    missed: int
    false_positives: int


@dataclass(frozen=True)
class ValidationReport:
    """Figures from cross-validation. No image is scored by a head or a threshold that was fitted on it.

    Attributes:
        metrics: `f1`, `precision` and `recall` at `radius_px`, and `mae` in animals per image. `total_error` is the
            folds' mean absolute count error, as a fraction, with the sign of their sum. `total_margin` is the
            half-width of a 90% interval for the relative error of a large total on similar imagery.
        by_species: `labelled`, `f1`, `precision`, `recall`, `total_error` and `total_margin` of each species.
        is_spatial: The folds are strips of the images, because fewer than three independent images have labels.
        is_exhaustive: The figures are from fully labelled regions. Otherwise they cover only the reviewed detections.
        worst_images: The labelled images with the most errors, worst first.
        deficiencies: One sentence for each reason to label more images.
    """

    metrics: Metrics
    by_species: dict[str, Metrics]
    is_spatial: bool
    is_exhaustive: bool
    worst_images: list[ImageCount]
    deficiencies: list[str]


def compute_match_metrics(matches: Matches, fold_count: int) -> Metrics:
    """Return the metrics of `matches` at their one threshold."""
    (true_positives,), (detected,), labelled = matches.sum_counts()
    metrics: Metrics = {
        "labelled": round(labelled),
        "detected": round(detected),
        "precision": float(true_positives / detected) if detected else None,
        "recall": float(true_positives / labelled) if labelled else None,
        "f1": float(2 * true_positives / (detected + labelled)) if labelled else None,
    }
    if not labelled:
        return metrics | {"total_error": None, "total_margin": None}
    errors = np.bincount(matches.folds, _compute_item_errors(matches), fold_count)
    # The folds' errors cancel by construction, since each threshold balances the other folds. Their sum is no evidence.
    total_error = np.copysign(np.abs(errors).sum(), errors.sum()) / labelled
    # Misses and false positives are counts, so their variance is at least that of a Poisson distribution.
    poisson_variance = labelled + detected - 2 * true_positives + 1
    standard_error = np.sqrt(max(np.square(errors).sum(), poisson_variance)) / labelled
    margin = abs(errors.sum()) / labelled + stdtrit(fold_count - 1, (1 + _CONFIDENCE) / 2) * standard_error
    return metrics | {"total_error": float(total_error), "total_margin": float(margin)}


def _compute_item_errors(matches: Matches) -> np.ndarray:
    return np.asarray(matches.true_positives[0] + matches.false_positives[0] - matches.labelled)


def build_report(matches: Matches, scenes: Sequence[Scene], folds: Folds, is_exhaustive: bool) -> ValidationReport:
    """Summarize `matches`, which are at their held-out thresholds."""
    info = scenes[0].info
    labelled, true_positives, false_positives, errors = (
        np.bincount(matches.scenes, values, len(scenes))
        for values in (
            matches.labelled,
            *matches.true_positives,
            *matches.false_positives,
            _compute_item_errors(matches),
        )
    )
    metrics = compute_match_metrics(matches, folds.count) | {
        "images": len(scenes),
        "radius_px": get_match_radius_px(info.animal_px),
        "mae": float(np.abs(errors).mean()),
        "folds": folds.count,
    }
    by_species = {
        name: compute_match_metrics(matches[matches.species == index], folds.count)
        for index, name in enumerate(info.species)
    }
    images = [
        ImageCount(scene.example.name, *(round(count) for count in counts))
        for scene, *counts in zip(scenes, labelled, labelled - true_positives, false_positives, strict=True)
    ]
    images = sorted(images, key=lambda image: -image.missed - image.false_positives)[:_MAX_LISTED_IMAGES]
    worst_images = [image for image in images if image.missed or image.false_positives]

    deficiencies = []
    if not is_exhaustive:
        deficiencies.append("too few animals are in fully searched frames, so missed animals were not measured")
    elif folds.is_spatial:
        deficiencies.append("fewer than 3 independent images have labels, so other images may be counted less well")
    for name, values in by_species.items():
        if (values["labelled"] or 0) < _MIN_LABELS_PER_SPECIES:
            deficiencies.append(f"{name} has {values['labelled']} labels, fewer than {_MIN_LABELS_PER_SPECIES}")
        elif (f1 := values["f1"] or 0) < _MIN_F1:
            deficiencies.append(f"the F1 of {name} is {f1:.2f}, below {_MIN_F1}")
        elif (margin := values["total_margin"] or 0) > _MAX_TOTAL_MARGIN:
            deficiencies.append(f"the total of {name} is uncertain by {margin:.0%}, more than {_MAX_TOTAL_MARGIN:.0%}")
    return ValidationReport(metrics, by_species, folds.is_spatial, is_exhaustive, worst_images, deficiencies)
