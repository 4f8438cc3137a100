"""A review's metrics: precision, recall, and each species' corrected total."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edgecount.review import estimators
from edgecount.review.estimators import IntervalEstimate, MissSample
from edgecount.review.frame_annotations import FrameAnnotations
from edgecount.review.sampling import MIN_THUMBNAILS, ReviewSample, find_counted_detections, get_part_box, is_inside_box
from edgecount.review.state import UNDECIDED, ReviewState

_MIN_ANIMALS_FOR_RECALL = 30  # true animals in the sampled frames
_MIN_THUMBNAILS_FOR_PRECISION = 48
_LEGACY_MIN_THUMBNAILS = 48  # of each stratum, in design 1
_LEGACY_MIN_FRAMES = 8  # of each stratum, in design 1

ReviewStatus = Literal["unreviewed", "partly reviewed", "corrected", "fully reviewed"]


@dataclass(frozen=True)
class SampleProgress:
    """How many items of a random sample are reviewed, and how many more its minimum size needs."""

    reviewed_count: int
    remaining_count: int


@dataclass(frozen=True)
class SpeciesReviewMetrics:
    """The metrics of one species. An estimate is None until its sample is large enough.

    Attributes:
        model_count: The total before review.
        checked_count: That total after the rejections, relabellings and additions so far.
        corrected_count: The true total, extrapolated from both random samples.
    """

    model_count: int
    checked_count: int
    corrected_count: IntervalEstimate | None
    precision: IntervalEstimate | None
    recall: IntervalEstimate | None

    def format_lines(self, status: ReviewStatus) -> list[str]:
        """Returns the value of `lines` in review.json."""
        lines = []
        if status == "fully reviewed":
            lines.append(f"Checked: {self.checked_count:,}")
        elif total := self.corrected_count:
            lines.append("Corrected: {:,.0f} (95% interval {:,.0f} to {:,.0f})".format(total.value, *total.interval))
        elif self.checked_count != self.model_count:
            lines.append(f"With the decisions so far: {self.checked_count:,}")
        for name, rate in (("Precision", self.precision), ("Recall", self.recall)):
            if rate:
                suffix = " ({:.1%} to {:.1%})".format(*rate.interval) if rate.lower_margin or rate.upper_margin else ""
                lines.append(f"{name} {rate.value:.1%}{suffix}")
        if self.corrected_count and not self.recall:
            lines.append(f"No recall: the sampled frames hold fewer than {_MIN_ANIMALS_FOR_RECALL} animals")
        return lines


@dataclass(frozen=True)
class ReviewMetrics:
    """A review's status, its metrics by species name, and the progress of its two random samples."""

    status: ReviewStatus
    species: dict[str, SpeciesReviewMetrics]
    thumbnails: SampleProgress
    frames: SampleProgress

    @property
    def status_text(self) -> str:
        """The value of `standing` in review.json."""
        counts = {"pictures": self.thumbnails.remaining_count, "frames": self.frames.remaining_count}
        remaining = " and ".join(f"{count} more {name}" for name, count in counts.items() if count)
        return {
            "unreviewed": "Not reviewed: nobody has checked these totals by eye.",
            "partly reviewed": f"Partly reviewed: a corrected total needs {remaining} of the random sample.",
            "corrected": f"Corrected from a random sample of {self.thumbnails.reviewed_count:,} pictures and "
            f"{self.frames.reviewed_count:,} frames.",
            "fully reviewed": "Every picture and frame has been checked.",
        }[self.status]

    def to_json(self) -> dict[str, Any]:
        """Returns the contents of review.json. The keys are a stored format."""
        species = {
            name: {
                "model": metrics.model_count,
                "checked": metrics.checked_count,
                "corrected": _serialize_estimate(metrics.corrected_count),
                "precision": _serialize_estimate(metrics.precision),
                "recall": _serialize_estimate(metrics.recall),
                "lines": metrics.format_lines(self.status),
            }
            for name, metrics in self.species.items()
        }
        return {
            "state": self.status,
            "corrected": self.status in ("corrected", "fully reviewed"),
            "standing": self.status_text,
            "species": species,
            "pictures": {"done": self.thumbnails.reviewed_count, "wanted": self.thumbnails.remaining_count},
            "frames": {"done": self.frames.reviewed_count, "wanted": self.frames.remaining_count},
        }


