"""Detections that edgecount does not compute: another tool's predictions, and the results of a Python callable."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgecount import datasets
from edgecount.inference import ModelInfo, TilingConfig
from edgecount.options import DetectionOptions
from edgecount.pipeline.detectors import DetectorInfo, FrameDetections
from edgecount.sources import FrameTask
from edgecount.structures import Detections, Frame, RgbImage
from edgecount.utils import InputError

# A callable has no metadata. This sets the overlap of an orthomosaic's windows, and nothing else.
CALLABLE_WINDOW_INFO = ModelInfo(
    recipe="callable",
    family="boxes",
    species=("animal",),
    tiling=TilingConfig(tile_px=4096, margin_px=128, align_px=1),
    animal_px=None,
    thresholds={"fp32": (0.0,)},
)
_EDGE_TOLERANCE = 0.05  # as a fraction of the image's sides


def _describe_model(name: str, sha256: str, species: Sequence[str]) -> DetectorInfo:
    """Return the record of a model of which only the output is known. A run that has one confirms its tracks."""
    sizes = dict.fromkeys(("animal_px", "animal_m", "tested_px"))
    return DetectorInfo(model={"name": name, "sha256": sha256, "species": list(species), **sizes})


class LabelDetector:
    """A `FrameDetector` that returns a flight's labels. If they have scores, they are a model's detections."""

    def __init__(self, labels: datasets.FlightLabels, options: DetectionOptions) -> None:
        self._labels = labels
        self._threshold = options.threshold or 0
        self.species = labels.species
        self.animal_px = options.animal_px
        self.info = DetectorInfo()
        if labels.has_scores:
            self.info = _describe_model(str(labels.path), labels.compute_sha256(), self.species)
        elif options.threshold:
            raise InputError(f"{labels.path}: has no scores, so --threshold cannot be applied")

    def detect_frame(self, frame: Frame, pixels: RgbImage, gsd_m: float | None) -> FrameDetections | None:
        if not self._labels.is_labelled(frame):
            return None
        detections = self._labels.get_detections(frame)
        return FrameDetections(detections[detections.score >= self._threshold])


class CallableDetector:
    """A `FrameDetector` that passes each whole frame to a function, from one thread at a time.

    The result for the first frame supplies the species names, and is part of the identity by which a run resumes.

    Args:
        function: Maps (H, W, 3) uint8 RGB pixels to `Detections` in those pixels.
        tasks: The frames of the run. The first that can be read is processed at once.
        species: The names that `Detections.species` indexes, unless the detections have `class_names`.

    Raises:
        InputError: The first result is invalid.
    """

    def __init__(
        self,
        function: Callable[[RgbImage], Any],
        tasks: Iterable[FrameTask],
        species: Sequence[str],
        options: DetectionOptions,
    ) -> None:
        self._function = function
        self._threshold = options.threshold or 0
        self._lock = threading.Lock()
        self._first_result: tuple[RgbImage, Detections] | None = None
        self.animal_px = options.animal_px
        detections = Detections.from_arrays()
        if (pixels := _load_first_frame(tasks)) is not None:
            detections = self._call_function(pixels)
            self._first_result = pixels, detections
        owner = getattr(function, "__self__", function)  # such as the `Detector` of `detector.detect`
        self.species = tuple(species or detections.class_names or getattr(owner, "species", ()) or ("animal",))
        self._convert_species(detections)
        name = getattr(function, "__qualname__", type(function).__qualname__)
        identity = repr((name, self.species, np.round(detections.xy).tolist(), np.round(detections.score, 2).tolist()))
        self.info = _describe_model(name, hashlib.sha256(identity.encode()).hexdigest(), self.species)

    def detect_frame(self, frame: Frame, pixels: RgbImage, gsd_m: float | None) -> FrameDetections:
        try:
            with self._lock:
                if self._first_result and np.array_equal(self._first_result[0], pixels):
                    detections = self._first_result[1]
                    self._first_result = None
                else:
                    detections = self._call_function(pixels)
            return FrameDetections(self._convert_species(detections[detections.score >= self._threshold]))
        except InputError as error:
            raise InputError(f"{frame.path}: {error}") from None

    def _call_function(self, pixels: RgbImage) -> Detections:
        result = self._function(pixels.copy())  # the function may keep or modify its argument
        if not isinstance(result, Detections):
            raise InputError(f"the model function returned {type(result).__name__}, not edgecount.Detections")
        try:
            detections = Detections.from_arrays(result.xy, result.wh, result.score, result.species)
        except (ValueError, TypeError) as error:
            raise InputError(f"the arrays of the model function's Detections do not match: {error}") from None
        if not ((detections.score >= 0) & (detections.score <= 1)).all():
            raise InputError("the model function returned a score that is not from 0 to 1")
        size_wh = np.array(pixels.shape[1::-1])
        is_inside = (np.abs(detections.xy / size_wh - 0.5) <= 0.5 + _EDGE_TOLERANCE).all(axis=1)
        if not is_inside.all():
            position = tuple(detections.xy[~is_inside][0].tolist())
            raise InputError(f"the model function returned xy={position} for an image of {size_wh[0]}×{size_wh[1]} px")
        return replace(detections, xy=detections.xy.clip(0, size_wh - 1e-3), class_names=tuple(result.class_names))

    def _convert_species(self, detections: Detections) -> Detections:
        """Return `detections` with indices into `self.species`. Raise InputError for any other species."""
        names = detections.class_names or self.species
        indices = np.zeros(len(detections), np.int64)
        for index in np.unique(detections.species).tolist():
            name = names[index] if 0 <= index < len(names) else index
            if name not in self.species:
                raise InputError(
                    f"the model function returned species {name!r}, but the run has {', '.join(self.species)}; "
                    "pass all names as species=[...]"
                )
            indices[detections.species == index] = self.species.index(name)
        return replace(detections, species=indices, class_names=self.species)


def _load_first_frame(tasks: Iterable[FrameTask]) -> RgbImage | None:
    for task in tasks:
        try:
            if task.should_decode:
                return task.frame.load().copy()
        except InputError:  # the error is reported when the frame is counted
            continue
    return None
