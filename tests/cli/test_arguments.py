import json
import subprocess
import sys

import pytest

from builders import write_image
from edgecount.cli.commands import COMMANDS


@pytest.fixture
def photo_path(tmp_path, colony):
    return write_image(tmp_path / "in/colony.jpg", colony[0][:200, 300:600])


def test_config_sets_any_flag_and_flags_override_it(run_cli, tmp_path, photo_path):
    config_path = tmp_path / "rig.yaml"
    config_path.write_text(
        f"\ufeffmodel: penguin\r\nout: {tmp_path}/no\r\nanimal-px: 6\r\njson: yes\r\nhfov: 60\r\n", "utf-8"
    )
    status, stdout, _ = run_cli("count", photo_path, "--config", config_path, "--out", tmp_path / "yes")
    assert status == 0 and json.loads(stdout)["frames_by_scale"]["tested"] == 1
    assert (tmp_path / "yes").exists() and not (tmp_path / "no").exists()


@pytest.mark.parametrize("text, expected", [("012", 12), ("7,5", 7.5), ("1e1", 10), ("'6'", 6), ("\xa09", 9)])
def test_a_number_in_a_config_is_parsed_as_decimal(run_cli, tmp_path, photo_path, text, expected):
    (tmp_path / "rig.yaml").write_text(f"model: penguin\nanimal_px: {text}\ngsd_cm:\njson: on\n", "utf-8")
    _, stdout, _ = run_cli("count", photo_path, "--config", tmp_path / "rig.yaml", "--out", tmp_path / "out")
    assert json.loads(stdout)["settings"]["animal_px"] == expected


@pytest.mark.parametrize(
    "text, message",
    [
        ("overlai: true", "did you mean overlay?"),
        ("hfov: 1\nhfov: 2", "line 2: hfov is set twice"),
        ("a: [", "line 1"),
        ("[" * 9999, "nested"),
    ],
    ids=["typo", "duplicate", "syntax", "depth"],
)
def test_an_invalid_config_is_named_in_the_error(run_cli, tmp_path, text, message):
    (tmp_path / "rig.yaml").write_text(text)
    status, _, stderr = run_cli("count", "x", "--config", tmp_path / "rig.yaml")
    assert status == 2 and "rig.yaml" in stderr and message in stderr


def test_help_imports_no_numerical_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "edgecount", "--help"], capture_output=True, text=True
    )
    assert "replay" in result.stdout and "typer" in result.stderr
    assert not any(name in result.stderr for name in ("numpy", "cv2", "pydantic"))


@pytest.mark.parametrize("command", [command.options_class.command for command in COMMANDS])
def test_every_command_has_the_common_flags(run_cli, command):
    status, stdout, _ = run_cli(command, "--help")
    assert status == 0 and all(flag in stdout for flag in ("--json", "--verbose", "--config"))


def test_verbose_logs_to_stderr_for_that_command_only(run_cli, tmp_path, photo_path):
    arguments = ["count", photo_path, "--model", "penguin", "--json", "--out"]
    _, stdout, stderr = run_cli(*arguments, tmp_path / "verbose", "--verbose")
    assert json.loads(stdout)["complete"] and "INFO edgecount.pipeline" in stderr
    assert run_cli(*arguments, tmp_path / "silent")[2] == ""
