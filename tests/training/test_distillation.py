from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from builders import build_model_info
from edgecount.inference import TilingConfig, load_model
from edgecount.structures import Detections
from edgecount.utils import SILENT_PROGRESS, InputError
from edgecount_training.checkpoint import Checkpoint, load_checkpoint
from edgecount_training.data.sampler import Batch
from edgecount_training.engine import distillation
from edgecount_training.engine.distillation import Teacher, find_source_checkpoint
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe

CPU = torch.device("cpu")


@pytest.fixture
def student(recipe_paths):
    recipe = load_recipe(recipe_paths["heatmap"])
    return Checkpoint(recipe, build_model_info(species=("penguin",)), build_network(recipe, 1, 6, 1.0))


@pytest.mark.parametrize(
    "animal_px, input_scale, stride, tiling",
    [
        (6, 1, 2, TilingConfig(tile_px=128, margin_px=32, align_px=16)),
        (13, 1, 7, TilingConfig(tile_px=84, margin_px=14, align_px=14)),
        (40, 0.1, 2, TilingConfig(tile_px=96, margin_px=0, align_px=32, fixed=True)),
    ],
)
def test_map_of_a_mismatched_teacher_is_aligned_with_the_students(
    student, monkeypatch, animal_px, input_scale, stride, tiling
):
    """The teacher's map of each species is a pooled colour channel, and the crop is a linear gradient."""
    tile_sides_px = []

    def pool_channels(pixels):
        tile_sides_px.append(pixels.shape[1])
        return functional.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), stride)

    info = build_model_info(species=("a", "Penguin", "b"), animal_px=animal_px, input_scale=input_scale, tiling=tiling)
    monkeypatch.setattr(distillation, "_open_teacher", lambda *_: (info, pool_channels))
    y, x = np.mgrid[:64, :64]
    pixels = np.zeros((2, 64, 64, 3), np.uint8)
    pixels[..., 1] = 3 * x + y
    batch = Batch(np.zeros_like(pixels), [Detections.from_arrays([(9, 9)]), Detections.from_arrays()], pixels)
    logits = Teacher("teacher", student, CPU, False, SILENT_PROGRESS).add_logits(batch).teacher_logits.numpy()
    expected = (3 * x + y).reshape(32, 2, 32, 2).mean(axis=(1, 3))
    assert logits[0, 0, 2:-3, 2:-3] == pytest.approx(expected[2:-3, 2:-3], abs=0.6) and np.isnan(logits[1]).all()
    assert all(side_px % tiling.align_px == 0 and side_px <= tiling.tile_px for side_px in tile_sides_px)
    assert len(tile_sides_px) == (4 if animal_px == 13 else 1) and (96 in tile_sides_px) == tiling.fixed


def test_only_a_general_teacher_may_have_another_species(student, tmp_path):
    sheep = load_checkpoint("sheep")
    replace(sheep, info=sheep.info.model_copy(update={"is_general": True})).save(tmp_path / "general.pt")
    Teacher(tmp_path / "general.pt", student, CPU, False, SILENT_PROGRESS)
    with pytest.raises(InputError, match=r"has other species \(sheep\), and not penguin"):
        Teacher("sheep", student, CPU, False, SILENT_PROGRESS)


def test_checkpoint_replaces_only_the_model_that_was_exported_from_it(train_model):
    result = train_model("heatmap")
    info = load_model(result.model).info
    assert find_source_checkpoint(result.model, info) and find_source_checkpoint("penguin", info)
    assert not find_source_checkpoint(result.model, info.model_copy(update={"thresholds": {"fp32": (0.123,)}}))
