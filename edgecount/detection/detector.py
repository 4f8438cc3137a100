"""Tiled inference on one image: resize, tile, infer, extract candidates and merge them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import inf
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgecount.detection.cascade import match_proposal_scale, plan_proposal_tiles
from edgecount.detection.decoders import CandidatesT, get_decoder_class
from edgecount.detection.saturation import iter_unsaturated_outputs
from edgecount.detection.scale import DEFAULT_ANIMAL_PX, check_scale_options, select_scale
from edgecount.detection.tiling import Tile, plan_tiles
from edgecount.detection.windows import (
    compute_seed_thresholds,
    crop_resized_window,
    detect_by_region_growing,
    plan_windows,
)
from edgecount.inference import Backend, ModelInfo, load_model, open_backend
from edgecount.structures import MAX_IMAGE_PIXELS, Detections, RgbImage, crop_image, resize_image
from edgecount.utils import InputError, release_idle_buffers


class Detector:
    """Detects animals in NumPy images with one model. Get one from `edgecount.open_detector`, and call `detect`.

    Any number of threads may call `detect` at once. Their tiles run on one thread pool.

    Attributes:
        species: The model's species names, which `Detections.species` indexes.
        thresholds: The minimum score of each species.
        info: The model's metadata. `info.animal_px` is the animal length in its training images.
        backend: The inference runtime, with its `name` and `precision`.
        proposal_detector: The first stage of a two-stage model, or None. A `zoom` means the same for both stages.
    """

    def __init__(self, info: ModelInfo, backend: Backend, thresholds: Sequence[float] | None = None) -> None:
        """Wrap an open backend, which the caller closes. `thresholds` default to the model's for its precision."""
        self.info = info
        self.species = info.species
        self.backend = backend
        self.thresholds = tuple(thresholds or info.thresholds[backend.precision])
        self._decoder = get_decoder_class(info.family)(self.thresholds, info.tiling.margin_px, info.nms_iou)
        self._pool = ThreadPoolExecutor(backend.worker_count, thread_name_prefix="tile")
        self._is_closed = False
        self.proposal_detector: Detector | None = None
        if backend.proposal:
            self.proposal_detector = Detector(
                match_proposal_scale(backend.proposal.info, info), backend.proposal.backend
            )

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)
        if self.proposal_detector:
            self.proposal_detector.__exit__()
        release_idle_buffers()

    def detect(
        self, pixels: RgbImage, zoom: float = 1.0, near_xy: ArrayLike | None = None, *, animal_px: float | None = None
    ) -> Detections:
        """Detect the animals in one image of any size, up to 500 megapixels.

        A model finds animals only near the size that it was trained at, `info.animal_px`. If yours differ, pass
        `animal_px` or `zoom`. Unlike `edgecount.count`, this method does not estimate the size from the image.

        Args:
            pixels: A uint8 array of shape (height, width, 3) in RGB order. `edgecount.read_image(path)` returns one.
                OpenCV's arrays are BGR: pass `image[..., ::-1]`.
            zoom: The factor by which the image is resized before inference. Use 0.5 for animals of twice the trained
                size.
            near_xy: (N, 2) pixel coordinates. If given, only the regions around these points need to be processed,
                which is faster. Animals elsewhere may or may not be returned.
            animal_px: The length of an animal in this image, in pixels. It sets `zoom`, from 1/32 to 4, as
                `--animal-px` does. A size outside the range at which the model was tested gives a UserWarning.

        Returns:
            The detections in the pixel coordinates of `pixels`, whatever the zoom, sorted from top to bottom.

        Raises:
            InputError: An argument is invalid, both `zoom` and `animal_px` are given, the resized image is too large,
                the model's output is not finite, or the `with` block of `open_detector` has ended.
        """
        _check_positive_number("zoom", zoom)
        if animal_px is not None:
            _check_positive_number("animal_px", animal_px)
            if zoom != 1:
                raise InputError(f"pass either zoom or animal_px, not both (zoom={zoom}, animal_px={animal_px})")
            check_scale_options(self.info, animal_px, None)
            if (scale := select_scale(self.info, animal_px)).status == "untested":
                warnings.warn(f"the model is untested at animal_px={animal_px}; check the detections", stacklevel=2)
            zoom = scale.scale_factor
        proposals_xy = None if near_xy is None else _parse_near_xy(near_xy)
        if self.proposal_detector:
            detections = self._detect_in_windows(pixels, float(zoom), proposals_xy)
        else:
            candidates, factor_xy = self.map_tiles(pixels, float(zoom), self._decoder.extract_candidates, proposals_xy)
            detections = self._decoder.merge_candidates(candidates).scale_coordinates(factor_xy)
        detections = detections.select_within((0, 0, pixels.shape[1], pixels.shape[0]))
        return replace(detections[np.lexsort(detections.xy.T)], class_names=self.species)

    def map_tiles(
        self,
        pixels: RgbImage,
        scale_factor: float,
        extract: Callable[[NDArray[np.float32], Tile], CandidatesT],
        near_xy: NDArray[np.float64] | None = None,
    ) -> tuple[list[CandidatesT], tuple[float, float]]:
        """Run the main network on every tile, or near `near_xy`, and apply `extract(output, tile)` to each raw output.

        Returns:
            The results of `extract`, and the x and y factors from network pixels to image pixels.
        """
        total_scale, size_wh = self._plan_resize(pixels, scale_factor)
        if pixels.shape[0] * pixels.shape[1] * total_scale * total_scale > MAX_IMAGE_PIXELS:
            raise InputError(f"the image exceeds {MAX_IMAGE_PIXELS:,} pixels when resized by {total_scale:.3g}")
        resized = resize_image(pixels, total_scale)
        if near_xy is None:
            tiles = plan_tiles(size_wh, self.info.tiling)
        else:
            animal_px = (self.info.animal_px or DEFAULT_ANIMAL_PX) * self.info.input_scale
            tiles = plan_proposal_tiles(near_xy * total_scale, animal_px, size_wh, self.info.tiling)
        results = self._infer_tiles(tiles, lambda tile: crop_image(resized, tile.xyxy), extract)
        return results, (pixels.shape[1] / size_wh[0], pixels.shape[0] / size_wh[1])

    def map_windows(
        self,
        pixels: RgbImage,
        scale_factor: float,
        extract: Callable[[NDArray[np.float32], Tile], CandidatesT],
        proposals_xy: NDArray[np.float64],
    ) -> tuple[list[CandidatesT], tuple[float, float]]:
        """As `map_tiles`, but on the first windows of a two-stage model for (N, 2) proposals, in image pixels."""
        total_scale, size_wh = self._plan_resize(pixels, scale_factor)
        windows = plan_windows(proposals_xy * total_scale, size_wh, self.info)
        results = self._infer_tiles(windows, partial(crop_resized_window, pixels, total_scale), extract)
        return results, (1 / total_scale, 1 / total_scale)

    def _detect_in_windows(self, pixels: RgbImage, zoom: float, near_xy: NDArray[np.float64] | None) -> Detections:
        """Run both stages. Only the windows are resized, and not the whole image."""
        assert self.proposal_detector
        proposals_xy = self.proposal_detector.detect(pixels, zoom, near_xy).xy
        total_scale, size_wh = self._plan_resize(pixels, zoom)
        peak_thresholds = np.minimum(self.thresholds, compute_seed_thresholds(self.info))
        decoder = get_decoder_class(self.info.family)(peak_thresholds.tolist())

        def extract_peaks(output: NDArray[np.float32], window: Tile) -> Detections:
            return decoder.merge_candidates([decoder.extract_candidates(output, Tile(window.xyxy, window.xyxy))])

        def find_peaks(windows: list[Tile]) -> list[Detections]:
            return self._infer_tiles(windows, partial(crop_resized_window, pixels, total_scale), extract_peaks)

        peaks = detect_by_region_growing(proposals_xy * total_scale, size_wh, self.info, find_peaks)
        return peaks[peaks.score >= np.take(self.thresholds, peaks.species)].scale_coordinates(1 / total_scale)

    def _plan_resize(self, pixels: RgbImage, scale_factor: float) -> tuple[float, tuple[int, int]]:
        """Return the factor from image pixels to network pixels, and the resized size. Raise InputError if invalid."""
        _check_image(pixels)
        if self._is_closed:
            raise InputError("the detector is closed; call detect inside the `with open_detector(...)` block")
        total_scale = round(scale_factor * self.info.input_scale, 9)
        return total_scale, (max(1, round(pixels.shape[1] * total_scale)), max(1, round(pixels.shape[0] * total_scale)))

    def _infer_tiles(
        self,
        tiles: Sequence[Tile],
        crop_tile: Callable[[Tile], RgbImage],
        extract: Callable[[NDArray[np.float32], Tile], CandidatesT],
    ) -> list[CandidatesT]:
        """Return `extract(output, tile)` for each tile, in order. Consecutive tiles of equal size are batched.

        A tile that is near the model's limit on detections gives one result for each of its parts.
        """

        def infer(crops: NDArray[np.uint8]) -> NDArray[np.float32]:
            outputs = self.backend.infer(crops)
            if not np.isfinite(outputs.max()):  # NaN passes no threshold, so the image would appear empty
                runtime = f"backend={self.backend.name}, precision={self.backend.precision}"
                raise InputError(f"model output is not finite ({runtime}); use --backend cpu or an FP32 model")
            return outputs

        def process_batch(batch: list[Tile]) -> list[CandidatesT]:
            crops = [crop_tile(tile) for tile in batch]
            outputs = infer(np.stack(crops) if len(crops) > 1 else crops[0][None])
            return [
                extract(*part)
                for output, tile, crop in zip(outputs, batch, crops, strict=True)
                for part in iter_unsaturated_outputs(output, tile, crop, infer, self.info)
            ]

        batches = []
        for size_wh, group in groupby(tiles, lambda tile: tile.size_wh):
            equal_tiles = list(group)
            batch_size = self.backend.get_batch_size(size_wh) if self.info.tiling.is_batched else 1
            batches += [equal_tiles[start : start + batch_size] for start in range(0, len(equal_tiles), batch_size)]
        return [result for results in self._pool.map(process_batch, batches) for result in results]


