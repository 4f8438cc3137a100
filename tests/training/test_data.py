from itertools import islice

import cv2
import numpy as np
import pytest

from builders import write_image
from edgecount.datasets import LabelledImage, load_dataset
from edgecount.structures import Detections
from edgecount_training.data.sampler import CropSampler
from edgecount_training.data.transforms import Sample, degrade_image, extract_crop, splice_crops
from edgecount_training.recipe import AugmentationConfig, load_recipe


@pytest.fixture(scope="module")
def training_images(labelled_directory):
    return load_dataset(labelled_directory).train


@pytest.mark.parametrize("warp_probability", [0, 1])
def test_labels_are_transformed_with_the_pixels(warp_probability):
    image = Sample(np.zeros((300, 400, 3), np.uint8), Detections.from_arrays([(206, 143)], (12, 6)))
    image.pixels[140:146, 200:212] = 255
    config = AugmentationConfig(warp_share=warp_probability, zoom=1.4, shrink=2, stretch=1.5)
    for seed in range(30):
        crop = extract_crop(image, np.array([195.3, 150.6]), 128, config, np.random.default_rng(seed))
        moments = cv2.moments(crop.pixels[..., 0])
        centroid_xy = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
        expected_wh = cv2.boundingRect((crop.pixels[..., 0] > 100).astype(np.uint8))[2:]
        assert crop.labels.xy[0] == pytest.approx(centroid_xy, abs=0.15)
        assert crop.labels.wh[0] == pytest.approx(expected_wh, abs=2.5)


@pytest.mark.parametrize("degradation", ["blur", "noise", "sharpen", "video", "jpeg"])
def test_teacher_input_is_the_crop_before_degradation(training_images, degradation):
    disabled = {f"{name}_share": 0 for name in ("metering", "blur", "noise", "sharpen", "video", "jpeg")}
    clean, degraded = (
        CropSampler(training_images, 1.0, load_recipe("unet-fast", {"augmentation": values}), 0).sample_batch(0, 4)
        for values in (disabled, {**disabled, f"{degradation}_share": 1})
    )
    assert np.array_equal(degraded.clean_pixels, clean.pixels) and not np.array_equal(degraded.pixels, clean.pixels)
    assert degraded.pixels.mean(axis=(1, 2)) == pytest.approx(clean.pixels.mean(axis=(1, 2)), abs=3)


def test_random_exposure_brightens_dark_ground_and_keeps_padding_black():
    rng = np.random.default_rng(0)
    crop = np.full((8, 8, 3), (30, 45, 30), np.uint8)
    crop[0, 0] = 0
    outputs = np.array([degrade_image(crop, AugmentationConfig(metering_share=1), rng) for _ in range(50)])
    assert outputs[:, 4, 4].min() < 35 and outputs[:, 4, 4].max() > 170 and not outputs[:, 0, 0].any()


def test_each_side_of_a_splice_keeps_its_labels():
    xy = np.mgrid[0.5:64:3, 0.5:64:3].reshape(2, -1).T
    crops = [
        Sample(np.full((64, 64, 3), species, np.uint8), Detections.from_arrays(xy, species=species))
        for species in (0, 1)
    ]
    for seed in range(8):
        spliced = splice_crops(*crops, np.random.default_rng(seed))
        columns, rows = spliced.labels.xy.astype(int).T
        assert len(spliced.labels) == len(xy) and 0 < spliced.labels.species.mean() < 1
        assert np.array_equal(spliced.pixels[rows, columns, 0], spliced.labels.species)


def test_yolopd_samples_four_positive_tiles_per_negative(tmp_path):
    path = write_image(tmp_path / "a.jpg", size_wh=(4000, 3000))
    herd = Detections.from_arrays(np.mgrid[10:1200:20, 10:1200:20].reshape(2, -1).T, 10)
    recipe = load_recipe("yolopd")
    sampler = CropSampler([LabelledImage(path, (4000, 3000), herd)], 1.0, recipe, seed=0)
    is_positive = [len(labels) > 0 for step in range(25) for labels in sampler.sample_batch(step, 16).labels]
    assert np.mean(is_positive) == pytest.approx(0.8, abs=0.06)


def test_hard_negatives_are_oversampled(tmp_path):
    pixels = np.zeros((2000, 2000, 3), np.uint8)
    pixels[1500:1520, 300:320] = 255
    image = LabelledImage(write_image(tmp_path / "a.png", pixels), (2000, 2000), Detections.from_arrays([(50, 50)], 6))
    sampler = CropSampler([image], 1.0, load_recipe("unet-fast", {"crops": {"hard_share": 0.5}}), seed=0)
    assert sampler.sample_batch(0, 200).clean_pixels.any(axis=(1, 2, 3)).mean() < 0.05
    sampler.hard_negatives = np.array([[0, 310, 1510]])
    assert sampler.sample_batch(0, 200).clean_pixels.any(axis=(1, 2, 3)).mean() > 0.35


def test_images_that_exceed_the_cache_are_used_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("edgecount_training.data.sampler._CACHE_BYTES", 3 * 3 * 200 * 200)
    levels = range(10, 130, 10)
    paths = [write_image(tmp_path / f"{level}.png", np.full((200, 200, 3), level, np.uint8)) for level in levels]
    images = [LabelledImage(path, (200, 200), Detections.from_arrays([(99, 99)], 6)) for path in paths]
    recipe = load_recipe("unet-fast").model_copy(update={"augmentation": AugmentationConfig()})
    sampler = CropSampler(images, 1.0, recipe, seed=0)
    sampled_levels = set()
    for step in range(4):
        sampled_levels.update(sampler.sample_batch(step, 32).pixels[:, 64, 64, 0])
        assert len(sampler._cache) <= 3
    assert sampled_levels == set(levels)


def test_prefetching_yields_the_same_batches_in_the_same_order(training_images):
    sampler = CropSampler(training_images, 1.0, load_recipe("unet-fast"), seed=0, has_gpu=True)
    for step, batch in enumerate(islice(sampler.iter_batches(5, 2, rank=1), 12), 5):
        assert np.array_equal(batch.pixels, sampler.sample_batch(step, 2, rank=1).pixels)
