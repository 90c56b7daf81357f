#!/usr/bin/env bash
# Everything that needs an NVIDIA GPU: tools/check_gpu.sh [tests] [packs] [targets] [sanitizer]. By default, all four.
# It runs hlow from this clone, so only its dependencies need be installed. A stage that fails does not stop the rest.
#   PYTHON  the interpreter (.venv/bin/python if there is one)     PACKS  the conformance folder (../shared/conformance)
#   JOBS    processes that share the GPU (8)                        MATCH  only the workloads that match, for `targets`
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$(test -x .venv/bin/python && echo .venv/bin/python || echo python3)}
packs=${PACKS:-../shared/conformance}
jobs=${JOBS:-8}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

gpu_tests() { JAX_PLATFORMS=cpu "$python" -m pytest -q -m gpu --tb=short tests/backends/gpu "$@"; }
stage_tests() { gpu_tests -n "$jobs" -k "not sanitizer"; }
stage_sanitizer() { gpu_tests -k sanitizer; }
stage_targets() { "$python" benchmarks/gpu_targets.py --match "${MATCH:-}"; }
stage_packs() {
    JAX_PLATFORMS=cpu "$python" "$packs/judge.py" --device cuda --jobs "$jobs" \
        "$packs"/{stablehlo-testdata,stablehlo-spec,hlo-text,programs,pitfalls}.zip
}

stages=("$@")
[ $# -gt 0 ] || stages=(tests packs targets sanitizer)
for stage in "${stages[@]}"; do
    declare -F "stage_$stage" >/dev/null || { echo "there is no stage $stage; see the top of $0" >&2; exit 2; }
done

# With no GPU the tests would pass on mocks, and show nothing.
"$python" -c '
import sys, hlow, numpy
try:
    hlow.device_put(numpy.ones(1), "cuda").block_until_ready()
except hlow.HlowError as error:
    sys.exit(str(error))' || exit 1

failed=()
for stage in "${stages[@]}"; do
    echo "== $stage"
    "stage_$stage" || failed+=("$stage")
done
[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}"; exit 1; }
