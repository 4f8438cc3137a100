"""Compares a two-stage model with its second stage on every tile, in F1 and in pixels processed. It needs a GPU.

    EDGECOUNT_DATA=DATA python benchmarks/animal_cascade.py CHECKPOINT PROPOSAL_CHECKPOINT [MARGIN_PX...]

The data sets and the metric are those of `unseen_species.py`, plus the elephant frames, which are partly training data.
A margin of 28 px gives an isolated proposal a window of 84 px.
"""

import os
import sys
from math import prod
from pathlib import Path

from animal_speed import read_elephant_frames
from unseen_species import ANIMAL_PX, LABELLED_DIRECTORIES, RADIUS_PX, THRESHOLDS, read_resized_dataset

from edgecount.detection import Detector
from edgecount.evaluation import sweep_thresholds
from edgecount.inference import ProposalStage
from edgecount.media import read_image
from edgecount.structures import resize_image
from edgecount_training.checkpoint import load_checkpoint
from edgecount_training.engine.distributed import init_distributed
from edgecount_training.models.base import TorchBackend

PROPOSAL_THRESHOLDS = (0.05, 0.07, 0.1, 0.14, 0.2)


class CountingBackend(TorchBackend):
    pixel_count = 0

    def infer(self, tiles):
        self.pixel_count += prod(tiles.shape[:3])
        return super().infer(tiles)


def read_resized_elephants():
    images, animal_sizes_px = read_elephant_frames()
    factors = [ANIMAL_PX / animal_px for animal_px in animal_sizes_px]
    return (
        [resize_image(read_image(image.path), factor) for image, factor in zip(images, factors, strict=True)],
        [image.labels.scale_coordinates(factor) for image, factor in zip(images, factors, strict=True)],
    )


def print_metrics(title, info, backend, images, labels_by_image):
    backend.pixel_count = 0
    with Detector(info, backend, THRESHOLDS[:1]) as detector:
        candidates = [detector.detect(pixels, info.animal_px / ANIMAL_PX) for pixels in images]
    thresholds = [*info.thresholds["fp32"], *THRESHOLDS]
    metrics, *sweep = sweep_thresholds(candidates, labels_by_image, RADIUS_PX, thresholds)
    best_metrics = max(sweep, key=lambda swept_metrics: swept_metrics["f1"] or 0)
    print(
        f"  {title}: F1 {metrics['f1'] or 0:.3f}, total error {metrics['total_error']:+.0%}; "
        f"best F1 {best_metrics['f1'] or 0:.3f} at {best_metrics['threshold']:.2f}; "
        f"{backend.pixel_count / len(images) / 1e6:.3f} MP per image",
        flush=True,
    )


def main():
    data_directory = Path(os.environ["EDGECOUNT_DATA"])
    checkpoint, proposal = map(load_checkpoint, sys.argv[1:3])
    margins_px = [int(argument) for argument in sys.argv[3:]] or [checkpoint.info.tiling.margin_px]
    datasets = {name: read_resized_dataset(data_directory / name) for name in LABELLED_DIRECTORIES}
    datasets["elephants"] = read_resized_elephants()
    with init_distributed("auto") as context:
        backend = CountingBackend(checkpoint.network.to(context.device), use_bf16=context.device.type == "cuda")
        proposal_backend = TorchBackend(proposal.network.to(context.device))
        for name, dataset in datasets.items():
            print(name)
            backend.proposal = None
            print_metrics("every tile", checkpoint.info, backend, *dataset)
            for margin_px in margins_px:
                tiling = checkpoint.info.tiling.model_copy(update={"margin_px": margin_px})
                info = checkpoint.info.model_copy(update={"tiling": tiling})
                for threshold in PROPOSAL_THRESHOLDS:
                    proposal_info = proposal.info.model_copy(update={"thresholds": {"fp32": (threshold,)}})
                    backend.proposal = ProposalStage(proposal_info, proposal_backend)
                    print_metrics(f"margin {margin_px} px, proposal threshold {threshold}", info, backend, *dataset)


if __name__ == "__main__":
    main()
