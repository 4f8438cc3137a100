"""Each recipe's multiply-adds and INT8 latency with random weights, and the fraction of training spent on loading.

python benchmarks/families.py DATA/penguins
"""

import sys
from itertools import count
from math import prod
from pathlib import Path

import numpy as np
import torch
from measurement import measure_min_duration_s
from torch.utils.flop_counter import FlopCounterMode

from edgecount.datasets import load_dataset
from edgecount.detection import Detector, plan_tiles
from edgecount.inference import open_backend
from edgecount_export.calibration import measure_activation_ranges
from edgecount_training.data.sampler import CropSampler
from edgecount_training.engine.distributed import DistributedContext
from edgecount_training.engine.train_step import ScheduledOptimizer, TrainStep
from edgecount_training.models.base import InferenceNetwork
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from builders import build_untrained_model

CPU_TRAINED_RECIPES = ("penguin", "unet-fast", "heatmap-resnet18", "unet-resnet18", "yolopd-n")
GPU_TRAINED_RECIPES = ("unet-efficientnet-b5", "yolopd")
FRAME_SHAPE = (2160, 3840, 3)
ANIMAL_PX = 6


def count_multiply_adds_per_pixel(network, tiles):
    with FlopCounterMode(display=False) as counter:
        InferenceNetwork(network)(torch.from_numpy(tiles))
    return counter.get_total_flops() / 2 / prod(tiles.shape[1:3])


def measure_int8_latency_s(model, calibration_tiles, pixels):
    thresholds = {**model.info.thresholds, "int8": (0.99, 0.99)}
    int8_ranges = measure_activation_ranges(model.proto, calibration_tiles)
    model = model.replace_info(thresholds=thresholds, int8_ranges=int8_ranges)
    with Detector(model.info, open_backend(model, "openvino")) as detector:
        return measure_min_duration_s(lambda: detector.map_tiles(pixels, 1, lambda *_: None), 2)


def measure_loading_fraction(network, recipe, dataset):
    sampler = CropSampler(dataset.train, 1, recipe, 0)
    batch_size = recipe.schedule.batch
    optimizer = ScheduledOptimizer(network, recipe.schedule)
    train_step = TrainStep(network, optimizer, DistributedContext(torch.device("cpu")))
    batch = sampler.sample_batch(0, batch_size)
    steps = count()
    loading_s = measure_min_duration_s(lambda: sampler.sample_batch(1, batch_size), 4)
    step_s = measure_min_duration_s(lambda: train_step.run(batch, batch_size, next(steps), 0), 3)
    return loading_s / (loading_s + step_s)


def print_recipe_row(name, dataset, pixels):
    recipe = load_recipe(name)
    model = build_untrained_model(name)
    network = build_network(recipe, 1, ANIMAL_PX, 1)
    tiling = model.info.tiling
    side_px = tiling.tile_px if tiling.fixed else 256
    tiles = pixels[None, :side_px, :side_px].copy()
    multiply_adds = count_multiply_adds_per_pixel(network, tiles)
    tiled_pixel_count = sum(prod(tile.size_wh) for tile in plan_tiles(pixels.shape[1::-1], tiling))
    latency_s = measure_int8_latency_s(model, tiles, pixels)
    billions_per_s = multiply_adds * tiled_pixel_count / latency_s / 1e9
    row = f"| `{name}` | {multiply_adds:,.0f} | {1e3 * latency_s:,.0f} | {billions_per_s:,.0f} |"
    if name in CPU_TRAINED_RECIPES:
        row += f" {measure_loading_fraction(network, recipe, dataset):.0%}"
    print(row, "|", flush=True)


def main():
    dataset = load_dataset(Path(sys.argv[1])).convert_points_to_boxes(ANIMAL_PX)
    pixels = np.random.default_rng(0).integers(0, 256, FRAME_SHAPE, np.uint8)
    print("| Recipe | Multiply-adds per pixel | ms per 4K frame, INT8 | Billions per second | Loading, of training |")
    for name in (*CPU_TRAINED_RECIPES, *GPU_TRAINED_RECIPES):
        print_recipe_row(name, dataset, pixels)


if __name__ == "__main__":
    main()
