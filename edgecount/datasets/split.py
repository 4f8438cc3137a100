"""A deterministic training and validation split, grouped by source image so that no animal leaks between splits."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import shapely
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from edgecount.datasets.directory import LabelledImage
from edgecount.geometry import CameraConfig, complex_to_xy, georeference_from_telemetry
from edgecount.media import read_photo
from edgecount.utils import InputError

VALIDATION_FRACTION = 0.2

# The suffixes that tiling and augmentation tools append to the name of a source image.
_TILE_SUFFIX = re.compile(
    r"(\.rf\.\w+|(\[\d+\])+|[._ -]+(chop[._-])?(x\d+[._-]?y\d+|y\d+[._-]?x\d+|r(ow)?\d+[._-]?c(ol)?\d+)"
    r"|[._ -](tile|patch|crop)([._-]?\d+)+)+$",
    re.IGNORECASE,
)
# Plain numbers may be a tile's position or a photo's number, so they are removed only if several sources remain.
_BOX_PATTERN = r"(.*\d.*?)[_-](\d+)[_-](\d+)[_-](\d+)[_-](\d+)"
_NUMBER_PATTERNS = (r"(.+?)([_-]\d+){2}", r"(.*\d.*?)[_-]\d+", r"(.*)")


def infer_source_names(paths: Sequence[Path]) -> list[str]:
    """Return a name for each file that is equal for all tiles of one source image."""
    stems = [_TILE_SUFFIX.sub("", path.stem) for path in paths]
    for pattern in (_BOX_PATTERN, *_NUMBER_PATTERNS) if _has_box_suffixes(stems) else _NUMBER_PATTERNS:
        matches = [re.fullmatch(pattern, stem) for stem in stems]
        sources = [match[1] if match else stem for match, stem in zip(matches, stems, strict=True)]
        if 2 * sum(map(bool, matches)) > len(paths) and len(set(sources)) > 1:
            break
    return sources


def _has_box_suffixes(stems: Sequence[str]) -> bool:
    """Return True if four trailing numbers are xyxy or xywh boxes, of few sizes, and not flight and photo numbers."""
    boxes = [list(map(int, match.groups()[1:])) for stem in stems if (match := re.fullmatch(_BOX_PATTERN, stem))]
    xyxy_sizes = {(right - left, bottom - top) for left, top, right, bottom in boxes}
    xywh_sizes = {(width, height) for _, _, width, height in boxes}
    return min(len(xyxy_sizes), len(xywh_sizes)) <= 4 and len({tuple(box[:2]) for box in boxes}) < len(boxes)


def split_by_source(
    images: Sequence[LabelledImage], directory: Path, merge_overlaps: bool = True
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return the training and the validation images, with about `VALIDATION_FRACTION` of the labels in validation.

    Raises:
        InputError: All labels are in one source image. The message names `directory`.
    """
    sources = infer_source_names([image.path for image in images])
    if merge_overlaps:
        sources = merge_overlapping_sources(images, sources)
    label_counts: Counter[str] = Counter()
    for source, image in zip(sources, images, strict=True):
        label_counts[source] += len(image.labels)
    shuffled = sorted(label_counts, key=lambda source: zlib.crc32(source.encode(errors="replace")))
    positive_sources = [source for source in shuffled if label_counts[source]]
    if len(positive_sources) < 2:
        raise InputError(
            f"{directory}: all the animals are in one source image, so no validation split is possible; "
            "label a second image, or sort the files into train/ and val/"
        )
    target_count = VALIDATION_FRACTION * label_counts.total()
    val_count = 0
    val_sources = set()
    for source in positive_sources:
        if abs(val_count + label_counts[source] - target_count) < abs(val_count - target_count):
            val_sources.add(source)
            val_count += label_counts[source]
    val_sources = val_sources or {min(positive_sources, key=label_counts.__getitem__)}
    val_sources.update([source for source in shuffled if not label_counts[source]][1 :: round(1 / VALIDATION_FRACTION)])
    train = [image for image, source in zip(images, sources, strict=True) if source not in val_sources]
    return train, [image for image, source in zip(images, sources, strict=True) if source in val_sources]


def merge_overlapping_sources(images: Sequence[LabelledImage], sources: Sequence[str]) -> list[str]:
    """Merge the sources of two photos if, by their GPS tags, the footprint of one contains a label of the other.

    Args:
        sources: A source name for each image. Tiles of one image have the same name.

    Returns:
        `sources` with each merged group under its lowest name. Unchanged if all the labels would be in one group.
    """
    names, source_indices = np.unique(sources, return_inverse=True)
    projection = None
    georeferenced_sources, footprints, label_points = [], [], []
    for image, source_index in zip(images, source_indices, strict=True):
        if len(image.labels) and (frame := read_photo(image.path).frame).pose:
            with suppress(InputError):
                georeference = georeference_from_telemetry(frame, CameraConfig(), projection).georeference
                ground_points = georeference.image_to_ground(image.labels.xy)
                if georeference.projection and len(footprint := georeference.footprint) > 2:
                    projection = georeference.projection
                    georeferenced_sources.append(source_index)
                    footprints.append(shapely.Polygon(complex_to_xy(footprint)))
                    label_points.append(shapely.multipoints(complex_to_xy(ground_points[np.isfinite(ground_points)])))
    if not georeferenced_sources:
        return list(sources)
    first, second = np.array(georeferenced_sources)[shapely.STRtree(footprints).query(label_points, "intersects")]
    graph = coo_matrix((np.ones(len(first)), (first, second)), (len(names), len(names)))
    groups = connected_components(graph, directed=False)[1]
    image_groups = groups[source_indices]
    if len({group for group, image in zip(image_groups, images, strict=True) if len(image.labels)}) < 2:
        return list(sources)
    return [str(name) for name in names[np.unique(groups, return_index=True)[1]][image_groups]]
