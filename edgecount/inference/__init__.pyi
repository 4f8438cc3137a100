from .backends.base import (
    Backend as Backend,
    GpuUnavailableError as GpuUnavailableError,
    ProposalStage as ProposalStage,
    compute_gpu_batch_size as compute_gpu_batch_size,
)
from .backends.onnxruntime import create_onnxruntime_session as create_onnxruntime_session
from .backends.selection import list_available_backends as list_available_backends, open_backend as open_backend
from .backends.tensorrt import CudaDevice as CudaDevice, build_engine_model as build_engine_model
from .encoder import compute_encoder_sha256 as compute_encoder_sha256, load_encoder_weights as load_encoder_weights
from .importers.conversion import fit_margin as fit_margin, import_graph as import_graph
from .metadata import (
    ModelFamily as ModelFamily,
    ModelInfo as ModelInfo,
    Precision as Precision,
    TilingConfig as TilingConfig,
    parse_model_info as parse_model_info,
)
from .model import (
    ENGINE_SUFFIXES as ENGINE_SUFFIXES,
    SHIPPED_MODEL_DIRECTORY as SHIPPED_MODEL_DIRECTORY,
    Model as Model,
    list_shipped_models as list_shipped_models,
    load_model as load_model,
    resolve_model_path as resolve_model_path,
)
from .packing import EncoderReference as EncoderReference
from .precision import (
    is_transformer as is_transformer,
    list_quantizable_tensors as list_quantizable_tensors,
    rebuild_model as rebuild_model,
)
