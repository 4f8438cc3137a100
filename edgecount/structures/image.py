"""The in-memory image type, with resizing and cropping."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.utils import allocate_pooled_array

RgbImage = NDArray[np.uint8]  # (H, W, 3)

MAX_IMAGE_PIXELS = 500_000_000


def resize_image(pixels: RgbImage, scale_factor: float) -> RgbImage:
    """Resize by area averaging (down) or bicubic interpolation (up). A factor of 1 returns `pixels` itself.

    Training and inference both use this function, so that a model gets the resampling that it was trained with.
    """
    if scale_factor == 1:
        return pixels
    size_wh = max(1, round(pixels.shape[1] * scale_factor)), max(1, round(pixels.shape[0] * scale_factor))
    interpolation = cv2.INTER_AREA if scale_factor < 1 else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(pixels, size_wh, interpolation=interpolation))


def crop_image(pixels: RgbImage, xyxy: tuple[int, int, int, int]) -> RgbImage:
    """Return a C-contiguous crop, zero-padded where `xyxy` lies outside the image. It may be a view of `pixels`."""
    left, top, right, bottom = xyxy
    padding_left = max(0, -left)
    padding_top = max(0, -top)
    crop = pixels[top + padding_top : max(bottom, 0), left + padding_left : max(right, 0)]
    if crop.shape[:2] == (bottom - top, right - left):
        if crop.flags.c_contiguous:
            return crop
        np.copyto(contiguous_crop := allocate_pooled_array(crop.shape), crop)
        return contiguous_crop
    padded = np.zeros((bottom - top, right - left, 3), np.uint8)
    padded[padding_top : padding_top + crop.shape[0], padding_left : padding_left + crop.shape[1]] = crop
    return padded
