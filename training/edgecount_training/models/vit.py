"""A heat map decoder on a frozen DINOv2 vision transformer, for generalization to unseen species."""

from math import isqrt

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgecount.inference import TilingConfig, load_encoder_weights
from edgecount.utils import InputError
from edgecount_training.models.base import ConvNorm, FusableModule, NetworkContext
from edgecount_training.models.heatmap import BACKGROUND_LOGIT, HeatmapNetwork
from edgecount_training.recipe import VitHeatmapSpec

_HEAD_WIDTH = 64
_NORM_EPSILON = 1e-6
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def _get_frozen(weights: dict[str, Tensor], key: str) -> nn.Parameter:
    return nn.Parameter(weights[key].float(), requires_grad=False)


def _build_norm(weights: dict[str, Tensor], prefix: str) -> nn.LayerNorm:
    norm = nn.LayerNorm(len(weights[f"{prefix}.weight"]), _NORM_EPSILON)
    norm.weight = _get_frozen(weights, f"{prefix}.weight")
    norm.bias = _get_frozen(weights, f"{prefix}.bias")
    return norm


class LoraLinear(FusableModule):
    """LoRA: a frozen linear layer plus a trainable low-rank update, which is initially zero."""

    def __init__(self, weights: dict[str, Tensor], prefix: str, rank: int) -> None:
        super().__init__()
        out_features, in_features = weights[f"{prefix}.weight"].shape
        self.linear = nn.Linear(in_features, out_features, device="meta")
        self.linear.weight = _get_frozen(weights, f"{prefix}.weight")
        self.linear.bias = _get_frozen(weights, f"{prefix}.bias")
        self.down = nn.Parameter(torch.randn(rank, in_features) / in_features**0.5, requires_grad=rank > 0)
        self.up = nn.Parameter(torch.zeros(out_features, rank), requires_grad=rank > 0)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:  # fewer passes over the activations
            return functional.linear(x, self.linear.weight + self.up @ self.down, self.linear.bias)
        return torch.as_tensor(self.linear(x) + x @ self.down.T @ self.up.T)  # no gradient for the full matrix

    def fuse_layers(self) -> nn.Module:
        return MergedLinear(self.linear.weight + self.up.float() @ self.down.float(), self.linear.bias)


