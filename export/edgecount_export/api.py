"""`export`: from a checkpoint or an ONNX model to a file that has passed a parity check against its source."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from edgecount import inference
from edgecount.datasets import LabelledImage
from edgecount.inference import (
    ENGINE_SUFFIXES,
    Backend,
    Model,
    ModelInfo,
    Precision,
    ProposalStage,
    load_model,
    resolve_model_path,
)
from edgecount.options import ExportOptions, accept_options
from edgecount.utils import SILENT_PROGRESS, InputError, Progress, check_outputs, record_outputs
from edgecount_export.calibration import add_precision, add_valid_precisions, replace_thresholds
from edgecount_export.parity import (
    check_count_parity,
    check_tensor_parity,
    find_sample_images,
    open_exact_backend,
    pseudo_label_images,
    sample_tiles,
)
from edgecount_export.proposal import attach_proposal, calibrate_proposal


@accept_options(ExportOptions)
def export(options: ExportOptions, *, progress: Progress = SILENT_PROGRESS) -> ModelInfo:
    """Write a re-parameterized model in one precision, or a TensorRT engine.

    The result must agree with its source: in the counts of the images in `data`, or without them in its outputs on
    noise. From an FP32 ONNX file, each backend derives its own precision.

    With `proposal`, the file has two stages, and `data` also fits the proposal threshold for recall. An exported file
    is always self-contained: it includes the weights of a pretrained encoder.

    Args:
        progress: Receives the result of each parity check.

    Returns:
        The metadata of the written model.

    Raises:
        InputError: An option or a file is invalid, or the parity check failed. Nothing is written.
    """
    path = options.out
    is_engine = options.format == "tensorrt"
    precision = options.precision or ("fp16" if is_engine else "fp32")
    if path.suffix not in (suffixes := ENGINE_SUFFIXES if is_engine else (".onnx",)):
        raise InputError(f"{path}: the name of a file in {options.format} format must end in {suffixes[0]}")
    output_names = [path.name, f"{path.name}.json"] if is_engine else [path.name]
    input_paths = [resolve_model_path(file) for file in (options.file, options.proposal) if file]
    check_outputs(path.parent, output_names, "export", inputs=input_paths)
    if is_engine and precision == "int8":
        raise InputError("INT8 is for CPUs; TensorRT engines are FP16 or FP32")
    device = inference.CudaDevice() if is_engine else None
    images = find_sample_images(options.data) if options.data else []

    source, source_backend = _open_source(options.file, images, progress)
    if source.engine or source.info.precision not in ("fp32", precision):
        source_precision = source.info.precision.upper()
        raise InputError(f"{options.file}: is already {source_precision}; export from the FP32 model or best.pt")
    if options.proposal:
        source = attach_proposal(source, _open_source(options.proposal, images, progress)[0])
        source = calibrate_proposal(source, images, progress) if images else source
    if source.proposal:
        source_backend.proposal = ProposalStage(source.proposal.info, open_exact_backend(source.proposal))
    samples = pseudo_label_images(source_backend, source.info, images)
    if options.data and not any(len(image.labels) for image in samples):
        message = f"{options.data}: the model finds no animal in these images"
        if precision == "int8":
            raise InputError(f"{message}, so they cannot calibrate INT8")
        progress.note(f"{message}, so parity is checked on outputs instead of counts")
        samples = []
    model = _convert_precision(source, precision, [] if is_engine else samples, progress)
    if device:
        with device.activate_context():
            model = inference.build_engine_model(device, model, progress)
    if precision != "int8":  # INT8 parity was checked when its thresholds were fitted
        with closing(open_exact_backend(model)) as backend:
            if samples:
                check_count_parity(model.info, backend, samples).require_pass(progress)
            else:
                _check_stage_outputs(source.info, source_backend, backend, images, progress)
    with record_outputs(path.parent, output_names, "export"):
        model.save(path)
    return model.info


def _check_stage_outputs(
    info: ModelInfo, source_backend: Backend, backend: Backend, images: Sequence[LabelledImage], progress: Progress
) -> None:
    tiles = sample_tiles(info, images, max_count=2)
    check_tensor_parity(info, source_backend.infer(tiles), backend, tiles).require_pass(progress)
    if (source_stage := source_backend.proposal) and backend.proposal:
        _check_stage_outputs(source_stage.info, source_stage.backend, backend.proposal.backend, images, progress)


def _open_source(file: str | Path, images: Sequence[LabelledImage], progress: Progress) -> tuple[Model, Backend]:
    """Return `file` as an ONNX model, and a backend that runs `file` itself."""
    if resolve_model_path(file).suffix != ".pt":
        model = load_model(file)
        return model, open_exact_backend(model)
    # Only a checkpoint needs torch.
    from edgecount_export.tracing import convert_checkpoint
    from edgecount_training.checkpoint import load_checkpoint
    from edgecount_training.models.base import TorchBackend

    checkpoint = load_checkpoint(file)
    return convert_checkpoint(checkpoint, str(file), images, progress), TorchBackend(checkpoint.network)


def _convert_precision(
    model: Model, precision: Precision, samples: Sequence[LabelledImage], progress: Progress
) -> Model:
    if model.info.precision != "fp32":
        return model
    if precision == "fp32":
        return add_valid_precisions(model, samples, progress) if samples else model
    if precision == "fp16":
        model = replace_thresholds(model, "fp16", model.info.thresholds["fp32"])
    elif samples:
        model, parity = add_precision(model, "int8", samples)
        parity.require_pass(progress)
    elif "int8" not in model.info.thresholds:
        raise InputError(f"{model.name}: has no INT8 ranges that passed parity; give sample images with --data")
    return model.convert_if_validated(precision)
