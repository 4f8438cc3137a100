from edgecount.media import find_images
from edgecount.storage import DATABASE_NAME, OVERLAY_DIRECTORY, REVIEWED_DIRECTORY


def test_memory_card_images_are_found_once_in_natural_order(tmp_path):
    expected = ["100/DJI_2.JPG", "100/DJI_10.JPG", "101/DJI_2.JPG", "101/only raw.ARW", "île/é.jpeg"]
    ignored = ["100/._DJI_2.JPG", "100/DJI_2.DNG", "Thumbs.db", ".Trashes/a.jpg"]
    outputs = [f"out/{DATABASE_NAME}", f"out/{OVERLAY_DIRECTORY}/a.jpg", f"out/{REVIEWED_DIRECTORY}/a.jpg"]
    for name in [*expected, *ignored, *outputs]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "101" / "loop").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(tmp_path / "100")
    assert find_images([tmp_path, tmp_path / expected[0]]) == [tmp_path / name for name in expected]
