#!/usr/bin/env bash
# Deals the streams of one run to GPUS processes on each of NNODES nodes.
# Variables: NNODES, NODE_RANK, MASTER_ADDR, PORT, PYTHON.
set -euo pipefail

is_count() { [[ ${1:-} =~ ^[1-9][0-9]*$ ]]; }

if [[ ${1:--} != -* && ${2:--} != -* ]] && is_count "${3:-}"; then
    files=("$1" "$2") gpus=$3
    shift 3
elif [[ ${1:--} != -* ]] && is_count "${2:-}"; then
    files=("$1") gpus=$2
    shift 2
else
    echo "usage: $0 CONFIG [CHECKPOINT] GPUS [options of test.py]" >&2
    exit 2
fi

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
[[ -n ${PYTHON:-} ]] || PYTHON=$(command -v "$root/.venv/bin/python" || echo python)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

if [[ ${NNODES:-1} == 1 && -z ${PORT:-} ]]; then
    # Any free port, so that two runs can share a machine.
    meeting=(--standalone --local-addr="${MASTER_ADDR:-127.0.0.1}")
else
    meeting=(--nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}")
    meeting+=(--master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}")
fi

exec "$PYTHON" "$root/tools/torchrun.py" "${meeting[@]}" --nproc-per-node="$gpus" \
    "$root/tools/test.py" "${files[@]}" --launcher pytorch "$@"
