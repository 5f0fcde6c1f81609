#!/usr/bin/env bash
# Runs a flowbal command on a Ray cluster of the job's nodes. Submit it from the checkout, with .venv active:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 cluster/slurm.sh train RECIPE [key=value ...]
#
# Preempted or ten minutes short of its time limit, the run saves and the job is requeued. A failure ends the job.
#SBATCH --job-name=flowbal
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=TERM@600
#SBATCH --open-mode=append
set -euo pipefail

readonly STOPPED=75
readonly max_requeues=${FLOWBAL_MAX_REQUEUES:-50}
readonly head=$SLURMD_NODENAME nodes=$SLURM_JOB_NUM_NODES

RAY_ADDRESS=$(sinfo --noheader --Node --nodes="$head" --format=%o | sed -n 1p):6379
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_ADDRESS RAY_AUTH_TOKEN

on_head=(srun --export=ALL --overlap --whole --nodes=1 --ntasks=1 --nodelist="$head")
on_others=(srun --export=ALL --overlap --whole --nodes=$((nodes - 1)) --ntasks=$((nodes - 1)) --exclude="$head")

trap : TERM # this shell outlives the save
trap 'jobs -p | xargs -r kill' EXIT

"${on_head[@]}" cluster/node.py head "$RAY_ADDRESS" --include-dashboard=false &
if ((nodes > 1)); then
    "${on_others[@]}" cluster/node.py worker "$RAY_ADDRESS" &
fi
cluster/node.py wait "$RAY_ADDRESS" "$nodes"

# Slurm's warnings go to job steps only, so flowbal is one. It exits with 1 whether stopped or failed; its shell tells.
status=0
"${on_head[@]}" bash -c "trap 'stopped=$STOPPED' TERM; flowbal \"\$@\" || exit \${stopped:-\$?}" flowbal "$@" || status=$?

# A job that is no longer running was cancelled, or Slurm has requeued it already.
if ((status == STOPPED)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "not requeued again after $max_requeues times (FLOWBAL_MAX_REQUEUES)" >&2
    fi
fi
exit "$status"
