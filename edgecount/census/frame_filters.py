"""Per-frame estimates that precede detection: the GSD, and whether the aircraft is on the ground."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edgecount.census.result import CensusDiagnostics
from edgecount.geometry import MIN_FLIGHT_HEIGHT_M, TelemetryGeoreference
from edgecount.registration import KeyframeRegistration, ScaleEstimator
from edgecount.structures import Frame

logger = logging.getLogger(__name__)

GsdSource = Literal["stated", "telemetry", "images"]

_MAX_GSD_AGE_S = 600.0
_MAX_TELEMETRY_LOG_ERROR = 0.15  # beyond this, the GSD from the images replaces the telemetry's
_MAX_STATED_LOG_ERROR = 0.2  # beyond this, the GSD from the images replaces --gsd-cm
_MAX_GROUNDED_SPEED_M_S = 1.0


@dataclass
class GsdEstimator:
    """Chooses each frame's GSD from the stated value, the telemetry and the image motion.

    Attributes:
        stated_gsd_m: The value of `--gsd-cm`, in metres.
        diagnostics: Receives the numbers of keyframes in which the images contradict the telemetry or `stated_gsd_m`.
        is_scale_measured: Whether the images have measured the scale of any keyframe.
        telemetry_factor: The last keyframe's correction of the telemetry's GSD.
        last_swath: The time of the last known GSD, and the frame's longer side in metres at that time.
    """

    stated_gsd_m: float | None
    diagnostics: CensusDiagnostics
    is_scale_measured: bool = False
    telemetry_factor: float = 1.0
    last_swath: tuple[float, float] = (np.inf, 0.0)

    def predict_gsd_m(self, frame: Frame, telemetry: TelemetryGeoreference) -> float | None:
        """Return the GSD before registration, or None if it is unknown."""
        gsd_m = self._fill_gap(frame, telemetry.gsd_m and telemetry.gsd_m * self.telemetry_factor)
        return self.stated_gsd_m if self._is_stated_gsd_valid(gsd_m) else gsd_m

    def update_gsd_m(
        self, frame: Frame, telemetry: TelemetryGeoreference, registered: KeyframeRegistration, scale: ScaleEstimator
    ) -> tuple[float | None, GsdSource]:
        """Return the GSD after registration, and its source."""
        georeference = registered.keyframe.georeference
        factor = abs(georeference.scale_rotation / telemetry.georeference.scale_rotation)
        is_only_measurement = registered.height_m is not None and not telemetry.has_scale
        self.is_scale_measured |= scale.is_measured or is_only_measurement
        is_measured = registered.height_m is not None or scale.get_factor(is_registered=True) != 1
        is_outlier = bool(telemetry.has_scale and is_measured and abs(np.log(factor)) > _MAX_TELEMETRY_LOG_ERROR)
        if is_outlier and self.telemetry_factor == 1:
            logger.info("%s: the images measure %.2f times the GSD from the telemetry", frame.path, factor)
        self.diagnostics.scale_outlier_count += is_outlier
        self.telemetry_factor = factor if is_outlier else 1.0
        gsd_m = self._fill_gap(frame, georeference.gsd_m if is_outlier or is_only_measurement else telemetry.gsd_m)
        if self._is_stated_gsd_valid(gsd_m):
            return self.stated_gsd_m, "stated"
        self.diagnostics.overruled_gsd_count += bool(self.stated_gsd_m)
        return gsd_m, "images" if is_outlier or is_only_measurement or self.stated_gsd_m else "telemetry"

    def _is_stated_gsd_valid(self, gsd_m: float | None) -> bool:
        """Test whether a GSD was stated, and is not contradicted by a `gsd_m` that the images confirm."""
        if not (self.stated_gsd_m and gsd_m and self.is_scale_measured):
            return bool(self.stated_gsd_m)
        return bool(abs(np.log(gsd_m / self.stated_gsd_m)) <= _MAX_STATED_LOG_ERROR)

    def _fill_gap(self, frame: Frame, gsd_m: float | None) -> float | None:
        """Assume a constant height through a gap in the telemetry."""
        if gsd_m:
            self.last_swath = frame.clock_s, gsd_m * max(frame.size_wh)
        elif abs(frame.clock_s - self.last_swath[0]) < _MAX_GSD_AGE_S:
            return self.last_swath[1] / max(frame.size_wh)
        return gsd_m


@dataclass
class GroundContactDetector:
    """Detects frames taken on the ground. It also tests the speed: an aircraft can fly level with its take-off point.

    Attributes:
        last_fix: The time and the nadir of the last frame that had a height.
    """

    last_fix: tuple[float, complex] | None = None

    def detect_contact(self, frame: Frame, nadir: complex) -> bool:
        if not frame.pose or frame.pose.height_m is None:
            return False
        last_s, last_nadir = self.last_fix or (frame.clock_s, nadir)
        self.last_fix = frame.clock_s, nadir
        is_stationary = abs(nadir - last_nadir) <= _MAX_GROUNDED_SPEED_M_S * abs(frame.clock_s - last_s)
        return bool(is_stationary and abs(frame.pose.height_m) < MIN_FLIGHT_HEIGHT_M)
