#!/usr/bin/env bash
# Trains on several nodes under Slurm. It has never met a real cluster.
#
#   sbatch scripts/slurm.sbatch vit-jax train --config=pretrain:imagenet \
#       --config.dataset=/shared/imagenet --workdir=/shared/runs/b16
#
# One task on each node drives all of its GPUs. Five minutes before the time limit, and on
# preemption, the tasks get SIGTERM, save together and end with status 143. The job is then queued
# again, and goes on from that step. --mem=0 asks for all of a node's memory, which --exclusive
# does not.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit=0 "$@"
status=$?
if [[ $status -eq 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
