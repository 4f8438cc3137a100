"""Place recognition: retrieving keyframes by their descriptors, or by geometric hashing of their animals."""

from array import array

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from edgecount.geometry import Points
from edgecount.registration.features import Features, compute_root_sift

_CODE_BITS = 128
_TABLE_COUNT = 4  # each table hashes 16 bits of the code
_MAX_HAMMING_DISTANCE = 22
_MIN_DESCRIPTOR_SCORE = 6
_QUAD_RANKS = [[1, 2, 3], [1, 2, 4], [1, 3, 4], [2, 3, 4]]  # the nearest neighbours that form quads with an animal
_MAX_QUAD_DISTANCE = 0.03
_MIN_QUAD_MATCHES = 3
_MAX_QUAD_ANIMALS = 600
_PROJECTION = np.linalg.qr(np.random.RandomState(0).standard_normal((128, _CODE_BITS)))[0].astype(np.float32)
_BIT_COUNTS = np.unpackbits(np.arange(1 << 16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1, np.uint8)


class PlaceIndex:
    """Multi-index hashing of binary codes, which takes 20 bytes per keypoint."""

    def __init__(self) -> None:
        self._codes = bytearray()
        self._keyframe_ids = array("i")  # one per code
        self._quads: dict[int, NDArray[np.float64]] = {}  # by keyframe ID

    def add_keyframe(self, keyframe_id: int, features: Features) -> None:
        if len(quads := _encode_quads(features.animal_xy)):
            self._quads[keyframe_id] = quads
        codes = _encode_descriptors(features)
        self._codes += codes.tobytes()
        self._keyframe_ids.extend([keyframe_id] * len(codes))

    def rank_keyframes(self, features: Features) -> list[int]:
        """Return the IDs of the keyframes that match better than unrelated ground does, best first."""
        return list(dict.fromkeys(self._rank_by_descriptors(features) + self._rank_by_animals(features.animal_xy)))

    def _rank_by_animals(self, animal_xy: Points) -> list[int]:
        if not (self._quads and len(query := _encode_quads(animal_xy))):
            return []
        tree = cKDTree(query)
        counts = {
            keyframe_id: np.isfinite(tree.query(quads, distance_upper_bound=_MAX_QUAD_DISTANCE)[0]).sum()
            for keyframe_id, quads in self._quads.items()
        }
        matched_ids = (keyframe_id for keyframe_id, count in counts.items() if count >= _MIN_QUAD_MATCHES)
        return sorted(matched_ids, key=lambda keyframe_id: -counts[keyframe_id])

    def _rank_by_descriptors(self, features: Features) -> list[int]:
        query = _encode_descriptors(features)
        codes = np.frombuffer(self._codes, np.uint16).reshape(-1, query.shape[1])
        if not len(query) or not len(codes):
            return []
        matches = []
        for table in range(_TABLE_COUNT):
            lookup = np.full(1 << 16, -1, np.int16)
            lookup[query[:, table]] = np.arange(len(query))
            rows = np.flatnonzero((query_rows := lookup[codes[:, table]]) >= 0)
            distances = _BIT_COUNTS[codes[rows] ^ query[query_rows[rows]]].sum(axis=1)
            rows = rows[distances <= _MAX_HAMMING_DISTANCE]
            matches.append(np.column_stack([np.asarray(self._keyframe_ids)[rows], query_rows[rows]]))
        keyframe_ids, query_rows = np.unique(np.concatenate(matches), axis=0).T
        # Inverse frequency weighting: a descriptor that matches many keyframes, as an animal's does, identifies none.
        scores = np.bincount(keyframe_ids, np.bincount(query_rows)[query_rows] ** -0.5)
        ranking = np.argsort(-scores, kind="stable")
        return [int(keyframe_id) for keyframe_id in ranking[scores[ranking] >= _MIN_DESCRIPTOR_SCORE]]


def _encode_descriptors(features: Features) -> NDArray[np.uint16]:
    """Return (N, 8) binary codes: the signs of random projections of the centred RootSIFT descriptors."""
    if not len(features.descriptors):
        return np.empty((0, _CODE_BITS // 16), np.uint16)
    descriptors = compute_root_sift(features.descriptors)
    return np.packbits((descriptors - descriptors.mean(axis=0)) @ _PROJECTION > 0, axis=1).view(np.uint16)


def _encode_quads(animal_xy: Points) -> NDArray[np.float64]:
    """Return (N, 4) similarity-invariant geometric hashes of each animal with three of its neighbours."""
    points = np.unique(animal_xy, axis=0)
    if not 5 <= len(points) <= _MAX_QUAD_ANIMALS:
        return np.empty((0, 4))
    offsets = (points[cKDTree(points).query(points, 5)[1][:, _QUAD_RANKS]] - points[:, None, None]) @ (1, 1j)
    ratios = (offsets[..., :2] / offsets[..., 2:]).reshape(-1, 2)
    return np.hstack([ratios.real, ratios.imag])
