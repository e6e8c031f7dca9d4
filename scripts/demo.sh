#!/bin/sh
# The four commands, with no GPU, root or ssh. The workspace stays, in demo/, for `patchkit serve`.
# The "host" is thrown away.
set -eu
PATH="$1:$PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM HUP
host="$scratch/host"
mkdir -p demo
cd demo
touch patchkit.toml  # Marks a workspace of its own, even if the clone is one too.

run() {
    printf '\n$ %s\n' "$*"
    "$@"
}

run patchkit pull --from pypi:0.5.11
run patchkit apply ddtree
run patchkit verify --launch

python -m venv --without-pip "$host"
wheel=$(python -c 'from patchkit import wheels; print(wheels.fetch("0.5.11"))')
python -m pip --python "$host/bin/python" install --quiet --no-deps --no-compile "$wheel"

run patchkit push "$host"
run patchkit status "$host"
run patchkit rollback "$host"
