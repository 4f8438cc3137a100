"""The subcommands, named as on the command line. Each calls one library function and formats its result.

Only this package imports training and export, and only when their commands run.
"""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import edgecount
from edgecount import options as declared
from edgecount.cli import formatting
from edgecount.utils import InputError, Progress

_STOP_SIGNAL_NAMES = ("SIGTERM", "SIGHUP", "SIGBREAK")  # a closed terminal sends SIGHUP, or SIGBREAK on Windows
_EXPORT_HELP = "Serve no page; write the searched frames to this directory, as labels."


class CommandOutput(NamedTuple):
    values: dict[str, Any]  # printed with --json
    lines: list[str]  # printed otherwise
    exit_status: int = 0


class Command(NamedTuple):
    options_class: type[declared.Options]
    function: Callable[..., CommandOutput | None]
    progress_label: str

    @property
    def flag_specs(self) -> list[declared.OptionSpec]:
        specs = self.options_class.list_specs()
        return [spec for spec in specs if spec.name not in self.options_class.python_only_names]


COMMANDS: list[Command] = []


def add_command(options_class: type[declared.Options], progress_label: str = "") -> Callable[..., None]:
    """Register `function(options, ...)` as a subcommand.

    `options` holds only the values that the user gave, so the library can tell an explicit default from an omitted
    option. With a `progress_label`, `function` also gets `progress`. Its keyword-only parameters are typer options that
    only the command line has.
    """
    return lambda function: COMMANDS.append(Command(options_class, function, progress_label))


