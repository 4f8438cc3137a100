"""Recording a simulated flight: frames, telemetry, labels and ground truth."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timezone
from fractions import Fraction
from math import radians
from pathlib import Path

import av
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base
from pymavlink.dialects.v20 import common as mavlink

from edgecount.geometry import Camera, CameraConfig, Georeference, LocalProjection, euler_to_rotation
from edgecount.options import SimulateOptions
from edgecount.simulation.flight_path import LOG_MARGIN_S, FlightPath, compute_footprint_m, generate_flight_paths
from edgecount.simulation.scene import Scene
from edgecount.structures import Pose, RgbImage
from edgecount.utils import InputError, Progress, format_csv_row, format_iso_utc, format_numeric_csv_rows

START_TIME_S = 1_768_473_000.0
_PROJECTION = LocalProjection(-63.4, -57.0)
_STEPS_PER_FIX = 4  # 5 Hz
_DROPOUT_S = 5.0
_INITIAL_UPTIME_S = 120.0
_LINK_DELAY_S = 0.04
_ARMED = mavlink.MAV_MODE_FLAG_SAFETY_ARMED


@dataclass(frozen=True)
class SimulatedFlight:
    """The files of a simulated flight, and the arguments that `replay` needs for them.

    Attributes:
        frames: The video, or the directory of photos.
        telemetry: The `.tlog`.
        labels: The CSV file with each frame's animals.
        start: The first frame's timestamp, in ISO 8601.
        hfov: The horizontal field of view in degrees.
        animals: The true total: the animals that were in at least one frame.
        frame_count: The number of frames.
    """

    frames: Path
    telemetry: Path
    labels: Path
    start: str
    hfov: float
    animals: int
    frame_count: int


def record_flight(options: SimulateOptions, frames_path: Path, progress: Progress) -> SimulatedFlight:
    """Write the frames to `frames_path`, and the other files to `options.out`.

    Raises:
        InputError: The terrain is too high for the flight, or the scene is too large.
    """
    rng = np.random.default_rng(options.seed)
    path, recorded_path = generate_flight_paths(options, rng)
    if options.relief_m / 2 > 0.7 * path.height_m:
        raise InputError(f"--relief-m is too large for a height of {path.height_m:.0f} m; reduce it or raise --gsd-cm")
    duration_s = path.times_s[-1] - LOG_MARGIN_S
    scene = Scene(options, duration_s, rng)
    options.out.mkdir(parents=True, exist_ok=True)
    _write_telemetry(log_path := options.out / "flight.tlog", recorded_path, options.dropouts, rng)
    if options.mosaic:
        Image.fromarray(scene.mosaic).save(options.out / "mosaic.png", compress_level=1)

    photo_interval_s = compute_footprint_m(options)[1] * (1 - options.forward_overlap) / options.speed
    times_s = np.arange(0, duration_s, 1 / options.fps if options.video else photo_interval_s).tolist()
    size_wh = options.width_px, options.height_px
    focal_px = path.height_m * 100 / options.gsd_cm
    camera = Camera(size_wh, (focal_px, focal_px), (size_wh[0] / 2, size_wh[1] / 2))
    species_names, species = np.unique(scene.species, return_inverse=True)
    was_visible = np.zeros(len(species), bool)
    video_writer = _open_video_writer(frames_path, size_wh, options.fps) if options.video else nullcontext()
    with (labels_path := options.out / "labels.csv").open("wb") as labels_file, video_writer as write_video_frame:
        labels_file.write(format_csv_row(("image", "frame", "species", "x", "y", "id")))
        for index, time_s in enumerate(times_s):
            progress.advance(index, len(times_s), "")
            nadir, angles = path.interpolate_pose(time_s)
            ned_from_camera = euler_to_rotation(*angles) @ CameraConfig().body_from_camera
            georeference = Georeference(camera, ned_from_camera, None, nadir, path.height_m, 0, 0)
            pixels = scene.render_frame(georeference, time_s)
            name = frames_path.name if write_video_frame else f"photo_{index:04}.jpg"
            if write_video_frame:
                write_video_frame(pixels)
            else:
                write_photo(frames_path / name, pixels, START_TIME_S + time_s + options.latency_s)
            xy = scene.project_points(georeference, scene.locate_animals(time_s))
            was_visible |= (is_visible := camera.contains_points(xy))
            ids = np.flatnonzero(is_visible & (rng.random(len(xy)) >= options.missed))
            prefixes = [(name, index, species_name) for species_name in species_names]
            rows = format_numeric_csv_rows(prefixes, species[ids], [(xy[ids, 0], 2), (xy[ids, 1], 2), (ids, 0)])
            labels_file.write(rows or format_csv_row((name, index, *[None] * 4)))

    ids = np.flatnonzero(was_visible)
    lat, lon = _PROJECTION.ground_to_lat_lon(scene.locate_animals(0)[ids]).T
    rows = format_numeric_csv_rows([[name] for name in species_names], species[ids], [(ids, 0), (lat, 8), (lon, 8)])
    (options.out / "truth.csv").write_bytes(format_csv_row(("species", "id", "lat", "lon")) + rows)
    start = format_iso_utc(START_TIME_S + options.latency_s)
    settings = {spec.name: getattr(options, spec.name) for spec in options.list_specs() if spec.name != "out"}
    truth = {"simulated": True, "start": start, **settings, "animals": len(ids), "animals_option": options.animals}
    (options.out / "truth.json").write_text(json.dumps(truth, indent=2, default=str))
    return SimulatedFlight(frames_path, log_path, labels_path, start, options.hfov, len(ids), len(times_s))


def _write_telemetry(log_path: Path, path: FlightPath, dropout_count: int, rng: np.random.Generator) -> None:
    dropout_times_s = rng.uniform(0, path.times_s[-1] - LOG_MARGIN_S, dropout_count)
    is_logged = (np.abs(path.times_s[:, None] - dropout_times_s) > _DROPOUT_S / 2).all(axis=1)
    is_logged &= np.arange(len(is_logged)) % _STEPS_PER_FIX == 0
    lat_lon = _PROJECTION.ground_to_lat_lon(path.positions[is_logged])
    angles_deg = (np.degrees(path.angles[is_logged]) + 180) % 360 - 180
    poses = (Pose(lat, lon, path.height_m, *angles) for (lat, lon), angles in zip(lat_lon, angles_deg, strict=True))
    write_tlog(log_path, zip((START_TIME_S + path.times_s[is_logged]).tolist(), poses, strict=True))


def write_photo(path: Path, pixels: RgbImage, time_s: float) -> None:
    """Write a JPEG whose EXIF capture time is the Unix time `time_s`."""
    path.parent.mkdir(exist_ok=True)
    timestamp = datetime.fromtimestamp(time_s, timezone.utc)
    exif = Image.Exif()
    exif[IFD.Exif] = {
        Base.DateTimeOriginal: f"{timestamp:%Y:%m:%d %H:%M:%S}",
        Base.SubsecTimeOriginal: f"{timestamp:%f}",
        Base.OffsetTimeOriginal: "+00:00",
    }
    Image.fromarray(pixels).save(path, quality=92, exif=exif)


@contextmanager
def _open_video_writer(path: Path, size_wh: tuple[int, int], fps: float) -> Iterator[Callable[[RgbImage], None]]:
    """Yield a function that appends an (H, W, 3) frame to an H.264 video of camera quality."""
    with av.open(str(path), "w") as container:
        frame_rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", frame_rate, {"crf": "16", "preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size_wh
        yield lambda pixels: container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_tlog(path: Path, samples: Iterable[tuple[float, Pose]]) -> None:
    """Write a MAVLink 2 log with the time, the position and the attitude at each sample's Unix time."""
    link = mavlink.MAVLink(None, srcSystem=1, srcComponent=1)
    boot_time_s = None
    with path.open("wb") as log:
        for time_s, pose in samples:
            boot_time_s = boot_time_s or time_s - _INITIAL_UPTIME_S
            boot_ms = round(1e3 * (time_s - boot_time_s))
            height_mm = round(1e3 * (pose.height_m or 0))
            lat, lon = round(1e7 * pose.lat_deg), round(1e7 * pose.lon_deg)
            angles = (radians(angle or 0) for angle in (pose.roll_deg, pose.pitch_deg, pose.yaw_deg))
            for message in (
                link.heartbeat_encode(mavlink.MAV_TYPE_QUADROTOR, mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA, _ARMED, 0, 0),
                link.system_time_encode(round(1e6 * time_s), boot_ms),
                link.global_position_int_encode(boot_ms, lat, lon, height_mm, height_mm, 0, 0, 0, 65535),
                link.attitude_encode(boot_ms, *angles, 0, 0, 0),
            ):
                timestamp_us = round(1e6 * (time_s + _LINK_DELAY_S)) & ~3  # the low two bits are the link ID
                log.write(timestamp_us.to_bytes(8, "big") + message.pack(link))
                link.seq = (link.seq + 1) % 256
