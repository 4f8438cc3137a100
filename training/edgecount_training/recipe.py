"""The recipe schema: the network, crop sampling, augmentation and schedule. Field names are the YAML keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from edgecount.utils import InputError, StrictModel, read_yaml, validate_settings

_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"

Fraction = Annotated[float, Field(ge=0, le=1)]


class HeatmapUNetSpec(StrictModel):
    kind: Literal["heatmap-unet"]
    widths: tuple[PositiveInt, ...] = Field(min_length=1)  # channels at strides 4, 8, 16, ...
    encoder_convs: tuple[NonNegativeInt, ...]  # the number of convolutions at each of those strides
    decoder_convs: tuple[PositiveInt, ...]  # the same, without the coarsest stride; the finest may be omitted
    sigma: PositiveFloat  # of the target Gaussian, as a fraction of the animal's box
    smooth: bool | None = None  # smooth the map before peak extraction; by default if animals are over 12 px


class PretrainedHeatmapSpec(StrictModel):
    kind: Literal["pretrained-heatmap"]
    encoder: str  # a timm name
    pretrained: bool = True
    decoder_widths: tuple[PositiveInt, ...] = Field(min_length=1, max_length=4)  # at strides ..., 8, 4, 2
    sigma: PositiveFloat
    smooth: bool | None = None
    margin_px: NonNegativeInt = 96


class VitHeatmapSpec(StrictModel):
    kind: Literal["vit-heatmap"]
    encoder: str  # a DINOv2 model's hub name or directory; its weights stay frozen
    blocks: tuple[PositiveInt, ...] = Field(min_length=1)  # the blocks that feed the decoder, numbered from 1
    lora_rank: NonNegativeInt = 0  # of the trainable update to each linear layer of the encoder; 0 for none
    decoder_widths: tuple[PositiveInt, ...] = Field(min_length=1)  # at the patch stride, half of it, ...
    sigma: PositiveFloat
    smooth: bool | None = None
    margin_px: NonNegativeInt = 28


class DensityUNetSpec(StrictModel):
    kind: Literal["density-unet"]
    encoder: str  # a timm name
    pretrained: bool = True
    decoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]  # at strides 16, 8, 4, 2
    sigma: PositiveFloat  # in animal sizes
    adaptive_neighbours: NonNegativeInt = 0  # k of the paper's Eq. 2; 0 keeps σ constant
    # An encoder with global pooling needs inference tiles of the same size as its training crops.
    fixed_tile: bool = False
    margin_px: NonNegativeInt = 128


class YoloPdSpec(StrictModel):
    kind: Literal["yolopd"]
    width: PositiveFloat = 1.0  # the channel multiplier, relative to the paper's network
    maconv: bool = True
    belan: bool = True
    aelan: bool = True
    local_attention: bool = False  # attention and pooling in 64 px windows, so that tiles at any position agree
    margin_px: NonNegativeInt = 64


HeatmapSpec = HeatmapUNetSpec | PretrainedHeatmapSpec | VitHeatmapSpec


class CropConfig(StrictModel):
    size_px: PositiveInt
    overlap_px: NonNegativeInt = 0
    max_animal_px: PositiveFloat  # images with larger animals are downscaled to this
    positive_share: Fraction = 0.8  # the fraction of crops that contain an animal
    crowd_exponent: NonNegativeFloat = 0.0  # a positive crop's sampling weight is its animal count to this power
    hard_share: Fraction = 0.0  # the fraction of crops that are sampled at hard negatives
    # Each step picks one value k, and a heat map network sees each crop as k×k separate windows.
    grid_sizes: tuple[PositiveInt, ...] = Field(default=(1,), min_length=1)


class AugmentationConfig(StrictModel):
    """Each `_share` is the probability that a crop gets that augmentation."""

    warp_share: Fraction = 0.0  # random scale and rotation, in addition to flips and multiples of 90°
    turn: bool = True  # rotate by any angle; off for boxes, because rotation enlarges them
    zoom: float = Field(default=1.25, ge=1)  # the maximum scale factor, or its inverse
    shrink: float = Field(default=1.0, ge=1)  # a further factor on downscaling, for more distant animals
    stretch: float = Field(default=1.0, ge=1)  # the maximum factor on the aspect ratio, or its inverse
    light: NonNegativeFloat = 0.0  # the standard deviation of log exposure; colour and gamma jitter scale with it
    metering_share: Fraction = 0.0  # random mean brightness and white balance
    blur_share: Fraction = 0.0
    noise_share: Fraction = 0.0
    sharpen_share: Fraction = 0.0
    video_share: Fraction = 0.0
    jpeg_share: Fraction = 0.0
    splice_share: Fraction = 0.0  # part of another crop, across a straight seam
    # These run on the training device, after those above.
    clutter_share: Fraction = 0.0  # procedural branches or boulders, in place of the crop
    paste_share: Fraction = 0.0  # a group of pasted animals; a third as often in a crop that has animals
    rendered_share: Fraction = 0.0  # of those groups, the ones that are rendered; the others are cut out of boxes
    distractor_share: Fraction = 0.0  # a group of pasted bushes or rocks, relative to `paste_share`
    sprite_count: PositiveInt = 300  # of herds, of distractors, of clutter images, and of each set's cut-outs
    hue_share: Fraction = 0.0
    grey_share: Fraction = 0.0
    invert_share: Fraction = 0.0  # of the luminance, as between a thermal camera's polarities
    camera_share: Fraction = 0.0  # of the batches: a lower resolution, with blur, noise and compression


class ScheduleConfig(StrictModel):
    optimizer: Literal["muon", "adamw", "sgd"]
    epochs: PositiveFloat
    batch: PositiveInt
    learning_rate: PositiveFloat
    final_learning_rate: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    warmup_share: Fraction = 0.03
    validations: PositiveInt = 8


class Recipe(StrictModel):
    name: str
    network: HeatmapSpec | DensityUNetSpec | YoloPdSpec = Field(discriminator="kind")
    crops: CropConfig
    augmentation: AugmentationConfig = AugmentationConfig()
    schedule: ScheduleConfig
    animal_px: PositiveFloat | None = None  # the box side for point labels
    animal_m: PositiveFloat | None = None
    credit: str = ""


def list_recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPE_DIRECTORY.glob("*.yaml"))


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a shipped recipe by name, or a YAML file. A recipe with `base: NAME` inherits that recipe's values."""
    return validate_settings(Recipe, _merge_values(_read_values(recipe, ()), overrides or {}), recipe)


def _read_values(recipe: str | Path, derived_paths: tuple[Path, ...]) -> dict[str, Any]:
    path = derived_paths[-1].parent / recipe if derived_paths else Path(recipe)
    if str(recipe) in list_recipes():
        path = _RECIPE_DIRECTORY / f"{recipe}.yaml"
    if not path.is_file():
        raise InputError(f"{recipe}: no such recipe; give a YAML file or one of {', '.join(list_recipes())}")
    if path.resolve() in derived_paths:
        raise InputError(f"{path}: is its own base")
    values = {"name": path.stem, **read_yaml(path)}
    base = values.pop("base", None)
    return values if base is None else _merge_values(_read_values(str(base), (*derived_paths, path.resolve())), values)


def _merge_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_values(merged[key], value) if is_nested else value
    return merged
