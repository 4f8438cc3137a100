"""The frozen model's feature maps on views of the examples."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.adaptation.graph import expose_features
from edgecount.adaptation.sampling import Scene, View
from edgecount.detection import crop_resized_window
from edgecount.inference import Model, create_onnxruntime_session
from edgecount.structures import RgbImage, resize_image
from edgecount.utils import InputError, Progress, count_usable_cores


@dataclass(frozen=True)
class FeatureMap:
    """The features of one view. The flips of the view are reverted, so the maps are aligned with the image.

    Attributes:
        tokens: (rows, columns, channels) of the encoder.
        hidden: (height, width, channels) the last hidden map of the decoder, at the resolution of the heat map.
        logits: (height, width) the parent's heat map before smoothing; the maximum over its species.
    """

    view: View
    tokens: NDArray[np.float16]
    hidden: NDArray[np.float16]
    logits: NDArray[np.float32]

    def get_cell_centres(self) -> NDArray[np.float64]:
        """Return (height * width, 2) xy coordinates in row-major order, in the pixels of `view.window`."""
        height, width = self.logits.shape
        stride = self.view.window.size_wh[0] / width
        return np.asarray((np.mgrid[:height, :width][::-1].reshape(2, -1).T + 0.5) * stride + self.view.window.xyxy[:2])


def extract_features(
    model: Model, scenes: Sequence[Scene], views: Sequence[View], progress: Progress
) -> list[FeatureMap]:
    """Run `model` on each view, on all CPU cores. One decoded image is in memory at a time.

    Returns:
        The feature maps, in the order of `views`.

    Raises:
        InputError: An image cannot be read, or the features are not finite.
    """
    session = create_onnxruntime_session(expose_features(model.proto), thread_count=1)

    def process_view(view: View, crop: RgbImage) -> FeatureMap:
        outputs = session.run(None, {"pixels": np.ascontiguousarray(_apply_dihedral(crop, view.dihedral))[None]})
        tokens, hidden, logits = (_revert_dihedral(output[0].transpose(1, 2, 0), view.dihedral) for output in outputs)
        if not np.isfinite(logits).all():
            raise InputError(f"{model.name}: its output is not finite on {scenes[view.scene_index].example.name}")
        return FeatureMap(view, tokens.astype(np.float16, "C"), hidden.astype(np.float16, "C"), logits.max(axis=2))

    indices_by_scene = defaultdict(list)
    for index, view in enumerate(views):
        indices_by_scene[view.scene_index].append(index)
    futures = {}
    pool = ThreadPoolExecutor(count_usable_cores(), "features")
    try:
        for scene_index, indices in indices_by_scene.items():
            scene = scenes[scene_index]
            pixels = scene.example.load_pixels()
            for index in indices:
                futures[index] = pool.submit(process_view, views[index], _crop_view(pixels, scene, views[index]))
        for done_count, future in enumerate(futures.values(), 1):
            future.result()
            progress.advance(done_count, len(futures), "encoder features")
        return [futures[index].result() for index in range(len(views))]
    finally:
        pool.shutdown(cancel_futures=True)


def _crop_view(pixels: RgbImage, scene: Scene, view: View) -> RgbImage:
    scale_factor = scene.scale_factor * view.zoom
    crop = crop_resized_window(pixels, scale_factor, view.window).copy()  # a view would keep the image in memory
    if view.resolution == 1:
        return crop
    factor = min(view.resolution / scale_factor, 2)
    interpolation = cv2.INTER_AREA if factor > 1 else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(resize_image(crop, factor), view.window.size_wh, interpolation=interpolation))


def _apply_dihedral(array: NDArray[Any], dihedral: int) -> NDArray[Any]:
    array = array[:: -1 if dihedral & 2 else 1, :: -1 if dihedral & 1 else 1]
    return array.swapaxes(0, 1) if dihedral & 4 else array


def _revert_dihedral(array: NDArray[Any], dihedral: int) -> NDArray[Any]:
    return _apply_dihedral(_apply_dihedral(array, dihedral & 4), dihedral & 3)
