"""The heat map UNet and the density UNet on a pretrained timm encoder."""

from math import pi
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgecount.inference import TilingConfig
from edgecount.utils import InputError
from edgecount_training.models.base import ConvNorm, Network, NetworkContext, Targets
from edgecount_training.models.heatmap import BACKGROUND_LOGIT, OUTPUT_STRIDE, HeatmapNetwork, render_density_target
from edgecount_training.recipe import DensityUNetSpec, PretrainedHeatmapSpec

_TILE_PX = 1536


class PretrainedUNet(Network):
    """The encoder is truncated one stage below the first of `decoder_widths`."""

    mean: Tensor
    spread: Tensor  # the standard deviation of the input normalization

    def __init__(self, spec: PretrainedHeatmapSpec | DensityUNetSpec, context: NetworkContext) -> None:
        super().__init__()
        stages = tuple(range(len(spec.decoder_widths) + 1))
        is_pretrained = context.should_download and spec.pretrained
        self.encoder = create_encoder(spec.encoder, is_pretrained, features_only=True, out_indices=stages)
        strides = self.encoder.feature_info.reduction()
        if strides != (expected_strides := [OUTPUT_STRIDE << stage for stage in stages]):
            raise InputError(f"encoder {spec.encoder}: its feature strides are {strides}, expected {expected_strides}")
        self.register_buffer("mean", 255 * torch.tensor(self.encoder.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("spread", 255 * torch.tensor(self.encoder.pretrained_cfg["std"]).view(1, 3, 1, 1))

        *skip_widths, channels = self.encoder.feature_info.channels()
        self.decoder = nn.ModuleList()
        for skip_width, width in zip(reversed(skip_widths), spec.decoder_widths, strict=True):
            self.decoder.append(nn.Sequential(ConvNorm(channels + skip_width, width, 3), ConvNorm(width, width, 3)))
            channels = width
        self.head_species = nn.Conv2d(channels, context.species_count, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        *skips, x = self.encoder((pixels.float().permute(0, 3, 1, 2) - self.mean) / self.spread)
        for stage, skip in zip(self.decoder, reversed(skips), strict=True):
            x = stage(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], dim=1))
        return torch.as_tensor(self.head_species(x))  # (N, species, H / 2, W / 2)


class PretrainedHeatmapUNet(PretrainedUNet, HeatmapNetwork):
    def __init__(self, spec: PretrainedHeatmapSpec, context: NetworkContext) -> None:
        super().__init__(spec, context)
        self.configure_heatmap(spec, context.animal_px)
        align_px = OUTPUT_STRIDE << len(spec.decoder_widths)
        self.tiling = TilingConfig(tile_px=_TILE_PX, margin_px=spec.margin_px, align_px=align_px)
        nn.init.constant_(self.head_species.get_parameter("bias"), BACKGROUND_LOGIT)


class DensityUNet(PretrainedUNet):
    """The UNet of the density paper. The integral of its output is the count."""

    family = "density"
    initial_threshold = 1e-4

    def __init__(self, spec: DensityUNetSpec, context: NetworkContext) -> None:
        super().__init__(spec, context)
        self.sigma_px = max(spec.sigma * context.animal_px, 0.6 * OUTPUT_STRIDE)
        self.neighbour_count = spec.adaptive_neighbours
        # The network predicts density in units of one animal's peak, so that its outputs are near 1.
        self.peak_density = OUTPUT_STRIDE**2 / (2 * pi * self.sigma_px**2)
        tile_px = context.crop_px if spec.fixed_tile else _TILE_PX
        self.tiling = TilingConfig(tile_px=tile_px, margin_px=spec.margin_px, align_px=32, fixed=spec.fixed_tile)
        for parameter in self.head_species.parameters():
            nn.init.zeros_(parameter)  # an untrained model then counts zero instead of integrating noise

    def decode(self, output: Tensor) -> Tensor:
        return output.float().relu() * self.peak_density  # animals per cell

    def compute_loss(self, output: Tensor, targets: Targets) -> Tensor:
        density = render_density_target(targets, output.shape, OUTPUT_STRIDE, self.sigma_px, self.neighbour_count)
        return (functional.mse_loss(output.float(), density / self.peak_density) + 1e-12).sqrt()


def create_encoder(name: str, is_pretrained: bool, **options: Any) -> Any:
    """Create a timm model by name. `options` are keywords of `timm.create_model`."""
    import timm  # the import takes seconds

    # timm also accepts a hub address or a directory as the name. A checkpoint must not be able to choose either.
    if ":" in name or not timm.is_model(name):
        raise InputError(f"encoder {name}: not a timm model name")
    try:
        return timm.create_model(name, pretrained=is_pretrained, **options)
    except Exception as error:  # the hub client raises the exceptions of several libraries
        raise InputError(
            f"encoder {name}: its pretrained weights could not be loaded ({str(error).splitlines()[0]}). "
            "Connect to huggingface.co, or use random weights with `network: {pretrained: false}`"
        ) from None
