"""The metadata of a model: its family, species, tiling, training scale and thresholds."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from edgecount.utils import InputError

MODEL_FORMAT_VERSION = 1
PACKED_FORMAT_VERSION = 2  # a release that cannot unpack a graph must refuse the file

_OPTIONAL_KEYS = {"imagery", "is_general", "parent_sha256", "nms_iou", "max_detections"}

ModelFamily = Literal["heatmap", "classified_heatmap", "density", "boxes", "oriented_boxes"]
Precision = Literal["fp32", "fp16", "int8"]


class TilingConfig(BaseModel, frozen=True):
    """A network's constraints on its input tiles, in network pixels."""

    tile_px: PositiveInt  # the maximum side of a tile
    margin_px: int = Field(ge=0)  # context around a tile's interior; adjacent tiles overlap by twice this
    align_px: PositiveInt  # the coarsest stride: tiles start and end on its multiples
    fixed: bool = False  # every tile is tile_px square
    is_batched: bool = True  # the graph takes several tiles at once
    has_windows: bool = False  # most tiles are small windows around proposals, so a GPU needs larger batches

    @model_validator(mode="after")
    def _check_sizes(self) -> TilingConfig:
        if self.tile_px % self.align_px or self.margin_px % self.align_px:
            raise ValueError(f"tile_px and margin_px must be multiples of {self.align_px} px")
        if self.tile_px <= 2 * self.margin_px:
            raise ValueError(f"tile_px = {self.tile_px} must be more than twice margin_px = {self.margin_px}")
        return self


class ModelInfo(BaseModel, frozen=True):
    """What is needed to detect with a model, besides its graph.

    Attributes:
        recipe: The name of the training recipe.
        family: Selects the decoder.
        precision: The precision of the graph in the file.
        species: The class names, in the order of the output channels.
        animal_px: The median animal length in the training images, if the labels have sizes.
        input_scale: The factor by which the training images were resized for the network.
        animal_m: The animal length in metres, if known.
        tested_px: The range of animal lengths over which validation accuracy held.
        thresholds: For each precision that passed the parity check, the minimum score of each species. For a density
            model, the value below which a cell is background.
        int8_ranges: The calibrated minimum and maximum, by tensor name.
        validation: Validation metrics, by precision.
        credit: Attribution of the training data.
        imagery: An encoded summary of the training imagery, if known.
        is_general: The model was trained to find any species, so it was not validated on the user's.
        parent_sha256: The hash of the model that this one was adapted from.
        nms_iou: The IoU above which NMS suppresses a box of the same tile; by default 0.45. At 1 there is no NMS.
        max_detections: The number of output rows, if the graph selects a fixed number. A tile near it is split.
    """

    format_version: int = MODEL_FORMAT_VERSION
    recipe: str
    family: ModelFamily
    precision: Precision = "fp32"
    species: tuple[str, ...] = Field(min_length=1)
    tiling: TilingConfig
    animal_px: PositiveFloat | None
    input_scale: PositiveFloat = 1.0
    animal_m: PositiveFloat | None = None
    tested_px: tuple[float, float] | None = None
    thresholds: dict[Precision, tuple[float, ...]]
    int8_ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)
    validation: dict[Precision, dict[str, float | None]] = Field(default_factory=dict)
    credit: str = ""
    imagery: str | None = None
    is_general: bool = False
    parent_sha256: str | None = None
    nms_iou: float | None = Field(default=None, ge=0, le=1)
    max_detections: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> ModelInfo:
        for precision in (self.precision, *self.thresholds):
            if len(self.thresholds.get(precision, ())) != len(self.species):
                raise ValueError(f"every species needs a threshold for {precision}")
        return self

    def override_threshold(self, threshold: float | None) -> ModelInfo:
        """Return a copy with `threshold`, unless that is None, for every species and precision.

        Raises:
            InputError: The model has no scores.
        """
        if threshold is None:
            return self
        if self.family == "density":
            raise InputError("--threshold is a minimum score, and a density model has no scores")
        return self.model_copy(update={"thresholds": dict.fromkeys(self.thresholds, (threshold,) * len(self.species))})

    def to_dict(self) -> dict[str, Any]:
        """Return the metadata as stored in ONNX files, `*.engine.json` and checkpoints.

        `Model.sha256` covers these keys, their order and their number types, and unfinished runs resume by that hash.
        Write a key that is added later only where its value is not the default, so that existing files keep their hash.
        """
        return {
            "format_version": self.format_version,
            "recipe": self.recipe,
            "family": self.family,
            "precision": self.precision,
            "species": list(self.species),
            "tiling": {
                "tile_px": self.tiling.tile_px,
                "margin_px": self.tiling.margin_px,
                "align_px": self.tiling.align_px,
                "fixed": self.tiling.fixed,
                **({} if self.tiling.is_batched else {"is_batched": False}),
                **({"has_windows": True} if self.tiling.has_windows else {}),
            },
            "animal_px": _convert_to_floats(self.animal_px),
            "input_scale": _convert_to_floats(self.input_scale),
            "animal_m": _convert_to_floats(self.animal_m),
            "tested_px": _convert_to_floats(self.tested_px),
            "thresholds": _convert_to_floats(self.thresholds),
            "int8_ranges": _convert_to_floats(self.int8_ranges),
            "validation": _convert_to_floats(self.validation),
            "credit": self.credit,
            **self.model_dump(mode="json", include=_OPTIONAL_KEYS, exclude_defaults=True),
        }


def _convert_to_floats(value: Any) -> Any:
    """Convert nested numbers to float, so that `6` before saving and `6.0` after loading serialize identically."""
    if isinstance(value, dict):
        return {key: _convert_to_floats(element) for key, element in value.items()}
    if isinstance(value, tuple | list):
        return [_convert_to_floats(element) for element in value]
    return None if value is None else float(value)


def parse_model_info(metadata: Any, path: Path) -> ModelInfo:
    """Invert `ModelInfo.to_dict`. Raise InputError, naming `path`, if the metadata is invalid or of a newer format."""
    version = metadata.get("format_version") if isinstance(metadata, dict) else None
    if isinstance(version, int) and version > PACKED_FORMAT_VERSION:
        raise InputError(f"{path}: model format {version} is newer than {PACKED_FORMAT_VERSION}; upgrade edgecount")
    try:
        return ModelInfo.model_validate(metadata)
    except ValidationError as error:
        raise InputError(f"{path}: damaged model metadata: {error.errors()[0]['msg']}") from None
