"""The census: register each frame, associate its detections with tracks, and finalize the total."""

import io
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgecount.census.frame_filters import GroundContactDetector, GsdEstimator, GsdSource
from edgecount.census.result import CensusDiagnostics, CensusResult, compute_result, select_countable_keyframes
from edgecount.geometry import Camera, CameraConfig, Georeference, LocalProjection, Points, georeference_from_telemetry
from edgecount.registration import Features, ImageRegistrar, KeyframeRegistration, NamedArrays, Resolution
from edgecount.storage import CensusDelta
from edgecount.structures import Detections, Frame
from edgecount.tracking import KeyframeTracks, Tracker, TrackIds

logger = logging.getLogger(__name__)

_MAX_REUSED_LOG_GSD_CHANGE = 0.1  # detections made at a GSD this close to the final one are not made again

DetectCallback = Callable[[float | None], Detections | None]  # returns a frame's detections, given its GSD in metres


class CensusStore(Protocol):
    """Read access to the `CensusDelta` records that the caller has stored, in order of keyframe ID."""

    def count_keyframes(self) -> int:
        """Return the number of stored deltas. The census keeps all later keyframes in memory."""

    def iter_census_journal(self) -> Iterator[bytes]:
        """Yield each delta's `journal_entry`."""

    def load_keyframe_features(self, keyframe_id: int) -> bytes:
        """Return a delta's `features`."""

    def load_keyframe_tracks(self, keyframe_id: int) -> bytes:
        """Return a delta's `tracks`."""


@dataclass(frozen=True)
class FrameRegistration:
    """The result of `Census.register_frame`.

    Attributes:
        georeference: The online estimate, if there is one.
        keyframe_id: The keyframe whose final correction applies: this frame, or else the last one before it.
        gsd_m: The GSD at which to run the detector, if it is known.
        nominal_gsd_m: From the telemetry, with a default height or field of view if that is missing.
        gsd_source: The origin of `gsd_m`.
        registration: None if the frame is not a keyframe.
        image_height_m: The height above the ground as measured by the images and GPS.
        is_scale_pending: The frame has a position, but no keyframe's scale has been measured yet.
    """

    georeference: Georeference | None
    keyframe_id: int | None
    gsd_m: float | None
    nominal_gsd_m: float | None = None
    gsd_source: GsdSource = "telemetry"
    registration: KeyframeRegistration | None = None
    image_height_m: float | None = None
    is_scale_pending: bool = False


@dataclass(frozen=True)
class FrameAssociation:
    """The result of `Census.associate_detections`.

    Attributes:
        track_ids: One per detection.
        status: "registered"; "owned" after nearest-keyframe assignment; or "alone" if no overlap registered.
        delta: The state to append to the `CensusStore`.
    """

    track_ids: TrackIds
    status: str
    delta: CensusDelta


