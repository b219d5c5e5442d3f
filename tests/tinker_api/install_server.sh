#!/usr/bin/env bash
# Makes the virtual environment $1, with SkyRL's server for the Tinker API on JAX's CPU build.
# It takes torch and uv from .venv, and has an older transformers of its own.
set -euo pipefail
here=$(dirname "$0")
"$here/../extend_venv.sh" "$1" --no-compile 'skyrl[tinker,jax]==0.3.0' 'transformers[kernels]' \
    --requirement "$here/requirements.txt"
# Before Python 3.12, pydantic refuses the typing.TypedDict that the server uses.
site_packages=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo 'import typing, typing_extensions; typing.TypedDict = typing_extensions.TypedDict' \
    >"$site_packages/typed_dict.pth"
