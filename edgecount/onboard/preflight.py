"""The checks of `doctor`, made with the camera, the MAVLink connection and the model that the flight will use."""

import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from edgecount import sources
from edgecount.detection import select_scale
from edgecount.geometry import CameraConfig, georeference_from_telemetry
from edgecount.inference import Model
from edgecount.media import find_images, read_photo
from edgecount.onboard.cameras.video import VideoCamera
from edgecount.onboard.flight_directory import CameraResumeState
from edgecount.onboard.health.jetson import read_module_name, read_power_modes
from edgecount.onboard.health.system import read_l4t_version, read_temperature_c
from edgecount.onboard.mavlink.clocks import get_system_clock_offset_s
from edgecount.onboard.mavlink.connection import MavlinkConnection
from edgecount.options import DoctorOptions, redact_secrets
from edgecount.pipeline import FrameDetector, FramePipeline, TrackThumbnailObserver, open_run_writer
from edgecount.sources import FrameAction, FrameTask
from edgecount.storage import RunMetadata
from edgecount.structures import Frame, Pose
from edgecount.utils import InputError, format_iso_utc

_CAPTURE_DURATION_S = 2.0
_TIMEOUT_S = 7.0
_MIN_POSE_HZ = 4
_MAX_CORRUPT_FRACTION = 0.1
_TIMED_FRAME_COUNT = 6
_MAX_TEMPERATURE_C = 80
_LOW_DISK_MB = 5000
_MIN_L4T_VERSION = (36, 4)  # JetPack 6.1, which has TensorRT 10.3
_MIN_PHOTOS_PER_ANIMAL = 2  # gives the overlap that registration requires


@dataclass(frozen=True)
class CheckResult:
    """The result of one pre-flight check.

    Attributes:
        name: What was checked: camera, link, fix, clock, options, boundary, dem, port, model, backend, disk,
            temperature, jetpack, power, sensors, scale or coverage.
        status: `fail` means that the flight would not work as configured.
        finding: The measured values, or the problem.
    """

    name: str
    status: Literal["ok", "warn", "fail"]
    finding: str


