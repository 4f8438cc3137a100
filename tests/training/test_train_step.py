import pytest
import torch
from torch import distributed

from edgecount.datasets import load_dataset
from edgecount_training.data.sampler import CropSampler
from edgecount_training.engine.distributed import DistributedContext
from edgecount_training.engine.train_step import ScheduledOptimizer, TrainStep
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe


@pytest.fixture
def process_group(monkeypatch):
    """A group of one process, in which DDP's average is the local gradient."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("has_unused_parameter", [False, True])
def test_ddp_accumulates_micro_batches_like_a_single_process(
    recipe_paths, labelled_directory, process_group, has_unused_parameter
):
    recipe = load_recipe(recipe_paths["heatmap"])
    sampler = CropSampler(load_dataset(labelled_directory).train, 1.0, recipe, seed=0)

    def train_weights(world_size):
        torch.manual_seed(0)
        network = build_network(recipe, 1, 6, 1.0)
        if has_unused_parameter:
            network.unused = torch.nn.Parameter(torch.ones(1))
        context = DistributedContext(torch.device("cpu"), world_size=world_size)
        train_step = TrainStep(network, ScheduledOptimizer(network, recipe.schedule), context)
        for step in range(3):
            train_step.run(sampler.sample_batch(step, 5), 2, step, 0.5)
        return network.state_dict()

    torch.testing.assert_close(train_weights(world_size=2), train_weights(world_size=1))
