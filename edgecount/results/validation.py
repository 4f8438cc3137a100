"""Whether a model's validation applies to a run: the verdict from its frames' imagery checks and scales."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from edgecount.storage import FrameRow

SIZE_TOLERANCE = 0.85  # an estimated size above this fraction of the smallest tested size counts as tested

# By construction, up to 10% of the patches of familiar imagery are unfamiliar.
_MAX_AFFECTED_FRACTION = 0.2
_MIN_AFFECTED_FRAMES = 2  # unless the run has no more than this
_MIN_AFFECTED_DETECTIONS = 3
_MAX_UNFAMILIAR_GROUND = 0.5  # of a familiar frame's patches

ValidationStatus = Literal["validated", "unvalidated", "unchecked"]

_REASON_TEXTS = {
    "general_model": "the model is a general one, or failed its cross-validation on your species",
    "unfamiliar_imagery": "{fractions} are unlike the model's training images",
    "untested_scale": "the animals are at a size at which the model was not tested",
    "unknown_scale": "the animals' size is unknown (give --animal-px or --animal-m)",
    "no_model_scale": (
        "the model does not record its animal size, so the images are not resized to it "
        "(make one that does with `edgecount import FILE --animal-px PX --out model.onnx`, or `train --animal-px`)"
    ),
    "imprecise_scale": "the animals' size is only roughly estimated (give --animal-px or --animal-m)",
    "custom_threshold": "--threshold replaces the threshold at which the model was validated",
}
_UNCHECKED_TEXT = "the imagery could not be compared with the model's training images"
_CORRECTED_ADVICE = "The review has measured its error, so use the reviewed total"
_ADVICE = "Measure its error with `edgecount review`, or fit a model to a few labelled images with `edgecount adapt`"


class Validation(BaseModel, frozen=True):
    """Whether the model's validation applies to a run. Its attributes are the keys of `validation` in `summary.json`.

    Attributes:
        status: `unvalidated` if there are `reasons`. Otherwise `validated` if the imagery resembles the model's
            training images, or `unchecked` if it could not be compared with them.
        reasons: Any of `general_model`, `unfamiliar_imagery`, `untested_scale`, `unknown_scale`, `no_model_scale`,
            `imprecise_scale` and `custom_threshold`.
        checked_frames: The number of frames whose ground was compared.
        unfamiliar_frame_fraction: The fraction of those frames that is unfamiliar; None if there are none.
        unfamiliar_detection_fraction: The fraction of the detections that is unfamiliar; None if none was compared.
    """

    status: ValidationStatus
    reasons: list[str] = []
    checked_frames: int = 0
    unfamiliar_frame_fraction: float | None = None
    unfamiliar_detection_fraction: float | None = None

    def format_text(self, is_corrected: bool = False) -> str:
        """Return the verdict as sentences with no final full stop. They have only fixed phrases and numbers.

        Args:
            is_corrected: Whether a review has measured the total's error, so that the user need do no more.
        """
        by_name = {"frames": self.unfamiliar_frame_fraction, "detections": self.unfamiliar_detection_fraction}
        fractions = " and ".join(f"{value:.0%} of the {name}" for name, value in by_name.items() if value is not None)
        if self.status == "validated":
            return f"The imagery resembles the model's training images: {fractions} are unlike them"
        reasons = "; ".join(_REASON_TEXTS[reason].format(fractions=fractions) for reason in self.reasons)
        advice = _CORRECTED_ADVICE if is_corrected else _ADVICE
        return f"The model's total is {self.status}: {reasons or _UNCHECKED_TEXT}. {advice}"


@dataclass
class _AffectedCounts:
    """The frames and the detections that were examined for one condition, and those that have it."""

    frames: int = 0
    affected_frames: int = 0
    detections: int = 0
    affected_detections: float = 0.0

    def add_frame(self, is_affected: bool) -> None:
        self.frames += 1
        self.affected_frames += is_affected

    def add_detections(self, count: int, affected_fraction: float) -> None:
        self.detections += count
        self.affected_detections += count * affected_fraction

    @property
    def is_run_affected(self) -> bool:
        is_outlier = self.affected_frames < _MIN_AFFECTED_FRAMES < self.frames
        are_frames_affected = self.affected_frames > _MAX_AFFECTED_FRACTION * self.frames and not is_outlier
        return are_frames_affected or self.are_detections_affected

    @property
    def are_detections_affected(self) -> bool:
        is_outlier = round(self.affected_detections) < _MIN_AFFECTED_DETECTIONS
        return self.affected_detections > _MAX_AFFECTED_FRACTION * self.detections and not is_outlier


class ValidationTally:
    """Accumulates frames in any order, so that a flight in progress and a stored run get the same verdict.

    Args:
        model: The stored metadata of the run's model.
    """

    def __init__(self, model: Mapping[str, Any]) -> None:
        self._model = model
        self._imagery, self._untested, self._unknown, self._imprecise = (_AffectedCounts() for _ in range(4))

    @property
    def frame_count(self) -> int:
        return self._unknown.frames

    def add_frame(self, row: FrameRow) -> None:
        """Add an examined frame."""
        detection_count = row.detection_count or 0
        if row.unfamiliar_ground is not None:
            self._imagery.add_frame(row.unfamiliar_ground > _MAX_UNFAMILIAR_GROUND)
        if row.unfamiliar_detections is not None:
            self._imagery.add_detections(detection_count, row.unfamiliar_detections)
        # An estimate that only confirms the size of a species' training images is as good as that size.
        is_new_size = row.scale_status == "estimated" and (row.scale_factor != 1 or self._model.get("is_general"))
        for counts, is_affected in (
            (self._untested, self._is_untested(row)),
            (self._unknown, row.scale_status == "unknown"),
            (self._imprecise, bool(is_new_size and self._model.get("is_two_stage"))),
        ):
            counts.add_frame(is_affected)
            counts.add_detections(detection_count, is_affected)

    def build_validation(self) -> Validation:
        imagery, unknown = self._imagery, self._unknown
        # A model with no animal size rejects --animal-px and --animal-m, so it needs other advice.
        scale_reason = "unknown_scale" if self._model.get("animal_px") else "no_model_scale"
        conditions = {
            "general_model": self._model.get("is_general"),
            "unfamiliar_imagery": imagery.is_run_affected,
            "untested_scale": self._untested.is_run_affected,
            # Empty frames give no estimate, so they matter only if no other frame gave one.
            scale_reason: 0 < unknown.affected_frames == unknown.frames or unknown.are_detections_affected,
            "imprecise_scale": self._imprecise.is_run_affected,
            "custom_threshold": self._model.get("has_custom_threshold"),
        }
        reasons = [reason for reason, is_met in conditions.items() if is_met]
        return Validation(
            status="unvalidated" if reasons else "validated" if imagery.frames else "unchecked",
            reasons=reasons,
            checked_frames=imagery.frames,
            unfamiliar_frame_fraction=_compute_fraction(imagery.affected_frames, imagery.frames),
            unfamiliar_detection_fraction=_compute_fraction(imagery.affected_detections, imagery.detections),
        )

    def _is_untested(self, row: FrameRow) -> bool:
        if not (tested_px := self._model.get("tested_px")):  # only the imagery check can judge the scale
            return False
        if row.scale_status == "estimated" and row.animal_px:
            return bool(row.animal_px < SIZE_TOLERANCE * tested_px[0])
        return row.scale_status == "untested"


def assess_validation(model: Mapping[str, Any] | None, rows: Iterable[FrameRow]) -> Validation | None:
    """Return the verdict on the examined frames in `rows`, or None for a run with no `model`.

    If any frame is in a census, the others are ignored: frames from before take-off are not part of the total.
    """
    if not model:
        return None
    tallies: dict[bool, ValidationTally] = {False: ValidationTally(model)}
    for row in rows:
        if (is_in_census := row.census_status is not None) not in tallies:
            tallies[is_in_census] = ValidationTally(model)
        tallies[is_in_census].add_frame(row)
    return tallies[max(tallies)].build_validation()


def _compute_fraction(count: float, total: int) -> float | None:
    return round(count / total, 3) if total else None
