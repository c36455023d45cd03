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

# Seconds that the run gets to stop. After that the job is requeued anyway, and resumes from its last checkpoint.
# Keep this at least a minute below the 600 of --signal.
stop_seconds="${STOP_SECONDS:-480}"

# A requeued job keeps its id, and so its folder. All machines must see that folder.
run_dir="${OUTPUT_DIR:-$PWD/logs}/job-$SLURM_JOB_ID"

# The run is told through a file, because a launcher that gets SIGUSR1 dies without passing it on.
deadline=
trap 'deadline=$((SECONDS + stop_seconds)); mkdir -p "$run_dir" && echo "time limit" > "$run_dir/STOP"' USR1
# On scancel or pre-emption SLURM signals the training processes itself. Stay until they have saved.
terminated=
trap 'terminated=1' TERM

remove_own_stop_file() { # the run removes it on reading it, but may have ended before that
    if grep -qsx "time limit" "$run_dir/STOP"; then rm -f "$run_dir/STOP"; fi
}

requeue() {
    # A job that cannot reach a new checkpoint within its time limit would be requeued for ever.
    local newest
    newest=$(ls "$run_dir/checkpoints" 2>/dev/null | grep -x 'checkpoint-[0-9]*' | sort -V | tail -n 1)
    echo "${newest:-none}" >> "$run_dir/requeues"
    if (($(grep -cx "${newest:-none}" "$run_dir/requeues") > 2)); then
        echo "slurm.sh: two attempts in a row saved no new checkpoint, so the job is not requeued; raise --time" >&2
        return 1
    fi
    scontrol requeue "$SLURM_JOB_ID"
}

export CONFIG="${CONFIG:-accelerate_configs/multi_node.yaml}"
export PROCESSES=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1}))
export PORT="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
MAIN=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MAIN
# Time to save after a SIGTERM, instead of the launcher's 30 s. SLURM's own KillWait, 30 s by default, applies too.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-300}"
# In SLURM 22.05 srun does not inherit --cpus-per-task, and would bind all of a machine's processes to one CPU.
if [[ ${SLURM_CPUS_PER_TASK:-} ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

if ((${SLURM_RESTART_COUNT:-0} > 0)) && [[ ! $deadline ]]; then remove_own_stop_file; fi

srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --config_file "$CONFIG" \
    --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$PROCESSES" --machine_rank "$SLURM_NODEID" \
    --main_process_ip "$MAIN" --main_process_port "$PORT" "$@"' launch "$@" "run.dir=$run_dir" &
job=$!

while kill -0 "$job" 2>/dev/null; do
    if [[ $deadline && ! $terminated ]] && ((SECONDS > deadline)); then
        echo "slurm.sh: the run has not stopped after $stop_seconds s; requeuing before the time limit" >&2
        deadline=
        requeue
    fi
    sleep 1
done
wait "$job"
status=$?
remove_own_stop_file

# Not if the run is finished. A failure while stopping, as of the last push, gets another try.
if [[ $deadline && ! $terminated ]] && { ((status != 0)) || grep -qs '"state": "requested"' "$run_dir/status.json"; }; then
    requeue || exit 1
fi
exit "$status"
