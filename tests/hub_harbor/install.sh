#!/usr/bin/env bash
# Usage: install.sh FOLDER
# Makes a Python environment with grpohub, Harbor and the plugin. Harbor needs Python 3.12.
set -euo pipefail
folder=$1
torch=$(grep '^torch==' constraints.txt)
if command -v micromamba > /dev/null; then
  # conda-forge also has a CPU build of torch, which spares several GB of CUDA libraries.
  micromamba create --yes --quiet --prefix "$PWD/$folder" --channel conda-forge \
    python=3.12 pip "pytorch-cpu=${torch#torch==}"
elif python3.12 --version > /dev/null 2>&1; then
  python3.12 -m venv --clear "$folder"
else
  echo "Harbor needs Python 3.12. Install python3.12 or micromamba." >&2
  exit 1
fi
# Harbor's dependencies conflict with other pins of constraints.txt.
"$folder/bin/python" -m pip install --quiet \
  --constraint <(grep -E '^(torch|transformers)==' constraints.txt) \
  --requirement tests/hub_harbor/requirements.txt --editable . --editable plugins/harbor
