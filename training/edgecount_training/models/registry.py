"""The network class of each `network.kind` that a recipe can name."""

import torch
from pydantic import ValidationError

from edgecount.utils import InputError
from edgecount_training.models.base import Network, NetworkContext
from edgecount_training.models.fast_unet import FastUNet
from edgecount_training.models.pretrained_unet import DensityUNet, PretrainedHeatmapUNet
from edgecount_training.models.vit import VitHeatmap
from edgecount_training.models.yolopd.network import YoloPd
from edgecount_training.recipe import Recipe

DEFAULT_ANIMAL_PX = 8.0  # sizes the targets if neither the labels nor the user give a size
NETWORK_CLASSES: dict[str, type[Network]] = {
    "heatmap-unet": FastUNet,
    "pretrained-heatmap": PretrainedHeatmapUNet,
    "vit-heatmap": VitHeatmap,
    "density-unet": DensityUNet,
    "yolopd": YoloPd,
}


def build_network(
    recipe: Recipe, species_count: int, animal_px: float | None, input_scale: float, should_download: bool = False
) -> Network:
    """Build the recipe's network with random weights.

    Args:
        animal_px: The animal size in the training images, which are resized by `input_scale`.
        should_download: Load the pretrained weights of the encoder. Those of a frozen encoder are always loaded.

    Raises:
        InputError: The recipe's sizes do not fit the network, or the pretrained weights are not available.
    """
    crop_px = recipe.crops.size_px
    context = NetworkContext(species_count, (animal_px or DEFAULT_ANIMAL_PX) * input_scale, crop_px, should_download)
    try:
        network = NETWORK_CLASSES[recipe.network.kind](recipe.network, context)
    except ValidationError as error:
        raise InputError(f"recipe {recipe.name}: {error.errors()[0]['msg']}") from None
    align_px = network.tiling.align_px
    if crop_px % align_px:
        raise InputError(f"recipe {recipe.name}: crops.size_px = {crop_px} must be a multiple of {align_px}")
    return network.to(memory_format=torch.channels_last)
