#!/usr/bin/env bash
# Runs a command in CANN's environment. That script is not written for `set -eu`.
: "${CANN_SET_ENV:=/usr/local/Ascend/cann/set_env.sh}"
if [[ ! -r $CANN_SET_ENV ]]; then
  echo "CANN_SET_ENV: cannot read $CANN_SET_ENV" >&2
  exit 2
fi
command=("$@")
set --
# shellcheck disable=SC1090
source "$CANN_SET_ENV"
exec "${command[@]}"
