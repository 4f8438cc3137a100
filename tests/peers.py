"""Handling of the external programs that some tests require."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def require_dependency(dependency, description):
    """Return `dependency` if it is truthy. Otherwise skip the test, or fail it in CI."""
    if not dependency:
        (pytest.fail if os.environ.get("EDGECOUNT_PEERS_REQUIRED") else pytest.skip)(f"needs {description}")
    return dependency


def is_runnable(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


@contextmanager
def start_process(*command, **options):
    """Kill the process on leaving the context."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()
