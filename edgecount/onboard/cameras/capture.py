"""Frame capture from each type of video source. A frame's `clock_s` is its arrival time on the monotonic clock."""

import platform
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np

from edgecount.media import VideoFile, convert_video_frame, open_container
from edgecount.options import RunOptions, redact_secrets
from edgecount.structures import Frame, RgbImage
from edgecount.utils import InputError

FrameStream = Generator[Frame, None, None]  # ends, or raises OSError, when the camera disconnects

_OPEN_TIMEOUT_S = 8
_READ_TIMEOUT_S = 2
_DELAY_WINDOW = 300  # frames
_RTSP_SCHEMES = ("rtsp://", "rtsps://")
_CAMERA_PATH = Path("camera")  # stored as the `image` of frames that have no file


def create_stream_factory(options: RunOptions) -> Callable[[], FrameStream]:
    source = options.source
    if pipeline := build_gstreamer_pipeline(options, is_jetson="tegra" in platform.release()):
        if not re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()):
            remedy = "use the system's OpenCV, as deploy/install.sh does"
            raise InputError(f"--source {redact_secrets(source)}: this OpenCV has no GStreamer support; {remedy}")
        return partial(_open_gstreamer, pipeline)
    if source.lower().startswith(_RTSP_SCHEMES):
        return partial(_iter_rtsp_frames, source)
    if usb := re.fullmatch(r"(?:usb:)?(\d+)|/dev/.+", source):
        return partial(_open_v4l2, f"/dev/video{usb[1]}" if usb[1] else source, options)
    camera_sources = "csi:N, /dev/videoN, an rtsp:// URL or a GStreamer pipeline"
    raise InputError(f"--source {redact_secrets(source)}: no such file or directory, and not {camera_sources}")


def build_gstreamer_pipeline(options: RunOptions, is_jetson: bool) -> str | None:
    """Return a pipeline whose sink buffers only the newest frame, or None if the source does not use GStreamer."""
    source = options.source.strip()
    if csi := re.fullmatch(r"csi(?::(\d))?", source):
        width, height = options.camera_wh or (1920, 1080)
        frame_rate = f"{round(1000 * (options.camera_fps or 30))}/1000"
        caps = f"video/x-raw(memory:NVMM),width={width},height={height},framerate={frame_rate}"
        elements = f"nvarguscamerasrc sensor-id={csi[1] or 0} ! {caps} ! nvvidconv"
    elif source.lower().startswith(_RTSP_SCHEMES):
        if not is_jetson:
            return None
        location = re.sub(r'(["\\])', r"\\\1", source)
        elements = f'rtspsrc location="{location}" latency=0 protocols=tcp ! application/x-rtp,media=video'
        elements += " ! parsebin ! nvv4l2decoder ! nvvidconv"
    elif "!" in source or re.match(r"\w+src(\s|$)", source):
        elements = re.sub(r"!\s*appsink\b[^!]*$", "", source) + " ! videoconvert"
    else:
        return None
    sync = "true" if re.search(r"filesrc|videotestsrc", elements) else "false"  # these sources are not real-time
    return f"{elements} ! video/x-raw,format=BGRx ! appsink max-buffers=1 drop=true sync={sync}"


def play_video(video: VideoFile, origin_s: float, stop_event: threading.Event) -> FrameStream:
    """Yield frames in real time, with the first at monotonic time `origin_s`. Frames in the past are omitted."""
    start_s = max(0, time.monotonic() - origin_s)
    with closing(video.iter_frames(start_s)) as frames:
        for frame in frames:
            if frame.video_s is not None and frame.video_s < start_s:
                continue
            clock_s = time.monotonic() if frame.video_s is None else origin_s + frame.video_s
            if stop_event.wait(clock_s - time.monotonic()):
                return
            yield replace(frame, path=frame.path.absolute(), clock_s=clock_s)


def _open_gstreamer(pipeline: str) -> FrameStream:
    timeouts_ms = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 1000 * _OPEN_TIMEOUT_S]
    timeouts_ms += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, 1000 * _READ_TIMEOUT_S]
    return _iter_opencv_frames(cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER, timeouts_ms), has_timestamps=False)


def _open_v4l2(device: str, options: RunOptions) -> FrameStream:
    capture = cv2.VideoCapture(device, cv2.CAP_V4L2)
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))  # USB 2 limits raw formats to a low frame rate
    width, height = options.camera_wh or (16384, 16384)  # the driver selects the nearest size, which is its largest
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
    if options.camera_fps:
        capture.set(cv2.CAP_PROP_FPS, options.camera_fps)
    return _iter_opencv_frames(capture, has_timestamps=True)


def _iter_opencv_frames(capture: cv2.VideoCapture, has_timestamps: bool) -> FrameStream:
    """`has_timestamps` means that the driver timestamps each frame on the monotonic clock."""
    try:
        if not capture.isOpened():
            raise OSError("it does not open")
        while capture.grab():
            clock_s = time.monotonic()
            if has_timestamps:
                driver_s = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                clock_s = driver_s if 0 <= clock_s - driver_s < _READ_TIMEOUT_S else clock_s
            is_retrieved, image = capture.retrieve()
            if is_retrieved:
                load = partial(_convert_to_rgb, np.asarray(image, np.uint8))
                yield Frame(_CAMERA_PATH, load, (image.shape[1], image.shape[0]), clock_s=clock_s)
    finally:
        capture.release()


def _convert_to_rgb(image: RgbImage) -> RgbImage:
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.ndim == 3 else cv2.COLOR_GRAY2RGB), np.uint8)


def _iter_rtsp_frames(url: str) -> FrameStream:
    """Remove network jitter: a frame's time is its presentation timestamp plus the minimum recent delay."""
    options = {"rtsp_transport": "tcp", "analyzeduration": "200000"}
    delays_s: deque[float] = deque(maxlen=_DELAY_WINDOW)
    try:
        with open_container(url, options=options, timeout=(_OPEN_TIMEOUT_S, _READ_TIMEOUT_S)) as container:
            is_intact = False  # at the start and after packet loss, the decoder conceals errors until an I-frame
            for decoded in container.decode(video=0):
                clock_s = time.monotonic()
                if decoded.time is not None:
                    if delays_s and abs(clock_s - decoded.time - delays_s[-1]) > _READ_TIMEOUT_S:  # timestamp jump
                        delays_s.clear()
                    delays_s.append(clock_s - decoded.time)
                    clock_s = decoded.time + min(delays_s)
                if is_intact := (is_intact or decoded.key_frame) and not decoded.is_corrupt:
                    size_wh = decoded.width, decoded.height
                    yield Frame(_CAMERA_PATH, partial(convert_video_frame, decoded), size_wh, clock_s=clock_s)
    except (av.FFmpegError, IndexError) as error:
        raise OSError(getattr(error, "strerror", "it has no video")) from None
