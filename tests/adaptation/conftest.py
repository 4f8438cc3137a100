"""A tiny untrained parent, and images of coloured discs. Random features separate colours, so adaptation succeeds."""

import pytest
import torch

from builders import build_model_info
from edgecount.inference import Model
from edgecount_export.tracing import trace_network
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe
from encoders import write_encoder


@pytest.fixture(scope="session")
def parent_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    network = {"blocks": [1], "lora_rank": 0, "decoder_widths": [8, 8, 8], "margin_px": 14}
    network["encoder"] = str(write_encoder(directory / "encoder", block_count=1))
    torch.manual_seed(0)
    network = build_network(load_recipe("animal", {"network": network, "crops": {"size_px": 168}}), 1, 34, 1.0)
    info = build_model_info("heatmap", ("animal",), tiling=network.tiling, animal_px=34, is_general=True)
    Model("parent", trace_network(network.eval()), info).save(directory / "parent.onnx")
    return directory / "parent.onnx"
