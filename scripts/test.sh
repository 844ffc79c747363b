#!/usr/bin/env bash
# Runs every test. It needs Rust and Python 3.11 or later, and installs the rest under target/.
#
#   scripts/test.sh          the Rust tests, then the black-box tests of the binary
#   scripts/test.sh --full   also many more random cases, a release build under outside tools, a soak, and the archives
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ $# -gt 1 || ${1:---full} != --full ]]; then
  echo "usage: $0 [--full]" >&2
  exit 2
fi
# shellcheck source=scripts/python-env.sh
source scripts/python-env.sh

# The binary is built with the tests, so that their dependencies' features do not cause a second build.
cargo build --locked --workspace --bins --tests
cargo test --locked --workspace
PYPTO_SERVING_BIN=$target_dir/debug/pypto-serving pytest --numprocesses 2 --dist loadfile

if [[ $# == 1 ]]; then
  # So many cases need optimized code. The release profile would drop the assertions and the checks for overflow.
  PROPTEST_CASES=20000 PROPTEST_RNG_SEED=2 cargo test --locked --workspace --lib \
    --config=profile.dev.package.{pypto-router,proptest}.opt-level=2 -- scheduler:: chat::parser:: structured_output::gbnf::
  cargo build --locked --release
  PYPTO_SERVING_BIN=$target_dir/release/pypto-serving pytest --numprocesses 2 --dist loadfile -m 'full or not full'

  # The soak takes its time however fast the machine is, so the remaining parts run beside it.
  scripts/checks/soak.py --minutes 30 --stall-seconds 10 -- "$target_dir/release/pypto-serving" \
    --model tests/fixtures/qwen3-tiny --tp 2 --dp 2 --enable-lora --lora-modules tuned=tests/fixtures/qwen3-tiny-lora &
  soak=$!
  trap 'kill "$soak"' EXIT
  pip install --quiet --requirement tests/full/requirements.txt
  PYPTO_SERVING_BIN=$target_dir/release/pypto-serving pytest -rP tests/full
  PYPTO_SERVING_BIN=$target_dir/release/pypto-serving pytest -rPs -m full tests/golden
  if [[ -d $(rustc --print target-libdir --target aarch64-unknown-linux-gnu) ]]; then
    scripts/checks/test-arm.sh
    scripts/release.sh x86_64 aarch64
  else
    echo "Rust has no aarch64 target here, so the NEON kernels and that archive are not tested" >&2
    scripts/release.sh "$(uname -m)"
  fi
  trap - EXIT
  wait "$soak"
fi
