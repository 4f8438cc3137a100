"""The table of all tracks, with track confirmation and pruning."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgecount.registration import NamedArrays, compare_resolutions

TrackIds = NDArray[np.intp]

_PRUNE_BASE_FRAMES = 12
_PRUNE_FRAMES_PER_HIT = 8
_MIN_FEATHERED_TRACKS = 20


class TrackTable:
    """One row per track, indexed by track ID. Tracks that prove to be one animal are merged by union-find.

    Columns of `rows`:
        parent_id: The union-find parent.
        keyframe_id: The keyframe that created the track.
        species_hit_counts: All its detections, by species.
        visible_count: The voting frames in which it was detected or could have been.
        is_last_hit: Whether the last voting frame detected it.
        nearest_distance_m: Its smallest distance from the centre of a voting frame.
        competing_distance_m: The same for overlapping frames in which it could not be associated.
        resolution: The log resolution of the voting frames, which excludes outranked frames. NaN admits all.
        hit_count: Its detections in voting frames.
    """

    def __init__(self, species_count: int) -> None:
        columns = [  # the name, the name in `flight.db`, and the type
            ("parent_id", "parent", np.dtype(np.intp)),
            ("keyframe_id", "view", np.dtype(np.intp)),
            ("species_hit_counts", "votes", np.dtype((np.int32, (species_count,)))),
            ("visible_count", "looks", np.dtype(np.float32)),
            ("is_last_hit", "seen_last", np.dtype(np.bool_)),
            ("nearest_distance_m", "own_m", np.dtype(np.float32)),
            ("competing_distance_m", "rival_m", np.dtype(np.float32)),
            ("resolution", "level", np.dtype(np.float32)),
            ("hit_count", "hit_count", np.dtype(np.int32)),
        ]
        self._stored_dtype = np.dtype([(stored_name, dtype) for _, stored_name, dtype in columns])
        self._buffer = np.zeros(1024, [(name, dtype) for name, _, dtype in columns])
        self.rows = self._buffer[:0]
        self._changed_ids: list[TrackIds] = []

    def create_tracks(self, keyframe_id: int, visible_counts: NDArray[np.float64], resolutions: ArrayLike) -> TrackIds:
        """Append tracks. `visible_counts` are the earlier frames that showed their positions without detecting them."""
        track_ids = len(self.rows) + np.arange(len(visible_counts))
        self._resize(len(self.rows) + len(track_ids))
        self.reset_votes(track_ids, resolutions)
        self._assign(track_ids, parent_id=track_ids, keyframe_id=keyframe_id, visible_count=visible_counts)
        return track_ids

    def find_roots(self, track_ids: TrackIds) -> TrackIds:
        """Map the IDs of merged tracks to the IDs that they were merged into."""
        while ((parent_ids := self.rows["parent_id"][track_ids]) != track_ids).any():
            track_ids = parent_ids
        return track_ids

    def merge_tracks(self, root_ids: TrackIds, duplicate_ids: TrackIds) -> None:
        rows = self.rows
        self._assign(duplicate_ids, parent_id=root_ids)
        rows["species_hit_counts"][root_ids] += rows["species_hit_counts"][duplicate_ids]
        ranks = compare_resolutions(rows["resolution"][duplicate_ids], rows["resolution"][root_ids])
        self.reset_votes(root_ids[ranks > 0], rows["resolution"][duplicate_ids[ranks > 0]])
        voting_rows = rows[duplicate_ids[ranks >= 0]]
        for name, combine in (("hit_count", np.add), ("visible_count", np.add), ("nearest_distance_m", np.minimum)):
            rows[name][root_ids[ranks >= 0]] = combine(rows[name][root_ids[ranks >= 0]], voting_rows[name])
        self._assign(root_ids, competing_distance_m=np.inf)  # each track's frames competed with the other's

    def record_distances(self, track_ids: TrackIds, distances_m: NDArray[np.float64]) -> None:
        """Record the tracks' distances from the centre of a voting frame."""
        self._assign(track_ids, nearest_distance_m=np.fmin(self.rows["nearest_distance_m"][track_ids], distances_m))

    def record_competitor(self, track_ids: TrackIds, distances_m: NDArray[np.float64], ranks: NDArray[np.int_]) -> None:
        """Record a competing frame. It wins where its resolution's rank is 1, and is ignored where that is -1."""
        track_ids = track_ids[ranks >= 0]
        distances_m = np.where(ranks > 0, -1, distances_m)[ranks >= 0]
        self._assign(track_ids, competing_distance_m=np.fmin(self.rows["competing_distance_m"][track_ids], distances_m))

    def reset_votes(self, track_ids: TrackIds, resolution: ArrayLike) -> None:
        """Discard the votes and the distances of the frames that a frame at `resolution` outranks."""
        self._assign(track_ids, resolution=resolution, hit_count=0, visible_count=0)
        self._assign(track_ids, nearest_distance_m=np.inf, competing_distance_m=np.inf)

    def record_species(self, track_ids: TrackIds, species: NDArray[np.int64]) -> None:
        self._changed_ids.append(track_ids)
        self.rows["species_hit_counts"][track_ids, species] += 1

    def record_votes(self, visible_ids: TrackIds, hit_ids: TrackIds) -> None:
        """Record a voting frame. `hit_ids` is the subset of `visible_ids` that it detected."""
        self._assign(visible_ids, visible_count=self.rows["visible_count"][visible_ids] + 1, is_last_hit=False)
        self._assign(hit_ids, hit_count=self.rows["hit_count"][hit_ids] + 1, is_last_hit=True)

    def should_prune_tracks(self, track_ids: TrackIds) -> NDArray[np.bool_]:
        """Select the false positives that are no longer worth propagating."""
        max_visible_counts = _PRUNE_BASE_FRAMES + _PRUNE_FRAMES_PER_HIT * self.rows["hit_count"][track_ids]
        return np.asarray(self.rows["visible_count"][track_ids] > max_visible_counts)

    def is_confirmed(self, track_ids: TrackIds | slice) -> NDArray[np.bool_]:
        """Track confirmation by majority of the voting frames. The last frame breaks a tie, which adds no bias."""
        margin = 2 * self.rows["hit_count"][track_ids] - self.rows["visible_count"][track_ids]
        return np.asarray((margin > 0.5) | ((margin >= -0.5) & self.rows["is_last_hit"][track_ids]))

    def select_counted_tracks(self, should_confirm: bool, is_moving: bool) -> NDArray[np.bool_]:
        """Return the mask of the unmerged tracks whose voting frames are nearer than any competing frame.

        Args:
            should_confirm: Whether a track must be confirmed. Otherwise one detection is enough.
            is_moving: Whether animals cross the seam between flight lines, so that each crossing changes the total.
                Feathering then reduces the variance: weights fall linearly across the overlap, their sum is the
                number to count, and the tracks furthest on their own side of the seam are selected.
        """
        rows = self.rows
        nearest_m, competing_m = rows["nearest_distance_m"], rows["competing_distance_m"]
        is_valid = self.is_confirmed(slice(None)) if should_confirm else rows["hit_count"] > 0
        is_valid &= rows["parent_id"] == np.arange(len(rows))
        is_counted: NDArray[np.bool_] = is_valid & ~(competing_m < nearest_m)
        if not is_moving:
            return is_counted
        overlap_ids = np.flatnonzero(is_valid & (competing_m >= 0) & np.isfinite(competing_m + nearest_m))
        margins_m = competing_m[overlap_ids] - nearest_m[overlap_ids]
        if (margins_m > 0).sum() < _MIN_FEATHERED_TRACKS:
            return is_counted
        ramp_m = np.quantile(margins_m[margins_m > 0], 0.9)  # within both the overlap and the line spacing
        weights = (0.5 + margins_m / (2 * ramp_m)).clip(0, 1)
        species = rows["species_hit_counts"][overlap_ids].argmax(axis=1)
        order = np.argsort(-margins_m, kind="stable")
        for species_index in np.unique(species):
            ranking = order[species[order] == species_index]
            is_counted[overlap_ids[ranking]] = np.arange(len(ranking)) < round(float(weights[ranking].sum()))
        return is_counted

    def collect_changes(self) -> NamedArrays:
        """Serialize the rows that have changed since the previous call."""
        track_ids = np.unique(np.concatenate(self._changed_ids))
        self._changed_ids.clear()
        return {"ids": track_ids, "rows": self.rows[track_ids].view(self._stored_dtype)}

    def apply_changes(self, changes: NamedArrays) -> None:
        track_ids = changes["ids"]
        stored_rows = changes["rows"]
        self._resize(max(len(self.rows), track_ids.max(initial=-1) + 1))
        self.rows["resolution"][track_ids] = np.nan  # version 0.2.0 stored neither this column nor the next
        self.rows["hit_count"][track_ids] = stored_rows["votes"].sum(axis=1)
        for stored_name in stored_rows.dtype.names:
            self.rows.view(self._stored_dtype)[stored_name][track_ids] = stored_rows[stored_name]

    def _assign(self, track_ids: TrackIds, **columns: ArrayLike) -> None:
        self._changed_ids.append(track_ids)
        for name, values in columns.items():
            self.rows[name][track_ids] = values

    def _resize(self, row_count: int) -> None:
        if row_count > len(self._buffer):
            self._buffer = np.concatenate([self.rows, np.zeros(row_count, self.rows.dtype)])
        self.rows = self._buffer[:row_count]
