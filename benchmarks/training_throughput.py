"""Measures whether data loading limits the training throughput.

python benchmarks/training_throughput.py LABELLED_DIRECTORY RECIPE...
"""

import sys
import time
from itertools import islice, repeat
from pathlib import Path

import torch

from edgecount.datasets import load_dataset
from edgecount_training.data.sampler import CropSampler
from edgecount_training.engine.distributed import init_distributed
from edgecount_training.engine.train_step import ScheduledOptimizer, TrainStep
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe

WARMUP_STEPS = 20
TIMED_STEPS = 40
ANIMAL_PX = 20


def measure_step_ms(batches, train_step):
    for step, batch in enumerate(islice(batches, WARMUP_STEPS + TIMED_STEPS)):
        if step == WARMUP_STEPS:
            start_s = time.perf_counter()
        train_step.run(batch, len(batch.pixels), step, 0.0)
    return 1000 * (time.perf_counter() - start_s) / TIMED_STEPS


def measure_recipe(name, dataset, context):
    recipe = load_recipe(name)
    network = build_network(recipe, len(dataset.species), ANIMAL_PX, 1.0).to(context.device)
    train_step = TrainStep(network, ScheduledOptimizer(network, recipe.schedule), context)
    sampler = CropSampler(dataset.train, 1.0, recipe, 0, has_gpu=context.device.type == "cuda")
    batch_size = recipe.schedule.batch
    repeated_ms = measure_step_ms(repeat(sampler.sample_batch(0, batch_size)), train_step)
    loaded_ms = measure_step_ms(sampler.iter_batches(0, batch_size, context.rank), train_step)
    print(f"{name}: {repeated_ms:.1f} ms per step on one repeated batch, {loaded_ms:.1f} ms with new crops", flush=True)


def main():
    with init_distributed("auto") as context:
        print(torch.cuda.get_device_name() if context.device.type == "cuda" else "CPU")
        for name in sys.argv[2:]:
            measure_recipe(name, load_dataset(Path(sys.argv[1])), context)


if __name__ == "__main__":
    main()
