#!/usr/bin/env bash
# Serves a model as a task-submit task, with one rank for each card that the queue grants:
#
#   deploy/task-submit.sh 8 --model /models/Qwen3-14B --backend cpu --port 8899 --log-dir logs
#
# Without --max-time 0, the queue would end the server after 300 seconds.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 RANKS FLAG..." >&2
  exit 2
fi
ranks=$1
shift

# The queue replaces {} with the cards. Quoting keeps a {} inside a flag from being replaced too.
# With exec, the task's exit status and signals are the server's own.
exec task-submit --device auto --device-num "$ranks" --max-time 0 \
  --run "exec pypto-serving --tp $ranks $(printf '%q ' "$@")--devices {}"