@contextmanager
def open_detector(model: str | Path, backend: str = "auto") -> Iterator[Detector]:
    """Load a model for detecting animals in NumPy images. Use it in a `with` statement, which frees the model.

    Example:
        with edgecount.open_detector("penguin") as detector:
            detections = detector.detect(edgecount.read_image("colony.jpg"), animal_px=8)
        print(detections.count_by_species())
        for (x, y), name, score in zip(detections.xy, detections.species_names, detections.score):
            print(x, y, name, score)

    Args:
        model: A shipped model, "animal", "penguin" or "sheep", or the path of an exported .onnx or .engine file.
        backend: "auto" for the fastest that runs, "cpu" for the fastest without a GPU, or one of "tensorrt", "cuda",
            "openvino" and "onnxruntime". If "auto" cannot use an installed GPU backend, it issues a UserWarning.

    Yields:
        A `Detector`. See `help(edgecount.Detector.detect)` and `help(edgecount.Detections)`.

    Raises:
        InputError: The model is missing or invalid, or the named backend is not installed or cannot run.
    """
    loaded_model = load_model(model)
    with closing(open_backend(loaded_model, backend)) as runtime, Detector(loaded_model.info, runtime) as detector:
        for note in runtime.notes:
            warnings.warn(note, stacklevel=3)
        yield detector


