import json

import pytest

import edgecount
from autopilot import MockAutopilot
from builders import write_image
from edgecount.onboard.health import jetson, system


def parse_checks(output):
    return {check["name"]: check for check in json.loads(output)["checks"]}


@pytest.mark.parametrize("speed, status, finding", [(2, "ok", "covers the ground"), (3000, "fail", "uncovered")])
def test_doctor_compares_throughput_with_the_flight_plan(tmp_path, hover_video, run_cli, speed, status, finding):
    with MockAutopilot() as autopilot:
        options = "--source", hover_video.path, "--model", "penguin", "--mavlink", autopilot.url, "--out", tmp_path
        exit_status, output, _ = run_cli("doctor", *options, "--hfov", 15, "--height", 60, "--speed", speed, "--json")
    checks = parse_checks(output)
    assert {checks[name]["status"] for name in ("camera", "link", "fix", "clock", "model", "scale")} == {"ok"}
    assert {"backend", "disk", "temperature"} < checks.keys() and "320×240 px at 5.0" in checks["camera"]["finding"]
    assert (exit_status, checks["coverage"]["status"]) == (status == "fail", status)
    assert finding in checks["coverage"]["finding"]


def test_doctor_reports_every_failure(tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr("edgecount.onboard.preflight._TIMEOUT_S", 1)
    options = "--source", "nothing.mp4", "--model", "walrus", "--mavlink", tmp_path / "tty"
    exit_status, output, _ = run_cli("doctor", *options)
    failures = {line.split()[1]: line for line in output.splitlines() if line.startswith("FAIL")}
    assert exit_status == 1 and failures.keys() == {"camera", "link", "fix", "model"}
    assert "No such file" in failures["link"]


def test_doctor_checks_the_files_and_values_that_run_would_use(tmp_path, colony, dem_path, run_cli):
    write_image(tmp_path / "downloads/photo.jpg", colony[0][:240, :320])
    (tmp_path / "area.geojson").write_text("{")
    options = "--source", tmp_path / "downloads", "--model", "penguin", "--hfov", 15, "--height", 60, "--speed", 1
    with MockAutopilot() as autopilot:
        files = "--dem", dem_path, "--boundary", tmp_path / "area.geojson", "--out", tmp_path
        values = "--mavlink", autopilot.url, "--min-height", 80, "--gsd-cm", 2.5, "--port", 0
        exit_status, output, _ = run_cli("doctor", *options, *files, *values, "--json")
    checks = parse_checks(output)
    assert exit_status == 1 and {name for name in checks if checks[name]["status"] == "fail"} == {"boundary", "options"}
    assert "20.0 m" in checks["dem"]["finding"] and "animals are 12.0 px" in checks["scale"]["finding"]
    assert checks["port"]["status"] == "ok"


@pytest.mark.parametrize(
    "release, expected_statuses",
    [
        ("# R36 (release), REVISION: 3.0, GCID: 36191598, BOARD: generic", ["fail"]),
        ("# R36 (release), REVISION: 4.0, GCID: 37537400, BOARD: generic", ["ok"]),
        ("# R38 (release), REVISION: 2.1, GCID: 42061081, BOARD: generic", ["ok"]),
        (None, []),
    ],
    ids=["JetPack 6.0", "JetPack 6.1", "JetPack 7.0", "not a Jetson"],
)
def test_doctor_requires_jetpack_6_1(tmp_path, monkeypatch, release, expected_statuses):
    monkeypatch.setattr(system, "_TEGRA_RELEASE_PATH", tmp_path / "nv_tegra_release")
    if release:
        (tmp_path / "nv_tegra_release").write_text(release)
    assert [check.status for check in edgecount.doctor(out=tmp_path) if check.name == "jetpack"] == expected_statuses


@pytest.mark.parametrize(
    "status_text, status, finding",
    [
        ("pmode:0000", "warn", "mode 15W; `sudo nvpmodel -m 1` selects 25W"),
        ("pmode:0001 fmode:quiet", "ok", "mode 25W"),
        ("pmode:0002", "ok", "mode MAXN_SUPER"),
        ("", "warn", "the power mode is not readable"),
    ],
)
def test_doctor_names_the_module_and_checks_the_power_mode(tmp_path, monkeypatch, status_text, status, finding):
    modes = (f"< POWER_MODEL ID={index} NAME={name} >\n" for index, name in enumerate(["15W", "25W", "MAXN_SUPER"]))
    for module, name, text in (
        (system, "_TEGRA_RELEASE_PATH", "# R36 (release), REVISION: 4.3"),
        (jetson, "_MODEL_PATH", "NVIDIA Jetson Orin Nano Developer Kit\0"),
        (jetson, "_POWER_STATUS_PATH", status_text),
        (jetson, "_POWER_CONFIG_PATH", "# < POWER_MODEL ID=9 NAME=99W >\n" + "".join(modes)),
    ):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(module, name, tmp_path / name)
    checks = {check.name: check for check in edgecount.doctor(out=tmp_path)}
    assert checks["jetpack"].finding.startswith("NVIDIA Jetson Orin Nano Developer Kit, L4T 36.4")
    assert checks["power"].status == status and checks["power"].finding.startswith(finding)


def test_doctor_names_the_run_options_that_it_does_not_check(tmp_path):
    findings = [check.finding for check in edgecount.doctor(out=tmp_path, overlay=True) if check.name == "options"]
    assert findings == ["--overlay has no effect: doctor does not check it"]
