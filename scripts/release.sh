#!/usr/bin/env bash
# Makes the release archives of the commit that is checked out, in target/dist. See docs/install.md.
#
#   scripts/release.sh [x86_64] [aarch64] [--no-default-features]
#
# The first archive is always the sources with every crate that they need. The binaries are built from that, offline.
set -euo pipefail
cd "$(dirname "$0")/.."

# The oldest supported glibc is that of RHEL 8, openEuler 20.03 and Kylin V10. Zig links against it on any host.
glibc=2.28
tools=(cargo-zigbuild==0.24.0 ziglang==0.17.1)

fail() {
  echo "$0: $1" >&2
  exit "${2:-1}"
}

features=()
if [[ ${*: -1} == --no-default-features ]]; then
  features=(--no-default-features)
  set -- "${@:1:$#-1}"
fi
for arch in "$@"; do
  [[ $arch == x86_64 || $arch == aarch64 ]] || fail "expected x86_64 or aarch64, not '$arch'" 2
  [[ -d $(rustc --print target-libdir --target "$arch-unknown-linux-gnu") ]] ||
    fail "first run: rustup target add $arch-unknown-linux-gnu" 2
  scripts/checks/emulated.sh "$arch" true || fail "the $arch binary could not be tried here" 2
done
git diff --quiet HEAD || echo "$0: uncommitted changes are left out" >&2

root=$PWD
dist=$(realpath -m "${CARGO_TARGET_DIR:-target}")/dist
name=pypto-serving-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
work=$dist/work
source=$work/$name-source
commit=$(git rev-parse HEAD)
SOURCE_DATE_EPOCH=$(git log -1 --format=%ct)
export SOURCE_DATE_EPOCH

# pack FOLDER: nothing in the archive depends on who made it, or when.
pack() {
  tar -C "$work" --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
    --mode=a+rX,go-w -c "$1" | gzip -n >"$dist/$1.tar.gz"
  (cd "$dist" && sha256sum "$1.tar.gz" >"$1.tar.gz.sha256")
  echo "$dist/$1.tar.gz"
}

make_source() {
  # Crates that stay in place are not built again.
  mkdir -p "$source"
  find "$source" -mindepth 1 -maxdepth 1 ! -name vendor -exec rm -rf {} +
  mkdir "$source/.cargo"
  git archive HEAD | tar -x --touch -C "$source"
  (cd "$source" && cargo vendor --locked --versioned-dirs >.cargo/vendor.toml 2>"$work/vendor.log") ||
    fail "$(cat "$work/vendor.log")"
  mv "$source/.cargo/vendor.toml" "$source/.cargo/config.toml"
  pack "$name-source"
}

# make_binary ARCH
make_binary() {
  local target=$1-unknown-linux-gnu folder=$work/$name-$1-linux run needed
  (cd "$source" &&
    cargo-zigbuild zigbuild --frozen --release "${features[@]}" --target "$target.$glibc" --target-dir "$work/target")
  rm -rf "$folder"
  install -D -t "$folder/bin" "$work/target/$target/release/pypto-serving"
  cp -r "$source"/{LICENSE,README.md,deploy,docs} "$folder"

  needed=$(readelf --version-info "$folder/bin/pypto-serving" | grep -oP 'GLIBC_\K[\d.]+' | sort -V | tail -n 1)
  printf '%s\n' "$needed" "$glibc" | sort -V -C || fail "the $1 binary needs glibc $needed, not $glibc"

  run=("$root/scripts/checks/emulated.sh" "$1" "$folder/bin/pypto-serving")
  [[ $("${run[@]}" --version) == *"${commit:0:12}"* ]] || fail "the $1 binary does not name commit $commit"
  (cd / && "${run[@]}" --model "$root/tests/fixtures/qwen3-tiny" --backend cpu --tp 2 --prompt a --max-new-tokens 8) \
    >"$work/trial.log" 2>&1 || fail "the $1 binary cannot generate: $(cat "$work/trial.log")"

  mkdir -p "$folder"/share/{bash-completion/completions,fish/vendor_completions.d,zsh/site-functions}
  "${run[@]}" completions bash >"$folder/share/bash-completion/completions/pypto-serving"
  "${run[@]}" completions fish >"$folder/share/fish/vendor_completions.d/pypto-serving.fish"
  "${run[@]}" completions zsh >"$folder/share/zsh/site-functions/_pypto-serving"
  pack "$name-$1-linux"
}

make_source
if [[ $# -gt 0 ]]; then
  [[ -d $work/venv ]] || python3 -m venv "$work/venv"
  "$work/venv/bin/pip" install --quiet "${tools[@]}"
  PATH=$work/venv/bin:$PATH
fi
for arch in "$@"; do
  make_binary "$arch"
done
