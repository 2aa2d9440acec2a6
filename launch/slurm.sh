#!/usr/bin/env bash
#SBATCH --job-name=opdiff
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

# JAX against PyTorch on every GPU of the allocation. Never deployed; docs/launch.md has the steps.
# Arguments go to opdiff and replace the settings below.
set -euo pipefail

export PATH=${OPDIFF_VENV:?set it to a folder that launch/install.sh made}/bin:$PATH
unset RAY_ADDRESS

# In the environment, since other users can read command lines.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# /tmp/ray may belong to another user.
export RAY_TMPDIR=/tmp/opdiff-$SLURM_JOB_ID

# Not `ray symmetric-run`, which exits with 0 when the head fails to start.
# `ray stop` ends all of this user's Ray processes on the node, hence --exclusive.
trap 'ray stop || true' EXIT
head=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false --disable-usage-stats
export RAY_ADDRESS=$head:6379

workers=$((SLURM_JOB_NUM_NODES - 1))
if ((workers > 0)); then
    srun --nodes="$workers" --ntasks="$workers" --exclude="$SLURMD_NODENAME" --export=ALL \
        --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 \
        ray start --address="$RAY_ADDRESS" --block &
fi

# The folder is the same for every job, so one that is requeued or submitted again goes on.
until-finished opdiff cluster=attach backend=gpu out=output/slurm "$@"
