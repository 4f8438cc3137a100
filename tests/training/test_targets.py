import numpy as np
import pytest
import torch

from edgecount.datasets import load_dataset
from edgecount.structures import Detections
from edgecount_training.data.sampler import Batch, CropSampler
from edgecount_training.models.heatmap import render_density_target, render_heatmap_target
from edgecount_training.recipe import load_recipe

MAP_SHAPE = torch.Size((1, 2, 200, 200))


def build_targets(xy, size_px, species=0):
    return Batch(np.zeros(1), [Detections.from_arrays(xy, size_px, species=species)], None).to_tensors("cpu")[1]


@pytest.mark.parametrize("neighbour_count", [0, 3])
def test_density_target_integrates_to_the_label_count_after_augmentation(labelled_directory, neighbour_count):
    sampler = CropSampler(load_dataset(labelled_directory).train, 1.0, load_recipe("unet-resnet18"), seed=0)
    batch = sampler.sample_batch(0, 32)
    density = render_density_target(batch.to_tensors("cpu")[1], torch.Size((32, 1, 64, 64)), 2, 3.0, neighbour_count)
    expected = [len(labels.select_within((0, 0, 128, 128))) for labels in batch.labels]
    assert 0 < sum(expected) < sum(map(len, batch.labels))  # some centres are outside the map
    assert density.sum(dim=(1, 2, 3)).tolist() == pytest.approx(expected, abs=1e-3)


def test_density_target_is_normalized_at_borders_for_each_species():
    density = render_density_target(build_targets([(0, 0), (199.9, 50), (80, 80)], 6, [0, 1, 1]), MAP_SHAPE, 1, 4.0)
    assert density.sum(dim=(2, 3)).flatten().tolist() == pytest.approx([1, 2])


@pytest.mark.parametrize("neighbour_count, expected_variance", [(0, 4), (1, 4 * 3), (2, 4 * 3.5)])
def test_adaptive_variance_is_the_constant_one_times_the_mean_distance(neighbour_count, expected_variance):
    targets = build_targets([(100, 100), (130, 100), (100, 140)], 10, [0, 1, 1])  # 3 and 4 animal sizes from the first
    marginal = render_density_target(targets, MAP_SHAPE, 1, 2.0, neighbour_count)[0, 0].sum(dim=0)
    variance = float((marginal * (torch.arange(200) + 0.5 - 100) ** 2).sum())
    assert variance == pytest.approx(expected_variance, rel=0.04)


def test_adjacent_animals_keep_separate_peaks():
    heatmap = render_heatmap_target(build_targets([(10.5, 20.5), (13.2, 20.9), (-1, 50)], 12), MAP_SHAPE, 1, 0.4)
    assert (heatmap[0, 0] == 1).nonzero().tolist() == [[20, 10], [20, 13]]
