"""Flights with known errors, and an error-free scripted review of them. The benchmarks use them too."""

from dataclasses import dataclass

import numpy as np

from edgecount.results import FlightResults
from edgecount.review import ReviewState, compute_review_metrics
from edgecount.review.sampling import MIN_THUMBNAILS, find_counted_detections, get_part_box, is_inside_box
from edgecount.storage import CURRENT_DESIGN, LEGACY_DESIGN, Decision, FlightDatabase
from edgecount.structures import Detections
from surveys import write_count_run


@dataclass
class ReviewGroundTruth:
    results: FlightResults
    is_real: np.ndarray  # for each of the flight's animals
    misses: dict  # by frame index: the IDs and the (N, 2) pixel positions of the missed animals that it shows

    @property
    def total(self):
        return int(self.is_real.sum()) + len(np.unique(np.concatenate([ids for ids, _ in self.misses.values()])))

    @classmethod
    def from_count(cls, results, is_real, missed_xy):
        """`missed_xy` has an (N, 2) array for each frame. No two frames show the same animal."""
        ends = np.cumsum([len(xy) for xy in missed_xy])
        misses = {
            frame.row.frame_index: (np.arange(end - len(xy), end), xy)
            for frame, end, xy in zip(results.frames, ends, missed_xy, strict=True)
        }
        return cls(results, np.array(is_real, bool), misses)


def load_results(directory):
    with FlightDatabase.open(directory / "flight.db") as database:
        return FlightResults(database)


def load_review_state(directory):
    with FlightDatabase.open(directory / "flight.db") as database:
        return ReviewState(FlightResults(database), database.read_decisions())


def write_ground_truth(directory, rng, true_counts, false_counts, miss_counts, scores=None):
    """A `count` with these numbers in each frame. `scores` is each frame's detection score; by default, random."""
    scores = rng.uniform(0.5, 1, len(true_counts)) if scores is None else scores
    detections, is_real = [], []
    for true_count, false_count, score in zip(true_counts, false_counts, scores, strict=True):
        xy = rng.uniform(0, (999, 599), (true_count + false_count, 2))
        detections.append(Detections.from_arrays(xy, score=score))
        is_real += [True] * true_count + [False] * false_count
    missed_xy = [rng.uniform(0, (999, 599), (count, 2)) for count in miss_counts]
    return ReviewGroundTruth.from_count(load_results(write_count_run(directory, detections)), is_real, missed_xy)


def simulate_count(
    directory,
    rng,
    frame_count=300,
    group_size=3,
    groups_per_frame=1.0,
    recall=0.85,
    false_rate=0.15,
    whole_groups=False,
):
    """Group sizes are geometric. `false_rate` is per animal. `whole_groups` are detected or missed entirely."""
    true_counts, miss_counts = [], []
    for _ in range(frame_count):
        sizes = rng.geometric(1 / group_size, rng.poisson(groups_per_frame))
        detected = sizes * (rng.random(len(sizes)) < recall) if whole_groups else rng.binomial(sizes, recall)
        true_counts.append(detected.sum())
        miss_counts.append(sizes.sum() - detected.sum())
    false_counts = rng.poisson(false_rate * group_size * groups_per_frame, frame_count)
    return write_ground_truth(directory, rng, true_counts, false_counts, miss_counts)


def make_decisions(truth, animals, frame_parts, is_sampled=True, design=CURRENT_DESIGN):
    """The decisions that the page stores for the thumbnails of `animals` and a search of `frame_parts`."""
    results, species = truth.results, truth.results.species_names[0]

    def make_verdict(animal, is_sampled):
        detection_id, name = int(results.best_detection_ids[animal]), species if truth.is_real[animal] else None
        return Decision("judge", detection_id, name, is_sampled=is_sampled, sample_design=design)

    decisions, added_ids = [make_verdict(animal, is_sampled) for animal in animals], set()
    for frame_index, part in frame_parts:
        part_animals = results.animal_indices[find_counted_detections(results, frame_index, part)]
        decisions += [make_verdict(animal, False) for animal in part_animals]
        ids, missed_xy = truth.misses[frame_index]
        is_new = is_inside_box(missed_xy, get_part_box(results, frame_index, part)) & ~np.isin(ids, list(added_ids))
        added_ids.update(ids[is_new].tolist())
        decisions += [Decision("add", None, species, frame_index, x, y) for x, y in missed_xy[is_new].tolist()]
        decisions.append(Decision("search", part, frame_index=frame_index, is_sampled=is_sampled, sample_design=design))
    return decisions


def make_sample_decisions(truth, sample, thumbnail_count=MIN_THUMBNAILS, frame_count=None):
    """Follows the page's order. The default is the minimum sample."""
    frame_count = sum(sample.min_sizes) if frame_count is None else frame_count
    return make_decisions(truth, sample.animal_strata[0][:thumbnail_count], sample.frame_order[:frame_count])


def make_legacy_decisions(truth, sample):
    """The minimum sample of design 1."""
    frame_parts = [sample.frame_parts[index] for stratum in sample.legacy_strata for index in stratum[:8]]
    return make_decisions(truth, sample.animal_strata[0][:48], frame_parts, design=LEGACY_DESIGN)


def compute_species_metrics(truth, sample, decisions):
    state = ReviewState(truth.results, dict(enumerate(decisions)))
    return compute_review_metrics(state, sample).species[truth.results.species_names[0]]
