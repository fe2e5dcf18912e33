#!/usr/bin/env bash
# Deals the streams of one run to GPUS Slurm tasks.
# Variables: GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS, JOB_SETUP, PYTHON.
set -euo pipefail

fail() {
    echo "$1" >&2
    exit 2
}

if [[ ${1:--} == -* || ${2:--} == -* || ${3:--} == -* ]]; then
    fail "usage: $0 PARTITION JOB_NAME CONFIG [CHECKPOINT] [options of test.py]"
fi
partition=$1 job_name=$2
shift 2

for name in GPUS GPUS_PER_NODE CPUS_PER_TASK; do
    [[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] || fail "error: $name must be at least 1, not '${!name}'."
done
tasks=${GPUS:-8}
per_node=${GPUS_PER_NODE:-8}
per_node=$((per_node < tasks ? per_node : tasks))
command -v srun >/dev/null || fail 'error: There is no srun here. Without Slurm, use dist_test.sh.'

options=(--partition="$partition" --job-name="$job_name" --kill-on-bad-exit=1)
options+=(--ntasks="$tasks" --ntasks-per-node="$per_node" --cpus-per-task="${CPUS_PER_TASK:-5}")

# Inside a job, srun would take that job's variables for options, such as the cores to bind to.
if [[ -n ${SLURM_JOB_ID:-} ]]; then
    job=$SLURM_JOB_ID step=${SLURM_STEP_ID:-}
    for name in $(compgen -e); do
        case $name in
        SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT | SLURM_CLUSTERS) ;;
        SLURM_MPI_TYPE | SLURM_ACCOUNT | SLURM_QOS) ;;
        SLURM_RESTART_COUNT) ;; # A requeued job resumes its run.
        SLURM_* | SLURMD_* | SRUN_* | PMI_* | PMIX_*) unset "$name" ;;
        esac
    done
    read -r own_partition cores < <(
        unset "${!SQUEUE_@}"
        squeue --noheader --all --jobs="$job" --format='%A %P %C' | sed -n "s/^$job //p"
    ) || true
    if [[ $own_partition == "$partition" ]] && ((cores >= tasks * ${CPUS_PER_TASK:-5})); then
        export SLURM_JOB_ID=$job
        # The step that runs this shell holds the job's cores, and srun would wait for them.
        [[ -z $step ]] || options+=(--overlap)
    else
        echo "Job $job does not have these cores in $partition, so the tasks get a job of their own." >&2
        unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL MASTER_ADDR MASTER_PORT
    fi
fi

resources=$(sinfo --noheader --partition="$partition" --format=%G)
if [[ $resources == *gpu* && ! " ${SRUN_ARGS:-}" =~ \ (--gres[=\ ]|--gpus|-G) ]]; then
    options+=(--gres="gpu:$per_node")
fi
# xargs splits at spaces and honours quotes, but runs and expands nothing.
words=$(xargs printf '%s\n' <<<"${SRUN_ARGS:-}")
[[ -z $words ]] || mapfile -t -O "${#options[@]}" options <<<"$words"

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
[[ -n ${PYTHON:-} ]] || PYTHON=$(command -v "$root/.venv/bin/python" || echo python)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# Each task runs JOB_SETUP on its own node. The command follows as arguments, and is never parsed.
[[ -z ${JOB_SETUP:-} ]] || options+=(bash -ec "$JOB_SETUP"$'\n''exec "$@"' JOB_SETUP)

exec srun "${options[@]}" "$PYTHON" -u "$root/tools/test.py" "$@" --launcher slurm