def _serialize_estimate(estimate: IntervalEstimate | None) -> dict[str, Any] | None:
    if estimate is None:
        return None
    return {"value": estimate.value, "standard_error": estimate.standard_error, "interval": estimate.interval}


class _Stratum:
    """`members` are in random order, and `sampled` is their reviewed prefix. The masks are indexed by member."""

    def __init__(
        self, members: NDArray[np.intp], min_size: int, is_reviewed: NDArray[np.bool_], is_sampled: NDArray[np.bool_]
    ) -> None:
        self.members = members
        self.sampled = members
        if not is_reviewed[members].all():
            # The prefix ends at the last item that was shown as part of the sample. The reviewer selected the others.
            prefix = members[: is_reviewed[members].argmin()]
            self.sampled = prefix[: np.flatnonzero(is_sampled[prefix]).max(initial=-1) + 1]
        self.min_size = min(min_size, len(members))
        self.remaining_count = max(0, self.min_size - len(self.sampled))


class _ReviewedSample:
    """The reviewed part of the current sampling design, or of design 1 if `is_legacy`."""

    def __init__(self, state: ReviewState, sample: ReviewSample, is_legacy: bool = False) -> None:
        is_searched = np.array([part in state.searched_parts for part in sample.frame_parts], bool)
        is_sampled = np.array([state.searched_parts.get(part, False) for part in sample.frame_parts], bool)
        self.is_search_complete = bool(is_searched.all())
        self.frames = [
            _Stratum(members, _LEGACY_MIN_FRAMES if is_legacy else sample.min_sizes[index], is_searched, is_sampled)
            for index, members in enumerate(sample.legacy_strata if is_legacy else sample.strata)
        ]
        self.is_in_sampled_frame = np.zeros(len(state.verdicts), bool)
        for index in np.concatenate([stratum.sampled for stratum in self.frames]):
            detection_ids = find_counted_detections(state.results, *sample.frame_parts[index])
            self.is_in_sampled_frame[state.results.animal_indices[detection_ids]] = True
        is_decided = state.verdicts != UNDECIDED
        is_sampled = state.is_sampled | self.is_in_sampled_frame
        min_size = _LEGACY_MIN_THUMBNAILS if is_legacy else MIN_THUMBNAILS
        self.thumbnails = [_Stratum(members, min_size, is_decided, is_sampled) for members in sample.animal_strata]
        remaining_count = sum(stratum.remaining_count for stratum in self.frames + self.thumbnails)
        self.has_min_size = state.has_decisions and not remaining_count


def compute_review_metrics(state: ReviewState, sample: ReviewSample | None = None) -> ReviewMetrics:
    """Computes precision, recall and the corrected total of each species.

    False positives raise a count and misses lower it, so there is no corrected total until both are measured.

    Args:
        state: The flight and its decisions.
        sample: The random order. The default is the one that the review page presents for this flight.

    Returns:
        Metrics for the model's species, and for every other species that has an animal.
    """
    sample = sample or ReviewSample(state.results)
    reviewed = _ReviewedSample(state, sample)
    # A review that began under design 1 uses that design's minimum until it reaches the current one.
    if state.has_legacy_sample and not reviewed.has_min_size:
        legacy = _ReviewedSample(state, sample, is_legacy=True)
        reviewed = legacy if legacy.has_min_size else reviewed
    status: ReviewStatus = "partly reviewed" if state.has_decisions else "unreviewed"
    searches = None
    if reviewed.has_min_size:
        is_complete = reviewed.is_search_complete and (state.verdicts != UNDECIDED).all()
        status = "fully reviewed" if is_complete else "corrected"
        searches = _SearchResults(state, sample, reviewed)
    model_counts = state.count_by_species(state.results.animal_species).tolist()
    checked_counts = state.count_by_species(np.r_[state.current_species, state.added_species]).tolist()
    metrics = {}
    for species, name in enumerate(state.species_names):
        if name not in state.results.species_names and not checked_counts[species]:
            continue
        by_model_species = {
            index: _estimate_verdict_count(state, stratum, reviewed.is_in_sampled_frame, species)
            for index, stratum in enumerate(reviewed.thumbnails)
            if len(stratum.sampled) >= min(len(stratum.members), _MIN_THUMBNAILS_FOR_PRECISION)
        }
        true_positives = by_model_species.pop(species, None)
        precision = true_positives * (1 / model_counts[species]) if true_positives and model_counts[species] else None
        total = recall = None
        if searches:
            true_positives = true_positives or IntervalEstimate(0)
            false_negatives = IntervalEstimate.sum([*by_model_species.values(), searches.estimate_misses(species)])
            total = IntervalEstimate.sum([true_positives, false_negatives])
            if searches.animal_counts[species] >= _MIN_ANIMALS_FOR_RECALL and total.value:
                recall = estimators.estimate_recall(true_positives, false_negatives)
        metrics[name] = SpeciesReviewMetrics(model_counts[species], checked_counts[species], total, precision, recall)
    return ReviewMetrics(status, metrics, _count_progress(reviewed.thumbnails), _count_progress(reviewed.frames))


