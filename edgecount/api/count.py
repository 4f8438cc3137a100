"""`count`: detection in each image independently."""

from edgecount import pipeline
from edgecount.inference import Model, load_model
from edgecount.options import CountOptions, accept_options
from edgecount.outputs import write_run_outputs
from edgecount.results import Summary
from edgecount.sources import ImageSource, select_photos
from edgecount.storage import check_run_outputs
from edgecount.utils import SILENT_PROGRESS, Progress


@accept_options(CountOptions)
def count(options: CountOptions, *, progress: Progress = SILENT_PROGRESS) -> Summary:
    """Count the animals in each image independently. An animal in two images is counted twice; see `replay`.

    `model` may also be a function from an (H, W, 3) uint8 RGB array to `Detections`. It gets each whole image.

    An image that cannot be read is recorded as failed. The same call resumes an interrupted run.

    Args:
        progress: Receives the progress, and a note for each failed image.

    Returns:
        The contents of `summary.json`, which is written to `out` with the tables and the report.

    Raises:
        InputError: An option is invalid, no image can be read, or `out` holds another run.
    """
    check_run_outputs(options.out, has_census=False, has_overlays=options.overlay)
    selection = select_photos(options.paths, options.sensor)
    model: Model | pipeline.FrameDetector
    if callable(options.model):
        source = ImageSource.from_selection(selection, pipeline.CALLABLE_WINDOW_INFO, options)
        model = pipeline.CallableDetector(options.model, source.iter_tasks(0), options.species, options)
    else:
        model = load_model(options.model)
        source = ImageSource.from_selection(selection, model.info, options)
    with pipeline.process_source(source, model, options, progress):
        return write_run_outputs(options.out)
