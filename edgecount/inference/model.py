"""Model files: an ONNX graph with embedded metadata, or a TensorRT engine with a JSON sidecar."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from pydantic_core import to_json

from edgecount.inference.metadata import (
    MODEL_FORMAT_VERSION,
    PACKED_FORMAT_VERSION,
    ModelInfo,
    Precision,
    parse_model_info,
)
from edgecount.inference.packing import EncoderReference, pack_graph, unpack_graph
from edgecount.inference.precision import convert_to_fp16, quantize_to_int8, rebuild_model
from edgecount.utils import InputError, replace_file

METADATA_KEY = "edgecount"
_ENCODER_KEY = "edgecount.encoder"
# An unused initializer holds the proposal model's file, so a runtime that ignores it runs the main graph on every tile.
_PROPOSAL_TENSOR_NAME = "edgecount.proposal"
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pl")
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
SHIPPED_MODEL_DIRECTORY = Path(__file__).parent.parent / "models"


@dataclass(frozen=True)
class TensorRtEngine:
    """A serialized engine. It runs only on the GPU model and the TensorRT version that built it."""

    plan: bytes
    gpu_name: str
    tensorrt_version: str


@dataclass(frozen=True)
class Model:
    """A graph with its metadata. The input is `pixels`, uint8 (N, H, W, 3), and the output is `output`, float32."""

    name: str
    proto: onnx.ModelProto
    info: ModelInfo
    engine: TensorRtEngine | None = None  # if set, it runs instead of `proto`
    proposal: Model | None = None  # if set, this first stage selects the windows on which the graph runs
    _file_sha256: str | None = field(default=None, init=False, repr=False)  # `replace` resets it

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        if self.engine:
            return self.engine.plan
        metadata = to_json(self.info.to_dict(), inf_nan_mode="null").decode()
        onnx.helper.set_model_props(self.proto, {METADATA_KEY: metadata})
        content = bytes(self.proto.SerializeToString())
        return content + _serialize_proposal(self.proposal.to_bytes()) if self.proposal else content

    def to_packed_bytes(
        self, encoder: EncoderReference | None = None, lora_factors: Mapping[str, NDArray[Any]] | None = None
    ) -> bytes:
        """Return the content of a small file for this FP32 model, without the encoder's tensors. See `pack_graph`."""
        proto = pack_graph(self.proto, encoder, lora_factors or {})
        info = self.info.model_copy(update={"format_version": PACKED_FORMAT_VERSION})
        content = Model(self.name, proto, info).to_bytes()
        if encoder:
            entry = onnx.StringStringEntryProto(key=_ENCODER_KEY, value=encoder.model_dump_json())
            content += onnx.ModelProto(metadata_props=[entry]).SerializeToString()
        return content + _serialize_proposal(self.proposal.to_packed_bytes()) if self.proposal else content

    @property
    def sha256(self) -> str:
        """The hex digest of the model's file."""
        return self._file_sha256 or hashlib.sha256(self.to_bytes()).hexdigest()

    def save(self, path: Path) -> None:
        """Write the model atomically. An engine's metadata goes to `{path}.json`, so that `trtexec` can open `path`."""
        with replace_file(path) as file:
            file.write(self.to_bytes())
        if self.engine:
            with replace_file(Path(f"{path}.json")) as file:
                file.write(json.dumps(self._build_sidecar(), indent=2).encode())

    def _build_sidecar(self) -> dict[str, Any]:
        assert self.engine
        sidecar = {
            "sha256": self.sha256,
            "gpu": self.engine.gpu_name,
            "tensorrt": self.engine.tensorrt_version,
            "model": self.info.to_dict(),
        }
        if self.proposal:
            plan = base64.b64encode(self.proposal.to_bytes()).decode()
            return {**sidecar, "proposal": {**self.proposal._build_sidecar(), "plan": plan}}
        return sidecar

    def select_output(self, tensor_name: str) -> Model:
        """Return a one-stage model without derived precisions, whose `output` is an intermediate tensor of this graph.

        Raises:
            InputError: The graph has no such tensor.
        """
        required_names = {tensor_name}
        nodes = []
        for node in reversed(self.proto.graph.node):
            if required_names.intersection(node.output):
                required_names.update(node.input)
                nodes.append(node)
        if not nodes:
            raise InputError(f"{self.name}: the graph has no tensor named {tensor_name}")
        nodes = [*reversed(nodes), onnx.helper.make_node("Identity", [tensor_name], ["output"])]
        proto = rebuild_model(self.proto, nodes, self.proto.graph.initializer)
        proto.graph.output[0].type.tensor_type.ClearField("shape")
        thresholds = {self.info.precision: self.info.thresholds[self.info.precision]}
        return Model(self.name, proto, self.info).replace_info(thresholds=thresholds, int8_ranges={})

    def replace_info(self, **changes: Any) -> Model:
        """Return a copy with these `ModelInfo` fields replaced, without validation."""
        return replace(self, info=self.info.model_copy(update=changes))

    def convert_if_validated(self, precision: Precision) -> Model:
        """Convert an FP32 graph to `precision` if that precision passed the parity check. Otherwise return `self`."""
        if self.engine or self.info.precision != "fp32" or precision == "fp32" or precision not in self.info.thresholds:
            return self
        is_fp16 = precision == "fp16"
        proto = convert_to_fp16(self.proto) if is_fp16 else quantize_to_int8(self.proto, self.info.int8_ranges)
        return replace(self, proto=proto).replace_info(precision=precision, int8_ranges={})


