"""`doctor`: the pre-flight checks."""

from contextlib import ExitStack

from edgecount.inference import load_model
from edgecount.onboard import CheckResult, LiveStatus, MavlinkConnection, PreflightChecker
from edgecount.options import DoctorOptions, accept_options
from edgecount.pipeline import open_model_detector
from edgecount.utils import SILENT_PROGRESS, GpuError, InputError, Progress
from edgecount.web import create_live_app, serve_app


@accept_options(DoctorOptions)
def doctor(options: DoctorOptions, *, progress: Progress = SILENT_PROGRESS) -> list[CheckResult]:
    """Check the camera, the autopilot, the model and the computer before take-off, with the options of `run`.

    Args:
        progress: Receives notes, such as the start of a TensorRT engine build.

    Returns:
        The results in the order of the checks, each with a `name`, a `status` (`ok`, `warn` or `fail`) and a
        `finding`. The aircraft is ready if no status is `fail`.

    Raises:
        InputError: An option is unknown or malformed. A missing camera, autopilot or model is a failed check instead.
    """
    with ExitStack() as stack:
        link = stack.enter_context(MavlinkConnection(options.mavlink, options.system_id))
        checker = PreflightChecker(options, link)
        results = [checker.check_camera(), *checker.check_autopilot(), *checker.check_options()]
        if options.port is not None or options.host != DoctorOptions.host:
            results.append(_check_live_page(options, LiveStatus(link.vehicle)))
        model = detector = None
        try:
            if options.model and not options.record_only:
                model = load_model(options.model)
                results.append(CheckResult("model", "ok", f"{options.model} counts {', '.join(model.info.species)}"))
                detector = stack.enter_context(open_model_detector(model, options, progress, is_live=True))
                info = detector.info
                finding = "; ".join([f"{info.backend} {str(info.precision).upper()}", *info.notes])
                results.append(CheckResult("backend", "warn" if info.notes else "ok", finding))
            else:
                results.append(CheckResult("model", "warn", "none"))
        except (InputError, GpuError) as error:
            results.append(CheckResult("backend" if model else "model", "fail", str(error)))
        results += [*checker.check_host(), *checker.check_sensors()]
        try:
            return [*results, *checker.check_coverage(model, detector)]
        except InputError as error:
            return [*results, CheckResult("coverage", "fail", str(error))]


def _check_live_page(options: DoctorOptions, status: LiveStatus) -> CheckResult:
    if not options.page:
        return CheckResult("port", "ok", "the live page is disabled")
    try:
        with serve_app(create_live_app(status, options.token), options.host, options.page_port) as url:
            return CheckResult("port", "ok", f"the live page can be served at {url}")
    except InputError as error:
        return CheckResult("port", "warn", str(error))
