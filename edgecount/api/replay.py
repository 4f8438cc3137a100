"""`replay`: the census of a recorded flight."""

from edgecount import pipeline
from edgecount.inference import Model, load_model
from edgecount.options import ReplayOptions, accept_options
from edgecount.outputs import write_run_outputs
from edgecount.results import Summary
from edgecount.sources import open_recording
from edgecount.storage import check_run_outputs
from edgecount.utils import SILENT_PROGRESS, Progress


@accept_options(ReplayOptions)
def replay(options: ReplayOptions, *, progress: Progress = SILENT_PROGRESS) -> Summary:
    """Count each animal of one or more recorded flights once, and map it. Give either `model` or `labels`.

    `model` may also be a function from an (H, W, 3) uint8 RGB array to `Detections`. It gets each whole frame.
    Labels that have scores are counted as a model's detections: an animal must be found in enough frames.

    For a directory that `run` wrote, an omitted camera, scale or `marine` option takes the value of that flight.
    The same call resumes an interrupted run.

    Args:
        progress: Receives the progress, and notes on failed frames and on options that have no effect.

    Returns:
        The contents of `summary.json`, which is written to `out` with the tables, the map and the report.

    Raises:
        InputError: An option is invalid, a recording cannot be read or timed, or `out` holds another run.
    """
    input_paths = filter(None, [*options.paths, *options.telemetry, options.labels, options.boundary, options.dem])
    check_run_outputs(options.out, has_census=True, has_overlays=options.overlay, inputs=input_paths)
    model: Model | pipeline.FrameDetector | None
    model = None if options.model is None or callable(options.model) else load_model(options.model)
    with open_recording(options) as source:
        for note in options.describe_unused_options():
            progress.note(note)
        if callable(options.model):
            model = pipeline.CallableDetector(options.model, source.iter_tasks(0), options.species, source.options)
        elif source.labels:
            model = pipeline.LabelDetector(source.labels, source.options)
        assert model
        fields = {"is_simulated": options.simulated, "boundaries": source.boundaries}
        with pipeline.process_source(source, model, source.options, progress, **fields):
            return write_run_outputs(options.out)