class Census:
    """Counts each animal once across overlapping frames.

    Both `register_frame` and `associate_detections` take the frames in order. Registration can run ahead, since the
    detector needs the GSD that it measures.

    Args:
        camera_config: The lens and its mounting.
        species_count: The number of classes.
        is_ground_truth: Whether the detections are labels, whose tracks need no confirmation.
        is_marine: Whether the frames show water, which is not registered, and where one detection is enough.
        store: The deltas stored so far. The census resumes from them.
        stated_gsd_m: The value of `--gsd-cm`, in metres.
    """

    def __init__(
        self,
        camera_config: CameraConfig,
        species_count: int,
        is_ground_truth: bool,
        is_marine: bool,
        store: CensusStore,
        stated_gsd_m: float | None = None,
    ) -> None:
        self._camera_config = camera_config
        self._store = store
        self._registrar = ImageRegistrar(self._load_features, should_match_images=not is_marine)
        self._tracker = Tracker(species_count, not (is_ground_truth or is_marine), is_marine, self._load_tracks)
        self._diagnostics = CensusDiagnostics(is_surface_count=is_marine)  # the running counts
        self._gsd = GsdEstimator(stated_gsd_m, self._diagnostics)
        self._ground_contact = GroundContactDetector()
        self._projection: LocalProjection | None = None
        self._load_previous_animals: Callable[[], Points] | None = None
        for entry in store.iter_census_journal():
            self._apply_journal_entry(_decode_arrays(entry))
        if previous := self._registrar.previous:
            logger.info("restored %d keyframes and %d tracks", previous.id + 1, len(self._tracker.table.rows))
            self._load_previous_animals = cache(lambda: self._tracker.keyframe_tracks[previous.id].detection_xy)

    def register_frame(
        self, frame: Frame, features: Features | None, detect: DetectCallback | None = None
    ) -> FrameRegistration:
        """Estimate a frame's georeference and GSD.

        Args:
            frame: Only its metadata and pose are used.
            features: If None, the frame does not become a keyframe, and is georeferenced from its telemetry.
            detect: Called only if the keypoints of this frame or the next fail to register.
        """
        if frame.pose and not self._projection:
            self._projection = LocalProjection(frame.pose.lat_deg, frame.pose.lon_deg)
        telemetry = georeference_from_telemetry(frame, self._camera_config, self._projection)
        camera = telemetry.georeference.camera
        nominal_gsd_m = telemetry.georeference.gsd_m
        if self._ground_contact.detect_contact(frame, telemetry.georeference.nadir):
            self._diagnostics.grounded_frame_count += 1
            return FrameRegistration(None, None, None)
        poses = self._registrar.poses
        previous = self._registrar.previous
        predicted_gsd_m = self._gsd.predict_gsd_m(frame, telemetry)
        load_animals = cache(partial(_detect_animals, detect, camera, predicted_gsd_m))
        load_previous = self._load_previous_animals
        load_pair = (lambda: (load_previous(), load_animals())) if detect and load_previous else None
        registered = self._registrar.register_frame(telemetry, features, frame.clock_s, load_pair) if features else None
        if registered is None:
            georeference = poses.predict_georeference(poses.correct_scale(telemetry))
            return FrameRegistration(georeference, previous.id if previous else None, predicted_gsd_m, nominal_gsd_m)
        keyframe = registered.keyframe
        if previous and not registered.covisible[0].transform:
            logger.debug("%s: keyframe %d did not register to the previous keyframe", frame.path, keyframe.id)
            self._diagnostics.failed_keyframe_count += bool(frame.video_index)
        gsd_m, gsd_source = self._gsd.update_gsd_m(frame, telemetry, registered, poses.scale)
        is_gsd_stable = gsd_m and predicted_gsd_m and abs(np.log(gsd_m / predicted_gsd_m)) < _MAX_REUSED_LOG_GSD_CHANGE
        if is_gsd_stable and load_animals.cache_info().currsize:  # the detector has already run
            gsd_m = predicted_gsd_m
        self._load_previous_animals = cache(partial(_detect_animals, detect, camera, gsd_m))
        registered = replace(registered, changes={**registered.changes, **self._collect_changes()})
        height_m = registered.height_m if camera.is_focal_length_known else None
        is_scale_pending = telemetry.has_position and not self._gsd.is_scale_measured
        return FrameRegistration(
            keyframe.georeference, keyframe.id, gsd_m, nominal_gsd_m, gsd_source, registered, height_m, is_scale_pending
        )

    def associate_detections(
        self,
        frame: FrameRegistration,
        detections: Detections | None,
        animal_px: float,
        resolution: Resolution | None = None,
    ) -> FrameAssociation | None:
        """Assign a track ID to each detection.

        Args:
            frame: The result of `register_frame`.
            detections: In the EXIF-oriented image. None if the detector did not run.
            animal_px: An animal's length in the image.
            resolution: Ranks the frame's votes against those of other frames. By default all frames rank equally.

        Returns:
            None if the frame is not a keyframe.
        """
        if not (registered := frame.registration):
            return None
        tracker = self._tracker
        keyframe_id = registered.keyframe.id
        # Only stored keyframes leave memory, so a read never depends on when the caller stores a delta.
        stored_count = self._store.count_keyframes()
        self._registrar.index.features.evict_before(stored_count)
        tracker.keyframe_tracks.evict_before(stored_count)
        track_ids, is_assigned = tracker.update(registered, detections, animal_px, resolution or Resolution())
        self._diagnostics.assigned_keyframe_count += is_assigned
        entry = {**registered.changes, **tracker.table.collect_changes()}
        entry |= {"movement": tracker.motion.get_state(), "owned": self._diagnostics.assigned_keyframe_count}
        parts = entry, registered.features.to_arrays(), tracker.keyframe_tracks[keyframe_id].to_arrays()
        encoded_entry, features, tracks = map(_encode_arrays, parts)
        delta = CensusDelta(keyframe_id, encoded_entry, features, tracks, registered.superseded_id)
        is_registered = any(other.transform for other in registered.covisible) or not registered.covisible
        status = "owned" if is_assigned else "registered" if is_registered else "alone"
        return FrameAssociation(track_ids, status, delta)

    def count_by_species(self) -> NDArray[np.intp]:
        """Return the running totals by species index, as `finalize` would count them now."""
        rows = self._tracker.table.rows
        failure_count = self._diagnostics.failed_keyframe_count
        is_countable = select_countable_keyframes(self._registrar.poses, self._tracker, failure_count)
        is_counted = self._tracker.select_counted_tracks() & is_countable[rows["keyframe_id"]]
        hit_counts = rows["species_hit_counts"][is_counted]
        return np.bincount(hit_counts.argmax(axis=1), minlength=hit_counts.shape[1])

    def finalize(self) -> CensusResult:
        """Optimize the pose graph and number the animals. The census is not modified, and can continue."""
        poses = self._registrar.poses
        diagnostics = replace(self._diagnostics, keyframe_count=len(poses.nodes))
        if not poses.nodes:
            return CensusResult(None, np.empty(0, np.int64), replace(diagnostics, is_surface_count=False))
        logger.info("optimizing a pose graph of %d nodes and %d edges", len(poses.nodes), len(poses.edges))
        return compute_result(self._registrar, self._tracker, self._projection, diagnostics)

    def _load_features(self, keyframe_id: int) -> Features:
        return Features.from_arrays(_decode_arrays(self._store.load_keyframe_features(keyframe_id)))

    def _load_tracks(self, keyframe_id: int) -> KeyframeTracks:
        return KeyframeTracks.from_arrays(_decode_arrays(self._store.load_keyframe_tracks(keyframe_id)))

    def _collect_changes(self) -> NamedArrays:
        """Serialize the state that `register_frame` changes outside the registrar."""
        counts = self._diagnostics
        return {
            "last_scale": self._gsd.last_swath,
            "tallies": [counts.scale_outlier_count, counts.failed_keyframe_count, counts.grounded_frame_count],
            "image_scale": self._gsd.telemetry_factor,
            "scale_state": [counts.overruled_gsd_count, self._gsd.is_scale_measured],
            "map": (self._projection.lat_deg, self._projection.lon_deg) if self._projection else (),
            "before": self._ground_contact.last_fix or (),
        }

    def _apply_journal_entry(self, entry: NamedArrays) -> None:
        gsd = self._gsd
        counts = self._diagnostics
        self._registrar.apply_changes(entry)
        self._tracker.table.apply_changes(entry)
        self._tracker.motion.set_state(entry["movement"].tolist())
        counts.assigned_keyframe_count = int(entry["owned"])
        gsd.last_swath = tuple(entry["last_scale"].tolist())
        tallies = entry["tallies"].tolist()
        counts.scale_outlier_count, counts.failed_keyframe_count, counts.grounded_frame_count = tallies
        gsd.telemetry_factor = float(entry["image_scale"])
        counts.overruled_gsd_count, gsd.is_scale_measured = entry.get("scale_state", np.zeros(2, int)).tolist()
        self._projection = LocalProjection(*entry["map"].tolist()) if entry["map"].size else None
        last_fix = entry["before"].tolist()
        self._ground_contact.last_fix = (last_fix[0].real, last_fix[1]) if last_fix else None


def _encode_arrays(arrays: NamedArrays) -> bytes:
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _decode_arrays(encoded: bytes) -> NamedArrays:
    return dict(np.load(io.BytesIO(encoded), allow_pickle=False))


def _detect_animals(detect: DetectCallback | None, camera: Camera, gsd_m: float | None) -> Points:
    detections = detect(gsd_m) if detect else None
    return camera.undistort_points(detections.xy) if detections else np.empty((0, 2))
