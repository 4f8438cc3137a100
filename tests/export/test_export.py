from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import edgecount
from builders import write_image
from edgecount.inference import SHIPPED_MODEL_DIRECTORY, load_model, open_backend
from edgecount.utils import InputError
from edgecount_export import api, calibration, export
from edgecount_export.parity import open_exact_backend
from edgecount_training.models.fast_unet import RepVggConv

# Operators that TensorRT parses, and whose output shapes depend only on their input shapes.
TENSORRT_OPERATORS = {
    *("Add", "AveragePool", "Cast", "Concat", "Constant", "Conv", "DepthToSpace", "DequantizeLinear", "Div", "Gather"),
    *("Gemm", "LayerNormalization", "Log", "MatMul", "MaxPool", "Mul", "Pad", "QuantizeLinear", "ReduceMax"),
    *("ReduceMean", "Relu", "Reshape", "Resize", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Sqrt", "Squeeze"),
    *("Sub", "Transpose", "Unsqueeze"),
}
KERNEL_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "int8": TensorProto.INT8}


@pytest.fixture(scope="module")
def count_validation_images(labelled_directory, tmp_path_factory):
    @cache
    def count_images(model_path):
        output_directory = tmp_path_factory.mktemp("count")
        return edgecount.count(
            labelled_directory / "val", model=model_path, out=output_directory, backend="onnxruntime"
        )

    return count_images


@pytest.fixture(scope="module")
def sources_by_path():
    return {}


@pytest.fixture
def trace_once(sources_by_path, monkeypatch):
    """Loading and tracing a checkpoint do not depend on the precision, so the tests of one family share the result."""
    open_source = api._open_source

    def open_cached_source(path, *arguments):
        if path not in sources_by_path:
            sources_by_path[path] = open_source(path, *arguments)
        return sources_by_path[path]

    monkeypatch.setattr(api, "_open_source", open_cached_source)


@pytest.mark.parametrize("name", ["penguin", "sheep"])
def test_shipped_checkpoint_exports_to_the_shipped_model(run_cli, tmp_path, colony, name):
    path = tmp_path / "model.onnx"
    status, _, error = run_cli("export", SHIPPED_MODEL_DIRECTORY / f"{name}.pt", "--format", "onnx", "--out", path)
    exported = load_model(path)
    shipped = load_model(name)
    assert status == 0 and "Re-parameterized" in error
    assert exported.info == shipped.info
    tiles = colony[0][None, :256, :320].copy()
    assert np.allclose(open_exact_backend(exported).infer(tiles), open_exact_backend(shipped).infer(tiles), atol=1e-3)


def test_incorrect_fusion_is_detected_before_anything_is_written(tmp_path, monkeypatch):
    def drop_branches(block):
        return torch.nn.Sequential(block.dense, block.norm, torch.nn.ReLU())

    monkeypatch.setattr(RepVggConv, "fuse_layers", drop_branches)
    with pytest.raises(InputError, match="outputs differ from their source's"):
        export(SHIPPED_MODEL_DIRECTORY / "penguin.pt", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["heatmap", "density", "boxes"])
@pytest.mark.parametrize("precision, max_drift", [("fp32", 0.005), ("fp16", 0.005), ("int8", 0.02)])
@pytest.mark.usefixtures("trace_once")
def test_each_family_in_each_precision_counts_as_its_checkpoint(
    run_cli, train_model, labelled_directory, count_validation_images, tmp_path, family, precision, max_drift
):
    source = train_model(family)
    path = tmp_path / "model.onnx"
    options = ("--precision", precision, "--data", labelled_directory, "--out", path)
    status, _, error = run_cli("export", source.checkpoint, *options)
    assert status == 0 and f"{precision.upper()} counts" in error
    proto = onnx.load(path)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.op_type for node in proto.graph.node} <= TENSORRT_OPERATORS
    kernels = [tensor for tensor in proto.graph.initializer if len(tensor.dims) == 4 and tensor.dims[0] > 4]
    assert KERNEL_TYPES[precision] in {kernel.data_type for kernel in kernels}

    summary = count_validation_images(path)
    assert summary.precision == precision
    assert summary.detections == pytest.approx(count_validation_images(source.model).detections, rel=max_drift + 0.005)


