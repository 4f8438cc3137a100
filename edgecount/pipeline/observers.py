"""Observers that draw overlays and encode thumbnails."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgecount.media import compute_thumbnail_side_px, encode_thumbnails, write_overlay
from edgecount.options import DetectionOptions
from edgecount.pipeline.stages import FrameObserver, ProcessedFrame
from edgecount.storage import OVERLAY_DIRECTORY

_EXTREME_SCORE_COUNT = 48  # at each end
_CROPPED, _COMPLETE = 1, 2  # the quality of a thumbnail


class OverlayObserver(FrameObserver):
    """Draws each frame's detections into the overlay directory of the run in `run_directory`."""

    def __init__(self, run_directory: Path, species: tuple[str, ...]) -> None:
        self._directory = run_directory / OVERLAY_DIRECTORY
        self._species = species

    def after_detection(self, frame: ProcessedFrame) -> ProcessedFrame:
        assert frame.pixels is not None
        self._directory.mkdir(exist_ok=True)
        name = f"{frame.task.index:06d}_{frame.task.frame.path.stem[:60]}.jpg"  # memory cards repeat file names
        write_overlay(self._directory / name, frame.pixels, frame.result.detections, self._species, frame.animal_px)
        return frame


class ScoreThumbnailObserver(FrameObserver):
    """Stores thumbnails of the detections whose scores are among the highest or the lowest so far.

    Workers encode the candidates, given the frames that are already written. The final selection is a subset of those,
    and is made in frame order, so that it does not depend on the timing of the threads.
    """

    def __init__(self) -> None:
        self._extreme_scores: NDArray[np.float64] = np.empty(0)  # replaced, never modified, so threads need no lock

    def after_detection(self, frame: ProcessedFrame) -> ProcessedFrame:
        return _attach_thumbnails(frame, _select_extremes(self._extreme_scores, frame.result.detections.score)[0])

    def before_write(self, frame: ProcessedFrame) -> ProcessedFrame:
        if not len(frame.result.detections):
            return frame
        indices, self._extreme_scores = _select_extremes(self._extreme_scores, frame.result.detections.score)
        selected = set(indices.tolist())
        thumbnails = [(index, jpeg) for index, jpeg in frame.result.thumbnails if index in selected]
        return replace(frame, result=replace(frame.result, thumbnails=thumbnails))


class TrackThumbnailObserver(FrameObserver):
    """Encodes each track's first observation and, if the frame's edge cropped that, its first complete one.

    Args:
        should_encode: Called for each frame; False suspends the encoding, as when the disk is nearly full.
    """

    def __init__(self, should_encode: Callable[[], bool]) -> None:
        self._should_encode = should_encode
        self._best_quality = np.zeros(0, np.int8)  # by track ID

    def before_write(self, frame: ProcessedFrame) -> ProcessedFrame:
        track_ids = frame.result.track_ids
        if track_ids is None or frame.pixels is None or not self._should_encode():
            return frame
        if (track_count := track_ids.max(initial=-1) + 1) > len(self._best_quality):
            self._best_quality = np.r_[self._best_quality, np.zeros(track_count, np.int8)]
        xy = frame.result.detections.xy
        margin_px = compute_thumbnail_side_px(frame.animal_px) / 2
        is_inside = (xy >= margin_px) & (xy <= np.subtract(frame.task.frame.size_wh, margin_px))
        quality = np.where(is_inside.all(axis=1), _COMPLETE, _CROPPED)
        indices = np.flatnonzero(quality > self._best_quality[track_ids])
        self._best_quality[track_ids[indices]] = quality[indices]
        return _attach_thumbnails(frame, indices)


def create_batch_observers(options: DetectionOptions, species: tuple[str, ...]) -> list[FrameObserver]:
    """Return the observers of `count` and `replay`."""
    overlays: list[FrameObserver] = [OverlayObserver(options.out, species)] if options.overlay else []
    return [*overlays, ScoreThumbnailObserver()]


def _attach_thumbnails(frame: ProcessedFrame, indices: NDArray[np.intp]) -> ProcessedFrame:
    assert frame.pixels is not None
    jpegs = encode_thumbnails(frame.pixels, frame.result.detections.xy[indices], frame.animal_px)
    return replace(frame, result=replace(frame.result, thumbnails=list(zip(indices.tolist(), jpegs, strict=True))))


def _select_extremes(
    earlier_scores: NDArray[np.float64], scores: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the indices into `scores` that are extreme among both arrays, and all extreme scores."""
    all_scores = np.r_[earlier_scores, scores]
    order = all_scores.argsort(kind="stable")
    extremes = np.unique(np.r_[order[:_EXTREME_SCORE_COUNT], order[-_EXTREME_SCORE_COUNT:]])
    indices = extremes[extremes >= len(earlier_scores)] - len(earlier_scores)
    is_informative = (scores[indices] < 1) | (len(earlier_scores) < _EXTREME_SCORE_COUNT)  # every label has score 1
    return indices[is_informative], all_scores[extremes]
