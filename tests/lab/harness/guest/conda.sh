# shellcheck shell=bash
# The part of conda's shell function that launchers use. Like the real one, it fails under `set -u`.
conda() {
  if [ "$1" != activate ]; then
    echo "conda $1: a lab host has only 'conda activate'" >&2
    return 2
  fi
  local prefix
  case ${2:-base} in
    base) prefix=/opt/conda ;;
    /*) prefix=$2 ;;
    *) prefix=/opt/conda/envs/$2 ;;
  esac
  if [ ! -d "$prefix" ]; then
    echo "EnvironmentNameNotFound: Could not find conda environment: $2" >&2
    return 1
  fi
  export CONDA_PREFIX_1="$CONDA_PREFIX" CONDA_PREFIX="$prefix" CONDA_DEFAULT_ENV="${2:-base}"
  export PATH="$prefix/bin:$PATH"
}
