#!/usr/bin/env bash
# Runs a command where programs for another architecture start under qemu-user, as a router's workers must:
#
#   scripts/checks/emulated.sh aarch64 COMMAND...
#
# It needs qemu-user, that architecture's libc6 cross package, and Linux 6.7, where a user namespace has
# binary formats of its own. Nothing changes for the rest of the machine. QEMU_CPU picks the processor.
set -euo pipefail

case ${2:+$1} in
  aarch64) machine='\xb7\x00' ;;
  x86_64) machine='\x3e\x00' ;;
  *) echo "usage: $0 aarch64|x86_64 COMMAND..." >&2 && exit 2 ;;
esac
arch=$1
shift
[[ $arch == "$(uname -m)" ]] && exec "$@"
qemu=$(command -v "qemu-$arch") || { echo "$0: qemu-$arch is missing; install qemu-user" >&2 && exit 2; }

export QEMU_LD_PREFIX=${QEMU_LD_PREFIX:-/usr/$arch-linux-gnu}
formats=/proc/sys/fs/binfmt_misc
# An ELF header names its machine at byte 18.
exec unshare --user --map-root-user --mount bash -c \
  "mount -t binfmt_misc none $formats && echo \"\$0\" >$formats/register && exec \"\$@\"" \
  ":$arch:M:18:$machine::$qemu:" "$@"
