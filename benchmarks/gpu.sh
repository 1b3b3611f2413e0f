#!/usr/bin/env bash
# Every GPU test and benchmark in one go, on a machine that has torch but no network.
#
#   benchmarks/gpu.sh wheels 3.12    # where there is a network: fetches Hydra and pydantic into .whl/
#   benchmarks/gpu.sh run FOLDER     # on the GPU machine: leaves its logs and a report in FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

wheels() {
  # Hydra's parser is published without a wheel, and pip fetches only wheels for another Python.
  "$python" -m pip wheel --quiet --wheel-dir "$scratch" 'hydra-core>=1.3,<1.4'
  rm -rf .whl
  "$python" -m pip download --quiet --dest .whl --find-links "$scratch" --only-binary=:all: \
    --python-version "$1" --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
    'hydra-core>=1.3,<1.4' 'pydantic>=2.7'
}

run() {
  local out=$1 status=0
  mkdir -p "$out"
  "$python" -m pip install --quiet --no-index --no-deps --target "$scratch/site" .whl/*.whl
  export PYTHONPATH=$PWD:$scratch/site PYTHONUNBUFFERED=1
  # A step that fails does not stop the later ones.
  step() { "${@:2}" 2>&1 | tee -a "$out/$1.log" || status=1; }
  step machine nvidia-smi
  step machine "$python" -m scaling topo
  step machine "$python" -m scaling doctor
  step tests "$python" -m pytest -m gpu tests/gpu
  step benchmarks "$python" -m benchmarks roofline-gpu mfu
  step roofline "$python" -m scaling.roofline device=cuda "out=$scratch/roofline"
  step roofline "$python" -m scaling report "$scratch/roofline" -o "$scratch/report"
  step roofline cp "$scratch/roofline/result.json" "$scratch/report/report.html" "$out"
  return $status
}

case ${1:-} in
  wheels | run) "$1" "${2:?give a Python version or a folder}" ;;
  *) sed -n '2,5s/^# \{0,1\}//p' "$0" >&2 && exit 2 ;;
esac
