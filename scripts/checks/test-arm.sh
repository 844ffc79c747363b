#!/usr/bin/env bash
# Tests the NEON kernels under qemu-user, as a processor with i8mm and BF16 and as one without.
# It needs Rust's aarch64-unknown-linux-gnu target, aarch64-linux-gnu-gcc and qemu-aarch64.
set -euo pipefail
cd "$(dirname "$0")/../.."

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
for processor in max:neon-i8mm,neon,portable neoverse-n1:neon,portable; do
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu ${processor%:*} -L /usr/aarch64-linux-gnu" \
    EXPECTED_KERNELS=${processor#*:} \
    cargo test --locked --package pypto-kernels --target aarch64-unknown-linux-gnu --test cpu
done
