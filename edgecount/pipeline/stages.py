"""The stages that process one frame independently of the others, on any thread: decoding and detection."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgecount import census, media, registration  # qualified, so that SciPy and GDAL are imported on first use
from edgecount.detection import ImageryCheck
from edgecount.geometry import CameraConfig, georeference_from_telemetry
from edgecount.pipeline.detectors import FrameDetections, FrameDetector
from edgecount.sources import FrameAction, FrameTask
from edgecount.storage import POSE_COLUMNS, FrameResult, FrameRow
from edgecount.structures import Detections, RgbImage
from edgecount.utils import InputError

_DEFAULT_ANIMAL_PX = 8.0


@dataclass(frozen=True)
class DecodedFrame:
    task: FrameTask
    pixels: RgbImage | None = None  # None if the frame is skipped or has failed
    error: InputError | None = None
    nodata_mask: NDArray[np.bool_] | None = None  # (H, W), of an orthomosaic window
    features: registration.Features | None = None  # of a keyframe in a census


@dataclass(frozen=True)
class ProcessedFrame:
    task: FrameTask
    result: FrameResult
    pixels: RgbImage | None = None
    animal_px: float = _DEFAULT_ANIMAL_PX  # the animals' size in this frame
    registration: census.FrameRegistration | None = None


class FrameObserver:
    """Side work on each frame. A hook that returns a frame may return a modified copy, which is stored."""

    def after_detection(self, frame: ProcessedFrame) -> ProcessedFrame:
        """Called on a worker thread, in any order, for each frame that the detector has processed."""
        return frame

    def before_write(self, frame: ProcessedFrame) -> ProcessedFrame:
        """Called in order for every frame, after data association."""
        return frame

    def after_write(self, frame: ProcessedFrame) -> None:
        """Called in order for every frame, before it is committed."""


@dataclass(frozen=True)
class FrameProcessor:
    detector: FrameDetector | None  # None to record frames without detection
    camera_config: CameraConfig
    stated_gsd_m: float | None
    observers: Sequence[FrameObserver]

    def decode_frame(self, task: FrameTask) -> DecodedFrame:
        if not task.should_decode or not (self.detector or task.action is FrameAction.KEYFRAME):
            return DecodedFrame(task)
        try:
            if not task.window:
                return DecodedFrame(task, task.frame.load())
            pixels, nodata_mask = media.read_masked_window(task.frame.path, task.window.xyxy)
            return DecodedFrame(task, pixels, nodata_mask=nodata_mask)
        except InputError as error:
            return DecodedFrame(task, error=error)

    def detect_frame(self, decoded: DecodedFrame, gsd_m: float | None) -> ProcessedFrame:
        try:
            output = self._run_detector(decoded, gsd_m)
        except InputError as error:
            output = None
            decoded = replace(decoded, error=error)
        result = _build_frame_result(decoded, output, gsd_m, self._check_imagery(decoded, output))
        sizes_px = result.detections.wh[np.isfinite(result.detections.wh[:, 0])].max(axis=1) if output else ()
        if len(sizes_px):
            animal_px = float(np.median(sizes_px))
        else:
            animal_px = result.row.animal_px or (self.detector and self.detector.animal_px) or _DEFAULT_ANIMAL_PX
        return ProcessedFrame(decoded.task, result, decoded.pixels, animal_px)

    def notify_observers(self, frame: ProcessedFrame) -> ProcessedFrame:
        if frame.result.row.status == "used":
            for observer in self.observers:
                frame = observer.after_detection(frame)
        return frame

    def process_task(self, task: FrameTask) -> ProcessedFrame:
        """Run all stages of a frame that is in no census, and georeference it by its own metadata."""
        decoded = self.decode_frame(task)
        is_keyframe = task.action is FrameAction.KEYFRAME
        georeference = gsd_m = None
        if task.window:
            gsd_m = task.window.gsd_m
        elif decoded.pixels is not None and (task.frame.pose or is_keyframe):
            try:
                telemetry = georeference_from_telemetry(task.frame, self.camera_config)
                georeference = telemetry.georeference
                gsd_m = telemetry.gsd_m
            except InputError as error:
                decoded = DecodedFrame(task, error=error)
        frame = self.notify_observers(self.detect_frame(decoded, self.stated_gsd_m or gsd_m))
        result = replace(frame.result, georeference=georeference) if georeference else frame.result
        return replace(frame, result=result, pixels=frame.pixels if is_keyframe else None)  # `run` saves keyframes

    def _check_imagery(self, decoded: DecodedFrame, output: FrameDetections | None) -> ImageryCheck:
        imagery = self.detector.info.imagery if self.detector else None
        if not (imagery and output and output.scale) or decoded.pixels is None:
            return ImageryCheck()
        return imagery.check_frame(decoded.pixels, output.detections.xy, output.scale.scale_factor, decoded.task.index)

    def _run_detector(self, decoded: DecodedFrame, gsd_m: float | None) -> FrameDetections | None:
        task = decoded.task
        if not self.detector or decoded.pixels is None:
            return None
        if not task.window or decoded.nodata_mask is None:
            return self.detector.detect_frame(task.frame, decoded.pixels, gsd_m)
        left, top, right, bottom = task.window.interior_xyxy
        if decoded.nodata_mask[top:bottom, left:right].all():
            return None
        output = self.detector.detect_frame(task.frame, decoded.pixels, gsd_m)
        assert output
        detections = output.detections.select_within(task.window.interior_xyxy)
        x, y = detections.xy.astype(int).T
        return replace(output, detections=detections[~decoded.nodata_mask[y, x]])


def _build_frame_result(
    decoded: DecodedFrame, output: FrameDetections | None, gsd_m: float | None, check: ImageryCheck
) -> FrameResult:
    """Build the record of any frame: used, skipped, dropped or failed."""
    task = decoded.task
    frame = task.frame
    window = task.window if decoded.pixels is not None else None
    columns: dict[str, Any] = {"time_s": frame.time_s, "video_s": frame.video_s, "clock_s": frame.clock_s}
    if pose := frame.pose:
        columns.update({name: getattr(pose, name) for name in POSE_COLUMNS}, lat=pose.lat_deg, lon=pose.lon_deg)
        columns.update(height_source=None if pose.height_m is None else pose.height_source)
        if pose.gimbal_deg:
            columns.update(zip(("gimbal_roll_deg", "gimbal_pitch_deg", "gimbal_yaw_deg"), pose.gimbal_deg, strict=True))
    if window and (centre := window.georeference.projection):
        columns.update(left_px=window.xyxy[0], top_px=window.xyxy[1], lat=centre.lat_deg, lon=centre.lon_deg)
    path = _escape_surrogates(frame.path)
    if not output or decoded.pixels is None:
        status = "failed" if decoded.error else "dropped" if task.action is FrameAction.DROP else "skipped"
        error = _escape_surrogates(decoded.error) if decoded.error else None
        return FrameResult(FrameRow(task.index, path, status, error=error, **columns), Detections.from_arrays())
    height_px, width_px = decoded.pixels.shape[:2]
    examined_xyxy = window.interior_xyxy if window else (0, 0, width_px, height_px)
    columns.update(width_px=width_px, height_px=height_px, examined_regions=json.dumps([examined_xyxy]), gsd_m=gsd_m)
    if scale := output.scale:
        columns.update(animal_px=scale.animal_px, scale_factor=scale.scale_factor, scale_status=scale.status)
    row = FrameRow(task.index, path, "used", len(output.detections), **columns, **vars(check))
    return FrameResult(row, output.detections, window.georeference if window else None)


def _escape_surrogates(value: object) -> str:
    """A file name need not be valid Unicode, but SQLite's text must be."""
    return os.fsencode(str(value)).decode(errors="backslashreplace")
