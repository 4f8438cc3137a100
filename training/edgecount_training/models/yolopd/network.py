"""YoloPd: the BELANet backbone, a path aggregation neck of AELANs, and a RepConv head."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgecount.inference import TilingConfig
from edgecount.utils import InputError
from edgecount_training.models.base import Network, NetworkContext, Targets
from edgecount_training.models.yolopd.blocks import (
    Bottleneck,
    Cbam,
    Downsample,
    Elan,
    LocalCbam,
    RepConv,
    SppCspc,
    build_conv,
)
from edgecount_training.models.yolopd.loss import ANCHOR_COUNT, STRIDES, compute_yolo_loss, decode_boxes, fit_anchors
from edgecount_training.models.yolopd.lsvit import WINDOW_SIZE, CyclicLSViT, LSViT
from edgecount_training.recipe import YoloPdSpec

# Stride, channels (input, entry, output), and from the paper's Table 4 the numbers of bottlenecks and LSViT blocks.
_BACKBONE_STAGES = (
    (4, (128, 64, 256), 3, 0),
    (8, (256, 128, 512), 4, 2),
    (16, (512, 256, 1024), 8, 2),
    (32, (1024, 256, 1024), 2, 2),
)
# With `local_attention`, attention windows and pooling blocks have this side, and tiles start at its multiples.
_LOCAL_WINDOW_PX = 64
_LOCAL_TILE_PX = 2048


class YoloPd(Network):
    family = "boxes"
    anchors_wh: Tensor
    axis_cells_xy: Tensor  # (axis, index, xy): the cells of the first row, and those of the first column

    def __init__(self, spec: YoloPdSpec, context: NetworkContext) -> None:
        super().__init__()
        if not spec.local_attention and context.crop_px % (window_px := WINDOW_SIZE * STRIDES[-1]):
            raise InputError(f"recipe: crops.size_px = {context.crop_px} must be a multiple of {window_px} for YoloPd")
        tile_px, align_px = (
            (_LOCAL_TILE_PX, _LOCAL_WINDOW_PX) if spec.local_attention else (context.crop_px, STRIDES[-1])
        )
        is_fixed = not spec.local_attention
        self.tiling = TilingConfig(tile_px=tile_px, margin_px=spec.margin_px, align_px=align_px, fixed=is_fixed)
        self.register_buffer("anchors_wh", torch.full((len(STRIDES), ANCHOR_COUNT, 2), 16.0))
        indices = torch.arange(max(tile_px, context.crop_px) // STRIDES[0])
        self.register_buffer("axis_cells_xy", indices[:, None] * torch.eye(2)[:, None], persistent=False)
        self.spec = spec
        scale = self._scale_channels

        stem_layers = zip(pairwise([3, *map(scale, (32, 64, 64, 128))]), (1, 2, 1, 2), strict=True)
        self.stem = nn.Sequential(*(build_conv(*widths, 3, stride) for widths, stride in stem_layers))
        self.backbone = nn.ModuleList(self._build_backbone_stage(*stage) for stage in _BACKBONE_STAGES)
        self.pyramid = SppCspc(scale(1024), scale(512), pool_size=3 if spec.local_attention else 5)
        self.reduce = nn.ModuleList(build_conv(scale(2 * width), scale(width)) for width in (256, 128))
        self.lateral = nn.ModuleList(build_conv(scale(4 * width), scale(width)) for width in (256, 128))
        self.top_down = nn.ModuleList(self._build_neck_stage(*stage) for stage in ((16, 256), (8, 128)))
        self.down = nn.ModuleList(Downsample(scale(width), scale(2 * width), spec.maconv) for width in (128, 256))
        self.bottom_up = nn.ModuleList(self._build_neck_stage(*stage) for stage in ((16, 256), (32, 512)))

        widths = [scale(width) for width in (128, 256, 512)]
        class_channels = context.species_count * ANCHOR_COUNT
        self.rep = nn.ModuleList(RepConv(width, 2 * width) for width in widths)
        self.head_boxes = nn.ModuleList(nn.Conv2d(2 * width, 5 * ANCHOR_COUNT, 1) for width in widths)
        self.head_species = nn.ModuleList(nn.Conv2d(2 * width, class_channels, 1) for width in widths)
        for head in self.head_boxes:
            nn.init.constant_(head.get_parameter("bias")[4 * ANCHOR_COUNT :], -5.0)  # most cells are background

    def _scale_channels(self, channels: int) -> int:
        return max(8, round(channels * self.spec.width / 8) * 8)

    def _build_backbone_stage(
        self, stride: int, channels: tuple[int, int, int], bottleneck_count: int, lsvit_count: int
    ) -> nn.Module:
        in_channels, width, out_channels = map(self._scale_channels, channels)
        if self.spec.belan:
            blocks: list[nn.Module] = [Bottleneck(width) for _ in range(bottleneck_count)]
            blocks += [self._build_lsvit(width, stride, is_shifted=index % 2 == 1) for index in range(lsvit_count)]
        else:
            blocks = [build_conv(width, width, 3) for _ in range(4)]
        stages = [nn.Sequential(*blocks[:-2]), nn.Sequential(*blocks[-2:])]
        downsample = Downsample(in_channels, in_channels, self.spec.maconv) if stride > 4 else nn.Identity()
        return nn.Sequential(downsample, Elan((in_channels, width, out_channels), stages, width))

    def _build_lsvit(self, channels: int, stride: int, is_shifted: bool) -> nn.Module:
        if not self.spec.local_attention:
            return CyclicLSViT(channels, self.tiling.tile_px // stride, is_shifted)
        window_size = _LOCAL_WINDOW_PX // stride
        return LSViT(channels, window_size, window_size // 2 if is_shifted else 0)

    def _build_neck_stage(self, stride: int, channels: int) -> nn.Module:
        width = self._scale_channels(channels)
        build_cbam = partial(LocalCbam, block_size=_LOCAL_WINDOW_PX // stride) if self.spec.local_attention else Cbam
        stages = [build_conv(width // 2 if index else width, width // 2, 3) for index in range(4)]
        return Elan((2 * width, width, width), stages, width // 2, build_cbam if self.spec.aelan else nn.Identity)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the logits at each stride, of shape (N, anchors, rows, columns, xywh + objectness + species)."""
        x = self.stem(pixels.float().permute(0, 3, 1, 2) / 255)
        features = []
        for stage in self.backbone:
            x = stage(x)
            features.append(x)

        top_down = [self.pyramid(x)]
        for index, feature in enumerate((features[2], features[1])):
            upsampled = functional.interpolate(self.reduce[index](top_down[-1]), scale_factor=2.0)
            top_down.append(self.top_down[index](torch.cat([self.lateral[index](feature), upsampled], dim=1)))
        bottom_up = [top_down.pop()]
        for downsample, stage in zip(self.down, self.bottom_up, strict=True):
            bottom_up.append(stage(torch.cat([downsample(bottom_up[-1]), top_down.pop()], dim=1)))

        levels = []
        for index, feature in enumerate(bottom_up):
            x = self.rep[index](feature)
            logits = torch.cat([self.head_boxes[index](x), self.head_species[index](x)], dim=1)
            field_count = int(logits.shape[1]) // ANCHOR_COUNT
            levels.append(logits.reshape(x.shape[0], field_count, ANCHOR_COUNT, *x.shape[2:]).permute(0, 2, 3, 4, 1))
        return levels

    def decode(self, output: list[Tensor]) -> Tensor:
        """Return (N, boxes, xywh + one score per species), in the tile's pixel coordinates."""
        levels = []
        for logits, anchors_wh, stride in zip(output, self.anchors_wh, STRIDES, strict=True):
            logits = logits.float()
            # Slices of constants, because not every runtime has the Range and Expand operators of a dynamic grid.
            row_count, column_count = logits.shape[2:4]
            corner_xy = stride * (self.axis_cells_xy[0, :column_count] + self.axis_cells_xy[1, :row_count, None])
            xy, wh = decode_boxes(logits, anchors_wh[:, None, None], stride)
            scores = logits[..., 4:5].sigmoid() * logits[..., 5:].softmax(dim=4)
            levels.append(torch.cat([xy + corner_xy, wh, scores], dim=4).flatten(1, 3))
        return torch.cat(levels, dim=1)

    def compute_loss(self, output: list[Tensor], targets: Targets) -> Tensor:
        return compute_yolo_loss(output, self.anchors_wh, targets)

    def fit_priors(self, label_wh: Any) -> None:
        self.anchors_wh.copy_(torch.from_numpy(fit_anchors(label_wh)))
