"""The sources of a frame's detections: the protocol, and a model."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from edgecount.detection import (
    Detector,
    ImagerySummary,
    ImageScale,
    check_scale_options,
    compute_proposal_thresholds,
    select_scale,
)
from edgecount.inference import Model, load_model, open_backend
from edgecount.options import DetectionOptions
from edgecount.pipeline.scale_estimation import ScaleEstimator, ScaleSampler
from edgecount.pipeline.two_stage_scale import create_scale_estimator
from edgecount.structures import Detections, Frame, RgbImage
from edgecount.utils import InputError, Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectorInfo:
    """What a run needs to know about its detector. For labels, all is empty."""

    backend: str | None = None
    precision: str | None = None
    model: dict[str, Any] | None = None  # its name, hash and metadata
    notes: Sequence[str] = ()
    imagery: ImagerySummary | None = None  # of the model's training images; it is not stored


@dataclass(frozen=True)
class FrameDetections:
    detections: Detections
    scale: ImageScale | None = None  # at which the model ran


class FrameDetector(Protocol):
    species: tuple[str, ...]
    animal_px: float | None  # the size to assume where a frame's scale is unknown
    info: DetectorInfo

    def detect_frame(self, frame: Frame, pixels: RgbImage, gsd_m: float | None) -> FrameDetections | None:
        """Return None if the frame is not covered. Several threads may call this at once.

        Raises:
            InputError: This frame cannot be processed.
        """


@dataclass
class _ModelDetector:
    species: tuple[str, ...]
    animal_px: float | None
    info: DetectorInfo
    detector: Detector
    proposal_detector: Detector | None
    scale_estimator: ScaleEstimator
    options: DetectionOptions

    def detect_frame(self, frame: Frame, pixels: RgbImage, gsd_m: float | None) -> FrameDetections:
        scale = select_scale(self.detector.info, self.options.animal_px, gsd_m, self.options.animal_m)
        try:
            if scale.status == "unknown":
                return FrameDetections(*self.scale_estimator.detect_frame(frame, pixels, gsd_m, self._detect_at_scale))
            return FrameDetections(self._detect_at_scale(pixels, scale), scale)
        except InputError as error:
            raise InputError(f"{frame.path}: {error}") from None

    def _detect_at_scale(self, pixels: RgbImage, scale: ImageScale) -> Detections:
        proposal_xy = None
        if self.proposal_detector:
            proposal_scale = select_scale(self.proposal_detector.info, scale.animal_px or self.animal_px)
            proposal_xy = self.proposal_detector.detect(pixels, proposal_scale.scale_factor).xy
        return self.detector.detect(pixels, scale.scale_factor, proposal_xy)


@contextmanager
def open_model_detector(
    model: Model,
    options: DetectionOptions,
    progress: Progress,
    sampler: ScaleSampler | None = None,
    is_live: bool = False,
) -> Iterator[FrameDetector]:
    """Open `model`, and the proposal model if there is one, on `options.backend`.

    Where a frame's scale is unknown it is estimated: from the frames of `sampler`, or from earlier ones if `is_live`.

    Raises:
        InputError: The backend cannot run the model, or the stated animal size cannot be used with it.
    """
    check_scale_options(model.info, options.animal_px, None, options.animal_m)
    counting_info = model.info.override_threshold(options.threshold)
    with ExitStack() as stack:
        backend = stack.enter_context(closing(open_backend(model, options.backend, progress)))
        logger.info("Model %s runs on %s in %s", model.name, backend.name, backend.precision)
        detector = stack.enter_context(Detector(model.info, backend))
        proposal_detector = None
        if options.scout:
            proposal_model = load_model(options.scout)
            proposal_backend = stack.enter_context(closing(open_backend(proposal_model, options.backend, progress)))
            thresholds = compute_proposal_thresholds(proposal_model.info, proposal_backend.precision, model.info)
            proposal_detector = stack.enter_context(Detector(proposal_model.info, proposal_backend, thresholds))
        estimator = create_scale_estimator(detector, sampler, options.gsd_m, is_live)
        if options.threshold:  # the estimator keeps the model's, so that a higher threshold gives a subset
            detector = stack.enter_context(Detector(counting_info, backend))
        stored_model = {"name": model.name, "sha256": model.sha256, **counting_info.to_dict()}
        del stored_model["int8_ranges"]
        stored_model.pop("imagery", None)
        flags = {"is_two_stage": detector.proposal_detector, "has_custom_threshold": options.threshold}
        stored_model |= {name: True for name, value in flags.items() if value}
        imagery = ImagerySummary.decode(model.info.imagery)
        info = DetectorInfo(backend.name, backend.precision, stored_model, backend.notes, imagery)
        yield _ModelDetector(
            model.info.species, model.info.animal_px, info, detector, proposal_detector, estimator, options
        )
