#!/bin/sh
# The four commands, with no GPU, root or ssh. The workspace and the "host" are thrown away.
set -eu
PATH="$1:$PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM HUP
cd "$scratch"

run() {
    printf '\n$ %s\n' "$*"
    "$@"
}

run patchkit pull --from pypi:0.5.11
run patchkit apply ddtree
run patchkit verify --launch

python -m venv --without-pip host
wheel=$(python -c 'from patchkit import wheels; print(wheels.fetch("0.5.11"))')
python -m pip --python host/bin/python install --quiet --no-deps --no-compile "$wheel"

run patchkit push ./host
run patchkit status ./host
run patchkit rollback ./host
