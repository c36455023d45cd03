#!/usr/bin/env bash
# From the project's folder: sbatch accelerate_configs/slurm.sh train.py [key=value ...]
# Ten minutes before the time limit the run saves and stops, and the job puts itself back in the queue.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# A requeued job keeps its id, and so its folder. All machines must see that folder.
run_dir="${OUTPUT_DIR:-$PWD/logs}/job-$SLURM_JOB_ID"
export CONFIG="${CONFIG:-accelerate_configs/multi_node.yaml}"
export PROCESSES=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1}))
export PORT="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
MAIN=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MAIN
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 # time to save after a SIGTERM; the default is 30 s

# A file and not a signal, because a launcher that gets SIGUSR1 dies without passing it on.
time_is_up=
trap 'time_is_up=1; mkdir -p "$run_dir" && touch "$run_dir/STOP"' USR1

srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --config_file "$CONFIG" \
    --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$PROCESSES" --machine_rank "$SLURM_NODEID" \
    --main_process_ip "$MAIN" --main_process_port "$PORT" "$@"' launch "$@" "run.dir=$run_dir" &
job=$!

wait "$job"
status=$?
if [[ $time_is_up ]]; then
    wait "$job" # the trap cut the first wait short
    status=$?
    if grep -qs '"state": "requested"' "$run_dir/status.json"; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
