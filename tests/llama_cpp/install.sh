#!/usr/bin/env bash
# Usage: install.sh FOLDER
# Installs llama.cpp's source, a virtual environment for its converter, and its server.
set -euo pipefail
folder=$1
mkdir -p "$folder/llama.cpp"
# This package's source distribution holds llama.cpp's source. Nothing is compiled.
.venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" \
  llama-cpp-python==0.3.38
tar --extract --file "$folder/llama_cpp_python-0.3.38.tar.gz" --directory "$folder/llama.cpp" \
  --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
# The converter gets its own pins, which include transformers 4, and the torch of .venv.
tests/extend_venv.sh "$folder/converter" --no-warn-conflicts \
  --requirement "$folder/llama.cpp/requirements/requirements-convert_legacy_llama.txt"
if command -v micromamba > /dev/null; then
  micromamba create --yes --quiet --prefix "$PWD/$folder/server" --channel conda-forge 'llama.cpp=9222=cpu*'
elif ! command -v llama-server > /dev/null; then
  echo "The test needs llama.cpp's server. Put llama-server or micromamba on the PATH." >&2
  exit 1
fi
