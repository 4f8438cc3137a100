"""A flight's results with the review's decisions applied."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import GroundPoints
from edgecount.results import FlightResults
from edgecount.storage import LEGACY_DESIGN, Decision

UNDECIDED = -2
REJECTED = -1


class ReviewState:
    """The result of replaying a decision log. It performs no I/O.

    The newest decision on any observation of an animal applies to that animal.

    Args:
        results: The model's output.
        decisions: The decisions that are not undone, by ID, oldest first.

    Attributes:
        verdicts: (animals,) a species index, REJECTED or UNDECIDED.
        current_species: (animals,) `verdicts`, with the model's species in place of UNDECIDED.
        is_sampled: (animals,) whether a verdict was made as part of the random sample.
        searched_parts: By frame index and part index: whether it was searched as part of the random sample.
        species_names: The model's species, followed by those that the reviewer named.
        additions: The decisions that add a missed animal, by ID. The `added_*` arrays are in the same order.
        added_xy: (additions, 2) pixel coordinates in the frames `added_frames`.
    """

    def __init__(self, results: FlightResults, decisions: Mapping[int, Decision]) -> None:
        self.results = results
        self.has_decisions = bool(decisions)
        self.has_legacy_sample = any(decision.sample_design == LEGACY_DESIGN for decision in decisions.values())
        self.verdicts = np.full(len(results.animal_species), UNDECIDED)
        self.is_sampled = np.zeros(len(results.animal_species), bool)
        self.searched_parts: dict[tuple[int, int], bool] = {}
        self.additions: dict[int, Decision] = {}
        indices = {name: index for index, name in enumerate(results.species_names)}
        for decision_id, decision in decisions.items():
            species = REJECTED if decision.species is None else indices.setdefault(decision.species, len(indices))
            target = decision.target or 0
            # An added detection's track can be confirmed later, when an interrupted flight is resumed.
            if decision.kind in ("judge", "add") and target and (animal := results.animal_indices[target]) >= 0:
                self.verdicts[animal] = species
                self.is_sampled[animal] |= bool(decision.is_sampled)
            elif decision.kind == "add" and decision.frame_index in results.frame_offsets:
                self.additions[decision_id] = decision
            elif decision.kind == "remove":
                self.additions.pop(target, None)
            elif decision.kind == "search":
                key = decision.frame_index or 0, target
                self.searched_parts[key] = bool(decision.is_sampled) or self.searched_parts.get(key, False)
        self.species_names = list(indices)
        additions = self.additions.values()
        self.added_species = np.array([indices[addition.species or ""] for addition in additions], np.int64)
        self.added_frames = np.array([addition.frame_index for addition in additions], np.int64)
        self.added_xy = np.array([(addition.x, addition.y) for addition in additions], np.float64).reshape(-1, 2)
        self.current_species = np.where(self.verdicts == UNDECIDED, results.animal_species, self.verdicts)

    @cached_property
    def added_ground_points(self) -> GroundPoints:
        """(additions,) positions in `results.projection`; NaN in a frame that has no georeference."""
        points = np.zeros(len(self.additions), complex)
        for frame_index in np.unique(self.added_frames).tolist():
            is_in_frame = self.added_frames == frame_index
            points[is_in_frame] = self.results.get_frame(frame_index).image_to_ground(self.added_xy[is_in_frame])
        return points

    def get_counted_animals(self) -> tuple[GroundPoints, NDArray[np.int64]]:
        """Returns the positions and species indices of the animals that are not rejected, then of the additions."""
        is_counted = self.current_species != REJECTED
        points = np.r_[self.results.animal_points[is_counted], self.added_ground_points]
        return points, np.r_[self.current_species[is_counted], self.added_species]

    def count_by_species(self, species: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns a count for each of `species_names`. Negative indices are ignored."""
        return np.bincount(species[species >= 0], minlength=len(self.species_names))
