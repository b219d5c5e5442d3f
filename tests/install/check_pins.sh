#!/usr/bin/env bash
# Resolves constraints.txt against PyPI for the platforms that users have, and installs nothing.
# An install proves less: it covers one platform, one Python and perhaps a CPU build of torch.
set -euo pipefail
cd "$(dirname "$0")/../.."
linux=x86_64-manylinux_2_28
macos=aarch64-apple-darwin
# torch has no wheel for an older macOS.
export MACOSX_DEPLOYMENT_TARGET=14.0

# Usage: resolve PLATFORM PYTHON CONSTRAINTS EXTRA...
resolve() {
  local platform=$1 python=$2 constraints=$3
  shift 3
  echo "Resolving the extras $* for Python $python on $platform:"
  "${UV:-uv}" pip compile pyproject.toml --quiet --no-annotate "${@/#/--extra=}" \
    --python-platform "$platform" --python-version "$python" --constraint "$constraints" \
    --output-file "$scratch/resolved.txt" --upgrade
  grep -E '^(fla-core|torch|transformers|triton|vllm)==' "$scratch/resolved.txt" | xargs echo " "
}

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# vLLM pins its own torch and caps other packages, so of our pins only transformers holds beside it.
# The floor keeps the resolver from falling back to an old release.
grep '^transformers==' constraints.txt >"$scratch/vllm.txt"
echo 'vllm>=0.36' >>"$scratch/vllm.txt"

for python in 3.11 3.14; do
  resolve "$linux" "$python" constraints.txt dev gpu
  resolve "$macos" "$python" constraints.txt dev gpu
  resolve "$linux" "$python" "$scratch/vllm.txt" gpu vllm
done
