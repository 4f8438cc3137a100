"""Decoding of image files to EXIF-oriented RGB arrays."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from edgecount import media  # qualified, so that GDAL is imported on first use
from edgecount.media.discovery import TIFF_SUFFIXES
from edgecount.media.jpeg_repair import decode_jpeg
from edgecount.structures import MAX_IMAGE_PIXELS, RgbImage
from edgecount.utils import InputError, allocate_pooled_array

_TOO_LARGE_MESSAGE = f"larger than the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels; split the image"
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS  # Pillow's default is less than a 150 MP survey photo


class UnidentifiedFormatError(InputError):
    """Pillow cannot open the file. GDAL may, if it is a TIFF with many bands or an unusual sample type."""


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    """Open an image without decoding it. A read or decode error, here or in the block, becomes an InputError."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(_TOO_LARGE_MESSAGE)
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: {_TOO_LARGE_MESSAGE}") from None
    except UnidentifiedImageError:
        raise UnidentifiedFormatError(f"{path}: not a readable JPEG, PNG, TIFF, BMP or WebP image") from None
    except (OSError, ValueError, SyntaxError, IndexError) as error:  # the last two for a corrupt PNG or EXIF tag
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the EXIF-oriented width and height, from the header. Raise InputError if that is unreadable."""
    try:
        with open_image(path) as image:
            return get_oriented_size(image)
    except UnidentifiedFormatError:
        if path.suffix.lower() not in TIFF_SUFFIXES:
            raise
    width, height = media.read_raster_size(path)
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(f"{path}: {_TOO_LARGE_MESSAGE}")
    return width, height


def get_oriented_size(image: Image.Image) -> tuple[int, int]:
    is_transposed = image.format != "TIFF" and get_exif_orientation(image) >= 5  # Pillow orients a TIFF itself
    return (image.height, image.width) if is_transposed else image.size


def read_image(path: str | Path) -> RgbImage:
    """Decode a JPEG, PNG, TIFF, BMP or WebP file, and apply its EXIF orientation.

    Returns:
        A uint8 RGB array of shape (height, width, 3). Greyscale is converted, 16-bit and thermal samples are scaled to
        their range in the image, and transparent pixels are black.

    Raises:
        InputError: The file is missing, truncated, corrupt or over 500 megapixels. No image is partly decoded.
    """
    orientation = 1
    try:
        with open_image(path := Path(path)) as image:
            orientation = get_exif_orientation(image)
            if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
                pixels = allocate_pooled_array((image.height, image.width, 3))
                if decode_jpeg(path.read_bytes(), pixels) != pixels.shape:
                    raise ValueError("the JPEG headers disagree on the image size")
                return apply_exif_orientation(pixels, orientation)
            if not has_high_bit_depth(image):
                return _decode_with_pillow(image)
    except UnidentifiedFormatError:
        read_image_size(Path(path))  # raises unless GDAL can read it
    return apply_exif_orientation(media.read_raster(Path(path))[0], orientation)


def has_high_bit_depth(image: ImageFile) -> bool:
    """Return True for over 8 bits per sample, which Pillow would truncate or clip."""
    if image.format == "TIFF":
        return bool(np.max(get_exif_tag(read_exif(image), ExifTags.Base.BitsPerSample) or 1) > 8)
    return image.format == "PNG" and ";16" in repr(image.tile[:1])  # the raw mode, since `mode` is "RGB" either way


def read_exif(image: Image.Image) -> Image.Exif:
    return Image.Image.getexif(image)  # the PNG override decodes all pixels, to find chunks after them


def get_exif_tag(tags: Mapping[int, Any], tag: int) -> Any:
    """Return None for a tag that is absent or malformed. Pillow 13.1 raises on one that has no value."""
    with suppress(LookupError):
        return tags[tag]
    return None


def read_exif_directory(exif: Image.Exif, pointer_tag: int, tags: Iterable[int]) -> dict[int, Any]:
    """Return the well-formed `tags` of the EXIF or GPS directory. Pillow 13.1's `get_ifd` raises on a malformed one."""
    if not isinstance(offset := get_exif_tag(exif, pointer_tag), int):
        return {}
    directory = ImageFileDirectory_v2(exif.head, group=pointer_tag)
    exif.fp.seek(offset)
    directory.load(exif.fp)
    values = {tag: value for tag in tags if (value := get_exif_tag(directory, tag)) is not None}
    return {tag: value[0] if isinstance(value, tuple) and len(value) == 1 else value for tag, value in values.items()}


def get_exif_orientation(image: Image.Image) -> int:
    orientation = get_exif_tag(read_exif(image), ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def apply_exif_orientation(pixels: RgbImage, orientation: int) -> RgbImage:
    """Transform an image from the sensor's orientation to the displayed one. `orientation` is 1 to 8."""
    if orientation >= 5:
        pixels = np.asarray(cv2.transpose(pixels))
    flip_code = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip_code is None else np.asarray(cv2.flip(pixels, flip_code))


def _decode_with_pillow(file: ImageFile) -> RgbImage:
    image = ImageOps.exif_transpose(file)
    if image.has_transparency_data:  # models are trained with black as nodata
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))
