"""Checks that a full-size recipe can overfit: it trains on a few real tiles, and is evaluated on the same tiles.

    python benchmarks/overfit.py RECIPE SHEEP_TRAIN_DIRECTORY [--minutes 5]

The network is the recipe's, with random initial weights. So that a CPU completes enough steps, the tiles are smaller
than the recipe's, flips are the only augmentation, and the optimizer is AdamW.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml
from PIL import Image

from edgecount.cli import format_evaluation
from edgecount.datasets import load_validation_dataset
from edgecount.media import read_image
from edgecount.structures import crop_image
from edgecount_training import evaluate, train

RECIPE_OVERRIDES = {
    "yolopd": {"network": {"margin_px": 32}, "crops": {"size_px": 320, "overlap_px": 0}},
    "unet-efficientnet-b5": {"network": {"pretrained": False}, "crops": {"size_px": 160}},
}
COMMON_OVERRIDES = {
    "augmentation": dict.fromkeys(("warp_share", "light", "blur_share", "jpeg_share"), 0),
    "schedule": {"optimizer": "adamw", "batch": 2, "learning_rate": 0.002, "warmup_share": 0.05, "validations": 1},
}
TILE_COUNT = 4
MIN_LABEL_COUNT = 8
MAX_LABEL_COUNT = 25


def write_tiles(images, side_px, output_directory):
    """Write a crop of `side_px` around one label of each image, and the crops' labels."""
    output_directory.mkdir(parents=True)
    rows = ["image,x,y,w,h"]
    for index, image in enumerate(images):
        centre_xy = image.labels.xy[len(image.labels) // 2]
        left, top = (centre_xy - side_px / 2).clip(0, np.subtract(image.size_wh, side_px)).astype(int)
        xyxy = left, top, left + side_px, top + side_px
        Image.fromarray(crop_image(read_image(image.path), xyxy)).save(output_directory / f"{index}.png")
        labels = image.labels.select_within(xyxy)
        for (x, y), (width, height) in zip(labels.xy, labels.wh, strict=True):
            rows.append(f"{index}.png,{x - left},{y - top},{width},{height}")
    (output_directory / "labels.csv").write_text("\n".join(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPE_OVERRIDES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    options = parser.parse_args()
    recipe = {"base": options.recipe, **RECIPE_OVERRIDES[options.recipe], **COMMON_OVERRIDES}
    all_images = load_validation_dataset(options.data).val
    candidates = [image for image in all_images if MIN_LABEL_COUNT <= len(image.labels) <= MAX_LABEL_COUNT]
    images = candidates[:: len(candidates) // TILE_COUNT][:TILE_COUNT]
    with TemporaryDirectory() as temporary_directory:
        data_directory = Path(temporary_directory, "data")
        for split_name in ("train", "val"):
            write_tiles(images, recipe["crops"]["size_px"], data_directory / split_name)
        recipe_path = Path(temporary_directory, "recipe.yaml")
        recipe_path.write_text(yaml.safe_dump(recipe))
        result = train(recipe_path, data_directory, Path(temporary_directory, "out"), minutes=options.minutes)
        print("\n".join(format_evaluation(evaluate(result.model, data_directory))))


if __name__ == "__main__":
    main()
