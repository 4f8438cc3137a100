"""The `unet-fast` network: only 3×3 convolutions and ReLUs, which reach a CPU's peak throughput in INT8."""

from itertools import pairwise
from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from edgecount.inference import TilingConfig
from edgecount.utils import InputError
from edgecount_training.models.base import ConvNorm, FusableModule, NetworkContext
from edgecount_training.models.heatmap import BACKGROUND_LOGIT, HeatmapNetwork
from edgecount_training.recipe import HeatmapUNetSpec

_TILE_PX = 3840  # a 4K frame is one tile, so no margin is computed twice and no tile is copied


class RepVggConv(FusableModule):
    """RepVGG-style 3×3, 1×1 and identity branches, with one batch normalization for their sum.

    The branches are summed as kernels, not as feature maps, so training computes only one convolution.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.dense = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.point = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        has_identity = in_channels == out_channels and stride == 1
        self.identity = nn.Parameter(torch.full((out_channels,), 0.5)) if has_identity else None
        self.norm = nn.BatchNorm2d(out_channels)

    def _sum_kernels(self) -> Tensor:
        centre = self.point.weight / 2
        if self.identity is not None:
            centre = centre + torch.diag(self.identity)[:, :, None, None]
        return self.dense.weight + functional.pad(centre, (1, 1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.norm(functional.conv2d(x, self._sum_kernels(), None, self.dense.stride, 1)))

    def fuse_layers(self) -> nn.Module:
        self.dense.weight.copy_(self._sum_kernels())
        return nn.Sequential(fuse_conv_bn_eval(self.dense, self.norm), nn.ReLU())


class FastUNet(HeatmapNetwork):
    def __init__(self, spec: HeatmapUNetSpec, context: NetworkContext) -> None:
        super().__init__()
        widths = spec.widths
        if len(spec.encoder_convs) != len(widths) or len(spec.decoder_convs) >= len(widths):
            raise InputError(f"recipe: network.encoder_convs needs {len(widths)} values, and decoder_convs fewer")
        self.output_level = len(widths) - 1 - len(spec.decoder_convs)  # the level at which the decoder ends
        self.upscale_factor = 2 << self.output_level  # from that level to the heat map
        self.configure_heatmap(spec, context.animal_px)
        self.tiling = _compute_exact_tiling(spec)

        # A 4×4 convolution of stride 4. Four adjacent pixels are taken as 12 channels, because 3 channels would leave
        # most SIMD lanes unused.
        self.stem = ConvNorm(12, widths[0])
        self.stem.conv = nn.Conv2d(12, widths[0], (4, 1), (4, 1), bias=False)

        def build_convs(width: int, count: int) -> list[nn.Module]:
            return [RepVggConv(width, width) for _ in range(count)]

        self.encoder = nn.ModuleList([nn.Sequential(*build_convs(widths[0], spec.encoder_convs[0]))])
        self.lateral = nn.ModuleList()
        self.decoder = nn.ModuleList()
        for level, (width, next_width) in enumerate(pairwise(widths)):
            downsample = RepVggConv(width, next_width, stride=2)
            self.encoder.append(nn.Sequential(downsample, *build_convs(next_width, spec.encoder_convs[level + 1])))
            if level >= self.output_level:
                self.lateral.append(ConvNorm(next_width, width))
                self.decoder.append(nn.Sequential(*build_convs(width, spec.decoder_convs[level - self.output_level])))
        subpixel_count = self.upscale_factor**2
        self.head_species = nn.Conv2d(widths[self.output_level], context.species_count * subpixel_count, 1)
        with torch.no_grad():
            # ICNR initialization: checkerboard artifacts of the pixel shuffle would split a large animal's peak.
            weight = self.head_species.weight
            weight.copy_(weight[::subpixel_count].repeat_interleave(subpixel_count, dim=0))
            self.head_species.get_parameter("bias").fill_(BACKGROUND_LOGIT)

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.float()  # first, because Cast is the only TensorRT layer that accepts uint8
        packed = pixels.reshape(pixels.shape[0], pixels.shape[1], -1, 12)
        # The square root increases the contrast of dark tones, such as birds on rock.
        x = self.stem(packed.sqrt().permute(0, 3, 1, 2))
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        for level in reversed(range(len(self.decoder))):
            upsampled = functional.interpolate(self.lateral[level](x), scale_factor=2.0)
            x = self.decoder[level](skips[self.output_level + level] + upsampled)
        return functional.pixel_shuffle(self.head_species(x), self.upscale_factor)


def _compute_exact_tiling(spec: HeatmapUNetSpec) -> TilingConfig:
    """Return a tiling whose margin covers the receptive field, so that tile borders change no output."""
    radius = 1  # in cells of the current stride; smoothing and peak extraction read the neighbouring cells
    for conv_count in spec.decoder_convs:
        radius = ceil((radius + conv_count) / 2)
    for conv_count in reversed(spec.encoder_convs[1:]):
        radius = 2 * (radius + conv_count) + 1
    align_px = 2 << len(spec.widths)
    margin_px = ceil(4 * (radius + spec.encoder_convs[0]) / align_px) * align_px
    return TilingConfig(tile_px=_TILE_PX, margin_px=margin_px, align_px=align_px)
