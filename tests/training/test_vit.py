import pytest
import torch

from builders import build_model_info
from edgecount.utils import SILENT_PROGRESS
from edgecount_export.parity import open_exact_backend
from edgecount_export.tracing import convert_checkpoint
from edgecount_training.checkpoint import Checkpoint, load_checkpoint
from edgecount_training.engine.train_step import ScheduledOptimizer
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe
from encoders import write_encoder

SMALL_NETWORK = {"blocks": [1, 2], "lora_rank": 2, "decoder_widths": [8, 8], "margin_px": 14}


@pytest.fixture
def checkpoint(tmp_path):
    """A small network after two optimizer steps."""
    encoder = str(write_encoder(tmp_path / "encoder"))
    overrides = {
        "network": SMALL_NETWORK | {"encoder": encoder},
        "crops": {"size_px": 112},
        "schedule": {"learning_rate": 0.1},
    }
    recipe = load_recipe("animal", overrides)
    network = build_network(recipe, 1, 20, 1.0)
    optimizer = ScheduledOptimizer(network, recipe.schedule)
    for _ in range(2):
        network(torch.randint(256, (2, 70, 56, 3), dtype=torch.uint8)).square().mean().backward()
        optimizer.step(0.5)
    return Checkpoint(recipe, build_model_info("heatmap", ("animal",), tiling=network.tiling), network.eval())


def test_checkpoint_stores_the_lora_weights_without_the_frozen_encoder(checkpoint, tmp_path):
    checkpoint.save(tmp_path / "best.pt")
    stored = torch.load(tmp_path / "best.pt")["weights"]
    assert {name.rpartition(".")[2] for name in stored if name.startswith("encoder.")} == {"up", "down"}
    assert all(weight.any() for name, weight in stored.items() if name.endswith(".up"))
    pixels = torch.randint(256, (1, 70, 56, 3), dtype=torch.uint8)
    assert torch.equal(load_checkpoint(tmp_path / "best.pt").network(pixels), checkpoint.network(pixels))


def test_exported_graph_has_the_lora_weights_fused(checkpoint):
    model = convert_checkpoint(checkpoint, "vit", [], SILENT_PROGRESS)
    pixels = torch.randint(256, (2, 70, 56, 3), dtype=torch.uint8)
    expected = checkpoint.network.decode(checkpoint.network(pixels)).detach().numpy()
    assert open_exact_backend(model).infer(pixels.numpy()) == pytest.approx(expected, abs=1e-3)
    assert not any(tensor.name.endswith((".up", ".down")) for tensor in model.proto.graph.initializer)
