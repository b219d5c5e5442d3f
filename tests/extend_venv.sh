#!/usr/bin/env bash
# Usage: extend_venv.sh FOLDER PIP_ARGUMENT...
# Makes a virtual environment that sees the packages of .venv, and installs more of its own.
set -euo pipefail
folder=$1
shift
site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
shared=$(.venv/bin/python -c "$site_packages")
.venv/bin/python -m venv --clear --without-pip "$folder"
echo "import site; site.addsitedir('$shared')" > "$("$folder/bin/python" -c "$site_packages")/shared.pth"
"$folder/bin/python" -m pip install --quiet "$@"