def _check_image(pixels: object) -> None:
    expected = "pixels must be a uint8 RGB array of shape (height, width, 3)"
    if isinstance(pixels, str | os.PathLike):
        raise InputError(f"{expected}, not a path; use edgecount.read_image({os.fspath(pixels)!r})")
    if type(pixels).__module__.startswith("PIL."):
        raise InputError(f"{expected}, not a PIL image; use numpy.asarray(image.convert('RGB'))")
    if not isinstance(pixels, np.ndarray):
        raise InputError(f"{expected}, not {type(pixels).__name__}")
    if pixels.dtype != np.uint8:
        raise InputError(f"{expected}, not dtype {pixels.dtype}; scale the values to 0-255 and convert them to uint8")
    if pixels.ndim != 3 or pixels.shape[2] != 3:
        raise InputError(f"{expected}, not shape {pixels.shape}")
    if pixels.size == 0:
        raise InputError(f"pixels is empty: its shape is {pixels.shape}")


def _check_positive_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < inf):
        raise InputError(f"{name} must be a positive finite number, not {value!r}")


def _parse_near_xy(near_xy: ArrayLike) -> NDArray[np.float64]:
    with suppress(TypeError, ValueError):
        points_xy = np.asarray(near_xy, np.float64)
        if (points_xy.size == 0 or points_xy.shape[1:] == (2,)) and np.isfinite(points_xy).all():
            return points_xy.reshape(-1, 2)
    raise InputError(f"near_xy must be finite pixel coordinates of shape (N, 2), not {near_xy!r:.80}")
