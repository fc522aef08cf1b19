#!/bin/bash
# sbatch examples/cluster/train.sbatch PROGRAM ARGS...
#
# One task is one rank. For GPUs, add --gpus-per-node=2; for more hosts, --nodes.
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

# With save_on_sigterm, the program saves and ends on SIGTERM, and resumes in the next run. On
# preemption, SLURM sends that and queues the job again. A minute before the time limit, we do.
trap : TERM
trap 'is_out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
# A rank that fails ends the others, even those that are in no collective.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@" &
# A signal interrupts `wait`.
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done
[[ -z $is_out_of_time ]] || scontrol requeue "$SLURM_JOB_ID"
exit $status
