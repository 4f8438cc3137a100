"""Files and models for tests. Where possible, a file is written by another library than the one that reads it."""

import csv
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from edgecount.inference import Backend, Model, ModelInfo, TilingConfig
from edgecount.simulation import generate_colony

TINY_RECIPES = {
    "heatmap": """
base: unet-fast
network: {widths: [16, 24], encoder_convs: [1, 1], decoder_convs: [1]}
crops: {size_px: 64}
schedule: {epochs: 25, batch: 8, learning_rate: 0.02, validations: 2}
""",
    "density": """
base: unet-resnet18
network: {encoder: test_resnet, pretrained: false, decoder_widths: [16, 16, 16, 16], margin_px: 64}
crops: {size_px: 64}
schedule: {epochs: 25, batch: 8, learning_rate: 0.01, validations: 2}
""",
    "boxes": """
base: yolopd-n
network: {width: 0.06}
augmentation: {warp_share: 0, light: 0}
schedule: {epochs: 30, batch: 1, learning_rate: 0.04, validations: 1}
""",
}


def write_labelled_colonies(directory, seeds):
    directory.mkdir(parents=True)
    lines = ["image,x,y,w,h,species"]
    for seed in seeds:
        pixels, xy = generate_colony((320, 256), seed)
        Image.fromarray(pixels).save(directory / f"site{seed}.png")
        lines += [f"site{seed}.png,{x:.2f},{y:.2f},6,6,penguin" for x, y in xy]
    (directory / "points.csv").write_text("\n".join(lines) + "\n")


def write_image(path, pixels=None, size_wh=(100, 80), camera=None, gps=None, orientation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    for tag, value in ((IFD.Exif, camera), (IFD.GPSInfo, gps), (Base.Orientation, orientation)):
        if value:
            exif[tag] = value
    image = Image.new("RGB", size_wh, (90, 110, 80)) if pixels is None else Image.fromarray(pixels)
    image.save(path, exif=exif, **{"quality": 95, **options})
    return path


def write_video(path, frames, times_ms, created=None, options=None, codec_options=None, codec="libx264"):
    with av.open(str(path), "w", options=options) as container:
        if created:
            container.metadata["creation_time"] = created
        stream = container.add_stream(codec, rate=10, options={"crf": "12", **(codec_options or {})})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        for pixels, time_ms in zip(frames, times_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = time_ms, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def build_model_info(family="heatmap", species=("bird",), threshold=0.5, **changes):
    values = {
        "recipe": "test",
        "family": family,
        "species": species,
        "tiling": TilingConfig(tile_px=128, margin_px=32, align_px=16),
        "animal_px": 6,
        "thresholds": {"fp32": (threshold,) * len(species)},
    }
    return ModelInfo(**{**values, **changes})


class FunctionBackend(Backend):
    """A backend whose network is a function of one tile."""

    name = "function"
    precision = "fp32"
    worker_count = 2

    def __init__(self, function):
        self._function = function

    def infer(self, tiles):
        return np.stack([self._function(tile) for tile in tiles]).astype(np.float32)


def build_untrained_model(recipe, overrides=None):
    """A recipe's full-size network with random weights, and thresholds that no score reaches."""
    import torch

    from edgecount_export.tracing import trace_network
    from edgecount_training.models.registry import build_network
    from edgecount_training.recipe import load_recipe

    torch.manual_seed(0)
    network = build_network(load_recipe(recipe, overrides), 2, 12, 1.0)
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # so that one batch gives activations of a trained network's magnitude
        elif name == "head_species" and network.family == "density":
            layer.reset_parameters()
    side_px = network.tiling.tile_px if network.tiling.fixed else 256
    with torch.no_grad():
        network.train()(torch.from_numpy(generate_colony((side_px, side_px))[0])[None])
    thresholds = dict.fromkeys(("fp32", "fp16"), (0.99, 0.99))
    info = build_model_info(network.family, ("a", "b"), tiling=network.tiling, thresholds=thresholds)
    return Model(recipe, trace_network(network), info)
