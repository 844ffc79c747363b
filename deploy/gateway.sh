#!/usr/bin/env bash
# Puts vllm-router in front of some servers. Any further flags are vllm-router's:
#
#   pip install vllm-router==0.1.17
#   deploy/gateway.sh http://host1:8000 http://host2:8000 --host 0.0.0.0 --port 30000
#
# A server that is stopping answers 503 and then closes its port. Either way the request is tried again,
# and the first health check that fails takes the server out until it is ready again.
set -euo pipefail

if [[ ${1:-} != http* ]]; then
  echo "usage: $0 URL... [FLAG...]" >&2
  exit 2
fi
exec vllm-router --policy cache_aware --worker-startup-check-interval 1 \
  --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 \
  --retry-max-retries 10 --retry-initial-backoff-ms 100 --retry-max-backoff-ms 2000 --disable-circuit-breaker \
  --worker-urls "$@"
