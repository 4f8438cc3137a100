"""Timing and subprocess functions that the benchmarks share. It imports only the standard library."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

EDGECOUNT_COMMAND = (sys.executable, "-m", "edgecount")


@dataclass(frozen=True, order=True)
class CommandUsage:
    wall_s: float
    peak_mb: float


def time_call(function, *args, clock=time.perf_counter, **kwargs):
    """Return the duration of `function(*args, **kwargs)` in seconds of `clock`, and its result."""
    start_s = clock()
    result = function(*args, **kwargs)
    return clock() - start_s, result


def measure_min_duration_s(function, repeat_count, clock=time.perf_counter):
    """Return the minimum duration of `repeat_count` calls of `function()`, in seconds of `clock`."""
    return min(time_call(function, clock=clock)[0] for _ in range(repeat_count))


def measure_command(*arguments, **popen_options):
    """Run `edgecount` with `arguments`, and return its wall time and peak resident memory. Linux only.

    A child's peak memory starts at its parent's, so the calling process must stay small.

    Raises:
        RuntimeError: The exit status is not 0. The message includes the command's standard error.
    """
    command = [*EDGECOUNT_COMMAND, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as error_file:
        start_s = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=error_file, **popen_options)
        _, wait_status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start_s
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode:
            error_file.seek(0)
            raise RuntimeError(f"{' '.join(command)} exited with status {process.returncode}:\n{error_file.read()}")
    return CommandUsage(wall_s, usage.ru_maxrss / 1000)
