"""`demo`: a simulated flight with ground truth, replayed with the shipped penguin model."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

from edgecount.api.replay import replay
from edgecount.api.simulate import simulate_flight
from edgecount.options import DemoOptions, accept_options
from edgecount.results import Summary
from edgecount.storage import DATABASE_NAME, check_run_outputs
from edgecount.utils import SILENT_PROGRESS, InputError, Progress


@dataclass(frozen=True)
class DemoResult:
    """The result of `demo`.

    Attributes:
        summary: The census of the simulated flight.
        truth: The true number of animals.
        out: The output directory.
    """

    summary: Summary
    truth: int
    out: Path


@accept_options(DemoOptions)
def demo(options: DemoOptions, *, progress: Progress = SILENT_PROGRESS) -> DemoResult:
    """Simulate a flight over a penguin colony, and take its census. Needs no data and no network.

    Args:
        progress: Receives the progress.

    Returns:
        The census, the true count and the output directory.

    Raises:
        InputError: `out` already holds a run.
    """
    candidates = (Path(f"edgecount-demo-{number}".removesuffix("-1")) for number in count(1))
    directory = options.out or next(path for path in candidates if not path.exists())
    if (directory / DATABASE_NAME).exists():
        raise InputError(f"{directory}: already holds a run, which is never overwritten; choose another --out")
    check_run_outputs(directory, has_census=True, has_overlays=True)
    flight = simulate_flight(directory / "simulated", width_px=960, height_px=640, line_length=2, progress=progress)
    replay_options = {"model": "penguin", "telemetry": flight.telemetry, "hfov": flight.hfov, "overlay": True}
    summary = replay(flight.frames, out=directory, simulated=True, progress=progress, **replay_options)
    return DemoResult(summary, flight.animals, directory)
