import cv2
import numpy as np
import pytest
import torch

from builders import write_image
from edgecount.datasets import LabelledImage
from edgecount.structures import Detections
from edgecount.utils import InputError
from edgecount_training.data.batch_transforms import BatchAugmenter, simulate_camera, transform_colours
from edgecount_training.data.mixture import Mixture
from edgecount_training.data.sampler import Batch
from edgecount_training.data.sprites import SPRITE_LENGTH_PX, extract_cutouts
from edgecount_training.engine.train_step import _run_on_windows
from edgecount_training.recipe import AugmentationConfig, load_recipe

GROUND_RGB = (30, 160, 30)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """One white ellipse of 60×24 px, of the second species."""
    pixels = np.random.default_rng(0).normal(GROUND_RGB, 3, (160, 160, 3)).astype(np.uint8)
    cv2.ellipse(pixels, (80, 80), (12, 30), 0, 0, 360, (250, 250, 250), -1)
    path = write_image(tmp_path_factory.mktemp("cutouts") / "a.png", pixels)
    labels = Detections.from_arrays([(80.5, 80.5)], (27, 63), species=1)
    return Mixture.from_images([LabelledImage(path, (160, 160), labels)], ("goat", "sheep"))


def augment_ground(mixture, ground=GROUND_RGB, step=0, **values):
    config = AugmentationConfig(paste_share=1, sprite_count=2, **values)
    recipe = load_recipe("animal-proposal").model_copy(update={"augmentation": config})
    pixels = np.full((6, 96, 96, 3), ground, np.uint8)
    batch = Batch(pixels, [Detections.from_arrays()] * 6, pixels)
    return BatchAugmenter(mixture, recipe, 12, 0, torch.device("cpu")).augment_batch(batch, step)


def test_cutout_is_centred_and_horizontal(mixture):
    [sprite], species = extract_cutouts(mixture, 5)
    left, top, width, height = cv2.boundingRect((sprite[..., 3] > 127).astype(np.uint8))
    assert species == [1] and (width, height) == pytest.approx((SPRITE_LENGTH_PX, 0.4 * SPRITE_LENGTH_PX), abs=2)
    assert (left + width / 2, top + height / 2) == pytest.approx((48, 48), abs=1) and sprite[48, 48, :3].min() > 240


def test_each_pasted_animal_has_one_label_and_shadows_only_darken(mixture):
    batch = augment_ground(mixture)
    assert sum(map(len, batch.labels)) > 10 and (batch.pixels[..., 1] < 100).any()
    for pixels, labels in zip(batch.pixels.numpy().astype(int), batch.labels, strict=True):
        is_animal = pixels[..., 0] > 0.5 * pixels[..., 1]  # a shadow keeps the ground's hue
        columns, rows = labels.xy.astype(int).T
        assert is_animal[rows, columns].all() and (labels.species == 1).all()
        distances_px = np.linalg.norm(np.argwhere(is_animal)[:, None, ::-1] + 0.5 - labels.xy, axis=2)
        assert (distances_px < labels.wh[:, 0]).any(axis=1).all()


def test_distractors_get_no_label_and_batches_are_reproducible(mixture):
    one_species = Mixture.from_images([])
    first, second, other = (
        augment_ground(one_species, step=step, rendered_share=1, distractor_share=1, camera_share=1)
        for step in (0, 0, 1)
    )
    assert torch.equal(first.pixels, second.pixels) and not torch.equal(first.pixels, other.pixels)
    assert not torch.equal(first.pixels, first.clean_pixels)
    labels = Detections.concatenate(first.labels)
    assert len(labels) > 10 and not labels.species.any()
    with pytest.raises(InputError, match="rendered_share needs one species"):
        augment_ground(mixture, rendered_share=1)


def test_animals_are_not_pasted_where_they_would_be_invisible(mixture):
    clutter = 255 * (np.indices((96, 96)).sum(axis=0) % 2)[..., None]
    batch = augment_ground(mixture, clutter)
    assert not any(map(len, batch.labels)) and (batch.pixels.numpy() == clutter).all()


def test_crop_that_clutter_replaces_loses_its_labels_and_its_ignore_mask(mixture):
    config = AugmentationConfig(clutter_share=0.5, sprite_count=3)
    recipe = load_recipe("animal-proposal", {"crops": {"size_px": 48}}).model_copy(update={"augmentation": config})
    pixels = np.zeros((12, 48, 48, 3), np.uint8)
    batch = Batch(pixels, [Detections.from_arrays([(9, 9)])] * 12, pixels, np.ones((12, 48, 48), np.uint8))
    batch = BatchAugmenter(mixture, recipe, 24, 0, torch.device("cpu")).augment_batch(batch, 0)
    is_kept = ~batch.pixels.any(axis=(1, 2, 3))
    assert 2 < is_kept.sum() < 10 and list(map(len, batch.labels)) == is_kept.tolist()
    assert np.array_equal(batch.ignore_masks.any(axis=(1, 2)), is_kept)


def test_colour_transforms_keep_or_invert_the_luminance():
    pixels = 0.35 + 0.2 * torch.rand(4, 3, 8, 8)
    rotated, grey, inverted = (
        transform_colours(pixels, AugmentationConfig(**{f"{name}_share": 1}), np.random.default_rng(0))
        for name in ("hue", "grey", "invert")
    )
    torch.testing.assert_close(rotated.mean(1), pixels.mean(1))
    torch.testing.assert_close(rotated.std(1), pixels.std(1))
    torch.testing.assert_close(grey, pixels.mean(1, keepdim=True).expand_as(pixels))
    torch.testing.assert_close(inverted.mean(1), 1 - pixels.mean(1))
    assert not torch.allclose(rotated, pixels, atol=0.01)


def test_simulated_camera_does_not_move_an_animal():
    pixels = torch.full((8, 3, 64, 64), 0.2)
    pixels[..., 40:52, 10:22] = 0.8
    for crop in simulate_camera(pixels, 0.6, np.random.default_rng(0)):
        assert torch.nonzero(crop.mean(0) > 0.5).float().mean(0).tolist() == pytest.approx([45.5, 15.5], abs=0.5)


def test_windows_of_a_grid_are_joined_in_their_original_positions():
    def subsample(windows):
        assert windows.shape == (18, 4, 4, 3)
        return windows.permute(0, 3, 1, 2)[..., ::2, ::2]

    pixels = torch.rand(2, 12, 12, 3)
    assert torch.equal(_run_on_windows(subsample, pixels, 3), pixels.permute(0, 3, 1, 2)[..., ::2, ::2])
