#!/bin/bash
# A job that is requeued, moved off a faulty node, or stopped, as `triage` says:
#
#   sbatch examples/requeue.sbatch train.py
#
# Submit it from a folder that all nodes share. The script must load its own last checkpoint. Each
# start is an attempt of one run: `run` sees Slurm's restart count, and needs no --resume.

#SBATCH --job-name=watched
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit the job gets SIGTERM, which triage reads as a preemption.
#SBATCH --signal=TERM@120

set -u
job=$SLURM_JOB_ID
run=runs/$job
max_requeues=${MAX_REQUEUES:-5}
# triage names hosts, and Slurm may call them something else.
nodes_of_hosts=$(srun sh -c 'echo "$(hostname) $SLURMD_NODENAME"')

trap : TERM # this shell must outlive the job; an ignored signal would be inherited by srun
srun --kill-on-bad-exit=0 smdebug-stream run --out "$run" --stop-on hang -- \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):29500" --rdzv-id "$job" \
    "$@"
status=$?
trap '' TERM # a requeue sends it to this shell, and to the scontrol that asked

stop() {
    echo "not requeued: $1"
    exit "$status"
}

verdict=$(smdebug-stream triage "$run" --json)
action=$?
[[ $action == 75 || $action == 76 ]] || stop "triage exited with $action"
# After scancel it must stay ended. After a preemption, Slurm requeues it by itself.
[[ $(squeue -h -j "$job" -o %T) == RUNNING ]] || stop "Slurm has ended the job"
((${SLURM_RESTART_COUNT:-0} < max_requeues)) || stop "the limit is $max_requeues requeues"

if [[ $action == 75 ]]; then
    echo "requeuing"
    scontrol requeue "$job"
    exit "$status"
fi

hosts=$(python3 -c 'import json, sys; print(*json.load(sys.stdin)["hosts"])' <<<"$verdict")
faulty=$(awk -v hosts=" $hosts " 'index(hosts, " " $1 " ") {print $2}' <<<"$nodes_of_hosts")
[[ $faulty ]] || stop "no node of this job is called $hosts"
excluded=$(echo $(squeue -h -j "$job" -o %x) $faulty | tr ' ' ,)
echo "requeuing without $excluded"
# Only a pending job's ExcNodeList can be changed. If that fails, the job stays held.
scontrol requeuehold "$job" &&
    scontrol update JobId="$job" ExcNodeList="$excluded" &&
    scontrol release "$job"
exit "$status"
