"""The loss and smoothing of heat map networks, and the Gaussian targets of heat maps and density maps.

A target's `shape` is (N, species, H, W) in cells, and its `stride` is pixels per cell.
"""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from edgecount_training.models.base import Network, Targets
from edgecount_training.recipe import HeatmapSpec

OUTPUT_STRIDE = 2
BACKGROUND_LOGIT = -4  # the initial bias of a head, because most cells are background
_SMOOTH_ABOVE_ANIMAL_PX = 12
_FOCAL_LOSS_WEIGHT = 50
_MAX_SPACING = 4  # in animal sizes


class HeatmapNetwork(Network):
    """Outputs logits of shape (N, species, H / stride, W / stride), with a peak at each animal."""

    family = "heatmap"
    stride: float = OUTPUT_STRIDE

    def configure_heatmap(self, spec: HeatmapSpec, animal_px: float) -> None:
        self.sigma = spec.sigma
        self.should_smooth = animal_px > _SMOOTH_ABOVE_ANIMAL_PX if spec.smooth is None else spec.smooth

    def decode(self, output: Tensor) -> Tensor:
        """Smooth the map, because a large animal's centre is uncertain by several cells and can give two peaks."""
        if not self.should_smooth:
            return output
        squared = output.float().sigmoid().square()  # an RMS filter preserves the narrow peak of a small animal
        squared = functional.avg_pool2d(functional.avg_pool2d(squared, 2, 1, 1, count_include_pad=False), 2, 1)
        score = squared.sqrt() * 0.998 + 0.001
        return (score / (1 - score)).log()

    def compute_loss(self, output: Tensor, targets: Targets) -> Tensor:
        """CenterNet's focal loss, which reduces the weight of easy cells and of cells next to a label."""
        if self.should_smooth:  # a large animal at a border is labelled at the centre of its visible part
            targets = targets.clip_to_crop(round(self.stride * output.shape[2]))
        heatmap = render_heatmap_target(targets, output.shape, self.stride, self.sigma)
        logits = output.float()
        score = logits.sigmoid()
        positive_term = (1 - score) ** 2 * functional.logsigmoid(logits)
        negative_term = (1 - heatmap).square().square() * score**2 * functional.logsigmoid(-logits)
        return -_FOCAL_LOSS_WEIGHT * torch.where(heatmap == 1, positive_term, negative_term).mean()


def render_heatmap_target(targets: Targets, shape: torch.Size, stride: float, sigma: float) -> Tensor:
    """Return the maximum of one Gaussian per animal, with the value 1 in the cell of each centre.

    `sigma` is a fraction of the side of a square that has the area of the animal's box.
    """
    sigma_px = (sigma * targets.wh.prod(dim=1).sqrt()).clamp(min=0.75 * stride)
    indices, values = _render_gaussians(targets, shape, stride, sigma_px)
    centre = values.shape[1] // 2
    values[:, centre, centre] = (values[:, centre, centre] > 0).to(values.dtype)  # stays 0 outside the map
    return values.new_zeros(shape.numel()).scatter_reduce_(0, indices.flatten(), values.flatten(), "amax").view(shape)


def render_density_target(
    targets: Targets, shape: torch.Size, stride: int, sigma_px: float, neighbour_count: int = 0
) -> Tensor:
    """Return animals per cell. An animal adds exactly 1 if its centre is in the crop, also at a border, and else 0.

    With `neighbour_count`, σ² is `sigma_px`² times the mean distance to that many nearest animals (the paper's Eq. 3).
    """
    size_wh = targets.xy.new_tensor([shape[3], shape[2]]) * stride
    targets = targets[((targets.xy >= 0) & (targets.xy < size_wh)).all(dim=1)]
    sigmas_px = torch.full_like(targets.xy[:, 0], sigma_px)
    if neighbour_count:
        sigmas_px = sigmas_px * _compute_spacing(targets, neighbour_count).sqrt()
    indices, values = _render_gaussians(targets, shape, stride, sigmas_px.clamp(min=stride / 4))
    values = values / values.sum(dim=(1, 2), keepdim=True)
    return values.new_zeros(shape.numel()).index_add_(0, indices.flatten(), values.flatten()).view(shape)


def _compute_spacing(targets: Targets, neighbour_count: int) -> Tensor:
    """Return the mean distance to the nearest animals of the same crop, in animal sizes, up to `_MAX_SPACING`."""
    spacing = torch.full_like(targets.xy[:, 0], torch.inf)
    for batch_index in targets.batch_index.unique():
        mask = targets.batch_index == batch_index
        if (animal_count := int(mask.sum())) > 1:
            distances = torch.cdist(targets.xy[mask], targets.xy[mask])
            nearest = distances.topk(min(neighbour_count + 1, animal_count), largest=False).values[:, 1:]
            spacing[mask] = nearest.mean(dim=1) / targets.wh[mask].amax(dim=1)
    return spacing.clamp(max=_MAX_SPACING)


def _render_gaussians(targets: Targets, shape: torch.Size, stride: float, sigma_px: Tensor) -> tuple[Tensor, Tensor]:
    """Return the flat indices and the values, (N, side, side), of a patch per animal. Values outside the map are 0."""
    _, species_count, height, width = shape
    radius = ceil(3 * float(sigma_px.max()) / stride) if len(sigma_px) else 0
    offsets = torch.arange(-radius, radius + 1, device=sigma_px.device)
    cells = (targets.xy / stride).floor().long()[:, :, None] + offsets  # (N, xy, side)
    profile = torch.exp(-0.5 * (((cells + 0.5) * stride - targets.xy[:, :, None]) / sigma_px[:, None, None]) ** 2)
    max_cell = cells.new_tensor([width - 1, height - 1])[:, None]
    profile = profile * ((cells >= 0) & (cells <= max_cell))
    column, row = cells.clamp(min=0).minimum(max_cell).unbind(dim=1)
    plane = (targets.batch_index * species_count + targets.species)[:, None, None]
    indices = (plane * height + row[:, :, None]) * width + column[:, None, :]
    return indices, profile[:, 1, :, None] * profile[:, 0, None, :]
