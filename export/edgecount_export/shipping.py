"""Writes the package's files for a two-stage model on a pretrained encoder, without the encoder's tensors.

python -m edgecount_export.shipping CHECKPOINT PROPOSAL_CHECKPOINT --data MIXTURE --proposal-threshold 0.1
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from onnx import numpy_helper

from edgecount.datasets import LabelledImage
from edgecount.detection import Tile
from edgecount.detection.windows import crop_resized_window
from edgecount.inference import (
    SHIPPED_MODEL_DIRECTORY,
    EncoderReference,
    Model,
    compute_encoder_sha256,
    load_encoder_weights,
    load_model,
)
from edgecount.media import read_image
from edgecount.structures import Detections
from edgecount.utils import InputError, Progress, replace_file
from edgecount_export.calibration import add_valid_precisions
from edgecount_export.parity import check_tensor_parity, open_exact_backend, pseudo_label_images, sample_tiles
from edgecount_export.proposal import attach_proposal, replace_proposal_threshold
from edgecount_export.tracing import convert_checkpoint
from edgecount_training.checkpoint import Checkpoint, load_checkpoint
from edgecount_training.data.mixture import Mixture
from edgecount_training.data.mixture_reader import load_mixture
from edgecount_training.models.vit import LoraLinear
from edgecount_training.recipe import VitHeatmapSpec

_MAX_ROUNDING_ERROR = 0.01  # of the output, from FP16 weights
_SAMPLE_PX = 336
_SAMPLES_PER_SET = 5


def pack_model(model: Model, checkpoint: Checkpoint) -> bytes:
    """Return the packed file of `model`, whose main graph was traced from `checkpoint`.

    Raises:
        InputError: The checkpoint has no frozen encoder.
    """
    spec = checkpoint.recipe.network
    if not isinstance(spec, VitHeatmapSpec):
        raise InputError(f"{model.name}: network.kind is {spec.kind}, expected vit-heatmap")
    key_by_content = {values.tobytes(): key for key, values in load_encoder_weights(spec.encoder).items()}
    keys, lora_factors = {}, {}
    for tensor in model.proto.graph.initializer:
        if key := key_by_content.get(numpy_helper.to_array(tensor).tobytes()):
            keys[tensor.name] = key
    for name, layer in checkpoint.network.named_modules(prefix="network"):
        if isinstance(layer, LoraLinear):
            keys[f"{name}.weight"] = key_by_content[layer.linear.weight.numpy().tobytes()]
            lora_factors[f"{name}.weight.up"] = layer.up.detach().numpy()
            lora_factors[f"{name}.weight.down"] = layer.down.detach().numpy()
    reference = EncoderReference(name=spec.encoder, sha256=compute_encoder_sha256(spec.encoder), keys=keys)
    return model.to_packed_bytes(reference, lora_factors)


def write_shipped_files(
    checkpoint_path: Path,
    proposal_path: Path,
    output_path: Path,
    images: Sequence[LabelledImage],
    proposal_threshold: float,
    progress: Progress,
) -> None:
    """Write the packed model to `output_path`, and beside it both checkpoints with FP16 weights.

    Args:
        images: Samples at the main model's `animal_px`, which validate FP16 and INT8 for both stages.
        proposal_threshold: It must hold for unseen species, so it cannot be fitted on the training data.
    """
    checkpoint, proposal_checkpoint = load_checkpoint(checkpoint_path), load_checkpoint(proposal_path)
    model = convert_checkpoint(checkpoint, str(checkpoint_path), images, progress)
    model = attach_proposal(model, convert_checkpoint(proposal_checkpoint, str(proposal_path), images, progress))
    model = replace_proposal_threshold(model, proposal_threshold)
    backend = open_exact_backend(model)
    if images:
        model = add_valid_precisions(model, pseudo_label_images(backend, model.info, images), progress)

    with replace_file(output_path) as file:
        file.write(pack_model(model, checkpoint))
    tiles = sample_tiles(model.info, images, max_count=2)
    unpacked_backend = open_exact_backend(load_model(output_path))
    parity = check_tensor_parity(model.info, backend.infer(tiles), unpacked_backend, tiles, _MAX_ROUNDING_ERROR)
    if not parity.has_passed:
        output_path.unlink()
    parity.require_pass(progress)
    _save_fp16_checkpoint(replace(checkpoint, info=model.info), output_path.with_suffix(".pt"))
    _save_fp16_checkpoint(proposal_checkpoint, output_path.with_name(f"{output_path.stem}-proposal.pt"))
    progress.note(f"Wrote {output_path}, {output_path.stat().st_size:,} bytes, and its checkpoints")


def write_sample_crops(mixture: Mixture, directory: Path) -> list[LabelledImage]:
    """Write crops around random animals of each labelled set, resized to the mixture's animal size."""
    rng = np.random.default_rng(0)
    samples: list[LabelledImage] = []
    for member in mixture.labelled_sets:
        animals = [(image, xy) for image in member.dataset.val or member.dataset.train for xy in image.labels.xy]
        for index in rng.permutation(len(animals))[:_SAMPLES_PER_SET]:
            image, xy = animals[index]
            animal_px = member.get_animal_px(image) or float(np.median(image.labels.wh.max(axis=1)))
            factor = (mixture.animal_px or animal_px) / animal_px
            max_origin_xy = (factor * np.array(image.size_wh) - _SAMPLE_PX).clip(0)
            left, top = (factor * xy - _SAMPLE_PX / 2).clip(0, max_origin_xy).astype(int).tolist()
            xyxy = left, top, left + _SAMPLE_PX, top + _SAMPLE_PX
            path = directory / f"{len(samples)}.png"
            cv2.imwrite(str(path), crop_resized_window(read_image(image.path), factor, Tile(xyxy, xyxy))[..., ::-1])
            samples.append(LabelledImage(path, (_SAMPLE_PX, _SAMPLE_PX), Detections.from_arrays()))
    return samples


def _save_fp16_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Convert the network in place. Buffers stay FP32, because a running variance can exceed the FP16 range."""
    for weight in checkpoint.network.parameters():
        weight.data = weight.data.to(torch.float16)
    replace(checkpoint, training_state=None).save(path)


class _PrintedProgress(Progress):
    def note(self, message: str) -> None:
        sys.stderr.write(f"{message}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("proposal", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="a mixture file, whose images validate the precisions")
    parser.add_argument("--proposal-threshold", type=float, required=True)
    parser.add_argument("--out", type=Path, default=SHIPPED_MODEL_DIRECTORY / "animal.onnx")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        images = write_sample_crops(load_mixture([options.data]), Path(directory))
        write_shipped_files(
            options.checkpoint, options.proposal, options.out, images, options.proposal_threshold, _PrintedProgress()
        )


if __name__ == "__main__":
    main()
