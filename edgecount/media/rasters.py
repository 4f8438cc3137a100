"""Decoding with GDAL: windows of orthomosaics, and every image that has over 8 bits per sample."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from math import ceil, sqrt
from pathlib import Path
from threading import Lock
from typing import Any

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import ColorInterp

from edgecount.media.sample_scaling import SampleRange, estimate_sample_range
from edgecount.structures import RgbImage
from edgecount.utils import InputError

Rectangle = tuple[int, int, int, int]  # left, top, right, bottom

# Other GDAL formats can refer to any file or URL.
_DRIVERS_BY_SIGNATURE = {b"II": "GTiff", b"MM": "GTiff", b"\x89P": "PNG", b"\xff\xd8": "JPEG", b"BM": "BMP"}
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 200_000_000,  # the default is a fraction of the machine's memory
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,  # otherwise the end of a truncated JPEG is grey
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # that path does not report a truncated PNG
}
_NODATA_KERNEL = np.ones((15, 15), np.uint8)  # a smaller region of the nodata value is a black bird or sun glint
_MAX_RANGE_SAMPLE_COUNT = 4_000_000
_SAMPLE_RANGE_LOCK = Lock()  # so that concurrent windows do not each scan the whole image


@contextmanager
def open_raster(path: Path) -> Iterator[Any]:
    """Open a TIFF, PNG, JPEG or BMP file. A read error, here or in the block, becomes an InputError."""
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with path.open("rb") as file:
            driver = _DRIVERS_BY_SIGNATURE.get(file.read(2), "GTiff")
        # Overviews average small animals away, and a sidecar may name any file or URL as one.
        with (
            rasterio.Env(**_GDAL_OPTIONS),
            rasterio.open(path.absolute(), driver=driver, OVERVIEW_LEVEL="NONE") as raster,
        ):
            yield raster
    except InputError:
        raise
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError, OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {error.__cause__ or error}") from None


def read_raster_size(path: Path) -> tuple[int, int]:
    with open_raster(path) as raster:
        return raster.width, raster.height


def read_raster(path: Path, xyxy: Rectangle | None = None) -> tuple[RgbImage, NDArray[np.bool_]]:
    """Read a rectangle, or the whole image. Samples of over 8 bits are scaled by the range of the whole image.

    Returns:
        The (H, W, 3) RGB pixels, and an (H, W) mask that is True at nodata, where the pixels are black.

    Raises:
        InputError: The window is corrupt, or the bands or the sample type are unsupported.
    """
    with open_raster(path) as raster:
        window = xyxy and ((xyxy[1], xyxy[3]), (xyxy[0], xyxy[2]))
        band_indices = _select_bands(raster)
        nodata_mask = (raster.dataset_mask(window=window) == 0).view(np.uint8)
        if nodata_mask.all():
            return np.zeros((*nodata_mask.shape, 3), np.uint8), nodata_mask.view(bool)
        bands = raster.read(band_indices, window=window)
        if raster.colorinterp[0] == ColorInterp.palette:
            bands = np.array(list(raster.colormap(1).values()), np.uint8).T[:3, bands[0]]
        elif bands.dtype != np.uint8:
            if bands.dtype.name not in ("uint16", "int16") and not (bands.dtype.kind == "f" and len(bands) == 1):
                raise ValueError(f"the samples are {bands.dtype}; save it with 8 bits per channel")
            if bands.shape[1:] == raster.shape:
                sample_range = _estimate_raster_range(raster)
            else:
                with _SAMPLE_RANGE_LOCK:
                    sample_range = _estimate_file_range(path, path.stat().st_mtime_ns)
            bands = [sample_range.convert_to_uint8(band) for band in bands]
    pixels = np.asarray(cv2.merge(list(bands) * (3 // len(bands))), np.uint8)
    if nodata_mask.any():
        nodata_mask = np.asarray(cv2.morphologyEx(nodata_mask, cv2.MORPH_OPEN, _NODATA_KERNEL), np.uint8)
        cv2.copyTo(np.zeros_like(pixels), nodata_mask, pixels)
    return pixels, nodata_mask.view(bool)


def _select_bands(raster: Any) -> list[int]:
    """Return the indices of the red, green and blue bands, or of the only band."""
    colours = ColorInterp.red, ColorInterp.green, ColorInterp.blue
    if all(colour in raster.colorinterp for colour in colours):
        return [raster.colorinterp.index(colour) + 1 for colour in colours]
    if raster.count > 4:
        raise ValueError(f"none of the {raster.count} bands is marked as red, green or blue; save those three")
    return [1, 2, 3] if raster.count > 2 else [1]


@lru_cache(maxsize=64)
def _estimate_file_range(path: Path, _mtime_ns: int) -> SampleRange:
    with open_raster(path) as raster:
        return _estimate_raster_range(raster)


def _estimate_raster_range(raster: Any) -> SampleRange:
    band_indices = _select_bands(raster)
    step_px = ceil(sqrt(len(band_indices) * raster.width * raster.height / _MAX_RANGE_SAMPLE_COUNT))
    shape = ceil(raster.height / step_px), ceil(raster.width / step_px)
    bands = raster.read(band_indices, out_shape=(len(band_indices), *shape))
    return estimate_sample_range(bands, raster.read_masks(band_indices[0], out_shape=shape) > 0)
