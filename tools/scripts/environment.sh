# shellcheck shell=bash
# Installs pinned conda-forge environments under the user's cache folder, with
# no root. Source this file.

ferry_root="$(dirname "$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")")"
ferry_cache="${FERRY_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ferry}"
[[ "$ferry_cache" == /* ]] || ferry_cache="$PWD/$ferry_cache"

micromamba_url="${FERRY_MICROMAMBA_URL:-https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0/micromamba-linux-64}"
micromamba_sha256="${FERRY_MICROMAMBA_SHA256:-9496f94a8b78c536573c93d946ec9bba74bd9ff79ee55aaa4b546e30db8f511b}"

say() { echo "ferry: $*" >&2; }

die() {
  say "$@"
  exit 1
}

has() { type -P "$1" >/dev/null; }

# answer_help ARGUMENT...: given --help, prints the script's opening comment and exits.
answer_help() {
  [[ "${1:-}" == -h || "${1:-}" == --help ]] || return 0
  sed -n '1d; /^#/!q; s/^# \?//p' "$0"
  exit
}

fetch_micromamba() {
  local target="$1" partial="$1.partial"
  local remedy="install micromamba, mamba or conda, put it on PATH and run this again"
  say "no micromamba, mamba or conda on PATH; fetching $micromamba_url"
  if has curl; then
    curl --fail --silent --show-error --location --connect-timeout 20 --output "$partial" "$micromamba_url"
  elif has wget; then
    wget --quiet --timeout=20 --tries=2 --output-document="$partial" "$micromamba_url"
  else
    die "there is no curl or wget to fetch it with; $remedy"
  fi || die "the download failed; $remedy"
  if [[ "$(sha256sum <"$partial")" != "$micromamba_sha256 "* ]]; then
    rm -f "$partial"
    die "the download does not have the SHA-256 $micromamba_sha256; $remedy"
  fi
  chmod +x "$partial" && mv "$partial" "$target"
}

# Prints the path of micromamba, mamba or conda.
find_installer() {
  local name
  # A shell set up by one of them has it as a function, and its path in a variable.
  for name in micromamba mamba "${MAMBA_EXE:-}" conda "${CONDA_EXE:-}"; do
    type -P "$name" && return
  done
  local own="$ferry_cache/micromamba"
  [[ -x "$own" ]] || fetch_micromamba "$own" || return
  echo "$own"
}

# environment_prefix NAME SPEC [PACKAGE...]: prints where that environment lives.
# The name follows the contents, so a changed pin makes a new environment.
environment_prefix() {
  local hash
  hash="$({ cat "$2" && for package in "${@:3}"; do echo "$package"; done; } | sha256sum)" || return
  echo "$ferry_cache/$1-${hash:0:12}"
}

# install_environment PREFIX SPEC [PACKAGE...]
# An environment cannot be moved once made, so it is made in place, under a lock,
# and marked complete last. One with no mark was interrupted and is made again.
install_environment() (
  local prefix="$1" installer packages
  [[ "$(uname -sm)" == "Linux x86_64" ]] || die "the pinned tools are for Linux on x86-64, not $(uname -sm)"
  [[ "$prefix" != *[[:space:]]* ]] || die "the compiler cannot live under \"$ferry_cache\"; set FERRY_CACHE_DIR to a path without spaces"
  has flock || die "flock is missing; install util-linux"
  { mkdir -p "$ferry_cache" && exec 9>"$prefix.lock"; } ||
    die "cannot write to $ferry_cache; set FERRY_CACHE_DIR to a folder of yours"
  if ! flock --nonblock 9; then
    say "waiting for another run to finish installing $prefix"
    flock 9 || return
  fi
  [[ ! -e "$prefix/.complete" ]] || return 0

  installer="$(exec 8>"$ferry_cache/micromamba.lock" && flock 8 && find_installer)" || return
  [[ "$installer" != "$ferry_cache"/* ]] || export MAMBA_ROOT_PREFIX="$ferry_cache/mamba"
  mapfile -t packages < <(sed -n 's/^ *- *\([^ #]*\).*/\1/p' "$2")
  say "installing ${2#"$ferry_root"/} into $prefix (first use only)"
  rm -rf "$prefix"
  "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${packages[@]}" "${@:3}" </dev/null >&2 ||
    die "$installer could not install $2; check the network and the free space in $ferry_cache, then run this again"
  touch "$prefix/.complete"
)

# ensure_environment NAME SPEC [PACKAGE...]: prints the environment's folder,
# having installed it if need be.
ensure_environment() {
  local prefix
  prefix="$(environment_prefix "$@")" || return
  [[ -e "$prefix/.complete" ]] || install_environment "$prefix" "${@:2}" || return
  echo "$prefix"
}

ensure_build_environment() { ensure_environment env "$ferry_root/third_party/environment.yml"; }

# run_python SCRIPT ARGUMENT...: becomes a script of this folder, under the pinned Python.
run_python() {
  FERRY_PREFIX="$(ensure_build_environment)" || return
  export FERRY_PREFIX FERRY_CACHE_DIR="$ferry_cache"
  exec "$FERRY_PREFIX/bin/python3" -B "$ferry_root/tools/scripts/$1" "${@:2}"
}
