import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from builders import write_image
from edgecount.media import images, read_image, read_image_size
from edgecount.utils import InputError


@pytest.fixture
def pixels(colony):
    return np.ascontiguousarray(colony[0][200:296, 300:460])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, pixels, orientation, suffix):
    path = write_image(
        tmp_path / f"a{suffix}", pixels, orientation=orientation, **({"quality": None} if suffix == ".tif" else {})
    )
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert read_image_size(path) == expected.shape[1::-1] == ((96, 160) if orientation >= 5 else (160, 96))
    assert np.abs(read_image(path).astype(int) - expected).max() <= 2


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_other_bit_depths_and_channels_give_same_pixels(tmp_path, pixels, suffix):
    path = tmp_path / f"a{suffix}"
    bgr = pixels[..., ::-1]
    grey = pixels[..., 1]
    for saved, expected in (
        (bgr.astype(np.uint16) * 257, pixels),
        (np.dstack([bgr, np.full_like(grey, 255)]), pixels),
        (np.dstack([bgr, np.zeros_like(grey)]), 0 * pixels),
        *((bgr.astype(np.uint16) * factor, pixels) for factor in (1, 4, 16, 64, 256)),
        (grey, np.dstack([grey] * 3)),
        (grey.astype(np.uint16) * 257, np.dstack([grey] * 3)),
    ):
        cv2.imwrite(str(path), saved)
        assert np.array_equal(read_image(path), expected)


@pytest.mark.parametrize("options", [{"progressive": True}, {"subsampling": 0}])
def test_progressive_and_unsubsampled_jpegs_are_decoded(tmp_path, pixels, options):
    assert np.abs(read_image(write_image(tmp_path / "a.jpg", pixels, **options)).astype(int) - pixels).mean() < 2


def test_radiometric_jpeg_is_decoded(tmp_path, pixels):
    plain = write_image(tmp_path / "plain.jpg", pixels).read_bytes()
    temperatures = b"\xff\xe3\xff\xff" + (b"\xff\xd9\x12" * 30_000)[:65533]  # in APP3 segments, as DJI stores them
    (tmp_path / "thermal.JPG").write_bytes(plain[:2] + 3 * temperatures + plain[2:] + b"a trailer")
    assert np.array_equal(read_image(tmp_path / "thermal.JPG"), read_image(tmp_path / "plain.jpg"))


def replace_scan_parameters(data):
    end = data.index(b"\xff\xda") + 14
    return data[: end - 3] + bytes(3) + data[end:]


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data[:-2] + bytes(500) + data[-2:],
        lambda data: data[:-2] + bytes(range(1, 15)) + data[-2:],
        lambda data: data[:-2],
        lambda data: data.replace(b"\xff\xdb", b"\0\1\2\xff\xdb", 1),
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
        replace_scan_parameters,
    ],
    ids=["padding", "trailing bytes", "no end marker", "bytes between segments", "version", "scan parameters"],
)
def test_decoder_warning_is_accepted_only_on_a_complete_jpeg(tmp_path, pixels, edit):
    path = write_image(tmp_path / "a.jpg", pixels)
    data, expected = path.read_bytes(), read_image(path).copy()
    path.write_bytes(edit(data))
    assert np.array_equal(read_image(path), expected)
    middle = len(data) // 2
    for damaged in (
        data[:middle],
        data[:middle] + bytes(20_000),
        data[:middle] + bytes(1024) + data[middle + 1024 : -2],
    ):
        path.write_bytes(edit(damaged + data[-2:]))
        with pytest.raises(InputError, match="cannot be read"):
            read_image(path)


def test_padding_before_restart_markers_is_accepted(tmp_path, pixels):
    path = write_image(tmp_path / "a.jpg", pixels, restart_marker_rows=1)
    data, expected = path.read_bytes(), read_image(path).copy()
    assert b"\xff\xd1" in data
    path.write_bytes(data.replace(b"\xff\xd1", bytes(30) + b"\xff\xd1"))
    assert np.array_equal(read_image(path), expected)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_truncated_16_bit_image_is_rejected(tmp_path, pixels, suffix):
    cv2.imwrite(str(path := tmp_path / f"a{suffix}"), pixels.astype(np.uint16) * 9)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=path.name):
        read_image(path)


def test_16_bit_image_is_oriented(tmp_path, pixels):
    path = write_image(tmp_path / "a.tif", pixels[..., 1].astype(np.uint16), orientation=6, quality=None)
    assert np.array_equal(read_image(path)[..., 0], np.rot90(pixels[..., 1], -1))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".webp"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6, 0.95])
def test_truncated_image_is_rejected(tmp_path, pixels, suffix, fraction):
    Image.fromarray(pixels).save(path := tmp_path / f"truncated{suffix}")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"truncated{suffix}"):
        read_image(path)


def test_oversized_image_is_rejected_from_header(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 7999)
    with pytest.raises(InputError, match="larger than the limit"):
        read_image_size(write_image(tmp_path / "a.jpg"))
