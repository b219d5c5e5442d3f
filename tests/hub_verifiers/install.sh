#!/usr/bin/env bash
# Usage: install.sh FOLDER VERSION
# Makes a virtual environment with that release of verifiers, and puts the environments of its
# source distribution in FOLDER/fixtures.
set -euo pipefail
folder=$1
version=$2
# verifiers needs an older openai than constraints.txt has.
tests/extend_venv.sh "$folder" --constraint <(grep '^torch==' constraints.txt) "verifiers==$version" uv
"$folder/bin/python" -m pip download --quiet --no-deps --no-binary verifiers --dest "$folder" "verifiers==$version"
tar --extract --file "$folder/verifiers-$version.tar.gz" --directory "$folder" --strip-components 3 \
  "verifiers-$version/tests/v1/fixtures"