class MergedLinear(nn.Module):
    """A linear layer with an (in, out) matrix. The exporter would transpose and rename that of `nn.Linear`."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.T.contiguous())
        self.bias = nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class TransformerBlock(nn.Module):
    def __init__(self, weights: dict[str, Tensor], prefix: str, lora_rank: int) -> None:
        super().__init__()
        self.norm1 = _build_norm(weights, f"{prefix}.norm1")
        self.query = LoraLinear(weights, f"{prefix}.attention.attention.query", lora_rank)
        self.key = LoraLinear(weights, f"{prefix}.attention.attention.key", lora_rank)
        self.value = LoraLinear(weights, f"{prefix}.attention.attention.value", lora_rank)
        self.projection = LoraLinear(weights, f"{prefix}.attention.output.dense", lora_rank)
        self.scale1 = _get_frozen(weights, f"{prefix}.layer_scale1.lambda1")
        self.norm2 = _build_norm(weights, f"{prefix}.norm2")
        self.fc1 = LoraLinear(weights, f"{prefix}.mlp.fc1", lora_rank)
        self.fc2 = LoraLinear(weights, f"{prefix}.mlp.fc2", lora_rank)
        self.scale2 = _get_frozen(weights, f"{prefix}.layer_scale2.lambda1")
        self.width = len(self.scale1)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm1(x)
        head_shape = x.shape[0], -1, self.width // _HEAD_WIDTH, _HEAD_WIDTH
        query, key, value = (
            layer(normalized).reshape(head_shape).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, scale=_HEAD_WIDTH**-0.5)
        x = x + self.scale1 * self.projection(attended.transpose(1, 2).reshape(x.shape[0], -1, self.width))
        return torch.as_tensor(x + self.scale2 * self.fc2(functional.gelu(self.fc1(self.norm2(x)))))


class Dinov2Encoder(nn.Module):
    """DINOv2, from the hub's tensors. timm's interpolates the position table, which prevents dynamic tile sizes.

    A tile takes the centre of that table instead, so it can have any size up to the table's.
    """

    def __init__(self, spec: VitHeatmapSpec) -> None:
        super().__init__()
        weights = {key: torch.from_numpy(array) for key, array in load_encoder_weights(spec.encoder).items()}
        if f"encoder.layer.{max(spec.blocks) - 1}.norm1.weight" not in weights:
            raise InputError(f"network.blocks = {spec.blocks}: {spec.encoder} has no DINOv2 block {max(spec.blocks)}")
        self.block_numbers = spec.blocks
        self.patch_weight = _get_frozen(weights, "embeddings.patch_embeddings.projection.weight")
        self.patch_bias = _get_frozen(weights, "embeddings.patch_embeddings.projection.bias")
        self.class_token = _get_frozen(weights, "embeddings.cls_token")
        self.positions = _get_frozen(weights, "embeddings.position_embeddings")
        self.blocks = nn.ModuleList(
            TransformerBlock(weights, f"encoder.layer.{index}", spec.lora_rank) for index in range(max(spec.blocks))
        )
        self.norm = _build_norm(weights, "layernorm")
        self.width, _, self.patch_px, _ = self.patch_weight.shape
        self.table_side = isqrt(self.positions.shape[1] - 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the normalized tokens of the selected blocks, concatenated to (N, channels, rows, columns)."""
        x = functional.conv2d(x, self.patch_weight, self.patch_bias, self.patch_px).permute(0, 2, 3, 1)
        tile_count, row_count, column_count, _ = x.shape
        top = (self.table_side - row_count) // 2
        left = (self.table_side - column_count) // 2
        # Every operation on a pretrained tensor has a dynamic operand, so that the exporter does not fold the tensor.
        rows = torch.arange(row_count, device=x.device) + top
        columns = torch.arange(column_count, device=x.device) + left
        indices = (1 + self.table_side * rows[:, None] + columns).flatten()
        x = torch.cat([self.class_token.expand(tile_count, 1, self.width), x.flatten(1, 2)], dim=1)
        x = x + self.positions.index_select(1, torch.cat([indices.new_zeros(1), indices]))
        features = []
        for number, block in enumerate(self.blocks, 1):
            x = block(x)
            if number in self.block_numbers:
                features.append(self.norm(x[:, 1:]))
        return torch.cat(features, dim=2).reshape(tile_count, row_count, column_count, -1).permute(0, 3, 1, 2)


class VitHeatmap(HeatmapNetwork):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: VitHeatmapSpec, context: NetworkContext) -> None:
        super().__init__()
        self.encoder = Dinov2Encoder(spec)
        self.register_buffer("mean", 255 * torch.tensor(_IMAGENET_MEAN).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(_IMAGENET_STD).view(1, 3, 1, 1))

        widths = spec.decoder_widths
        self.decoder = nn.Sequential(ConvNorm(len(spec.blocks) * self.encoder.width, widths[0]))
        for index, width in enumerate(widths):
            if index:
                self.decoder.extend([ConvNorm(widths[index - 1], 4 * width), nn.PixelShuffle(2)])
            self.decoder.append(ConvNorm(width, width, 3))
        self.head_species = nn.Conv2d(widths[-1], context.species_count, 1)
        nn.init.constant_(self.head_species.get_parameter("bias"), BACKGROUND_LOGIT)

        patch_px = self.encoder.patch_px
        if context.crop_px > (max_px := patch_px * self.encoder.table_side):
            raise InputError(f"crops.size_px = {context.crop_px}: {spec.encoder} accepts at most {max_px}")
        self.stride = patch_px / 2 ** (len(widths) - 1)
        self.configure_heatmap(spec, context.animal_px)
        self.tiling = TilingConfig(tile_px=context.crop_px, margin_px=spec.margin_px, align_px=patch_px)

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std
        return torch.as_tensor(self.head_species(self.decoder(self.encoder(x))))
