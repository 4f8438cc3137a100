"""Selection of the factor that resizes an image's animals to the size that a model was trained at."""

from dataclasses import dataclass
from math import floor, log2
from typing import Literal

from edgecount.inference import ModelInfo
from edgecount.structures import MAX_IMAGE_PIXELS
from edgecount.utils import InputError

DEFAULT_ANIMAL_PX = 16.0  # for a model that does not record its animal size
# Steps of 19% are well within the training's scale augmentation, and limit the number of tile shapes in a flight.
_STEPS_PER_OCTAVE = 4
_MIN_OCTAVES = -5
_MAX_OCTAVES = 2

ScaleStatus = Literal["tested", "untested", "estimated", "unknown"]


@dataclass(frozen=True)
class ImageScale:
    """How an image is resized before inference, and how that was determined."""

    scale_factor: float
    animal_px: float | None  # in the original image
    status: ScaleStatus


def select_scale(
    info: ModelInfo, animal_px: float | None = None, gsd_m: float | None = None, animal_m: float | None = None
) -> ImageScale:
    """Return the quantized scale for `animal_px` or, without that, for the GSD in metres per pixel.

    `animal_m` is the animals' length, if it is not the model's.
    The factor is 1, with status "unknown", if neither can be compared with the model's animal size.
    """
    if animal_px is None and gsd_m and (animal_m := animal_m or info.animal_m):
        animal_px = animal_m / gsd_m
    if animal_px is None or info.animal_px is None:
        return ImageScale(1.0, None, "unknown")
    octaves = round(log2(info.animal_px / animal_px) * _STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE
    is_in_range = _MIN_OCTAVES <= octaves <= _MAX_OCTAVES
    nominal_px = round(info.animal_px / 2**octaves, 2)
    is_tested = is_in_range and info.tested_px is not None and info.tested_px[0] <= nominal_px <= info.tested_px[1]
    scale_factor = 2 ** min(max(octaves, _MIN_OCTAVES), _MAX_OCTAVES)
    return ImageScale(scale_factor, animal_px, "tested" if is_tested else "untested")


def quantize_estimated_scale(info: ModelInfo, scale_factor: float, pixel_count: int) -> ImageScale:
    """Round an estimated factor to a step at which an image of `pixel_count` pixels stays within the size limit."""
    max_octaves = min(_MAX_OCTAVES, log2(MAX_IMAGE_PIXELS / pixel_count) / 2 - log2(info.input_scale))
    step = min(round(log2(scale_factor) * _STEPS_PER_OCTAVE), floor(max_octaves * _STEPS_PER_OCTAVE))
    octaves = max(step / _STEPS_PER_OCTAVE, _MIN_OCTAVES)
    return ImageScale(2**octaves, info.animal_px / scale_factor if info.animal_px else None, "estimated")


def check_scale_options(
    info: ModelInfo, animal_px: float | None, gsd_m: float | None, animal_m: float | None = None
) -> None:
    """Raise InputError if the user gave a scale, but the model has no animal size to compare it with."""
    if (animal_px or gsd_m or animal_m) and info.animal_px is None:
        raise InputError("the model does not record its animal size in pixels; give --animal-px to `train` or `import`")
    if gsd_m and not (animal_px or animal_m or info.animal_m):
        raise InputError("the model does not record its animal size in metres; give --animal-m or --animal-px")
