"""Counts with a weak model, reviews, fine-tunes and counts again, with the commands that a new user runs.

    python benchmarks/review_loop.py DATA/seals OUT [--images 60] [--minutes 4]

The review page is driven in Chromium with mouse and keyboard events. The decisions come from the data set's labels.
"""

import argparse
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
from ground_truth import match_to_labels
from measurement import EDGECOUNT_COMMAND
from playwright.sync_api import sync_playwright

from edgecount.datasets import read_labelled_directory

ANIMAL_PX = 75
RADIUS_PX = 25


def run_command(*arguments):
    """Print and run an `edgecount` command, and return its standard output."""
    print("$ edgecount", *arguments, flush=True)
    return subprocess.check_output([*EDGECOUNT_COMMAND, *map(str, arguments)], text=True)


def print_metrics(model, data_directory, *flags):
    output = run_command("eval", "--model", model, "--data", data_directory, "--radius", RADIUS_PX, "--json", *flags)
    metrics = json.loads(output)
    print({key: round(metrics[key], 3) for key in ("precision", "recall", "f1", "total_error")}, flush=True)


def wait_until_idle(page):
    page.wait_for_selector("body[aria-busy=false]")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


def click_image_point(page, image_xy):
    canvas_box = page.locator("#frame").bounding_box()
    x, y = page.evaluate("xy => viewport.toScreen(...xy)", image_xy)
    page.mouse.click(canvas_box["x"] + x, canvas_box["y"] + y)
    wait_until_idle(page)


def review_frames(url, label_xy_by_name):
    """Reject each false positive, add each missed animal, relabel all as `seal`, and export the labels."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        wait_until_idle(page)
        press_keys(page, "f", "s", "/", *"seal", "Enter")
        rejected_count = 0
        added_count = 0
        for _ in label_xy_by_name:
            frame = page.evaluate("frameView.page")
            detection_xy = np.reshape([annotation["xy"] for annotation in frame["annotations"]], (-1, 2))
            label_xy = label_xy_by_name[frame["image_name"]]
            is_true_positive, missed_xy = match_to_labels(detection_xy, label_xy, RADIUS_PX)
            false_positive_xy = detection_xy[~is_true_positive]
            for image_xy in [*false_positive_xy.tolist(), *missed_xy.tolist()]:
                click_image_point(page, image_xy)
            rejected_count += len(false_positive_xy)
            added_count += len(missed_xy)
            page.wait_for_timeout(page.evaluate("MIN_DISPLAY_MS"))  # the page ignores a faster confirmation
            press_keys(page, "Shift+L", "Enter")
        press_keys(page, "e")
        print(f"Rejected {rejected_count}, added {added_count}.", page.inner_text("#message"), flush=True)


def review_run(run_directory, images):
    command = [*EDGECOUNT_COMMAND, "review", run_directory, "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http\S+", server.stderr.readline())[0]
            review_frames(url, {image.path.name: image.labels.xy for image in images})
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--minutes", type=float, default=4)
    options = parser.parse_args()
    train_images = read_labelled_directory(options.data).splits["train"]
    indices = np.random.default_rng(0).permutation(len(train_images))[: options.images]
    images = [train_images[index] for index in indices]
    photo_directory = options.out / "photos"
    photo_directory.mkdir(parents=True)
    for image in images:
        shutil.copy(image.path, photo_directory)

    run_directory = options.out / "first"
    print_metrics("sheep", options.data, "--animal-px", ANIMAL_PX)
    print(run_command("count", photo_directory, "--model", "sheep", "--animal-px", ANIMAL_PX, "--out", run_directory))
    review_run(run_directory, images)
    print(f"The ground truth has {sum(len(image.labels) for image in images)} animals")

    model_path = options.out / "tuned/model.onnx"
    train_flags = "--init", "sheep", "--minutes", options.minutes, "--out", model_path.parent
    print(run_command("train", "unet-fast", "--data", run_directory / "reviewed", *train_flags))
    print_metrics(model_path, options.data)
    print(run_command("count", options.data / "val", "--model", model_path, "--out", options.out / "second"))


if __name__ == "__main__":
    main()
