import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import edgecount
from edgecount.options import RunOptions, accept_options
from peers import require_dependency

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def test_scripts_pass_shellcheck():
    shellcheck = require_dependency(shutil.which("shellcheck"), "shellcheck")
    subprocess.run([shellcheck, *DEPLOY_DIRECTORY.glob("*.sh")], check=True)


@pytest.mark.parametrize("name", ["edgecount.service", "edgecount-gphoto2.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    analyze = require_dependency(shutil.which("systemd-analyze"), "systemd")
    unit = (DEPLOY_DIRECTORY / name).read_text()
    (tmp_path / name).write_text(re.sub(r"(?<=ExecStart=)\S+", sys.executable, unit))
    result = subprocess.run([analyze, "verify", tmp_path / name], capture_output=True, text=True)
    assert result.returncode == 0 and "edgecount" not in result.stderr, result.stderr
    assert {"User=edgecount", "Restart=always"} < set(unit.splitlines())
    assert ("Type=notify" in unit.splitlines()) == (name == "edgecount.service")


@pytest.mark.parametrize("config_path", sorted(DEPLOY_DIRECTORY.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_example_config_gives_valid_run_options(config_path, run_cli, monkeypatch):
    @accept_options(RunOptions)
    def report_options(options, *, stop, progress):
        raise edgecount.InputError(f"would run with {options.mavlink}")

    monkeypatch.setitem(vars(edgecount), "run", report_options)
    assert "would run with " in run_cli("run", "--config", config_path)[2]
