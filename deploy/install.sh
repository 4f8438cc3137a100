#!/usr/bin/env bash
# Installs or upgrades edgecount as a service, on JetPack 6.1 or later. It is idempotent, and preserves the config and
# the flights. Run from a bundle that bundle.sh built, it needs no network.
set -euo pipefail
script_directory=$(dirname "$(realpath "$0")")
python=/usr/bin/python3
config='' root=''

fail() {
  echo "install.sh: $*" >&2
  exit 1
}

has_version() { # MODULE MAJOR MINOR
  "$python" -c "import sys, $1; sys.exit([int(part) for part in $1.__version__.split('.')[:2]] < [$2, $3])"
}

while (($#)); do
  case $1 in
  --config) config=$(realpath -e "${2:?--config needs a file}") ;;
  --root) root=$(realpath -m "${2:?--root needs a directory}") ;; # a test install: nothing outside that directory is modified
  *) fail "usage: install.sh [--config FILE] [--root DIRECTORY]" ;;
  esac
  shift 2
done
prefix=$root/opt/edgecount
installed_config=$root/etc/edgecount/edgecount.yaml
[ -n "$root" ] || [ "$EUID" = 0 ] || fail "run it with sudo"
[ -n "$config" ] || [ -e "$installed_config" ] || fail "copy one of $script_directory/configs, edit it, and give it as --config"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "Python 3.10 or later is required, as in JetPack 6.1"
"$python" -c 'import cv2' || fail "the system has no OpenCV: sudo apt install nvidia-jetpack"
if [ -e /etc/nv_tegra_release ]; then
  "$python" -c 'import tensorrt' || fail "the system has no TensorRT: sudo apt install nvidia-jetpack"
  has_version tensorrt 10 3 || fail "TensorRT 10.3 or later is required: upgrade to JetPack 6.1 or later"
  has_version cv2 4 8 || fail "OpenCV 4.8 or later is required: sudo apt install nvidia-jetpack"
fi

bundle=$script_directory
if [ ! -d "$bundle/wheels" ]; then
  bundle=$(mktemp -d)
  trap 'rm -rf "$bundle"' EXIT
  bash "$script_directory/bundle.sh" "$bundle" >/dev/null
fi
platform=$("$python" -c 'import platform, sys; print(platform.machine(), "Python %d.%d" % sys.version_info[:2])')
[ "$platform" = "$(cat "$bundle/made-for")" ] || fail "the bundle is for $(cat "$bundle/made-for"), but this host is $platform"

echo "== Installing to $prefix"
umask 022
# The previous version remains in use until the new one passes the import and config checks.
mkdir -p "$prefix"
venv=$(mktemp -d "$prefix/venv-XXXXXX")
chmod 755 "$venv"
"$python" -m venv --system-site-packages --without-pip "$venv"
pip=("$bundle"/wheels/pip-*.whl)
"$venv/bin/python" "${pip[0]}/pip" install --quiet --no-index --no-deps --ignore-installed "$bundle"/wheels/*.whl
"$venv/bin/python" -c 'import edgecount.api.doctor, edgecount.api.run, edgecount.onboard.flight_loop'
"$venv/bin/edgecount" run --config "${config:-$installed_config}" --help >/dev/null # fails on an unknown key
[ -n "$root" ] || systemctl stop edgecount 2>/dev/null || true
ln -sfn "$(basename "$venv")" "$prefix/current"
find "$prefix" -maxdepth 1 -name 'venv-*' ! -path "$venv" -exec rm -rf {} +

install -D -m 644 "$script_directory/edgecount.service" "$root/etc/systemd/system/edgecount.service"
if [ -n "$config" ] && [ "$config" != "$installed_config" ]; then
  install -D -m 640 --backup=numbered "$config" "$installed_config" # mode 640, since it may contain the live page's token
fi
is_tethered=false
if grep -Eq "^source: *[\"']?/var/lib/edgecount/inbox/?[\"']?[[:space:]]*(#.*)?$" "$installed_config"; then
  is_tethered=true
  install -D -m 644 "$script_directory/edgecount-gphoto2.service" "$root/etc/systemd/system/edgecount-gphoto2.service"
fi
if [ -n "$root" ]; then
  echo "Installed under $root, without the user, the serial port permissions or the service"
  exit
fi

echo "== Creating the edgecount user and its directories, and configuring the serial port"
id edgecount >/dev/null 2>&1 || useradd --system --user-group --home-dir /var/lib/edgecount --shell /usr/sbin/nologin edgecount
for group in dialout video render plugdev; do
  if getent group "$group" >/dev/null; then usermod --append --groups "$group" edgecount; fi
done
[ -z "${SUDO_USER:-}" ] || usermod --append --groups edgecount "$SUDO_USER" # to read the flights
chgrp edgecount "$installed_config"
install -d -o edgecount -g edgecount -m 750 /var/lib/edgecount
install -d -o edgecount -g edgecount -m 2770 /var/lib/edgecount/inbox
ln -sfn "$prefix/current/bin/edgecount" /usr/local/bin/edgecount
systemctl disable --now nvgetty 2>/dev/null || true # a login console that occupies the 40-pin header's UART

systemctl daemon-reload
if $is_tethered; then
  echo "== Setting up gphoto2 for the tethered camera"
  command -v gphoto2 >/dev/null || { apt-get update -qq && apt-get install -y -qq gphoto2; } ||
    echo "gphoto2 is not installed, so no photo will be downloaded. With a network, run: sudo apt install gphoto2"
  systemctl enable --now --no-block edgecount-gphoto2
else
  systemctl disable --now edgecount-gphoto2 2>/dev/null || true
fi

echo "== Building the engine, which takes minutes the first time, and running the pre-flight checks"
(cd /var/lib/edgecount && runuser -u edgecount -- env -u XDG_CACHE_HOME HOME=/var/lib/edgecount "$prefix/current/bin/edgecount" doctor --config "$installed_config") ||
  echo "Fix the failed checks before you fly."
systemctl enable --now --no-block edgecount
sync
echo "edgecount now starts at every boot. Follow it with: journalctl -fu edgecount"