def _serialize_proposal(content: bytes) -> bytes:
    """Return the bytes to append to a main model's file. Protobuf merges concatenated messages, which avoids a copy."""
    tensor = onnx.helper.make_tensor(_PROPOSAL_TENSOR_NAME, onnx.TensorProto.UINT8, [len(content)], content, raw=True)
    return bytes(onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString())


def list_shipped_models() -> list[str]:
    """Return the names of the models in the package, sorted."""
    return sorted(path.stem for path in SHIPPED_MODEL_DIRECTORY.glob("*.onnx"))


def resolve_model_path(model: str | Path, suffix: str = ".onnx") -> Path:
    """Return the file for a path, or for a shipped model's name and `suffix`.

    Raises:
        InputError: There is none, or it is another framework's checkpoint. The message then has its export command.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a path or the name of a shipped model, not {type(model).__name__}")
    if Path(model).is_file():
        if Path(model).suffix.lower() in _CHECKPOINT_SUFFIXES:
            from edgecount.inference.importers.checkpoints import reject_foreign_checkpoint

            reject_foreign_checkpoint(Path(model))
        return Path(model)
    if str(model) in list_shipped_models():
        return SHIPPED_MODEL_DIRECTORY / f"{model}{suffix}"
    raise InputError(f"{model}: no such model file; the shipped models are {', '.join(list_shipped_models())}")


def load_model(model: str | Path) -> Model:
    """Load an exported ONNX model or TensorRT engine by path, or a shipped model by name.

    A third-party ONNX detector that names its classes is converted in memory; see `importers`.

    Raises:
        InputError: The file is missing, damaged, a training checkpoint, of a newer format, or of no supported kind.
            Or the model refers to a pretrained encoder that is not available.
    """
    path = resolve_model_path(model)
    if path.suffix == ".pt":
        raise InputError(f"{path}: a checkpoint, not a model; run `edgecount export {path} --out model.onnx`")
    if path.suffix in ENGINE_SUFFIXES:
        return _load_engine_model(path)
    return _parse_onnx_model(str(model), path.read_bytes(), path)


def _parse_onnx_model(name: str, content: bytes, path: Path) -> Model:
    try:
        proto = onnx.load_model_from_string(content)
        properties = {entry.key: entry.value for entry in proto.metadata_props}
        if METADATA_KEY not in properties and proto.graph.node:
            from edgecount.inference.importers.conversion import import_graph

            imported = import_graph(proto, path)
            return Model(name, imported.proto, imported.info)
        metadata = json.loads(properties[METADATA_KEY])
        encoder = EncoderReference.model_validate_json(properties[_ENCODER_KEY]) if _ENCODER_KEY in properties else None
    except InputError:
        raise
    except (DecodeError, KeyError, ValueError):
        raise InputError(f"{path}: not a model that edgecount exported, or a damaged one") from None
    info = parse_model_info(metadata, path)
    proposal = None
    for index, tensor in enumerate(proto.graph.initializer):
        if tensor.name == _PROPOSAL_TENSOR_NAME:
            proposal = _parse_onnx_model(f"{name} (proposal stage)", tensor.raw_data, path)
            del proto.graph.initializer[index]
            break
    is_packed = info.format_version == PACKED_FORMAT_VERSION
    if is_packed:
        unpack_graph(proto, encoder)
        info = info.model_copy(update={"format_version": MODEL_FORMAT_VERSION})
    model = Model(name, proto, info, proposal=proposal)
    if is_packed or proposal:  # the rounding of a LoRA merge depends on the machine, and serializing is slow
        object.__setattr__(model, "_file_sha256", hashlib.sha256(content).hexdigest())
    return model


def _load_engine_model(path: Path) -> Model:
    try:
        return _parse_engine_model(path.read_bytes(), json.loads(Path(f"{path}.json").read_bytes()), path)
    except InputError:
        raise
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        raise InputError(f"{path}: needs the {path.name}.json that `edgecount export` wrote beside it") from None


def _parse_engine_model(plan: bytes, sidecar: dict[str, Any], path: Path) -> Model:
    engine = TensorRtEngine(plan, sidecar["gpu"], sidecar["tensorrt"])
    proposal = None
    if "proposal" in sidecar:
        proposal = _parse_engine_model(base64.b64decode(sidecar["proposal"]["plan"]), sidecar["proposal"], path)
    model = Model(str(path), onnx.ModelProto(), parse_model_info(sidecar["model"], path), engine, proposal)
    if model.sha256 != sidecar["sha256"]:
        raise InputError(f"{path}: damaged, or not the engine that {path.name}.json describes; export it again")
    return model
