"""A whole `count` or `replay`: a finite source, processed into a new or a resumed run."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from edgecount.inference import Model
from edgecount.options import CountOptions, DetectionOptions
from edgecount.pipeline.detectors import FrameDetector, open_model_detector
from edgecount.pipeline.frame_pipeline import FramePipeline
from edgecount.pipeline.observers import create_batch_observers
from edgecount.pipeline.writer import EmptyRunError, RunWriter, build_run_metadata, open_run_writer
from edgecount.sources import FrameSource
from edgecount.storage import FrameResult
from edgecount.utils import Progress


@contextmanager
def process_source(
    source: FrameSource,
    model: Model | FrameDetector,
    options: DetectionOptions,
    progress: Progress,
    **fields: Any,
) -> Iterator[None]:
    """Process the frames that the run in `options.out` does not have yet, and complete it.

    The directory stays locked inside the block, so that the caller can write the derived files.

    Args:
        source: The frames.
        model: The model to run, or the detector that replaces it.
        options: The command's options. With a `scheduler`, the model runs on a Dask cluster.
        progress: Receives the progress, and a note for each failed frame.
        fields: Other fields of the run's `RunMetadata`.

    Raises:
        InputError: The directory holds another run, or no frame could be counted.
    """
    with ExitStack() as stack:
        detector: FrameDetector | None = None
        cluster = None
        if not isinstance(model, Model):
            detector = model
        elif isinstance(options, CountOptions) and options.scheduler:
            from edgecount.pipeline.dask_executor import DaskExecutor, connect_to_scheduler  # Dask is optional

            client = stack.enter_context(connect_to_scheduler(options.scheduler, progress))
            cluster = DaskExecutor(client, model, options, source)
        else:
            detector = stack.enter_context(open_model_detector(model, options, progress, source.iter_scale_samples))
        backend = detector or cluster
        assert backend
        fingerprint = compute_input_fingerprint(source.input_paths)
        metadata = build_run_metadata(options, backend.info, source.notes, input_fingerprint=fingerprint, **fields)
        writer = stack.enter_context(open_run_writer(options.out, backend.species, metadata))
        observers = create_batch_observers(options, backend.species)
        if start_index := writer.database.get_next_frame_index():
            progress.note(f"Resuming from frame {start_index:,}")
        tasks = source.iter_tasks(start_index)
        with FramePipeline(writer, detector, options, source.camera_config, observers) as pipeline:
            results = map(pipeline.write_frame, cluster.iter_frames(tasks)) if cluster else pipeline.iter_results(tasks)
            _report_results(results, source.frame_count, writer, progress)
            pipeline.finish()
        yield


def _report_results(results: Iterable[FrameResult], total: int | None, writer: RunWriter, progress: Progress) -> None:
    """Consume `results`, and raise EmptyRunError if the run has no used frame after them."""
    has_used_frame = writer.database.count_frames_by_status()["used"] > 0
    detection_count = writer.database.count_detections()
    errors: list[str] = []  # these wait for a first success; if none comes, they become the run's error
    for result in results:
        has_used_frame |= result.row.status == "used"
        detection_count += len(result.detections)
        if result.row.error:
            errors.append(result.row.error)
        while has_used_frame and errors:
            progress.note(f"Failed: {errors.pop(0)}")
        progress.advance(result.row.frame_index + 1, total, f"{detection_count:,} detections")
    if not has_used_frame:
        suffix = f" (and none of the other {len(errors) - 1} can be read)" if len(errors) > 1 else ""
        raise EmptyRunError(errors[0] + suffix if errors else "there are no frames to count")


def compute_input_fingerprint(paths: Iterable[Path]) -> str:
    """Return a SHA-256 digest of the files' absolute paths and sizes."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(b"%s\0%d\0" % (os.fsencode(path.absolute()), path.stat().st_size if path.exists() else -1))
    return digest.hexdigest()
