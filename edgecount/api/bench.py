"""`bench`: this machine's throughput, from image files to database rows."""

import platform
import time
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import simplejpeg

from edgecount.api.count import count
from edgecount.inference import GpuUnavailableError, Model, list_available_backends, load_model
from edgecount.media import read_photo
from edgecount.options import BenchOptions, accept_options
from edgecount.simulation import generate_colony
from edgecount.sources import select_photos
from edgecount.utils import SILENT_PROGRESS, Progress, count_usable_cores, map_ordered


@dataclass(frozen=True)
class BenchTiming:
    """The throughput of one backend, or of decoding alone, for which `detections` is None."""

    name: str
    frames_per_s: float
    megapixels_per_s: float
    detections: int | None


@dataclass(frozen=True)
class BenchResult:
    """The result of `bench`.

    Attributes:
        machine: The operating system, the architecture and the number of cores.
        model: The model's name or path.
        images: A description of the images.
        timings: The default backend is first. The last is decoding alone, which no backend can exceed.
    """

    machine: str
    model: str
    images: str
    timings: list[BenchTiming]


@accept_options(BenchOptions)
def bench(options: BenchOptions, *, progress: Progress = SILENT_PROGRESS) -> BenchResult:
    """Time a whole `count`, including the loading of the model, on each available backend.

    Args:
        progress: Receives the progress, and a note for each GPU backend that cannot run.

    Returns:
        The throughput of each backend, and of decoding alone.

    Raises:
        InputError: The model or the images cannot be read.
    """
    model = options.model
    backends = _list_backends(load_model(model))
    if options.paths and "frames" in options.explicit_names:
        progress.note("--frames has no effect: the given images are timed")
    with TemporaryDirectory(prefix="edgecount-bench-") as directory:
        paths = select_photos(options.paths).photos if options.paths else _write_images(directory, options.frames)
        frames = [read_photo(path).frame for path in paths]
        megapixels = sum(prod(frame.size_wh) for frame in frames) / 1e6
        timings = []

        def add_timing(name: str, start_s: float, detection_count: int | None) -> None:
            duration_s = time.perf_counter() - start_s
            timings.append(BenchTiming(name, len(paths) / duration_s, megapixels / duration_s, detection_count))

        for index, backend in enumerate(backends):
            progress.advance(index, len(backends), backend)
            try:  # this also builds a TensorRT engine, which is not timed
                count(paths[0], model=model, out=Path(directory, f"{backend}-warm-up"), backend=backend)
            except GpuUnavailableError as error:
                progress.note(str(error))
                continue
            start_s = time.perf_counter()
            summary = count(paths, model=model, out=Path(directory, backend), backend=backend)
            name = "cpu" if backend == "cpu" else summary.backend
            add_timing(f"{name} {str(summary.precision).upper()}", start_s, summary.detections)
        start_s = time.perf_counter()
        list(map_ordered(frames, lambda frame: frame.load().shape))
        add_timing("decoding alone", start_s, None)
    description = f"images, {megapixels:.0f} Mpx" if options.paths else "generated 3840×2160 JPEGs"
    machine = f"{platform.system()} {platform.machine()}, {count_usable_cores()} cores"
    return BenchResult(machine, str(model), f"{len(paths)} {description}", timings)


def _list_backends(model: Model) -> list[str]:
    if model.engine:
        return ["tensorrt"]
    backends = list_available_backends()
    if model.proposal and "openvino" in backends:  # the default on a CPU selects a backend for each stage
        backends.insert(backends.index("openvino"), "cpu")
    return backends


def _write_images(directory: str, image_count: int) -> list[Path]:
    jpeg = simplejpeg.encode_jpeg(generate_colony((3840, 2160))[0], 92, colorsubsampling="420")
    paths = [Path(directory, f"{index}.jpg") for index in range(image_count)]
    for index, path in enumerate(paths):  # a JPEG comment makes each file distinct, because `count` skips copies
        path.write_bytes(jpeg[:2] + b"\xff\xfe\x00\x0a%08d" % index + jpeg[2:])
    return paths
