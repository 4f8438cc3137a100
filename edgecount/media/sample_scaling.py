"""The linear mapping of 16-bit and floating-point samples to 8 bits."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_OUTLIER_FRACTION = 1e-5  # defective pixels; a larger fraction would clip the few warm animals in a thermal image
_MIN_OUTLIER_COUNT = 3
_MAX_PARTIAL_BIT_DEPTH = 14
_MIN_8_BIT_LEVEL = 64
_MIN_COLOUR_CONTRAST = 1 / 8  # of the white level
_MIN_RANGE_PER_NOISE = 32  # so that the noise of a uniform scene is not stretched to full contrast
_NOISE_LAG_PX = 4  # diagonally, because resampling correlates adjacent pixels, and a sensor's noise has stripes
_MIN_NOISY_FRACTION = 0.01
_FLOAT_NODATA_RANGE = (-9999, 1e30)


@dataclass(frozen=True)
class SampleRange:
    """The sample values that map to 0 and to 256."""

    low: float
    high: float

    def convert_to_uint8(self, samples: NDArray[Any]) -> NDArray[np.uint8]:
        """Scale, round down and clip an (H, W) array. NaN gives 0."""
        gain = 256 / (self.high - self.low)
        # OpenCV saturates, and rounds to the nearest integer.
        return np.asarray(
            cv2.addWeighted(samples, gain, samples, 0, -self.low * gain - 0.499, dtype=cv2.CV_8U), np.uint8
        )


def estimate_sample_range(bands: NDArray[Any], valid_mask: NDArray[np.bool_]) -> SampleRange:
    """Choose the range of one image.

    Colour keeps 0 as black, and takes the white level from the number of bits in use. A single band, such as a thermal
    one, is stretched from its lowest to its highest value, unless it holds 8-bit values.

    Args:
        bands: (band count, H, W) samples of the whole image, or of a regular grid over it.
        valid_mask: (H, W), False at nodata.
    """
    is_single_band = all(np.array_equal(bands[0], band) for band in bands[1:])
    bands = bands[:1] if is_single_band else bands
    is_integer = bands.dtype.kind in "iu"
    # Nodata is often undeclared, and then has one of the type's extreme values.
    low_limit, high_limit = (
        (np.iinfo(bands.dtype).min, np.iinfo(bands.dtype).max) if is_integer else _FLOAT_NODATA_RANGE
    )
    is_valid = (bands > low_limit) & (bands < high_limit) & (bands != 0) & valid_mask
    if not len(samples := bands[is_valid]):
        return SampleRange(0, 2**16)
    outlier_count = min(max(_MIN_OUTLIER_COUNT, int(_OUTLIER_FRACTION * len(samples))), (len(samples) - 1) // 2)
    low, high = (float(np.partition(samples, index)[index]) for index in (outlier_count, -1 - outlier_count))
    if is_integer and low > 0:
        if high < 256 and (high >= _MIN_8_BIT_LEVEL or not is_single_band):
            return SampleRange(0, 256)
        subset = samples[:: 1 + len(samples) // 10_000]
        if not ((subset % 257).any() and (subset % 256).any()):  # converted from 8 bits
            return SampleRange(0, 2**16)
        bit_depth = int(high).bit_length()
        white_level = 2 ** (bit_depth if bit_depth <= _MAX_PARTIAL_BIT_DEPTH else 16)
        if not is_single_band and high - low >= _MIN_COLOUR_CONTRAST * white_level:
            return SampleRange(0, white_level)
    min_range = _MIN_RANGE_PER_NOISE * _estimate_noise(bands[0], is_valid[0])
    if bands.dtype.kind == "u":  # differences that are large relative to the signal are texture
        min_range = min(min_range, high)
    return SampleRange(low, low + (max(high - low, min_range) or 1))


def _estimate_noise(band: NDArray[Any], is_valid: NDArray[np.bool_]) -> float:
    """Return about the standard deviation of the noise, and at least the quantization step."""
    row_step = 1 + len(band) // 64
    first = np.s_[:-_NOISE_LAG_PX:row_step, :-_NOISE_LAG_PX]
    second = np.s_[_NOISE_LAG_PX::row_step, _NOISE_LAG_PX:]
    are_valid = is_valid[first] & is_valid[second]
    differences = np.abs(band[first][are_valid].astype(float) - band[second][are_valid])
    nonzero_differences = differences[differences > 0]
    if len(nonzero_differences) <= _MIN_NOISY_FRACTION * len(differences):
        return float(band.dtype.kind in "iu")
    # The lower quartile is of the ground even in a dense colony. For Gaussian noise, it is about half the median.
    return float(max(2 * np.quantile(differences, 0.25), nonzero_differences.min()))
