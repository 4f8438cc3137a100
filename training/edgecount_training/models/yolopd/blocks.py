"""YoloPd's convolutional blocks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgecount_training.models.base import ConvNorm, FusableModule


def build_conv(in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> ConvNorm:
    return ConvNorm(in_channels, out_channels, kernel_size, stride, nn.SiLU)


class Downsample(nn.Module):
    """MAConv: a strided convolution in parallel with max and average pooling. Without the average it is AConv."""

    def __init__(self, in_channels: int, out_channels: int, has_average: bool) -> None:
        super().__init__()
        width = out_channels // 2
        self.has_average = has_average
        self.pooled = build_conv(in_channels * (2 if has_average else 1), width)
        self.strided = nn.Sequential(build_conv(in_channels, width), build_conv(width, width, 3, 2))

    def forward(self, x: Tensor) -> Tensor:
        pooled = functional.max_pool2d(x, 2)
        if self.has_average:
            pooled = torch.cat([pooled, functional.avg_pool2d(x, 2)], dim=1)
        return torch.cat([self.pooled(pooled), self.strided(x)], dim=1)


class Bottleneck(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        width = max(8, channels // 4)
        projection = ConvNorm(width, channels, activation=nn.Identity)
        nn.init.constant_(projection.norm.weight, 0.1)  # a deep stack is initially close to the identity
        self.body = nn.Sequential(build_conv(channels, width), build_conv(width, width, 3), projection)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.as_tensor(self.body(x))


class Cbam(nn.Module):
    """Convolutional block attention module: channel attention, then spatial attention."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = max(4, channels // 16)
        self.channel = nn.Sequential(nn.Linear(channels, width), nn.ReLU(), nn.Linear(width, channels))
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def compute_channel_weights(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.channel(x.mean(dim=(2, 3))) + self.channel(x.amax(dim=(2, 3))))[:, :, None, None]

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.compute_channel_weights(x)
        pooled = torch.cat([x.mean(dim=1, keepdim=True), x.amax(dim=1, keepdim=True)], dim=1)
        return torch.mul(x, self.spatial(pooled).sigmoid())


class LocalCbam(Cbam):
    """CBAM whose channel attention pools 3×3 blocks of `block_size` cells instead of the whole tile."""

    def __init__(self, channels: int, block_size: int) -> None:
        super().__init__(channels)
        self.block_size = block_size

    def compute_channel_weights(self, x: Tensor) -> Tensor:
        mean = functional.avg_pool2d(functional.avg_pool2d(x, self.block_size), 3, 1, 1, count_include_pad=False)
        maximum = functional.max_pool2d(functional.max_pool2d(x, self.block_size), 3, 1, 1)
        logits = self.channel(mean.permute(0, 2, 3, 1)) + self.channel(maximum.permute(0, 2, 3, 1))
        return functional.interpolate(logits.sigmoid().permute(0, 3, 1, 2), scale_factor=float(self.block_size))


class Elan(nn.Module):
    """Efficient layer aggregation: two entry convolutions and each stage of a chain, concatenated and fused.

    `channels` is (input, entry convolution, output). Depending on `stages`, it is the paper's ELAN, BELAN or TBELAN.
    With a `build_attention`, which takes a channel count, it is an AELAN.
    """

    def __init__(
        self,
        channels: Sequence[int],
        stages: Sequence[nn.Module],
        stage_channels: int,
        build_attention: Callable[[int], nn.Module] = nn.Identity,
    ) -> None:
        super().__init__()
        in_channels, entry_channels, out_channels = channels
        self.bypass = build_conv(in_channels, entry_channels)
        self.entry = build_conv(in_channels, entry_channels)
        self.stages = nn.ModuleList(stages)
        self.attend_bypass = build_attention(entry_channels)
        self.attend_last = build_attention(stage_channels)
        self.fuse = build_conv(2 * entry_channels + len(stages) * stage_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        branches = [self.attend_bypass(self.bypass(x)), self.entry(x)]
        for stage in self.stages:
            branches.append(stage(branches[-1]))
        return torch.as_tensor(self.fuse(torch.cat([*branches[:-1], self.attend_last(branches[-1])], dim=1)))


class SppCspc(nn.Module):
    """Spatial pyramid pooling: three successive max poolings over `pool_size` cells, in parallel with a bypass."""

    def __init__(self, in_channels: int, channels: int, pool_size: int) -> None:
        super().__init__()
        self.pool_size = pool_size
        self.bypass = build_conv(in_channels, channels)
        self.before = nn.Sequential(
            build_conv(in_channels, channels), build_conv(channels, channels, 3), build_conv(channels, channels)
        )
        self.after = nn.Sequential(build_conv(4 * channels, channels), build_conv(channels, channels, 3))
        self.fuse = build_conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.before(x)]
        for _ in range(3):
            levels.append(functional.max_pool2d(levels[-1], self.pool_size, 1, self.pool_size // 2))
        return torch.as_tensor(self.fuse(torch.cat([self.after(torch.cat(levels, dim=1)), self.bypass(x)], dim=1)))


class RepConv(FusableModule):
    """A 3×3 and a 1×1 branch, each with batch normalization. The width changes, so there is no identity branch."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.dense = ConvNorm(in_channels, out_channels, 3, activation=nn.Identity)
        self.point = ConvNorm(in_channels, out_channels, 1, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.dense(x) + self.point(x))

    def fuse_layers(self) -> nn.Module:
        dense = self.dense.fuse_layers()[0]
        point = self.point.fuse_layers()[0]
        dense.get_parameter("weight")[:, :, 1:2, 1:2] += point.get_parameter("weight")
        dense.get_parameter("bias").add_(point.get_parameter("bias"))
        return nn.Sequential(dense, nn.SiLU())
