"""The summary of its training images that a model carries, with which each run's imagery is compared."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, islice
from math import prod
from pathlib import Path

from edgecount.datasets import LabelledImage, infer_source_names
from edgecount.detection import TrainingImage, fit_imagery_summary, iter_evenly_spread
from edgecount.inference import ModelInfo
from edgecount.media import read_image

_MAX_IMAGES = 600
_MAX_PIXELS = 600_000_000
_MAX_FOLDS_PER_DIRECTORY = 16


def summarize_imagery(
    images: Sequence[LabelledImage], info: ModelInfo, zooms: Sequence[float] | None = None
) -> str | None:
    """Return the value of `ModelInfo.imagery` for a model that was trained and validated on `images`.

    A directory with no labelled animal is omitted: it does not show that the model finds animals on such ground.

    Args:
        images: The training and the validation images. An evenly spread sample of them is read.
        info: The model's metadata, with its final `animal_px` and `input_scale`.
        zooms: For each image, the `zoom` that `Detector.detect` needs for it. By default 1.

    Returns:
        None if the images have fewer than four labels.

    Raises:
        InputError: An image cannot be read.
    """
    folds = _assign_folds([image.path for image in images])
    labelled_directories = {image.path.parent for image in images if image.labels}
    candidates = [index for index, image in enumerate(images) if image.path.parent in labelled_directories]
    # Images with and without labels alternate, so that the sample has the animals of a sparse data set.
    labelled, empty = (
        list(iter_evenly_spread([index for index in candidates if bool(images[index].labels) == has_labels]))
        for has_labels in (True, False)
    )
    ranks = {index: rank for indices in (labelled, empty) for rank, index in enumerate(indices)}
    order = sorted(ranks, key=ranks.__getitem__)[:_MAX_IMAGES]
    preceding_pixels = accumulate((prod(images[index].size_wh) for index in order), initial=0)
    indices = list(islice(order, sum(pixel_count < _MAX_PIXELS for pixel_count in preceding_pixels)))
    scale_factors = [1.0] * len(images) if zooms is None else zooms
    samples = (
        TrainingImage(read_image(images[index].path), images[index].labels.xy, scale_factors[index], folds[index])
        for index in indices
    )
    summary = fit_imagery_summary(samples, len(indices), info)
    return summary.encode() if summary else None


def _assign_folds(paths: Sequence[Path]) -> list[int]:
    """Give one fold to the tiles of a source image, to the frames of a clip, and to runs of consecutive photos."""
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parent].append(path)
    folds = {}
    for directory_index, members in enumerate(paths_by_directory.values()):
        sources = infer_source_names(members)
        ranks = {source: rank for rank, source in enumerate(sorted(set(sources)))}
        for path, source in zip(members, sources, strict=True):
            fold = ranks[source] * _MAX_FOLDS_PER_DIRECTORY // len(ranks)
            folds[path] = directory_index * _MAX_FOLDS_PER_DIRECTORY + fold
    return [folds[path] for path in paths]
