"""Selection of a backend. A runtime is imported only when its backend is opened."""

import logging
import platform
from dataclasses import replace
from importlib.metadata import distributions
from importlib.util import find_spec

from edgecount.inference.backends.base import Backend, GpuUnavailableError, ProposalStage
from edgecount.inference.model import Model
from edgecount.inference.precision import is_transformer
from edgecount.utils import SILENT_PROGRESS, InputError, Progress

logger = logging.getLogger(__name__)

GPU_BACKENDS = ("tensorrt", "cuda")


def list_available_backends() -> list[str]:
    """Return the names of the installed backends, fastest first."""
    installations = {
        "tensorrt": find_spec("tensorrt"),
        "cuda": any(distributions(name="onnxruntime-gpu")),
        "openvino": find_spec("openvino"),
        "onnxruntime": True,
    }
    return [name for name, installation in installations.items() if installation]


def open_backend(model: Model, name: str = "auto", progress: Progress = SILENT_PROGRESS) -> Backend:
    """Load `model` into a backend, which the caller must close.

    Args:
        name: A backend's name, `auto` for the fastest that runs, or `cpu` for the fastest without a GPU.
        progress: Is told of engine builds, and of a fallback from the GPU, which `Backend.notes` also records.

    Raises:
        InputError: The named backend is not installed, or cannot run this model on this machine.
    """
    available_names = list_available_backends()
    if model.engine and ("tensorrt" not in available_names or name not in ("auto", "tensorrt")):
        raise InputError(f"{model.name}: an engine runs only on TensorRT; use the .onnx file that it was built from")
    if name not in (choices := ("auto", "cpu", *available_names)):
        raise InputError(f"no backend named {name!r} is installed; choose from {', '.join(choices)}")
    if model.engine or name in available_names:
        return _create_backend(model, "tensorrt" if model.engine else name, progress)

    fallback_reasons = []
    if name == "auto" and "tegra" in platform.release() and "tensorrt" not in available_names:
        fallback_reasons.append("This is a Jetson, but TensorRT is not installed for this Python; see docs/export.md")
    for candidate in available_names:
        if name == "auto" or candidate not in GPU_BACKENDS:
            try:
                backend = _create_backend(model, candidate, progress, is_automatic=True)
                break
            except GpuUnavailableError as error:
                fallback_reasons.append(str(error))
    backend.notes += tuple(f"{reason}. Running on {backend.name} instead" for reason in fallback_reasons)
    for note in backend.notes:
        progress.note(note)
    return backend


def _create_backend(model: Model, name: str, progress: Progress, is_automatic: bool = False) -> Backend:
    if model.proposal:
        proposal_backend = _create_backend(model.proposal, name, progress, is_automatic)
        try:
            backend = _create_backend(replace(model, proposal=None), name, progress, is_automatic)
        except BaseException:
            proposal_backend.close()
            raise
        backend.proposal = ProposalStage(model.proposal.info, proposal_backend)
        return backend
    if is_automatic and name == "openvino" and is_transformer(model.proto.graph):
        name = "onnxruntime"  # it loads a transformer in half the time, and has the faster INT8 matrix product
    logger.info("Opening model %s on backend %s", model.name, name)
    if name == "tensorrt":
        from edgecount.inference.backends.tensorrt import TensorRtBackend

        return TensorRtBackend(model, progress)
    if name == "openvino":
        from edgecount.inference.backends.openvino import OpenVinoBackend

        return OpenVinoBackend(model)
    from edgecount.inference.backends.onnxruntime import CudaBackend, OnnxRuntimeBackend

    return CudaBackend(model) if name == "cuda" else OnnxRuntimeBackend(model)
