"""Every family's FP16 graph through NVIDIA's TensorRT-RTX builder, which needs no GPU. No engine is executed."""

import pytest

from builders import build_untrained_model
from edgecount.inference import load_model
from edgecount.inference.backends.tensorrt import build_engine
from edgecount.utils import InputError
from encoders import write_encoder
from foreign_graphs import write_herdnet, write_rf_detr, write_yolo

trt = pytest.importorskip("tensorrt_rtx_bindings", reason="the `rtx` extra is not installed")
pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")


@pytest.fixture(autouse=True)
def target_sm86(monkeypatch):
    """Without a GPU, the builder would target every architecture. SM86 is the closest to an Orin."""
    create_config = trt.Builder.create_builder_config

    def create_for_sm86(builder):
        config = create_config(builder)
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM86, 0)
        return config

    monkeypatch.setattr(trt.Builder, "create_builder_config", create_for_sm86)


@pytest.mark.parametrize(
    "recipe",
    ["penguin", "unet-fast", "heatmap-resnet18", "unet-resnet18", "unet-efficientnet-b5", "yolopd-n", "yolopd"],
)
@pytest.mark.slow
def test_fp16_graph_parses_and_builds(tmp_path, recipe):
    model = build_untrained_model(recipe).convert_if_validated("fp16")
    assert model.info.precision == "fp16"
    assert len(build_engine(trt, model, tmp_path / "timings")) > 0.8 * model.proto.ByteSize()


@pytest.mark.slow
def test_fp16_transformer_builds_for_every_window_size(tmp_path):
    network = {
        "encoder": str(write_encoder(tmp_path / "encoder", block_count=1)),
        "blocks": [1],
        "decoder_widths": [8, 8],
    }
    model = build_untrained_model("animal", {"network": network}).convert_if_validated("fp16")
    assert build_engine(trt, model, tmp_path / "timings")


def test_parser_error_is_reported(tmp_path):
    model = load_model("penguin").convert_if_validated("fp16")
    next(node for node in model.proto.graph.node if node.op_type == "Relu").op_type = "Magic"
    with pytest.raises(InputError, match="cannot parse the graph"):
        build_engine(trt, model, tmp_path / "timings")


@pytest.mark.parametrize(
    "write_graph",
    [
        lambda path: write_yolo(path, task="obb", selection="end2end"),
        lambda path: write_rf_detr(path, ["ewe", "lamb"]),
        lambda path: write_herdnet(path, metadata={"classes": '["topi", "kob"]'}),
    ],
    ids=["yolo", "rf-detr", "herdnet"],
)
@pytest.mark.slow
def test_imported_graph_parses_and_builds(tmp_path, write_graph):
    model = load_model(write_graph(tmp_path / "foreign.onnx"))
    model = model.replace_info(thresholds={"fp16": model.info.thresholds["fp32"]}).convert_if_validated("fp16")
    assert model.info.precision == "fp16"
    assert build_engine(trt, model, tmp_path / "timings")
