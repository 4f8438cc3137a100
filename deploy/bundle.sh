#!/usr/bin/env bash
# Builds an offline bundle for install.sh in a directory, for example on a USB drive.
# Run it with network access, on a Jetson with the same JetPack release as the aircraft's.
set -euo pipefail
bundle=$(realpath -m "${1:?usage: bundle.sh DIRECTORY}")
deploy=$(dirname "$(realpath "$0")")
python=/usr/bin/python3
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT

apt_packages=()
"$python" -c 'import ensurepip' 2>/dev/null || apt_packages+=(python3-venv)
requirements=(pip "$deploy/..")
if [ -e /etc/nv_tegra_release ]; then # pycuda has no wheels, and compiles against JetPack's CUDA
  export PATH="/usr/local/cuda/bin:$PATH" CUDA_ROOT=/usr/local/cuda
  command -v nvcc >/dev/null || apt_packages+=(nvidia-jetpack)
  dpkg -s python3-dev g++ >/dev/null 2>&1 || apt_packages+=(python3-dev g++)
  requirements=(pip "$deploy/..[tensorrt]")
fi
if ((${#apt_packages[@]})); then
  apt-get update -qq
  apt-get install -y -qq "${apt_packages[@]}"
fi

requirements+=('onnxruntime!=1.21.*,!=1.22.*') # these are reported to abort on Orin modules
"$python" -m venv "$build_directory/venv"
"$build_directory/venv/bin/pip" wheel --quiet --wheel-dir "$build_directory/wheels" "${requirements[@]}" 'numpy<2'
rm -f "$build_directory"/wheels/opencv_* # it would shadow the system's OpenCV, which has GStreamer
mkdir -p "$bundle"
rm -f "$bundle"/wheels/*.whl
cp -r "$build_directory/wheels" "$deploy"/{install.sh,edgecount.service,edgecount-gphoto2.service,configs} "$bundle"
"$python" -c 'import platform, sys; print(platform.machine(), "Python %d.%d" % sys.version_info[:2])' >"$bundle/made-for"
echo "The bundle is in $bundle. On the aircraft, run: sudo bash $bundle/install.sh"
