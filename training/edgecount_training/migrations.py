"""Recognition of unfinished runs that earlier releases wrote. The literals here are stored formats: never edit them."""

from collections.abc import Iterable, Mapping
from typing import Any

from edgecount_training.recipe import Recipe

# Earlier releases hashed `repr` of the recipe and the settings. These were the class names and the field order.
_NETWORK_FIELDS = {
    "heatmap-unet": ("HeatmapUNetSpec", "widths encoder_convs decoder_convs sigma smooth"),
    "pretrained-heatmap": ("PretrainedHeatmapSpec", "encoder pretrained decoder_widths sigma smooth margin_px"),
    "density-unet": (
        "DensityUNetSpec",
        "encoder pretrained decoder_widths sigma adaptive_neighbours fixed_tile margin_px",
    ),
    "yolopd": ("YoloPdSpec", "width maconv belan aelan margin_px"),
}
_CROP_FIELDS = "size_px overlap_px max_animal_px positive_share crowd_exponent hard_share"
_AUGMENTATION_FIELDS = (
    "warp_share turn zoom shrink stretch light metering_share blur_share noise_share sharpen_share video_share "
    "jpeg_share splice_share"
)
_SCHEDULE_FIELDS = "optimizer epochs batch learning_rate final_learning_rate weight_decay warmup_share validations"


def restore_legacy_recipe(recipe: Recipe, stored_recipe: Recipe) -> Recipe:
    """Return `recipe` without the changes that `yolopd-n` got with `local_attention`, if `stored_recipe` is older."""
    stored_network = stored_recipe.network
    if recipe.network.kind != "yolopd" or stored_network.kind != "yolopd":
        return recipe
    if not recipe.network.local_attention or "local_attention" in stored_network.model_fields_set:
        return recipe
    network = recipe.network.model_copy(update={"local_attention": False, "margin_px": stored_network.margin_px})
    crops = recipe.crops.model_copy(update={"crowd_exponent": stored_recipe.crops.crowd_exponent})
    return recipe.model_copy(update={"network": network, "crops": crops})


def format_legacy_settings(recipe: Recipe, stored_recipe: Recipe, settings: Mapping[str, Any]) -> str:
    """Return the text that earlier releases hashed for `recipe` and `settings`.

    The augmentation is that of `stored_recipe`, with only the keys that the release that stored it had.
    """
    values = recipe.model_dump()
    augmentation = stored_recipe.augmentation.model_dump(exclude_unset=True)
    class_name, network_fields = _NETWORK_FIELDS.get(recipe.network.kind, ("", ""))
    augmentation_keys = [key for key in _AUGMENTATION_FIELDS.split() if key in augmentation]
    return (
        f"Recipe(name={recipe.name!r}, "
        f"network={class_name}({_format_fields(values['network'], ['kind', *network_fields.split()])}), "
        f"crops=Crops({_format_fields(values['crops'], _CROP_FIELDS.split())}), "
        f"augmentation=Augmentation({_format_fields(augmentation, augmentation_keys)}), "
        f"schedule=Schedule({_format_fields(values['schedule'], _SCHEDULE_FIELDS.split())}), "
        f"{_format_fields(values, ['animal_px', 'animal_m', 'credit'])}) "
        f"_Settings({_format_fields(settings, ['minutes', 'seed', 'init'])})"
    )


def _format_fields(values: Mapping[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={values[key]!r}" for key in keys)
