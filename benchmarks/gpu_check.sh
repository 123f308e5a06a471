#!/usr/bin/env bash
# Runs gpu_check.py without installing roofcal or fetching anything. usage: gpu_check.sh [FOLDER for the archive; default: records]
# It uses $PYTHON, or else the first of .venv and python3 whose torch sees a GPU.
# Packages that this Python lacks are taken from the wheels in $WHEELS (default: .whl; see `make gpu-wheels`).
set -euo pipefail
cd "$(dirname "$0")/.."

probe='
import sys
if sys.version_info < (3, 11):
    sys.exit("roofcal needs Python 3.11 or newer")
import torch
if not torch.cuda.device_count():
    sys.exit("torch %s sees no GPU" % torch.__version__)'
if [[ -n ${PYTHON:-} ]]; then candidates=("$PYTHON"); else candidates=(.venv/bin/python python3); fi
python= refusals=
for candidate in "${candidates[@]}"; do
    if why=$("$candidate" -c "$probe" 2>&1); then python=$candidate && break; fi
    refusals+=$'\n'"  $candidate: ${why##*$'\n'}"
done
if [[ -z $python ]]; then
    echo "error: no Python here can run torch on a GPU. Name one with PYTHON=.$refusals" >&2
    exit 2
fi

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" scripts/gpu_wheels.py unpack "${WHEELS:-.whl}" "$site" || exit 2
ln -s "$PWD" "$site/roofcal"

# Results collect in a folder beside the archive, so that even a killed run leaves them.
parent=${1:-records} name=gpu-check-$(date -u +%Y%m%d-%H%M%S)
results=$parent/$name
mkdir -p "$results"
pack() {
    rm -rf "$site"
    tar -czf - -C "$parent" "$name" >"$results.tar.gz" && rm -rf "$results"
    echo "The records, the test results and this output are in $results.tar.gz"
}
trap pack EXIT
PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} "$python" -P -u benchmarks/gpu_check.py "$results" 2>&1 |
    tee -i "$results/output.txt"
