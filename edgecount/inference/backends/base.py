"""The interface that every inference runtime implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgecount.inference.metadata import ModelInfo, Precision, TilingConfig
from edgecount.utils import InputError

_MAX_GPU_BATCH_PIXELS = 11_000_000  # a 4K frame with its tile margins
_MAX_GPU_BATCH_SIZE = 8
_MAX_GPU_WINDOW_BATCH_SIZE = 32
TRANSFORMER_CPU_BATCH_PIXELS = 30_000  # about 150 tokens, which amortize the reading of the weights from memory


class Backend(ABC):
    """Runs a model's graph. Thresholding and merging are the decoder's job."""

    name: str
    precision: Precision
    worker_count: int  # the number of threads that saturates the backend
    max_batch_size = 1
    batch_pixels = 0  # a batch of small tiles may exceed `max_batch_size`, up to this total size
    notes: tuple[str, ...] = ()  # why a faster backend was not used
    proposal: ProposalStage | None = None  # the first stage of a two-stage model

    @abstractmethod
    def infer(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the graph's output for (N, H, W, 3) RGB tiles, with N at most `get_batch_size`. Thread-safe."""

    def get_batch_size(self, size_wh: tuple[int, int]) -> int:
        """Return the maximum number of tiles of this size in one batch."""
        return max(self.max_batch_size, self.batch_pixels // (size_wh[0] * size_wh[1]))

    def close(self) -> None:
        """Release the resources that garbage collection does not, in both stages."""
        if self.proposal:
            self.proposal.backend.close()


@dataclass(frozen=True)
class ProposalStage:
    info: ModelInfo
    backend: Backend


class GpuUnavailableError(InputError):
    """A GPU backend is installed, but cannot run on this machine."""


def compute_gpu_batch_size(tiling: TilingConfig) -> int:
    """Return the number of full-size tiles per batch on a GPU."""
    if not tiling.is_batched:
        return 1
    max_size = _MAX_GPU_WINDOW_BATCH_SIZE if tiling.has_windows else _MAX_GPU_BATCH_SIZE
    return min(max(1, _MAX_GPU_BATCH_PIXELS // tiling.tile_px**2), max_size)
