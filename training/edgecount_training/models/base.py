"""The interface between a network and the training loop or export, and the shared layers.

The attribute names of submodules, parameters and buffers are a stored format in every network. They are the keys of
a checkpoint's weights, and the ONNX tensor names that key `int8_ranges` derive from them. Do not rename them.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from edgecount.inference import Backend, ModelFamily, TilingConfig, compute_gpu_batch_size

_MIN_VISIBLE_FRACTION = 0.3


@dataclass(frozen=True)
class Targets:
    """The labels of a batch, in the pixel coordinates of their crops. A centre may be slightly outside its crop."""

    batch_index: Tensor  # (N,)
    species: Tensor  # (N,)
    xy: Tensor  # (N, 2)
    wh: Tensor  # (N, 2)

    def __getitem__(self, index: Tensor) -> "Targets":
        return Targets(self.batch_index[index], self.species[index], self.xy[index], self.wh[index])

    def clip_to_crop(self, crop_px: int) -> "Targets":
        """Clip the boxes to the crop, as an annotator would draw them, and drop those that are mostly outside."""
        min_xy = (self.xy - self.wh / 2).clamp(0, crop_px)
        max_xy = (self.xy + self.wh / 2).clamp(0, crop_px)
        clipped = Targets(self.batch_index, self.species, (min_xy + max_xy) / 2, max_xy - min_xy)
        return clipped[clipped.wh.prod(dim=1) > _MIN_VISIBLE_FRACTION * self.wh.prod(dim=1)]


@dataclass(frozen=True)
class NetworkContext:
    """What a network's constructor needs in addition to the `network` section of the recipe."""

    species_count: int
    animal_px: float  # at the network's input scale
    crop_px: int
    should_download: bool  # False if a checkpoint is about to replace the pretrained weights


class Network(nn.Module, ABC):
    """Constructed from a spec and a `NetworkContext`. `forward` takes uint8 RGB pixels of shape (N, H, W, 3).

    The names of the output layers start with `head`. Those that start with `head_species` have one equal block of
    output channels per species.
    """

    family: ClassVar[ModelFamily]
    initial_threshold: ClassVar[float] = 0.5  # until the first validation fits one
    tiling: TilingConfig

    @abstractmethod
    def compute_loss(self, output: Any, targets: Targets) -> Tensor: ...

    def decode(self, output: Any) -> Tensor:
        """Convert the output of `forward` to the input of the runtime's decoder for this family."""
        return torch.as_tensor(output)

    def fit_priors(self, label_wh: Any) -> None:
        """Adapt to the (N, 2) array of training box sizes, at the input scale, before the first step."""


class FusableModule(nn.Module, ABC):
    """A block that trains with branches or batch normalization, and is re-parameterized to one layer for inference."""

    @abstractmethod
    def fuse_layers(self) -> nn.Module:
        """Return the equivalent plain module. This may modify the block's weights."""


class ConvNorm(FusableModule):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, activation: Any = nn.ReLU
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.activation(self.norm(self.conv(x))))

    def fuse_layers(self) -> nn.Sequential:
        return nn.Sequential(fuse_conv_bn_eval(self.conv, self.norm), self.activation)


class InferenceNetwork(nn.Module):
    """A re-parameterized copy of a network, from pixels to the input of the runtime's decoder."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).eval()
        with torch.no_grad():
            _fuse_children(self.network)
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network.decode(self.network(pixels))


def _fuse_children(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, FusableModule):
            setattr(module, name, child.fuse_layers())
        else:
            _fuse_children(child)


class TorchBackend(Backend):
    """A network as an inference backend, so that validation and export use the `Detector` that `count` uses."""

    name = "torch"
    precision = "fp32"
    worker_count = 1

    def __init__(self, network: Network, use_bf16: bool = False) -> None:
        self._device = next(network.parameters()).device
        self._use_bf16 = use_bf16
        self._network = InferenceNetwork(network)
        self.max_batch_size = compute_gpu_batch_size(network.tiling) if self._device.type == "cuda" else 1

    def infer(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        with torch.inference_mode(), torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bf16):
            return np.asarray(self._network(torch.tensor(tiles, device=self._device)).float().cpu().numpy())
