"""YoloPd's anchors and box coding, and its CIoU, objectness and class losses (the paper's Eq. 2 to 5)."""

from collections.abc import Sequence
from math import pi

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans
from torch import Tensor
from torch.nn import functional

from edgecount_training.models.base import Targets

STRIDES = (8, 16, 32)
ANCHOR_COUNT = 3  # per level
_BOX_WEIGHT = 0.8
_OBJECTNESS_WEIGHTS = (44.0, 11.0, 4.4)  # each level averages over four times as many cells as the next
_MAX_ANCHOR_RATIO = 4.0  # of a box side to its anchor's, or the inverse


def fit_anchors(label_wh: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (level, anchor, wh) by ascending area. k-means runs on logarithms, so that it minimizes size ratios."""
    rng = np.random.default_rng(0)
    cluster_count = len(STRIDES) * ANCHOR_COUNT
    sample = np.log(rng.choice(label_wh, 5000).clip(2))
    # Augmentation rotates and rescales boxes. The jitter also separates the anchors if all boxes have the same size.
    sample = rng.permuted(sample, axis=1) + rng.normal(0, 0.1, (len(sample), 1))
    anchors = np.exp(np.resize(kmeans(sample, sample[:cluster_count])[0], (cluster_count, 2)))
    return np.asarray(anchors[np.argsort(anchors.prod(axis=1))].reshape(len(STRIDES), ANCHOR_COUNT, 2))


def decode_boxes(logits: Tensor, anchor_wh: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the centre relative to the cell's corner, from -0.5 to 1.5 cells, and the size. Both are in pixels."""
    unit = logits[..., :4].sigmoid()
    return (2 * unit[..., :2] - 0.5) * stride, _MAX_ANCHOR_RATIO * unit[..., 2:4] * unit[..., 2:4] * anchor_wh


def compute_ciou(xy1: Tensor, wh1: Tensor, xy2: Tensor, wh2: Tensor) -> Tensor:
    """Return the complete IoU: the IoU minus penalties for the centre distance and the aspect ratio."""
    min1, max1 = xy1 - wh1 / 2, xy1 + wh1 / 2
    min2, max2 = xy2 - wh2 / 2, xy2 + wh2 / 2
    intersection = (max1.minimum(max2) - min1.maximum(min2)).clamp(min=0).prod(dim=-1)
    iou = intersection / (wh1.prod(dim=-1) + wh2.prod(dim=-1) - intersection + 1e-7)
    squared_diagonal = (max1.maximum(max2) - min1.minimum(min2)).square().sum(dim=-1) + 1e-7
    aspect_penalty = (2 / pi * (torch.atan2(*(wh1 + 1e-7).unbind(-1)) - torch.atan2(*wh2.unbind(-1)))) ** 2
    alpha = (aspect_penalty / (1 - iou + aspect_penalty + 1e-7)).detach()
    return iou - (xy1 - xy2).square().sum(dim=-1) / squared_diagonal - alpha * aspect_penalty


def compute_yolo_loss(levels: Sequence[Tensor], anchors_wh: Tensor, targets: Targets) -> Tensor:
    """`levels` holds the logits at each stride, of shape (N, anchors, side, side, xywh + objectness + species)."""
    targets = targets.clip_to_crop(levels[0].shape[2] * STRIDES[0])
    loss = levels[0].new_zeros((), dtype=torch.float32)
    for level, (logits, stride) in enumerate(zip(levels, STRIDES, strict=True)):
        logits = logits.float()
        side = logits.shape[2]
        positives, anchor, cell_xy = _assign_anchors(targets, anchors_wh[level], stride, side)
        objectness = logits.new_zeros(logits.shape[:4])
        if len(anchor):
            column, row = cell_xy.unbind(dim=1)
            positive_logits = logits[positives.batch_index, anchor, row, column]
            xy, wh = decode_boxes(positive_logits, anchors_wh[level, anchor], stride)
            ciou = compute_ciou(xy + cell_xy * stride, wh, positives.xy, positives.wh)
            flat_index = ((positives.batch_index * ANCHOR_COUNT + anchor) * side + row) * side + column
            objectness.view(-1).scatter_reduce_(0, flat_index, ciou.detach(), "amax")
            loss = loss + _BOX_WEIGHT * (1 - ciou).mean()
            loss = loss + functional.cross_entropy(positive_logits[:, 5:], positives.species)
        objectness_loss = functional.binary_cross_entropy_with_logits(logits[..., 4], objectness)
        loss = loss + _OBJECTNESS_WEIGHTS[level] * objectness_loss
    return loss


def _assign_anchors(targets: Targets, anchors_wh: Tensor, stride: int, side: int) -> tuple[Targets, Tensor, Tensor]:
    """Return the target, anchor index and cell (x, y) of each positive: a centre's cell and the two nearest to it."""
    ratios = (targets.wh[:, None] / anchors_wh).log().abs().amax(dim=2).exp()  # (targets, anchors)
    is_assigned = ratios < _MAX_ANCHOR_RATIO
    if stride == STRIDES[0]:  # every target gets at least one anchor
        is_assigned |= ratios == ratios.amin(dim=1, keepdim=True)
    else:  # several targets that are smaller than a cell would compete for it
        is_assigned &= targets.wh.amax(dim=1, keepdim=True) >= stride
    target_index, anchor = is_assigned.nonzero().unbind(dim=1)
    position = targets.xy[target_index] / stride
    centre_cell = position.floor().long()
    direction = torch.where(position - centre_cell < 0.5, -1, 1)
    cell_xy = torch.cat([centre_cell + direction * centre_cell.new_tensor(axes) for axes in ((0, 0), (1, 0), (0, 1))])
    is_inside = ((cell_xy >= 0) & (cell_xy < side)).all(dim=1)
    return targets[target_index.repeat(3)[is_inside]], anchor.repeat(3)[is_inside], cell_xy[is_inside]
