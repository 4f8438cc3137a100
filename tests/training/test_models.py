"""Requirements on every network, and the values that the YoloPd paper specifies."""

import numpy as np
import pytest
import timm
import torch
from torchvision.ops import complete_box_iou

from edgecount.inference import create_onnxruntime_session
from edgecount.structures import Detections
from edgecount.utils import InputError
from edgecount_export.tracing import trace_network
from edgecount_training.data.sampler import Batch
from edgecount_training.engine.train_step import compute_learning_rate
from edgecount_training.models.registry import NETWORK_CLASSES, build_network
from edgecount_training.models.yolopd.loss import compute_ciou, fit_anchors
from edgecount_training.models.yolopd.lsvit import CyclicLSViT, LSViT
from edgecount_training.recipe import list_recipes, load_recipe


@pytest.mark.parametrize(
    "recipe_name, overrides",
    [
        ("unet-fast", {}),
        ("penguin", {}),
        ("heatmap-resnet18", {}),
        ("unet-resnet18", {"network": {"adaptive_neighbours": 3}}),
        ("unet-efficientnet-b5", {"crops": {"size_px": 96}, "network": {"margin_px": 32}}),
        ("yolopd-n", {"network": {"width": 0.06}}),
        ("yolopd-n", {"network": {"width": 0.06, "local_attention": False, "margin_px": 32}}),
        ("yolopd-n", {"network": {"width": 0.06, "maconv": False, "belan": False, "aelan": False}}),
    ],
)
def test_every_weight_gets_a_gradient_and_the_fused_graph_agrees(recipe_name, overrides):
    torch.manual_seed(0)
    network = build_network(load_recipe(recipe_name, overrides), 2, 12, 1.0).train()
    side_px = network.tiling.tile_px if network.tiling.fixed else 128
    pixels = np.random.default_rng(0).integers(0, 256, (2, side_px, side_px, 3), np.uint8)
    labels = Detections.from_arrays([(20, 30), (50, 60), (48, 40)], [(10, 14), (40, 36), (60, 50)], species=[0, 1, 0])
    tensor, targets = Batch(pixels, [labels, Detections.from_arrays()], pixels).to_tensors("cpu")
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for _ in range(3):  # each layer that is initialized to zero blocks the gradient for one step
        optimizer.zero_grad()
        network.compute_loss(network(tensor), targets).backward()
        optimizer.step()
    gradients = {name: weight.grad for name, weight in network.named_parameters()}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []
    assert np.mean([bool(gradient.any()) for gradient in gradients.values()]) > 0.95

    proto = trace_network(network)
    assert "BatchNormalization" not in {node.op_type for node in proto.graph.node}
    with torch.no_grad():
        expected = network.eval().decode(network(tensor)).numpy()
    actual = create_onnxruntime_session(proto, 1).run(None, {"pixels": pixels})[0]
    assert np.allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", list_recipes())
def test_every_recipe_loads_and_names_a_registered_network(name):
    recipe = load_recipe(name)
    assert recipe.name == name and recipe.network.kind in NETWORK_CLASSES


def test_misspelled_recipe_key_suggests_the_correct_one(tmp_path):
    (tmp_path / "custom.yaml").write_text("base: unet-fast\nschedule: {epoch: 3}")
    with pytest.raises(InputError, match=r"unknown setting schedule\.epoch; did you mean epochs"):
        load_recipe(tmp_path / "custom.yaml")


def test_unavailable_pretrained_weights_are_an_error(monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", fail_download)
    with pytest.raises(InputError, match=r"pretrained weights could not be loaded \(no route\)"):
        build_network(load_recipe("unet-resnet18"), 1, 6, 1.0, should_download=True)


@pytest.mark.parametrize(
    "modules, expected_millions, tolerance",
    [
        ((), 37.2, 0.005),
        (("maconv",), 38.0, 0.005),
        (("belan",), 35.0, 0.005),
        (("aelan",), 37.2, 0.005),
        (("maconv", "belan", "aelan"), 35.2, 0.05),
    ],
)
def test_yolopd_has_the_parameter_counts_of_table_6(modules, expected_millions, tolerance):
    recipe = load_recipe("yolopd", {"network": {name: name in modules for name in ("maconv", "belan", "aelan")}})
    with torch.device("meta"):
        parameter_count = sum(weight.numel() for weight in build_network(recipe, 1, 12, 1.0).parameters())
    assert parameter_count / 1e6 == pytest.approx(expected_millions, rel=tolerance)


def test_yolopd_learning_rate_is_a_cosine_from_1e_2_to_1e_4():
    rates = [compute_learning_rate(load_recipe("yolopd").schedule, fraction) for fraction in (0.012, 0.5, 1)]
    assert rates == pytest.approx([1e-2, 5.05e-3, 1e-4], rel=1e-3)


def test_ciou_equals_torchvision():
    xy = 30 * torch.rand(2, 50, 2)
    wh = 2 + 30 * torch.rand(2, 50, 2)
    expected = complete_box_iou(*torch.cat([xy - wh / 2, xy + wh / 2], dim=2)).diagonal()
    assert torch.allclose(compute_ciou(xy[0], wh[0], xy[1], wh[1]), expected, atol=1e-5)


@pytest.mark.parametrize(
    "is_shifted, cell, window_range",
    [(False, 12, (10, 20)), (True, 12, (4, 14)), (True, 1, (0, 4)), (True, 18, (14, 20))],
)
@pytest.mark.parametrize("is_cyclic", [True, False])
def test_attention_stays_in_its_window_and_never_wraps_around(is_cyclic, is_shifted, cell, window_range):
    block = CyclicLSViT(16, 20, is_shifted) if is_cyclic else LSViT(16, 10, 4 if is_shifted else 0)
    features = torch.randn(1, 16, 20, 20, requires_grad=True)
    block(features)[0, :, cell, cell].square().sum().backward()
    expected = torch.zeros(20, 20, dtype=torch.bool)
    expected[slice(*window_range), slice(*window_range)] = True
    assert torch.equal(features.grad[0].abs().amax(dim=0) > 1e-12, expected)


def test_local_yolopd_boxes_do_not_depend_on_the_position_or_extent_of_the_tile():
    torch.manual_seed(0)
    network = build_network(load_recipe("yolopd-n", {"network": {"width": 0.06}}), 1, 12, 1.0)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 128, 1280, 3), np.uint8)
    pixels[:, :, :64] = 255  # changes any statistic that is pooled over the whole tile
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # with the initial statistics, the output hardly depends on the input
    with torch.no_grad():
        network.train()(torch.from_numpy(pixels))
    session = create_onnxruntime_session(trace_network(network), 1)

    def predict_fine_level(left_px):
        rows = session.run(None, {"pixels": np.ascontiguousarray(pixels[:, :, left_px:])})[0][0]
        column_count = (1280 - left_px) // 8
        return rows[: 3 * 16 * column_count].reshape(3, 16, column_count, 5) + np.array([left_px, 0, 0, 0, 0])

    error = np.abs(predict_fine_level(0)[:, :, 8:] - predict_fine_level(64))
    assert error[:, :, :8].max() > 0.1
    assert error[:, :, -16:].max() < 1e-3


def test_anchors_fit_the_label_sizes():
    anchors = fit_anchors(np.array([(8.0, 8), (20, 40), (90, 90)] * 100)).reshape(9, 2)
    for wh in ((8, 8), (20, 40), (40, 20), (90, 90)):
        assert np.abs(np.log(anchors / wh)).max(axis=1).min() < 0.2
    assert fit_anchors(np.full((3, 2), 12.0)) == pytest.approx(12, rel=0.3)
