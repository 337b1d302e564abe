#!/bin/bash
# The `run` script of a bundle.
set -uo pipefail
bundle="$(dirname "$(readlink -f "$0")")"

usage() {
  cat <<'USAGE'
usage: run [--list] [--timeout=SECONDS] [NAME...] [-- ARGUMENT...]

Runs the bundle's programs one after another: all of them, or those named.
A NAME is a label, a target's name (wildcards work), or one of the groups
tests, tools and benchmarks. Each program gets the ARGUMENTs, and is stopped
after the timeout (default: 600; 0 for none). Set CUBLAS_DIR if cuBLAS is not found.
USAGE
}

list=false timeout=600 names=()
while (($#)) && [[ "$1" != -- ]]; do
  case "$1" in
    -h | --help) usage && exit ;;
    --list) list=true ;;
    --timeout=*) timeout="${1#*=}" ;;
    -*) echo "run: unknown option $1; a program's own options go after --" >&2 && exit 2 ;;
    *) names+=("$1") ;;
  esac
  shift
done
arguments=("${@:2}")

# Prints the folder that holds cuBLAS: the toolkit's, or that of NVIDIA's wheel.
find_cublas() {
  local folder cuda="${CUDA_HOME:-/usr/local/cuda}"
  for folder in "${CUBLAS_DIR:-}" "$cuda/lib64" "$cuda/lib"; do
    compgen -G "$folder/libcublas.so.*" >/dev/null && echo "$folder" && return
  done
  python3 - 2>/dev/null <<'PYTHON'
import glob, os, sys
found = [f for p in sys.path for f in glob.glob(p + "/nvidia/*/lib/libcublas.so.*")]
print(os.path.dirname(max(found, key=os.path.basename)))
PYTHON
}

# matches NAME KIND LABEL
matches() {
  # shellcheck disable=SC2053 # NAME is a pattern.
  [[ "$1" == "$2s" || "$3" == $1 || "${3##*:}" == $1 || "$3" == "$1:${1##*/}" ]]
}

# selected KIND LABEL
selected() {
  local name
  for name in "${names[@]:-*}"; do
    matches "$name" "$1" "$2" && return
  done
  return 1
}

# programs.sh has a line for each program: program KIND LABEL [VARIABLE=VALUE...] PATH [ARGUMENT...]
for_each_program() {
  local action=("$@")
  # shellcheck disable=SC2329 # Called from programs.sh.
  program() { "${action[@]}" "$@"; }
  # shellcheck source=/dev/null
  source "$bundle/programs.sh"
}

note_match() { if matches "$@"; then found=true; fi; }

print_program() { if selected "$1" "$2"; then printf '%-10s %s\n' "$1" "$2"; fi; }

run_program() {
  selected "$1" "$2" || return 0
  local kind="$1" label="$2" start="$SECONDS" folder="$files/runfiles/ferry" scratch status=0
  local command=("${@:3}") variables=(
    "LD_LIBRARY_PATH=$files/lib${cublas:+:$cublas}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    "RUNFILES_DIR=$files/runfiles"
  )
  scratch="$(mktemp -d)" || exit
  case "$kind" in
    test) variables+=("TEST_SRCDIR=$files/runfiles" TEST_WORKSPACE=ferry "TEST_TMPDIR=$scratch") ;;
    tool) variables+=("BUILD_WORKING_DIRECTORY=$PWD") ;;
    # Google Benchmark writes --benchmark_out relative to where it runs.
    benchmark) command=("${command[@]/#.\//$folder/}") folder="$PWD" ;;
  esac
  echo "=== $label"
  (cd "$folder" && timeout --foreground --kill-after=5 "$timeout" env "${variables[@]}" "${command[@]}" "${arguments[@]}") || status=$?
  rm -rf "$scratch"
  if ((status == 0)); then
    passed=$((passed + 1))
    summary+=("PASSED $label ($((SECONDS - start)) s)")
  else
    failed=$((failed + 1))
    ((status != 124)) || status="124, timed out"
    summary+=("FAILED $label ($((SECONDS - start)) s, exit status $status)")
  fi
}

for name in "${names[@]:-*}"; do
  found=false
  for_each_program note_match "$name"
  $found || { echo "run: no program matches $name; see --list" >&2 && exit 2; }
done
if $list; then
  for_each_program print_program
  exit
fi

# A large bundle keeps its files in an archive.
files="$bundle"
if [[ -e "$bundle/files.tar.gz" ]]; then
  files="$(mktemp -d)" || exit
  trap 'rm -rf "$files"' EXIT
  tar --extract --gzip --no-same-owner --file="$bundle/files.tar.gz" --directory="$files" || exit
fi

cublas="$(find_cublas)" passed=0 failed=0 summary=()
for_each_program run_program
printf '%s\n' "" "${summary[@]}" "$passed passed, $failed failed"
((failed == 0))
