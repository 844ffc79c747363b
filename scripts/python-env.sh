# shellcheck shell=bash
# Sourced from the repository's root: puts the Python tools on PATH, installing them if need be.

target_dir=$(realpath -m "${CARGO_TARGET_DIR:-target}")
venv=$target_dir/venv
if ! cmp -s tests/requirements.txt "$venv/requirements.txt"; then
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --requirement tests/requirements.txt
  cp tests/requirements.txt "$venv/"
fi
PATH=$venv/bin:$PATH