def _count_progress(strata: Sequence[_Stratum]) -> SampleProgress:
    reviewed_count = sum(len(stratum.sampled) for stratum in strata)
    return SampleProgress(reviewed_count, sum(stratum.remaining_count for stratum in strata))


def _estimate_verdict_count(
    state: ReviewState, stratum: _Stratum, is_in_sampled_frame: NDArray[np.bool_], species: int
) -> IntervalEstimate:
    """How many of a stratum's animals are of `species`.

    Verdicts in the sampled frames count exactly, and the thumbnails estimate the rest. Any other verdict was
    selected by the reviewer, so it only bounds the result.
    """
    is_match = state.verdicts == species
    is_decided = state.verdicts != UNDECIDED
    is_exact = is_in_sampled_frame & is_decided
    members = stratum.members
    sampled = stratum.sampled[~is_exact[stratum.sampled]]
    exact_count = IntervalEstimate(int((is_match & is_exact)[members].sum()))
    population_size = int((~is_exact[members]).sum())
    other_count = estimators.estimate_success_count(population_size, len(sampled), int(is_match[sampled].sum()))
    confirmed_count = int(is_match[members].sum())
    max_count = confirmed_count + int((~is_decided[members]).sum())
    return IntervalEstimate.sum([exact_count, other_count]).clip(confirmed_count, max_count)


class _SearchResults:
    """The animals added in the sampled frames. An animal that k frames show is 1/k of a miss in each."""

    def __init__(self, state: ReviewState, sample: ReviewSample, reviewed: _ReviewedSample) -> None:
        results = state.results
        species_count = len(state.species_names)
        self._sample = sample
        self._reviewed = reviewed
        self._added_counts = state.count_by_species(state.added_species)
        self._miss_counts: list[NDArray[np.float64]] = []  # for each stratum: (sampled frames, species)
        self._animal_weights: list[float] = []
        weights = 1 / results.count_covering_frames(state.added_ground_points)
        is_sampled_addition = np.zeros(len(weights), bool)
        for stratum in reviewed.frames:
            miss_counts = np.zeros((len(stratum.sampled), species_count))
            centres = np.zeros(len(stratum.sampled), complex)
            for row, index in enumerate(stratum.sampled):
                frame = results.get_frame(sample.frame_parts[index][0])
                box = get_part_box(results, *sample.frame_parts[index])
                is_inside = is_inside_box(FrameAnnotations(state, frame).project_additions(), box)
                is_sampled_addition |= is_inside
                miss_counts[row] = np.bincount(state.added_species[is_inside], weights[is_inside], species_count)
                [centres[row]] = frame.image_to_ground(np.reshape(box, (2, 2)).mean(axis=0, keepdims=True))
            self._miss_counts.append(miss_counts)
            mean_weight = np.mean(1 / results.count_covering_frames(centres)) if len(centres) else 1
            self._animal_weights.append(float(mean_weight))
        species = np.r_[state.current_species[reviewed.is_in_sampled_frame], state.added_species[is_sampled_addition]]
        self.animal_counts = state.count_by_species(species)

    def estimate_misses(self, species: int) -> IntervalEstimate:
        """The estimate is at least the number of additions, in the sample or outside it."""
        added_count = int(self._added_counts[species])
        if self._reviewed.is_search_complete:
            return IntervalEstimate(added_count)
        strata = self._reviewed.frames
        cluster_sizes = self._sample.get_cluster_sizes([stratum.members for stratum in strata], species)
        sizes = [len(stratum.members) for stratum in strata]
        miss_counts = [counts[:, species] for counts in self._miss_counts]
        samples = list(map(MissSample, sizes, miss_counts, self._animal_weights, cluster_sizes))
        size_ratio = _count_progress(strata).reviewed_count / sum(stratum.min_size for stratum in strata)
        return estimators.estimate_miss_count(samples, size_ratio).clip(added_count)
