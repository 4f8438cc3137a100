"""The report and the labels follow the decisions, however a review ends."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

import edgecount
from builders import write_image
from edgecount.datasets import read_labelled_directory
from edgecount.review import ReviewService, update_annotation_database
from edgecount.storage import FlightDatabase
from edgecount.structures import Detections
from review_page import post_command
from surveys import write_count_run


@pytest.fixture
def run_directory(tmp_path):
    image = write_image(tmp_path / "a.jpg", size_wh=(1000, 600))
    directory = write_count_run(
        tmp_path / "out", [Detections.from_arrays([(10, 10), (90, 90), (200, 200)])], images=[image]
    )
    edgecount.report_flight(directory)
    return directory


def reject_detection(url, detection_id):
    assert post_command(url, "set_verdicts", {"verdicts": [[detection_id, None]]}) == 200


def read_checked_count(directory):
    """None until both review.json and report.html show the review."""
    if not (directory / "review.json").exists() or "Not reviewed" in (directory / "report.html").read_text("utf-8"):
        return None
    return json.loads((directory / "review.json").read_text())["species"]["zebra"]["checked"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal and POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGHUP", "SIGTERM"])
def test_closed_terminal_leaves_report_and_labels_up_to_date(run_directory, signal_name):
    controller, terminal = os.openpty()
    command = [sys.executable, "-m", "edgecount", "review", run_directory, "--no-browser"]
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be running under nohup
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    signal.signal(signal.SIGHUP, previous_handler)
    os.close(terminal)
    try:
        with open(controller, "rb", buffering=0) as output:
            url = next(match[0] for line in output if (match := re.search(r"http://\S+", line.decode())))
            assert post_command(url, "mark_searched", {"frame_index": 0, "part": None}) == 200
            assert post_command(url, "export_labels", {}) == 200
            reject_detection(url, 1)
            reject_detection(url, 2)
        for _ in range(2):  # the kernel and the shell each send one
            process.send_signal(getattr(signal, signal_name))
        process.wait(120)
    finally:
        process.kill()
    assert read_checked_count(run_directory) == 1
    assert len(read_labelled_directory(run_directory / "reviewed").splits[None][0].labels) == 1


def test_report_is_updated_while_review_runs(run_directory):
    with edgecount.open_review(run_directory) as review:
        reject_detection(review.url, 1)
        deadline_s = time.monotonic() + 120
        while read_checked_count(run_directory) is None and time.monotonic() < deadline_s:
            time.sleep(0.05)
        assert read_checked_count(run_directory) == 2


def test_restart_writes_report_of_killed_review(run_directory):
    with FlightDatabase.open(run_directory / "flight.db") as database:
        service = ReviewService(run_directory, database)
        for command, argument, expected_count in ((service.set_verdicts, [(1, None)], 2), (service.undo_step, 1, None)):
            command(argument)  # a SIGKILL leaves the database ahead of the files
            with edgecount.open_review(run_directory):
                pass
            assert read_checked_count(run_directory) == expected_count
    assert not (run_directory / "review.json").exists()


def test_restart_writes_labels_of_killed_labelling_session(tmp_path):
    write_image(tmp_path / "photos/a.jpg")
    with FlightDatabase.open(update_annotation_database(tmp_path / "photos", edgecount.Progress())) as database:
        service = ReviewService(tmp_path / "photos", database)
        service.add_animal(0, (5, 5), "seal")
        service.mark_searched(0, None)
    with edgecount.open_review(tmp_path / "photos"):
        pass
    assert len(read_labelled_directory(tmp_path / "photos").splits[None][0].labels) == 1
