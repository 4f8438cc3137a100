"""JPEG output: frames, detection thumbnails, and overlays of detections on their frame."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from edgecount.structures import Detections, RgbImage, crop_image, resize_image

_MIN_THUMBNAIL_PX = 32
_MAX_THUMBNAIL_PX = 96
_THUMBNAIL_ANIMAL_LENGTHS = 3
# These contrast with snow, rock, grass and water.
_COLOURS_RGB = ((255, 45, 149), (0, 229, 255), (255, 214, 0), (255, 110, 0), (170, 90, 255), (120, 255, 0))
_SUBPIXEL_BITS = 4
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def encode_jpeg(pixels: RgbImage, quality: int = 90) -> bytes:
    """Encode an RGB image, which need not be contiguous, without chroma subsampling. `quality` is 1 to 100."""
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality))


def compute_thumbnail_side_px(animal_px: float) -> int:
    """Return the side, in frame pixels, of the square that a thumbnail shows."""
    return max(_MIN_THUMBNAIL_PX, 2 * round(_THUMBNAIL_ANIMAL_LENGTHS * animal_px / 2))


def encode_thumbnails(pixels: RgbImage, xy: NDArray[np.float64], animal_px: float) -> list[bytes]:
    """Return a square JPEG of at most 96 px around each of the (N, 2) points. It is black outside the frame."""
    side_px = compute_thumbnail_side_px(animal_px)
    corners_xy = np.rint(xy - side_px / 2).astype(int).tolist()
    crops = (crop_image(pixels, (x, y, x + side_px, y + side_px)) for x, y in corners_xy)
    return [encode_jpeg(resize_image(crop, min(1, _MAX_THUMBNAIL_PX / side_px))) for crop in crops]


def write_overlay(
    path: Path, pixels: RgbImage, detections: Detections, species: Sequence[str], animal_px: float
) -> None:
    """Write a JPEG with a circle per point, a rectangle per box, and a legend with the count of each species."""
    canvas = pixels.copy()
    subpixels = 1 << _SUBPIXEL_BITS
    radius = round(subpixels * (0.7 * animal_px + 0.5))
    thickness = max(1, round(animal_px / 20))
    centres = np.rint((detections.xy - 0.5) * subpixels).astype(int).tolist()
    for (x, y), half_wh, index in zip(centres, detections.wh * subpixels / 2, detections.species, strict=True):
        style = _get_colour(index), thickness, cv2.LINE_AA, _SUBPIXEL_BITS
        if np.isnan(half_wh[0]):
            cv2.circle(canvas, (x, y), radius, *style)
        else:
            dx, dy = map(round, half_wh)
            cv2.rectangle(canvas, (x - dx, y - dy), (x + dx, y + dy), *style)

    font_scale = max(0.45, canvas.shape[1] / 2000)
    font_thickness = max(1, round(1.5 * font_scale))
    line_px = round(36 * font_scale)
    for index, count in enumerate(np.bincount(detections.species, minlength=len(species))):
        text = f"{species[index]}: {count}"
        width_px = cv2.getTextSize(text, _FONT, font_scale, font_thickness)[0][0]
        canvas[index * line_px : (index + 1) * line_px, : width_px + line_px // 2] //= 4
        origin = line_px // 4, round((index + 0.75) * line_px)
        cv2.putText(canvas, text, origin, _FONT, font_scale, _get_colour(index), font_thickness, cv2.LINE_AA)
    path.write_bytes(encode_jpeg(canvas))


def _get_colour(species_index: int) -> tuple[int, int, int]:
    return _COLOURS_RGB[species_index % len(_COLOURS_RGB)]
