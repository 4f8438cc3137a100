"""The telemetry that belongs to a video: its subtitles, and the zoom that they record."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edgecount import media, telemetry  # qualified, so that PyAV and the log readers are imported on first use
from edgecount.utils import InputError

_MIN_ZOOM_RATIO = 1.01


def read_log_or_video(path: Path, system_id: int | None = None) -> telemetry.Trajectory:
    """As `read_log`, but `path` may also be a video that has subtitles with telemetry."""
    if not (media.is_video(path) and path.is_file()):
        return telemetry.read_log(path, system_id)
    if trajectory := read_video_telemetry(path):
        return trajectory
    raise InputError(f"{path}: has no subtitle stream, and no .SRT or .ASS file of the same name")


def read_video_telemetry(video: Path) -> telemetry.Trajectory | None:
    """Read the subtitle file beside `video`, or else its subtitle streams. Return None if it has neither.

    Raises:
        InputError: The subtitles have no position.
    """
    if subtitle_path := media.find_subtitle_file(video):
        return telemetry.read_log(subtitle_path)
    cues = media.read_subtitle_cues(video)
    return telemetry.parse_subtitle_cues(cues, video) if cues else None


def compute_zoom_ratios(
    trajectories: Mapping[Path, telemetry.Trajectory], notes: list[str]
) -> dict[Path, telemetry.TelemetrySeries]:
    """Return (N, 2) times and zoom ratios for each video that zooms.

    A ratio of 1 is the shortest focal length in all of `trajectories`, with no digital zoom.
    """
    min_focal_mm = min((np.fmin.reduce(part.zooms[:, 1], initial=np.inf) for part in trajectories.values()), default=1)
    ratios_by_video = {}
    for video, trajectory in trajectories.items():
        times_s, focal_mm, digital_zoom = trajectory.zooms.T
        ratios = np.nan_to_num(focal_mm / min_focal_mm, nan=1) * digital_zoom
        if ratios.max(initial=1) > _MIN_ZOOM_RATIO:
            ratios_by_video[video] = np.column_stack([times_s, ratios])
            reference = f"{min_focal_mm:g} mm" if np.isfinite(min_focal_mm) else "no digital zoom"
            notes.append(
                f"{video.name} zooms in up to {ratios.max():.2f} times; --hfov is taken as the view at {reference}"
            )
    return ratios_by_video
