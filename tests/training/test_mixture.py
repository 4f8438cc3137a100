from collections import Counter

import numpy as np
import pytest
import torch

from builders import write_image
from edgecount.media import read_image
from edgecount.options import TrainOptions, parse_options
from edgecount.structures import resize_image
from edgecount.utils import SILENT_PROGRESS, InputError
from edgecount_training import train
from edgecount_training.data.mixture_reader import load_mixture
from edgecount_training.data.sampler import CropSampler
from edgecount_training.engine.distributed import DistributedContext
from edgecount_training.engine.initialization import resume_run, start_run
from edgecount_training.engine.train_step import ScheduledOptimizer, TrainStep
from edgecount_training.recipe import AugmentationConfig, load_recipe

BACKGROUND_LEVELS = {"small": 40, "large": 80, "empty": 120}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two sets with one white square in each image, and three sites of empty ground. Each has its own grey level."""
    root = tmp_path_factory.mktemp("sets")
    for name, species, sides_px in (("small", "tern", (4, 4, 4)), ("large", "seal", (16, 16, 32))):
        rows = ["image,x,y,species"]
        for stem, side_px in zip("abc", sides_px, strict=True):
            pixels = np.full((8 * side_px, 8 * side_px, 3), BACKGROUND_LEVELS[name], np.uint8)
            pixels[3 * side_px : 4 * side_px, 4 * side_px : 5 * side_px] = 255
            write_image(root / name / f"{stem}.png", pixels)
            rows.append(f"{stem}.png,{4.5 * side_px},{3.5 * side_px},{species}")
        (root / name / "points.csv").write_text("\n".join(rows))
    for path in (f"{site}/{stem}.png" for site in ("field", "beach", "town") for stem in "ab"):
        write_image(root / "empty" / path, np.full((64, 64, 3), BACKGROUND_LEVELS["empty"], np.uint8))
    return root


MIXTURE = """
animal_px: 8
sets:
  - {directory: small, weight: 1, animal_px: 4, unlabelled_borders: true, holdout: a}
  - {directory: large, weight: 2, animal_m: 1.6, gsd_cm: {c: 5, '*': 10}, holdout: a.png}
  - {directory: empty, weight: 1, background: true}
