import struct

import numpy as np
import pytest

from builders import write_video
from edgecount.media import open_video
from edgecount.utils import InputError


@pytest.fixture
def panning_frames(colony):
    return [colony[0][4 * index : 4 * index + 128, :192] for index in range(40)]


def decode_frames(path):
    """Return each frame's pixels, or its error message."""
    results = []
    for frame in open_video(path).iter_frames():
        try:
            results.append(frame.load())
        except InputError as error:
            results.append(str(error))
    return results


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a é.MOV", "libx265"), ("a.mkv", "libx265")])
def test_frames_have_presentation_times_and_rgb_colours(tmp_path, panning_frames, name, codec):
    times_ms = [0, 100, 150, 900, 1000]
    frames = list(open_video(write_video(tmp_path / name, panning_frames[:5], times_ms, codec=codec)).iter_frames())
    assert [frame.video_s for frame in frames] == pytest.approx([time / 1000 for time in times_ms])
    assert np.abs(frames[3].load().astype(int) - panning_frames[3]).mean() < 3


def test_non_utf8_metadata_is_accepted(tmp_path, panning_frames):
    path = write_video(tmp_path / "a.mp4", panning_frames[:2], [0, 100])
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert b"Vid\xe9o" in path.read_bytes() and np.shape(decode_frames(path)) == (2, 128, 192, 3)


def test_rotation_matrix_is_applied(tmp_path, panning_frames):
    path = write_video(tmp_path / "a.mp4", panning_frames[:2], [0, 100])
    content = bytearray(path.read_bytes())
    matrix_offset = content.index(b"tkhd") + 44
    content[matrix_offset : matrix_offset + 20] = struct.pack(
        ">5i", 0, 65536, 0, -65536, 0
    )  # a phone's quarter turn clockwise
    path.write_bytes(content)
    assert np.abs(decode_frames(path)[0].astype(int) - np.rot90(panning_frames[0], -1)).mean() < 3


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", None)])
def test_truncated_video_gives_complete_frames_and_reports_truncation(tmp_path, panning_frames, name, options):
    path = write_video(tmp_path / name, panning_frames, range(0, 4000, 100), options=options, codec_options={"g": "5"})
    expected_frames = decode_frames(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    results = decode_frames(path)
    decoded_frames = [result for result in results if not isinstance(result, str)]
    assert len(expected_frames) == 40 and 10 < len(decoded_frames) < 30
    assert all(any(np.array_equal(pixels, other) for other in expected_frames) for pixels in decoded_frames)
    assert "cut off after" in results[-1]


def test_corrupt_frames_fail_until_next_keyframe(tmp_path, panning_frames):
    path = write_video(tmp_path / "a.mp4", panning_frames, range(0, 4000, 100), codec_options={"g": "10", "bf": "0"})
    expected_frames = decode_frames(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 3 + 300] = bytes(300)
    path.write_bytes(content)
    results = decode_frames(path)
    decoded_frames = [result for result in results if not isinstance(result, str)]
    assert 20 <= len(decoded_frames) < 40
    assert all(any(np.array_equal(pixels, other) for other in expected_frames) for pixels in decoded_frames)


def test_non_video_file_is_rejected(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"no index")
    with pytest.raises(InputError, match=r"a\.mp4: not a readable video"):
        open_video(tmp_path / "a.mp4")
