"""Screenshots of the review page and the report, for the manual.

    python benchmarks/manual_images.py [--out docs/images]

Runs the demo, and reviews the minimum random sample on the review page in Chromium. The scripted reviewer accepts
every detection and adds no animal, so the corrected total shows the layout and does not measure the model.
"""

import argparse
import io
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import sync_playwright

import edgecount

WIDTH_PX, REVIEW_HEIGHT_PX = 1200, 720


def press_keys(page, *keys):
    for key in keys:
        if key == "Enter":
            page.wait_for_timeout(page.evaluate("MIN_DISPLAY_MS"))  # the page ignores a faster confirmation
        page.keyboard.press(key)
        page.wait_for_selector("body[aria-busy=false]")


def save_screenshot(page, path, height_px):
    """Saves the top of the page, with a 256-colour palette to keep the file small."""
    png = page.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": WIDTH_PX, "height": height_px})
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(path, optimize=True)
    print(f"{path}: {path.stat().st_size / 1000:.0f} kB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/images")
    output_directory = parser.parse_args().out
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        run_directory = Path(temporary_directory, "edgecount-demo")
        edgecount.demo(run_directory)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH_PX, "height": REVIEW_HEIGHT_PX})
        with edgecount.open_review(run_directory) as review:
            page.goto(review.url)
            page.wait_for_selector("body[aria-busy=false]")
            while review.get_metrics().thumbnails.remaining_count:
                press_keys(page, "Enter")
            press_keys(page, "f")
            while review.get_metrics().frames.remaining_count:
                press_keys(page, "Enter")
            press_keys(page, "g", *"aaaaaaaa")
            save_screenshot(page, output_directory / "review.png", REVIEW_HEIGHT_PX)
        page.goto((run_directory / "report.html").as_uri())
        page.wait_for_selector("canvas[aria-label^='Map with']")
        legend = page.locator(".legend").bounding_box()
        save_screenshot(page, output_directory / "report.png", legend["y"] + legend["height"] + 8)


if __name__ == "__main__":
    main()
