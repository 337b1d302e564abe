# shellcheck shell=bash
# Finds the GPU and a CUDA toolkit. Source this file after environment.sh.
# shellcheck disable=SC2154 # ferry_root comes from environment.sh.

has_gpu() {
  case "${CUDA_VISIBLE_DEVICES-all}" in "" | -1) return 1 ;; esac
  if has nvidia-smi; then
    [[ "$(nvidia-smi --list-gpus 2>/dev/null)" == *"GPU "[0-9]* ]]
  else
    compgen -G '/dev/nvidia[0-9]*' >/dev/null
  fi
}

# Prints the newest major version of CUDA that the driver runs; 13 with no driver.
driver_cuda_major() {
  local driver=""
  if has nvidia-smi; then
    driver="$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null)" || driver=""
  fi
  if [[ "$driver" =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then echo 12; else echo 13; fi
}

# toolkit_problem FOLDER [MAJOR]: prints why that toolkit cannot build Ferry, or
# nothing if it can. One with a higher major version than MAJOR cannot.
toolkit_problem() {
  local header version
  version="$("$1/bin/nvcc" --version 2>/dev/null)" || version=""
  if [[ ! "$version" =~ release\ ([0-9]+)\.([0-9]+) ]]; then
    echo "has no working bin/nvcc"
    return
  fi
  # 12.8 is the first that accepts the pinned GCC.
  if ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] < 1208)); then
    echo "is CUDA ${BASH_REMATCH[1]}.${BASH_REMATCH[2]}, older than 12.8"
    return
  fi
  if [[ -n "${2:-}" ]] && ((BASH_REMATCH[1] > $2)); then
    echo "is CUDA ${BASH_REMATCH[1]}, which needs a newer driver than CUDA $2"
    return
  fi
  for header in cuda_runtime.h cublas_v2.h nvtx3/nvToolsExt.h; do
    if [[ ! -e "$1/include/$header" && ! -e "$1/targets/x86_64-linux/include/$header" ]]; then
      echo "lacks $header"
      return
    fi
  done
}

# find_cuda install|existing [MAJOR]: prints the folder of a usable toolkit. With
# none, `install` installs one and `existing` prints nothing.
find_cuda() {
  local root="${CUDA_HOME:-${CUDA_PATH:-}}" problem
  if [[ -n "$root" ]]; then
    problem="$(toolkit_problem "$root")"
    if [[ -n "$problem" && "$1" == install ]]; then
      die "$root $problem; point CUDA_HOME at another toolkit, unset it and CUDA_PATH to have one installed, or pass --config=nocuda"
    fi
    echo "$root"
    return
  fi

  local candidates=() reasons=()
  if has nvcc; then candidates+=("$(dirname "$(dirname "$(readlink -f "$(type -P nvcc)")")")"); fi
  candidates+=("${FERRY_SYSTEM_CUDA:-/usr/local/cuda}")
  for root in "${candidates[@]}"; do
    problem="$(toolkit_problem "$root" "${2:-}")"
    if [[ -z "$problem" ]]; then
      echo "$root"
      return
    fi
    reasons+=("$root $problem;")
  done

  local spec=(cuda "$ferry_root/third_party/cuda_environment.yml" cuda-version=13.0)
  [[ "$(driver_cuda_major)" == 13 && "${2:-}" != 12 ]] || spec[2]=cuda-version=12.9
  root="$(environment_prefix "${spec[@]}")"
  if [[ -e "$root/.complete" ]]; then
    echo "$root"
  elif [[ "$1" == install ]]; then
    say "${reasons[*]} installing CUDA ${spec[2]#*=}, about 600 MB to download (--config=nocuda builds without it)"
    ensure_environment "${spec[@]}"
  fi
}