@add_command(declared.DemoOptions, "Counting")
def demo(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Take the census of a simulated flight with the penguin model, offline."""
    result = edgecount.demo(**options, progress=progress)
    values = {**result.summary.to_json(), "truth": result.truth, "out": result.out}
    return CommandOutput(values, formatting.format_demo(result))


@add_command(declared.CountOptions, "Counting")
def count(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Count the animals in each image independently. Repeat the command to resume."""
    return _format_run(edgecount.count(**options, progress=progress), options["out"])


@add_command(declared.ReplayOptions, "Replaying")
def replay(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Count each animal of a recorded flight once, and map it. Repeat the command to resume."""
    return _format_run(edgecount.replay(**options, progress=progress), options["out"])


@add_command(declared.TelemetryOptions)
def telemetry(options: dict[str, Any]) -> CommandOutput:
    """Summarize a telemetry log, and plot its trajectory."""
    statistics = edgecount.read_telemetry(**options).statistics
    return CommandOutput(statistics, formatting.format_telemetry(statistics))


@add_command(declared.SimulateOptions, "Simulating")
def simulate(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Simulate a flight with ground truth: frames, a .tlog and labels."""
    flight = edgecount.simulate_flight(**options, progress=progress)
    keys = ("frames", "telemetry", "labels", "start", "hfov", "animals", "frame_count")
    return CommandOutput({key: getattr(flight, key) for key in keys}, formatting.format_simulation(flight))


@add_command(declared.AdaptCommandOptions, "Adapting")
def adapt(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Adapt the general model to a new species, from a few labelled images or a review."""
    command_options = declared.parse_options(declared.AdaptCommandOptions, **options)
    adapt_options = {name: value for name, value in options.items() if name not in ("distil", "minutes")}
    if photos := command_options.distil:  # a missing extra or directory is reported before any work is done
        from edgecount_training import check_distillation, distil

        check_distillation(photos, command_options.out)
    result = edgecount.adapt(**adapt_options, progress=progress)
    values, lines = result.to_json(), formatting.format_adaptation(result)
    if not photos:
        return CommandOutput(values, lines)
    progress.note(f"Wrote {result.model}, which now labels the photos")
    keywords = {name: options.get(name) for name in ("data", "out", "minutes", "animal_px", "images")}
    student = distil(result.model, photos, **keywords, progress=progress)
    return CommandOutput({**values, "distilled": student.to_json()}, [*lines, *formatting.format_distillation(student)])


@add_command(declared.TrainOptions, "Training")
def train(options: dict[str, Any], progress: Progress) -> CommandOutput | None:
    """Train a model on labelled images. Repeat the command to resume."""
    import edgecount_training

    result = edgecount_training.train(**options, progress=progress)
    if result is None:  # only rank 0 has one
        return None
    output = _format_model(result.info, [result.checkpoint, result.model])
    output.values.update(by_set=result.by_set, no_entry_image_count=result.no_entry_image_count)
    return output


@add_command(declared.EvaluateOptions, "Evaluating")
def evaluate(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Evaluate a model against labels, with the same detection as `count`."""
    import edgecount_training

    result = edgecount_training.evaluate(**options, progress=progress)
    return CommandOutput(result.to_dict(), formatting.format_evaluation(result))


@add_command(declared.ExportOptions, "Exporting")
def export(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Export a re-parameterized model, after a parity check against its source."""
    import edgecount_export

    return _format_model(edgecount_export.export(**options, progress=progress), [options["out"]])


@add_command(declared.ImportOptions, "Importing")
def import_model(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Convert another framework's ONNX detector to a model, and fit it to labelled images."""
    import edgecount_export

    return _format_model(edgecount_export.import_model(**options, progress=progress), [options["out"]])


@add_command(declared.ReportOptions)
def report(options: dict[str, Any]) -> CommandOutput:
    """Rewrite every table, GIS file and the report from flight.db."""
    result = edgecount.report_flight(**options)
    values = {**result.summary.to_json(), "review": result.review and result.review.to_json(), "page": result.page}
    return CommandOutput(values, formatting.format_report(result))


@add_command(declared.ReviewOptions, "Reviewing")
def review(
    options: dict[str, Any],
    progress: Progress,
    *,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help=_EXPORT_HELP)] = None,
) -> CommandOutput:
    """Review a run's detections and correct its total, or label a directory of images."""
    # The signal handlers stay in place while the session writes its outputs.
    with ExitStack() as signal_handlers, edgecount.open_review(**options, progress=progress) as session:
        if export:
            labels = session.export_labels(export)
            return CommandOutput(labels.to_json(), [str(labels)])
        stop = threading.Event()
        numbers = [getattr(signal, name) for name in _STOP_SIGNAL_NAMES if hasattr(signal, name)]
        numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under `nohup`
        with suppress(KeyboardInterrupt):
            signal_handlers.enter_context(_handle_signals(numbers, stop.set))
            progress.note(f"Review at {session.url}\nEach decision is stored at once. Press Ctrl-C here to finish.")
            if browser:
                import webbrowser

                # `open` may block until the browser closes.
                threading.Thread(target=webbrowser.open, args=(session.url,), daemon=True).start()
            while not stop.is_set():
                time.sleep(0.2)
        metrics = session.get_metrics()
    return CommandOutput(metrics.to_json(), [] if session.is_annotation_only else formatting.format_review(metrics))


@add_command(declared.EstimateOptions)
def estimate(options: dict[str, Any]) -> CommandOutput:
    """Estimate a population, with its 95% confidence interval, by Jolly's method II."""
    for name in options.keys() & {"area_km2", "units"}:
        options[name] = _parse_per_stratum(options[name], f"--{name.replace('_', '-')}")
    result = edgecount.estimate_population(**options)
    return CommandOutput(result.to_json(), formatting.format_population(result))


@add_command(declared.RunOptions, "Flying")
def run(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Count on board the aircraft, until SIGTERM or Ctrl-C."""
    stop = threading.Event()
    with _handle_signals((signal.SIGTERM, signal.SIGINT), stop.set):
        directory, summary = edgecount.run(**options, stop=stop, progress=progress).popitem()
    return CommandOutput({**summary.to_json(), "out": directory}, _format_run(summary, directory).lines)


@add_command(declared.DoctorOptions, "Checking")
def doctor(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Check the camera, the autopilot link, the model and the computer before take-off."""
    checks = edgecount.doctor(**options, progress=progress)
    is_ready = all(check.status != "fail" for check in checks)
    lines = [f"{check.status.upper():5}{check.name:12}{check.finding}" for check in checks]
    return CommandOutput({"ready": is_ready, "checks": list(map(asdict, checks))}, lines, 0 if is_ready else 1)


@add_command(declared.BenchOptions, "Timing")
def bench(options: dict[str, Any], progress: Progress) -> CommandOutput:
    """Measure this machine's throughput on each backend, from JPEG files to database rows."""
    result = edgecount.bench(**options, progress=progress)
    return CommandOutput(asdict(result), formatting.format_bench(result))


@contextmanager
def _handle_signals(signal_numbers: Iterable[int], callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` in place of each signal's handler, so that a command can write its outputs before it exits."""
    with ExitStack() as stack:
        for number in signal_numbers:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: callback()))
        yield


def _format_run(summary: "edgecount.Summary", output_directory: Path) -> CommandOutput:
    lines = [*formatting.format_summary(summary), f"Results: {output_directory}"]
    return CommandOutput(summary.to_json(), lines, 1 if summary.frames["failed"] else 0)


def _format_model(info: "edgecount.ModelInfo", paths: list[Path]) -> CommandOutput:
    lines = [
        f"Validation, {precision.upper()}: {formatting.format_validation_metrics(metrics)}"
        for precision, metrics in info.validation.items()
    ]
    values = {key: value for key, value in info.to_dict().items() if key != "int8_ranges"} | {"files": paths}
    return CommandOutput(values, [*lines, f"Wrote {' and '.join(map(str, paths))}"])


def _parse_per_stratum(texts: list[str], flag: str) -> float | dict[str, float]:
    """Parse `3795`, or one `north=1200` for each stratum."""
    values = {}
    for text in texts:
        name, _, number = (part.strip() for part in text.rpartition("="))
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number):
            raise InputError(f"{flag} {text}: expected a number such as 3795.5, or NAME=3795.5")
        values[name] = float(number)
    if len(values) < len(texts) or ("" in values and len(values) > 1):
        raise InputError(f"{flag} is given more than once; give it once for each stratum, as NAME=NUMBER")
    return values.get("", values)
