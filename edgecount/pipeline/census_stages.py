"""The stages of `replay` and `run` that depend on earlier frames: registration and data association."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log
from threading import Lock

from edgecount.census import Census, FrameRegistration
from edgecount.options import CensusOptions
from edgecount.pipeline.stages import DecodedFrame, FrameProcessor, ProcessedFrame
from edgecount.registration import Resolution, extract_features
from edgecount.sources import FrameAction, FrameTask, get_orthomosaic_gsd_m
from edgecount.storage import FlightDatabase
from edgecount.utils import InputError

# The first frames wait for a measurement of the scale before detection, up to these limits.
_MAX_HELD_KEYFRAMES = 8
_MAX_HELD_PIXELS = 100_000_000


@dataclass(frozen=True)
class RegisteredFrame:
    task: FrameTask
    registration: FrameRegistration | None  # None if the frame is skipped or has failed
    detect: Callable[[float | None], ProcessedFrame]  # at a GSD in metres; memoized


class CensusStages:
    """`decode_frame` and `detect_frame` run on any thread. The other methods take the frames in order, on one."""

    def __init__(self, processor: FrameProcessor, options: CensusOptions, database: FlightDatabase) -> None:
        assert processor.detector
        self._processor = processor
        self._options = options
        self._model = processor.detector.info.model
        self._held_frames: list[RegisteredFrame] = []
        species_count = len(processor.detector.species)
        is_ground_truth = self._model is None
        camera_config = processor.camera_config
        self.census = Census(camera_config, species_count, is_ground_truth, options.marine, database, options.gsd_m)

    def decode_frame(self, task: FrameTask) -> DecodedFrame:
        """Decode a frame, and extract a keyframe's features."""
        decoded = self._processor.decode_frame(task)
        if decoded.pixels is None:
            return decoded
        try:
            camera = self._processor.camera_config.build_camera(task.frame)
        except InputError as error:  # the calibration is for another image size
            return DecodedFrame(task, error=error)
        if task.action is not FrameAction.KEYFRAME:
            return decoded
        return replace(decoded, features=extract_features(decoded.pixels, camera, task.frame.video_index is not None))

    def register_frame(self, decoded: DecodedFrame) -> list[RegisteredFrame]:
        """Register a frame, and return the frames that are now ready for detection.

        The first frames are held until the images measure the scale, and get that scale if theirs was wrong.
        """
        task = decoded.task
        detect = self._memoize_detection(decoded)
        registration = None
        if decoded.pixels is not None:
            registration = self.census.register_frame(
                task.frame, decoded.features, lambda gsd_m: detect(gsd_m).result.detections
            )
        self._held_frames.append(RegisteredFrame(task, registration, detect))
        if len(self._held_frames) > 1 and not (registration and registration.registration):
            should_hold = True
        else:
            is_early = registration and (registration.keyframe_id or 0) < _MAX_HELD_KEYFRAMES
            should_hold = bool(registration and registration.is_scale_pending and is_early)
        if should_hold and sum(frame.task.pixel_count for frame in self._held_frames) < _MAX_HELD_PIXELS:
            return []
        *earlier_frames, last_frame = self.release_frames()
        return [*(_correct_gsd(frame, registration) for frame in earlier_frames), last_frame]

    def release_frames(self) -> list[RegisteredFrame]:
        """Return the frames that wait for a measurement of the scale, as they are."""
        frames = self._held_frames
        self._held_frames = []
        return frames

    def detect_frame(self, registered: RegisteredFrame) -> ProcessedFrame:
        frame = registered.detect(registered.registration.gsd_m if registered.registration else None)
        return replace(self._processor.notify_observers(frame), registration=registered.registration)

    def associate_detections(self, frame: ProcessedFrame) -> ProcessedFrame:
        if not (registration := frame.registration):
            return frame
        row = replace(frame.result.row, image_height_m=registration.image_height_m)
        result = replace(frame.result, georeference=registration.georeference, keyframe_id=registration.keyframe_id)
        detections = result.detections if row.status == "used" else None
        resolution = self._compute_resolution(registration)
        if association := self.census.associate_detections(registration, detections, frame.animal_px, resolution):
            row = replace(row, census_status=None if detections is None else association.status)
            result = replace(result, track_ids=association.track_ids, census_delta=association.delta)
        return replace(frame, result=replace(result, row=row))

    def _memoize_detection(self, decoded: DecodedFrame) -> Callable[[float | None], ProcessedFrame]:
        """Registration asks for a frame's detections early if the ground does not register, so they are cached."""
        frames_by_gsd: dict[float | None, ProcessedFrame] = {}
        lock = Lock()

        def detect(gsd_m: float | None) -> ProcessedFrame:
            with lock:
                if gsd_m not in frames_by_gsd:
                    # The census checks --gsd-cm against the images, so `gsd_m` replaces it, except in an orthomosaic.
                    frame = decoded.task.frame
                    is_orthomosaic = frame.is_georeferenced and decoded.pixels is not None
                    fixed_gsd_m = (self._options.gsd_m or get_orthomosaic_gsd_m(frame)) if is_orthomosaic else None
                    frames_by_gsd[gsd_m] = self._processor.detect_frame(decoded, fixed_gsd_m or gsd_m)
                return frames_by_gsd[gsd_m]

        return detect

    def _compute_resolution(self, registration: FrameRegistration) -> Resolution:
        model = self._model
        is_gsd_known = registration.gsd_m and registration.gsd_source != "stated"
        gsd_m = registration.gsd_m if is_gsd_known else registration.georeference and registration.georeference.gsd_m
        if not (model and gsd_m):
            return Resolution()
        animal_m = self._options.animal_m or model["animal_m"]
        if is_gsd_known and animal_m and model["animal_px"] and not self._options.animal_px:
            return Resolution(-log(max(gsd_m, animal_m / model["animal_px"])), is_calibrated=True)
        return Resolution(-log(gsd_m))


def _correct_gsd(frame: RegisteredFrame, reference: FrameRegistration | None) -> RegisteredFrame:
    """Apply to `frame` the ratio of measured to nominal GSD that `reference` has, if it has one."""
    if not (reference and reference.gsd_source == "images" and reference.gsd_m and reference.nominal_gsd_m):
        return frame
    if not (frame.registration and frame.registration.nominal_gsd_m):
        return frame
    gsd_m = frame.registration.nominal_gsd_m * reference.gsd_m / reference.nominal_gsd_m
    return replace(frame, registration=replace(frame.registration, gsd_m=gsd_m, gsd_source="images"))
