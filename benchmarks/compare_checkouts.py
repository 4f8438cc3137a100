"""Wall time and peak memory of whole commands in two checkouts. Linux only. Run it on an idle machine.

    python benchmarks/compare_checkouts.py CHECKOUT_A CHECKOUT_B DATA [--rounds N] [--cases NAME ...]

Both checkouts run in this interpreter, selected by PYTHONPATH, with compiled bytecode and on the same input files.
Each case has one warm-up run per checkout, and then N rounds in the order A B B A, which cancels a linear drift in
the machine's speed. The table gives the median wall time and the maximum peak memory. B / A below 1 means B is faster.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from measurement import measure_command

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
# Each package, and its parent directory in a checkout.
PACKAGE_ROOTS = {"edgecount": ".", "edgecount_training": "training", "edgecount_export": "export"}
MOSAIC_COUNT = 24
SIMULATE_FLAGS = "--video --width-px 1920 --height-px 1080 --fps 6 --lines 2 --line-length 1 --speed 40"
TELEMETRY_LOG_DIRECTORY = "flights/tlog/copter-mount"
OUTPUT_NAME = "out"
CENSUS_NAME = "census"


class Checkout:
    """Runs one checkout's code in a private working directory."""

    def __init__(self, root, working_directory):
        self.root = root.resolve()
        self.working_directory = working_directory
        working_directory.mkdir()
        python_path = [*(self.root / name for name in PACKAGE_ROOTS.values()), BENCHMARK_DIRECTORY]
        self._environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, python_path))}
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def run_python(self, *arguments):
        """Run the interpreter with `arguments`, and return its standard output."""
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=self.working_directory, env=self._environment, text=True)

    def compile_packages(self):
        """Compile the bytecode, and exit if an import would resolve to a package outside this checkout."""
        for package, parent in PACKAGE_ROOTS.items():
            code = f"import importlib.util; print(importlib.util.find_spec({package!r}).origin)"
            package_directory = Path(self.run_python("-c", code).strip()).parent
            if package_directory != self.root / parent / package:
                sys.exit(f"{self.root} is not a checkout: {package} resolves to {package_directory}")
            self.run_python("-m", "compileall", "-q", package_directory)

    def measure_command(self, *arguments):
        shutil.rmtree(self.working_directory / OUTPUT_NAME, ignore_errors=True)
        return measure_command(*arguments, cwd=self.working_directory, env=self._environment)


@dataclass
class Inputs:
    """The cases' inputs. Each is generated on first use, in a subprocess, so that this process stays small."""

    data_directory: Path
    generator: Checkout
    checkouts: list[Checkout]

    @property
    def tile_directory(self):
        return self.data_directory / "penguins/val"

    @cached_property
    def mosaic_directory(self):
        arguments = f"{str(self.tile_directory)!r}, FRAME_SIZES_WH['4K'], {MOSAIC_COUNT}, 'mosaics'"
        self.generator.run_python("-c", f"from mosaics import *; write_mosaics({arguments})")
        return self.generator.working_directory / "mosaics"

    @cached_property
    def video_arguments(self):
        """The arguments of `replay` for a simulated flight over the penguin tiles, without `--out`."""
        flight = self.generator.working_directory / "flight"
        flags = [*SIMULATE_FLAGS.split(), "--mosaic", self.tile_directory]
        self.generator.measure_command("simulate", *flags, "--out", flight)
        truth = json.loads((flight / "truth.json").read_text())
        flags = ["--telemetry", flight / "flight.tlog", "--hfov", truth["hfov"], "--start", truth["start"]]
        return [flight / "flight.mp4", "--model", "penguin", *flags]

    @cached_property
    def census_directory(self):
        """The relative path of the simulated flight's census, of which each checkout writes its own copy."""
        for checkout in self.checkouts:
            checkout.measure_command("replay", *self.video_arguments, "--out", CENSUS_NAME)
        return CENSUS_NAME


def build_count_arguments(path):
    return ["count", path, "--model", "penguin", "--out", OUTPUT_NAME]


def build_thermal_arguments(inputs):
    return ["replay", inputs.data_directory / "flights/thermal-sheep", "--model", "sheep", "--out", OUTPUT_NAME]


# Each case's command-line arguments, as a function of `Inputs`.
CASES = {
    "help": lambda _: ["--help"],
    "count-tile": lambda inputs: build_count_arguments(min(inputs.tile_directory.glob("*.jpg"))),
    "count-tiles": lambda inputs: build_count_arguments(inputs.tile_directory),
    "count-4k": lambda inputs: build_count_arguments(inputs.mosaic_directory),
    "replay-thermal": build_thermal_arguments,
    "replay-video": lambda inputs: ["replay", *inputs.video_arguments, "--out", OUTPUT_NAME],
    "report": lambda inputs: ["report", inputs.census_directory],
    "estimate": lambda inputs: ["estimate", inputs.census_directory, "--area-km2", 1],
    "telemetry": lambda inputs: ["telemetry", min((inputs.data_directory / TELEMETRY_LOG_DIRECTORY).glob("*.tlog"))],
    "eval": lambda inputs: ["eval", "--model", "penguin", "--data", inputs.tile_directory],
    "demo": lambda _: ["demo", "--out", OUTPUT_NAME],
}


def compare_case(name, arguments, checkouts, round_count):
    """Measure one command in both checkouts, and print its table row."""
    for checkout in checkouts:
        checkout.measure_command(*arguments)
    usages = {checkout: [] for checkout in checkouts}
    for checkout in [*checkouts, *reversed(checkouts)] * round_count:
        usages[checkout].append(checkout.measure_command(*arguments))
    a_s, b_s = (statistics.median(usage.wall_s for usage in usages[checkout]) for checkout in checkouts)
    a_mb, b_mb = (max(usage.peak_mb for usage in usages[checkout]) for checkout in checkouts)
    print(f"| {name} | {a_s:.3f} | {b_s:.3f} | {b_s / a_s:.2f} | {a_mb:,.0f} | {b_mb:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout_a", type=Path, help="the baseline checkout")
    parser.add_argument("checkout_b", type=Path, help="the checkout to compare with it")
    parser.add_argument("data", type=Path, help="the directory of the real data sets, with penguins/ and flights/")
    parser.add_argument("--rounds", type=int, default=3, help="the number of A B B A rounds (default: 3)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="the cases (default: all)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if not (options.data / "penguins/val").is_dir():
        parser.error(f"{options.data} has no penguins/val directory")

    with TemporaryDirectory() as temporary_directory:
        roots = {"a": options.checkout_a, "b": options.checkout_b}
        checkouts = [Checkout(root, Path(temporary_directory, name)) for name, root in roots.items()]
        for checkout in checkouts:
            checkout.compile_packages()
        generator = Checkout(BENCHMARK_DIRECTORY.parent, Path(temporary_directory, "inputs"))
        inputs = Inputs(options.data.resolve(), generator, checkouts)
        print(f"A: {checkouts[0].root}\nB: {checkouts[1].root}\n")
        print("| Case | A, s | B, s | B / A | A peak, MB | B peak, MB |\n|---|---|---|---|---|---|", flush=True)
        for name in options.cases:
            compare_case(name, CASES[name](inputs), checkouts, options.rounds)


if __name__ == "__main__":
    main()
