"""The frames of `count`: each image, or each window of an orthomosaic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil
from pathlib import Path

from edgecount import media  # qualified, so that GDAL is imported on first use
from edgecount.detection import iter_evenly_spread, select_scale
from edgecount.geometry import CameraConfig
from edgecount.inference import ModelInfo
from edgecount.options import InferenceOptions
from edgecount.sources.selection import MediaSelection
from edgecount.sources.source import FrameAction, FrameTask, ScaleSample, create_scale_sample, get_group_path
from edgecount.structures import Frame

_WINDOW_SIDE_PX = 4096


@dataclass(frozen=True)
class ImageRegion:
    """A whole image, or one window of an orthomosaic. Its header is read on first use."""

    path: Path
    window: media.OrthomosaicWindow | None = None

    @cached_property
    def photo(self) -> media.Photo:
        return media.read_photo(self.path)

    @cached_property
    def frame(self) -> Frame:
        if not self.window:
            return self.photo.frame
        return Frame(self.path, partial(media.read_window, self.path, self.window.xyxy), self.window.size_wh)


class ImageSource:
    """A `FrameSource` of independent images."""

    def __init__(self, regions: Sequence[ImageRegion], notes: Sequence[str] = ()) -> None:
        self.regions = regions
        self.camera_config = CameraConfig()
        self.frame_count: int | None = len(regions)
        self.input_paths = list(dict.fromkeys(region.path for region in regions))
        self.notes = list(notes)
        self._regions_by_group: dict[Path, list[ImageRegion]] = defaultdict(list)
        for region in regions:
            self._regions_by_group[get_group_path(region.path)].append(region)

    @classmethod
    def from_selection(cls, selection: MediaSelection, info: ModelInfo, options: InferenceOptions) -> ImageSource:
        """Split each orthomosaic among the selected photos into windows that suit the model."""
        orthomosaic_notes: list[str] = []
        regions = [
            ImageRegion(path, window)
            for path in selection.photos
            for window in _plan_windows(path, info, options, orthomosaic_notes)
        ]
        if len(orthomosaic_notes) > 1:
            orthomosaic_notes[1:] = [f"The same applies to {len(orthomosaic_notes) - 1:,} more images"]
        # Other headers are read when their frames are due. The photos of a directory usually have the same tags.
        first_regions = {region.path.parent: region for region in reversed(regions) if not region.window}
        tag_notes = media.collect_photo_notes(region.photo for region in reversed(first_regions.values()))
        return cls(regions, [*selection.notes, *orthomosaic_notes, *tag_notes])

    def iter_tasks(self, start_index: int) -> Iterator[FrameTask]:
        for index, region in enumerate(self.regions[start_index:], start_index):
            yield FrameTask(index, region.frame, FrameAction.DETECT, region.window)

    def iter_scale_samples(self, group_path: Path) -> Iterator[ScaleSample]:
        """The first sample is the first region, whose pixels are usually decoded already."""
        for region in iter_evenly_spread(self._regions_by_group[group_path]):
            if region.window:
                yield ScaleSample(region.frame, region.window.gsd_m)
            else:
                yield create_scale_sample(region.frame, self.camera_config)


def _plan_windows(
    path: Path, info: ModelInfo, options: InferenceOptions, notes: list[str]
) -> Sequence[media.OrthomosaicWindow | None]:
    if path.suffix.lower() not in media.TIFF_SUFFIXES and not media.find_georeference_sidecar(path):
        return [None]
    if not (orthomosaic := media.open_orthomosaic(path, notes)):
        return [None]
    scale = select_scale(info, options.animal_px, options.gsd_m or orthomosaic.gsd_m, options.animal_m)
    scale_factor = info.input_scale * scale.scale_factor

    def to_orthomosaic_px(network_px: float) -> int:
        """Round up to whole network strides, so that every window has the same grid."""
        return round(ceil(network_px / info.tiling.align_px) * info.tiling.align_px / scale_factor)

    side_px = to_orthomosaic_px(_WINDOW_SIDE_PX * min(scale_factor, 1))
    return orthomosaic.plan_windows(side_px, to_orthomosaic_px(info.tiling.margin_px + 1))
