"""Lists the classes and functions of NVIDIA's real Python bindings, on a machine with no GPU.

    python .ci/nvidia_api.py OUTPUT_DIRECTORY

It writes one JSON file per release. The tests check their doubles against these when EDGECOUNT_NVIDIA_API
names the directory. Stub libraries replace those that the bindings link, which is enough to import them.
It needs gcc, g++ and binutils.
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = {
    "tensorrt-10.3": "tensorrt-cu12-bindings==10.3.0",
    "tensorrt-10.16": "tensorrt-cu12-bindings==10.16.1.11",
    "tensorrt-11": "tensorrt-cu13-bindings==11.4.0.106",
    "pycuda": "pycuda==2026.1",
}

CUDA_HEADERS = [
    *(f"nvidia-cuda-{part}==13.0.*" for part in ("runtime", "crt", "cccl", "profiler-api")),
    "nvidia-curand==10.4.0.*",
]


def describe_module(module_name):
    """Return, by dotted name, a callable's docstring, which has its signature, or a constant's value."""
    module = importlib.import_module(module_name)
    names = {"__version__": getattr(module, "__version__", None)}

    def add_members(owner, prefix):
        for name in dir(owner):
            if not name.startswith("_") or name in ("__init__", "__int__"):
                member = getattr(owner, name)
                is_constant = not callable(member) and hasattr(member, "__int__")
                names[prefix + name] = int(member) if is_constant else str(member.__doc__)
                if inspect.isclass(member) and not prefix:
                    add_members(member, f"{name}.")

    add_members(module, "")
    return names


def build_stub_library(library, symbols=()):
    source = "".join(f"void {symbol}(void) {{}}\n" for symbol in symbols)
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


def install_package(package, directory):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--target"]
    if package.startswith("pycuda"):
        subprocess.run([*pip, directory / "cuda", "--no-deps", *CUDA_HEADERS], check=True)
        for name in ("libcuda.so", "libcurand.so"):
            build_stub_library(directory / name)
    build_environment = {
        "CPATH": directory / "cuda/nvidia/cu13/include",
        "CUDA_ROOT": directory,
        "LIBRARY_PATH": directory,
        "CXXFLAGS": "-O0 -g0 -w",
        "LDFLAGS": "-Wl,--no-as-needed",
    }
    subprocess.run([*pip, directory, package, "numpy"], env={**os.environ, **build_environment}, check=True)
    (extension,) = [*directory.glob("tensorrt_bindings/*.so"), *directory.glob("pycuda/_driver*.so")]
    undefined = subprocess.check_output(["nm", "-D", "-u", extension], text=True)
    symbols = [name for name in re.findall(r" U (\w+)$", undefined, re.MULTILINE) if not re.match("_?Py|dl", name)]
    linked = subprocess.check_output(["readelf", "-d", extension], text=True)
    for name in re.findall(r"\[(lib(?:nv|cu).*)\]", linked):
        build_stub_library(directory / name, symbols)


def main(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for release, package in PACKAGES.items():
        with tempfile.TemporaryDirectory() as directory:
            install_package(package, Path(directory))
            module = "pycuda.driver" if release == "pycuda" else "tensorrt_bindings"
            environment = {**os.environ, "LD_LIBRARY_PATH": directory, "PYTHONPATH": directory}
            names = subprocess.check_output([sys.executable, __file__, "--describe", module], env=environment)
            (output_directory / f"{release}.json").write_bytes(names)


if __name__ == "__main__":
    if sys.argv[1] == "--describe":
        json.dump(describe_module(sys.argv[2]), sys.stdout)
    else:
        main(Path(sys.argv[1]))
