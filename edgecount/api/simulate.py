"""`simulate`: write a synthetic flight with ground truth, in the file formats of a real flight."""

from edgecount.options import SimulateOptions, accept_options
from edgecount.simulation import SimulatedFlight, record_flight
from edgecount.utils import SILENT_PROGRESS, InputError, Progress, check_outputs


@accept_options(SimulateOptions)
def simulate_flight(options: SimulateOptions, *, progress: Progress = SILENT_PROGRESS) -> SimulatedFlight:
    """Write the frames, the `.tlog`, the labels and the ground truth of a simulated flight.

    Args:
        progress: Is advanced once per frame.

    Returns:
        The paths of the files, and the true number of animals.

    Raises:
        InputError: The options are invalid or inconsistent, or `out` already contains a flight.
    """
    if options.walk_speed and (options.mosaic or options.ground == "colony"):
        raise InputError("--walk-speed needs --ground pasture, water or snow: a colony or a mosaic is a static image")
    if (options.out / "flight.tlog").exists():
        raise InputError(f"{options.out}: already contains a flight; choose another --out")
    frames_path = options.out / ("flight.mp4" if options.video else "photos")
    output_names = ["labels.csv", "truth.csv", "truth.json", *(["mosaic.png"] if options.mosaic else [])]
    if not frames_path.is_dir() or any(frames_path.iterdir()):  # existing photos would become part of the flight
        output_names.append(frames_path.name)
    check_outputs(options.out, output_names, "simulate")
    return record_flight(options, frames_path, progress)
