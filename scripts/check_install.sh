#!/bin/sh
# Before a release: installs evalray as a stranger would, each way into an empty environment, and
# runs a short demo there. It checks the last commit, with the newest versions allowed. Needs uv.
#   scripts/check_install.sh [pip:wheel] [pip:git] [uv:wheel] [uv:git]    (by default, all four)
# PYTHON picks the interpreter, and DEMO_FLAGS adds to the demo's. pip and uv read their own
# variables, such as UV_TORCH_BACKEND=cpu.
set -eu

[ $# -gt 0 ] || set -- pip:wheel pip:git uv:wheel uv:git
for way; do
    case $way in
        pip:wheel | pip:git | uv:wheel | uv:git) ;;
        *) echo "'$way' is none of pip:wheel, pip:git, uv:wheel and uv:git." >&2; exit 2 ;;
    esac
done

python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
git clone --quiet "$(dirname "$0")/.." "$work/clone"
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
uv build --quiet --python "$python" --out-dir dist clone

for way; do
    echo "== $way"
    case $way in
        *:wheel) source=$(echo dist/*.whl) ;;
        *:git) source=git+file://localhost$work/clone ;;
    esac
    case $way in
        pip:*) "$python" -m venv venv; venv/bin/pip install --quiet --no-compile "$source" ;;
        uv:*) uv venv --quiet --python "$python" venv; uv pip install --quiet --python venv "$source" ;;
    esac
    venv/bin/evalray --version
    venv/bin/evalray doctor
    # shellcheck disable=SC2086 # several words
    venv/bin/evalray demo -n 2 --completion-len 20 -o run ${DEMO_FLAGS:-}
    test -s run/report.html
    rm -rf venv run
done
echo "Passed: $*"
