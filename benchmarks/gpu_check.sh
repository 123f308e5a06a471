#!/usr/bin/env bash
# Runs the GPU tests and two calibrations, and prints them against the targets. Nothing is fetched.
# It uses $PYTHON, else .venv, else python3. Packages that it lacks are taken from wheels in $WHEELS (default: .whl).
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

# The checkout need not be installed.
ln -s "$PWD" "$site/roofcal"
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}

missing() {
    "$python" -c 'import importlib.util, sys; print(*(m for m in sys.argv[1:] if not importlib.util.find_spec(m)))' \
        torch numpy scipy msgspec psutil pynvml typer rich jinja2 httptools prometheus_client uvloop \
        charset_normalizer pytest pytest_timeout hypothesis
}
wheels=("${WHEELS:-.whl}"/*.whl)
if [[ -n $(missing) && -e ${wheels[0]} ]]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "${wheels[@]}"
fi
if [[ -n $(missing) ]]; then
    echo "error: $python lacks $(missing). Run \`make install\`, or put their wheels in ${WHEELS:-.whl}." >&2
    exit 2
fi
"$python" -P benchmarks/gpu_check.py "$@"
