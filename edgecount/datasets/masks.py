"""Run-length encoded instance masks, which are reduced to their bounding boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.datasets.label_file import Label
from edgecount.structures import MAX_IMAGE_PIXELS

_MIN_PART_AREA_RATIO = 0.1  # of the largest part; a smaller one is a stray brush stroke or a limb
_MAX_PART_GAP_RATIO = 0.15  # of the largest part's length; a narrower gap is an occlusion, such as a branch


@dataclass(frozen=True)
class Mask:
    """A binary mask, cropped to its bounding box."""

    pixels: NDArray[np.uint8]  # (H, W)
    left_px: int
    top_px: int

    @classmethod
    def from_runs(cls, run_lengths: Sequence[int], size_wh: tuple[int, int], is_column_major: bool = False) -> "Mask":
        """Decode alternating runs of background and foreground pixels. Raise ValueError if they are invalid."""
        line_length, line_count = size_wh[::-1] if is_column_major else size_wh
        ends = np.cumsum(np.r_[0, run_lengths], dtype=np.int64)
        if min(run_lengths, default=0) < 0 or not ends[-1] <= line_length * line_count <= MAX_IMAGE_PIXELS:
            raise ValueError(f"the mask's run lengths do not fit its size of {size_wh} px")
        runs = [(start, end) for start, end in zip(ends[1::2], ends[2::2], strict=False) if end > start]
        if not runs:
            raise ValueError("the mask is empty")
        first_line = int(runs[0][0] // line_length)
        lines = np.zeros(((runs[-1][1] - 1) // line_length + 1 - first_line, line_length), np.uint8)
        for start, end in np.subtract(runs, first_line * line_length):
            lines.ravel()[start:end] = 1
        first_index, _, width, _ = cv2.boundingRect(lines)
        lines = lines[:, first_index : first_index + width]
        return cls(lines.T, first_line, first_index) if is_column_major else cls(lines, first_index, first_line)

    def to_label(self, location: str, species: str) -> Label:
        """Return the bounding box."""
        height, width = self.pixels.shape
        return Label(location, species, (self.left_px + width / 2, self.top_px + height / 2), (width, height))

    def check_single_instance(self) -> None:
        """Raise ValueError if the mask has several parts that are too large and too far apart for one animal."""
        pixels = np.ascontiguousarray(self.pixels)
        _, part_indices, statistics, _ = cv2.connectedComponentsWithStats(pixels)
        areas = statistics[:, cv2.CC_STAT_AREA]
        areas[0] = 0  # the background
        length_px = statistics[areas.argmax(), [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max()
        kernel = np.ones((round(_MAX_PART_GAP_RATIO * length_px) + 1,) * 2, np.uint8)
        large_parts = np.isin(part_indices, np.flatnonzero(areas >= _MIN_PART_AREA_RATIO * areas.max())).astype(
            np.uint8
        )
        if (part_count := cv2.connectedComponents(cv2.dilate(large_parts, kernel))[0] - 1) > 1:
            raise ValueError(f"the mask has {part_count} separate parts, and so no count; label each animal separately")


def decode_coco_mask(segmentation: dict[str, Any]) -> Mask:
    """Decode COCO's RLE, whose `counts` are a list or a compressed string."""
    height, width = map(int, segmentation["size"])
    counts = segmentation["counts"]
    run_lengths = _decompress_coco_counts(counts) if isinstance(counts, str) else list(map(int, counts))
    return Mask.from_runs(run_lengths, (width, height), is_column_major=True)


def _decompress_coco_counts(text: str) -> list[int]:
    """Each count is a signed little-endian varint of 5-bit groups, and from the fourth on, a difference."""
    counts: list[int] = []
    value = bit_count = 0
    for code in (ord(character) - 48 for character in text):
        value |= (code & 0x1F) << bit_count
        bit_count += 5
        if not code & 0x20:
            value -= (1 << bit_count) if code & 0x10 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = bit_count = 0
    return counts


def decode_label_studio_mask(encoded_bytes: Sequence[int], size_wh: tuple[int, int]) -> Mask:
    """Decode a brush region: a bit stream of repeated and literal runs of RGBA samples, of which alpha is the mask."""
    bits = "".join(f"{byte:08b}" for byte in bytes(encoded_bytes))
    bit_index = 0

    def read_integer(bit_count: int) -> int:
        nonlocal bit_index
        if (bit_index := bit_index + bit_count) > len(bits):
            raise ValueError("the mask's rle is truncated")
        return int(bits[bit_index - bit_count : bit_index], 2)

    if (sample_count := read_integer(32)) != 4 * size_wh[0] * size_wh[1]:
        raise ValueError(f"the mask's rle has {sample_count} samples, which does not match {size_wh} px")
    sample_bit_count = read_integer(5) + 1
    length_bit_counts = [read_integer(4) + 1 for _ in range(4)]
    run_lengths = [0]
    sample_index = 0
    while sample_index < sample_count:
        is_repeated = read_integer(1)
        length = read_integer(length_bit_counts[read_integer(2)]) + 1
        for repeat_count in [length] if is_repeated else [1] * length:
            is_foreground = read_integer(sample_bit_count) > 0
            if alpha_count := (sample_index + repeat_count) // 4 - sample_index // 4:
                if is_foreground == len(run_lengths) % 2:
                    run_lengths.append(0)
                run_lengths[-1] += alpha_count
            sample_index += repeat_count
    return Mask.from_runs(run_lengths, size_wh)