class PreflightChecker:
    """`check_camera` captures the frame that `check_coverage` uses."""

    def __init__(self, options: DoctorOptions, link: MavlinkConnection) -> None:
        self._options = options
        self._link = link
        self._vehicle = link.vehicle
        self._frame: Frame | None = None
        self._fps: float | None = None  # None for a stills camera

    def check_camera(self) -> CheckResult:
        if not self._options.source:
            return CheckResult("camera", "warn", "no --source is given")
        source = Path(self._options.source)
        try:
            photo_paths = find_images([source]) if source.is_dir() else None
        except InputError as error:
            return CheckResult("camera", "warn", f"{error}; take a photo")
        try:
            frame = read_photo(photo_paths[-1]).frame if photo_paths else self._capture_keyframe()
            pixels = frame.load()
        except InputError as error:
            return CheckResult("camera", "fail", str(error))
        self._frame = replace(frame, load=lambda: pixels) if self._fps else frame  # a photo's decoding is timed
        rate = f" at {self._fps:.1f} frames/s" if self._fps else ""
        return CheckResult("camera", "ok", f"{frame.size_wh[0]}×{frame.size_wh[1]} px{rate}")

    def _capture_keyframe(self) -> Frame:
        camera = VideoCamera(self._options.replace(start=None, min_height=None), self._vehicle)
        camera.start(CameraResumeState(self._options.out))
        deadline_s = time.monotonic() + _TIMEOUT_S
        tasks: list[FrameTask] = []
        while time.monotonic() < deadline_s and not camera.has_ended:
            time.sleep(0.05)
            tasks += camera.poll(time.monotonic())
            deadline_s = min(deadline_s, tasks[0].frame.clock_s + _CAPTURE_DURATION_S) if tasks else deadline_s
        camera.stop()
        if len(tasks) > 1:
            self._fps = (len(tasks) - 1) / (tasks[-1].frame.clock_s - tasks[0].frame.clock_s)
        if not (keyframes := [task.frame for task in tasks if task.action is FrameAction.KEYFRAME]):
            raise InputError(redact_secrets(f"no frame from {self._options.source}: {camera.error}"))
        return keyframes[-1]

    def check_autopilot(self) -> Iterator[CheckResult]:
        vehicle = self._vehicle
        deadline_s = time.monotonic() + _TIMEOUT_S
        while self._options.mavlink and time.monotonic() < deadline_s:
            has_poses = "ATTITUDE" in vehicle.intervals_s and vehicle.pose_interval_s < 1 / _MIN_POSE_HZ
            if has_poses and vehicle.utc_clock.autopilot_offset_s:
                break
            time.sleep(0.05)
        yield self._check_link(now_s := time.monotonic())
        if vehicle.has_fix(now_s):
            yield CheckResult("fix", "ok", f"3D, {vehicle.relative_alt_m:.0f} m above the take-off point")
        else:
            yield CheckResult("fix", "fail" if self._options.mavlink else "warn", "none")
        if (offset_s := vehicle.utc_clock.autopilot_offset_s) is not None:
            comparison = f"the system clock differs by {get_system_clock_offset_s() - offset_s:+,.1f} s"
            yield CheckResult("clock", "ok", f"{format_iso_utc(now_s + offset_s)} from the autopilot; {comparison}")
        else:
            fallback = f"the system time, {format_iso_utc(time.time())}" if vehicle.utc_clock.offset_s else "no UTC"
            yield CheckResult("clock", "warn", f"no time from an autopilot, so frames will have {fallback}")

    def _check_link(self, now_s: float) -> CheckResult:
        if not self._options.mavlink:
            return CheckResult("link", "warn", "no --mavlink is given, so counts will have no positions")
        corrupt_fraction = self._link.corrupt_byte_count / max(self._link.received_byte_count, 1)
        corruption = f"{corrupt_fraction:.0%} of the received bytes are corrupt; check the baud rate, or try another"
        if not self._vehicle.is_connected(now_s):
            reason = self._link.error or "no data arrives; check the wiring and the autopilot's port settings"
            if corrupt_fraction > _MAX_CORRUPT_FRACTION:
                reason = corruption
            elif self._link.received_byte_count and not self._link.error:
                reason = "data arrives, but no heartbeat of the aircraft; check --system-id"
            return CheckResult("link", "fail", f"no autopilot on {self._options.mavlink}: {reason}")
        aircraft = f"aircraft {self._vehicle.system_id}"
        if "ATTITUDE" not in self._vehicle.intervals_s:
            return CheckResult("link", "fail", f"{aircraft} sends no attitude; see docs/wiring.md")
        rate_hz = 1 / self._vehicle.pose_interval_s
        finding = f"{aircraft}, {rate_hz:.0f} poses/s"
        if corrupt_fraction > _MAX_CORRUPT_FRACTION:
            return CheckResult("link", "warn", f"{finding}; {corruption}")
        return CheckResult("link", "ok" if rate_hz >= _MIN_POSE_HZ else "warn", finding)

    def check_sensors(self) -> Iterator[CheckResult]:
        """Report the height source and the gimbal. Call it late, since one message is requested each second."""
        now_s = time.monotonic()
        trajectory = self._vehicle.get_trajectory(now_s, now_s)
        if not (len(trajectory.fixes) and (pose := trajectory.interpolate_pose(trajectory.time_range_s[1]))):
            return
        gimbal = f"gimbal pitch {np.degrees(trajectory.gimbals[-1, 2]):.0f}°" if len(trajectory.gimbals) else None
        problems = [f"the autopilot refuses to send {name}" for name in self._link.requests.list_denied_messages()]
        problems += trajectory.notes
        finding = "; ".join([f"height source {pose.height_source}", gimbal or "no gimbal angles so far", *problems])
        yield CheckResult("sensors", "warn" if problems else "ok", finding)

    def check_options(self) -> Iterator[CheckResult]:
        """Check the values and the files that `run` would read. An option that is not given has no result."""
        options = self._options
        yield from (CheckResult("options", "warn", note) for note in options.describe_unused_options())
        if options.height and options.min_height is not None and options.height < options.min_height:
            finding = f"--min-height {options.min_height:g} is above --height {options.height:g}"
            yield CheckResult("options", "fail", finding)
        try:
            if boundaries := sources.read_option_boundaries(options):
                yield CheckResult("boundary", "ok", ", ".join(boundary["name"] for boundary in boundaries))
        except InputError as error:
            yield CheckResult("boundary", "fail", str(error))
        try:
            if options.dem:
                yield self._check_elevation()
        except InputError as error:
            yield CheckResult("dem", "fail", str(error))

    def _check_elevation(self) -> CheckResult:
        fixes = self._vehicle.get_trajectory(time.monotonic(), time.monotonic()).fixes
        with sources.open_elevation(self._options) as elevation:
            if not (elevation and len(fixes)):
                return CheckResult("dem", "warn", f"{self._options.dem} is readable, but there is no GPS fix")
            ground_m = elevation.sample_elevation_m(*fixes[-1, 1:3])
        if np.isnan(ground_m):
            return CheckResult("dem", "warn", f"{self._options.dem} does not cover the aircraft's position")
        return CheckResult("dem", "ok", f"the ground elevation here is {ground_m:.1f} m")

    def check_host(self) -> Iterator[CheckResult]:
        """Check the disk, the temperature and, on a Jetson, the JetPack release and the power mode."""
        output_directory = self._options.out.absolute()
        directory = next(path for path in (output_directory, *output_directory.parents) if path.exists())
        try:
            with tempfile.TemporaryFile(dir=directory):
                free_mb = shutil.disk_usage(directory).free / 1e6
        except OSError as error:
            yield CheckResult("disk", "fail", f"{directory}: {error.strerror}")
        else:
            is_full = free_mb < self._options.keep_free_mb
            finding = f"{free_mb / 1e3:,.1f} GB free in {directory}"
            yield CheckResult("disk", "fail" if is_full else "warn" if free_mb < _LOW_DISK_MB else "ok", finding)
        if (celsius := read_temperature_c()) is None:
            yield CheckResult("temperature", "warn", "no sensor is readable")
        else:
            yield CheckResult("temperature", "ok" if celsius < _MAX_TEMPERATURE_C else "warn", f"{celsius:.0f} °C")
        if version := read_l4t_version():
            finding = f"L4T {version[0]}.{version[1]}; edgecount requires JetPack 6.1 (L4T 36.4) or later"
            status: Literal["ok", "fail"] = "ok" if version >= _MIN_L4T_VERSION else "fail"
            yield CheckResult("jetpack", status, f"{read_module_name() or 'an unidentified module'}, {finding}")
            yield _check_power_mode()

    def check_coverage(self, model: Model | None, detector: FrameDetector | None) -> Iterator[CheckResult]:
        """Compare the pipeline's throughput with the planned height and speed. Raises InputError if a frame fails."""
        options = self._options
        if not (self._frame and model and detector):
            yield CheckResult("coverage", "warn", "not measured: it requires a frame and a model")
            return
        frame = replace(self._frame, pose=Pose(0, 0, options.height, 0, 0, 0) if options.height else None)
        camera_config = sources.build_camera_config(options)
        rate_hz = min(self._measure_throughput_hz(frame, detector, camera_config), self._fps or np.inf)
        throughput = f"processing {rate_hz:.1f} frames/s"
        planned = georeference_from_telemetry(frame, camera_config)
        if not (options.speed and planned.gsd_m):
            yield CheckResult("coverage", "warn", f"{throughput}; give --height, --speed and --hfov to check coverage")
            return
        gsd_m = options.gsd_m or planned.gsd_m
        scale = select_scale(model.info, options.animal_px, gsd_m, options.animal_m)
        size = "the animals' size will be estimated in flight; set it with --animal-m or --animal-px"
        if scale.animal_px:
            size = f"animals are {scale.animal_px:.1f} px, {scale.status}"
        yield CheckResult("scale", "ok" if scale.status == "tested" else "warn", f"GSD {100 * gsd_m:.1f} cm/px: {size}")
        if options.every_frame and self._fps and rate_hz < self._fps:
            yield CheckResult("options", "warn", f"--every-frame will drop frames: {throughput} of {self._fps:.1f}")
        coverage_m_per_s = rate_hz * float(np.ptp(planned.georeference.footprint.imag))  # the plan heads north
        view_count = coverage_m_per_s / options.speed
        min_view_count = 1 / sources.MAX_KEYFRAME_SHIFT if self._fps else _MIN_PHOTOS_PER_ANIMAL
        failure = "leaves ground uncovered" if self._fps else "is slower than the camera"
        finding = (
            f"{throughput} {'covers the ground' if view_count > 1 else failure} at {options.height:g} m and "
            f"{options.speed:g} m/s, with each animal in {view_count:.1f} frames; the census needs "
            f"{min_view_count:.1f}, so fly at up to {coverage_m_per_s / min_view_count:.0f} m/s"
        )
        is_sufficient = view_count >= min_view_count
        yield CheckResult("coverage", "ok" if is_sufficient else "warn" if view_count > 1 else "fail", finding)

    def _measure_throughput_hz(self, frame: Frame, detector: FrameDetector, camera_config: CameraConfig) -> float:
        durations_s = []
        observers = [TrackThumbnailObserver(lambda: True)]
        with (
            tempfile.TemporaryDirectory() as directory,
            open_run_writer(Path(directory), detector.species, RunMetadata("doctor")) as writer,
            FramePipeline(writer, detector, self._options, camera_config, observers) as pipeline,
        ):
            for index in range(1 + _TIMED_FRAME_COUNT):  # the first is a warm-up
                start_s = time.monotonic()
                pipeline.process([FrameTask(index, replace(frame, clock_s=index), FrameAction.KEYFRAME)])
                writer.commit()
                durations_s.append(time.monotonic() - start_s)
                for row in writer.database.iter_frame_rows("failed"):
                    raise InputError(row.error)
        return 1 / float(np.median(durations_s[1:]))


def _check_power_mode() -> CheckResult:
    """Warn if a mode with a higher power limit exists. A name without a limit, such as MAXN, has none."""
    mode_id, names = read_power_modes()
    if mode_id is None or mode_id not in names:
        return CheckResult("power", "warn", "the power mode is not readable; see `sudo nvpmodel -q`")
    limits_w = {other_id: int(match[1]) for other_id, name in names.items() if (match := re.search(r"(\d+)W", name))}
    best_id = max(limits_w, key=limits_w.__getitem__, default=mode_id)
    if mode_id in limits_w and limits_w[mode_id] < limits_w[best_id]:
        remedy = f"`sudo nvpmodel -m {best_id}` selects {names[best_id]}, if the supply and the cooling allow it"
        return CheckResult("power", "warn", f"mode {names[mode_id]}; {remedy}")
    return CheckResult("power", "ok", f"mode {names[mode_id]}")
