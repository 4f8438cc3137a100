"""`run`: counting aboard the aircraft, with one output directory per flight."""

import os
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from edgecount import onboard
from edgecount.inference import load_model
from edgecount.options import RunOptions, accept_options, is_telemetry_log
from edgecount.outputs import write_run_outputs
from edgecount.pipeline import build_run_metadata, open_model_detector
from edgecount.results import Summary
from edgecount.sources import open_elevation, read_option_boundaries, to_unix_time_s
from edgecount.utils import SILENT_PROGRESS, InputError, Progress
from edgecount.web import create_live_app, serve_app

# From start-up. The autopilot's clock decides whether a flight resumes, and the first frames need its poses.
_AUTOPILOT_TIMEOUT_S = 2.5
_RECORD_ONLY_NOTE = "Recorded with no model: `replay` this folder, or label its frames or photos with `review`"


@accept_options(RunOptions)
def run(
    options: RunOptions, *, stop: threading.Event | None = None, progress: Progress = SILENT_PROGRESS
) -> dict[Path, Summary]:
    """Count animals from a live camera, until `stop` is set or a video file ends.

    Each flight gets the next `flight-NNNN` directory in `out`. A flight ends when the aircraft lands, and the next
    starts on arming. An interrupted flight is resumed if it stopped less than ten minutes ago with the same options.

    Args:
        stop: Set it from another thread to finalize the current flight and return.
        progress: Receives the running total and the warnings.

    Returns:
        The summary of each flight by its directory, in the order flown.

    Raises:
        InputError: An option is invalid, or the source or the model cannot be opened.
    """
    if options.model is None and not options.record_only:
        raise InputError("give --model, or --record-only to fly without one")
    is_rehearsal = is_telemetry_log(options.mavlink)
    if is_rehearsal and not (options.start and os.path.isfile(options.source)):
        raise InputError(
            "a .tlog as --mavlink needs a video file as --source, and --start, the time of its first frame"
        )
    stop = stop or threading.Event()
    deadline_s = time.monotonic() + _AUTOPILOT_TIMEOUT_S
    link = onboard.MavlinkConnection(
        options.mavlink, options.system_id, to_unix_time_s(options.start) if options.start else None
    )
    publisher = onboard.StatusPublisher(link, progress)
    camera = (onboard.TetheredCamera if os.path.isdir(options.source) else onboard.VideoCamera)(options, link.vehicle)
    model = None if options.record_only or options.model is None else load_model(options.model)
    summaries: dict[Path, Summary] = {}
    with ExitStack() as stack:
        camera.elevation = stack.enter_context(open_elevation(options))
        stack.enter_context(link)
        if options.page:
            try:
                app = create_live_app(publisher.live_status, options.token)
                url = stack.enter_context(serve_app(app, options.host, options.page_port))
                progress.note(f"Live page: {url}?token=..." if options.token else f"Live page: {url}")
            except InputError as error:  # does not prevent the flight
                progress.note(f"No live page: {error}")
        detector = stack.enter_context(open_model_detector(model, options, progress, is_live=True)) if model else None
        lens = camera.config.calibration.to_list() if camera.config.calibration else None
        metadata = build_run_metadata(options, detector.info if detector else None, lens=lens)
        for note in (option_notes := options.describe_unused_options()):
            progress.note(note)
        notes = [*(metadata.notes if detector else [_RECORD_ONLY_NOTE]), *option_notes]
        metadata = replace(metadata, notes=notes, boundaries=read_option_boundaries(options))
        while options.mavlink and not is_rehearsal and (now_s := time.monotonic()) < deadline_s:
            if link.vehicle.has_fix(now_s) and link.vehicle.utc_clock.autopilot_offset_s is not None:
                break
            time.sleep(0.02)
        species_names = detector.species if detector else ()
        while not (summaries and (stop.is_set() or camera.has_ended)):
            with onboard.open_flight_directory(options.out, species_names, metadata, link.vehicle) as flight:
                progress.note(f"{'Recording' if flight.downtime_s is None else 'Resuming'} {flight.path}")
                onboard.notify_systemd(f"READY=1\nWATCHDOG_USEC={os.environ.get('WATCHDOG_USEC', 0)}")
                onboard.FlightLoop(flight, camera, publisher, stop).run(detector)
                summaries[flight.path] = write_run_outputs(flight.path)
            link.animal_count = summaries[flight.path].animals
            if not (stop.is_set() or camera.has_ended):
                progress.note(f"Landed, and {flight.path} is complete. The next flight starts on arming")
                publisher.publish_landing()
                while not (link.vehicle.is_armed() or stop.wait(0.1)):
                    onboard.notify_systemd("WATCHDOG=1")
    return summaries
