"""Each moment is counted from one file, and distinct moments are all counted."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

import edgecount
from builders import read_csv_rows, write_image, write_video
from edgecount.media import open_video
from edgecount.simulation import generate_colony
from edgecount.sources.selection import select_media


@pytest.fixture(scope="module")
def scenes():
    return [generate_colony((320, 240), seed)[0] for seed in range(2)]


def list_selected(directory, **options):
    selection = select_media([directory], **options)
    return sorted(path.relative_to(directory).as_posix() for path in (*selection.photos, *selection.videos))


def downscale_by_half(pixels):
    return cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def write_clip(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_video(path, [pixels] * 3, [0, 100, 200])


def write_captures(directory, names):
    """`names` maps each name to the second of its EXIF time, or to None."""
    for index, (name, second) in enumerate(names.items()):
        camera = None if second is None else {Base.DateTimeOriginal: f"2026:01:15 10:00:{second:02}"}
        write_image(directory / name, np.full((16, 16, 3), 10 * index, np.uint8), camera=camera)


@pytest.mark.parametrize("name", ["DJI_0001 (1).JPG", "Copy of DJI_0001.JPG", "backup/DJI_0001.JPG", "z/renamed.jpeg"])
def test_an_identical_photo_is_skipped(tmp_path, scenes, name):
    original = write_image(tmp_path / "DJI_0001.JPG", scenes[0])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    shutil.copy(original, tmp_path / name)
    assert list_selected(tmp_path) == ["DJI_0001.JPG"]


def test_files_of_one_size_that_differ_in_one_pixel_are_both_selected(tmp_path, scenes):
    changed = scenes[0].copy()
    changed[0, 0] += 1
    write_image(tmp_path / "a.bmp", scenes[0])
    write_image(tmp_path / "b.bmp", changed)
    assert list_selected(tmp_path) == ["a.bmp", "b.bmp"]


@pytest.mark.parametrize("name", ["thumbs/DJI_0001.JPG", "DJI_0001_small.jpg", "tn_DJI_0001.png", "DJI_0001.THM.jpg"])
@pytest.mark.parametrize("is_copy", [True, False])
def test_a_smaller_photo_with_a_related_name_is_skipped_only_if_its_content_matches(tmp_path, scenes, name, is_copy):
    write_image(tmp_path / "DJI_0001.JPG", scenes[0])
    write_image(tmp_path / name, downscale_by_half(scenes[0 if is_copy else 1]))
    assert list_selected(tmp_path) == sorted(["DJI_0001.JPG", *([] if is_copy else [name])])


def test_photos_of_one_scene_at_different_times_are_both_selected(tmp_path, scenes):
    for name, pixels, day in (("a/1.jpg", scenes[0], 15), ("b/1.jpg", downscale_by_half(scenes[0]), 16)):
        write_image(tmp_path / name, pixels, camera={Base.DateTimeOriginal: f"2026:01:{day} 10:00:00"})
    assert list_selected(tmp_path) == ["a/1.jpg", "b/1.jpg"]


def test_proxies_and_thumbnails_of_a_camera_card_are_skipped(tmp_path, scenes):
    for number, pixels in enumerate(scenes, 1):
        write_clip(tmp_path / f"CLIP/C000{number}.MP4", pixels)
        write_clip(tmp_path / f"SUB/C000{number}S03.MP4", downscale_by_half(pixels))
        write_image(tmp_path / f"THMBNL/C000{number}T01.JPG", downscale_by_half(pixels))
    assert list_selected(tmp_path) == ["CLIP/C0001.MP4", "CLIP/C0002.MP4"]


def test_of_identical_videos_the_one_with_telemetry_is_selected(tmp_path, scenes):
    shutil.copy(write_clip(tmp_path / "DJI_0001.MP4", scenes[0]), tmp_path / "a.mp4")
    (tmp_path / "DJI_0001.SRT").touch()
    assert list_selected(tmp_path) == ["DJI_0001.MP4"]


CARDS = {  # the first name is selected, and the others are skipped
    "M30T": {
        f"DJI_2026011510000{second}_0001_{sensor}.JPG": second for second, sensor in zip((1, 0, 2), "WZT", strict=True)
    },
    "minute boundary": {"DJI_20260115100059_0001_V.JPG": None, "DJI_20260115100100_0001_T.JPG": None},
    "multispectral": {
        f"DJI_20260115100000_0001_{name}": None for name in ("D.JPG", "MS_G.TIF", "MS_NIR.TIF", "MS_RE.TIF")
    },
    "H20T": {f"DJI_20260115100000_0001_{sensor}.JPG": 0 for sensor in ("WIDE", "ZOOM", "THRM")},
    "waypoint name": {f"DJI_20260115100000_0001_{sensor}_point0.JPG": 0 for sensor in "WT"},
    "directories": {"rgb/dji_0001_w.jpg": 0, "ir/dji_0001_t.jpg": 1},
    "consecutive numbers": {"DJI_0001.JPG": 0, "DJI_0002_R.JPG": 0},
    "no times": {"DJI_0001_W.JPG": None, "DJI_0001_T.JPG": None},
}


@pytest.mark.parametrize("names", CARDS.values(), ids=CARDS)
def test_one_sensor_of_a_capture_is_selected(tmp_path, names):
    write_captures(tmp_path, names)
    assert list_selected(tmp_path) == list(names)[:1]


@pytest.mark.parametrize(
    "names",
    [
        {"DJI_20260115100000_0001_T.JPG": 0, "DJI_20260115100001_0002_T.JPG": 1},
        {"DJI_20260115100000_0001_W.JPG": None, "DJI_20260115220000_0001_T.JPG": None},
        {"day/DJI_0001_W.JPG": 0, "night/DJI_0001_T.JPG": 30},
        {"plot_0001_S.JPG": 0, "plot_0001_W.JPG": 0},
    ],
    ids=["thermal only", "other flight", "other flight by EXIF", "south and west"],
)
def test_distinct_captures_are_all_selected(tmp_path, names):
    write_captures(tmp_path, names)
    assert list_selected(tmp_path) == sorted(names)


def write_band(path, band_name, second):
    path.parent.mkdir(exist_ok=True)
    exif = Image.Exif()
    exif[Base.ExifOffset] = {Base.DateTimeOriginal: f"2026:01:15 10:00:{second:02}"}
    exif[Base.ImageDescription] = str(path)  # so that no two files are identical
    exif[Base.XMLPacket] = f"<Camera:BandName>{band_name}</Camera:BandName>".encode()
    Image.new("L", (16, 16)).save(path, exif=exif.tobytes())


MULTISPECTRAL_CARDS = {  # the name with {} for the capture's number, and the band; the first is selected
    "RedEdge": {"IMG_000{}_2.tif": "Green", "IMG_000{}_1.tif": "Blue", "IMG_000{}_10.tif": "Red edge-740"},
    "Altum-PT": {"IMG_000{}_6.tif": "Panchro", "IMG_000{}_2.tif": "Green", "IMG_000{}_7.tif": "LWIR"},
    "Sequoia": {"IMG_260115_100000_000{}_RGB.JPG": "", "IMG_260115_100001_000{}_REG.TIF": "Red edge"},
    "P4 Multispectral": {"DJI_00{}0.JPG": "", "DJI_00{}1.TIF": "Blue", "DJI_00{}5.TIF": "NIR"},
}


@pytest.mark.parametrize("bands", MULTISPECTRAL_CARDS.values(), ids=MULTISPECTRAL_CARDS)
def test_one_band_of_each_multispectral_capture_is_selected(tmp_path, bands):
    captures = [("a", 1, 0), ("a", 2, 1), ("b", 1, 30)]
    for directory, number, second in captures:
        for name, band_name in bands.items():
            write_band(tmp_path / directory / name.format(number), band_name, second)
    first_name, *_, last_name = bands
    for name, sensor in ((first_name, None), (last_name, bands[last_name])):
        expected = [f"{directory}/{name.format(number)}" for directory, number, _ in captures]
        assert list_selected(tmp_path, sensor=sensor) == expected


def test_tiles_and_incomplete_captures_are_not_skipped_as_bands(tmp_path):
    bands = {"IMG_0001_1.tif": "", "IMG_0001_2.tif": "", "IMG_0002_2.tif": "Green", "IMG_0003_1.tif": "Blue"}
    for name, band_name in bands.items():
        write_band(tmp_path / name, band_name, 0)
    assert list_selected(tmp_path) == list(bands)


def test_simultaneous_videos_give_the_wide_one_unless_a_sensor_is_named(tmp_path, scenes):
    names = [f"DJI_2026011510000{second}_0001_{sensor}.MP4" for second, sensor in ((0, "S"), (0, "T"), (1, "W"))]
    for name, pixels in zip(names, (scenes[1], 255 - scenes[0], scenes[0]), strict=True):
        write_clip(tmp_path / name, pixels)
    assert list_selected(tmp_path) == [names[2]]
    assert list_selected(tmp_path, sensor="t") == [names[1]]
    with pytest.raises(edgecount.InputError, match="the names have W, T, S"):
        list_selected(tmp_path, sensor="Z")


def test_count_adds_each_capture_once_and_names_what_it_skips(tmp_path, scenes):
    wide = write_image(tmp_path / "in/DJI_0001_W.JPG", scenes[0])
    expected = edgecount.count(wide, model="penguin", animal_px=6, out=tmp_path / "single").detections
    write_image(tmp_path / "in/DJI_0001_Z.JPG", scenes[1])
    shutil.copy(wide, tmp_path / "in/DJI_0001_W (1).JPG")
    write_clip(tmp_path / "in/DJI_0002.MP4", scenes[1])
    summary = edgecount.count(tmp_path / "in", model="penguin", animal_px=6, out=tmp_path / "out")
    assert summary.detections == expected > 0
    assert all(name in " ".join(summary.warnings) for name in ("W (1).JPG", "_Z.JPG", "DJI_0002.MP4"))


@pytest.mark.parametrize(
    "labelled_names",
    [["DJI_0001_W.JPG"], ["DJI_0001_W (1).JPG"], ["DJI_0001_T.JPG"], ["DJI_0001_W.JPG", "DJI_0001_W (1).JPG"]],
)
def test_labels_apply_whichever_equivalent_photo_they_name(tmp_path, scenes, labelled_names):
    wide = write_image(tmp_path / "in/a/DJI_0001_W.JPG", scenes[0])
    write_image(tmp_path / "in/a/DJI_0001_T.JPG", 255 - scenes[0])
    shutil.copy(wide, tmp_path / "in/a/DJI_0001_W (1).JPG")
    shutil.copytree(tmp_path / "in/a", tmp_path / "in/b")
    (tmp_path / "labels.csv").write_text("".join(f"{name},{x},50\n" for name in labelled_names for x in (50, 90, 200)))
    summary = edgecount.replay(tmp_path / "in", labels=tmp_path / "labels.csv", out=tmp_path / "out")
    assert (summary.animals, summary.frames["used"]) == (3, 1)


@pytest.mark.parametrize("video_name", ["", "a (1).mp4"])
def test_labels_apply_to_a_copied_video(tmp_path, scenes, video_name):
    shutil.copy(write_clip(tmp_path / "in/a.mp4", scenes[0]), tmp_path / "in/a (1).mp4")
    rows = [f"{video_name},0,{x},50\n" for x in (50, 90, 90.5)]
    (tmp_path / "labels.csv").write_text("".join(["image,frame,x,y\n", *rows]))
    assert edgecount.replay(tmp_path / "in", labels=tmp_path / "labels.csv", out=tmp_path / "out").animals == 2


def test_start_is_the_survey_photos_time_when_an_earlier_clip_is_in_their_directory(tmp_path, scenes):
    flight = edgecount.simulate_flight(tmp_path, width_px=320, height_px=240, lines=1, line_length=1)
    write_video(flight.frames / "clip.mp4", [scenes[1]] * 2, [0, 300], "2026-01-15T09:00:00Z")
    options = {"telemetry": flight.telemetry, "start": flight.start, "hfov": flight.hfov}
    summary = edgecount.replay(flight.frames, model="penguin", out=tmp_path / "out", **options)
    assert summary.animals == pytest.approx(flight.animals, rel=0.03)
    assert summary.frames["tagged"] == flight.frame_count


def test_the_start_of_a_skipped_copy_is_ignored(tmp_path, scenes):
    original = write_clip(tmp_path / "a.mp4", scenes[0])
    paths = [shutil.copy(original, tmp_path / "a (1).mp4"), original]
    (tmp_path / "labels.csv").write_text("frame,x,y\n0,50,50\n")
    starts = ["2026-01-15T09:00:00Z", "2026-01-15T10:00:00Z"]
    edgecount.replay(paths, labels=tmp_path / "labels.csv", start=starts, out=tmp_path / "out")
    assert read_csv_rows(tmp_path / "out/frames.csv")[0]["time_utc"] == "2026-01-15T10:00:00.000Z"


@pytest.mark.parametrize("has_log", [False, True])
def test_a_video_and_a_photo_in_one_directory_are_both_counted(tmp_path, has_log):
    flight = edgecount.simulate_flight(tmp_path, video=True, width_px=320, height_px=240, lines=1, line_length=1, fps=4)
    write_image(tmp_path / "card/DJI_0002.JPG", next(open_video(flight.frames).iter_frames()).load())
    shutil.copy(flight.frames, tmp_path / "card/DJI_0001.MP4")
    options = {"telemetry": flight.telemetry, "start": flight.start, "hfov": flight.hfov} if has_log else {"gsd_cm": 5}
    summary = edgecount.replay(tmp_path / "card", model="penguin", out=tmp_path / "out", **options)
    assert summary.animals == pytest.approx(flight.animals, rel=0.03)
    used_images = {row["image"][-3:] for row in read_csv_rows(tmp_path / "out/frames.csv") if row["status"] == "used"}
    assert used_images == {"MP4", "JPG"}