"""


def write_mixture(root, tmp_path, text):
    path = tmp_path / "sets.yaml"
    path.write_text(f"root: {root}\n{text}")
    return path


def start_mixture_run(path, recipe):
    options = parse_options(TrainOptions, recipe="unused", data=path, out="unused")
    return start_run(recipe, load_mixture([path]), options, SILENT_PROGRESS)


@pytest.fixture
def recipe(recipe_paths):
    return load_recipe(recipe_paths["heatmap"]).model_copy(update={"augmentation": AugmentationConfig()})


@pytest.mark.parametrize("cache_bytes", [1e9, 20_000])
def test_crops_follow_the_weights_and_have_one_animal_size(root, tmp_path, recipe, monkeypatch, cache_bytes):
    monkeypatch.setattr("edgecount_training.data.sampler._CACHE_BYTES", cache_bytes)
    checkpoint, mixture = start_mixture_run(write_mixture(root, tmp_path, MIXTURE), recipe)
    batch = CropSampler(mixture, 1.0, recipe, seed=0).sample_batch(0, 400)
    levels = np.median(batch.pixels, axis=(1, 2, 3)).astype(int)
    assert (checkpoint.info.species, checkpoint.info.animal_px) == (("seal", "tern"), 8)
    assert Counter(levels) == pytest.approx({40: 100, 80: 200, 120: 100}, abs=25)
    for pixels, labels, level, ignore_mask in zip(batch.pixels, batch.labels, levels, batch.ignore_masks, strict=True):
        animal_yx = np.argwhere(pixels[..., 0] > 160)
        assert labels.species.tolist() == {40: [1], 80: [0], 120: []}[level]
        assert ignore_mask.any() == (level == 40) and not ignore_mask[8:-8, 8:-8].any()
        if len(labels):
            assert len(animal_yx) == pytest.approx(64, abs=4) and labels.wh[0] == pytest.approx(8)
            assert labels.xy[0] == pytest.approx(animal_yx.mean(axis=0)[::-1] + 0.5, abs=0.1)


def test_ignored_cells_have_no_gradient(root, tmp_path, recipe):
    checkpoint, mixture = start_mixture_run(write_mixture(root, tmp_path, MIXTURE), recipe)
    network = checkpoint.network
    gradients = []
    network.register_forward_hook(lambda _, __, output: output.register_hook(gradients.append) and None)
    batch = CropSampler(mixture, 1.0, recipe, seed=0).sample_batch(0, 16)
    TrainStep(network, ScheduledOptimizer(network, recipe.schedule), DistributedContext(torch.device("cpu"))).run(
        batch, 16, 0, 0
    )
    is_ignored = batch.ignore_masks[:, ::2, ::2] > 0
    gradient = gradients[0][:, 0].float().numpy()
    assert is_ignored.any() and not gradient[is_ignored].any() and (gradient[~is_ignored] != 0).mean() > 0.9


def test_background_holds_out_whole_sites_and_species_are_mapped(root, tmp_path):
    mixture = load_mixture([write_mixture(root, tmp_path, f"species: animal\n{MIXTURE}")])
    background = mixture.sets[2].dataset
    train_sites, val_sites = (
        {image.path.parent.name for image in split} for split in (background.train, background.val)
    )
    assert len(val_sites) == 1 and len(train_sites) == 2 and train_sites.isdisjoint(val_sites)
    assert mixture.species == ("animal",)
    assert not any(image.labels.species.any() for _, image in mixture.list_training_images())


def test_run_resumes_only_with_the_same_weights_and_sizes(root, tmp_path, recipe):
    path = write_mixture(root, tmp_path, MIXTURE)
    options = parse_options(TrainOptions, recipe="unused", data=path, out="unused")
    checkpoint, _ = start_mixture_run(path, recipe)
    assert resume_run(checkpoint, recipe, load_mixture([path]), options, SILENT_PROGRESS)[1].animal_px == 8
    for old, new in (("weight: 2", "weight: 3"), ("c: 5", "c: 6"), ("animal_px: 8", "animal_px: 9")):
        write_mixture(root, tmp_path, MIXTURE.replace(old, new))
        with pytest.raises(InputError, match="other labels or settings"):
            resume_run(checkpoint, recipe, load_mixture([path]), options, SILENT_PROGRESS)


@pytest.mark.parametrize(
    "text, message",
    [
        (
            "sets: [{directory: small}, {directory: large, wieght: 2}]",
            "set 2: unknown setting wieght; did you mean weight",
        ),
        ("sets: [{directory: small, animal_px: {a: 4}}]", "b.png: matches no pattern of animal_px"),
        ("credit:\nsets: [{directory: small, animal_px: {z: 4, '*': 8}}]", "animal_px = z matches no image"),
        ("sets: [{directory: small, animal_m: 1}]", "records no GSD"),
        ("sets: [{directory: small, animal_m: 1, gsd_cm: 0.01}]", "would be 10000 px long"),
        ("sets: [{directory: small, species: {gull: bird}}]", "species names gull, but its labels are tern"),
        ("sets: [{directory: small, holdout: z}]", "holdout = z matches no"),
        ("sets: [{directory: small, holdout: []}]", "no data set has a labelled animal for validation"),
        ("sets: [{directory: empty, background: true}]", "no data set has a labelled animal for training"),
        ("sets: [{directory: small}, {directory: small, background: true}]", "is in two data sets"),
        ("sets: [{directory: small}, {directory: empty}]", "no labels"),
        ("sets: [{directory: small}, {directory: empty, background: true, weight: -1}]", "weight = -1"),
        ("names: [sheep]", "give its directory"),
    ],
)
def test_invalid_mixture_is_rejected_with_its_cause(root, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_mixture([write_mixture(root, tmp_path, text)])


def test_each_set_is_validated_at_its_own_scale(root, labelled_directory, tmp_path, skip_plots):
    for table_path in labelled_directory.glob("*/points.csv"):
        directory = tmp_path / "near" / table_path.parent.name
        for path in table_path.parent.glob("*.png"):
            write_image(directory / path.name, resize_image(read_image(path), 4), compress_level=0)
        rows = (row.split(",") for row in table_path.read_text().splitlines()[1:])
        lines = [f"{name},{4 * float(x)},{4 * float(y)},24,24,Penguin" for name, x, y, *_ in rows]
        (directory / "points.csv").write_text("\n".join(["image,x,y,w,h,species", *lines]))
    data = [labelled_directory, tmp_path / "near"]
    result = train("unet-fast", data, tmp_path / "out", background=root / "empty", init="penguin", epochs=0.2)
    far, near, empty = result.by_set.values()
    assert (result.info.animal_px, len(result.info.species), far["radius_px"], near["radius_px"]) == (6, 1, 5, 8)
    assert min(far["f1"], near["f1"]) > 0.9 and empty == {"images": 2, "false_positives_per_20mp": 0}
    assert result.info.validation["fp32"]["f1"] == pytest.approx((far["f1"] + near["f1"]) / 2)
