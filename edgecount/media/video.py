"""Decoding of video files into frames, with their presentation timestamps."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import av
import numpy as np
from av.container import InputContainer

from edgecount.media.images import apply_exif_orientation
from edgecount.structures import Frame, RgbImage
from edgecount.utils import InputError

_ORIENTATION_BY_QUARTER_TURNS = (1, 8, 3, 6)  # anticlockwise, as EXIF orientations
_TRUNCATION_TOLERANCE_S = 0.5  # a video that ends this much before its declared duration is truncated
# PyAV 19 accepts tags that are not UTF-8. Python 3.10 has only earlier releases, which need this option.
_METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}


@dataclass(frozen=True)
class VideoFile:
    """A video's header. Unknown values are None."""

    path: Path
    frame_count: int | None
    duration_s: float | None
    capture_time: datetime | None  # by the camera's clock

    def iter_frames(self, start_s: float = 0) -> Generator[Frame, None, None]:
        """Yield every frame. A corrupt frame, and the truncation of the file, give a frame whose `load` raises.

        Args:
            start_s: Seek to the keyframe before this time. `Frame.video_index` then counts from that keyframe.
        """
        with _open_file(self.path) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "FRAME"  # with the default slice threading, H.264 reports no corruption
            first_s = None
            latest_s = 0.0
            is_corrupt = False
            if start_s and stream.time_base:
                first_s = float((stream.start_time or 0) * stream.time_base)
                container.seek(round((first_s + start_s) / stream.time_base), stream=stream)
            for index, av_frame in enumerate(_decode_frames(container)):
                if av_frame is None:
                    is_corrupt = True
                    yield self._create_failed_frame("a frame cannot be decoded", None)
                    continue
                # Inter prediction propagates corruption up to the next keyframe.
                is_corrupt = av_frame.is_corrupt or (is_corrupt and not av_frame.key_frame)
                if av_frame.time is not None and first_s is None:
                    first_s = av_frame.time
                video_s = None if av_frame.time is None or first_s is None else av_frame.time - first_s
                latest_s = video_s or latest_s
                if is_corrupt:
                    yield self._create_failed_frame(f"the frame at {latest_s:.2f} s is damaged", video_s)
                    continue
                quarter_turns = round(av_frame.rotation / 90) % 4
                size_wh = (av_frame.height, av_frame.width) if quarter_turns % 2 else (av_frame.width, av_frame.height)
                orientation = _ORIENTATION_BY_QUARTER_TURNS[quarter_turns]
                load = partial(convert_video_frame, av_frame, orientation)
                yield Frame(self.path, load, size_wh, orientation, index, video_s)
            frame_interval_s = 1 / float(stream.average_rate or 1)
        if first_s is not None and (self.duration_s or 0) > latest_s + 2 * frame_interval_s + _TRUNCATION_TOLERANCE_S:
            yield self._create_failed_frame(f"cut off after {latest_s:.1f} s of {self.duration_s:.1f} s", None)

    def _create_failed_frame(self, reason: str, video_s: float | None) -> Frame:
        def raise_error() -> NoReturn:
            raise InputError(f"{self.path}: {reason}")

        return Frame(self.path, raise_error, video_s=video_s)


def open_video(path: Path) -> VideoFile:
    """Read a video's header, and close the file. Raise InputError if it is unreadable or has no video stream."""
    with _open_file(path) as container:
        stream = container.streams.video[0]
        capture_time = None
        with suppress(KeyError, ValueError):
            capture_time = datetime.fromisoformat(container.metadata["creation_time"].replace("Z", ""))
        if match := re.fullmatch(r"(\d+):(\d\d):(\d\d\.\d+)", stream.metadata.get("DURATION", "")):
            # Matroska's stream duration is the container's, which includes the last subtitle. This tag is the end time.
            duration_s = float(np.dot([float(part) for part in match.groups()], (3600, 60, 1)))
            duration_s -= float((stream.start_time or 0) * (stream.time_base or 0))
        elif stream.duration and stream.time_base:
            duration_s = float(stream.duration * stream.time_base)
        else:  # an audio stream can make the container longer than the video
            duration_s = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
        return VideoFile(path, stream.frames or None, duration_s or None, capture_time)


def read_subtitle_cues(path: Path) -> list[tuple[float, str]]:
    """Return the start, in seconds from the first frame, and the text of each cue in a video's subtitle streams."""
    cues = []
    with _open_file(path) as container:
        if not container.streams.subtitles:
            return []
        video = container.streams.video[0]
        first_s = (video.start_time or 0) * (video.time_base or 0)
        for stream in (*container.streams.video, *container.streams.audio):
            with suppress(AttributeError):  # older PyAV has no such option, and reads the whole file
                stream.discard = av.stream.Discard.all
        with suppress(av.FFmpegError):  # a truncated file is reported when its frames are decoded
            for packet in container.demux(container.streams.subtitles):
                if packet.pts is not None and packet.time_base and packet.stream is not None:
                    text = bytes(packet)[2 * (packet.stream.name == "mov_text") :]  # after the text's length
                    cues.append((float(packet.pts * packet.time_base - first_s), text.decode(errors="replace")))
    return cues


def open_container(url: str, **options: Any) -> InputContainer:
    """Open a video file or stream for reading. `options` are keywords of `av.open`."""
    container: InputContainer = av.open(url, "r", **(options | _METADATA_OPTIONS))
    return container


def convert_video_frame(av_frame: av.VideoFrame, orientation: int = 1) -> RgbImage:
    """Convert a decoded frame to RGB, and apply an EXIF orientation."""
    return apply_exif_orientation(np.asarray(av_frame.to_ndarray(format="rgb24"), np.uint8), orientation)


@contextmanager
def _open_file(path: Path) -> Iterator[InputContainer]:
    try:
        container = open_container(str(path.absolute()))
    except av.FFmpegError as error:
        raise InputError(f"{path}: not a readable video ({error.strerror}); was the recording interrupted?") from None
    with container:
        if not container.streams.video:
            raise InputError(f"{path}: has no video stream")
        yield container


def _decode_frames(container: InputContainer) -> Iterator[av.VideoFrame | None]:
    """Yield the frames, and None for each packet that cannot be decoded."""
    try:
        for packet in container.demux(container.streams.video[0]):
            try:
                yield from packet.decode()
            except av.FFmpegError:
                yield None
    except av.FFmpegError:
        yield None