@pytest.mark.slow
def test_reductions_and_decoding_stay_fp32(train_model):
    proto = load_model(train_model("boxes").model).convert_if_validated("fp16").proto
    graph = onnx.shape_inference.infer_shapes(proto).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}

    def get_output_types(operator):
        return {types[node.output[0]] for node in graph.node if node.op_type == operator}

    assert get_output_types("Conv") == {TensorProto.FLOAT16}
    assert get_output_types("LayerNormalization") == get_output_types("ReduceMean") == {TensorProto.FLOAT}
    assert types["output"] == TensorProto.FLOAT


def test_fp16_emulation_rounds_intermediate_results(colony):
    model = load_model("penguin").convert_if_validated("fp16")
    tiles = colony[0][None, 200:248, 300:348].copy()
    expected = ReferenceEvaluator(model.proto).run(None, {"pixels": tiles})[0]
    emulated = open_exact_backend(model).infer(tiles)
    unrounded = open_backend(model, "onnxruntime").infer(tiles)
    assert np.abs(emulated - expected).max() < 0.05
    assert np.array_equal(emulated, emulated.astype(np.float16))
    assert np.mean(emulated != unrounded.astype(np.float16)) > 0.1  # differs from rounding only the output


def test_samples_need_no_labels_and_do_not_change_the_fp32_threshold(colony, tmp_path):
    info = export("penguin", tmp_path / "model.onnx", data=write_image(tmp_path / "in/a.jpg", colony[0]).parent)
    shipped = load_model("penguin").info
    assert info.thresholds["fp32"] == shipped.thresholds["fp32"] and info.int8_ranges != shipped.int8_ranges
    with pytest.raises(InputError, match="finds no animal in these images"):
        export("penguin", tmp_path / "model.onnx", precision="int8", data=write_image(tmp_path / "empty/a.jpg").parent)
    assert export("penguin", tmp_path / "model.onnx", data=tmp_path / "empty") == shipped


def test_int8_that_fails_parity_is_rejected_or_omitted(labelled_directory, tmp_path, monkeypatch):
    def measure_clipping_ranges(proto, tiles):
        return dict.fromkeys(calibration.list_quantizable_tensors(proto.graph), (0, 0.01))

    monkeypatch.setattr(calibration, "measure_activation_ranges", measure_clipping_ranges)
    with pytest.raises(InputError, match=r"limit 2\.0%.*nothing was written"):
        export("penguin", tmp_path / "int8.onnx", precision="int8", data=labelled_directory)
    export("penguin", tmp_path / "model.onnx", data=labelled_directory)
    assert open_backend(load_model(tmp_path / "model.onnx"), "cpu").precision == "fp32"
    with pytest.raises(InputError, match="no INT8 ranges that passed parity"):
        export(tmp_path / "model.onnx", tmp_path / "int8.onnx", precision="int8")
    assert [path.name for path in tmp_path.glob("*.onnx*")] == ["model.onnx"]


def test_model_that_overflows_in_fp16_never_runs_in_fp16(labelled_directory, tmp_path):
    model = load_model("penguin")
    stem, next_conv = [node for node in model.proto.graph.node if node.op_type == "Conv"][:2]
    factors = {stem.input[1]: 2.0**16, stem.input[2]: 2.0**16, next_conv.input[1]: 2.0**-16}  # they cancel in FP32
    for tensor in model.proto.graph.initializer:
        if tensor.name in factors:
            scaled = numpy_helper.to_array(tensor) * np.float32(factors[tensor.name])
            tensor.CopyFrom(numpy_helper.from_array(scaled, tensor.name))
    model.save(tmp_path / "scaled.onnx")
    with pytest.raises(InputError, match="FP16"):
        export(tmp_path / "scaled.onnx", tmp_path / "fp16.onnx", precision="fp16", data=labelled_directory)
    assert "fp16" not in export(tmp_path / "scaled.onnx", tmp_path / "fp32.onnx", data=labelled_directory).thresholds
