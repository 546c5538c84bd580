#!/bin/sh
# Writes constraints-cuda.txt: the versions of constraints.txt, except where vLLM needs others.
set -eu
cd "$(dirname "$0")/.."

draft=$(mktemp)
trap 'rm -f "$draft"' EXIT
# uv keeps the versions that it finds in its output file, where it can.
cp constraints.txt "$draft"
.venv/bin/uv pip compile --quiet pyproject.toml --extra all --extra aws --extra vllm \
    --no-header --no-annotate --python-version 3.11.14 \
    --python-platform x86_64-manylinux_2_36 --output-file "$draft"
{
    echo "# The CUDA image's versions, for Python 3.11 on x86-64. Written by docker/pin-cuda.sh."
    cat "$draft"
} > docker/constraints-cuda.txt
