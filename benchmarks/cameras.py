"""A model's F1 and count error under the image transforms that another camera would introduce.

python benchmarks/cameras.py MODEL LABELLED
"""

import io
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import simplejpeg
from ground_truth import score_detections

import edgecount
from edgecount.datasets import load_validation_dataset
from edgecount.media import read_image

GAMMA = 2.2


def compress_h264(pixels, quantization_parameter):
    """Encode `pixels` as one intra frame, and return the decoded image."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "h264") as container:
        stream = container.add_stream("libx264", 30, {"qp": str(quantization_parameter), "x264-params": "ipratio=1"})
        stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    with av.open(io.BytesIO(buffer.getvalue())) as container:
        return next(container.decode()).to_ndarray(format="rgb24")


def adjust_exposure(pixels, stops):
    return cv2.convertScaleAbs(pixels, alpha=2 ** (stops / GAMMA))


TRANSFORMS = {
    "unchanged": lambda pixels: pixels,
    "two stops darker": lambda pixels: adjust_exposure(pixels, -2),
    "two stops brighter": lambda pixels: adjust_exposure(pixels, 2),
    "greyscale": lambda pixels: np.repeat(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None], 3, axis=2),
    "sharpened": lambda pixels: cv2.addWeighted(pixels, 2, cv2.GaussianBlur(pixels, (0, 0), 1.5), -1, 0),
    "blurred": lambda pixels: cv2.GaussianBlur(pixels, (5, 5), 0),
    "noisy": lambda pixels: (pixels + np.random.default_rng(0).normal(0, 4, pixels.shape)).clip(0, 255).astype("u1"),
    "JPEG of quality 60": lambda pixels: simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(pixels, 60)),
    "H.264 at QP 24": lambda pixels: compress_h264(pixels, 24),
    "H.264 at QP 30": lambda pixels: compress_h264(pixels, 30),
}


def main():
    images = load_validation_dataset(Path(sys.argv[2])).val
    decoded_images = [read_image(image.path) for image in images]
    with edgecount.open_detector(sys.argv[1]) as detector:
        for name, transform in TRANSFORMS.items():
            detections = [detector.detect(transform(pixels)) for pixels in decoded_images]
            metrics = score_detections(detections, images, detector.info.animal_px)
            print(f"{name}: F1 {metrics['f1']:.3f}, total error {metrics['total_error']:+.1%}", flush=True)


if __name__ == "__main__":
    main()
