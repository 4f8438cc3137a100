"""The corrected total and its interval, against flights with known errors."""

import numpy as np
import pytest

from edgecount.review.estimators import MissSample, estimate_miss_count
from edgecount.review.sampling import ReviewSample
from edgecount.storage import Decision
from reviewers import (
    compute_species_metrics,
    make_decisions,
    make_legacy_decisions,
    make_sample_decisions,
    simulate_count,
    write_ground_truth,
)


def draw_intervals(truth, rng, draw_count, review=make_sample_decisions):
    """Rows of the estimate and its two bounds, as ratios to the true total."""
    samples = (ReviewSample(truth.results, seed=int(seed)) for seed in rng.integers(2**32, size=draw_count))
    estimates = (compute_species_metrics(truth, sample, review(truth, sample)).corrected_count for sample in samples)
    return np.array([[estimate.value, *estimate.interval] for estimate in estimates]) / truth.total


def write_two_failed_frames(directory, scores=None):
    """40 frames of 28 detections. The first two contain 52 of the 71 misses."""
    return write_ground_truth(directory, np.random.default_rng(0), [27] * 40, [1] * 40, [36, 16, *[0, 1] * 19], scores)


@pytest.mark.parametrize(
    "settings, max_width", [({}, 0.35), ({"group_size": 20, "groups_per_frame": 0.2, "whole_groups": True}, 0.7)]
)
def test_interval_covers_true_total_of_simulated_reviews(tmp_path, settings, max_width):
    rng = np.random.default_rng(0)
    rows = [draw_intervals(simulate_count(tmp_path / str(index), rng, **settings), rng, 30) for index in range(10)]
    value, lower, upper = np.vstack(rows).T
    assert np.mean((lower <= 1) & (upper >= 1)) >= 0.93 and np.median(upper - lower) < max_width
    assert value.mean() == pytest.approx(1, abs=3 * value.std() / len(value) ** 0.5)


@pytest.mark.parametrize("review", [make_sample_decisions, make_legacy_decisions])
def test_interval_covers_misses_concentrated_in_two_frames(tmp_path, review):
    truth = write_two_failed_frames(tmp_path, scores=np.r_[0.9, 0.9, np.linspace(0.5, 0.8, 38)])  # misleading scores
    value, lower, upper = draw_intervals(truth, np.random.default_rng(0), 300, review).T
    assert np.mean((lower <= 1) & (upper >= 1)) >= 0.93
    assert value.mean() == pytest.approx(1, abs=0.01)


def test_larger_sample_narrows_interval_and_allows_for_one_whole_cluster():
    def estimate_upper_bound(sample_size):
        sample = MissSample(10**6, np.zeros(sample_size), animal_weight=1, cluster_size=10)
        return estimate_miss_count([sample], sample_size / 24).interval[1]

    assert (np.diff([estimate_upper_bound(size) for size in range(24, 100)]) < 0).all()
    exact_poisson_bound = -np.log(0.025)  # for a count of 0
    assert estimate_upper_bound(100) == pytest.approx(exact_poisson_bound * 10 * 10**6 / 100, rel=1e-3)


def test_low_score_frames_are_sampled_at_higher_rate(tmp_path):
    sample = ReviewSample(write_two_failed_frames(tmp_path, scores=np.linspace(0.5, 0.9, 40)).results)
    frames = np.array([frame_index for frame_index, _ in sample.frame_order[: sum(sample.min_sizes)]])
    assert len(frames) == 24 and (frames < 10).sum() / 10 > 1.8 * (frames >= 10).sum() / 30


def test_additions_outside_sample_raise_interval(tmp_path):
    truth = write_ground_truth(tmp_path, np.random.default_rng(0), [10] * 60, [0] * 60, [300] + [0] * 59)
    samples = (ReviewSample(truth.results, seed) for seed in range(100))
    sample = next(sample for sample in samples if (0, 0) not in sample.frame_order[:40])
    decisions = make_sample_decisions(truth, sample)
    assert compute_species_metrics(truth, sample, decisions).corrected_count.interval[1] < 900
    metrics = compute_species_metrics(truth, sample, decisions + make_decisions(truth, [], [(0, 0)], is_sampled=False))
    assert metrics.corrected_count.value == metrics.checked_count == 900
    assert metrics.corrected_count.interval[0] >= 300 + 240 and metrics.corrected_count.interval[1] > 900


def test_rejections_outside_sample_lower_interval(tmp_path):
    truth = write_ground_truth(tmp_path, np.random.default_rng(0), [10] * 60, [0] * 60, [0] * 60)
    sample = ReviewSample(truth.results)
    decisions = make_sample_decisions(truth, sample)
    undecided = sorted(set(range(1, 601)) - {decision.target for decision in decisions if decision.kind == "judge"})
    decisions += [Decision("judge", detection_id) for detection_id in undecided[:200]]
    metrics = compute_species_metrics(truth, sample, decisions)
    assert metrics.corrected_count.value == metrics.checked_count == 400 and metrics.corrected_count.interval[0] < 400


def test_full_review_is_exact_and_thumbnails_alone_give_only_precision(tmp_path):
    truth = simulate_count(tmp_path, np.random.default_rng(1), frame_count=120, groups_per_frame=0.5)
    sample = ReviewSample(truth.results)
    full = compute_species_metrics(truth, sample, make_sample_decisions(truth, sample, 10**6, 10**6))
    assert full.corrected_count.interval == (truth.total, truth.total) and full.checked_count == truth.total
    assert full.precision.value == pytest.approx(truth.is_real.mean())
    assert full.recall.value == pytest.approx(truth.is_real.sum() / truth.total)
    partial = compute_species_metrics(truth, sample, make_sample_decisions(truth, sample, frame_count=0))
    assert partial.precision and not partial.corrected_count and not partial.recall


def test_too_few_animals_give_no_recall(tmp_path):
    truth = simulate_count(tmp_path, np.random.default_rng(1), group_size=1, groups_per_frame=0.1)
    sample = ReviewSample(truth.results)
    metrics = compute_species_metrics(truth, sample, make_sample_decisions(truth, sample))
    assert metrics.corrected_count and metrics.recall is None and "No recall" in metrics.format_lines("corrected")[-1]
