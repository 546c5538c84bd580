#!/bin/sh
# Build the environment in which the official vLLM wheel runs on a CPU: setup.sh FOLDER
set -eu

venv=${1:?usage: setup.sh FOLDER}
here=$(cd "$(dirname "$0")" && pwd)
root=$here/../..
python=$venv/bin/python

recipe=$(cat "$here/setup.sh" "$here/requirements.txt" "$root/pyproject.toml" | cksum)
[ "$(cat "$venv/.recipe" 2>/dev/null)" = "$recipe" ] && exit 0

[ -x "$python" ] || python3 -m venv "$venv"
# pip, unlike uv, follows the pip configuration that may offer a CPU build of torch.
"$python" -m pip install --quiet --no-compile "$(grep '^torch==' "$here/requirements.txt")" uv
install() { "$venv/bin/uv" pip install --quiet --python "$python" "$@"; }

install --no-deps vllm==0.35.0
# The wheel lists its common requirements first; torch, media and GPU packages follow.
"$python" - > "$venv/vllm-common.txt" <<'PYTHON'
from importlib.metadata import requires
from itertools import takewhile

print(*takewhile(lambda line: not line.startswith("torch"), requires("vllm")), sep="\n")
PYTHON
# With the dev extra, since pytest imports every test file before it selects.
install -r "$here/requirements.txt" -r "$venv/vllm-common.txt" --editable "${root}[dev]"
# Triton reads this on import, and transformers imports Triton before any test starts.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo 'import os; os.environ.setdefault("TRITON_INTERPRET", "1")' > "$packages/triton-on-cpu.pth"
# Compiling everything takes minutes, so the tests compile what they import. Ray's start cannot wait.
"$python" -m compileall -q "$packages/ray" > /dev/null || true
echo "$recipe" > "$venv/.recipe"
