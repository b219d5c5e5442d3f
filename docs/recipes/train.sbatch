#!/usr/bin/env bash
# Trains on every node of a Slurm job, and goes on after each time limit, preemption or lost node:
#   sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 train.sbatch RANKS RECIPE RUN [FLAG...]
# RANKS is torchrun's --nproc-per-node, RUN is the run folder, and the flags go to `grpohub train`.
# Submit it with grpohub's virtual environment active, from a folder that all nodes share.
#SBATCH --job-name=grpohub --ntasks-per-node=1 --exclusive --mem=0
#SBATCH --requeue --open-mode=append
# Ten minutes before the time limit, every process of the run gets SIGTERM, and the run saves.
#SBATCH --signal=TERM@600
set -u
export ranks=$1 recipe=$2 run=$3 head=$(hostname) port=$((20000 + SLURM_JOB_ID % 5000 * 2))
shift 3
# By default, torchrun kills its ranks 30 seconds after SIGTERM, which is too soon for a large save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=480

if grep -qE '^[^#]*workers *= *[1-9]' "$recipe" - <<<"$*"; then
  export ray_address=$head:$((port + 1)) RAY_USAGE_STATS_ENABLED=0
  export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
  # Ray's own processes get another home folder, and this gives the workers yours.
  export RAY_JOB_CONFIG_JSON_ENV_VAR=$(python -c 'import json, os
print(json.dumps({"runtime_env": {"env_vars": {"HOME": os.environ["HOME"]}}}))')
  set -- --set "ray.address=$ray_address" "$@"
fi

# Starts this node's part of the Ray cluster, and waits until all nodes have joined.
start_ray() {
  local role=(--address "$ray_address") home
  # A head calls the clouds' metadata addresses unless its home folder has this file.
  home=$(mktemp -d) && echo '{}' >"$home/ray_bootstrap_config.yaml" || exit 1
  ((SLURM_NODEID == 0)) && role=(--head --port "${ray_address##*:}" --include-dashboard=false)
  PYTHONUSERBASE=$(python -m site --user-base) HOME=$home \
    ray start --block "${role[@]}" --num-cpus "$SLURM_CPUS_ON_NODE" >/dev/null \
    --node-ip-address "$(python -c 'import socket as s; print(s.gethostbyname(s.gethostname()))')" &
  trap "kill $! 2>/dev/null; wait; rm -r ${home@Q}" EXIT
  until (($(ray status --address "$ray_address" 2>/dev/null | grep -c ' node_') >= SLURM_NNODES)); do
    kill -0 $! || exit 1
    sleep 2
  done
}

run_node() {
  # bash runs a trap only once torchrun has ended.
  trap 'exit 143' TERM
  [[ -v ray_address ]] && start_ray
  torchrun --nproc-per-node "$ranks" --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --master-addr "$head" --master-port "$port" \
    -m grpohub train --config "$recipe" --out "$run" --resume "$@"
}
export -f start_ray run_node

checkpoints=$(ls "$run/checkpoints" 2>/dev/null)
# After `scancel` or `scontrol requeue`, this shell has to last while the run saves.
trap : TERM
srun --cpu-bind=none --kill-on-bad-exit=0 --wait=120 bash -c 'run_node "$@"' bash "$@"
status=$?

# A run that has finished, failed or been cancelled is not requeued.
read -r state preempted < <(squeue -h -j "$SLURM_JOB_ID" -O State,PreemptTime)
[[ $status == 143 && $state == RUNNING ]] || exit $status
if [[ $preempted == N/A && $(ls "$run/checkpoints" 2>/dev/null) == "$checkpoints" ]]; then
  echo "The run saved no new step, so it is not requeued. Submit it with a longer --time." >&2
  exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
