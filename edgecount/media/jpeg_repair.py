"""Decoding of complete JPEG files whose harmless irregularities make libjpeg warn."""

import re
from collections.abc import Iterator

import simplejpeg

from edgecount.structures import RgbImage

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_START_OF_SCAN = 0xDA
_JFIF = 0xE0
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_SEQUENTIAL_SCAN_PARAMETERS = b"\0\x3f\0"  # all 64 coefficients, with no successive approximation
_SEGMENT_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_TRAILING_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_RESTART_PADDING_WARNING = re.compile(r"extraneous bytes before marker 0xd[0-7]")
_RESTART_MARKER = re.compile(rb"(\xff[\xd0-\xd7])")
# Corruption also leaves bytes over, by ending the scan early. So few bytes are at most a few blocks.
_MAX_TRAILING_BYTES = 16
_MAX_TRAILING_FRACTION = 1e-4
_RETAINED_PADDING_BYTES = 2  # the scan's own last bytes may equal the padding


def decode_jpeg(data: bytes, pixels: RgbImage) -> tuple[int, ...]:
    """Decode into `pixels`, and return the decoded shape. Raise ValueError if the file is truncated or corrupt.

    Strict decoding stops at the first warning, which may hide a later one. An irregular file is therefore normalized
    and decoded strictly again.
    """
    try:
        return tuple(simplejpeg.decode_jpeg(data, buffer=pixels, strict=True).shape)
    except ValueError as error:
        if not (data := _normalize_jpeg(data, bool(_RESTART_PADDING_WARNING.search(str(error))))):
            raise error from None
    try:
        return tuple(simplejpeg.decode_jpeg(data, buffer=pixels, strict=True).shape)
    except ValueError as error:
        match = _TRAILING_BYTES_WARNING.search(str(error))
        if not match or int(match[1]) > max(_MAX_TRAILING_BYTES, _MAX_TRAILING_FRACTION * len(data)):
            raise
    return tuple(simplejpeg.decode_jpeg(data, buffer=pixels, strict=False).shape)


def _normalize_jpeg(data: bytes, has_restart_padding: bool) -> bytes:
    """Remove the JFIF header, bytes between segments, and padding after the scan. Return b"" if there is no scan.

    A sequential file also gets valid scan parameters, and an end marker if it lacks one. Removing the padding exposes a
    truncated file that was filled with zeros, which would otherwise decode as blocks.
    """
    segments = list(_iter_header_segments(data))
    if not segments or segments[-1][0] != _START_OF_SCAN:
        return b""
    header = b"".join(data[start:end] for marker, start, end in segments if marker != _JFIF)
    scan, end_marker, _ = data[segments[-1][2] :].partition(_END_OF_IMAGE)
    if any(marker in _SEQUENTIAL_FRAMES for marker, _, _ in segments):
        header = header[: -len(_SEQUENTIAL_SCAN_PARAMETERS)] + _SEQUENTIAL_SCAN_PARAMETERS
        end_marker = _END_OF_IMAGE
    if has_restart_padding:
        *parts, last_interval = _RESTART_MARKER.split(scan)
        parts = [part.rstrip(b"\0") for part in parts]
        scan = b"".join(part + b"\0" * part.endswith(b"\xff") for part in parts) + last_interval  # 0xff is escaped
    scan = scan[: len(scan.rstrip(scan[-1:])) + _RETAINED_PADDING_BYTES]
    return _START_OF_IMAGE + header + scan + end_marker


def _iter_header_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment, up to the header of the first scan."""
    end = len(_START_OF_IMAGE)
    while match := _SEGMENT_MARKER.search(data, end):
        end = match.start(2) + max(2, int.from_bytes(match[2], "big"))
        yield match[1][0], match.start(), end
        if match[1][0] == _START_OF_SCAN:
            return
